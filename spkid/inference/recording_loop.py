"""A parallel loop over recordings that continues past the ones that fail."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial

from spkid.arrays import make_batch_slices
from spkid.engine.progress import track_progress
from spkid.engine.workers import WorkerPool
from spkid.errors import NoSpeech, NotAudio, SpkidError, TooLittleSpeech, UnsuitedAudio
from spkid.parallel import map_in_threads

ErrorClasses = tuple[type[SpkidError], ...]

AUDIO_ERRORS: ErrorClasses = (NotAudio, NoSpeech, TooLittleSpeech, UnsuitedAudio)
"""The errors that one recording's audio causes, as opposed to the model or the machine."""
PROCESS_BATCH_SIZE = 4
"""The number of recordings that a worker process gets at a time."""


def process_items[T, R](
    function: Callable[[T], R], recoverable_errors: ErrorClasses, items: Sequence[T]
) -> list[R | SpkidError]:
    """Return, for each item, `function(item)` or the one of `recoverable_errors` that it raised."""
    results: list[R | SpkidError] = []
    for item in items:
        try:
            results.append(function(item))
        except recoverable_errors as error:
            results.append(error.with_traceback(None))  # A traceback would keep the decoded audio alive.
    return results


def map_recordings[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    recoverable_errors: ErrorClasses = (SpkidError,),
    use_processes: bool = False,
) -> Generator[R | SpkidError]:
    """Yield, in order, `function(item)` or the error that it raised, and show the progress.

    An error that is not one of `recoverable_errors` ends the loop. With `use_processes`, a long loop runs in
    worker processes instead of threads, so `function` and `items` must be picklable.
    """
    batch_size = PROCESS_BATCH_SIZE if use_processes else 1
    batches = [items[rows] for rows in make_batch_slices(len(items), batch_size)]
    process_batch = partial(process_items, function, recoverable_errors)
    with closing(WorkerPool()) as pool:
        results = (
            pool.map(process_batch, batches) if use_processes else map_in_threads(process_batch, batches)
        )
        for batch_results in track_progress(results, len(batches), "Recordings"):
            yield from batch_results
