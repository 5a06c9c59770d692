"""Float16 storage for the largest arrays. Its three decimal digits are finer than the variation of speech.

The conversions are bit operations on whole arrays, because NumPy's `astype` converts one value at a time.
Even without subnormal values, `astype` is 2.5 times as slow to write and 3 times as slow to read, which would
add over 5% to a `gmm-svm` experiment.
"""

from collections.abc import Callable
from functools import wraps

import numpy as np

from spkid.arrays import Array, Arrays, Batch, make_batch_slices, ragged
from spkid.parallel import map_in_threads

MIN_COMPRESSED_SIZE = 1 << 19
"""`compress_large_arrays` leaves an array with fewer values than this unchanged."""
MIN_MEDIAN_MAGNITUDE = 1e-3
"""Float16 loses digits far below this."""
MAX_MAGNITUDE = 6e4
"""Float16 overflows slightly above this."""
MIN_NORMAL = 2.0**-14
ROUNDING_BLOCK_SIZE = 1 << 19
"""A block and its temporary arrays stay in the CPU cache."""
EXTRA_MANTISSA_BITS = 13
"""A float32 has this many more mantissa bits than a float16."""
EXPONENT_BIAS_SCALE = np.float32(2.0**112)
"""A float32 with the exponent bits of a float16 is smaller than that float16 by this factor."""


def _accept_ragged(convert: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Decorate `convert` so that it is applied to each row of a ragged column."""

    @wraps(convert)
    def convert_column(column: Array) -> Array:
        return ragged(map(convert, column)) if column.dtype == object else convert(column)

    return convert_column


def _is_in_range(array: Array) -> bool:
    return bool(max(array.max(initial=0), -array.min(initial=0)) < MAX_MAGNITUDE)


@_accept_ragged
def round_to_float16_precision(array: Array) -> Array:
    """Return float32 values with the mantissa of a float16. Magnitudes below `MIN_NORMAL` become zero."""
    values = np.asarray(array, np.float32).ravel()
    bits = np.empty(values.shape, np.int32)
    for block in make_batch_slices(len(values), ROUNDING_BLOCK_SIZE):
        block_bits = np.add(values[block].view(np.int32), 1 << (EXTRA_MANTISSA_BITS - 1), out=bits[block])
        block_bits &= -1 << EXTRA_MANTISSA_BITS
        block_bits *= ~(abs(values[block]) < MIN_NORMAL)
    return bits.view(np.float32).reshape(array.shape)


@_accept_ragged
def convert_to_float16(array: Array) -> Array:
    """Return `round_to_float16_precision(array)` as float16, or as float32 if a value would overflow."""
    values = round_to_float16_precision(array)
    if not _is_in_range(values):
        return values
    values *= 1 / EXPONENT_BIAS_SCALE
    bits = values.view(np.uint32)
    bits >>= EXTRA_MANTISSA_BITS
    bits |= (bits >> 3) & 0x8000  # The sign bit.
    return bits.astype(np.uint16).view(np.float16)


def convert_to_float32(array: Array) -> Array:
    """Return a float16 `array` as float32, and an array of any other dtype unchanged."""
    if array.dtype != np.float16:
        return array
    bits = array.view(np.int16).astype(np.int32)
    bits <<= EXTRA_MANTISSA_BITS
    bits &= ~0x7000_0000  # The sign extension.
    values = bits.view(np.float32)
    values *= EXPONENT_BIAS_SCALE
    # The bit operations turn infinity and NaN into finite values above `MAX_MAGNITUDE`.
    return values if _is_in_range(values) else array.astype(np.float32)


def compress_large_arrays(arrays: Batch) -> Arrays:
    """Return `arrays`, with each large float32 one converted to float16 if its magnitudes suit that type."""
    compressed = {}
    for name, values in arrays.items():
        array = np.asarray(values)
        compressed[name] = _cast_in_threads(array) if _should_compress(array) else array
    return compressed


def _cast_in_threads(array: Array) -> Array:
    """Return `array.astype(np.float16)`, which keeps the subnormal values that `convert_to_float16` drops."""
    values = array.ravel()
    result = np.empty(values.shape, np.float16)
    blocks = make_batch_slices(len(values), MIN_COMPRESSED_SIZE)
    list(map_in_threads(lambda block: np.copyto(result[block], values[block]), blocks))
    return result.reshape(array.shape)


def _should_compress(array: Array) -> bool:
    if array.dtype != np.float32 or array.size < MIN_COMPRESSED_SIZE:
        return False
    sample = array.ravel()[:: array.size // MIN_COMPRESSED_SIZE * 97]
    return _is_in_range(array) and bool(np.median(abs(sample)) > MIN_MEDIAN_MAGNITUDE)
