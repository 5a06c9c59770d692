"""Builds `calibration.h5` from the scores of held-out trials, and the fused scores that use it.

The archive holds those trials, and the parameters of the logistic regression in `scoring/calibration.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, encode_labels, group_rows, make_batch_slices, make_text_column
from spkid.config.sections import CalibrationSettings
from spkid.core.data import Data
from spkid.engine.node import BuildContext
from spkid.errors import SpkidError
from spkid.experiment.calibration.quality import TrialQuality
from spkid.experiment.planning.scoring import find_row_indices
from spkid.formats.archive import Archive
from spkid.formats.trials.pairs import Trials
from spkid.scoring.calibration import apply_calibration, train_calibration
from spkid.scoring.quality_measures import MEASURE_NAMES_ARRAY, train_quality_calibration

CALIBRATION_VERSION = 2
"""Part of the cache key of `calibration.h5`."""
SCORE_BATCH_SIZE = 1 << 18


class CalibrationTrials(NamedTuple):
    """The held-out trials. The field names are the array names in `calibration.h5`."""

    scores: Array
    """[trials, systems]"""
    target: Array
    """[trials], true for a target trial."""
    quality: Array
    """[trials, measures]"""
    changed: Array
    """[trials], true if the test utterance is an augmented copy."""
    sex: Array
    """[trials], of the test speaker."""


TRIAL_COLUMNS = CalibrationTrials._fields


@dataclass(frozen=True)
class ScoredFold:
    """The utterances of one fold or of the evaluation, each system's archive of scores, and their quality."""

    enrollment: Data
    tests: Data
    score_archives: list[Archive]
    quality: TrialQuality


def label_trials(enrollment: Data, tests: Data) -> tuple[Array, Array]:
    """Return two masks [tests, models]: the target trials, and the valid trials.

    A valid trial does not have the same utterance on both sides. Where other trials remain, it is also not a
    same-session target trial, nor a cross-sex non-target trial.
    """
    model_rows = group_rows(enrollment.column("model"))

    def match_column(name: str) -> Array:
        _, codes = encode_labels(np.concatenate([enrollment.column(name), tests.column(name)]))
        return np.column_stack([np.isin(codes[enrollment.count :], codes[rows]) for rows in model_rows])

    is_target = match_column("speaker")
    is_valid = ~match_column("utterance")
    is_same_session = match_column("session")
    if (is_target & is_valid & ~is_same_session).any():
        is_valid &= ~(is_target & is_same_session)
    test_sexes = tests.column("sex")[:, None]
    model_sexes = enrollment.column("sex")[np.array([rows[0] for rows in model_rows])]
    is_cross_sex = (test_sexes != model_sexes) & (test_sexes != "") & (model_sexes != "") & ~is_target
    has_same_sex_impostor = (is_valid & ~is_target & ~is_cross_sex).any(0)
    return is_target, is_valid & ~(is_cross_sex & has_same_sex_impostor)


def build_calibration(
    folds: list[ScoredFold], settings: CalibrationSettings, trains_regression: bool, context: BuildContext
) -> None:
    """Write the valid trials of `folds` and, if `trains_regression`, the calibration's parameters."""
    fold_trials = map(_collect_trials, folds)
    trials = CalibrationTrials(*map(np.concatenate, zip(*fold_trials)))
    context.archive.write_arrays(trials._asdict())
    if not trains_regression:
        return
    if trials.target.all() or not trials.target.any():
        raise SpkidError(
            "Calibration needs speakers with two utterances, in the background or the enrollment."
        )
    measure_names = folds[0].quality.measure_names
    train = train_quality_calibration if measure_names else train_calibration
    params = train(trials.scores, trials.quality, trials.target, settings.penalty, settings.outliers)
    if measure_names is not None:
        params[MEASURE_NAMES_ARRAY] = make_text_column(measure_names)
    context.archive.write_arrays(params)


def build_fused_scores(
    evaluation: ScoredFold, calibration: Archive, trials: Trials | None, context: BuildContext
) -> None:
    """Write the log-likelihood ratios for the systems' scores in `evaluation`, in the same layout."""
    score_archives = evaluation.score_archives
    quality = evaluation.quality.compute_table()
    model_names, _ = encode_labels(evaluation.enrollment.column("model"))
    if trials is None:
        context.archive.write_arrays({name: score_archives[0][name] for name in ("model", "utterance")})
        system_scores = [archive["scores"] for archive in score_archives]
        test_rows = np.arange(evaluation.tests.count)[:, None]
        model_rows = np.broadcast_to(np.arange(len(model_names)), system_scores[0].shape)
    else:
        context.archive.write_arrays({"trial": np.arange(len(trials))})
        system_scores = [archive["scores"][np.argsort(archive["trial"])] for archive in score_archives]
        test_rows = find_row_indices(trials.tests, evaluation.tests.column("utterance"))[trials.test_index]
        model_rows = find_row_indices(trials.models, model_names)[trials.model_index]
    scores = np.stack(system_scores, axis=-1)
    del system_scores
    for rows in make_batch_slices(len(scores), max(SCORE_BATCH_SIZE // scores[0].size, 1)):
        trial_quality = quality.select_trials(test_rows[rows], model_rows[rows])
        context.archive.append_rows({"scores": apply_calibration(scores[rows], trial_quality, calibration)})


def _collect_trials(fold: ScoredFold) -> CalibrationTrials:
    tests = fold.tests
    is_target, is_valid = label_trials(fold.enrollment, tests)
    scores = np.stack([archive["scores"] for archive in fold.score_archives], axis=-1)
    is_valid &= np.isfinite(scores).all(-1)
    test_rows, model_rows = np.nonzero(is_valid)
    is_augmented = tests.column("copy") > 0 if "copy" in tests.sources else np.zeros(tests.count, bool)
    return CalibrationTrials(
        scores=scores[is_valid],
        target=is_target[is_valid],
        quality=fold.quality.compute_table().select_trials(test_rows, model_rows),
        changed=is_augmented[test_rows],
        sex=tests.column("sex")[test_rows],
    )
