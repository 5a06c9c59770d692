"""The metrics as text, for the terminal and for the report."""

from collections.abc import Mapping, Sequence

from spkid.evaluation.metrics.bootstrap import MIN_BOOTSTRAP_SPEAKERS
from spkid.evaluation.metrics.schema import (
    ConfidenceInterval,
    DcfMetrics,
    Metrics,
    OpenSetMetrics,
    VerificationMetrics,
)
from spkid.evaluation.report.tables import format_text_table

MIN_RELIABLE_ERROR_COUNT = 30
"""Doddington's rule of 30: with 30 errors, a rate is within 30% of the true rate with 90% confidence."""
MAX_BREAKDOWN_ROWS = 8

SummaryRow = tuple[str, str]
"""A metric's name, and its value with the conditions of the measurement."""


def format_metrics_summary(metrics: Metrics) -> str:
    """Format the main metrics, the breakdowns other than by duration, and the cautions for a terminal."""
    tables = []
    for name, list_metrics in (metrics.get("lists") or {"": metrics}).items():
        rows = list_summary_rows(list_metrics) + _list_breakdown_rows(list_metrics)
        tables.append(format_text_table([("Trial list", name), *rows] if name else rows))
    return "\n".join(["\n\n".join(tables), *(f"Caution: {caution}" for caution in list_cautions(metrics))])


def format_number(value: float | None, digits: int = 2, unit: str = "") -> str:
    """Format `value` with `digits` decimals and its `unit`. None is `n/a`."""
    return "n/a" if value is None else f"{value:.{digits}f}{unit}"


def format_interval(interval: Sequence[float] | None, digits: int = 2) -> str:
    """Format two bounds with `digits` decimals, as `1.00 to 2.00`. None is the empty string."""
    return f"{interval[0]:.{digits}f} to {interval[1]:.{digits}f}" if interval else ""


def list_cautions(metrics: Metrics) -> list[str]:
    """Return the reasons why the metrics may be optimistic, or less precise than they appear."""
    if lists := metrics.get("lists"):
        return merge_cautions({name: list_cautions(list_metrics) for name, list_metrics in lists.items()})
    cautions = list(metrics.get("warnings", []))
    if metrics["eer_interval"] is None:
        cautions.append(
            f"There are no confidence intervals: they need {MIN_BOOTSTRAP_SPEAKERS} tested speakers, and "
            "evaluate.bootstrap above 0."
        )
    error_count = round(metrics["eer"] / 100 * min(metrics["targets"], metrics["nontargets"]))
    if error_count < MIN_RELIABLE_ERROR_COUNT:
        errors = {0: "no error", 1: "about 1 error"}.get(error_count, f"about {error_count} errors")
        cautions.append(
            f"Few trials: the EER is based on {errors} in the smaller class of trials, and a reliable rate "
            f"needs {MIN_RELIABLE_ERROR_COUNT}. The true rate may lie outside any interval given."
        )
    return cautions


def merge_cautions(cautions_by_name: Mapping[str, list[str]]) -> list[str]:
    """Return each distinct caution once, after the names that it applies to unless it applies to all."""
    names_by_caution: dict[str, list[str]] = {}
    for name, cautions in cautions_by_name.items():
        for caution in cautions:
            names_by_caution.setdefault(caution, []).append(name)
    return [
        caution if len(names) == len(cautions_by_name) else f"{', '.join(names)}: {caution}"
        for caution, names in names_by_caution.items()
    ]


def list_summary_rows(metrics: Metrics) -> list[SummaryRow]:
    """Return a row for each of the main metrics that applies."""
    rows = _list_identification_rows(metrics) + _list_verification_rows(metrics)
    if metrics["open_set"]:
        rows.append(("Open set", _format_open_set(metrics["open_set"])))
    if wrong_text := metrics.get("wrong_text"):
        rows.append(
            ("Wrong text", f"EER {format_number(wrong_text['eer'], unit='%')} for the target speaker")
        )
    return rows


def _list_identification_rows(metrics: Metrics) -> list[SummaryRow]:
    if metrics["tic"] is None:
        return [("TIC", "n/a  not every test is scored against every model")]
    estimate = _format_estimate(metrics["tic"], metrics["tic_interval"])
    counts = f"{metrics['tests']:,} tests among {metrics['models']:,} models"
    rows = [("TIC", f"{estimate}  top-1 accuracy of {counts}")]
    top_n_accuracies = metrics["top_n"] or []
    if len(top_n_accuracies) > 1:
        rows.append((f"Top {len(top_n_accuracies)}", f"{top_n_accuracies[-1]:.2f}%"))
    return rows


def _list_verification_rows(metrics: Metrics) -> list[SummaryRow]:
    is_same_sex = metrics["pairs"] == "same-sex"
    nontarget_kind = "same-sex non-target" if is_same_sex else "non-target"
    counts = f"{metrics['targets']:,} target and {metrics['nontargets']:,} {nontarget_kind} trials"
    errors = metrics["at_threshold"]
    false_accepts = f"false accepts {errors['false_accept_rate']:.2f}% ({errors['false_accepts']:,})"
    false_rejects = f"false rejects {errors['false_reject_rate']:.2f}% ({errors['false_rejects']:,})"
    min_dcf = _format_estimate(metrics["min_dcf"], metrics.get("min_dcf_interval"), 3, unit="")
    cllr = _format_estimate(metrics["cllr"], metrics.get("cllr_interval"), 3, unit="")
    costs = f"{cllr}  minCllr {metrics['min_cllr']:.3f}, actual DCF {metrics['actual_dcf']:.3f}"
    calibration = (
        "scores are calibrated" if metrics["calibrated"] else "spkid has not calibrated these scores"
    )
    rows = [
        ("EER", f"{_format_estimate(metrics['eer'], metrics['eer_interval'])}  {counts}"),
        ("minDCF", f"{min_dcf}  at P(target) {metrics['p_target']:g}"),
        *(("minDCF", _format_dcf(dcf)) for dcf in metrics.get("dcf", [])[1:]),
        ("Threshold", f"{errors['threshold']:.6g}  {false_accepts}, {false_rejects}"),
        ("Cllr", f"{costs}; {calibration}"),
    ]
    if is_same_sex:
        rows.append(("All pairs", _format_verification(metrics["all_pairs"])))
    return rows


def _list_breakdown_rows(metrics: Metrics) -> list[SummaryRow]:
    rows = []
    for column, subsets in metrics["by"].items():
        if column == "duration" or len(subsets) < 2:
            continue
        for label, subset in list(subsets.items())[:MAX_BREAKDOWN_ROWS]:
            accuracy = "" if subset["tic"] is None else f"TIC {subset['tic']:.2f}%, "
            rows.append((f"{column} {label or '(none)'}", accuracy + _format_verification(subset)))
        if len(subsets) > MAX_BREAKDOWN_ROWS:
            rows.append((f"{column} ...", f"{len(subsets) - MAX_BREAKDOWN_ROWS:,} more in metrics.json"))
    return rows


def _format_estimate(
    value: float, interval: ConfidenceInterval | None, digits: int = 2, unit: str = "%"
) -> str:
    text = format_number(value, digits, unit)
    return f"{text}  (95%: {format_interval(interval, digits)})" if interval else text


def _format_dcf(dcf: DcfMetrics) -> str:
    min_dcf = _format_estimate(dcf["min_dcf"], dcf["min_dcf_interval"], 3, unit="")
    return f"{min_dcf}  at P(target) {dcf['p_target']:g}, where the actual DCF is {dcf['actual_dcf']:.3f}"


def _format_verification(metrics: VerificationMetrics) -> str:
    return f"EER {format_number(metrics['eer'], unit='%')}, minDCF {format_number(metrics['min_dcf'], 3)}"


def _format_open_set(metrics: OpenSetMetrics) -> str:
    points = [f"{point['identified']:.1f}% at {point['false_alarm_rate']:g}%" for point in metrics["points"]]
    return f"identified {', '.join(points)} false alarms ({metrics['unknown_tests']:,} unknown tests)"
