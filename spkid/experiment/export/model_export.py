"""Export of an experiment's trained systems and its thresholds as one model file."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from spkid.arrays import Arrays, Batch, concatenate_batches, make_text_column
from spkid.config.sections import CalibrationSettings
from spkid.core.data import Data
from spkid.core.method import Method, Scorer
from spkid.errors import SpkidError, raise_if_errors
from spkid.experiment.calibration.plan import (
    PlannedCalibration,
    add_calibration,
    can_hold_out_impostors,
    is_calibrated,
)
from spkid.experiment.calibration.regression import TRIAL_COLUMNS
from spkid.experiment.experiment import Experiment
from spkid.experiment.export.decision_calibration import calibrate_decisions
from spkid.experiment.export.enrolled_impostors import compute_experiment_offset
from spkid.experiment.export.held_out_scores import select_held_out_scores
from spkid.experiment.export.training_audio import measure_training_audio
from spkid.experiment.plan import Plan
from spkid.experiment.planning.planner import Planner, collect_audio_digests
from spkid.experiment.results import is_evaluated
from spkid.experiment.saved_config import load_saved_config
from spkid.features.augmentation import AugmentSettings
from spkid.inference.model import CLOSED_SET_MESSAGE, Model
from spkid.inference.model_file import ModelContents, ModelMetadata, compute_content_key, has_same_parameters
from spkid.inference.scorer_capabilities import ProvidesHeldOutScores
from spkid.inference.thresholds.rates import Rate, parse_rate
from spkid.systems.chain import get_param_archives
from spkid.systems.system import System

log = logging.getLogger(__name__)

DEFAULT_FAR = 0.01


class _ModelArrays(NamedTuple):
    """The groups of arrays in `ModelContents`."""

    fusion: Batch
    held_out_scores: Batch
    training_recordings: Batch


def export(
    exp: str | os.PathLike[str],
    path: str | os.PathLike[str],
    far: Rate | None = None,
    jobs: int | None = None,
    executor: str | None = None,
) -> Model:
    """Write the model of the experiment in the directory `exp` to `path`, training whatever is missing.

    `far` is the model's default false-accept rate: 1%, or that of the file that it replaces.
    """
    path = Path(path)
    config = load_saved_config(Path(exp), [f"cluster.executor={executor}"] if executor else [])
    existing_model = _load_existing_model(path)
    default_far = existing_model.far if existing_model else DEFAULT_FAR
    rate = parse_rate(default_far if far is None else far)
    for system_config in config.systems.values() or [config]:
        raise_if_errors("This system cannot be exported:", _find_export_problems(System(system_config)))
    has_fusion = is_calibrated(config)
    experiment = Experiment(Path(exp), config, jobs)
    with experiment.open_session():
        plan = experiment.make_plan()
        _check_results_current(experiment, plan, exp)
        systems = [planner.system for planner in plan.system_set.planners]
        arrays, planned_calibration = _build_arrays(
            experiment, plan, has_fusion, needs_thresholds=far is not None
        )
        # A speaker store is useless without its model, so only the same model may be overwritten.
        if existing_model and not has_same_parameters(existing_model.contents, systems, arrays.fusion):
            raise SpkidError(_describe_conflict(path))
        training_audio = measure_training_audio(plan.system_set.roles["background"].data, systems)
        metadata = ModelMetadata(
            key=existing_model.key if existing_model else compute_content_key(systems, arrays.fusion),
            far=rate,
            has_fusion=has_fusion,
            fusion_uses_quality=has_fusion and config[CalibrationSettings].uses_quality,
            threshold_offset=0.0,
            min_speech_seconds=training_audio.min_speech_seconds,
            max_steadiness=training_audio.max_steadiness,
            training_quality=training_audio.quality,
        )
        contents = ModelContents(systems, metadata, *arrays)
        model = Model.from_contents(contents, path)
        if model.uses_offsets and planned_calibration:
            metadata = msgspec.structs.replace(
                metadata,
                threshold_offset=compute_experiment_offset(model, experiment, plan),
                calibration=calibrate_decisions(
                    model, planned_calibration, plan.system_set.roles["enrol"].data
                ),
            )
        replace(contents, metadata=metadata).write_file(path)
    return Model(path)


def _describe_conflict(path: Path) -> str:
    return f"{path} exists, and is not this model. Remove it, or name another file."


def _load_existing_model(path: Path) -> Model | None:
    try:
        return Model(path) if path.exists() else None
    except SpkidError as error:
        raise SpkidError(f"{_describe_conflict(path)}\n{error}") from None


def _find_export_problems(system: System) -> list[str]:
    problems = [
        f"{method.name} is trained on all its speakers together, so it cannot enrol one more."
        for method in system.get_methods()
        if isinstance(method, Scorer) and not method.can_enrol_new_speakers
    ]
    if not system.reads_audio:
        problems.append("It starts from features or embeddings that another program made, not from audio.")
    augment = system.config[AugmentSettings]
    if augment.enrolment and (augment.noises or augment.responses):
        problems.append(
            "Its enrollment needs the directories in augment.noises or augment.responses. Leave those empty."
        )
    return problems


def _check_results_current(experiment: Experiment, plan: Plan, exp: str | os.PathLike[str]) -> None:
    """Raise `SpkidError` if the experiment has published metrics of another corpus or system."""
    directory = experiment.directory
    has_results = "evaluate" in directory.state["published"]
    if has_results and not is_evaluated(directory, plan.corpus.archive.origin["key"], plan.scores.key):
        raise SpkidError(
            f"The corpus, the config or spkid has changed since {exp} ran, so its results are not "
            f"this model's. Run `spkid evaluate --exp {exp}` first."
        )


def _load_scorer_held_out_scores(system: System) -> Arrays:
    """Return the held-out scores that the scorer ships, if any, provided that no normalization follows it."""
    if system.is_calibrated and isinstance(system.scorer, ProvidesHeldOutScores):
        return dict(system.scorer.load_held_out_scores())
    return {}


def _build_arrays(
    experiment: Experiment, plan: Plan, has_fusion: bool, needs_thresholds: bool
) -> tuple[_ModelArrays, PlannedCalibration | None]:
    """Build the systems' parameters and any calibration folds, and return the other arrays and the folds."""
    systems = [planner.system for planner in plan.system_set.planners]
    held_out_scores = {} if has_fusion else _load_scorer_held_out_scores(systems[0])
    uses_folds = not held_out_scores and can_hold_out_impostors(plan.system_set)
    if needs_thresholds and not (held_out_scores or uses_folds):
        raise SpkidError(f"--far changes nothing, as this system {CLOSED_SET_MESSAGE}")

    training_data = _plan_training_data(plan)
    methods = [method for system in systems for method in system.get_methods()]
    archives = {archive for method in methods for archive in get_param_archives(method)}
    archives |= {archive for data in training_data for archive in data.get_archives(["wave_digest"])}
    planned_calibration = add_calibration(plan.system_set) if uses_folds else None
    if planned_calibration:
        fold_systems = [system for fold in planned_calibration.fold_systems for system in fold]
        methods = [method for system in fold_systems for method in system.get_methods()]
        archives |= {archive for method in methods for archive in get_param_archives(method)}
    calibration_node = planned_calibration.node if planned_calibration else plan.calibration
    experiment.build([*experiment.graph.get_producers(archives), *filter(None, [calibration_node])])

    fusion = {}
    if calibration_node:
        calibration = experiment.graph.get_archive(calibration_node)
        fusion = {name: calibration[name] for name in calibration if name not in TRIAL_COLUMNS}
        if uses_folds:
            held_out_scores = select_held_out_scores(calibration, has_fusion)._asdict()
            for warning in calibration.origin["made_with"]["cautions"]:
                log.warning("Warning: %s", warning)
    training_recordings = _describe_training_recordings(training_data, plan.system_set.roles["enrol"].data)
    return _ModelArrays(fusion, held_out_scores, training_recordings), planned_calibration


def _plan_training_data(plan: Plan) -> list[Data]:
    """Return the utterances of each role that a method is trained on, as far as the first such front end."""
    first_trained: dict[str, tuple[Planner[System], Method[Any]]] = {}
    for planner in plan.system_set.planners:
        for method in planner.system.get_methods():
            for role in method.training_roles:
                first_trained.setdefault(role, (planner, method))
    return [
        planner.add_steps(planner.system.get_input_steps(method)[:2], role).data
        for role, (planner, method) in sorted(first_trained.items())
    ]


def _describe_training_recordings(training_data: list[Data], enrollment: Data) -> Arrays:
    """Return `ModelContents.training_recordings`."""
    if not training_data:
        return {}
    recordings = concatenate_batches([collect_audio_digests(data, "speaker") for data in training_data])
    enrolled_names = set(enrollment.column("speaker").tolist()) & set(recordings["speaker"].tolist())
    return recordings | {"enrolled": make_text_column(sorted(enrolled_names))}
