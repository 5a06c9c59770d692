"""The commands on an experiment's archives: `status`, `inspect` and `clean`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from spkid.cli import options

if TYPE_CHECKING:
    from spkid.experiment.experiment import Experiment

experiment_argument = options.combine_options(
    click.argument("directory", metavar="DIR", type=options.DIRECTORY, required=False), options.optional_exp
)


def _get_experiment_path(directory: Path | None, exp: Path | None) -> Path:
    path = directory or exp
    if not path or (directory and exp):
        raise click.UsageError("Name one experiment, as DIR or with --exp.")
    return path


def _get_experiment_class(path: Path) -> type[Experiment]:
    from spkid.experiment.directory import ExperimentDirectory
    from spkid.experiment.experiment import Experiment
    from spkid.experiment.phone_adaptation.experiment import PhoneAdaptationExperiment

    classes_by_command = {cls.command: cls for cls in (Experiment, PhoneAdaptationExperiment)}
    return classes_by_command[ExperimentDirectory(path).state.get("command", Experiment.command)]


@click.command()
@experiment_argument
def status(directory: Path | None, exp: Path | None) -> None:
    """Show what is done, stale, running or failed, and why.

    \b
    Example:
      spkid status exp/first
    """
    from spkid.experiment.status import format_status

    path = _get_experiment_path(directory, exp)
    click.echo(format_status(_get_experiment_class(path), path))


@click.command()
@click.argument("file", type=options.FILE)
def inspect(file: Path) -> None:
    """Show an archive's content and origin.

    \b
    Example:
      spkid inspect exp/first/ubm.h5
    """
    from spkid.evaluation.report.archive import describe_archive

    click.echo(describe_archive(file), nl=False)


@click.command()
@experiment_argument
def clean(directory: Path | None, exp: Path | None) -> None:
    """Delete the archives that the saved config no longer uses.

    It refuses a cache that experiments share.

    \b
    Example:
      spkid clean exp/first
    """
    from spkid.experiment.status import remove_unused_archives

    path = _get_experiment_path(directory, exp)
    freed_bytes = remove_unused_archives(_get_experiment_class(path).from_directory(path))
    click.echo(f"Freed {freed_bytes / 1e6:,.0f} MB.")
