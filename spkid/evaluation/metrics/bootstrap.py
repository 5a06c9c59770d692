"""Bootstrap confidence intervals and paired tests, by resampling speakers.

The trials of one speaker are far from independent, so speakers are drawn with replacement, not trials. A
target trial's weight is its speaker's count in the draw. A non-target trial's is the product for its two.
"""

from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, make_batch_slices
from spkid.evaluation.metrics.detection import DetectionScores, compute_normalized_dcf, compute_softplus
from spkid.evaluation.metrics.schema import ConfidenceInterval
from spkid.evaluation.metrics.scored_trials import ScoredTrials

MIN_BOOTSTRAP_SPEAKERS = 5
MAX_SPEAKER_POOLS = 200
"""More speakers than this are drawn in random pools, which bounds the cost."""
DRAW_BATCH_SIZE = 100
DIFFERENCE_DECIMALS = 10
"""A smaller difference of two draws is rounding error, which depends on the order of the trials."""
ROC_GRID = np.append(0, np.exp(np.sinh(np.linspace(-3, 3, 47)) / 4))
"""The false-reject rates at which a draw's ROC is evaluated, as multiples of the EER: densest around 1."""
MAX_DCF_THRESHOLDS = 48
"""The number of thresholds over which a draw's detection cost is minimized."""


class PooledScores(NamedTuple):
    """The scores of one class of trials, and the group index of each.

    A target trial's group is its pool. A non-target trial's is `model_pool * pool_count + test_pool`.
    """

    scores: Array
    groups: Array
    group_count: int

    def compute_histograms(self, thresholds: Array) -> Array:
        """Return each group's trial counts in the bins that `thresholds` separate [groups, bins]."""
        bin_count = len(thresholds) + 1
        cells = self.groups * bin_count + np.searchsorted(thresholds, self.scores, "right")
        counts = np.bincount(cells, minlength=self.group_count * bin_count)
        return counts.astype(np.float32).reshape(-1, bin_count)

    def sum_by_group(self, values: Array) -> Array:
        """Return each group's sum of `values` [trials], as [groups, 1]."""
        return np.bincount(self.groups, values, self.group_count)[:, None]


def resample_speakers(speaker_count: int, draw_count: int, seed: int | np.random.Generator) -> Array:
    """Draw `speaker_count` speakers with replacement, `draw_count` times.

    Returns [draws, speakers]: how often each speaker occurs in each draw. For per-speaker totals, the
    bootstrap distribution of a rate is `(weights @ error_counts) / (weights @ trial_counts)`.
    """
    probabilities = np.full(speaker_count, 1 / speaker_count)
    return np.random.default_rng(seed).multinomial(speaker_count, probabilities, draw_count)


def bootstrap_metrics(
    scored_trials: ScoredTrials, cost_ratio: float, draw_count: int, seed: int
) -> dict[str, Array]:
    """Return each draw's `min_dcf` and `cllr`, and in percent its `eer` and, where it is defined, its `tic`.

    A draw that lacks the necessary trials gives NaN. The result is empty if fewer than
    `MIN_BOOTSTRAP_SPEAKERS` speakers have target trials. The draws depend only on the speakers' names and
    `seed`, so the draws of two systems are paired.
    """
    trials = scored_trials.trials
    speakers = scored_trials.speakers
    is_tested = np.zeros(len(speakers.names), bool)
    is_tested[speakers.test_speakers[trials.test_index[trials.target]]] = True
    if not draw_count or is_tested.sum() < MIN_BOOTSTRAP_SPEAKERS:
        return {}

    rng = np.random.default_rng(seed)
    pool_count = min(len(speakers.names), MAX_SPEAKER_POOLS)
    speaker_pools = _assign_pools(is_tested, pool_count, rng)
    model_pools = speaker_pools[speakers.model_speakers]
    test_pools = speaker_pools[speakers.test_speakers]
    weights = resample_speakers(pool_count, draw_count, rng).astype(np.float32)
    targets, nontargets = _pool_scores(scored_trials, model_pools, test_pools, pool_count)
    with np.errstate(invalid="ignore", divide="ignore"):
        draws = _bootstrap_detection(scored_trials.detection, targets, nontargets, weights, cost_ratio)
        if identification := scored_trials.identification:
            correct_counts, test_counts = identification.count_by_group(test_pools, pool_count)
            draws["tic"] = 100 * (weights @ correct_counts) / (weights @ test_counts)
    return draws


def compute_confidence_interval(draws: Array | None) -> ConfidenceInterval | None:
    """Return the bounds of the central 95% of the `draws` that are not NaN, or None if there are none."""
    if draws is None or np.isnan(draws).all():
        return None
    return np.nanpercentile(draws, [2.5, 97.5]).tolist()


def compute_metric_intervals(
    draws: dict[str, Array], detection: DetectionScores, cost_ratio: float
) -> dict[str, ConfidenceInterval | None]:
    """Return the intervals of `tic`, `eer`, `min_dcf` and `cllr`, from the result of `bootstrap_metrics`.

    If no error was observed, no draw has one. So the intervals of the rates and of minDCF are widened to the
    binomial bound: the highest error rate that is consistent with no error in that many trials.
    """
    names = ("tic", "eer", "min_dcf", "cllr")
    intervals = {name: compute_confidence_interval(draws.get(name)) for name in names}
    binomial_bounds = 1 - 0.025 ** (1 / np.array([detection.target_count, detection.nontarget_count]))
    bound_percent = 100 * float(binomial_bounds[0])
    for name in ("tic", "eer"):
        if interval := intervals[name]:
            intervals[name] = [min(interval[0], 100 - bound_percent), max(interval[1], bound_percent)]
    if interval := intervals["min_dcf"]:
        miss_rates, false_alarm_rates = np.diag(binomial_bounds)
        bound_cost = float(compute_normalized_dcf(miss_rates, false_alarm_rates, cost_ratio).max())
        intervals["min_dcf"] = [interval[0], max(interval[1], min(bound_cost, 1.0))]
    return intervals


def compute_paired_p_value(differences: Array) -> float:
    """Return the two-sided p-value of equal performance, from two systems' difference in each draw."""
    differences = differences[~np.isnan(differences)].round(DIFFERENCE_DECIMALS)
    tail_count = min((differences <= 0).sum(), (differences >= 0).sum())
    return min(1.0, 2 * float(tail_count + 1) / (len(differences) + 1))


def _assign_pools(is_tested: Array, pool_count: int, rng: np.random.Generator) -> Array:
    """Return a random pool index for each speaker, with the tested speakers spread evenly."""
    shuffled = rng.permutation(len(is_tested))
    tested_first = shuffled[np.argsort(~is_tested[shuffled], kind="stable")]
    return (np.argsort(tested_first) % pool_count).astype(np.int32)


def _pool_scores(
    scored_trials: ScoredTrials, model_pools: Array, test_pools: Array, pool_count: int
) -> tuple[PooledScores, PooledScores]:
    """Return the evaluated target trials and non-target trials."""
    trials = scored_trials.trials
    target_pools = test_pools[trials.test_index[trials.target]]
    nontarget_mask = scored_trials.nontarget_mask
    pool_pairs = model_pools[trials.model_index[nontarget_mask]] * pool_count
    pool_pairs += test_pools[trials.test_index[nontarget_mask]]
    return (
        PooledScores(scored_trials.scores[trials.target], target_pools, pool_count),
        PooledScores(scored_trials.scores[nontarget_mask], pool_pairs, pool_count * pool_count),
    )


def _select_eer_thresholds(detection: DetectionScores) -> Array:
    """Return the sorted thresholds at the false-reject rates of `ROC_GRID`."""
    eer_reject_count = max(detection.compute_eer() * detection.target_count, 1)
    reject_counts = np.minimum(ROC_GRID * eer_reject_count, detection.target_count - 1)
    return np.unique(detection.target_scores[reject_counts.astype(int)])


def _select_dcf_thresholds(detection: DetectionScores, cost_ratio: float) -> Array:
    """Return up to `MAX_DCF_THRESHOLDS` corners of the ROC, densest among those of the lowest cost.

    A corner is the lowest target score for its false-accept count. Each draw has its minimum at one.
    """
    false_accepts = detection.count_errors(detection.target_scores)[1]
    corners = detection.target_scores[np.unique(false_accepts, return_index=True)[1]]
    corners = corners[np.argsort(detection.compute_dcf(corners, cost_ratio), kind="stable")]
    count = min(len(corners), MAX_DCF_THRESHOLDS)
    skipped_counts = np.geomspace(1, len(corners) - count + 1, count).astype(int) - 1
    return corners[np.arange(count) + skipped_counts]


def _bootstrap_detection(
    detection: DetectionScores,
    targets: PooledScores,
    nontargets: PooledScores,
    weights: Array,
    cost_ratio: float,
) -> dict[str, Array]:
    """Return `eer` in percent, `min_dcf` and `cllr` for each row of `weights` [draws, pools].

    The trials are summed once for each pool and pair of pools, so that a draw costs only matrix products.
    """
    eer_thresholds = _select_eer_thresholds(detection)
    thresholds = np.union1d(eer_thresholds, _select_dcf_thresholds(detection, cost_ratio))
    eer_edges = np.r_[0, 1 + np.searchsorted(thresholds, eer_thresholds), -1]
    target_histograms = targets.compute_histograms(thresholds)
    pair_histograms = nontargets.compute_histograms(thresholds)
    target_nats = targets.sum_by_group(compute_softplus(-targets.scores))
    pair_nats = nontargets.sum_by_group(compute_softplus(nontargets.scores))

    def compute_draws(draw_weights: Array) -> Array:
        target_counts = draw_weights @ target_histograms
        nontarget_counts = _sum_over_pairs(draw_weights, pair_histograms)
        miss_rates = _compute_cdfs(target_counts)
        false_alarm_rates = 1 - _compute_cdfs(nontarget_counts)
        eers = _compute_hull_eers(miss_rates[:, eer_edges], false_alarm_rates[:, eer_edges])
        min_dcfs = compute_normalized_dcf(miss_rates, false_alarm_rates, cost_ratio).min(1)
        nats = (draw_weights @ target_nats)[:, 0] / target_counts.sum(1, np.float64)
        nats += _sum_over_pairs(draw_weights, pair_nats)[:, 0] / nontarget_counts.sum(1, np.float64)
        return np.stack([eers, min_dcfs, nats / np.log(4)])

    eer_binning_bias = compute_draws(np.ones_like(weights[:1]))[0, 0] - detection.compute_eer()
    batches = [compute_draws(weights[rows]) for rows in make_batch_slices(len(weights), DRAW_BATCH_SIZE)]
    eers, min_dcfs, cllrs = np.concatenate(batches, axis=1)
    return {"eer": 100 * np.maximum(eers - eer_binning_bias, 0), "min_dcf": min_dcfs, "cllr": cllrs}


def _sum_over_pairs(weights: Array, pair_values: Array) -> Array:
    """Sum `pair_values` [pools × pools, columns], each times its two pools' `weights` [draws, pools]."""
    draw_count, pool_count = weights.shape
    test_pool_sums = (weights @ pair_values.reshape(pool_count, -1)).reshape(draw_count, pool_count, -1)
    return (weights[:, None] @ test_pool_sums)[:, 0]


def _compute_cdfs(histograms: Array) -> Array:
    """Convert counts [draws, bins] to the fraction below each bin edge [draws, bins + 1], from 0 to 1."""
    cumulative_counts = np.pad(histograms, ((0, 0), (1, 0))).cumsum(1, dtype=np.float64)
    return cumulative_counts / cumulative_counts[:, -1:]


def _compute_hull_eers(miss_rates: Array, false_alarm_rates: Array) -> Array:
    """Return, for each row of ROC points, the lowest crossing of the diagonal by a line between two."""
    gaps = miss_rates - false_alarm_rates
    gaps_before = np.where(gaps <= 0, gaps, np.nan)[:, :, None]
    gaps_after = np.where(gaps > 0, gaps, np.nan)[:, None]
    numerators = miss_rates[:, :, None] * gaps_after - miss_rates[:, None] * gaps_before
    return np.fmin.reduce(numerators / (gaps_after - gaps_before), axis=(1, 2))
