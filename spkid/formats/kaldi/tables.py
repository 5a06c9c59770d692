"""Kaldi's text tables of keys and values, such as utt2spk and feats.scp, and the paths in them."""

import os
import re
from typing import NamedTuple

from spkid.formats.names import normalize_unicode
from spkid.formats.table import read_lines

MAX_DIGITS = 20
INTEGER = rf"(\d{{1,{MAX_DIGITS}}})"
RANGE = rf"(?:{INTEGER}:{INTEGER}|:)"
SCP_ENTRY_PATTERN = re.compile(rf"(.*?)(?::{INTEGER})?(?:\[{RANGE}?(?:,{RANGE})?\])?", re.S)


class KaldiTableLine(NamedTuple):
    """The number of a key's line, and the text after the key."""

    line_number: int
    value: str


KaldiTable = dict[str, KaldiTableLine]


class ScpEntry(NamedTuple):
    """The parts of `path:offset[first row:last row,first column:last column]`. Ranges are inclusive."""

    path: str
    offset: int
    row_range: tuple[int, int] | None
    column_range: tuple[int, int] | None


def read_kaldi_table(path: str, errors: list[str]) -> KaldiTable:
    """Read each key's line. A message for each repeated key is appended to `errors`."""
    table: KaldiTable = {}
    for line_number, line in read_lines(path):
        key, *value = line.split(None, 1)
        key = normalize_unicode(key)
        if key in table:
            errors.append(f"{path}, line {line_number}: {key} is already in line {table[key].line_number}")
        table[key] = KaldiTableLine(line_number, "".join(value))
    return table


def parse_scp_entry(entry: str) -> ScpEntry:
    """Split the value of an scp line. All parts but the path are optional."""
    path, separator, offset = entry.rpartition(":")
    if separator and offset.isdecimal() and len(offset) <= MAX_DIGITS:  # The usual form, without the regex.
        return ScpEntry(path, int(offset), None, None)
    match = SCP_ENTRY_PATTERN.fullmatch(entry)
    if not match:
        return ScpEntry(entry, 0, None, None)
    path, offset, first_row, last_row, first_column, last_column = match.groups()
    return ScpEntry(
        path,
        int(offset or 0),
        (int(first_row), int(last_row)) if first_row else None,
        (int(first_column), int(last_column)) if first_column else None,
    )


def resolve_kaldi_path(entry: str, data_directory: str) -> str:
    """Make the path in an `entry` of a table in `data_directory` absolute.

    Kaldi's paths are relative to the recipe's directory, two levels above `data/x`. If the file is not there,
    `data_directory`, its parent and the working directory are tried in that order.
    """
    if os.path.isabs(entry):
        return entry
    parent = os.path.dirname(data_directory)
    for base in (os.path.dirname(parent), data_directory, parent, os.getcwd()):
        candidate = os.path.normpath(os.path.join(base, entry.replace("\\", "/")))
        if os.path.exists(parse_scp_entry(candidate).path):
            break
    return candidate
