"""Fitting the calibration of an exported model's decisions, on the held-out speakers of its folds."""

import logging
import math
import os
from functools import partial

import msgspec
import numpy as np

from spkid.arrays import Array, Batch, group_rows
from spkid.audio.clips import make_clips
from spkid.core.data import Data
from spkid.experiment.calibration.plan import PlannedCalibration
from spkid.experiment.export.simulated_trials import (
    HeldOutSpeakers,
    draw_enrollment_seconds,
    load_enrollment,
    simulate_trials,
)
from spkid.inference.enrollment import EnrollmentFeatures, describe_enrollment, extract_enrollment_features
from spkid.inference.model import Model
from spkid.inference.thresholds.calibration import (
    CalibrationTrials,
    DecisionCalibration,
    LlrMap,
    compute_distance_terms,
    fit_calibration,
)
from spkid.inference.thresholds.domain_distance import DomainStatistics
from spkid.inference.thresholds.enrollment_quality import measure_enrollment
from spkid.inference.thresholds.store_offset import MAX_SPEAKERS, MIN_PAIRS
from spkid.parallel import map_in_threads
from spkid.scoring.calibration import DECISION_TARGET_PRIOR

log = logging.getLogger(__name__)

MAX_DOMAIN_ENROLLMENTS = 100
"""In each fold."""
MAX_HELD_OUT_TRIALS = 1000
"""Of each class."""


def _has_all_audio(utterances: Batch) -> bool:
    return all(clip.command or os.path.exists(clip.path) for clip in make_clips(utterances))


def _measure_enrollments(model: Model, utterances: Batch, max_count: int) -> Array:
    """Return the measures of at most `max_count` of the models in `utterances`, whole and cut short."""
    model_rows = group_rows(utterances["model"])
    model_rows = model_rows[:: -(-len(model_rows) // max_count)]
    rng = np.random.default_rng(0)

    def measure_model(item: tuple[Array, float]) -> Array:
        recordings = load_enrollment(model, utterances, *item)
        if model.ubm_system is None:  # Then no measure needs the systems' features.
            return measure_enrollment(model, EnrollmentFeatures(describe_enrollment(model, recordings), []))
        return measure_enrollment(model, extract_enrollment_features(model, recordings))

    items = [(rows, draw_enrollment_seconds(model, rng)) for rows in model_rows]
    return np.array(list(map_in_threads(measure_model, items)))


def _sample_held_out_trials(model: Model) -> tuple[Array, Array]:
    """Return the normalized scores and the target mask of a sample of the model's held-out trials."""
    impostors, targets = (
        scores[:: len(scores) // MAX_HELD_OUT_TRIALS + 1] for scores in model.held_out_scores
    )
    scores = model.score_scale.normalize_scores(np.concatenate([targets, impostors]))
    return scores, np.arange(len(scores)) < len(targets)


def _adapt_default_calibration(model: Model, measures: Array, enrollment: Data) -> DecisionCalibration:
    """Return the default offsets, which apply only beyond all the in-domain `measures`, as those are few.

    The experiment's `enrollment` is in-domain too, if it has the speakers for an offset of its own.
    """
    model_rows = group_rows(enrollment.column("model"))[:MAX_SPEAKERS]
    domain = DomainStatistics.from_measures(measures)
    if math.comb(len(model_rows), 2) >= MIN_PAIRS:
        utterances = enrollment.read(np.sort(np.concatenate(model_rows)))
        if _has_all_audio(utterances):
            measures = np.concatenate([measures, _measure_enrollments(model, utterances, MAX_SPEAKERS)])
    max_distance = float(compute_distance_terms(domain, measures).sum(-1).max())
    return msgspec.structs.replace(model.calibration, domain=domain, reference_distance=max_distance)


def calibrate_decisions(model: Model, planned: PlannedCalibration, enrollment: Data) -> DecisionCalibration:
    """Return the calibration of `model`, from the folds of `planned` and the experiment's `enrollment`."""
    scores, is_target = _sample_held_out_trials(model)
    llr_map = LlrMap.from_trials(scores, is_target) if is_target.any() else model.calibration.llr_map
    folds = list(map(partial(HeldOutSpeakers.from_fold, model), planned.folds, planned.fold_systems))
    if not all(_has_all_audio(fold.enrollment) and _has_all_audio(fold.tests) for fold in folds):
        log.warning("Warning: the background's audio is missing, so the thresholds get default offsets.")
        return msgspec.structs.replace(model.calibration, llr_map=llr_map)
    measures = np.concatenate(
        [_measure_enrollments(fold.model, fold.enrollment, MAX_DOMAIN_ENROLLMENTS) for fold in folds]
    )
    channel_trials = simulate_trials(folds)
    if not channel_trials:
        calibration = _adapt_default_calibration(model, measures, enrollment)
        return msgspec.structs.replace(calibration, llr_map=llr_map)
    # The held-out scores do not record their enrollments, so each is paired with any in-domain one.
    domain_trials = CalibrationTrials(scores, is_target, measures[np.arange(len(scores)) % len(measures)])
    normalize_scores = model.score_scale.normalize_scores
    channel_trials = [trials._replace(scores=normalize_scores(trials.scores)) for trials in channel_trials]
    trials = CalibrationTrials(*map(np.concatenate, zip(domain_trials, *channel_trials)))
    threshold = float(normalize_scores(np.array(model.threshold(DECISION_TARGET_PRIOR).score)))
    return fit_calibration(trials, measures, llr_map, threshold)
