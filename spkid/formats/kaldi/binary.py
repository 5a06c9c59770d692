"""Kaldi's binary encoding of one matrix or vector: a marker, a type token, a header and the values."""

import math
import os
import struct
from typing import BinaryIO

import numpy as np

from spkid.arrays import Array

BINARY_MARKER = b"\0B"
DIMENSION_STRUCT = struct.Struct("<bi")
"""The size of an int32 in bytes, then its value."""
INT32_BYTES = 4
MAX_UNCHECKED_BYTES = 1 << 20
COMPRESSED_HEADER = struct.Struct("<ffii")
"""The minimum value, the value range, the row count and the column count."""
UNCOMPRESSED_TYPES = {b"FV ": ("<f4", 1), b"FM ": ("<f4", 2), b"DV ": ("<f8", 1), b"DM ": ("<f8", 2)}
"""The dtype and the number of dimensions for each type token."""
UNIFORM_TYPES = {b"CM2 ": "<u2", b"CM3 ": "u1"}
"""Compressed matrices whose row-major codes divide the value range evenly."""
QUARTILE_TYPE = b"CM "
QUARTILE_CODES = (0, 64, 192, 255)
"""The codes of a column's 0th, 25th, 75th and 100th percentiles. Other codes interpolate linearly."""
QUARTILE_WEIGHTS = np.array([np.interp(np.arange(256), QUARTILE_CODES, row) for row in np.eye(4)], np.float32)


def write_binary_array(file: BinaryIO, array: Array) -> None:
    """Write a vector or matrix as float32, with the leading `BINARY_MARKER`."""
    array = np.ascontiguousarray(array, "<f4")
    if array.ndim > 2:
        raise ValueError(f"Expected a vector or a matrix, got shape {array.shape}.")
    dimensions = b"".join(DIMENSION_STRUCT.pack(INT32_BYTES, size) for size in array.shape)
    file.write(BINARY_MARKER + (b"FV " if array.ndim == 1 else b"FM ") + dimensions)
    file.write(array.data)


def read_binary_array(file: BinaryIO) -> Array:
    """Read the array that follows `BINARY_MARKER`. Invalid data raises ValueError or struct.error."""
    token = file.read(3)
    if not token.endswith(b" "):
        token += file.read(1)
    if token in UNCOMPRESSED_TYPES:
        dtype, dimension_count = UNCOMPRESSED_TYPES[token]
        return _read_values(file, dtype, *(_read_dimension(file) for _ in range(dimension_count)))
    if token != QUARTILE_TYPE and token not in UNIFORM_TYPES:
        raise ValueError(f"unknown type token {token!r}")
    minimum, value_range, row_count, column_count = COMPRESSED_HEADER.unpack(
        file.read(COMPRESSED_HEADER.size)
    )
    if token in UNIFORM_TYPES:
        codes = _read_values(file, UNIFORM_TYPES[token], row_count, column_count)
        return _dequantize_codes(codes, minimum, value_range)
    percentiles = _dequantize_codes(_read_values(file, "<u2", column_count, 4), minimum, value_range)
    codes = _read_values(file, "u1", column_count, row_count)
    return np.ascontiguousarray(np.take_along_axis(percentiles @ QUARTILE_WEIGHTS, codes, axis=1).T)


def _read_dimension(file: BinaryIO) -> int:
    byte_count, size = DIMENSION_STRUCT.unpack(file.read(DIMENSION_STRUCT.size))
    if byte_count != INT32_BYTES:
        raise ValueError(f"expected a dimension of {INT32_BYTES} bytes, got {byte_count}")
    return size


def _read_values(file: BinaryIO, dtype: str, *shape: int) -> Array:
    """Check a large `shape` against the file size first, so that a corrupt header allocates no memory."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    is_large = byte_count > MAX_UNCHECKED_BYTES
    if min(shape) < 0 or (is_large and byte_count > os.fstat(file.fileno()).st_size - file.tell()):
        raise ValueError(f"shape {shape} does not fit in the file")
    return np.frombuffer(file.read(byte_count), dtype).reshape(shape)


def _dequantize_codes(codes: Array, minimum: float, value_range: float) -> Array:
    return minimum + codes.astype(np.float32) * (value_range / np.iinfo(codes.dtype).max)
