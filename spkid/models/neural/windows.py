"""The windows in which a network embeds an utterance. Their few lengths suit compilation and batching."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np

from spkid.arrays import Array

WINDOW_UNIT_SECONDS = 1.5
MIN_WINDOW_UNITS = 4 / 3
MAX_WINDOW_UNITS = 4
"""A window lasts 2, 3, 4.5 or 6 s, as the network is compiled for each length."""


@lru_cache(4096)
def plan_windows(row_count: int, unit_rows: int) -> list[tuple[int, int]]:
    """Return the start and the length of windows of whole units that cover `row_count` rows about once.

    The one window of short audio can be longer than the audio.
    """
    if row_count <= MAX_WINDOW_UNITS * unit_rows:
        is_minimal = row_count <= MIN_WINDOW_UNITS * unit_rows
        window_units = MIN_WINDOW_UNITS if is_minimal else -(-row_count // unit_rows)
        return [(0, round(window_units * unit_rows))]
    unit_count = round(row_count / unit_rows)
    window_count = -(-unit_count // MAX_WINDOW_UNITS)
    windows = []
    for first_unit, end_unit in pairwise(np.arange(window_count + 1) * unit_count // window_count):
        window_rows = int(end_unit - first_unit) * unit_rows
        center = (first_unit + end_unit) * row_count / (2 * unit_count)
        windows.append((int(np.clip(center - window_rows / 2, 0, row_count - window_rows)), window_rows))
    return windows


def split_into_windows(rows: Array, unit_rows: int) -> Iterator[Array]:
    """Yield the windows of `rows`, which are frames or samples. Short audio is repeated to fill one."""
    for start, length in plan_windows(len(rows), unit_rows):
        yield rows[start : start + length] if length <= len(rows) else rows[np.arange(length) % len(rows)]
