"""The decision on one trial.

Its log-likelihood ratio increases with its *decision score*, so the threshold is applied to that. It is the
scorer's own ratio if it has one, or else the normalized score (`score_scale`), less an offset.
"""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.errors import SpkidError, UnsuitedAudio
from spkid.formats import migrations
from spkid.inference.audio_checks import CHANNEL_MISMATCH_ADVICE
from spkid.inference.model import Model
from spkid.inference.speaker_store import Tuning
from spkid.inference.thresholds.base_threshold import (
    Threshold,
    compute_cohort_threshold,
    compute_empirical_threshold,
    compute_llr_threshold,
)
from spkid.inference.thresholds.calibration import LlrMap, compute_distance_terms
from spkid.inference.thresholds.domain_distance import MEASURE_CAUSES
from spkid.inference.thresholds.rates import Rate, compute_trial_rate
from spkid.inference.trial_scoring import TrialScores

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DecisionRule:
    """Accept at the false-accept rate `far`, at the score `threshold`, or always if `closed_set`.

    With none of them, the rate is the model's.
    """

    far: Rate | None = None
    threshold: float | None = None
    closed_set: bool = False

    def __post_init__(self) -> None:
        if (self.far is not None) + (self.threshold is not None) + self.closed_set > 1:
            raise SpkidError("Give at most one of --far, --threshold and --closed-set.")
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise SpkidError(f"Expected a finite threshold, got {self.threshold}.")

    @property
    def uses_rate(self) -> bool:
        return self.threshold is None and not self.closed_set

    def check_model(self, model: Model) -> None:
        """Raise `SpkidError` if the rate is invalid, or `model` cannot convert it to a threshold."""
        if self.uses_rate:
            model.check_open_set(self.far)


class TrialOffsets(NamedTuple):
    """The offsets of enrollments, each [...]."""

    quality: Array
    """From the enrollment's own measures."""
    untuned: Array
    """The largest of the estimates of a shared channel's effect, of which `quality` is one."""
    tuned: Array


@dataclass(frozen=True)
class StoreStatistics:
    """What a speaker store shows about impostor scores on its own audio."""

    tuning: Tuning | None = None
    offset: float = 0
    """From `store_offset`."""

    @cached_property
    def impostor_scores(self) -> Array:
        """The scores of the tuning, in descending order."""
        groups = self.tuning.groups if self.tuning else []
        return -np.sort(-np.array([score for group in groups for score in group.scores]))

    def compute_offsets(self, model: Model, measures: Array) -> TrialOffsets:
        """Return the offsets for the enrollments' `measures` [..., measures]."""
        quality = compute_quality_offsets(model, measures)
        untuned = np.maximum(quality, max(self.offset, model.contents.metadata.threshold_offset))
        return TrialOffsets(
            quality, untuned, self.tuning.compute_offsets(measures) if self.tuning else untuned
        )


class Decision(NamedTuple):
    """`threshold` is on the scale of the model's scores. A value that does not apply is None."""

    is_accepted: bool
    threshold: float | None
    far: float | None
    extrapolated: bool
    llr: float | None


def compute_raw_decision_scores(model: Model, trial_scores: TrialScores) -> Array:
    """Return the decision scores [speakers] before any offset."""
    if trial_scores.llrs is not None:
        return trial_scores.llrs
    return model.score_scale.normalize_scores(trial_scores.scores)


def compute_quality_offsets(model: Model, measures: Array) -> Array:
    """Return the offsets [...] for the enrollments' `measures` [..., measures]."""
    if not model.uses_offsets:
        return np.zeros(measures.shape[:-1])
    return model.calibration.compute_offsets(measures)


def compute_decision_threshold(
    model: Model, far: Rate | None, speaker_count: int, statistics: StoreStatistics, offsets: TrialOffsets
) -> tuple[Threshold, float]:
    """Return the decision score at which an impostor matches any of `speaker_count` at the rate `far`.

    The second result is the one of `offsets` that the trial's raw decision score is lowered by.
    """
    rate = model.resolve_far(far)
    if model.has_llr_scorer:
        untuned = compute_llr_threshold(rate, speaker_count)
    else:
        base = model.threshold(far, speaker_count)
        untuned = base._replace(score=float(model.score_scale.normalize_scores(np.array(base.score))))
    untuned_offset = float(offsets.untuned)
    tuned_offset = float(offsets.tuned)
    tuning = statistics.tuning
    if tuning is None:
        return untuned, untuned_offset
    impostor_scores = statistics.impostor_scores
    if tuning.is_approximate and model.has_llr_scorer:
        impostor_scores = migrations.convert_normalized_scores_to_llrs(impostor_scores)
    tuned = compute_empirical_threshold(impostor_scores, compute_trial_rate(rate, speaker_count))
    # Too few trials, or approximate scores, can show that the threshold is too low, but not too high.
    may_lower = not (tuned.extrapolated or tuning.is_approximate)
    if may_lower or tuned.score + tuned_offset > untuned.score + untuned_offset:
        return tuned, tuned_offset
    return untuned, untuned_offset


def _compute_llr(model: Model, raw_score: float, tuning: Tuning | None, offsets: TrialOffsets) -> float:
    if tuning and tuning.llr_map:
        return tuning.llr_map.convert_score(raw_score - float(offsets.tuned))
    llr_map = model.calibration.llr_map if model.uses_offsets else LlrMap()
    return llr_map.convert_score(raw_score - float(offsets.untuned))


def _describe_cause(model: Model, measures: Array) -> str:
    """Name the measure that adds the most to the offset."""
    return MEASURE_CAUSES[compute_distance_terms(model.calibration.domain, measures).argmax()]


def warn_of_high_offset(model: Model, name: str, measures: Array) -> None:
    """Log a warning if the offset for the enrollment of `name` rejects most target trials."""
    if model.uses_offsets and compute_quality_offsets(model, measures) > model.calibration.warning_offset:
        log.warning(
            "Warning: the enrollment of %s is %s, which raises its threshold so far that %s may reject most "
            "of their recordings. Give better audio or a --threshold, or use `pretrained`.",
            name,
            _describe_cause(model, measures),
            model.path.name,
        )


def decide_trial(
    model: Model,
    name: str,
    trial_scores: TrialScores,
    measures: Array,
    rule: DecisionRule,
    speaker_count: int,
    statistics: StoreStatistics,
    cohort: TrialScores | None = None,
) -> Decision:
    """Decide the one trial of `trial_scores`, whose speaker `name` is the best match among `speaker_count`.

    `measures` are those of the speaker's enrollment. A failed trial raises `UnsuitedAudio` if their offset
    rejected every target trial of the calibration. `cohort` has the test's scores against the other speakers.
    """
    score = float(trial_scores.scores[0])
    is_above_given_threshold = rule.threshold is None or score >= rule.threshold
    if not model.supports_open_set:
        return Decision(is_above_given_threshold, rule.threshold, None, False, None)
    raw_score = float(compute_raw_decision_scores(model, trial_scores)[0])
    offsets = statistics.compute_offsets(model, measures)
    llr = _compute_llr(model, raw_score, statistics.tuning, offsets)
    if not rule.uses_rate:
        return Decision(is_above_given_threshold, rule.threshold, None, False, llr)

    decision_threshold, offset = compute_decision_threshold(
        model, rule.far, speaker_count, statistics, offsets
    )
    far = model.resolve_far(rule.far)
    raw_threshold = decision_threshold.score + offset
    if cohort is not None and len(cohort.scores) > 1:
        # The threshold for many speakers suits the hardest audio. The cohort shows if this is easier.
        min_threshold = compute_decision_threshold(model, rule.far, 1, statistics, offsets)[0].score + offset
        cohort_scores = compute_raw_decision_scores(model, cohort)
        cohort_threshold = compute_cohort_threshold(cohort_scores, compute_trial_rate(far, speaker_count))
        raw_threshold = min(max(cohort_threshold, min_threshold), raw_threshold)
    threshold = _convert_to_score_scale(model, raw_threshold, score - raw_score)
    if model.has_llr_scorer and not model.outputs_scorer_llrs:
        threshold = max(threshold, model.threshold(rule.far, speaker_count).score)
    if (
        score < threshold
        and model.uses_offsets
        and min(offset, float(offsets.quality)) > model.calibration.max_offset
    ):
        raise UnsuitedAudio(
            f"{model.path.name} cannot tell {name} from an impostor, as their enrollment is "
            f"{_describe_cause(model, measures)}. {CHANNEL_MISMATCH_ADVICE}"
        )
    return Decision(score >= threshold, threshold, far, decision_threshold.extrapolated, llr)


def _convert_to_score_scale(model: Model, raw_threshold: float, score_minus_raw_score: float) -> float:
    """Return the score that a trial passes exactly if its raw decision score passes `raw_threshold`."""
    if model.has_llr_scorer:
        return raw_threshold + score_minus_raw_score
    return float(model.score_scale.denormalize_scores(np.array(raw_threshold)))
