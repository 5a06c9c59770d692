"""The threshold for a false-accept rate, before any offset for a trial's channel."""

import math
from statistics import NormalDist
from typing import NamedTuple

from spkid.arrays import Array
from spkid.inference.thresholds.rates import compute_trial_rate
from spkid.inference.thresholds.student import compute_student_quantile

MIN_FALSE_ACCEPTS = 10
"""A threshold that fewer impostor trials pass is extrapolated."""
TAIL_FRACTION = 0.02
"""The fraction of the impostor scores, from the highest, to which the exponential tail is fitted."""


class Threshold(NamedTuple):
    """A trial is accepted if its score is at least `score`."""

    score: float
    extrapolated: bool


class HeldOutScores(NamedTuple):
    """The scores of trials among speakers whom a model was not trained on, each in descending order."""

    impostors: Array
    targets: Array


def compute_llr_threshold(rate: float, speaker_count: int) -> Threshold:
    """Return the log-likelihood ratio at which an impostor matches any of `speaker_count` speakers with a
    probability of at most `rate`.

    A calibrated Gaussian ratio of variance v has an impostor mean of -v / 2. Its false accepts at a threshold
    t are highest where v = 2 t, and there t is sqrt(2 t) standard deviations above that mean.
    """
    deviations = NormalDist().inv_cdf(compute_trial_rate(rate, speaker_count))
    return Threshold(deviations**2 / 2, extrapolated=False)


def compute_cohort_threshold(cohort_scores: Array, rate: float) -> float:
    """Return the score that one more impostor trial of a test exceeds at `rate`.

    It is Student's prediction bound for at least two `cohort_scores` of that test.
    """
    count = len(cohort_scores)
    deviation = cohort_scores.std(ddof=1) * math.sqrt(1 + 1 / count)
    return float(cohort_scores.mean() + compute_student_quantile(count - 1, rate) * deviation)


def compute_empirical_threshold(impostor_scores: Array, rate: float) -> Threshold:
    """Return the score that the fraction `rate` of `impostor_scores`, in descending order, exceed.

    Where too few do, the threshold is extrapolated along an exponential tail.
    """
    trial_count = len(impostor_scores)
    min_false_accepts = min(MIN_FALSE_ACCEPTS, trial_count // 2)
    false_accepts = rate * trial_count
    if false_accepts >= min_false_accepts:
        return Threshold(float(impostor_scores[int(false_accepts)]), extrapolated=False)
    tail_count = max(min_false_accepts, int(TAIL_FRACTION * trial_count))
    tail_scale = float(impostor_scores[:tail_count].mean() - impostor_scores[tail_count])
    excess = tail_scale * math.log(min_false_accepts / false_accepts)
    return Threshold(float(impostor_scores[min_false_accepts]) + excess, extrapolated=True)
