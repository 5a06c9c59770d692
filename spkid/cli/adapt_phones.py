"""The command `adapt-phones`."""

from pathlib import Path
from typing import Any

import click

from spkid.cli import options


@click.command("adapt-phones")
@options.corpus
@options.exp
@click.option(
    "--config", metavar="CONFIG", help="A config instead of the paper's, such as a copy of phones.yaml."
)
@options.execution
@options.data
@options.as_json
def adapt_phones(
    exp: Path,
    config: str | None,
    overrides: tuple[str, ...],
    jobs: int | None,
    as_json: bool,
    **shorthands: Any,
) -> None:
    """Compare ways to adapt a phone recognizer from one sentence.

    It trains phone HMMs and eigenvoices on the background, adapts them to each enrolled speaker, and prints
    the phone accuracy on their tests. The corpus needs English texts, or TIMIT's phone labels.

    \b
    Example:
      spkid adapt-phones --corpus /data/TIMIT --exp exp/phones
    """
    from spkid.config.load import load_config
    from spkid.config.unused_keys import warn_about_unused_sections
    from spkid.experiment.phone_adaptation import experiment

    settings = load_config(
        config or experiment.PAPER_CONFIG_PATH, options.collect_overrides(overrides, shorthands)
    )
    warn_about_unused_sections(settings, (*experiment.CONFIG_SECTIONS, "seed", "description"))
    experiment.PhoneAdaptationExperiment(exp, settings, jobs).run_adaptation()
    result_path = exp / (experiment.METRICS_FILENAME if as_json else experiment.TABLE_FILENAME)
    click.echo(result_path.read_text("utf-8"), nl=False)
