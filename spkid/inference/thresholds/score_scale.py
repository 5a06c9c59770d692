"""Normalized scores: scores in standard deviations of a model's held-out impostor scores."""

import numpy as np

from spkid.arrays import Array

KNOT_DEVIATIONS = np.arange(-1.0, 3)
KNOT_QUANTILES = (0.1587, 0.5, 0.8413, 0.9772)
"""The standard normal CDF at `KNOT_DEVIATIONS`."""
MIN_SLOPE = 1e-6
"""It keeps the knots strictly increasing."""
EXTRAPOLATION_DEVIATIONS = 1e6
"""The distance of a last knot, which continues the last segment's line."""


class ImpostorScoreScale:
    """A piecewise-linear map between scores and normalized scores, by quantiles of `impostor_scores`.

    The scores need not be Gaussian.
    """

    def __init__(self, impostor_scores: Array) -> None:
        knots = np.quantile(impostor_scores.astype(np.float64), KNOT_QUANTILES) + MIN_SLOPE * KNOT_DEVIATIONS
        self._scores = np.append(knots, knots[-1] + EXTRAPOLATION_DEVIATIONS * (knots[-1] - knots[-2]))
        self._deviations = np.append(KNOT_DEVIATIONS, KNOT_DEVIATIONS[-1] + EXTRAPOLATION_DEVIATIONS)

    def normalize_scores(self, scores: Array) -> Array:
        """Convert `scores` to standard deviations above the median impostor score, with a floor of -1."""
        return np.interp(scores, self._scores, self._deviations)

    def denormalize_scores(self, normalized_scores: Array) -> Array:
        """Invert `normalize_scores`."""
        return np.interp(normalized_scores, self._deviations, self._scores)
