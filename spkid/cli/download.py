"""The command `download-librispeech`."""

from pathlib import Path

import click

from spkid.cli import options


@click.command("download-librispeech")
@click.argument("directory", metavar="DIR", type=options.DIRECTORY)
@click.argument("parts", metavar="PART...", nargs=-1, required=True)
@click.option(
    "--mirror",
    default="https://www.openslr.org/resources/12",
    show_default=True,
    metavar="URL",
    help="The base URL of the parts.",
)
def download_librispeech(directory: Path, parts: tuple[str, ...], mirror: str) -> None:
    """Download parts of LibriSpeech into DIR/LibriSpeech, and check them.

    \b
    Example:
      spkid download-librispeech data train-clean-100 dev-clean
    """
    from spkid.corpora import download

    click.echo(download.download_librispeech(directory, parts, mirror))
