"""The command `tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spkid.cli import options
from spkid.cli.output import print_result
from spkid.errors import format_error_list

if TYPE_CHECKING:
    from spkid.inference.thresholds.tuning import ErrorRate, TuningResult


def _format_error_rate(error_rate: ErrorRate | None) -> str:
    if not error_rate:
        return "no trials"
    lower, upper = error_rate["interval"]
    return f"{error_rate['rate']:.1f}% ({lower:.1f} to {upper:.1f}, {error_rate['trials']:,} trials)"


def _format_tuning_result(result: TuningResult) -> str:
    lines = []
    if result["refused"]:
        lines.append(format_error_list("These recordings are unusable, and are left out:", result["refused"]))
    if name_pairs := [" and ".join(pair) for pair in result["one_person"]]:
        lines.append(format_error_list("These seem to be one person, and are left out:", name_pairs))
    caveat = ", which is extrapolated past these trials" if result["after"]["extrapolated"] else ""
    lines.append(
        f"{result['recordings']:,} recordings at --far {100 * result['far']:g}%{caveat}. With 95% intervals:"
    )
    for label, operating_point in ("Before", result["before"]), ("After", result["after"]):
        false_accepts = _format_error_rate(operating_point["false_accepts"])
        false_rejects = _format_error_rate(operating_point["false_rejects"])
        lines.append(f"{label:7}false accepts {false_accepts}, false rejects {false_rejects}")
    lines.append(f"{result['change']} The tuning serves whichever --far a command is given.")
    return "\n".join(lines)


@click.command()
@options.model
@options.store
@click.argument("corpus", type=click.Path(), required=False)
@click.option("--undo", is_flag=True, help="Go back to the model's own thresholds. It takes no CORPUS.")
@options.far
@options.channel
@options.jobs
@options.device
@options.as_json
def tune(model: str, store: Path, corpus: str | None, undo: bool, as_json: bool, **api_options: Any) -> None:
    """Measure the error rates on your own recordings, and set the store's threshold from them.

    CORPUS is a manifest or a directory for each speaker, recorded as the store will be used.

    \b
    Example:
      spkid tune pretrained --speakers team.db recordings/
    """
    from spkid.inference.recognizer import Speakers
    from spkid.inference.thresholds import tuning

    if undo == bool(corpus):
        raise click.UsageError("Give either CORPUS or --undo.")
    speakers = Speakers(model, store)
    if corpus:
        result = tuning.tune(speakers, corpus, **api_options)
        print_result(result, _format_tuning_result(result), as_json)
    else:
        speakers.store.write_tuning(None)
        print_result({"tuned": False}, f"{store} has the model's own thresholds.", as_json)
