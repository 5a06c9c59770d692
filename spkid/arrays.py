"""Named columns of arrays: the representation of data in memory and in archives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Batch = Mapping[str, Array]
"""Named columns with one row per utterance, or per speaker model. `make_text_column` makes a column of
strings, and `ragged` a column whose rows differ in length."""
MIN_ACCURATE_NORM = 1e-17
"""Below this, the squares of a float32 vector's elements are denormal."""


def make_text_column(items: Iterable[str]) -> Array:
    """Return `items` as an array of variable-length strings."""
    return np.array(list(items), dtype=np.dtypes.StringDType())


def ragged(items: Iterable[Any]) -> Array:
    """Return an object array with one item per row, which indexes and concatenates like any column."""
    return np.fromiter(items, dtype=object)


def select_rows(batch: Batch, rows: Array | slice) -> Arrays:
    """Index every column of `batch` by `rows`."""
    return {name: column[rows] for name, column in batch.items()}


def concatenate_batches(batches: Sequence[Batch]) -> Arrays:
    """Concatenate the rows of `batches`, for each column of the first."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def encode_labels(labels: Array) -> tuple[Array, Array]:
    """Return the sorted unique labels, and each row's index among them."""
    items = labels.tolist()
    unique_labels = sorted(dict.fromkeys(items))  # It keeps the order, so sorted labels take linear time.
    code_by_label = {label: code for code, label in enumerate(unique_labels)}
    codes = np.fromiter(map(code_by_label.__getitem__, items), np.int64, len(items))
    return np.array(unique_labels, labels.dtype), codes


def group_rows(labels: Array) -> list[Array]:
    """Return the row indices of each unique label, in the labels' sorted order."""
    _, codes = encode_labels(labels)
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(codes) else []


def make_batch_slices(row_count: int, batch_size: int) -> list[slice]:
    """Return consecutive slices of at most `batch_size` rows that cover `row_count` rows."""
    return [slice(start, min(start + batch_size, row_count)) for start in range(0, row_count, batch_size)]


def count_even_blocks(item_count: int, max_size: int) -> int:
    """Return the number of equal blocks of at most `max_size` items: one, or else an even number.

    An even number leaves no thread idle at the end of a short pass.
    """
    return 1 if item_count <= max_size else 2 * -(-item_count // (2 * max_size))


def compute_peak_magnitudes(vectors: Array) -> Array:
    """Return the largest absolute value along the last axis, as float64. NaN propagates."""
    return np.maximum(vectors.max(-1).astype(np.float64), -vectors.min(-1).astype(np.float64))


def _compute_norms(vectors: Array) -> Array:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., None]


def normalize_length(vectors: Array) -> Array:
    """Scale to unit L2 norm along the last axis, at any magnitude. A zero vector stays zero."""
    norms = _compute_norms(vectors)
    # In these rows the sum of squares overflowed or underflowed.
    is_extreme = np.isinf(norms) | (norms < MIN_ACCURATE_NORM)
    if vectors.size and is_extreme.any():
        peaks = compute_peak_magnitudes(vectors)[..., None]
        vectors = vectors / np.where(is_extreme & (peaks > 0), peaks, 1).astype(norms.dtype)
        norms = _compute_norms(vectors)
    return vectors / np.maximum(norms, MIN_ACCURATE_NORM)
