"""Delimited tables as spreadsheets save them, and line-based lists as Kaldi writes them."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from spkid.errors import SpkidError
from spkid.formats.atomic import open_atomic
from spkid.formats.names import escape_cell, unescape_cell
from spkid.formats.text import read_text

MAX_TABLE_BYTES = 2**30
MAX_LINE_LENGTH = 100_000
MAX_COLUMNS = 256
MAX_TITLE_ROWS = 20
DELIMITERS = ",;\t|"
LINE_PATTERN = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
FILE_NAME_PATTERN = re.compile(r"\w\.[A-Za-z]\w{1,3}\W*$")

Cells = list[str]


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield the line number and the stripped text of each line that is not blank."""
    for line_number, line in enumerate(_split_lines(read_text(path, MAX_TABLE_BYTES), path), 1):
        if line := line.strip():
            yield line_number, line


def read_table(path: str, is_header: Callable[[Cells], bool]) -> tuple[Cells, Iterator[tuple[int, Cells]]]:
    """Return the header, and an iterator of the line number and the stripped cells of each row below it.

    The header is the first line that satisfies `is_header` with one of the `DELIMITERS`. If none does within
    `MAX_TITLE_ROWS` rows of the start, both results are empty.
    """
    text = read_text(path, MAX_TABLE_BYTES)
    for line_number, line in enumerate(islice(_split_lines(text, path), MAX_TITLE_ROWS + 1), 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip() for cell in cells]
            if not is_header(header):
                continue
            while not header[-1]:
                header.pop()
            if len(header) > MAX_COLUMNS:
                raise SpkidError(f"{path} has {len(header):,} columns, and the limit is {MAX_COLUMNS}.")
            body_lines = islice(_split_lines(text, path), line_number, None)
            return header, _parse_rows(body_lines, delimiter, len(header), line_number + 1, path)
    return [], iter(())


def format_table(rows: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    """Format `rows` as CSV. Each string stays text in a spreadsheet, and `read_table` restores it."""
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n")
    for row in rows:
        writer.writerow(escape_cell(cell) if isinstance(cell, str) else cell for cell in row)
    return stream.getvalue()


def write_table(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write `format_table(rows)` atomically, with tabs if `path` ends in `.tsv`."""
    text = format_table(rows, "\t" if path.suffix == ".tsv" else ",")
    with open_atomic(path) as file:
        # Excel needs a byte order mark for non-ASCII text, but some other readers do not accept one.
        file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def _split_lines(text: str, path: str) -> Iterator[str]:
    """Yield each line with its terminator, which is LF, CRLF or CR."""
    # `find` is several times as fast as `LINE_PATTERN`, which only a line with a lone CR needs.
    terminator = "\n" if "\n" in text else "\r"
    start = 0
    line_number = 0
    while start < len(text):
        end = (text.find(terminator, start) + 1) or len(text)
        line_number += 1
        if end - start > MAX_LINE_LENGTH:
            raise SpkidError(
                f"{path}, line {line_number}: longer than the limit of {MAX_LINE_LENGTH:,} characters."
            )
        line = text[start:end]
        if "\r" in line[:-2]:
            yield from LINE_PATTERN.findall(line)
        else:
            yield line
        start = end


def _parse_rows(
    lines: Iterator[str], delimiter: str, column_count: int, line_number: int, path: str
) -> Iterator[tuple[int, Cells]]:
    """Yield each row that is not blank, with its first line's number. `lines` start at `line_number`.

    Spreadsheets quote cells in any table, but other programs write tab-separated text without quoting. So
    where the quotes in a tab-separated row are malformed, they are literal text.
    """
    unread_lines = deque[str]()

    def read_continuation_lines(row_lines: list[str]) -> Iterator[str]:
        while line := unread_lines.popleft() if unread_lines else next(lines, ""):
            row_lines.append(line)
            yield line

    while line := unread_lines.popleft() if unread_lines else next(lines, ""):
        row_lines = [line]
        cells = line.split(delimiter)
        if '"' in line:
            try:
                source = chain([line], read_continuation_lines(row_lines))
                quoted_cells = next(
                    csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
                )
                _check_stray_quotes(quoted_cells, row_lines, delimiter, column_count)
                cells = quoted_cells
            except csv.Error as error:
                if delimiter != "\t":
                    raise SpkidError(
                        f"{path}, line {line_number}: a quoted cell does not end properly ({error}). "
                        'Put the whole cell in quotes, and write each " in it twice.'
                    ) from None
                unread_lines.extendleft(reversed(row_lines[1:]))
                del row_lines[1:]
        cells = list(map(str.strip, cells))
        if any(cells):
            may_have_escapes = len(row_lines) > 1 or "'" in line or "\\udc" in line
            yield line_number, list(map(unescape_cell, cells)) if may_have_escapes else cells
        line_number += len(row_lines)


def _check_stray_quotes(cells: Cells, row_lines: list[str], delimiter: str, column_count: int) -> None:
    """Raise `csv.Error` if two unrelated quotes appear to have merged rows or cells into `cells`."""
    if len(row_lines) > 1:
        end_widths = {line.count(delimiter) + 1 for line in (row_lines[0], row_lines[-1])}
        has_file_name = [any(map(FILE_NAME_PATTERN.search, line.split(delimiter))) for line in row_lines]
        if delimiter == "\t":  # Text in a cell has no tabs.
            are_separate_rows = min(end_widths) >= max(len(cells), 2)
        elif has_file_name[0]:
            are_separate_rows = any(has_file_name[1:])
        else:
            are_separate_rows = end_widths == {column_count}
        if are_separate_rows:
            raise csv.Error(f"it spans {len(row_lines)} lines that look like rows")
    elif delimiter == "\t" and len(cells) < column_count <= row_lines[0].count("\t") + 1:
        raise csv.Error("it spans two cells")
