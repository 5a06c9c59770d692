"""The commands that compare experiments: `sweep` and `compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spkid.cli import options
from spkid.errors import raise_if_errors

if TYPE_CHECKING:
    from spkid.evaluation.report.comparison import ComparisonRow

format_option = click.option(
    "--format",
    "table_format",
    type=click.Choice(["text", "csv", "markdown", "latex"]),
    default="text",
    help="The format of the table.",
)


def _print_table(rows: list[ComparisonRow], table_format: str) -> None:
    from spkid.evaluation.report import comparison

    formatters = {
        "text": comparison.format_comparison_text,
        "csv": comparison.format_comparison_csv,
        "markdown": comparison.format_comparison_markdown,
        "latex": comparison.format_comparison_latex,
    }
    click.echo(formatters[table_format](rows))


@click.command()
@click.argument(
    "configs", metavar="CONFIG...", nargs=-1, required=True, shell_complete=options.complete_config_name
)
@options.corpus
@options.exp
@click.option("--grid", multiple=True, metavar="KEY=V1,V2", help="A config key, and the values to try.")
@options.execution
@options.data
@format_option
def sweep(
    configs: tuple[str, ...],
    exp: Path,
    grid: tuple[str, ...],
    overrides: tuple[str, ...],
    jobs: int | None,
    table_format: str,
    **shorthands: Any,
) -> None:
    """Run configs over a grid of settings, and compare them.

    Each experiment gets a directory in DIR. What they have in common is computed once.

    \b
    Example:
      spkid sweep gmm-svm --corpus recordings/ --exp exp/sizes --grid ubm.gaussians=64,256
    """
    from spkid.experiment.sweep import expand_grid, run_sweep

    grid_points = expand_grid(exp, configs, grid, options.collect_overrides(overrides, shorthands, grid))
    rows, failures = run_sweep(exp, grid_points, jobs)
    if rows:
        _print_table(rows, table_format)
    raise_if_errors("These experiments failed:", failures)


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--trials",
    "trial_lists",
    type=options.FILE,
    multiple=True,
    help="The score files' trial list, unless they carry labels; can repeat.",
)
@click.option(
    "--out", type=options.DIRECTORY, metavar="DIR", help="Write the tables, the DET plot and a report here."
)
@click.option("--label", "labels", multiple=True, help="The name in rows and legends: once for each PATH.")
@options.overrides
@format_option
def compare(
    paths: tuple[Path, ...],
    trial_lists: tuple[Path, ...],
    out: Path | None,
    labels: tuple[str, ...],
    overrides: tuple[str, ...],
    table_format: str,
) -> None:
    """Compare the metrics of finished experiments, sweeps and score files.

    \b
    Examples:
      spkid compare exp/first exp/second --out exp/comparison
      spkid compare exp/first kaldi.scores --trials trials.txt
    """
    from spkid.config.load import load_config
    from spkid.config.unused_keys import warn_about_unused_sections
    from spkid.evaluation.report.comparison import compare_results
    from spkid.experiment.score_files import load_compared_results
    from spkid.experiment.sweep import label_experiments, name_experiments, save_comparison

    config = load_config(options.DEFAULT_CONFIG, options.collect_overrides(overrides, {}))
    warn_about_unused_sections(config, ("evaluate", "seed"))
    paths_by_name = label_experiments(paths, labels) if labels else name_experiments(paths)
    results = load_compared_results(paths_by_name, trial_lists, config)
    _print_table(save_comparison(out, results) if out else compare_results(results), table_format)
