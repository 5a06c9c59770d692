"""Verification metrics: EER, DCF and Cllr. A trial is accepted if its score is at least the threshold."""

from functools import cached_property

import numpy as np

from spkid.arrays import Array, make_batch_slices

MAX_UNPRUNED_HULL_POINTS = 64
SOFTPLUS_BATCH_SIZE = 2**13


class DetectionScores:
    """The sorted target and non-target scores of a set of trials. All rates are fractions.

    `cost_ratio` is the weight of the false-accept rate relative to the false-reject rate.
    """

    def __init__(self, scores: Array, is_target: Array) -> None:
        self.target_scores = np.sort(scores[is_target]).astype(np.float64, copy=False)
        self.nontarget_scores = np.sort(scores[~is_target]).astype(np.float64, copy=False)
        self.target_count = len(self.target_scores)
        self.nontarget_count = len(self.nontarget_scores)
        # A threshold between two target scores only adds false accepts, so no optimum lies there.
        self._candidate_thresholds = np.concatenate([[-np.inf], np.unique(self.target_scores), [np.inf]])

    def count_errors(self, thresholds: Array | float) -> tuple[Array, Array]:
        """Return the false-reject and the false-accept count at each threshold."""
        false_rejects = np.searchsorted(self.target_scores, thresholds)
        false_accepts = self.nontarget_count - np.searchsorted(self.nontarget_scores, thresholds)
        return np.asarray(false_rejects), np.asarray(false_accepts)

    def compute_error_rates(self, thresholds: Array | float) -> tuple[Array, Array]:
        """Return the false-reject and the false-accept rate at each threshold."""
        false_rejects, false_accepts = self.count_errors(thresholds)
        return false_rejects / self.target_count, false_accepts / self.nontarget_count

    @cached_property
    def roc_convex_hull(self) -> tuple[Array, Array]:
        """The false-reject and false-accept rates at the vertices of the ROC's convex hull."""
        false_rejects, false_accepts = _compute_lower_hull(*self.count_errors(self._candidate_thresholds))
        return false_rejects / self.target_count, false_accepts / self.nontarget_count

    def compute_eer(self) -> float:
        """Return the error rate at which the ROC's convex hull crosses the diagonal."""
        miss_rates, false_alarm_rates = self.roc_convex_hull
        return float(np.interp(0.0, miss_rates - false_alarm_rates, miss_rates))

    def compute_nearest_eer(self) -> float:
        """Return the mean of the two rates at the score where they are closest, as most other tools do."""
        miss_rates, false_alarm_rates = self.compute_error_rates(self._candidate_thresholds)
        crossing = np.searchsorted(miss_rates - false_alarm_rates, 0)
        bounds = self._candidate_thresholds[crossing - 1 : crossing + 1]
        start, end = np.searchsorted(self.nontarget_scores, bounds)
        thresholds = np.insert(bounds, 1, self.nontarget_scores[start:end])
        miss_rates, false_alarm_rates = self.compute_error_rates(thresholds)
        closest = np.abs(miss_rates - false_alarm_rates).argmin()
        return float((miss_rates + false_alarm_rates)[closest] / 2)

    def compute_eer_threshold(self) -> float:
        """Return a threshold that minimizes the larger of the two error rates."""
        thresholds = self._candidate_thresholds[1:-1]
        larger_rates = np.maximum(*self.compute_error_rates(thresholds))
        return self._center_threshold(thresholds[larger_rates.argmin()])

    def compute_dcf(self, thresholds: Array | float, cost_ratio: float) -> Array:
        """Return the normalized detection cost: 1 is that of the better of accepting and rejecting all."""
        return compute_normalized_dcf(*self.compute_error_rates(thresholds), cost_ratio)

    def compute_min_dcf(self, cost_ratio: float) -> tuple[float, float | None]:
        """Return the minimum detection cost and its threshold, which is None if rejecting all is best."""
        thresholds = self._candidate_thresholds[1:]
        costs = self.compute_dcf(thresholds, cost_ratio)
        threshold = thresholds[costs.argmin()]
        return float(costs.min()), self._center_threshold(threshold) if np.isfinite(threshold) else None

    def compute_cllr(self) -> float:
        """Return the cost in bits of using the scores as natural-log likelihood ratios."""
        target_nats = compute_softplus(-self.target_scores).mean()
        nontarget_nats = compute_softplus(self.nontarget_scores).mean()
        return float((target_nats + nontarget_nats) / np.log(4))

    def compute_min_cllr(self) -> float:
        """Return Cllr after the best monotonic calibration, whose likelihood ratios are the hull's slopes."""
        fractions = np.abs(np.diff(self.roc_convex_hull))
        posteriors = np.where(fractions > 0, fractions / fractions.sum(0), 1.0)
        return float((fractions * np.log2(1 / posteriors)).sum() / 2)

    def _center_threshold(self, threshold: float) -> float:
        """Move `threshold` halfway down to the next score. It has the same errors, and is safe to round."""
        lower_scores = [
            scores[index - 1]
            for scores in (self.target_scores, self.nontarget_scores)
            if (index := np.searchsorted(scores, threshold))
        ]
        if not lower_scores:
            return float(threshold)
        next_score = max(lower_scores)
        midpoint = threshold / 2 + next_score / 2
        return float(midpoint if midpoint > next_score else threshold)


def compute_normalized_dcf(miss_rates: Array, false_alarm_rates: Array, cost_ratio: float) -> Array:
    """Return the detection cost of each pair of error rates, as `DetectionScores.compute_dcf` defines it."""
    return (miss_rates + cost_ratio * false_alarm_rates) / min(1.0, cost_ratio)


def compute_softplus(values: Array) -> Array:
    """Return log(1 + exp(`values`)) in float64, without overflow. `np.logaddexp` is not vectorized."""
    results = np.empty(len(values))
    for rows in make_batch_slices(len(values), SOFTPLUS_BATCH_SIZE):
        batch = values[rows].astype(np.float64, copy=False)
        results[rows] = np.maximum(batch, 0) + np.log1p(np.exp(-np.abs(batch)))
    return results


def _compute_lower_hull(x: Array, y: Array) -> tuple[Array, Array]:
    """Return the vertices of the lower convex hull of integer points in which `x` rises and `y` falls."""
    is_distinct = np.append(True, (np.diff(x) != 0) | (np.diff(y) != 0))
    points = np.stack([x, y])[:, is_distinct]
    # Vectorized passes remove most points, and leave few for the monotone chain algorithm.
    while points.shape[1] > MAX_UNPRUNED_HULL_POINTS:
        dx, dy = np.diff(points)
        is_convex = np.concatenate([[True], dx[:-1] * dy[1:] > dy[:-1] * dx[1:], [True]])
        points = points[:, is_convex]
        if is_convex.mean() > 0.9:
            break
    hull: list[tuple[int, int]] = []
    for cx, cy in zip(*points.tolist()):
        while len(hull) > 1:
            (ax, ay), (bx, by) = hull[-2:]
            if (bx - ax) * (cy - by) > (by - ay) * (cx - bx):
                break
            hull.pop()
        hull.append((cx, cy))
    hull_x, hull_y = np.array(hull).T
    return hull_x, hull_y
