"""Phone accuracy in each adaptation condition, with confidence intervals from a speaker bootstrap."""

from typing import TypedDict

import numpy as np

from spkid.arrays import Array, Batch, encode_labels
from spkid.evaluation.metrics.bootstrap import (
    MIN_BOOTSTRAP_SPEAKERS,
    compute_confidence_interval,
    resample_speakers,
)
from spkid.models.phones.adaptation import ONE_SENTENCE, AdaptationCondition

BOOTSTRAP_DRAWS = 2000
BASELINE_METHODS = ("none", "mllr-map", "pca")


class AccuracyEstimate(TypedDict):
    """A phone accuracy, or a difference of two, in percent."""

    value: float
    interval: list[float] | None
    """The 95% confidence interval, or None with too few speakers."""


class ConditionAccuracy(AccuracyEstimate):
    """The accuracy in an `AdaptationCondition`. `used` is the mean over the speakers."""

    method: str
    voices: int
    supervised: bool
    seconds: float
    used: float


class AccuracyLead(AccuracyEstimate):
    """The accuracy of `method` minus that of the baseline `over`, after adapting on one sentence."""

    method: str
    over: str
    supervised: bool


class PhoneAccuracyMetrics(TypedDict):
    """The content of accuracy.json."""

    speakers: int
    phones: int
    conditions: list[ConditionAccuracy]
    leads: list[AccuracyLead]


def compute_phone_accuracies(errors: Batch, seed: int) -> PhoneAccuracyMetrics:
    """Return the accuracy in each condition, and the lead of the largest MLES subspace over each baseline.

    `errors` has the rows of `PhoneAdaptationEvaluator.count_errors` for one speaker after another, each in
    the same conditions. All the intervals use the same bootstrap draws, so the leads are paired.
    """
    speaker_count = len(encode_labels(errors["speaker"])[0])
    table = {name: errors[name].reshape(speaker_count, -1) for name in errors}
    # Row 0 is the observed sample, and the other rows are the draws.
    weights = np.vstack([np.ones(speaker_count), resample_speakers(speaker_count, BOOTSTRAP_DRAWS, seed)])
    accuracies = 100 - 100 * (weights @ table["errors"]) / (weights @ table["phones"])

    def summarize_draws(values: Array) -> AccuracyEstimate:
        interval = (
            compute_confidence_interval(values[1:]) if speaker_count >= MIN_BOOTSTRAP_SPEAKERS else None
        )
        return AccuracyEstimate(value=float(values[0]), interval=interval)

    shared_columns = [table[name][0].tolist() for name in ("method", "voices", "supervised", "seconds")]
    conditions = list(map(AdaptationCondition, *shared_columns, table["used"].mean(0).tolist()))
    condition_accuracies = [
        ConditionAccuracy(
            method=condition.method,
            voices=condition.voices,
            supervised=condition.supervised,
            seconds=condition.seconds,
            used=condition.used,
            **summarize_draws(values),
        )
        for condition, values in zip(conditions, accuracies.T)
    ]

    leads = []
    for supervised in (True, False):
        # The subspaces, and the ranks of each, are in increasing order, so the last index is the largest.
        method_indices = {"none": 0}
        for index, condition in enumerate(conditions):
            if condition.supervised == supervised and condition.seconds == ONE_SENTENCE:
                method_indices[condition.method] = index
        mles_method = list(method_indices)[-1]
        for baseline in BASELINE_METHODS:
            differences = accuracies[:, method_indices[mles_method]] - accuracies[:, method_indices[baseline]]
            estimate = summarize_draws(differences)
            leads.append(AccuracyLead(method=mles_method, over=baseline, supervised=supervised, **estimate))

    phone_count = int(table["phones"][:, 0].sum())
    return PhoneAccuracyMetrics(
        speakers=speaker_count, phones=phone_count, conditions=condition_accuracies, leads=leads
    )
