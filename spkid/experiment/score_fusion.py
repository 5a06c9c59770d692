"""Calibration and fusion of score files, by a logistic regression that is fitted on development trials."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from spkid.arrays import Array, make_batch_slices
from spkid.errors import raise_if_errors
from spkid.evaluation.metrics.detection import DetectionScores
from spkid.formats.trials.pairs import Trials
from spkid.formats.trials.score_sets import read_listed_scores, read_matching_scores
from spkid.formats.trials.scores import find_trial_indices
from spkid.scoring.calibration import apply_calibration, train_calibration

log = logging.getLogger(__name__)

APPLY_BATCH_SIZE = 2**16


class DevelopmentMetrics(TypedDict):
    """The fused scores' metrics on the trials that they were fitted on. `eer` is in percent."""

    targets: int
    nontargets: int
    eer: float
    cllr: float
    min_cllr: float


class FusionSummary(TypedDict):
    """A fitted fusion: the log-likelihood ratio is `offset` plus the systems' scores times `weights`."""

    weights: list[float]
    offset: float
    development: DevelopmentMetrics
    trials: int
    shared_trials: int
    """The number of evaluation trials that are also development trials."""


class FusedScores(NamedTuple):
    """The evaluation trials, whose labels may be unknown, and their log-likelihood ratios [trials]."""

    trials: Trials
    llrs: Array
    summary: FusionSummary


def fuse_score_files(
    development_paths: Sequence[Path],
    development_list: Path | None,
    evaluation_paths: Sequence[Path],
    evaluation_list: Path | None,
) -> FusedScores:
    """Fit a fusion on the development score files, and apply it to the same systems' evaluation files.

    Without `development_list`, the first development file gives the labels. Without `evaluation_list`, the
    first evaluation file gives the trials. No evaluation label is used.
    """
    development_trials, development_scores = _read_scores(
        development_paths, development_list, has_labels=True
    )
    is_target = development_trials.target
    _check_score_polarity(development_paths, development_scores, is_target)
    trials, scores = _read_scores(evaluation_paths, evaluation_list, has_labels=False)
    shared_count = int((find_trial_indices(development_trials, trials) >= 0).sum())
    if shared_count:
        log.warning(
            "Warning: %s of the %s evaluation trials are also development trials, so their metrics will be "
            "optimistic.",
            f"{shared_count:,}",
            f"{len(trials):,}",
        )

    # `train_calibration` adds a penalty that decreases with the trial count, so no other is needed.
    params = train_calibration(development_scores, np.empty((len(is_target), 0)), is_target, penalty=0)

    def compute_llrs(system_scores: Array) -> Array:
        batches = make_batch_slices(len(system_scores), APPLY_BATCH_SIZE)
        return np.concatenate([apply_calibration(system_scores[rows], None, params) for rows in batches])

    detection = DetectionScores(compute_llrs(development_scores), is_target)
    weights = params["weights"][1:] / params["score_deviation"]
    summary = FusionSummary(
        weights=weights.tolist(),
        offset=float(params["weights"][0] - weights @ params["score_mean"]),
        development=DevelopmentMetrics(
            targets=detection.target_count,
            nontargets=detection.nontarget_count,
            eer=100 * detection.compute_eer(),
            cllr=detection.compute_cllr(),
            min_cllr=detection.compute_min_cllr(),
        ),
        trials=len(trials),
        shared_trials=shared_count,
    )
    return FusedScores(trials, compute_llrs(scores), summary)


def _read_scores(paths: Sequence[Path], trials_path: Path | None, has_labels: bool) -> tuple[Trials, Array]:
    """Return the trials of `trials_path` or else of the first file, and their scores [trials, systems]."""
    trials, score_columns = (
        read_listed_scores(paths, trials_path) if trials_path else read_matching_scores(paths, has_labels)
    )
    return trials, np.column_stack(score_columns)


def _check_score_polarity(paths: Sequence[Path], scores: Array, is_target: Array) -> None:
    """Raise `SpkidError` unless targets score higher in each system, which `train_calibration` assumes."""
    raise_if_errors(
        "In these development files the mean target score is not above the mean non-target score. Negate "
        "scores that are distances, and check the labels:",
        [
            f"{path}: {target_mean:.4g} for targets, {nontarget_mean:.4g} for non-targets"
            for path, target_mean, nontarget_mean in zip(
                paths, scores[is_target].mean(0), scores[~is_target].mean(0)
            )
            if target_mean <= nontarget_mean
        ],
    )
