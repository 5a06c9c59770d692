"""The base classes of methods: steps, which add columns to the utterance table, and scorers."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Protocol, cast

import msgspec
import numpy as np

from spkid.arrays import Array, Arrays, Batch, encode_labels, group_rows, ragged
from spkid.core.data import Data, Pooling
from spkid.core.settings import Config, GeneralSettings, Section

MethodClasses = tuple[type["Method[Any]"], ...]


class Passes(Protocol):
    """Runs a method's training passes, on threads or on a cluster. Finished passes survive a crash."""

    def total(self, function: Callable[[Batch], Arrays], data: Data, blocks: Sequence[Array]) -> Arrays:
        """Return the float64 sum of `function(data.read(rows))` over the row indices in `blocks`."""

    def run_once(self, function: Callable[[], Arrays], resumable: bool = True) -> Arrays:
        """Return `function()`, computed as one job.

        If `resumable`, the result is checkpointed. The last job of a training run does not need that.
        """


class NoSettings(Section, frozen=True):
    """The settings of a method that has no config section."""


class Method[S: Section]:
    """One component of a system. It is immutable: its trained `params` are passed to the constructor.

    `dependencies` holds an instance of each class in `uses`.
    """

    name: ClassVar[str]
    """The name of the method, and of its section, in a config."""
    Settings: ClassVar[type[Section]] = NoSettings
    version: ClassVar[int] = 1
    """Part of the cache key. Increase it when the same settings start to give different results."""
    random: ClassVar[bool] = False
    """Whether it uses `seed` outside training."""
    trains_exclusively: ClassVar[bool] = False
    """Whether its training needs a process to itself, for several BLAS threads and much memory."""
    lazy_imports: ClassVar[tuple[str, ...]] = ()
    """The slow modules that its functions import. A run imports them while it waits for worker processes."""
    settings_without_background: ClassVar[Mapping[str, Any]] = {}
    """The values that turn its training off, if that is optional. A corpus without a background gets them."""
    adaptation_data: Data
    """The `adapt` utterances, after the same steps as its training data, and without speaker labels. It is
    set only during training, and only if the method declares `uses_adaptation_data`."""
    is_shareable: ClassVar[bool] = False
    """Whether its parameters describe it completely and depend little on any one speaker. An archive with
    other settings can then override its own, and calibration folds can share one."""

    def __init__(
        self,
        config: Config,
        dependencies: Mapping[type, Method[Any]] | None = None,
        params: Batch | None = None,
    ) -> None:
        self.config = config
        self.settings = cast(S, config[self.Settings])
        self.dependencies = dependencies or {}
        self.params: Batch = {} if params is None else params

    def __getstate__(self) -> dict[str, Any]:
        """Omit cached properties, which a worker or a cluster job recomputes."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    # A subclass sets each declaration below as a class attribute, or as a property if its settings decide it.

    @property
    def reads(self) -> tuple[str, ...]:
        """Its input columns. The steps that write them run before it."""
        return ("frames",)

    @property
    def uses(self) -> MethodClasses:
        """The methods that it accesses through `part`."""
        return ()

    @property
    def learns(self) -> str:
        """The name of the archive for the result of `train`; empty if it is not trained."""
        return ""

    @property
    def trains_on(self) -> str:
        """The role whose utterances are its training data: `background`, `enrol` or `adapt`."""
        return "background"

    @property
    def uses_adaptation_data(self) -> bool:
        """Whether its training reads `adaptation_data`, besides the utterances of `trains_on`."""
        return False

    @property
    def stage(self) -> str:
        """The stage that computes a step's output or a scorer's speaker models."""
        if {"waveform", "feats"} & set(self.reads):
            return "extract-feats"
        return "make-supervectors" if "raw" in self.reads else "adapt"

    @property
    def training_stage(self) -> str:
        """The stage that trains it."""
        if "vectors" in self.reads:
            return "train-svm"
        return "train-ubm" if set(self.reads) == {"frames"} else "train-subspace"

    @property
    def training_memory_bytes(self) -> int:
        """An estimate of its training's peak memory, which limits the jobs that run beside it."""
        return 10**9 if self.trains_exclusively else 0

    @property
    def is_cheap(self) -> bool:
        """Whether computing its output takes no longer than writing and reading it."""
        return False

    @property
    def batch_size(self) -> int:
        """The maximum number of rows in a block. Large matrix products need more to reach their speed."""
        return 64

    @property
    def seed(self) -> int:
        """The config's seed. It is in the cache key only if the method declares `learns` or `random`."""
        if not (self.learns or self.random):
            raise TypeError(f"{self.name} uses `seed`, so its class must declare `random = True`.")
        return self.config[GeneralSettings].seed

    @property
    def training_roles(self) -> set[str]:
        """All the roles that its training reads; empty if it is not trained."""
        if not self.learns:
            return set()
        return {self.trains_on, "adapt"} if self.uses_adaptation_data else {self.trains_on}

    def part[M: Method[Any]](self, method: type[M]) -> M:
        """Return the trained instance of the class `method`, which must be in `uses`."""
        return cast(M, self.dependencies[method])

    def get_cache_settings(self) -> dict[str, Any]:
        """Return the settings that its output depends on, for the cache key."""
        return msgspec.structs.asdict(self.settings)

    def get_training_cache_settings(self, data: Data) -> dict[str, Any]:
        """Return the entries of its training's cache key that depend on `data`, such as on its size."""
        return {}

    def train(self, data: Data) -> Arrays:
        """Estimate and return `params`. An array named `curve.TITLE` is plotted in the report."""
        raise NotImplementedError

    def train_in_passes(self, data: Data, passes: Passes) -> Arrays:
        """Estimate and return `params`. Override this, not `train`, to accumulate sums over the corpus."""
        return passes.run_once(partial(self.train, data), resumable=False)

    def export_params(self) -> Batch:
        """Return the arrays that a model file stores for this method."""
        return self.params


class Step[S: Section](Method[S]):
    """A method that adds columns to each utterance."""

    is_cached: ClassVar[bool] = True
    """Whether its output is stored. If not, computing it is cheaper than reading it."""
    runs_in_processes: ClassVar[bool] = False
    """Whether it makes so many short NumPy calls that threads would contend for the GIL."""

    @property
    def writes(self) -> tuple[str, ...]:
        """Its output columns."""
        raise NotImplementedError(f"The step {self.name} must declare `writes`.")

    @property
    def float16_columns(self) -> tuple[str, ...]:
        """The output columns that are stored in half precision."""
        return ()

    @property
    def pools_enrollment(self) -> bool:
        """Whether it takes all of a speaker's enrollment utterances as one row."""
        return False

    @property
    def pooling(self) -> Mapping[str, Pooling]:
        """How several rows of each output column combine into one. By default the first row is taken."""
        return {}

    @property
    def archive_name(self) -> str:
        """The name of the archive that stores its output."""
        return self.writes[0]

    @property
    def is_in_lineage(self) -> bool:
        """Whether its settings are in the cache keys of later archives.

        The step that provides the waveform is not: the `sound` column already identifies each waveform.
        """
        return "waveform" not in self.writes

    def add_role_copies(self, data: Data, role: str) -> Data:
        """Return `data`, the utterances of `role`, with a row for each augmented copy that it makes."""
        return data

    def check_input(self, data: Data) -> None:
        """Raise `SpkidError` for utterances that it cannot process. This runs before any computation."""

    def apply(self, batch: Batch) -> Arrays:
        """Return the columns in `writes`, with one row per row of `batch`."""
        raise NotImplementedError


class Vector[S: Section](Step[S]):
    """An embedding extractor, selected by the config key `vector`. It writes `raw` [utterances, size]."""

    is_supervector: ClassVar[bool] = False
    """Whether its embeddings have thousands of dimensions, so that the projection trains on a sample."""

    @property
    def writes(self) -> tuple[str, ...]:
        return ("raw",)

    @property
    def stage(self) -> str:
        return "extract-feats" if super().stage == "extract-feats" else "make-supervectors"

    @property
    def training_stage(self) -> str:
        return "train-subspace"


class Scorer[S: Section](Method[S]):
    """A method that enrolls speakers and scores trials, selected by the config key `scorer`."""

    uses_text: bool = False
    """Whether it is text-dependent: a score depends on the `text` that the test claims to say."""
    is_calibrated: ClassVar[bool] = False
    """Whether its scores are log-likelihood ratios."""
    is_discriminative: ClassVar[bool] = False
    """Whether it trains against the background, except the utterances held out as the cohort."""
    is_symmetric: ClassVar[bool] = False
    """Whether it scores two embeddings equally whichever of them is enrolled. AS-norm requires this."""
    can_enrol_new_speakers: ClassVar[bool] = True
    """Whether it can enroll a speaker who is not in its training data."""
    ragged_columns: ClassVar[tuple[str, ...]] = ()
    """The arrays of `enrol_one` whose length differs between speakers."""

    @property
    def uses_embeddings(self) -> bool:
        """Whether it compares embeddings, as opposed to frames or statistics."""
        return not {"raw", "vectors"}.isdisjoint(self.reads)

    @property
    def stage(self) -> str:
        return "train-svm" if self.uses_embeddings else "adapt"

    @property
    def batch_size(self) -> int:
        return 256 if self.uses_embeddings else super().batch_size

    def get_embeddings(self, batch: Batch) -> Array:
        """Return the embeddings [rows, dimension] that it compares. This requires `uses_embeddings`."""
        return batch["vectors" if "vectors" in self.reads else "raw"]

    def enrol_with_names(self, batch: Batch) -> Arrays:
        """Return the result of `enrol`, with a `model` column that names each row."""
        model_names, _ = encode_labels(batch["model"])
        return {"model": model_names, **self.enrol(batch)}

    def enrol(self, batch: Batch) -> Arrays:
        """Return the speaker models: one row per value of the `model` column, in sorted order."""
        input_columns = [name for name in (*self.reads, "speaker", "text") if name in batch]
        models = [
            self.enrol_one({name: batch[name][rows] for name in input_columns})
            for rows in group_rows(batch["model"])
        ]
        return {name: self._stack_rows(name, [model[name] for model in models]) for name in models[0]}

    def _stack_rows(self, name: str, rows: list[Array]) -> Array:
        return ragged(rows) if name in self.ragged_columns else np.stack(rows)

    def enrol_one(self, utterances: Batch) -> Arrays:
        """Return one speaker's model, as named arrays, from the speaker's enrollment `utterances`."""
        raise NotImplementedError

    def score(self, models: Batch, tests: Batch) -> Array:
        """Return scores [tests, models], higher for target trials. A row must not depend on other tests."""
        raise NotImplementedError


class Backend[S: Section](Scorer[S]):
    """A scorer of projected embeddings, from any extractor."""

    @property
    def reads(self) -> tuple[str, ...]:
        return ("vectors",)
