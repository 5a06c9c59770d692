"""Adds to the graph the nodes that train one system's methods and store the output of its steps."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import msgspec
import numpy as np

from spkid.arrays import Array, Arrays, Batch, concatenate_batches
from spkid.config.sections import StorageSettings
from spkid.core.data import Data, apply_to_rows
from spkid.core.method import Method, Step, Vector
from spkid.core.registry import get_built_in_methods, load_registry
from spkid.core.settings import Config, GeneralSettings
from spkid.device import CPU
from spkid.engine.cache import list_archives
from spkid.engine.graph import Graph
from spkid.engine.node import BuildContext, BuildTask, Lineage, MapTask, Node, RowNames, SharedTask
from spkid.engine.scheduler import Resources
from spkid.errors import SpkidError
from spkid.experiment.planning.cached_rows import (
    CachedRows,
    compute_lineage_key,
    compute_outputs,
    get_row_labels,
    list_stored_columns,
)
from spkid.experiment.planning.output_index import OutputIndex
from spkid.experiment.planning.shared_decoding import (
    WaveformConsumer,
    make_shared_task,
)
from spkid.experiment.planning.spooled_rows import SpooledRows
from spkid.experiment.prepared_corpus import UtteranceSet
from spkid.formats.archive import Archive
from spkid.formats.digests import compute_column_key, compute_json_key
from spkid.formats.float16 import compress_large_arrays
from spkid.formats.trials.pairs import Trials
from spkid.systems.chain import (
    CORPUS_COLUMNS,
    Chain,
    ParamsProvider,
    StepSequence,
    attach_step,
    get_param_archives,
)

METADATA_COLUMNS = ("utterance", "speaker", "wave_digest")
"""The columns that any node may read, besides those that its method declares."""
FRAME_LEVEL_COLUMNS = {"waveform", "feats", "frames"}
"""The columns whose size is proportional to an utterance's duration."""
COPY_BATCH_SIZE = 96
MAX_BLAS_THREADS = 8
"""A training's matrices have a few thousand rows, so further cores do more for other jobs."""
MAX_WORKER_PARAMETER_BYTES = 1 << 23
"""Larger trained parameters are shared by threads. Their derived matrices can be 20 times as large."""


@dataclass(frozen=True)
class StepOutput:
    """The utterances of one role after some steps, and the `lineage` of those steps."""

    data: Data
    utterances_key: str
    lineage: Lineage
    unpooled_data: Data
    """The last table with one row per utterance, before any step pooled a speaker's enrollment."""


@dataclass(frozen=True)
class PlanContext:
    """The state that all planners of an experiment share."""

    graph: Graph
    adaptation_set: UtteranceSet | None = None
    """The corpus's `adapt` utterances."""
    output_indexes: dict[str, OutputIndex] = field(default_factory=dict)
    """By the key of a step's lineage."""
    spooled_rows: dict[str, SpooledRows] = field(default_factory=dict)
    """By the same key."""
    input_checks: list[Callable[[], None]] = field(default_factory=list)
    """The calls of `Step.check_input` that are still to be made."""

    def check_inputs(self) -> None:
        """Make the `input_checks`, unless nothing is left to build: they may read whole files."""
        if self.graph.find_missing(self.graph.find_sinks(self.graph.nodes.values())):
            while self.input_checks:
                self.input_checks.pop(0)()


class Planner[C: Chain]:
    """Adds one system's nodes to the graph. Constructing it adds the training nodes.

    Args:
        context: The graph to add to.
        make_system: Constructs `system` from `config`. Its parameters are archives that are built later.
        config: The system's config.
        roles: The utterances of each role, including their augmented copies.
        trials: The trial list, or None to score every test against every model.
        prefix: Prepended to the name of each node.
        is_fold: Whether this is a calibration fold, which reads rows of other archives without copying them.
        shared_params_source: A planner whose parameters are reused for methods that are `is_shareable`, and
            so is the stored output of the steps that depend only on those.
    """

    def __init__(
        self,
        context: PlanContext,
        make_system: Callable[[Config, ParamsProvider], C],
        config: Config,
        roles: dict[str, UtteranceSet],
        trials: Trials | None = None,
        prefix: str = "",
        is_fold: bool = False,
        shared_params_source: Planner[C] | None = None,
    ) -> None:
        self.context = context
        self.graph = context.graph
        self.config = config
        self.roles = dict(roles)
        """Includes `adapt` if a method trains on it."""
        self.trials = trials
        self.prefix = prefix
        self._is_fold = is_fold
        self._shared_params_source = shared_params_source
        self._step_outputs: dict[tuple[str, str], StepOutput] = {}
        self._params_keys: dict[str, str] = {}
        self.system = make_system(config, self._add_training)

    def add(self, name: str, node: Node) -> Node:
        """Call `Graph.add_node` with this planner's prefix."""
        return self.graph.add_node(self.prefix + name, node)

    def get_lineage(self, method: Method[Any]) -> Lineage:
        """Return everything that the output of `method` depends on, except its input."""
        entry = {} if method.is_shareable else self._get_cache_settings(method)
        if method.learns:
            entry["trained"] = self._params_keys[method.name]
        return self._get_dependency_lineage(method) | {method.name: entry}

    def add_steps(self, steps: StepSequence, role: str) -> StepOutput:
        """Add the nodes that apply `steps` to the utterances of `role`, and return the last step's output."""
        utterances = self.roles[role]
        output = StepOutput(utterances.data, utterances.key, {}, utterances.data)
        for count, step in enumerate(steps, 1):
            if (role, step.name) not in self._step_outputs:
                self._step_outputs[role, step.name] = self._add_step(steps[:count], role, output)
            output = self._step_outputs[role, step.name]
        return output

    def _get_cache_settings(self, method: Method[Any]) -> dict[str, Any]:
        seed = {"seed": self.config[GeneralSettings].seed} if method.random else {}
        return {"version": method.version, **msgspec.to_builtins(method.get_cache_settings()), **seed}

    def _get_dependency_lineage(self, method: Method[Any]) -> Lineage:
        lineage: Lineage = {}
        for dependency in method.dependencies.values():
            lineage |= self.get_lineage(dependency)
        return lineage

    def _add_training(self, method: Method[Any], steps: StepSequence) -> Batch:
        """Add the node that trains `method`, and return its archive. This is the `ParamsProvider`."""
        if not method.learns:
            return {}
        if self._shared_params_source and method.is_shareable:
            self._params_keys[method.name] = self._shared_params_source._params_keys[method.name]
            return self._shared_params_source.system.get_method(type(method)).params
        if self.trials is not None and method.trains_on == "enrol":
            raise SpkidError(
                f"As configured, {method.name} learns from all the enrolled speakers. With a trial list, "
                "their audio can be on a trial's test side, so choose one that learns from the background."
            )
        if "adapt" in method.training_roles and "adapt" not in self.roles:
            self.roles["adapt"] = self._select_adaptation_set(method)
        training_sets = {role: self.add_steps(steps, role) for role in sorted(method.training_roles)}
        training_set = training_sets[method.trains_on]
        requirements = training_set.lineage | self._get_dependency_lineage(method)
        build_parameters: dict[str, Any] = {"utterances": training_set.utterances_key, "seed": method.seed}
        build_parameters |= method.get_training_cache_settings(training_set.data)
        if method.is_shareable:
            build_parameters[method.name] = self._get_cache_settings(method)
        else:
            requirements[method.name] = self._get_cache_settings(method)
        if method.uses_adaptation_data:
            build_parameters["adapt"] = training_sets["adapt"].utterances_key
        inputs: set[Archive] = set()
        for role_output in training_sets.values():
            inputs |= get_input_archives(method, role_output.data)
            inputs |= role_output.unpooled_data.get_archives(METADATA_COLUMNS)
        node = Node(
            kind=method.learns,
            stage=method.training_stage,
            requirements=requirements,
            build_parameters=build_parameters,
            task=partial(_train_method, method, training_sets),
            inputs=inputs,
            resources=Resources(
                MAX_BLAS_THREADS if method.trains_exclusively else 1, method.training_memory_bytes
            ),
        )
        node = self.add(method.learns, node)
        self._params_keys[method.name] = node.key
        return self.graph.get_archive(node)

    def _select_adaptation_set(self, method: Method[Any]) -> UtteranceSet:
        """Return the `adapt` utterances for `method`. A fold omits those that it tests."""
        utterances = self.context.adaptation_set
        if utterances and self._is_fold:
            is_tested = np.isin(utterances.data.column("digest"), self.roles["test"].data.column("digest"))
            utterances = utterances.select(np.flatnonzero(~is_tested)) if is_tested.any() else utterances
        if not (utterances and utterances.data.count):
            scope = " outside the tests of a calibration fold" if utterances else ""
            raise SpkidError(
                f"As configured, {method.name} trains on the role adapt, which has no utterances{scope}. "
                "Name a corpus or a directory of in-domain audio in data.adapt."
            )
        return utterances

    def _add_step(self, steps: StepSequence, role: str, source: StepOutput) -> StepOutput:
        """Add the last of `steps`. `source` is the output of the others."""
        step = steps[-1]
        data = source.data
        utterances_key = source.utterances_key
        self.context.input_checks.append(partial(step.check_input, data))
        if role == "enrol" and step.pools_enrollment:
            data = data.pool_rows("model")
            utterances_key = compute_json_key(utterances_key, "pooled")
        is_pooled = utterances_key != self.roles[role].key
        lineage = source.lineage | self.get_lineage(step) if step.is_in_lineage else source.lineage
        requirements = {"utterances": utterances_key, **lineage}

        trained_methods = [name for name, entry in lineage.items() if "trained" in entry]
        is_shareable = not is_pooled and all(load_registry()[name].is_shareable for name in trained_methods)
        # Whether a sound's output is the same in every role and fold.
        is_reusable = is_shareable and (not trained_methods or self._shared_params_source is not None)
        is_skipped = step.archive_name in self.config[StorageSettings].skip and role != "enrol"
        name = f"{step.archive_name}-{role}"
        is_read_by_folds = is_shareable and (role == "background" or self._is_fold)
        if is_skipped and is_read_by_folds and step.reads == ("frames",):
            spool = self.context.spooled_rows.setdefault(compute_lineage_key(requirements), SpooledRows(step))
            spool.is_enabled |= self._is_fold and is_reusable
            data = spool.attach_columns(data)
        elif not step.is_cached or is_skipped:
            data = attach_step(step, data)
        elif is_reusable:
            data = self._add_reusable_output(name, steps, data, requirements, role)
        else:
            task = self._make_step_task(steps, role, data, requirements, is_shareable)
            is_overridden = self.prefix + name in self.graph.archive_overrides
            is_optional = role != "enrol" and not is_overridden and self._can_fuse(steps)
            archive = self._add_output_node(name, steps, data, requirements, task, is_optional=is_optional)
            if is_optional:  # Even if it exists: rounding depends on the batch, and must not on the cache.
                data = attach_step(step, data)
            else:
                if is_shareable and role == "background" and not self._is_fold:
                    self._get_output_index(requirements).add_archive(archive, data.column("sound"))
                data = data.with_stored_columns(list_stored_columns(step, data), archive)
        data = data.with_pooling(step.pooling)
        return StepOutput(data, utterances_key, lineage, source.unpooled_data if is_pooled else data)

    def _list_unstored_steps(self, steps: StepSequence) -> list[Step[Any]]:
        """Return the steps that run in the same pass as the last of `steps`, before it."""
        skipped_names = self.config[StorageSettings].skip
        return list(
            takewhile(lambda step: not step.is_cached or step.archive_name in skipped_names, steps[-2::-1])
        )

    def _can_fuse(self, steps: StepSequence) -> bool:
        """Return whether the last of `steps` ends a pass that is so cheap that each reader can repeat it."""
        unstored_steps = self._list_unstored_steps(steps)
        is_cheap = all(step.is_cheap or not step.is_cached for step in [*unstored_steps, steps[-1]])
        return is_cheap and bool(unstored_steps)

    def _make_step_task(
        self, steps: StepSequence, role: str, data: Data, requirements: Lineage, is_shareable: bool
    ) -> MapTask:
        step = steps[-1]
        make_blocks = partial(make_method_blocks, step, data)
        is_pooled = role == "enrol" and any(earlier.pools_enrollment for earlier in steps)
        # Any other step may depend on more than the audio and its labels, as on a phone transcript.
        depends_on_audio = (is_shareable or isinstance(step, Vector)) and not is_pooled
        # Transforming an embedding is faster than finding the stored result.
        if not depends_on_audio or {"raw", "vectors"} & set(step.reads):
            return MapTask(partial(apply_to_rows, partial(_compute_archive_rows, step), data), make_blocks)
        return MapTask(
            self._make_cached_rows(steps, data, requirements, is_shareable).read_or_compute, make_blocks
        )

    def _make_cached_rows(
        self, steps: StepSequence, data: Data, requirements: Lineage, is_shareable: bool
    ) -> CachedRows:
        """Return the last step's rows for `data`. Unless `is_shareable`, they may depend on labels."""
        names = {"text"} if is_shareable else {"text", "speaker", "sex"}
        # The step that provides the waveform reads the file, which the audio's digest identifies.
        names |= {name for step in steps if step.is_in_lineage for name in step.reads} & CORPUS_COLUMNS
        candidate_paths = list_archives(self.graph.cache_directory, steps[-1].archive_name)
        return CachedRows(steps[-1], data, requirements, sorted(names & data.sources.keys()), candidate_paths)

    def _get_output_index(self, requirements: Lineage) -> OutputIndex:
        return self.context.output_indexes.setdefault(compute_lineage_key(requirements), OutputIndex())

    def _add_reusable_output(
        self, name: str, steps: StepSequence, data: Data, requirements: Lineage, role: str
    ) -> Data:
        """Return `data` with the last step's output, computed only for the sounds that no archive has."""
        step = steps[-1]
        output_index = self._get_output_index(requirements)
        columns = list_stored_columns(step, data)

        def add_computed_rows(node_name: str, rows: Data, node_requirements: Lineage) -> Archive:
            task: BuildTask = self._make_step_task(steps, role, rows, node_requirements, is_shareable=True)
            if step.reads == ("waveform",):
                output = self._make_cached_rows(steps, rows, node_requirements, is_shareable=True)
                task = SharedTask(
                    self.roles[role].source, WaveformConsumer(steps[0], output), make_shared_task
                )
            archive = self._add_output_node(node_name, steps, rows, node_requirements, task)
            output_index.add_archive(archive, rows.column("sound"))
            return archive

        new_rows = output_index.find_new_rows(data)
        is_overridden = self.prefix + name in self.graph.archive_overrides
        if is_overridden or np.array_equal(new_rows, np.arange(data.count)):
            return data.with_stored_columns(columns, add_computed_rows(name, data, requirements))
        if len(new_rows):
            new_data = data.select(new_rows)
            new_key = compute_column_key([new_data.column("sound")])
            add_computed_rows(f"{name}-new", new_data, requirements | {"utterances": new_key})
        data = output_index.attach_columns(data, columns)
        if self._is_fold:
            return data
        copy_task = partial(_copy_columns, data, columns)
        inputs = data.get_archives([*columns, "utterance"])
        archive = self._add_output_node(name, steps, data, requirements, copy_task, inputs)
        return data.with_stored_columns(columns, archive)

    def _add_output_node(
        self,
        name: str,
        steps: StepSequence,
        data: Data,
        requirements: Lineage,
        task: BuildTask,
        inputs: set[Archive] | None = None,
        is_optional: bool = False,
    ) -> Archive:
        """Add a node for the output of the last of `steps`. By default `inputs` are what that reads."""
        step = steps[-1]
        node = Node(
            kind=step.archive_name,
            stage=step.stage,
            requirements=requirements,
            build_parameters={},
            task=task,
            inputs=get_input_archives(step, data) if inputs is None else inputs,
            row_names=RowNames("utterance", partial(data.column, "utterance")),
            runs_in_processes=step.runs_in_processes,
            can_run_in_processes=partial(_can_copy_to_processes, [step, *self._list_unstored_steps(steps)]),
            is_optional=is_optional,
        )
        return self.graph.get_archive(self.add(name, node))


def augment_roles(chain: Chain, roles: dict[str, UtteranceSet]) -> dict[str, UtteranceSet]:
    """Return `roles` with the augmented copies that the steps of `chain` make."""
    for step in chain.get_methods():
        if isinstance(step, Step):
            roles = {
                role: utterances.with_copies(step.add_role_copies(utterances.data, role))
                for role, utterances in roles.items()
            }
    return roles


def get_input_archives(method: Method[Any], data: Data) -> set[Archive]:
    """Return the archives that must exist before `method` can process `data`."""
    return data.get_archives(method.reads + METADATA_COLUMNS) | get_param_archives(method)


def make_method_blocks(method: Method[Any], data: Data) -> list[Array]:
    """Split the row indices of `data` into the blocks that `method` processes."""
    return data.blocks(method.batch_size, by_duration=not FRAME_LEVEL_COLUMNS.isdisjoint(method.reads))


def collect_audio_digests(data: Data, *label_columns: str) -> Arrays:
    """Return the digests and `label_columns` of each unique recording. An unknown `wave_digest` is 0."""
    _, rows = np.unique(data.column("digest"), return_index=True)
    has_wave_digests = "wave_digest" in data.sources
    wave_digests = data.column("wave_digest") if has_wave_digests else np.zeros(data.count, np.int64)
    columns = {name: data.column(name)[rows] for name in ("digest", "opening", *label_columns)}
    return columns | {"wave_digest": wave_digests[rows]}


def _can_copy_to_processes(steps: StepSequence) -> bool:
    """Return whether `steps` use no GPU and are known to hold little memory.

    A plug-in, or a step that reads the corpus's files, may load a network or a table besides its parameters.
    """
    is_built_in = all(step.name in get_built_in_methods() for step in steps)
    reads_files = any({"waveform", *CORPUS_COLUMNS}.intersection(step.reads) for step in steps)
    archives = {archive for step in steps for archive in get_param_archives(step)}
    return (
        is_built_in
        and steps[0].config.device is CPU
        and not reads_files
        and sum(archive.count_bytes() for archive in archives) <= MAX_WORKER_PARAMETER_BYTES
    )


def _compute_archive_rows(step: Step[Any], batch: Batch) -> Arrays:
    return get_row_labels(batch) | compute_outputs(step, batch)


def _copy_columns(data: Data, columns: list[str], context: BuildContext) -> None:
    for batch in map(data.read, data.blocks(COPY_BATCH_SIZE)):
        context.archive.append_rows(get_row_labels(batch) | {name: batch[name] for name in columns})


def _train_method(method: Method[Any], training_sets: dict[str, StepOutput], context: BuildContext) -> None:
    """Write the parameters of `method`, and the digests of its training audio for the leakage check."""
    if method.uses_adaptation_data:
        method = copy.copy(method)
        method.adaptation_data = training_sets["adapt"].data
    params = method.train_in_passes(training_sets[method.trains_on].data, context)
    context.archive.write_arrays(compress_large_arrays(params))
    digests = [collect_audio_digests(output.unpooled_data) for output in training_sets.values()]
    context.archive.write_arrays(concatenate_batches(digests), "trained_on")
    context.archive.origin["learnt"] = True
