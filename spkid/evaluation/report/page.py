"""The report of one experiment."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.evaluation.metrics.schema import SpeakerMetrics
from spkid.evaluation.metrics.scored_trials import ScoredTrials
from spkid.evaluation.report import paper_plots, plots
from spkid.evaluation.report.confusion import compute_confusion_matrix, write_confusion_csv
from spkid.evaluation.report.error_curves import plot_det_curves, plot_roc_curve
from spkid.evaluation.report.figure import PNG_DPI, Axes, render_svg, save_image, save_pdf, use_plot_style
from spkid.evaluation.report.html import write_html_report
from spkid.evaluation.report.result import ExperimentResult
from spkid.evaluation.report.speaker_map import compute_speaker_map
from spkid.evaluation.report.summary import list_cautions, list_summary_rows
from spkid.formats.trials.pairs import Trials

MAX_WORST_ROWS = 10
"""The length of the tables of the worst speakers and the worst trials."""


class TrialDetails(NamedTuple):
    """A row in a table of the worst trials. The last three fields describe the test, where they are known."""

    model: str
    test: str
    score: float
    speaker: str | None
    path: str | None
    seconds: float | None


def write_report(output_directory: str | os.PathLike[str], result: ExperimentResult) -> None:
    """Write report.html, det.png, confusion.csv and a PDF of each plot to `output_directory`."""
    directory = Path(output_directory)
    scored_trials = result.scored_trials
    metrics = result.metrics
    speaker_map = compute_speaker_map(scored_trials)
    confusion = None
    if identification := scored_trials.identification:
        confusion = compute_confusion_matrix(result.trials.models, identification)
        write_confusion_csv(directory / "confusion.csv", result.trials.models, identification)
    training_titles = {
        f"training-{number}": title
        for number, (title, values) in enumerate(result.training_curves.items(), 1)
        if len(values)
    }

    with use_plot_style():
        axes_by_name = _create_page_plots(result, training_titles)
        axes_by_name["det"].figure.savefig(directory / "det.png", dpi=PNG_DPI)
        svg_plots = {name: render_svg(axes.figure) for name, axes in axes_by_name.items()}
        # The page shows these three as HTML, which can display whole names in any script.
        if confusion and confusion.names:
            axes_by_name["confusion"] = paper_plots.plot_confusion_matrix(confusion)
        if speaker_map:
            axes_by_name["speakers"] = paper_plots.plot_speaker_map(speaker_map)
        if duration_metrics := metrics["by"].get("duration"):
            axes_by_name["duration"] = paper_plots.plot_errors_by_duration(duration_metrics)
        for name, axes in axes_by_name.items():
            save_pdf(axes.figure, directory / f"{name}.pdf")

    write_html_report(
        directory,
        "report.html",
        result=result,
        metrics=metrics,
        summary_rows=list_summary_rows(metrics),
        list_summaries={name: list_summary_rows(member.metrics) for name, member in result.lists.items()},
        cautions=list_cautions(metrics),
        plots=svg_plots,
        training_titles=training_titles,
        confusion=confusion,
        speaker_map=speaker_map,
        worst_speakers=_list_worst_speakers(metrics["per_speaker"]),
        lowest_targets=_list_worst_trials(scored_trials, result.trials.target, result.scores),
        highest_nontargets=_list_worst_trials(scored_trials, scored_trials.nontarget_mask, -result.scores),
    )


def write_det_plot(path: str | os.PathLike[str], trials: Trials, scores: Array) -> None:
    """Write the DET curve of all the trials, in the format that the extension of `path` names."""
    with use_plot_style():
        axes = plot_det_curves([("", ScoredTrials(trials, scores).detection)])
        save_image(axes.figure, Path(path))


def _create_page_plots(result: ExperimentResult, training_titles: Mapping[str, str]) -> dict[str, Axes]:
    """Return the plots that the page embeds, by their file name without an extension."""
    detection = result.scored_trials.detection
    det_curves = [(name, list_result.scored_trials.detection) for name, list_result in result.lists.items()]
    axes_by_name = {
        "det": plot_det_curves(det_curves or [("", detection)]),
        "roc": plot_roc_curve(detection),
        "scores": plots.plot_score_histograms(detection, result.metrics["at_threshold"]["threshold"]),
    }
    if identification := result.scored_trials.identification:
        axes_by_name["cmc"] = plots.plot_cmc_curve(identification, len(result.trials.models))
        if result.metrics["open_set"]:
            axes_by_name["open-set"] = plots.plot_open_set_curve(identification)
    for name, title in training_titles.items():
        axes_by_name[name] = plots.plot_training_curve(title, result.training_curves[title])
    return axes_by_name


def _list_worst_speakers(speakers: Mapping[str, SpeakerMetrics]) -> list[tuple[str, SpeakerMetrics]]:
    """Return the worst speakers with errors: by lowest TIC, then by highest sum of the two error rates."""

    def compute_sort_key(name: str) -> tuple[float, float]:
        metrics = speakers[name]
        false_reject_rate = metrics["false_rejects"] / metrics["targets"]
        false_accept_rate = metrics["false_accepts"] / max(metrics["nontargets"], 1)
        return 100 if metrics["tic"] is None else metrics["tic"], -(false_reject_rate + false_accept_rate)

    error_free_key = (100, 0)
    names = sorted(
        (name for name in speakers if compute_sort_key(name) < error_free_key), key=compute_sort_key
    )
    return [(name, speakers[name]) for name in names[:MAX_WORST_ROWS]]


def _list_worst_trials(
    scored_trials: ScoredTrials, trial_mask: Array, sort_keys: Array
) -> list[TrialDetails]:
    """Return the trials in `trial_mask` that have the lowest `sort_keys`, in that order."""
    trials = scored_trials.trials
    test_info = scored_trials.test_info
    indices = np.flatnonzero(trial_mask)
    row_count = min(MAX_WORST_ROWS, len(indices))
    indices = indices[np.argpartition(sort_keys[indices], row_count - 1)[:row_count]]

    def get_test_value(column: str, trial: int) -> Any:
        return test_info[column][trials.test_index[trial]] if column in test_info else None

    return [
        TrialDetails(
            model=trials.models[trials.model_index[trial]],
            test=trials.tests[trials.test_index[trial]],
            score=float(scored_trials.scores[trial]),
            speaker=get_test_value("speaker", trial),
            path=get_test_value("path", trial),
            seconds=get_test_value("seconds", trial),
        )
        for trial in indices[np.argsort(sort_keys[indices], kind="stable")]
    ]
