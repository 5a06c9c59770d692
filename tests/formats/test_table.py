"""Delimited tables and line-based lists."""

import csv
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spkid.errors import SpkidError
from spkid.formats.names import escape_bytes
from spkid.formats.table import MAX_LINE_LENGTH, MAX_TABLE_BYTES, read_lines, read_table, write_table
from tests.limits import run_with_resource_limits

# A cell that has both separators and line ends cannot be told from two stray quotes.
CELL = (st.text('ab,;\t"é ') | st.text('ab"é \n')).map(lambda text: f"<{text}>")
NAME_PARTS = [*"'\"=+-@,;|\\ \t\r\n\0\u3000é", "007", "1e3", "a.wav", os.fsdecode(b"\xe9")]
NAME = st.lists(st.sampled_from(NAME_PARTS) | st.text(max_size=2), max_size=4).map("".join)


def read_cells(path):
    header, rows = read_table(str(path), lambda cells: cells[:2] == ["a", "b"])
    return header, [cells for _, cells in rows]


@given(st.lists(st.lists(CELL, min_size=2, max_size=2)), st.sampled_from(",;\t"))
def test_read_table_spreadsheet_output(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["Title"], [], ["a", "b", ""], *rows, ["", ""]])
    assert read_cells(path) == (["a", "b"], rows)


@settings(max_examples=200)
@given(st.lists(st.lists(NAME, min_size=2, max_size=2).filter(any)), st.sampled_from([".csv", ".tsv"]))
def test_write_table_round_trip(tmp_path_factory, rows, extension):
    path = tmp_path_factory.getbasetemp() / f"written{extension}"
    write_table(path, [["a", "b"], *rows])
    assert read_cells(path) == (["a", "b"], [list(map(escape_bytes, row)) for row in rows])
    with open(path, newline="", encoding="utf-8-sig") as file:
        cells = [cell for row in csv.reader(file, delimiter=",\t"[extension == ".tsv"]) for cell in row]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_read_table_preserves_literal_apostrophe(tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n't Hooft,'007\n")
    assert read_cells(tmp_path / "table.csv")[1] == [["'t Hooft", "007"]]


@pytest.mark.parametrize("terminator", ["\n", "\r\n", "\r"])
def test_read_lines_line_numbers(tmp_path, terminator):
    (tmp_path / "list").write_bytes(terminator.join(["a", "", " b "]).encode())
    assert list(read_lines(str(tmp_path / "list"))) == [(1, "a"), (3, "b")]


def test_read_table_rejects_stray_quote(tmp_path):
    (tmp_path / "table").write_text('a,b\n1,"two\n3,4\n')
    with pytest.raises(SpkidError, match="line 2: a quoted cell"):
        read_cells(tmp_path / "table")


def test_read_table_limits(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    (tmp_path / "long").write_text("a,b\n" + "x" * (MAX_LINE_LENGTH + 1))
    (tmp_path / "wide").write_text("a,b" + ",c" * 300)
    for name in "huge", "long", "wide":
        output = run_with_resource_limits(f"""
            from spkid.formats.table import read_table
            list(read_table({str(tmp_path / name)!r}, lambda cells: "b" in cells)[1])
        """)
        assert output.startswith("refused:") and "limit" in output.partition(name)[2]
