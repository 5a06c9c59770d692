"""Print the thesis's Tables 2 to 4 from this recipe's experiments, and draw them."""

import json
from pathlib import Path

import click
import yaml

from spkid.evaluation.report.figure import COLORS, PNG_DPI, create_axes, use_plot_style

TITLES = {
    "linear": "Table 2: linear",
    "polynomial": "Table 3: cubic",
    "absolute": "Table 4: RBF, σ = 0.1",
    "rbf": "Table 4: RBF, σ = median distance",
}
FITS = {"EM": "-o", "MAP": "--s"}

Tables = dict[tuple[str, str], dict[int, float]]
"""TIC by kernel and fit, and then by the number of Gaussians."""


def read_tables(directory: Path) -> Tables:
    tables: Tables = {}
    for path in directory.glob("*/*/metrics.json"):
        config = yaml.safe_load(path.with_name("config.yaml").read_bytes())
        fit, section = ("MAP", "ubm") if config["vector"] == "supervector" else ("EM", "recording-gmm")
        kernel = config["svm"]["kernel"] if config["svm"]["relative_sigma"] else "absolute"
        row = tables.setdefault((kernel, fit), {})
        row[config[section]["gaussians"]] = json.loads(path.read_bytes())["tic"]
    return tables


def format_markdown(tables: Tables, sizes: list[int]) -> str:
    lines = []
    for kernel, title in TITLES.items():
        rows = [["Gaussians", *map(str, sizes)], ["---", *["--:"] * len(sizes)]]
        rows += [[f"TIC %, {fit}", *(f"{tables[kernel, fit][size]:.1f}" for size in sizes)] for fit in FITS]
        lines += [f"**{title}**", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join(lines)


def plot_tables(tables: Tables, sizes: list[int], path: Path) -> None:
    with use_plot_style():
        axes = create_axes("Gaussians", "TIC (%)", legend_width_inches=2.8)
        for fit, style in FITS.items():
            for (kernel, title), colour in zip(TITLES.items(), COLORS):
                values = [tables[kernel, fit][size] for size in sizes]
                label = title.partition(": ")[2]
                axes.plot(sizes, values, style, color=colour, markersize=4, label=f"{fit}, {label}")
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set_ylim(0, 100)
        axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1), handlelength=3)
        axes.figure.savefig(path, dpi=PNG_DPI)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(directory: Path) -> None:
    tables = read_tables(directory)
    sizes = sorted(set.intersection(*(set(tables.get((k, fit), ())) for k in TITLES for fit in FITS)))
    if not sizes:
        raise click.UsageError(
            f"No size has all its experiments in {directory}. Run `make CORPUS=...` first."
        )
    text = format_markdown(tables, sizes)
    (directory / "tables.md").write_text(text, "utf-8")
    plot_tables(tables, sizes, directory / "tables.png")
    click.echo(text)


if __name__ == "__main__":
    main()
