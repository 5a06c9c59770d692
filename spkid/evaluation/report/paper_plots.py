"""Plots, for use in papers, of what the report shows as HTML."""

from collections.abc import Mapping

import numpy as np

from spkid.evaluation.metrics.schema import SubsetMetrics
from spkid.evaluation.report.confusion import ConfusionMatrix
from spkid.evaluation.report.figure import COLORS, Axes, create_axes, truncate_label
from spkid.evaluation.report.speaker_map import SpeakerMap

MAX_LABEL_LENGTH = 12
SEX_STYLES = {
    "f": {"marker": "o", "color": COLORS[1], "label": "Female"},
    "m": {"marker": "s", "color": COLORS[0], "label": "Male"},
    "": {"marker": "^", "color": COLORS[-1]},
}


def _create_axes_without_ticks(x_label: str = "", y_label: str = "") -> Axes:
    axes = create_axes(x_label, y_label)
    axes.set(xticks=[], yticks=[])
    return axes


def plot_confusion_matrix(confusion: ConfusionMatrix) -> Axes:
    """Plot the counts on a heat map of each row's fractions."""
    axes = _create_axes_without_ticks("Predicted speaker", "True speaker")
    axes.set_position((0.23, 0.25, 0.65, 0.73))
    axes.xaxis.set_label_coords(0.5, -0.27)
    axes.yaxis.set_label_coords(-0.27, 0.5)
    row_count, column_count = confusion.counts.shape
    font_size = min(9, 150 / column_count)
    fractions = confusion.row_fractions
    axes.imshow(np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    # The names are text objects, because tick labels are slow to draw.
    for index, name in enumerate([*confusion.names, "others"][:column_count]):
        label = truncate_label(name, MAX_LABEL_LENGTH) + " "
        axes.text(index, row_count - 0.5, label, size=font_size, rotation=90, ha="center", va="top")
        if index < row_count:
            axes.text(-0.5, index, label, size=font_size, ha="right", va="center")
    for row, column in np.argwhere(confusion.counts):
        color = "white" if fractions[row, column] > 0.35 else "black"
        label = str(confusion.counts[row, column])
        axes.text(column, row, label, size=0.8 * font_size, ha="center", va="center", color=color)
    return axes


def plot_speaker_map(speaker_map: SpeakerMap) -> Axes:
    """Plot the speakers as points, with a marker for each sex."""
    axes = _create_axes_without_ticks()
    axes.set(position=(0.04, 0.04, 0.92, 0.92), xlim=(-0.05, 1.18), ylim=(1.05, -0.15))
    for sex, style in SEX_STYLES.items():
        if coordinates := [(point.x, point.y) for point in speaker_map.points if point.sex == sex]:
            axes.plot(*zip(*coordinates), linestyle="none", markersize=4, **style)
    for point in speaker_map.points:
        if point.has_label:
            axes.text(
                point.x + 0.018, point.y, truncate_label(point.name, MAX_LABEL_LENGTH), size=7, va="center"
            )
    if any(point.sex for point in speaker_map.points):
        axes.legend(loc="upper right", ncols=2)
    return axes


def plot_errors_by_duration(duration_bins: Mapping[str, SubsetMetrics]) -> Axes:
    """Plot the identification error and the EER for each bin of test duration."""
    axes = create_axes("Test duration", "Error rate (%)")
    accuracies = np.array([metrics["tic"] for metrics in duration_bins.values()], float)
    eers = np.array([metrics["eer"] for metrics in duration_bins.values()], float)
    axes.plot(100 - accuracies, "o-", color=COLORS[0], markersize=3.5, label="100 − TIC")
    axes.plot(eers, "o-", color=COLORS[1], markersize=3.5, label="EER")
    axes.set_xticks(range(len(duration_bins)), list(duration_bins), size=min(9.5, 55 / len(duration_bins)))
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="y", nbins=5)
    axes.legend()
    return axes
