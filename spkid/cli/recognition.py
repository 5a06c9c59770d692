"""The commands that decide who speaks: `verify`, `match` and `identify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spkid.cli import options
from spkid.cli.output import format_threshold, print_result
from spkid.errors import raise_if_errors

if TYPE_CHECKING:
    from spkid.inference.recognizer import Identification, Verdict

EXIT_REJECTED = 1


def _report_verdict(verdict: Verdict, outcome: str, as_json: bool) -> None:
    """Print `verdict`, which `outcome` puts in words, and exit with 1 if it is a rejection."""
    threshold = format_threshold(verdict.threshold, verdict.far, verdict.extrapolated)
    print_result(verdict, f"{outcome}: score {verdict.score:.3f}, {threshold}", as_json)
    if not verdict:
        raise click.exceptions.Exit(EXIT_REJECTED)


def _format_identification(path: str, result: Identification) -> list[str]:
    from spkid.formats.rttm import UNKNOWN_SPEAKER

    threshold = format_threshold(result.threshold, result.far, result.extrapolated)
    ranking = [f"  {candidate.score:8.3f}  {candidate.name}" for candidate in result.ranking]
    return [f"{path}: {result.name or UNKNOWN_SPEAKER} ({threshold})", *ranking]


@click.command()
@options.model
@options.store
@click.argument("name")
@click.argument("audio", type=click.Path())
@click.option("--text", default="", help="The words, for a text-dependent model.")
@options.far
@options.threshold
@options.channel
@options.cpu_default_device
@options.as_json
def verify(model: str, store: Path, name: str, audio: str, as_json: bool, **api_options: Any) -> None:
    """Check that a recording is the named speaker.

    The exit status is 0 if it is accepted, 1 if it is rejected, and 2 or more for an error.
    A replayed or cloned voice is not detected.

    \b
    Example:
      spkid verify model.h5 --speakers team.db Zoé new.wav
    """
    from spkid.inference.recognizer import Speakers

    verdict = Speakers(model, store).verify(name, audio, **api_options)
    _report_verdict(verdict, "accepted" if verdict else "rejected", as_json)


@click.command()
@options.model
@click.argument("first", type=click.Path())
@click.argument("second", type=click.Path())
@click.option("--text", default="", help="The words of both, for a text-dependent model.")
@options.far
@options.threshold
@options.channel
@options.cpu_default_device
@options.as_json
def match(model: str, first: str, second: str, as_json: bool, **api_options: Any) -> None:
    """Say whether two recordings are of the same person.

    MODEL is `pretrained`, or a file from `spkid export`. The exit status is 0 if they are, 1 if they are not,
    and 2 or more for an error.

    \b
    Example:
      spkid match pretrained a.m4a b.wav
    """
    from spkid.inference import recognizer

    verdict = recognizer.match(model, first, second, **api_options)
    _report_verdict(verdict, "the same person" if verdict else "not the same person", as_json)


@click.command()
@options.model
@options.store
@options.audio_files
@options.texts
@options.far
@options.threshold
@click.option("--closed-set", is_flag=True, help='Name the best match, and never say "unknown".')
@options.channel
@click.option(
    "--top", type=click.IntRange(1), default=5, show_default=True, help="The number of names to rank."
)
@options.jobs
@options.cpu_default_device
@options.as_json
def identify(
    model: str,
    store: Path,
    audio: list[str],
    text: tuple[str, ...],
    far: str | None,
    threshold: float | None,
    closed_set: bool,
    channel: str | None,
    top: int,
    jobs: int | None,
    as_json: bool,
) -> None:
    """Name the speaker of each recording, or say "unknown".

    \b
    Example:
      spkid identify model.h5 --speakers team.db new.wav
    """
    from spkid.inference.audio_checks import resolve_texts
    from spkid.inference.batch.identification import IdentifiedFile, identify_files
    from spkid.inference.recognizer import Speakers
    from spkid.inference.thresholds.decision import DecisionRule
    from spkid.parallel import limit_blas_threads, use_threads

    speakers = Speakers(model, store)
    texts = resolve_texts(speakers.model, len(audio), text)
    rule = DecisionRule(far, threshold, closed_set)
    speakers.check_can_identify(rule)
    with use_threads(jobs), limit_blas_threads(1):  # The matrix products are too small for them.
        results = identify_files(speakers, audio, texts, rule, top, channel)
    records = []
    lines = []
    errors = []
    for result in results:
        if isinstance(result, IdentifiedFile):
            records.append({"audio": result.audio, **vars(result.identification)})
            lines += _format_identification(result.audio, result.identification)
        else:
            records.append(vars(result))
            errors.append(result.error)
    if lines or as_json:
        print_result(records, "\n".join(lines), as_json)
    raise_if_errors("This audio got no answer:", errors, max_items=len(audio))
