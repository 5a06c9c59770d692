"""Selecting the held-out scores that a model's thresholds are computed from."""

import numpy as np

from spkid.arrays import Array, Batch
from spkid.errors import SpkidError
from spkid.inference.thresholds.base_threshold import HeldOutScores
from spkid.scoring.calibration import apply_calibration

MIN_IMPOSTOR_TRIALS = 10
MIN_IMPOSTOR_TRIALS_PER_SEX = 2000
SEX_COMPARISON_QUANTILE = 0.99


def _select_harder_sex(scores: Array, sexes: Array, is_impostor: Array) -> Array:
    """Return the mask of the impostors of the sex that scores higher, so that the rate holds for both.

    If either sex has too few trials, return `is_impostor`.
    """
    masks = [is_impostor & (sexes == sex) for sex in "fm"]
    if min(mask.sum() for mask in masks) < MIN_IMPOSTOR_TRIALS_PER_SEX:
        return is_impostor
    return max(masks, key=lambda mask: np.quantile(scores[mask], SEX_COMPARISON_QUANTILE))


def select_held_out_scores(trials: Batch, has_fusion: bool) -> HeldOutScores:
    """Return the final scores of those `trials` that went through no simulated channel.

    `trials` is the calibration archive, which also has the parameters of any fusion.
    """
    scores = (
        apply_calibration(trials["scores"], trials["quality"], trials)
        if has_fusion
        else trials["scores"][:, 0]
    )
    is_clean = ~trials["changed"]
    impostors = scores[_select_harder_sex(scores, trials["sex"], is_clean & ~trials["target"])]
    targets = scores[is_clean & trials["target"]]
    if len(impostors) < MIN_IMPOSTOR_TRIALS:
        raise SpkidError(
            f"A threshold needs {MIN_IMPOSTOR_TRIALS} held-out impostor trials, and this corpus gives "
            f"{len(impostors)}. Add speakers or recordings to the background."
        )
    return HeldOutScores(-np.sort(-impostors), -np.sort(-targets))
