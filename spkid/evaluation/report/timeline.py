"""A plot of diarization results, with a panel for each recording and a row for each speaker."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from spkid.evaluation.report.figure import COLORS, Axes, save_image, truncate_label, use_plot_style
from spkid.formats.rttm import UNKNOWN_SPEAKER, Turn

MAX_TIMELINE_RECORDINGS = 100
WIDTH_INCHES = 10.0
ROW_HEIGHT_INCHES = 0.24
PANEL_GAP_INCHES = 0.75
TIMELINE_DPI = 120
MAX_FULL_HEIGHT_ROWS = 20
"""A panel with more speakers than this has thinner rows."""
MAX_LABEL_LENGTH = 22
UNKNOWN_SPEAKER_COLOR = "#aab0b8"


def write_timeline(path: Path, recordings: Mapping[str, Sequence[Turn]]) -> None:
    """Plot each recording's turns, in the format that the extension of `path` names."""
    from matplotlib.figure import Figure

    speaker_counts = [len({turn.speaker for turn in turns}) for turns in recordings.values()]
    panel_heights = [ROW_HEIGHT_INCHES * min(max(count, 1), MAX_FULL_HEIGHT_ROWS) for count in speaker_counts]
    figure_height = sum(panel_heights) + PANEL_GAP_INCHES * len(panel_heights) + 0.15
    panel_top = figure_height - 0.35
    with use_plot_style():
        figure = Figure((WIDTH_INCHES, figure_height))
        for (title, turns), height in zip(recordings.items(), panel_heights):
            axes = figure.add_axes((0.18, (panel_top - height) / figure_height, 0.8, height / figure_height))
            _draw_turns(axes, turns)
            axes.set_title(title, loc="left")
            panel_top -= height + PANEL_GAP_INCHES
        axes.set_xlabel("Seconds")
        save_image(figure, path, TIMELINE_DPI)


def _draw_turns(axes: Axes, turns: Sequence[Turn]) -> None:
    speakers = list(dict.fromkeys(turn.speaker for turn in turns))
    for row, speaker in enumerate(speakers):
        bars = [(turn.start, turn.end - turn.start) for turn in turns if turn.speaker == speaker]
        color = UNKNOWN_SPEAKER_COLOR if speaker == UNKNOWN_SPEAKER else COLORS[row % len(COLORS)]
        axes.broken_barh(bars, (row - 0.35, 0.7), color=color, linewidth=0)
    axes.set_yticks(range(len(speakers)), [truncate_label(speaker, MAX_LABEL_LENGTH) for speaker in speakers])
    axes.set_ylim(max(len(speakers), 1) - 0.5, -0.5)
    axes.set_xlim(left=0)
