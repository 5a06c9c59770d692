"""The command `run`."""

from pathlib import Path
from typing import Any

import click

from spkid.cli import options
from spkid.cli.output import print_metrics
from spkid.stage_names import STAGE_ALIASES, STAGES


@click.command()
@click.argument("config", shell_complete=options.complete_config_name)
@options.corpus
@options.exp
@options.execution
@click.option(
    "--until",
    type=click.Choice([*STAGES, *STAGE_ALIASES]),
    default="evaluate",
    metavar="STAGE",
    help="The last stage to run.",
)
@click.option("--dry-run", is_flag=True, help="Show the plan without running it.")
@options.data
@options.as_json
def run(
    config: str,
    exp: Path,
    overrides: tuple[str, ...],
    jobs: int | None,
    until: str,
    dry_run: bool,
    as_json: bool,
    **shorthands: Any,
) -> None:
    """Run an experiment, doing only what is missing or stale.

    CONFIG is a YAML file, or a name that `spkid config` lists.

    \b
    Example:
      spkid run gmm-svm --corpus recordings/ --exp exp/first --set ubm.gaussians=512
    """
    from spkid.experiment.experiment import Experiment
    from spkid.experiment.saved_config import resolve_config

    settings = resolve_config(exp, config, options.collect_overrides(overrides, shorthands))
    experiment = Experiment(exp, settings, jobs)
    last_stage = STAGE_ALIASES.get(until, until)
    if dry_run:
        from spkid.experiment.status import format_status_table

        click.echo(format_status_table(experiment, last_stage))
        return
    experiment.run(last_stage)
    if last_stage == "evaluate":
        print_metrics(experiment.read_metrics(), as_json)
