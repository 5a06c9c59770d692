"""Comparison of experiments: a ranked table with paired significance tests, and its report."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spkid.arrays import Array, encode_labels
from spkid.evaluation.metrics.bootstrap import (
    bootstrap_metrics,
    compute_metric_intervals,
    compute_paired_p_value,
)
from spkid.evaluation.metrics.schema import ConfidenceInterval
from spkid.evaluation.metrics.scored_trials import ScoredTrials
from spkid.evaluation.report.error_curves import plot_det_curves
from spkid.evaluation.report.figure import PNG_DPI, render_svg, save_pdf, use_plot_style
from spkid.evaluation.report.html import write_html_report
from spkid.evaluation.report.result import ExperimentResult
from spkid.evaluation.report.summary import format_interval, format_number, list_cautions, merge_cautions
from spkid.evaluation.report.tables import (
    DAGGER,
    escape_markdown,
    find_column_groups,
    fit_latex_to_line,
    format_latex_table,
    format_markdown_table,
    format_text_table,
)
from spkid.formats.table import format_table, write_table
from spkid.formats.trials.scores import has_same_trials

BOOTSTRAP_DRAWS = 2000
BOOTSTRAP_SEED = 0
SIGNIFICANCE_LEVEL = 0.05
METRIC_FORMATS = {"tic": ("TIC %", 2), "eer": ("EER %", 2), "min_dcf": ("minDCF", 3), "cllr": ("Cllr", 3)}
"""The heading and the number of decimals of each compared metric."""
CSV_HEADER = [
    "system",
    *("tic", "tic_low", "tic_high", "tic_p"),
    *("eer", "eer_low", "eer_high", "eer_p"),
    *("min_dcf", "seconds", "note"),
    *("min_dcf_low", "min_dcf_high", "min_dcf_p"),
    *("cllr", "cllr_low", "cllr_high", "cllr_p"),
]
BEST_NOTE = "best"
UNNAMED_LIST = "other trials"
EMPTY_CELLS = {"", format_number(None)}


class Estimate(NamedTuple):
    """A metric's value, its 95% interval, and the p-value of its paired test against the best system."""

    value: float | None
    interval: ConfidenceInterval | None
    p_value: float | None


NO_ESTIMATE = Estimate(None, None, None)


@dataclass
class ComparisonRow:
    """One system's `estimates` on one trial list. `note` explains a missing paired test.

    Their keys are those of `METRIC_FORMATS` and, with several priors, `min_dcf@P` for each prior P.
    """

    system: str
    estimates: dict[str, Estimate]
    seconds: float | None
    note: str
    trial_list: str = ""
    """Empty unless several lists are compared."""


class _TableCells(NamedTuple):
    rows: list[list[str]]
    """The headings, and then each system's cells: the name, the numbers and the note."""
    trial_lists: list[str]
    """The list of each column; empty for a column that belongs to none."""


def compare_results(results: list[ExperimentResult]) -> list[ComparisonRow]:
    """Return a row for each trial list and system. In each list the best is first: by EER, then by TIC."""
    priors = [result.dcf_settings.p_targets for result in results]
    all_priors = list(dict.fromkeys(chain(*priors))) if max(map(len, priors)) > 1 else []
    return [
        replace(row, trial_list=name)
        for name, list_results in _group_by_trial_list(results).items()
        for row in _compare_ranked_results(list_results, all_priors)
    ]


def format_comparison_text(table: list[ComparisonRow]) -> str:
    """Format the table and its legend for a terminal."""
    rows, trial_lists = _format_cells(table)
    text = format_text_table(rows, _list_numeric_columns(rows), find_column_groups(trial_lists))
    return f"{text}\n\n{_format_legend(table, table[0].system)}"


def format_comparison_markdown(table: list[ComparisonRow]) -> str:
    """Format the table and its legend as Markdown. No cell can span columns, so each names its list."""
    (headings, *body), trial_lists = _format_cells(table, "Note")
    rows = [[escape_markdown(f"{name} {heading}") for name, heading in zip(trial_lists, headings)]]
    rows += [list(map(escape_markdown, cells)) for cells in body]
    legend = _format_legend(table, escape_markdown(table[0].system))
    return f"{format_markdown_table(rows, _list_numeric_columns(rows))}\n\n{legend}"


def format_comparison_latex(table: list[ComparisonRow]) -> str:
    """Format the table as a LaTeX tabular, with the legend and the notes as comments above it.

    With several lists it is compact, and is scaled down if it is still wider than the line.
    """
    is_compact = bool(table[0].trial_list)
    rows, trial_lists = _format_cells(table, is_compact=is_compact)
    notes = [rf"Needs \usepackage{{{'booktabs,graphicx' if is_compact else 'booktabs'}}}."]
    notes.append(_format_legend(table, table[0].system))
    if is_compact:
        notes.append(f"A dagger marks p <= {SIGNIFICANCE_LEVEL}. The other formats have each p and interval.")
    notes += [f"{system}: {note}." for system, *_, note in rows[1:] if note not in ("", BEST_NOTE)]
    comments = "".join(f"% {' '.join(note.split())}\n" for note in notes)
    groups = find_column_groups(trial_lists[:-1])
    tabular = format_latex_table([cells[:-1] for cells in rows], _list_numeric_columns(rows), groups)
    return comments + (fit_latex_to_line(tabular) if is_compact else tabular)


def format_comparison_csv(table: list[ComparisonRow]) -> str:
    """Format the table as CSV, without a final newline."""
    return format_table(_list_csv_rows(table)).rstrip("\n")


def write_comparison(
    output_directory: str | os.PathLike[str], results: list[ExperimentResult]
) -> list[ComparisonRow]:
    """Write comparison.csv, .md and .tex, det.png, det.pdf and report.html, and return the table.

    The DET plots of further trial lists are det-2, det-3 and so on.
    """
    directory = Path(output_directory)
    table = compare_results(results)
    write_table(directory / "comparison.csv", _list_csv_rows(table))
    (directory / "comparison.md").write_text(format_comparison_markdown(table) + "\n", "utf-8")
    (directory / "comparison.tex").write_text(format_comparison_latex(table) + "\n", "utf-8")
    results_by_list = _group_by_trial_list(results)
    det_svgs = {
        name: _write_det_plot(directory / ("det" if number == 1 else f"det-{number}"), list_results)
        for number, (name, list_results) in enumerate(results_by_list.items(), 1)
    }
    (headings, *cells), trial_lists = _format_cells(table)
    results_by_name = {result.name: result for result in results}
    results = [results_by_name[name] for name in dict.fromkeys(row.system for row in table)]
    write_html_report(
        directory,
        "comparison.html",
        results=results,
        table=[row for row in table if row.trial_list == table[0].trial_list],
        eer_threshold=results_by_list[table[0].trial_list][0].metrics["eer_threshold"],
        groups=find_column_groups(trial_lists),
        headings=headings,
        cells=cells,
        legend=_format_legend(table, table[0].system),
        det_svgs=det_svgs,
        cautions=merge_cautions({result.name: list_cautions(result.metrics) for result in results}),
    )
    return table


def _write_det_plot(stem: Path, results: list[ExperimentResult]) -> str:
    """Write the DET curves of `results` as PNG and PDF, and return them as SVG."""
    with use_plot_style():
        figure = plot_det_curves([(result.name, result.scored_trials.detection) for result in results]).figure
        figure.savefig(stem.with_suffix(".png"), dpi=PNG_DPI)
        svg = render_svg(figure)
        save_pdf(figure, stem.with_suffix(".pdf"))
    return svg


def _group_by_trial_list(results: list[ExperimentResult]) -> dict[str, list[ExperimentResult]]:
    """Return each list's ranked results. Unless a result has several lists, all are under the empty name.

    A result of one list has no name for it, so it joins the first list that has the same pairs.
    """
    groups: dict[str, list[ExperimentResult]] = {}
    for result in results:
        for name, list_result in result.lists.items():
            groups.setdefault(name, []).append(list_result)
    trials_by_name = {name: members[0].trials for name, members in groups.items()}
    for result in results:
        if not result.lists:
            names = (
                name for name, trials in trials_by_name.items() if has_same_trials(result.trials, trials)
            )
            groups.setdefault(next(names, UNNAMED_LIST if trials_by_name else ""), []).append(result)
    return {name: _rank_results(members) for name, members in groups.items()}


def _compare_ranked_results(results: list[ExperimentResult], priors: list[float]) -> list[ComparisonRow]:
    """Test each of `results` against the first. Each of `priors` adds an estimate of minDCF."""
    best, *others = results
    best_ratios = _compute_cost_ratios(best, priors)
    best_draws = _bootstrap_result(best, best_ratios)
    best_trials = _canonicalize_trials(best.scored_trials)
    rows = [_create_row(best, best_ratios, best_draws, {}, BEST_NOTE)]
    for result in others:
        ratios = _compute_cost_ratios(result, priors)
        draws = _bootstrap_result(result, ratios)
        paired_metrics = draws.keys() & best_draws.keys()
        unequal_costs = {name for name in ratios if not math.isclose(ratios[name], best_ratios[name])}
        note = ""
        if not all(map(np.array_equal, _canonicalize_trials(result.scored_trials), best_trials)):
            paired_metrics = set()
            note = "other trials: no paired test"
        elif not paired_metrics:
            note = "too few speakers: no paired test"
        elif not unequal_costs.isdisjoint(_list_displayed_metrics(ratios)):
            note = "other DCF prior or costs: no paired test of minDCF"
        p_values = {
            name: compute_paired_p_value(draws[name] - best_draws[name])
            for name in paired_metrics - unequal_costs
        }
        rows.append(_create_row(result, ratios, draws, p_values, note))
    return rows


def _rank_results(results: list[ExperimentResult]) -> list[ExperimentResult]:
    return sorted(results, key=lambda result: (result.metrics["eer"], -(result.metrics["tic"] or 0)))


def _canonicalize_trials(scored_trials: ScoredTrials) -> list[Array]:
    """Return arrays that are equal for two experiments exactly if they have the same trials, in any order."""
    trials = scored_trials.trials
    model_names, model_ranks = encode_labels(trials.models)
    test_names, test_ranks = encode_labels(trials.tests)
    pair_keys = model_ranks[trials.model_index] * len(test_names) + test_ranks[trials.test_index]
    trial_keys = 4 * pair_keys + 2 * scored_trials.evaluated_trial_mask + trials.target
    return [model_names, test_names, scored_trials.speakers.names, np.sort(trial_keys)]


def _compute_cost_ratios(result: ExperimentResult, priors: list[float]) -> dict[str, float]:
    """Return the cost ratio of each estimate of minDCF, by its key in `ComparisonRow.estimates`."""
    settings = result.dcf_settings
    ratios = {f"min_dcf@{prior}": settings.compute_cost_ratio(prior) for prior in priors}
    return {"min_dcf": settings.cost_ratio} | ratios


def _bootstrap_result(result: ExperimentResult, cost_ratios: dict[str, float]) -> dict[str, Array]:
    """Return the draws of each estimate; none if there are too few speakers."""
    draws_by_ratio = {
        ratio: bootstrap_metrics(result.scored_trials, ratio, BOOTSTRAP_DRAWS, BOOTSTRAP_SEED)
        for ratio in set(cost_ratios.values())
    }
    draws = draws_by_ratio[cost_ratios["min_dcf"]]
    return draws | {name: draws_by_ratio[ratio]["min_dcf"] for name, ratio in cost_ratios.items() if draws}


def _create_row(
    result: ExperimentResult,
    cost_ratios: dict[str, float],
    draws: dict[str, Array],
    p_values: dict[str, float],
    note: str,
) -> ComparisonRow:
    """Return the metrics of `result`. An interval that is not stored comes from `draws`."""
    metrics: dict[str, Any] = dict(result.metrics)
    detection = result.scored_trials.detection
    intervals = compute_metric_intervals(draws, detection, cost_ratios["min_dcf"])
    estimates = {
        name: Estimate(metrics[name], metrics.get(f"{name}_interval", intervals[name]), p_values.get(name))
        for name in METRIC_FORMATS
    }
    stored_dcfs = {f"min_dcf@{dcf['p_target']}": dcf for dcf in metrics.get("dcf", [metrics])}
    for name, ratio in cost_ratios.items():
        if name not in estimates:
            intervals = compute_metric_intervals({"min_dcf": draws[name]} if draws else {}, detection, ratio)
            interval = stored_dcfs.get(name, {}).get("min_dcf_interval", intervals["min_dcf"])
            estimates[name] = Estimate(detection.compute_min_dcf(ratio)[0], interval, p_values.get(name))
    return ComparisonRow(result.name, estimates, result.total_seconds, note)


def _list_displayed_metrics(estimate_names: Iterable[str]) -> list[str]:
    """Return the keys of a table's estimates in order. Those of the priors replace `min_dcf`."""
    return ["tic", "eer", *([name for name in estimate_names if "@" in name] or ["min_dcf"]), "cllr"]


def _format_cells(
    table: list[ComparisonRow], note_heading: str = "", is_compact: bool = False
) -> _TableCells:
    """Return one row for each system, and a group of columns for each list, without any empty column.

    If `is_compact`, each metric has one column, and the time has none.
    """
    rows_by_system: dict[str, list[ComparisonRow]] = {}
    for row in table:
        rows_by_system.setdefault(row.system, []).append(row)
    numeric_columns = []
    for trial_list in dict.fromkeys(row.trial_list for row in table):
        estimates_by_system = {row.system: row.estimates for row in table if row.trial_list == trial_list}
        for name in _list_displayed_metrics(table[0].estimates):
            metric, separator, prior = name.partition("@")
            heading, digits = METRIC_FORMATS[metric]
            estimates = [
                estimates_by_system.get(system, {}).get(name, NO_ESTIMATE) for system in rows_by_system
            ]
            format_columns = _format_compact_metric_columns if is_compact else _format_metric_columns
            metric_columns = format_columns(heading + separator + prior, estimates, digits)
            numeric_columns += [[trial_list, *column] for column in metric_columns]
    if not is_compact:
        seconds = (format_number(rows[0].seconds, 1) for rows in rows_by_system.values())
        numeric_columns.append(["", "Seconds", *seconds])
    columns = [
        ["", "System", *rows_by_system],
        *(column for column in numeric_columns if not EMPTY_CELLS.issuperset(column[2:])),
        ["", note_heading, *map(_format_notes, rows_by_system.values())],
    ]
    trial_lists, *cells = map(list, zip(*columns))
    return _TableCells(cells, trial_lists)


def _format_metric_columns(heading: str, estimates: list[Estimate], digits: int) -> list[list[str]]:
    """Return the columns of the values, the intervals and the p-values, each with its heading first."""
    return [
        [heading, *(format_number(estimate.value, digits) for estimate in estimates)],
        ["95% interval", *(format_interval(estimate.interval, digits) for estimate in estimates)],
        ["p", *(_format_p_value(estimate.p_value) for estimate in estimates)],
    ]


def _format_compact_metric_columns(heading: str, estimates: list[Estimate], digits: int) -> list[list[str]]:
    """Return only the column of the values, with a dagger on each that differs significantly."""
    column = [heading.replace("@", "\n@")]
    for value, _, p_value in estimates:
        is_significant = p_value is not None and p_value <= SIGNIFICANCE_LEVEL
        column.append(format_number(value, digits) + (DAGGER if is_significant else ""))
    return [column]


def _format_notes(rows: list[ComparisonRow]) -> str:
    """Join the notes of one system's `rows`, each with the lists that it applies to."""
    notes = []
    for note in dict.fromkeys(row.note for row in rows if row.note):
        trial_lists = ", ".join(row.trial_list for row in rows if row.note == note)
        notes.append(f"{note} ({trial_lists})" if trial_lists else note)
    return "; ".join(notes)


def _list_numeric_columns(rows: list[list[str]]) -> range:
    """Return the indices of the numeric columns in the result of `_format_cells`."""
    return range(1, len(rows[0]) - 1)


def _format_p_value(p_value: float | None) -> str:
    return "" if p_value is None else f"{p_value:.3f}"


def _list_csv_rows(table: list[ComparisonRow]) -> list[list[object]]:
    """Return the header and the rows, with each number rounded to six significant digits.

    Columns for several lists or priors follow those of `CSV_HEADER`.
    """
    header = [*CSV_HEADER, "list"] if table[0].trial_list else list(CSV_HEADER)
    prior_names = [name for name in table[0].estimates if name not in METRIC_FORMATS]
    header += [name + suffix for name in prior_names for suffix in ("", "_low", "_high", "_p")]
    rows: list[list[object]] = [list(header)]
    for row in table:
        values = {"seconds": row.seconds}
        for name, (value, interval, p_value) in row.estimates.items():
            low, high = interval or (None, None)
            values |= {name: value, f"{name}_low": low, f"{name}_high": high, f"{name}_p": p_value}
        # As text, a number such as 1e-05 would be escaped like a name.
        numbers = {name: None if value is None else Decimal(f"{value:.6g}") for name, value in values.items()}
        cells = {"system": row.system, "note": row.note, "list": row.trial_list, **numbers}
        rows.append([cells[name] for name in header])
    return rows


def _format_legend(table: list[ComparisonRow], best_system: str) -> str:
    """Explain the columns that `table` has. `best_system` is the first row's name, escaped as needed."""
    sentences = []
    if any(row.estimates["tic"].value is not None for row in table):
        sentences.append("TIC is top-1 accuracy.")
    sentences.append("Cllr applies only to calibrated scores.")
    if any(row.estimates["eer"].p_value is not None for row in table):
        reference = (
            "the lowest EER in each list"
            if table[0].trial_list
            else f"{best_system}, which has the lowest EER"
        )
        sentences.append(
            f"p is from a paired bootstrap over speakers against {reference}. "
            f"Above {SIGNIFICANCE_LEVEL}, the difference is not significant."
        )
    return " ".join(sentences)
