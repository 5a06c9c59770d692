"""The quality measures of an experiment's trials: which it can have, and the archives that they need."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from spkid.arrays import Array, Arrays, concatenate_batches, encode_labels
from spkid.config.sections import CalibrationSettings
from spkid.core.data import Data
from spkid.core.settings import Config
from spkid.experiment.planning.planner import Planner, get_input_archives, make_method_blocks
from spkid.experiment.planning.scoring import add_models
from spkid.experiment.prepared_corpus import UtteranceSet
from spkid.features.extractor import Features
from spkid.formats.archive import Archive
from spkid.parallel import map_in_threads
from spkid.scoring.quality_measures import (
    MEASURE_NAMES,
    SignalMeasurement,
    compute_log_norms,
    compute_norm_measure,
    compute_signal_measures,
    compute_trial_quality,
    get_cohort_measure,
    stack_measures,
)
from spkid.systems.chain import Chain, ParamsProvider, get_param_archives
from spkid.systems.measure_sources import find_cohort_system, find_embedding_system
from spkid.systems.system import System

log = logging.getLogger(__name__)

NORM_BATCH_SIZE = 256


class MeasureSelection(NamedTuple):
    """The measures that a run takes of both sides of a trial."""

    names: tuple[str, ...]
    has_audio: bool
    """If false, a duration is the one that the corpus lists."""


class QualityTable(NamedTuple):
    """The measures [rows, measures] of the tests, and of the models in sorted order if they have any."""

    tests: Array
    models: Array | None = None

    def select_trials(self, test_rows: Array, model_rows: Array) -> Array:
        """Return the calibration's quality input for these row indices, which broadcast."""
        if self.models is None:
            return self.tests[test_rows]
        return compute_trial_quality(self.models[model_rows], self.tests[test_rows])


class MeasureSource(Protocol):
    """The provider of some measures of both sides."""

    @property
    def archives(self) -> set[Archive]:
        """The archives that must exist before `compute_measures`."""

    def compute_measures(self) -> tuple[Arrays, Arrays]:
        """Return the models' measures and the tests' measures, by name."""


@dataclass(frozen=True)
class TrialQuality:
    """The planned quality input of a calibration.

    If `measure_names` is None, it is the `quality` column of `tests`, or empty if they have none.
    """

    tests: Data
    model_count: int = 0
    measure_names: tuple[str, ...] | None = None
    sources: Sequence[MeasureSource] = ()

    @property
    def archives(self) -> set[Archive]:
        """The archives that must exist before `compute_table`."""
        return self.tests.get_archives(["quality"]).union(*(source.archives for source in self.sources))

    def compute_table(self) -> QualityTable:
        """Read or compute the measures of every model and test."""
        tests = self.tests
        if self.measure_names is None:
            has_column = "quality" in tests.sources
            return QualityTable(
                tests.column("quality") if has_column else np.empty((tests.count, 0), np.float32)
            )
        model_measures: Arrays = {}
        test_measures: Arrays = {}
        for source in self.sources:
            model_columns, test_columns = source.compute_measures()
            model_measures |= model_columns
            test_measures |= test_columns
        return QualityTable(
            tests=stack_measures(test_measures, self.measure_names, tests.count),
            models=stack_measures(model_measures, self.measure_names, self.model_count),
        )


def select_measures(
    settings: CalibrationSettings, systems: Sequence[System], roles: dict[str, UtteranceSet]
) -> MeasureSelection | None:
    """Return the requested measures that the run can have, and log the others.

    None stands for no measures of both sides: only a front end's `quality` column, if that is enabled.
    """
    if not settings.uses_quality:
        return None
    if not settings.measures and any(Features in system for system in systems):
        if settings.quality:
            log.info("Calibration uses the test's duration and SNR. calibration.measures selects others.")
        return None
    if not (settings.measures or settings.quality):
        log.info("Calibration uses no quality measures. calibration.quality=true enables them.")
        return None

    has_audio = all(utterances.data.column("rate").all() for utterances in roles.values())
    reasons = {}
    if not has_audio:
        reasons["snr"] = "some utterances have no audio"
        if not all((utterances.data.column("seconds") > 0).all() for utterances in roles.values()):
            reasons["duration"] = "some utterances have neither audio nor a listed duration"
    if find_embedding_system(systems) is None:
        reasons["norm"] = "no system extracts embeddings"
    if find_cohort_system(systems) is None:
        reasons["cohort"] = "no system has a cohort (norm.method)"
    requested_names = [name for name in MEASURE_NAMES if name in (settings.measures or MEASURE_NAMES)]
    for name in requested_names:
        if name in reasons:
            log.warning("Warning: calibration omits the quality measure %s, as %s.", name, reasons[name])
    return MeasureSelection(tuple(name for name in requested_names if name not in reasons), has_audio)


def add_trial_quality(
    planners: list[Planner[System]],
    settings: CalibrationSettings,
    selection: MeasureSelection | None,
    is_fold: bool = False,
) -> TrialQuality:
    """Add the nodes that the measures of the `planners`' trials need, and return those measures."""
    tests = planners[0].roles["test"].data
    if selection is None:
        tables = [planner.add_steps(planner.system.steps, "test").data for planner in planners]
        tables_with_quality = (data for data in tables if settings.uses_quality and "quality" in data.sources)
        return TrialQuality(next(tables_with_quality, Data(tests.count, {})))
    systems = [planner.system for planner in planners]
    sources: list[MeasureSource] = []
    if "duration" in selection.names or "snr" in selection.names:
        sources.append(_add_signal_source(planners[0], selection.has_audio, is_fold))
    if "norm" in selection.names and (index := find_embedding_system(systems)) is not None:
        steps = systems[index].steps
        sources.append(
            _NormSource(*(planners[index].add_steps(steps, role).data for role in ("enrol", "test")))
        )
    if "cohort" in selection.names and (index := find_cohort_system(systems)) is not None:
        sources.append(_add_cohort_source(planners[index]))
    model_names, _ = encode_labels(planners[0].roles["enrol"].data.column("model"))
    return TrialQuality(Data(tests.count, {}), len(model_names), selection.names, sources)


def _add_signal_source(parent: Planner[System], has_audio: bool, is_fold: bool) -> _SignalSource:
    enrollment = parent.roles["enrol"]
    if "copy" in enrollment.data.sources:  # An augmented copy adds no speech.
        enrollment = enrollment.select(np.flatnonzero(enrollment.data.column("copy") == 0))
    roles = {"enrol": enrollment, "test": parent.roles["test"]}
    if not has_audio:
        return _SignalSource(*(_attach_listed_durations(utterances.data) for utterances in roles.values()))
    planner = Planner(
        parent.context, _make_signal_chain, parent.config, roles, prefix=parent.prefix, is_fold=is_fold
    )
    step = planner.system.get_method(SignalMeasurement)
    steps = [*planner.system.get_input_steps(step), step]
    return _SignalSource(*(planner.add_steps(steps, role).data for role in roles))


def _make_signal_chain(config: Config, get_params: ParamsProvider) -> Chain:
    return Chain(config, SignalMeasurement, get_params)


def _attach_listed_durations(data: Data) -> Data:
    return data.with_columns(
        {"signal": np.column_stack([data.column("seconds"), np.full(data.count, np.nan)])}
    )


def _add_cohort_source(planner: Planner[System]) -> _CohortSource:
    _, *z_norm_nodes = add_models(planner)
    tests = planner.add_steps(planner.system.steps, "test").data
    return _CohortSource(planner.system, list(map(planner.graph.get_archive, z_norm_nodes)), tests)


def _make_group_indices(enrollment: Data, tests: Data) -> tuple[Array, Array]:
    """Return the index of each enrollment utterance's model, and of each test."""
    return encode_labels(enrollment.column("model"))[1], np.arange(tests.count)


@dataclass(frozen=True)
class _SignalSource:
    enrollment: Data
    tests: Data

    @property
    def archives(self) -> set[Archive]:
        return self.enrollment.get_archives(["signal"]) | self.tests.get_archives(["signal"])

    def compute_measures(self) -> tuple[Arrays, Arrays]:
        model_indices, test_indices = _make_group_indices(self.enrollment, self.tests)
        return (
            compute_signal_measures(self.enrollment.column("signal"), model_indices),
            compute_signal_measures(self.tests.column("signal"), test_indices),
        )


@dataclass(frozen=True)
class _NormSource:
    enrollment: Data
    tests: Data

    @property
    def archives(self) -> set[Archive]:
        return self.enrollment.get_archives(["raw"]) | self.tests.get_archives(["raw"])

    def compute_measures(self) -> tuple[Arrays, Arrays]:
        model_indices, test_indices = _make_group_indices(self.enrollment, self.tests)
        return (
            compute_norm_measure(_read_log_norms(self.enrollment), model_indices),
            compute_norm_measure(_read_log_norms(self.tests), test_indices),
        )


def _read_log_norms(data: Data) -> Array:
    blocks = data.blocks(NORM_BATCH_SIZE, by_duration=False)
    return np.concatenate(
        list(map_in_threads(lambda rows: compute_log_norms(data.read(rows)["raw"]), blocks))
    )


@dataclass(frozen=True)
class _CohortSource:
    system: System
    z_norm_archives: list[Archive]
    """The models' impostor statistics; empty without Z-norm."""
    tests: Data

    @property
    def archives(self) -> set[Archive]:
        test_archives = get_input_archives(self.system.scorer, self.tests)
        return {*self.z_norm_archives, *test_archives, *get_param_archives(self.system.norm)}

    def compute_measures(self) -> tuple[Arrays, Arrays]:
        norm = self.system.norm
        blocks = make_method_blocks(self.system.scorer, self.tests)
        statistics = map_in_threads(
            lambda rows: norm.compute_t_norm_statistics(self.tests.read(rows)), blocks
        )
        model_measures = get_cohort_measure(self.z_norm_archives[0]) if self.z_norm_archives else {}
        return model_measures, get_cohort_measure(concatenate_batches(list(statistics)))
