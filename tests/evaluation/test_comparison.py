"""The comparison of experiments."""

import csv
import io
import re
from dataclasses import replace

import pytest

from spkid.evaluation.report.comparison import (
    METRIC_FORMATS,
    ComparisonRow,
    Estimate,
    compare_results,
    format_comparison_csv,
    format_comparison_latex,
    format_comparison_markdown,
    format_comparison_text,
    write_comparison,
)
from spkid.evaluation.report.summary import list_summary_rows
from tests.scored_trials import make_unlabelled_trials, simulate_result


def list_p_values(row):
    return [estimate.p_value for estimate in row.estimates.values()]


def test_paired_test_detects_difference_within_intervals():
    best = simulate_result(20, takes=30, unknown_speakers=0, name="best")
    worse = simulate_result(20, takes=30, unknown_speakers=0, distance=1.8, name="worse")
    other = simulate_result(21, distance=1, name="other")
    table = compare_results([other, worse, best, replace(best, name="twin")])
    assert [row.system for row in table] == ["best", "twin", "worse", "other"]
    assert list_p_values(table[1]) == [1, 1, 1, 1]
    assert table[2].estimates["eer"].interval[0] < best.metrics["eer"]
    assert max(table[2].estimates[name].p_value for name in ("tic", "eer", "cllr")) < 0.01
    assert table[2].estimates["min_dcf"].p_value < 0.05
    assert list_p_values(table[3]) == [None] * 4
    assert "other trials: no paired test" in format_comparison_text(table)


def test_paired_test_ignores_trial_order():
    result = simulate_result()
    results = [make_unlabelled_trials(result), make_unlabelled_trials(result, slice(None, None, -1))]
    assert list_p_values(compare_results(results)[1]) == [1, 1, 1, 1]


def test_paired_test_of_min_dcf_needs_same_costs():
    row = compare_results([simulate_result(), simulate_result(p_target=0.05)])[1]
    assert list_p_values(row) == [1, 1, None, 1]
    assert "no paired test of minDCF" in row.note


def test_compare_results_computes_missing_intervals():
    result = simulate_result(20, takes=30)
    expected = {name: result.metrics.pop(f"{name}_interval") for name in ("min_dcf", "cllr")}
    assert "95%" not in dict(list_summary_rows(result.metrics))["minDCF"]
    (row,) = compare_results([result])
    for name, interval in expected.items():
        assert row.estimates[name].interval == pytest.approx(interval, abs=0.02)


def test_tables_omit_empty_columns(tmp_path):
    table = write_comparison(tmp_path, [make_unlabelled_trials(simulate_result(), slice(1, None))])
    expected = ["System", "EER %", "95% interval", "minDCF", "95% interval", "Cllr", "95% interval"]
    assert re.split("  +", format_comparison_text(table).splitlines()[0]) == expected
    assert re.split(r" *\| *", format_comparison_markdown(table).splitlines()[0])[1:-2] == expected
    assert re.findall("<th[^>]*>(.+?)</th>", (tmp_path / "report.html").read_text("utf-8")) == expected
    assert r"\begin{tabular}{lrrrrrr}" in format_comparison_latex(table)


def test_format_comparison_csv_fixed_columns():
    result = make_unlabelled_trials(simulate_result(), slice(1, None))
    text = format_comparison_csv(compare_results([result]))
    assert text.startswith(
        "system,tic,tic_low,tic_high,tic_p,eer,eer_low,eer_high,eer_p,min_dcf,seconds,note,"
    )
    (row,) = csv.DictReader(io.StringIO(text))
    assert row["tic"] == ""
    for name in ("min_dcf", "cllr"):
        expected = [result.metrics[name], *result.metrics[f"{name}_interval"]]
        values = [float(row[name + suffix]) for suffix in ("", "_low", "_high")]
        assert values == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_write_comparison_escapes_names(tmp_path):
    names = ["=1+1", "a|<b>", "$\\bad$", "عمر 田中", "_hidden"]
    results = [simulate_result(distance=5 - n, name=name) for n, name in enumerate(names)]
    results[0].timings = {"train-ubm": 2.0, "score": 0.5}
    table = write_comparison(tmp_path, results)
    files = {"comparison.csv", "comparison.md", "comparison.tex", "det.png", "det.pdf", "report.html"}
    assert {path.name for path in tmp_path.iterdir()} == files
    first = next(csv.DictReader(io.StringIO(format_comparison_csv(table))))
    assert (first["system"], first["seconds"]) == ("'=1+1", "2.5")
    assert float(first["eer_high"]) == pytest.approx(results[0].metrics["eer_interval"][1], rel=1e-5)
    assert r"| a\|\<b\> |" in re.sub(" +", " ", format_comparison_markdown(table))
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "a|<b>" not in page
    assert all(f"{name}: EER" in page for name in names[2:])


def test_format_comparison_latex_marks_significant_values():
    table = [
        ComparisonRow(name, dict.fromkeys(METRIC_FORMATS, Estimate(1, (0, 2), p_value)), 1, "", "Vox1-O")
        for name, p_value in [("a", None), ("b", 0.05), ("c", 0.051)]
    ]
    rows = format_comparison_latex(table).splitlines()[-5:-2]
    assert [row.count(r"\dagger") for row in rows] == [0, 4, 0]


def test_format_comparison_latex_escapes_names():
    lines = format_comparison_latex(
        compare_results([simulate_result(name="[a] 5% & $x_1\n\\input{b}")])
    ).splitlines()
    rows = [line for line in lines if not line.startswith("%")]
    assert rows[0] == r"\begin{tabular}{lrrrrrrrr}"
    assert rows[4].startswith(r"{[}a] 5\% \& \$x\_1 \textbackslash{}input\{b\} &")
