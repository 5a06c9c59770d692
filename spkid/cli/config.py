"""The command `config`."""

import click

from spkid.cli import options


@click.command()
@click.argument("name", required=False, shell_complete=options.complete_config_name)
@options.overrides
@click.option("--reference", is_flag=True, help="Print every key of every system, as Markdown.")
def config(name: str | None, overrides: tuple[str, ...], reference: bool) -> None:
    """List the shipped configs, or print one in full, ready to edit.

    \b
    Example:
      spkid config gmm-svm > mine.yaml
    """
    from spkid.config.dump import format_config, format_config_reference
    from spkid.config.load import list_shipped_configs, load_config
    from spkid.core.settings import GeneralSettings
    from spkid.evaluation.report.tables import format_text_table

    if reference:
        click.echo(format_config_reference(), nl=False)
    elif name:
        click.echo(format_config(load_config(name, overrides), explain=True), nl=False)
    else:
        rows = [
            (config_name, load_config(path)[GeneralSettings].description)
            for config_name, path in list_shipped_configs().items()
        ]
        click.echo(format_text_table(rows))
