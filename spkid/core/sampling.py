"""Bounded samples of a corpus, for methods that train in memory."""

import threading

import numpy as np

from spkid.arrays import Array, group_rows
from spkid.core.data import Data
from spkid.core.settings import Size, fit_size
from spkid.parallel import map_in_threads

FRAMES_PER_SAMPLED_UTTERANCE = 100
SAMPLING_BATCH_SIZE = 64
UTTERANCES_PER_SPEAKER_DRAW = 4
"""Drawn from one speaker at a time, so that a sample shows within-speaker variability."""


def sample_frames(data: Data, max_frames: int, seed: int) -> Array:
    """Return at most `max_frames` shuffled frames [frames, features], spread over the speakers."""
    data = data.spread(max(max_frames // FRAMES_PER_SAMPLED_UTTERANCE, 1), seed)
    frames_per_utterance = -(-max_frames // data.count)

    def sample_block(rows: Array) -> Array:
        rng = np.random.default_rng([seed, rows[0]])
        utterances = data.read(rows)["frames"]
        return np.concatenate(
            [frames[rng.permutation(len(frames))[:frames_per_utterance]] for frames in utterances]
        )

    frames = np.concatenate(list(map_in_threads(sample_block, data.blocks(SAMPLING_BATCH_SIZE))))
    return frames[np.random.default_rng(seed).permutation(len(frames))[:max_frames]]


def read_column_in_blocks(data: Data, name: str, block_size: int = 256) -> Array:
    """Read the column `name` in parallel, `block_size` rows at a time, to bound temporary memory."""
    allocation_lock = threading.Lock()
    column: Array | None = None

    def copy_block(rows: Array) -> None:
        nonlocal column
        values = data.read(rows)[name]
        with allocation_lock:  # Only a block that has been read gives the shape and the dtype.
            if column is None:
                column = np.empty((data.count, *values.shape[1:]), values.dtype)
        column[rows] = values

    list(map_in_threads(copy_block, data.blocks(block_size, by_duration=False)))
    assert column is not None
    return column


def select_longest_speakers(data: Data, speaker_count: Size, key: str) -> list[Array]:
    """Return the row indices of each of the `speaker_count` speakers with the longest total duration.

    `key` is the config key of `speaker_count`, for messages.
    """
    seconds = data.column("seconds")
    speaker_rows = sorted(group_rows(data.column("speaker")), key=lambda rows: -seconds[rows].sum())
    available_count = len(speaker_rows)
    count = fit_size(speaker_count, available_count, key, f"there are {available_count} speakers")
    return speaker_rows[:count]
