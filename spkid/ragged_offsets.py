"""The rows of several recordings, concatenated so that one NumPy call processes them all.

One call per second of audio would cost more than its arithmetic, and threads would contend for the GIL.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from spkid.arrays import Array, group_rows


class RaggedOffsets:
    """The row range of each recording in a concatenated array. Every recording has at least one row."""

    def __init__(self, lengths: Sequence[int] | Array) -> None:
        self.lengths = np.asarray(lengths)
        self.ends = self.lengths.cumsum()
        self.starts = self.ends - self.lengths

    @classmethod
    def from_arrays(cls, recordings: Iterable[Array]) -> RaggedOffsets:
        """Return the offsets that `recordings` have when they are concatenated."""
        return cls(list(map(len, recordings)))

    def split(self, rows: Array) -> list[Array]:
        """Return a view of `rows` for each recording, as `np.split` does."""
        return [rows[start:end] for start, end in zip(self.starts.tolist(), self.ends.tolist())]

    def make_batches(self, batch_size: int) -> list[tuple[slice, RaggedOffsets]]:
        """Group whole recordings into batches of about `batch_size` rows. A longer one starts a batch.

        Returns each batch's row range, and the offsets within that range.
        """
        is_long = self.lengths > batch_size
        batches = group_rows(self.starts // batch_size + is_long.cumsum())
        return [
            (slice(self.starts[indices[0]], self.ends[indices[-1]]), RaggedOffsets(self.lengths[indices]))
            for indices in batches
        ]

    def apply_mask(self, mask: Array) -> RaggedOffsets:
        """Return the offsets of the rows where the boolean `mask` [rows] is true."""
        return RaggedOffsets(np.add.reduceat(mask, self.starts, dtype=np.intp))

    def repeat_per_row(self, values: Array) -> Array:
        """Expand `values` [recordings, ...] to [rows, ...], or to a shape that broadcasts to that."""
        return values if len(values) == 1 else values.repeat(self.lengths, axis=0)

    def compute_sums(self, rows: Array) -> Array:
        """Return each recording's sum of `rows` [rows, ...], as float64 [recordings, ...]."""
        return np.add.reduceat(rows, self.starts, dtype=np.float64)

    @cached_property
    def _averaging_matrix(self) -> Array:
        return np.diag(1 / self.lengths).astype(np.float32).repeat(self.lengths, axis=1)

    def compute_means(self, rows: Array) -> Array:
        """Return each recording's mean of `rows` [rows, dimension], as float32 [recordings, dimension].

        This is one matrix product, which is fast for a few recordings that fit the CPU cache.
        """
        return self._averaging_matrix @ rows

    def sort_values(self, values: Array) -> Array:
        """Return `values` [rows] in ascending order within each recording."""
        shifts = self.repeat_per_row((np.ptp(values) + 1) * np.arange(len(self.lengths)))
        return (np.sort(values + shifts) - shifts).astype(values.dtype)


def concatenate_with_offsets(recordings: Sequence[Array] | Array) -> tuple[Array, RaggedOffsets]:
    """Return the concatenated rows of `recordings`, and their offsets."""
    return np.concatenate(recordings), RaggedOffsets.from_arrays(recordings)
