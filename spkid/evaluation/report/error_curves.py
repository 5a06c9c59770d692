"""DET and ROC curves."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from spkid.arrays import Array
from spkid.evaluation.metrics.detection import DetectionScores
from spkid.evaluation.report.figure import COLORS, Axes, create_axes

DET_TICK_PERCENTS = (0.001, 0.01, 0.1, 1, 2, 5, 10, 20, 40, 60, 80)
LINE_STYLES = ("-", "--", ":", "-.")
CURVE_POINT_COUNT = 400
MAX_NAME_LENGTH = 60
# A larger legend goes beside the plot.
MAX_INSET_LEGEND_ENTRIES = 4
MAX_INSET_LEGEND_LABEL_LENGTH = 36


def plot_det_curves(systems: Sequence[tuple[str, DetectionScores]]) -> Axes:
    """Plot a DET curve for each system's name and scores, on probit axes. A dot marks each EER."""
    eers = np.array([detection.compute_eer() for _, detection in systems])
    labels = [_format_legend_label(name, eer) for (name, _), eer in zip(systems, eers)]
    label_length = max(map(len, labels))
    is_legend_inset = (
        len(labels) <= MAX_INSET_LEGEND_ENTRIES and label_length <= MAX_INSET_LEGEND_LABEL_LENGTH
    )
    legend_width_inches = 0 if is_legend_inset else 0.5 + 0.075 * label_length
    axes = create_axes("False-accept rate (%)", "False-reject rate (%)", legend_width_inches)

    lines = []
    for index, ((_, detection), eer_probit) in enumerate(zip(systems, _compute_probits(eers))):
        miss_probits, false_alarm_probits = map(_compute_probits, _sample_error_rates(detection))
        color = COLORS[index % len(COLORS)]
        line_style = LINE_STYLES[index // len(COLORS) % len(LINE_STYLES)]
        lines += axes.plot(false_alarm_probits, miss_probits, line_style, color=color, linewidth=1.4)
        axes.plot(eer_probit, eer_probit, "o", color=color, markersize=4)
    _configure_det_axes(axes, max(detection.nontarget_count for _, detection in systems), eers.max())

    if is_legend_inset:
        axes.legend(lines, labels, loc="upper right")
    else:
        font_size = min(8.5, 180 / len(systems))
        axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1.02, 1.02), fontsize=font_size)
    return axes


def plot_roc_curve(detection: DetectionScores) -> Axes:
    """Plot the true-accept rate against the false-accept rate."""
    axes = create_axes("False-accept rate (%)", "True-accept rate (%)")
    miss_rates, false_alarm_rates = _sample_error_rates(detection)
    draw_log_roc(axes, false_alarm_rates, 1 - miss_rates, detection.nontarget_count)
    return axes


def draw_log_roc(
    axes: Axes, false_alarm_rates: Array, success_rates: Array, nontarget_count: int, **line_options: Any
) -> None:
    """Draw `success_rates` against `false_alarm_rates`, both given as fractions.

    The x axis is logarithmic, down to one in `nontarget_count` or in 100,000.
    """
    min_exponent = int(np.clip(np.floor(np.log10(100 / nontarget_count)), -3, 0))
    log_percents = np.log10(np.maximum(100 * false_alarm_rates, 1e-12))
    axes.plot(log_percents, 100 * success_rates, color=COLORS[0], **line_options)
    exponents = range(min_exponent, 3)
    axes.set_xticks(exponents, [f"{10.0**exponent:g}" for exponent in exponents])
    axes.set(xlim=(min_exponent, 2), ylim=(0, 101))


def _compute_probits(rates: Array) -> Array:
    return np.array(list(map(NormalDist().inv_cdf, np.clip(rates, 1e-9, 1 - 1e-9).tolist())))


def _sample_error_rates(detection: DetectionScores) -> tuple[Array, Array]:
    """Return the false-reject and false-accept rates at thresholds that are densest where errors are rare."""
    thresholds = [np.array([-np.inf, np.inf])]
    for scores in (detection.target_scores, detection.nontarget_scores[::-1]):
        sample = scores[np.geomspace(1, len(scores), CURVE_POINT_COUNT).round().astype(int) - 1]
        thresholds += [sample, np.nextafter(sample, np.inf)]
    return detection.compute_error_rates(np.unique(np.concatenate(thresholds)))


def _format_legend_label(name: str, eer: float) -> str:
    if len(name) > MAX_NAME_LENGTH:
        name = f"...{name[3 - MAX_NAME_LENGTH :]}"
    prefix = f"{name}: " if name else ""
    return f"{prefix}EER {100 * eer:.2f}%"


def _configure_det_axes(axes: Axes, nontarget_count: int, max_eer: float) -> None:
    """Set ticks and limits for the rates that `nontarget_count` trials can measure, and draw the diagonal."""
    resolution_percent = 100 / nontarget_count
    low_ticks = [tick for tick in DET_TICK_PERCENTS if tick <= 10 * resolution_percent]
    min_percent = min(0.1, max(low_ticks, default=DET_TICK_PERCENTS[0]))
    max_percent = 80 if max_eer > 0.12 else 60
    ticks = [tick for tick in DET_TICK_PERCENTS if min_percent <= tick <= max_percent]
    if min_percent < 0.1:
        ticks.remove(2)  # Its label would overlap those of its neighbors.
    positions = _compute_probits(np.array(ticks) / 100)
    limits = positions[[0, -1]]
    axes.plot(limits, limits, color="#aaaaaa", linewidth=0.7, zorder=1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(positions, [f"{tick:g}" for tick in ticks])
    axes.set(xlim=limits, ylim=limits)
    if not max_eer:
        axes.text(0.5, 0.5, "No errors, so no curve", ha="center", transform=axes.transAxes)
