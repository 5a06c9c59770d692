"""The calibration of a trained model's decisions, on scores in standard deviations of its impostor scores.

An enrollment that is unlike the training data matches every recording from its own channel. So a trial's
log-likelihood ratio is linear in its score and in the enrollment's squared `domain_distance`. The second
term, in units of the score, is the *offset*.
"""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from spkid.arrays import Array
from spkid.audio.clips import MIN_CLIP_SECONDS
from spkid.audio.quality import QualityMeasures
from spkid.inference.thresholds.domain_distance import DomainStatistics
from spkid.scoring.calibration import apply_calibration, train_decision_calibration

DEFAULTS_PATH = Path(__file__).with_name("default_calibration.json")
"""recipes/thresholds writes it."""


def _fit_linear_llr(inputs: Array, is_target: Array) -> tuple[Array, float]:
    """Return the weights [D] and the intercept of the log-likelihood ratio of `inputs` [trials, D]."""
    params = train_decision_calibration(inputs, np.empty((len(inputs), 0)), is_target)
    dim = inputs.shape[1]
    llrs = apply_calibration(np.eye(dim + 1, dim), None, params).astype(np.float64)
    return llrs[:-1] - llrs[-1], float(llrs[-1])


class LlrMap(msgspec.Struct, frozen=True):
    """An increasing linear map from decision scores to log-likelihood ratios."""

    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def from_trials(cls, decision_scores: Array, is_target: Array) -> LlrMap:
        """Fit the map to `decision_scores` [trials], which must have target and impostor trials."""
        weights, intercept = _fit_linear_llr(decision_scores[:, None], is_target)
        return cls(float(weights[0]), intercept)

    def convert_score(self, decision_score: float) -> float:
        return self.slope * decision_score + self.intercept


class OffsetCalibration(msgspec.Struct, frozen=True):
    """The map from an enrollment's measures to its offset."""

    domain: DomainStatistics
    reference_distance: float
    """The distance of the trials that give the threshold. Up to it, the offset is 0."""
    offset_slope: float
    """The offset for each unit of squared distance."""

    def compute_offsets(self, measures: Array) -> Array:
        """Return the offsets [...] for the enrollments' `measures` [..., `EnrollmentMeasures`]."""
        squared_distances = np.square(compute_distance_terms(self.domain, measures).sum(-1))
        return self.offset_slope * np.maximum(squared_distances - self.reference_distance**2, 0)

    def recenter(self, measures: Array) -> OffsetCalibration:
        """Return the map for which enrollments with these `measures` are in-domain."""
        domain = self.domain.recenter(measures)
        return OffsetCalibration(domain, _compute_median_distance(domain, measures), self.offset_slope)


class DecisionCalibration(OffsetCalibration, frozen=True):
    """What a model file stores for its decisions."""

    llr_map: LlrMap
    warning_offset: float
    """Above this offset, most of the calibration's target trials were rejected."""
    max_offset: float
    """Above this offset, all of them were."""


class CalibrationTrials(NamedTuple):
    """Held-out trials: normalized `scores` [trials], `is_target` [trials], `measures` [trials, measures]."""

    scores: Array
    is_target: Array
    measures: Array


class DefaultCalibration(msgspec.Struct, frozen=True):
    """A calibration from those of several models.

    The in-domain means of another model follow from what every model file records.
    """

    calibration: DecisionCalibration
    min_deviations: list[float]
    ubm_weights: list[list[float]]
    """From `compute_ubm_terms` to the mean divergence and likelihood deficit, [terms, 2]."""
    log_scale_weights: list[list[float]]
    """And to the logarithms of the divergence's deviation and of the offset's slope."""
    quantile_gaps: list[float]
    """How far the means of the other measures are below the values of `convert_training_quality`."""


@cache
def _read_defaults() -> DefaultCalibration:
    return msgspec.json.decode(DEFAULTS_PATH.read_bytes(), type=DefaultCalibration)


def compute_distance_terms(domain: DomainStatistics, measures: Array) -> Array:
    """Return the terms [..., causes] of the distance, in deviations of at least the defaults' minimum."""
    return domain.compute_excess(measures, _read_defaults().min_deviations)


def _compute_median_distance(domain: DomainStatistics, measures: Array) -> float:
    return float(np.median(compute_distance_terms(domain, measures).sum(-1)))


def fit_calibration(
    trials: CalibrationTrials, domain_measures: Array, llr_map: LlrMap, threshold: float
) -> DecisionCalibration:
    """Fit the offsets to `trials`, which are in-domain and on other channels.

    `domain_measures` are those of in-domain enrollments, and `threshold` is their normalized one.
    """
    domain = DomainStatistics.from_measures(domain_measures)
    squared_distances = np.square(compute_distance_terms(domain, trials.measures).sum(-1))
    weights, _ = _fit_linear_llr(np.column_stack([trials.scores, -squared_distances]), trials.is_target)
    calibration = DecisionCalibration(
        domain,
        reference_distance=_compute_median_distance(domain, domain_measures),
        offset_slope=max(float(weights[1] / weights[0]), 0),
        llr_map=llr_map,
        warning_offset=0,
        max_offset=0,
    )
    offsets = calibration.compute_offsets(trials.measures[trials.is_target])
    is_accepted = trials.scores[trials.is_target] - offsets >= threshold
    # The split that puts the most accepted targets below it and the most rejected ones above it.
    order = offsets.argsort()
    split_index = np.cumsum(np.where(is_accepted[order], 1, -1)).argmax()
    return msgspec.structs.replace(
        calibration,
        warning_offset=float(offsets[order[split_index]]),
        max_offset=float(offsets[is_accepted].max(initial=0)),
    )


def compute_ubm_terms(component_count: int, speaker_count: int) -> list[float]:
    """Return the terms that predict how far an in-domain enrollment is from a UBM.

    The divergence scales with the logarithm of the UBM's size, and a UBM of few speakers fits no new one.
    """
    return [1, math.log(math.log1p(component_count)), 1 / max(speaker_count, 1)]


def convert_training_quality(quality: QualityMeasures) -> Array:
    """Return the poor quantiles in a model file as the four `EnrollmentMeasures` of single recordings."""
    log_seconds = math.log(max(quality.seconds, MIN_CLIP_SECONDS))
    return np.negative([log_seconds, quality.snr_db, quality.crest_factor_db, quality.decay_db])


def make_default_calibration(
    component_count: int, speaker_count: int, training_quality: QualityMeasures
) -> DecisionCalibration:
    """Return the calibration of a model that has none of its own.

    The gaps would overrate a uniform corpus, so no mean is taken to be better than the default one.
    """
    defaults = _read_defaults()
    domain = defaults.calibration.domain
    ubm_terms = compute_ubm_terms(component_count, speaker_count)
    ubm_means = np.dot(ubm_terms, defaults.ubm_weights)
    divergence_deviation, offset_slope = np.exp(np.dot(ubm_terms, defaults.log_scale_weights)).tolist()
    recording_means = convert_training_quality(training_quality) - defaults.quantile_gaps
    domain = msgspec.structs.replace(
        domain,
        means=[*ubm_means.tolist(), *np.maximum(recording_means, domain.means[2:]).tolist()],
        deviations=[divergence_deviation, *domain.deviations[1:]],
    )
    return msgspec.structs.replace(defaults.calibration, domain=domain, offset_slope=offset_slope)
