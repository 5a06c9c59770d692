"""Metrics for subsets of the tests: by speaker, sex, duration or a column of the manifest."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from spkid.arrays import Array, encode_labels
from spkid.errors import raise_if_errors
from spkid.evaluation.metrics.schema import SpeakerMetrics, SubsetMetrics, VerificationMetrics
from spkid.evaluation.metrics.scored_trials import ScoredTrials
from spkid.evaluation.metrics.settings import EvaluateSettings
from spkid.formats.names import normalize_unicode

DURATION_BIN_EDGES_SECONDS = (1, 2, 4, 8, 16, 32, 64)


def resolve_breakdown_columns(names: Iterable[str], columns: Iterable[str]) -> dict[str, str]:
    """Map each of the `names` in `evaluate.by` to one of the tests' `columns`, ignoring case."""
    names = list(map(normalize_unicode, names))
    column_by_name = {column.removeprefix("extra.").casefold(): column for column in columns}
    available = ", ".join(column_by_name) or "none"
    raise_if_errors(
        f"evaluate.by names columns that the tests do not have (they have: {available}):",
        [name for name in names if name.casefold() not in column_by_name],
    )
    return {name: column_by_name[name.casefold()] for name in names}


def compute_speaker_metrics(scored_trials: ScoredTrials, threshold: float) -> dict[str, SpeakerMetrics]:
    """Return, for each speaker with target trials, TIC and the errors of their models at `threshold`."""
    trials = scored_trials.trials
    speakers = scored_trials.speakers
    speaker_count = len(speakers.names)
    is_accepted = scored_trials.scores >= np.float64(threshold)
    nontarget_mask = scored_trials.nontarget_mask

    def count_by_speaker(trial_mask: Array) -> list[int]:
        trial_speakers = speakers.model_speakers[trials.model_index[trial_mask]]
        return np.bincount(trial_speakers, minlength=speaker_count).tolist()

    target_counts = count_by_speaker(trials.target)
    false_reject_counts = count_by_speaker(trials.target & ~is_accepted)
    nontarget_counts = count_by_speaker(nontarget_mask)
    false_accept_counts = count_by_speaker(nontarget_mask & is_accepted)
    accuracies = _compute_accuracies(scored_trials, speakers.test_speakers, speaker_count)
    return {
        name: SpeakerMetrics(
            targets=target_counts[speaker],
            false_rejects=false_reject_counts[speaker],
            nontargets=nontarget_counts[speaker],
            false_accepts=false_accept_counts[speaker],
            tic=accuracies[speaker],
        )
        for speaker, name in enumerate(speakers.names.tolist())
        if target_counts[speaker]
    }


def compute_column_breakdowns(
    scored_trials: ScoredTrials, settings: EvaluateSettings
) -> dict[str, dict[str, SubsetMetrics]]:
    """Return the metrics for each value of sex, of duration and of each column in `settings.by`."""
    test_info = scored_trials.test_info
    groupings = {}  # For each column: its distinct labels, and each test's index among them.
    if "sex" in test_info and (test_info["sex"] != "").any():
        groupings["sex"] = encode_labels(test_info["sex"])
    if "seconds" in test_info:
        groupings["duration"] = _bin_durations(test_info["seconds"])
    other_names = [name for name in settings.by if name not in groupings]
    for name, column in resolve_breakdown_columns(other_names, test_info).items():
        groupings[name] = encode_labels(test_info[column])
    return {
        name: _compute_subset_metrics(scored_trials, labels, test_groups, settings)
        for name, (labels, test_groups) in groupings.items()
    }


def compute_verification_metrics(
    scored_trials: ScoredTrials, selection: Array, settings: EvaluateSettings
) -> VerificationMetrics:
    """Return the EER and minDCF of the trials in `selection`, which is a mask or an array of indices."""
    detection = scored_trials.select_detection_scores(selection)
    is_defined = detection.target_count > 0 and detection.nontarget_count > 0
    return VerificationMetrics(
        eer=100 * detection.compute_eer() if is_defined else None,
        min_dcf=detection.compute_min_dcf(settings.cost_ratio)[0] if is_defined else None,
        targets=detection.target_count,
        nontargets=detection.nontarget_count,
    )


def _bin_durations(seconds: Array) -> tuple[Array, Array]:
    """Return the labels of the duration bins, and each test's bin index."""
    edges = DURATION_BIN_EDGES_SECONDS
    inner_labels = [f"{low} to {high} s" for low, high in pairwise(edges)]
    labels = np.array([f"under {edges[0]} s", *inner_labels, f"{edges[-1]} s or more"])
    return labels, np.searchsorted(edges, seconds, side="right")


def _compute_accuracies(
    scored_trials: ScoredTrials, test_groups: Array, group_count: int
) -> list[float | None]:
    """Return each group's top-1 accuracy in percent, or None where it is undefined."""
    if not scored_trials.identification:
        return [None] * group_count
    correct_counts, test_counts = scored_trials.identification.count_by_group(test_groups, group_count)
    return [
        100 * correct_count / test_count if test_count else None
        for correct_count, test_count in zip(correct_counts.tolist(), test_counts.tolist())
    ]


def _compute_subset_metrics(
    scored_trials: ScoredTrials, labels: Array, test_groups: Array, settings: EvaluateSettings
) -> dict[str, SubsetMetrics]:
    """Return the metrics of the evaluated trials for each label. `test_groups` indexes `labels`."""
    trial_indices = np.flatnonzero(scored_trials.evaluated_trial_mask)
    compact_groups = test_groups.astype(np.min_scalar_type(len(labels)))
    trial_groups = compact_groups[scored_trials.trials.test_index[trial_indices]]
    group_ends = np.bincount(trial_groups, minlength=len(labels)).cumsum()
    subsets = np.split(trial_indices[np.argsort(trial_groups, kind="stable")], group_ends[:-1])
    accuracies = _compute_accuracies(scored_trials, test_groups, len(labels))
    return {
        str(label): {"tic": accuracy, **compute_verification_metrics(scored_trials, subset, settings)}
        for label, accuracy, subset in zip(labels.tolist(), accuracies, subsets)
        if len(subset)
    }
