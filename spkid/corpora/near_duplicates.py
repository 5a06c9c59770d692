"""Detection of tests that are copies of training or enrollment audio in another codec, rate or level.

Recordings of similar duration are compared, whatever their names, by a fingerprint of their middle part.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from spkid.arrays import Array, Arrays, Batch, concatenate_batches, group_rows, make_batch_slices, select_rows
from spkid.audio.clips import Clip, make_clips, read_blocks, read_clip
from spkid.audio.fingerprint import (
    COMPARISON_SAMPLE_RATE,
    FINGERPRINT_SECONDS,
    MIN_FINGERPRINT_SIMILARITY,
    compute_fingerprints,
    is_same_recording,
)

MAX_CODEC_PADDING_SECONDS = 0.2
FILE_BATCH_SIZE = 256
FINGERPRINT_BATCH_SIZE = 32
COMPARISON_BATCH_SIZE = 4096
FINGERPRINT_COLUMN = "ripple"
"""The name under which the shards of an interrupted run have stored the fingerprints."""
MAX_CANDIDATES = 3
"""The limit for each recording. A noise that is mixed into every file would make them all candidates."""

BlockMapper = Callable[[Callable[[Any], Arrays], Sequence[Any]], Iterable[Arrays]]
"""A function like `map`, which may run on threads, processes or a cluster."""
RowPair = tuple[int, int]
"""The row of a test, and an enrollment or background row with the same audio."""


def find_near_duplicates(columns: Batch, is_test: Array, map_blocks: BlockMapper) -> list[RowPair]:
    """Pair each row in the mask `is_test` with the rows outside it of which it is a copy."""
    seconds = columns["seconds"]
    audio_columns = {name: columns[name] for name in (*Clip._fields, "seconds", "rate")}
    audio_columns["row"] = np.arange(len(is_test))
    rows_by_duration = np.argsort(seconds, kind="stable")
    audio_rows = rows_by_duration[columns["rate"][rows_by_duration] > 0]

    def filter_by_duration(rows: Array, reference_rows: Array) -> Array:
        starts, ends = _find_duration_range(seconds[reference_rows], seconds[rows], seconds[rows])
        return rows[starts < ends]

    def make_blocks(rows: Array) -> list[Arrays]:
        slices = make_batch_slices(len(rows), FILE_BATCH_SIZE)
        return [select_rows(audio_columns, rows[block]) for block in slices]

    training_rows = audio_rows[~is_test[audio_rows]]
    test_rows = filter_by_duration(audio_rows[is_test[audio_rows]], training_rows)
    if not len(test_rows):
        return []
    training_rows = filter_by_duration(training_rows, test_rows)
    fingerprints = concatenate_batches(list(map_blocks(_compute_fingerprints, make_blocks(test_rows))))
    tests = select_rows(audio_columns, test_rows) | fingerprints
    results = map_blocks(partial(_find_copies, tests), make_blocks(training_rows))
    return [pair for result in results for pair in zip(result["test"].tolist(), result["other"].tolist())]


def _find_duration_range(
    sorted_seconds: Array, min_seconds: Array, max_seconds: Array
) -> tuple[Array, Array]:
    """Return the start and end index of the durations between the bounds, allowing for codec padding."""
    return (
        sorted_seconds.searchsorted(min_seconds - MAX_CODEC_PADDING_SECONDS),
        sorted_seconds.searchsorted(max_seconds + MAX_CODEC_PADDING_SECONDS),
    )


def _compute_fingerprints(batch: Batch) -> Arrays:
    """Return the column of fingerprints, from the middle of each row's audio."""
    clips = list(map(_select_middle, make_clips(batch), batch["seconds"].tolist()))
    row_groups = [
        rows[block]
        for rows in group_rows(batch["rate"])
        for block in make_batch_slices(len(rows), FINGERPRINT_BATCH_SIZE)
    ]
    fingerprints = []
    for rows in row_groups:
        rate = int(batch["rate"][rows[0]])
        fingerprints.append(compute_fingerprints((read_clip(clips[row], rate) for row in rows), rate))
    return {FINGERPRINT_COLUMN: np.concatenate(fingerprints)[np.concatenate(row_groups).argsort()]}


def _select_middle(clip: Clip, seconds: float) -> Clip:
    if seconds <= FINGERPRINT_SECONDS:
        return clip
    start = clip.start + (seconds - FINGERPRINT_SECONDS) / 2
    return clip._replace(start=start, end=start + FINGERPRINT_SECONDS)


def _find_copies(tests: Batch, originals: Batch) -> Arrays:
    """Return the corpus rows of each matching pair, as `test` and `other`. Both are sorted by duration."""
    start, end = _find_duration_range(tests["seconds"], originals["seconds"][0], originals["seconds"][-1])
    tests = select_rows(tests, slice(start, end))
    fingerprints = _compute_fingerprints(originals)[FINGERPRINT_COLUMN]
    original_clips = make_clips(originals)
    pairs = []
    for block in make_batch_slices(int(end - start), COMPARISON_BATCH_SIZE):
        test_block = select_rows(tests, block)
        similarities = fingerprints @ test_block[FINGERPRINT_COLUMN].T
        for index in np.flatnonzero(similarities.max(1) > MIN_FINGERPRINT_SIMILARITY):
            matches = np.flatnonzero(similarities[index] > MIN_FINGERPRINT_SIMILARITY)
            best_matches = matches[np.argsort(-similarities[index, matches])[:MAX_CANDIDATES]]
            candidates = select_rows(test_block, best_matches)
            for test_row, clip in zip(candidates["row"], make_clips(candidates)):
                if _is_copy(clip, original_clips[index]):
                    pairs.append((test_row, originals["row"][index]))
    test_rows, original_rows = np.array(pairs, np.int64).reshape(-1, 2).T
    return {"test": test_rows, "other": original_rows}


def _is_copy(clip: Clip, original: Clip) -> bool:
    """Compare the waveforms of the first minute."""
    if clip == original:
        return True
    samples = next(read_blocks(clip, COMPARISON_SAMPLE_RATE))
    return is_same_recording(samples, next(read_blocks(original, COMPARISON_SAMPLE_RATE)))
