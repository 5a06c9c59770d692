"""A method and all its dependencies, ordered by the columns that they read and write."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from spkid.arrays import Arrays, Batch
from spkid.core.data import Data
from spkid.core.method import Method, Step, Vector
from spkid.core.registry import get_built_in_methods, get_method_class, load_registry
from spkid.core.settings import Config, GeneralSettings
from spkid.core.validation import check_embeddings
from spkid.errors import SpkidError
from spkid.formats.archive import Archive
from spkid.formats.float16 import convert_to_float16, round_to_float16_precision

StepSequence = Sequence[Step[Any]]
ParamsProvider = Callable[[Method[Any], StepSequence], Batch]
"""Returns a method's parameters, given the untrained method and the trained steps before it."""
CORPUS_COLUMNS = frozenset(
    {"utterance", "name", "path", "feats", "text", "seconds", "speaker", "model", "session", "sex"}
)
"""The columns that the corpus provides, and no step writes."""


def get_empty_params(method: Method[Any], steps: StepSequence) -> Batch:
    """Return no parameters: the `ParamsProvider` of a chain that is only inspected."""
    return {}


class Chain:
    """An instance of `final_method` and of every method that it depends on.

    `get_params` is called once per method, in dependency order.
    """

    def __init__(
        self, config: Config, final_method: type[Method[Any]], get_params: ParamsProvider = get_empty_params
    ) -> None:
        self.config = config
        self._methods: dict[type, Method[Any]] = {}
        self._input_steps: dict[type, StepSequence] = {}
        self._add_method(final_method, get_params)

    def __contains__(self, method_class: type) -> bool:
        return method_class in self._methods

    def get_method[M: Method[Any]](self, method_class: type[M]) -> M:
        """Return the chain's instance of `method_class`."""
        return cast(M, self._methods[method_class])

    def get_methods(self) -> list[Method[Any]]:
        """Return all methods, each after its dependencies."""
        return list(self._methods.values())

    def get_input_steps(self, method: Method[Any]) -> StepSequence:
        """Return the steps that lead from the corpus to the input columns of `method`, in order."""
        return self._input_steps[type(method)]

    def _add_method[M: Method[Any]](self, method_class: type[M], get_params: ParamsProvider) -> M:
        if method_class in self._methods:
            return self.get_method(method_class)
        dependencies = {
            dependency: self._add_method(dependency, get_params)
            for dependency in method_class(self.config).uses
        }
        untrained = method_class(self.config, dependencies)
        writers = [self._add_method(writer, get_params) for writer in self._find_writers(untrained.reads)]
        steps = max(([*self.get_input_steps(writer), writer] for writer in writers), key=len, default=[])
        if not set(writers) <= set(steps):
            names = " and ".join(writer.name for writer in writers)
            raise SpkidError(
                f"{method_class.name} needs {names}, and as configured neither leads to the other."
            )
        if untrained.learns and any(untrained.learns == other.learns for other in self.get_methods()):
            raise SpkidError(
                f"Two methods declare `learns = {untrained.learns!r}`. Change `learns` in your own."
            )
        method = method_class(self.config, dependencies, get_params(untrained, steps))
        self._input_steps[method_class] = steps
        self._methods[method_class] = method
        return method

    def _find_writers(self, columns: Iterable[str]) -> list[type[Step[Any]]]:
        """Return the steps that write `columns`, except any whose output is a subset of another's."""
        writers = [self._find_writer(column) for column in columns if column not in CORPUS_COLUMNS]
        outputs = {writer: set(writer(self.config).writes) for writer in writers}
        return [
            writer
            for writer, output in outputs.items()
            if not any(output < other_output for other_output in outputs.values())
        ]

    def _find_writer(self, column: str) -> type[Step[Any]]:
        extractor = get_method_class(Vector, self.config[GeneralSettings].vector)
        if column in extractor(self.config).writes:
            return extractor
        # The plug-ins are imported only if no built-in step writes the column.
        for get_registry in (get_built_in_methods, load_registry):
            for method_class in get_registry().values():
                if issubclass(method_class, Step) and column in method_class(self.config).writes:
                    return method_class
        raise SpkidError(f"A method reads the column {column}, and no step writes it.")


def get_param_archives(method: Method[Any]) -> set[Archive]:
    """Return the archives that hold the parameters of `method` and of its dependencies."""
    archives = {method.params} if isinstance(method.params, Archive) else set()
    return archives.union(*map(get_param_archives, method.dependencies.values()))


def get_output_columns(step: Step[Any]) -> tuple[str, ...]:
    """Return `step.writes`, and `wave_digest` if it reads the waveform: no file is decoded for that alone."""
    return (*step.writes, "wave_digest") if "waveform" in step.reads else step.writes


def apply_step(step: Step[Any], batch: Batch) -> Arrays:
    """Return the output of `step`, rounded as in an archive, so that caching changes no score."""
    output = _compute_output(step, batch)
    return output | {name: round_to_float16_precision(output[name]) for name in step.float16_columns}


def apply_step_for_storage(step: Step[Any], batch: Batch) -> Arrays:
    """Return the output of `step` in the dtypes that an archive stores."""
    output = _compute_output(step, batch)
    return output | {name: convert_to_float16(output[name]) for name in step.float16_columns}


def attach_step(step: Step[Any], data: Data) -> Data:
    """Return `data` with the output columns of `step`, which are computed when they are read."""
    input_archives = data.get_archives(step.reads) | get_param_archives(step)
    return data.with_pooling(step.pooling).with_computed_columns(
        get_output_columns(step), partial(apply_step, step), input_archives
    )


def _compute_output(step: Step[Any], batch: Batch) -> Arrays:
    output = step.apply(batch)
    row_count = len(batch["utterance" if "utterance" in batch else step.reads[0]])
    if "raw" in output:
        utterances = batch["utterance"] if "utterance" in batch else np.arange(row_count)
        check_embeddings(step.name, output["raw"], utterances)
    output_lengths = {name: len(column) for name, column in output.items()}
    if output_lengths != dict.fromkeys(step.writes, row_count):
        raise SpkidError(
            f"{step.name} must give {row_count} rows of {', '.join(step.writes)}, and gave {output_lengths}."
        )
    if "waveform" in step.reads:
        output |= {"wave_digest": np.array([waveform.digest for waveform in batch["waveform"]], np.int64)}
    return output
