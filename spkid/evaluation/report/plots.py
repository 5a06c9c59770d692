"""Plots of identification results, score distributions and training curves."""

import numpy as np

from spkid.arrays import Array
from spkid.evaluation.metrics.detection import DetectionScores
from spkid.evaluation.metrics.identification import IdentificationRanks
from spkid.evaluation.report.error_curves import CURVE_POINT_COUNT, draw_log_roc
from spkid.evaluation.report.figure import COLORS, Axes, create_axes

MAX_CMC_RANK = 20
HISTOGRAM_BIN_COUNT = 60


def plot_cmc_curve(identification: IdentificationRanks, model_count: int) -> Axes:
    """Plot the cumulative match characteristic: the top-N accuracy against N."""
    axes = create_axes("Rank N", "Top-N accuracy (%)")
    max_rank = min(model_count, MAX_CMC_RANK)
    ranks = range(1, max_rank + 1)
    accuracies = 100 * identification.compute_top_n_accuracies(max_rank)
    axes.plot(ranks, accuracies, "o-", color=COLORS[0], markersize=3.5)
    axes.set_xticks([1, *range(5, max_rank + 1, 5)] if max_rank > 9 else ranks)
    y_range = max(100 - accuracies[0], 1)
    axes.set_ylim(max(0, 100 - 1.15 * y_range), 100 + 0.03 * y_range)
    axes.locator_params(axis="y", nbins=5)
    return axes


def plot_open_set_curve(identification: IdentificationRanks) -> Axes:
    """Plot the detection and identification rate against the false-alarm rate of unknown speakers."""
    axes = create_axes("False-alarm rate of unknown speakers (%)", "Detection and identification rate (%)")
    false_alarm_rates, identification_rates, _ = identification.compute_open_set_curve()
    indices = np.unique(np.geomspace(1, len(false_alarm_rates), CURVE_POINT_COUNT).round().astype(int) - 1)
    unknown_test_count = len(false_alarm_rates) - 1
    draw_log_roc(
        axes,
        false_alarm_rates[indices],
        identification_rates[indices],
        unknown_test_count,
        drawstyle="steps-post",
    )
    return axes


def plot_score_histograms(detection: DetectionScores, threshold: float) -> Axes:
    """Plot the distributions of the target and the non-target scores, with a line at `threshold`."""
    axes = create_axes("Score", "Fraction of each class of trials (%)")
    scores_by_label = {"Target": detection.target_scores, "Non-target": detection.nontarget_scores}
    # The outermost thousandth is counted in the end bins, so that one outlier does not compress the rest.
    low = min(scores[len(scores) // 1000] for scores in scores_by_label.values())
    high = max(scores[-1 - len(scores) // 1000] for scores in scores_by_label.values())
    limits = (low, high) if high > low else (low - 1, low + 1)
    edges = np.linspace(*limits, HISTOGRAM_BIN_COUNT + 1)
    max_percent = 0.0
    for (label, scores), color in zip(scores_by_label.items(), COLORS):
        percents = 100 * np.diff([0, *np.searchsorted(scores, edges[1:-1]), len(scores)]) / len(scores)
        outline_x = np.repeat(edges, 2)
        outline_y = [0, *np.repeat(percents, 2), 0]
        axes.fill(outline_x, outline_y, color=color, alpha=0.55, linewidth=0, label=label)
        max_percent = max(max_percent, percents.max())
    axes.axvline(threshold, color="#222222", linewidth=1, linestyle="--", label="Threshold")
    axes.set_ylim(0, 1.28 * max_percent)
    axes.locator_params(nbins=5)
    axes.legend(loc="upper right")
    return axes


def plot_training_curve(title: str, values: Array) -> Axes:
    """Plot one of the `values` for each training iteration, with `title` as the y label."""
    axes = create_axes("Iteration", title)
    axes.plot(np.arange(1, len(values) + 1), values, "o-", color=COLORS[0], markersize=3)
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.locator_params(axis="y", nbins=5)
    return axes
