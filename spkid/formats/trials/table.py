"""Parsing of a trial list or a score file into columns, block by block, with Arrow's CSV reader."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.errors import SpkidError, raise_if_errors
from spkid.formats.table import MAX_LINE_LENGTH
from spkid.formats.text import read_text
from spkid.formats.trials.columns import (
    ArrowArray,
    CategoricalColumn,
    CategoricalEncoder,
    get_string_offsets,
    view_as_arrow,
)
from spkid.formats.trials.layout import (
    TrialFileLayout,
    ValueField,
    create_empty_file_error,
    detect_trial_file_layout,
)

FilePath = str | os.PathLike[str]

MAX_FILE_BYTES = 2**32
MAX_DECODED_BYTES = 2**26
"""A larger file comes from a program, not a spreadsheet: it is streamed, and must be UTF-8."""
BLOCK_BYTES = 2**22
LAYOUT_SAMPLE_LINES = 50


@dataclass
class TrialTable:
    """The rows of a file that are not blank. `scores` is empty if the values are labels."""

    layout: TrialFileLayout
    line_numbers: Array
    columns: dict[str, CategoricalColumn]
    scores: Array

    def delete_rows(self, rows: Array) -> None:
        """Remove the rows at the indices `rows`, in place."""
        self.line_numbers = np.delete(self.line_numbers, rows)
        if len(self.scores):
            self.scores = np.delete(self.scores, rows)
        for column in self.columns.values():
            column.codes = np.delete(column.codes, rows)


class _ParsedBlock(NamedTuple):
    line_numbers: Array
    cells: dict[str, ArrowArray]
    next_line_number: int


def read_trial_table(
    path: FilePath,
    value_field: ValueField,
    parse_scores: Callable[[ArrowArray], Array] | None = None,
    detect_layout: Callable[[list[str], ValueField, str], TrialFileLayout] = detect_trial_file_layout,
) -> TrialTable:
    """Read the columns that `detect_layout` finds. With `parse_scores`, `value` becomes `scores`."""
    blocks = _read_blocks(path)
    first_block = next(blocks, b"")
    first_lines = first_block.split(b"\n", LAYOUT_SAMPLE_LINES)[:LAYOUT_SAMPLE_LINES]
    layout = detect_layout([line.decode(errors="replace") for line in first_lines], value_field, str(path))
    first_block = first_block.split(b"\n", layout.skipped_line_count)[-1]

    encoders = {name: CategoricalEncoder() for name in layout.columns if name != "value" or not parse_scores}
    line_number_blocks = []
    score_blocks = [np.empty(0)]
    next_line_number = layout.skipped_line_count + 1
    for block in chain([first_block], blocks):
        line_numbers, cells, next_line_number = _parse_block(block or b"\n", layout, next_line_number, path)
        line_number_blocks.append(line_numbers)
        for name, encoder in encoders.items():
            encoder.add_block(cells[name])
        if parse_scores:
            score_blocks.append(parse_scores(cells["value"]))
    if not any(map(len, line_number_blocks)):
        raise create_empty_file_error(str(path), value_field)
    # Each encoder is released as soon as its column is built, to limit the peak memory.
    columns = {name: encoders.pop(name).build_column() for name in list(encoders)}
    return TrialTable(layout, np.concatenate(line_number_blocks), columns, np.concatenate(score_blocks))


def _open_as_utf8(path: FilePath) -> io.BufferedIOBase:
    is_large = os.path.isfile(path) and MAX_DECODED_BYTES < os.path.getsize(path) <= MAX_FILE_BYTES
    if is_large and os.access(path, os.R_OK) and not os.fspath(path).lower().endswith(".gz"):
        return open(path, "rb")
    # `read_text` also raises the errors for a file that is missing, unreadable or too large.
    return io.BytesIO(read_text(path, MAX_FILE_BYTES).replace("\r\n", "\n").replace("\r", "\n").encode())


def _read_blocks(path: FilePath) -> Iterator[bytes]:
    """Yield blocks of whole UTF-8 lines, each terminated by a line feed."""
    with _open_as_utf8(path) as file:
        while block := file.read(BLOCK_BYTES).removeprefix(codecs.BOM_UTF8):
            block += file.readline(MAX_LINE_LENGTH + 1)
            line_ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
            if np.diff(line_ends, prepend=-1, append=len(block)).max() > MAX_LINE_LENGTH + 1:
                raise SpkidError(
                    f"{path} has a line longer than the limit of {MAX_LINE_LENGTH:,} characters."
                )
            if b"\0" in block:
                raise SpkidError(f"{path} is not UTF-8 text, as a list of this size must be. Convert it.")
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n")
            yield block if block.endswith(b"\n") else block + b"\n"


def _collapse_whitespace(block: bytes) -> bytes:
    """Leave exactly one space between the fields of each line, and none at its ends."""
    block = block.replace(b"\t", b" ")
    codes = np.frombuffer(block, np.uint8)
    # A line feed is below a space, so this finds a space beside a space or a line feed, faster than a regex.
    if codes[0] == ord(" ") or (np.maximum(codes[1:], codes[:-1]) == ord(" ")).any():
        return re.sub(b"  +", b" ", block).replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ")
    return block


def _parse_csv(block: bytes, layout: TrialFileLayout, path: FilePath) -> tuple[Any, dict[int, str]]:
    """Return an Arrow table, and the text of each row that has the wrong number of cells, by row index.

    The name of each column is its index.
    """
    import pyarrow as pa
    from pyarrow import csv

    malformed_rows = {}

    def record_malformed_row(row: Any) -> str:
        malformed_rows[row.number - 1] = row.text
        return "skip"

    is_space_delimited = layout.delimiter == " "
    all_columns = list(map(str, range(layout.column_count)))
    used_columns = list(map(str, set(layout.columns.values())))
    try:
        table = csv.read_csv(
            pa.BufferReader(_collapse_whitespace(block) if is_space_delimited else block),
            csv.ReadOptions(column_names=all_columns, use_threads=False, block_size=2 * BLOCK_BYTES),
            csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=False if is_space_delimited else '"',
                ignore_empty_lines=False,
                invalid_row_handler=record_malformed_row,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(used_columns, pa.string()), include_columns=used_columns
            ),
        )
    except pa.ArrowInvalid as error:
        raise SpkidError(f"Cannot read {path}: {error}. A list of this size must be UTF-8 text.") from None
    return table, malformed_rows


def _parse_block(
    block: bytes, layout: TrialFileLayout, first_line_number: int, path: FilePath
) -> _ParsedBlock:
    """Parse the rows of `block` that are neither blank nor comments."""
    table, malformed_rows = _parse_csv(block, layout, path)
    row_count = table.num_rows + len(malformed_rows)
    if layout.delimiter != " " and b'"' in block and row_count < block.count(b"\n"):
        # A quoted cell has merged several lines.
        index = next((index for index, line in enumerate(block.split(b"\n")) if line.count(b'"') % 2), 0)
        raise SpkidError(
            f"{path}, line {first_line_number + index}: an unclosed quote. Keep each trial on one line."
        )
    raise_if_errors(
        f"{path} has lines without the {layout.column_count} fields of its first line. Correct them; in a "
        "file separated by spaces, a space within a name is written %20:",
        [
            f"line {first_line_number + index}: {text[:200]!r}"
            for index, text in malformed_rows.items()
            if text.strip(layout.delimiter + " ") and not text.startswith("# ")
        ],
    )
    next_line_number = first_line_number + row_count
    line_numbers = np.arange(first_line_number, next_line_number, dtype=np.int32)
    line_numbers = np.delete(line_numbers, list(malformed_rows))
    cells = {name: table[str(index)].combine_chunks() for name, index in layout.columns.items()}
    has_content = np.any([np.diff(get_string_offsets(column)) > 0 for column in cells.values()], axis=0)
    if not has_content.all():
        rows = view_as_arrow(np.flatnonzero(has_content))
        line_numbers = line_numbers[has_content]
        cells = {name: column.take(rows) for name, column in cells.items()}
    return _ParsedBlock(line_numbers, cells, next_line_number)
