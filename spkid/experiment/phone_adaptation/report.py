"""The eigenvoice paper's Table 1, and a plot of phone accuracy against the duration of adaptation speech."""

from operator import itemgetter
from pathlib import Path

from spkid.evaluation.report.figure import COLORS, PNG_DPI, create_axes, save_pdf, use_plot_style
from spkid.evaluation.report.tables import format_markdown_table
from spkid.experiment.phone_adaptation.accuracy import (
    AccuracyEstimate,
    AccuracyLead,
    ConditionAccuracy,
    PhoneAccuracyMetrics,
)
from spkid.models.phones.adaptation import ONE_SENTENCE

METHOD_LABELS = {
    "none": "No adaptation",
    "map": "MAP",
    "mllr": "MLLR",
    "mllr-map": "MLLR + MAP",
    "pca": "PCA",
}
SUPERVISION_LABELS = {True: "Supervised", False: "Unsupervised"}


def _format_method(method: str) -> str:
    return METHOD_LABELS.get(method) or f"MLES (E = {method.removeprefix('mles-')})"


def _format_estimate(estimate: AccuracyEstimate | None, sign_format: str = "") -> str:
    if estimate is None:
        return ""
    value = f"{estimate['value']:{sign_format}.2f}"
    if not estimate["interval"]:
        return value
    lower, upper = estimate["interval"]
    return f"{value} ({lower:{sign_format}.1f} to {upper:{sign_format}.1f})"


def _format_condition_table(title: str, conditions: list[ConditionAccuracy]) -> str:
    """Format a row for each method, and a column for each number of eigenvoices."""
    cells = {(condition["method"], condition["voices"]): condition for condition in conditions}
    methods = dict.fromkeys(method for method, _ in cells)
    ranks = sorted({rank for _, rank in cells})
    rows = [[title, *(f"E = {rank}" if rank else "No voices" for rank in ranks)]]
    for method in methods:
        rows.append(
            [_format_method(method), *(_format_estimate(cells.get((method, rank))) for rank in ranks)]
        )
    return format_markdown_table(rows)


def _format_lead_table(leads: list[AccuracyLead]) -> str:
    """Format a row for each baseline, and a column for each kind of supervision."""
    cells = {(lead["over"], lead["supervised"]): lead for lead in leads}
    rows = [[f"Lead of {_format_method(leads[0]['method'])} over", *SUPERVISION_LABELS.values()]]
    for baseline in dict.fromkeys(lead["over"] for lead in leads):
        estimates = [_format_estimate(cells[baseline, supervised], "+") for supervised in SUPERVISION_LABELS]
        rows.append([_format_method(baseline), *estimates])
    return format_markdown_table(rows)


def format_accuracy_tables(metrics: PhoneAccuracyMetrics) -> str:
    """Return Markdown tables of the supervised and unsupervised accuracies on one sentence, and the leads."""
    unadapted, *adapted = (
        condition for condition in metrics["conditions"] if condition["seconds"] == ONE_SENTENCE
    )
    sections = [
        f"Phone accuracy in percent after adapting on one sentence ({adapted[0]['used']:.1f} s on average).\n"
        f"{metrics['speakers']} speakers, {metrics['phones']:,} test phones. In brackets: 95% intervals over "
        "speakers, where there are enough."
    ]
    for supervised, title in SUPERVISION_LABELS.items():
        conditions = [condition for condition in adapted if condition["supervised"] == supervised]
        sections.append(_format_condition_table(title, [unadapted, *conditions]))
    sections.append(_format_lead_table(metrics["leads"]))
    return "\n\n".join(sections) + "\n"


def write_accuracy_plot(metrics: PhoneAccuracyMetrics, path_stem: Path) -> None:
    """Plot accuracy against the duration of adaptation speech, to `path_stem`.png and `path_stem`.pdf."""
    points = [condition for condition in metrics["conditions"] if condition["seconds"] != ONE_SENTENCE]
    points.sort(key=itemgetter("seconds"))
    methods = dict.fromkeys(point["method"] for point in points)
    unadapted_accuracy = metrics["conditions"][0]["value"]
    with use_plot_style():
        axes = create_axes("Seconds of adaptation speech", "Phone accuracy (%)", legend_width_inches=2.4)
        axes.axhline(unadapted_accuracy, color=COLORS[-1], linewidth=1, label=METHOD_LABELS["none"])
        for color, method in zip(COLORS, methods):
            for supervised, supervision_label in SUPERVISION_LABELS.items():
                curve = [
                    point
                    for point in points
                    if (point["method"], point["supervised"]) == (method, supervised)
                ]
                axes.plot(
                    [point["used"] for point in curve],
                    [point["value"] for point in curve],
                    "o-" if supervised else "o--",
                    color=color,
                    markersize=3,
                    label=f"{_format_method(method)}, {supervision_label.lower()}",
                )
        axes.set_xscale("log")
        ticks = sorted({point["used"] for point in points})
        axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        axes.minorticks_off()
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        axes.figure.savefig(path_stem.with_suffix(".png"), dpi=PNG_DPI)
        save_pdf(axes.figure, path_stem.with_suffix(".pdf"))
