"""Dictionary-encoded text columns of millions of rows, and conversions between NumPy and Arrow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from spkid.arrays import Array

ArrowArray = Any
"""A `pyarrow.Array`. pyarrow is imported only when it is needed."""


@dataclass
class CategoricalColumn:
    """A text column as a list of `categories`, and each row's index among them in `codes`."""

    categories: list[str]
    codes: Array

    def __getitem__(self, row: int) -> str:
        return self.categories[self.codes[row]]

    def map_categories(self, transform: Callable[[str], str]) -> CategoricalColumn:
        """Apply `transform` to each value. The result's categories may repeat."""
        return CategoricalColumn(list(map(transform, self.categories)), self.codes)

    def sort_categories(self) -> CategoricalColumn:
        """Return the same values, with categories that are distinct, sorted and all in use."""
        used_codes = np.flatnonzero(np.bincount(self.codes, minlength=len(self.categories)))
        values = [self.categories[code] for code in used_codes.tolist()]
        # Unlike a set, a dict keeps the order, and sorting ordered names takes linear time.
        code_by_value = {value: code for code, value in enumerate(sorted(dict.fromkeys(values)))}
        new_codes = np.zeros(len(self.categories), np.int32)
        new_codes[used_codes] = [code_by_value[value] for value in values]
        return CategoricalColumn(list(code_by_value), new_codes[self.codes])

    def compute_mask(self, predicate: Callable[[str], bool]) -> Array:
        """Return, for each row, whether its value satisfies `predicate`."""
        return np.array(list(map(predicate, self.categories)), bool)[self.codes]

    def find_rows(self, predicate: Callable[[str], bool]) -> Array:
        """Return the indices of the rows whose value satisfies `predicate`. It is fast if there are none."""
        if not any(map(predicate, self.categories)):
            return np.empty(0, int)
        return np.flatnonzero(self.compute_mask(predicate))


class CategoricalEncoder:
    """Encodes consecutive blocks of Arrow strings as one `CategoricalColumn`."""

    def __init__(self) -> None:
        self._categories = make_arrow_strings([])
        self._pending_blocks: list[ArrowArray] = []
        self._code_blocks: list[Array] = [np.empty(0, np.int32)]

    def add_block(self, cells: ArrowArray) -> None:
        """Append `cells` to the column."""
        self._pending_blocks.append(cells)
        # Each round of encoding hashes the known categories again, so it waits for enough new rows.
        if sum(map(len, self._pending_blocks)) > 4 * len(self._categories):
            self._encode_pending_blocks()

    def build_column(self) -> CategoricalColumn:
        """Return all the rows that were added."""
        self._encode_pending_blocks()
        return CategoricalColumn(self._categories.to_pylist(), np.concatenate(self._code_blocks))

    def _encode_pending_blocks(self) -> None:
        import pyarrow as pa

        encoded = pa.concat_arrays([self._categories, *self._pending_blocks]).dictionary_encode()
        self._code_blocks.append(np.from_dlpack(encoded.indices)[len(self._categories) :])
        self._categories = encoded.dictionary
        self._pending_blocks = []


def get_string_offsets(strings: ArrowArray) -> Array:
    """Return the byte offset at which each string starts, and then that at which the last one ends."""
    return np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1)


def view_as_arrow(numbers: Array) -> ArrowArray:
    """Wrap `numbers` for Arrow. `pyarrow.array` would import pandas if that is installed."""
    import pyarrow as pa

    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def make_arrow_strings(strings: list[str]) -> ArrowArray:
    """Copy `strings` to an Arrow array, also without importing pandas."""
    import pyarrow as pa

    encoded = [string.encode() for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(strings), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))
