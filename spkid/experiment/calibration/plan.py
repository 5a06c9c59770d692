"""The nodes for calibration and fusion. Every system is trained and scored again on each fold."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from spkid.config.sections import CalibrationSettings
from spkid.core.settings import Config, GeneralSettings
from spkid.engine.node import Node
from spkid.errors import SpkidError
from spkid.experiment.calibration.folds import (
    Fold,
    get_fold_warnings,
    make_background_folds,
    make_enrollment_folds,
)
from spkid.experiment.calibration.quality import MeasureSelection, add_trial_quality, select_measures
from spkid.experiment.calibration.regression import (
    CALIBRATION_VERSION,
    ScoredFold,
    build_calibration,
    build_fused_scores,
)
from spkid.experiment.planning.planner import Planner, augment_roles
from spkid.experiment.planning.scoring import add_scores
from spkid.experiment.prepared_corpus import UtteranceSet
from spkid.features.augmentation import Augment
from spkid.scoring.quality_measures import SignalMeasurement
from spkid.systems.system import System

MIN_SPEAKERS_TO_SHARE_PARAMS = 200
"""With this many training speakers in a fold, a shareable method depends so little on any held-out speaker
that the fold does not train it again."""


@dataclass(frozen=True)
class SystemSet:
    """The systems of a run, and its `roles` without augmented copies.

    Unless `has_background`, the `background` role is the enrollment.
    """

    config: Config
    planners: list[Planner[System]]
    roles: dict[str, UtteranceSet]
    has_background: bool

    @property
    def systems(self) -> list[System]:
        """The system of each planner."""
        return [planner.system for planner in self.planners]

    @cached_property
    def measure_selection(self) -> MeasureSelection | None:
        """The result of `select_measures`, or None if the run does not calibrate."""
        if not is_calibrated(self.config):
            return None
        return select_measures(self.config[CalibrationSettings], self.systems, self.roles)


class PlannedCalibration(NamedTuple):
    """The node of `calibration.h5`, and the utterances and the systems of each of its folds."""

    node: Node
    folds: list[ScoredFold]
    fold_systems: list[list[System]]


def is_calibrated(config: Config) -> bool:
    """Return whether the run calibrates its scores, as every fusion does."""
    return config[CalibrationSettings].enabled or bool(config.systems)


def can_hold_out_impostors(system_set: SystemSet) -> bool:
    """Return whether the systems train on no enrollment, and the background has enough speakers for folds."""
    methods = (method for system in system_set.systems for method in system.get_methods())
    training_roles = {method.trains_on for method in methods if method.learns}
    if not system_set.has_background or training_roles - {"background", "adapt"}:
        return False
    background = system_set.roles["background"].data
    settings = system_set.config[CalibrationSettings]
    return make_background_folds(background, settings, seed=0, is_text_dependent=False) is not None


def add_calibration(system_set: SystemSet) -> PlannedCalibration:
    """Add the node of `calibration.h5`. Without calibration it holds only the held-out trials."""
    settings = system_set.config[CalibrationSettings]
    seed = system_set.config[GeneralSettings].seed
    source = system_set.roles["background"]
    folds = None
    if system_set.has_background:
        is_text_dependent = any(system.scorer.uses_text for system in system_set.systems)
        folds = make_background_folds(source.data, settings, seed, is_text_dependent)
    keeps_background = system_set.has_background and folds is None
    if folds is None:
        source = system_set.roles["enrol"]
        if np.isin(source.data.column("sound"), system_set.roles["test"].data.column("sound")).any():
            raise SpkidError(
                "The background is too small for calibration, and the trial list also tests the enrollment "
                "audio. Give a larger --background, or set calibration.enabled=false."
            )
        folds = make_enrollment_folds(source.data, settings, seed)
    scored_folds, fold_systems = zip(
        *(
            _add_fold(system_set, source, fold, f"fold{number}.", keeps_background)
            for number, fold in enumerate(folds, 1)
        )
    )
    node = _add_calibration_node(system_set, list(scored_folds), get_fold_warnings(source.data, folds))
    return PlannedCalibration(node, list(scored_folds), list(fold_systems))


def add_fusion(system_set: SystemSet, calibration: Node, name: str, system_scores: list[Node]) -> Node:
    """Add and return the node `name`, which applies `calibration` to `system_scores`."""
    first_planner = system_set.planners[0]
    graph = first_planner.graph
    settings = system_set.config[CalibrationSettings]
    quality = add_trial_quality(system_set.planners, settings, system_set.measure_selection)
    score_archives = list(map(graph.get_archive, system_scores))
    params = graph.get_archive(calibration)
    scored_trials = ScoredFold(
        first_planner.roles["enrol"].data, first_planner.roles["test"].data, score_archives, quality
    )
    node = Node(
        kind="scores",
        stage="score",
        requirements={
            "calibration": {"trained": calibration.key},
            "scores": {"trained": [scores.key for scores in system_scores]},
        },
        build_parameters={},
        task=partial(build_fused_scores, scored_trials, params, first_planner.trials),
        inputs=[*score_archives, params, *quality.archives],
    )
    return graph.add_node(name, node)


def _add_fold(
    system_set: SystemSet, source: UtteranceSet, fold: Fold, prefix: str, keeps_background: bool
) -> tuple[ScoredFold, list[System]]:
    """Add the nodes that train every system on one `fold` of `source`, and score its trials."""
    config = system_set.config
    augments_tests = is_calibrated(config) and all(system.reads_audio for system in system_set.systems)
    augmented_fraction = config[CalibrationSettings].changed if augments_tests else 0
    rng = np.random.default_rng(config[GeneralSettings].seed)
    rows_to_augment = np.flatnonzero(rng.random(len(fold.test_rows)) < augmented_fraction)
    planners = []
    for parent in system_set.planners:
        roles = _make_fold_roles(parent, source, fold, keeps_background)
        if len(rows_to_augment):
            tests = roles["test"]
            augmented_tests = parent.system.get_method(Augment).add_copies(tests.data, rows_to_augment)
            roles["test"] = tests.with_copies(augmented_tests)
        speaker_count = len(set(roles["background"].data.column("speaker").tolist()))
        shares_params = system_set.has_background and speaker_count >= MIN_SPEAKERS_TO_SHARE_PARAMS
        planner = Planner(
            parent.context,
            System,
            parent.config,
            roles,
            prefix=prefix + parent.prefix,
            is_fold=True,
            shared_params_source=parent if shares_params else None,
        )
        planners.append(planner)
    score_archives = [planner.graph.get_archive(add_scores(planner)) for planner in planners]
    quality = add_trial_quality(
        planners, config[CalibrationSettings], system_set.measure_selection, is_fold=True
    )
    roles = planners[0].roles
    scored_fold = ScoredFold(roles["enrol"].data, roles["test"].data, score_archives, quality)
    return scored_fold, [planner.system for planner in planners]


def _make_fold_roles(
    parent: Planner[System], source: UtteranceSet, fold: Fold, keeps_background: bool
) -> dict[str, UtteranceSet]:
    """Return a fold's roles. Its background is all of the parent's, or the fold's rows and their copies."""
    background = parent.roles["background"]
    if not keeps_background:
        corpus_rows = source.data.column("corpus_row")[fold.background_rows]
        is_in_fold = np.isin(background.data.column("corpus_row"), corpus_rows)
        background = background.select(np.flatnonzero(is_in_fold))
    enrollment = source.select(fold.enrollment_rows).with_columns({"model": fold.model_names})
    roles = augment_roles(parent.system, {"enrol": enrollment})
    return roles | {"background": background, "test": source.select(fold.test_rows)}


def _describe_quality(system_set: SystemSet) -> dict[str, Any]:
    """Return what the quality measures depend on, for the cache key."""
    description: dict[str, Any] = {"used": system_set.config[CalibrationSettings].uses_quality}
    if selection := system_set.measure_selection:
        description |= selection._asdict() | {"version": SignalMeasurement.version}
    return description


def _add_calibration_node(system_set: SystemSet, folds: list[ScoredFold], warnings: list[str]) -> Node:
    settings = system_set.config[CalibrationSettings]
    trains_regression = is_calibrated(system_set.config)
    lineages = {planner.prefix: planner.get_lineage(planner.system.norm) for planner in system_set.planners}
    score_archives = [archive for fold in folds for archive in fold.score_archives]
    quality_archives = [archive for fold in folds for archive in fold.quality.archives]
    hashed_settings = msgspec.to_builtins(settings)
    del hashed_settings["measures"]  # The requirements have those that are in effect.
    node = Node(
        kind="calibration",
        stage="calibrate",
        requirements=lineages | {"quality": _describe_quality(system_set)},
        build_parameters={
            "version": CALIBRATION_VERSION,
            "calibration": hashed_settings | {"enabled": trains_regression, "quality": settings.uses_quality},
            "cautions": warnings,
            "folds": [archive.path.stem for archive in score_archives],
        },
        task=partial(build_calibration, folds, settings, trains_regression),
        inputs=score_archives + quality_archives,
    )
    return system_set.planners[0].graph.add_node("calibration", node)
