"""Kaldi's archives of matrices and vectors, and the scp files that index them."""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import BinaryIO

import numpy as np

from spkid.arrays import Array
from spkid.errors import SpkidError, raise_if_errors
from spkid.formats.atomic import open_atomic, open_private_output
from spkid.formats.kaldi.binary import BINARY_MARKER, read_binary_array, write_binary_array
from spkid.formats.kaldi.tables import ScpEntry, parse_scp_entry, read_kaldi_table, resolve_kaldi_path
from spkid.formats.names import escape_id, unescape_bytes, unescape_id

MAX_KEY_BYTES = 4096
MAX_TEXT_LINE_BYTES = 2**26
ROW_RANGE_TOLERANCE = 3
"""As in Kaldi, a range may end this far past the last row, to allow for the rounding of a segment's times."""


def read_matrix(entry: str) -> Array:
    """Read the float32 [frames, dimensions] at an `entry` of a feats.scp, which may have byte escapes."""
    (matrix,) = _read_entries([unescape_bytes(entry)])
    if matrix.ndim != 2 or not matrix.size:
        raise SpkidError(f"{entry}: expected a matrix of features, but its shape is {matrix.shape}")
    return matrix


def read_vectors(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Read the float32 vectors of a binary or text ark, or of a file named *.scp, by name."""
    path = os.path.abspath(path)
    errors: list[str] = []
    if path.lower().endswith(".scp"):
        entries = _read_scp(path, errors)
        items = list(zip(entries, _read_entries(entries.values())))
    else:
        items = list(_read_ark(path))
    heading = f"{path} does not hold one vector for each name:"
    raise_if_errors(heading, [] if items else ["it is empty"])
    expected_shape = items[0][1].shape[-1:]
    vectors: dict[str, Array] = {}
    for key, array in items:
        vector = array[0] if array.shape[:-1] == (1,) else array
        if vector.shape != expected_shape:
            errors.append(f"{key} has the shape {array.shape}, not {expected_shape}")
        name = unescape_id(key)
        if name in vectors:
            errors.append(f"{key} occurs twice")
        vectors[name] = vector
    raise_if_errors(heading, errors)
    return vectors


def list_ark_files(scp_path: str) -> list[str]:
    """Return the sorted paths of the ark files that an scp refers to."""
    return sorted({parse_scp_entry(entry).path for entry in _read_scp(scp_path, []).values()})


def write_ark(
    stem: str | os.PathLike[str], items: Iterable[tuple[str, Array]], private: bool = False
) -> None:
    """Write named arrays to `stem.ark`, and a sorted `stem.scp`. With `private`, both are owner-only."""
    ark_path = f"{os.path.abspath(stem)}.ark"
    scp_path = f"{os.path.abspath(stem)}.scp"
    scp_lines = []
    open_output = open_private_output if private else open_atomic
    with open_output(scp_path) as scp_file, open_output(ark_path) as ark_file:
        for name, array in items:
            key = escape_id(name)
            ark_file.write(f"{key} ".encode())
            scp_lines.append(f"{key} {ark_path}:{ark_file.tell()}\n".encode(errors="surrogateescape"))
            write_binary_array(ark_file, array)
        scp_file.writelines(sorted(scp_lines))


def _read_scp(path: str, errors: list[str]) -> dict[str, str]:
    """Return each key's entry with an absolute path. Repeated keys are reported in `errors`."""
    directory = os.path.dirname(path)
    return {
        key: resolve_kaldi_path(line.value, directory) for key, line in read_kaldi_table(path, errors).items()
    }


@contextmanager
def _open_ark(path: str, location: str) -> Iterator[BinaryIO]:
    """Open `path`, and replace errors from reading it with a `SpkidError` that starts with `location`."""
    if path.endswith("|") or path.startswith("|"):
        raise SpkidError(
            f"{location}: commands in lists of features are not run; write an ark with copy-feats"
        )
    try:
        # `_read_array` reports the values that are not finite.
        with open(path, "rb") as file, np.errstate(over="ignore", invalid="ignore"):
            yield file
    except OSError as error:
        raise SpkidError(f"{location}: {error.strerror}") from None
    except ValueError, struct.error, OverflowError:
        raise SpkidError(f"{location}: not a Kaldi matrix or vector, or cut short") from None


def _read_entries(entries: Iterable[str]) -> list[Array]:
    """Read the array of each scp entry. Consecutive entries of one ark share its open file."""
    arrays = []
    parsed_entries = ((entry, parse_scp_entry(entry)) for entry in entries)
    for path, group in groupby(parsed_entries, lambda item: item[1].path):
        items = list(group)
        with _open_ark(path, items[0][0] if len(items) == 1 else path) as file:
            for entry, parts in items:
                file.seek(parts.offset)
                arrays.append(_select_ranges(_read_array(file, entry), parts, entry))
    return arrays


def _select_ranges(array: Array, parts: ScpEntry, entry: str) -> Array:
    _, _, row_range, column_range = parts
    if not (row_range or column_range):
        return array
    slices = []
    for size, bounds, tolerance in zip(array.shape, (row_range, column_range), (ROW_RANGE_TOLERANCE, 0)):
        if bounds is None:
            slices.append(slice(None))
            continue
        first, last = bounds
        if not (first <= last < size + tolerance and first < size):
            raise SpkidError(f"{entry}: the range does not fit its shape of {array.shape}")
        slices.append(slice(first, last + 1))
    return array[tuple(slices)]


def _read_ark(path: str) -> Iterator[tuple[str, Array]]:
    with _open_ark(path, path) as file:
        while (lookahead := file.read(MAX_KEY_BYTES)).strip():
            key_start = len(lookahead) - len(lookahead.lstrip())
            array_start = lookahead.index(b" ", key_start) + 1
            file.seek(array_start - len(lookahead), os.SEEK_CUR)
            key = lookahead[:array_start].decode("utf-8-sig").strip()
            yield key, _read_array(file, f"{path}, {key}")


def _read_array(file: BinaryIO, location: str) -> Array:
    """Read the binary or text array at the current offset, as float32."""
    marker = file.read(len(BINARY_MARKER))
    if marker == BINARY_MARKER:
        array = read_binary_array(file).astype(np.float32)
    else:
        file.seek(-len(marker), os.SEEK_CUR)
        array = _read_text_array(file).astype(np.float32)
    if not np.isfinite(array).all():
        raise SpkidError(f"{location}: some values are NaN or infinite in float32")
    return array


def _read_text_array(file: BinaryIO) -> Array:
    """Read `[ 1 2 ]` on one line as a vector, and on several lines as a matrix."""
    lines = [file.readline(MAX_TEXT_LINE_BYTES).strip()]
    if not lines[0].startswith(b"["):
        raise ValueError("no opening bracket")
    while not lines[-1].endswith(b"]"):
        line = file.readline()
        if not line:
            raise ValueError("no closing bracket")
        lines.append(line.strip())
    rows = (line.strip(b"[]").split() for line in lines)
    array = np.array([row for row in rows if row], float)
    return array.ravel() if len(lines) == 1 else array
