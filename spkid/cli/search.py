"""The commands for search by voice: `index` and `search`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spkid.cli import options
from spkid.cli.hyperparameters import hyperparameter_option
from spkid.cli.output import print_result
from spkid.errors import raise_if_errors

if TYPE_CHECKING:
    from spkid.diarization.search.queries import SearchResult
    from spkid.inference.model import ModelSource

MAX_PRINTED_TURNS = 3


def _format_result(result: SearchResult) -> str:
    times = [f"{start:.1f}-{end:.1f}" for start, end, _ in result.turns[:MAX_PRINTED_TURNS]]
    omitted_count = len(result.turns) - len(times)
    suffix = f" and {omitted_count:,} more" if omitted_count else ""
    outcome = "accepted" if result.accepted else "rejected"
    return f"  {result.score:8.3f}  {outcome}  {result.path}  {', '.join(times)} s{suffix}"


def _format_results(results: list[SearchResult]) -> str:
    """Return each query's threshold, and a line for each of its results."""
    lines_by_query: dict[str, list[str]] = {}
    for result in results:
        heading = f"{result.query} (threshold {result.threshold:.3f}):"
        lines_by_query.setdefault(result.query, [heading]).append(_format_result(result))
    return "\n".join(map("\n".join, lines_by_query.values())) or "The index has no speakers."


@click.command()
@options.model
@click.argument("audio", nargs=-1, required=True, type=options.NamedPath(readable=False))
@click.option("--out", type=options.FILE, required=True, help="The index to create or to update.")
@options.channel
@options.jobs
@options.device
@options.as_json
@hyperparameter_option
def index(model: ModelSource, audio: tuple[str, ...], as_json: bool, **api_options: Any) -> None:
    """Index the speakers of audio files or directories, for `search`.

    Only new and changed files are diarized. A file that was deleted from one of the directories is removed.

    \b
    Example:
      spkid index pretrained episodes/ --out episodes.index
    """
    from spkid.diarization.search import indexing

    update = indexing.index(model, audio, **api_options)
    text = (
        f"{api_options['out']}: {len(update.added):,} added, {len(update.reused):,} moved or copied, "
        f"{len(update.removed):,} removed, {update.unchanged_count:,} unchanged"
    )
    print_result(update, text, as_json)
    errors = [recording.error for recording in update.skipped]
    raise_if_errors("This audio was left out:", errors, max_items=len(errors))


@click.command()
@click.argument("index_path", metavar="INDEX", type=options.FILE)
@click.argument("queries", metavar="QUERY...", nargs=-1, required=True)
@click.option("--speakers", type=options.FILE, metavar="STORE", help="The store of the queried names.")
@click.option("--model", type=click.Path(), help="The index's model, if its file has moved.")
@options.far
@options.threshold
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help="The number of recordings for each query; by default all the accepted, and at least 20.",
)
@options.channel
@options.cpu_default_device
@options.as_json
def search(index_path: Path, queries: tuple[str, ...], as_json: bool, **api_options: Any) -> None:
    """Rank the indexed recordings in which a speaker talks.

    Each QUERY is a recording of one speaker, a directory of their recordings, or an enrolled name.

    \b
    Example:
      spkid search episodes.index guest.wav Zoé --speakers team.db
    """
    from spkid.diarization.search import queries as search_queries

    results = search_queries.search(index_path, *queries, **api_options)
    records = [vars(result) | {"turns": [turn._asdict() for turn in result.turns]} for result in results]
    print_result(records, _format_results(results), as_json)
