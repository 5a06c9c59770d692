"""Formatting of tables for a terminal, as Markdown and as LaTeX."""

import re
from collections.abc import Container, Sequence
from itertools import groupby
from typing import NamedTuple

DAGGER = "\N{DAGGER}"
LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these two would be parsed as arguments of the preceding line break.
    "[": "{[}",
    "*": "{*}",
    DAGGER: r"\rlap{$^\dagger$}",  # It has no width, so that the digits of a column stay aligned.
}
TextRows = Sequence[Sequence[str]]


class ColumnGroup(NamedTuple):
    """Consecutive columns under one `heading`, which may be empty. `start` is the first one's index."""

    heading: str
    start: int
    column_count: int


def find_column_groups(group_headings: Sequence[str]) -> list[ColumnGroup]:
    """Merge equal neighbours in `group_headings`, which has one per column. None if all are empty."""
    groups = []
    for heading, indices in groupby(range(len(group_headings)), group_headings.__getitem__):
        start, *others = indices
        groups.append(ColumnGroup(heading, start, 1 + len(others)))
    return groups if any(group_headings) else []


def format_text_table(
    rows: TextRows, right_aligned_columns: Container[int] = (), groups: Sequence[ColumnGroup] = ()
) -> str:
    """Align the cells with spaces. `right_aligned_columns` has the indices of the numeric columns."""
    padded_rows = _pad_cells(rows, right_aligned_columns)
    group_cells = []
    for heading, start, column_count in groups:
        width = max(len("  ".join(padded_rows[0][start : start + column_count])), len(heading))
        group_cells.append(f"{heading} ".ljust(width, "-")[:width] if heading else " " * width)
        for row in padded_rows:  # A long heading widens its first column.
            row[start] = " " * (width - len("  ".join(row[start : start + column_count]))) + row[start]
    return "\n".join("  ".join(row).rstrip() for row in ([group_cells] if groups else []) + padded_rows)


def format_markdown_table(rows: TextRows, right_aligned_columns: Container[int] = ()) -> str:
    """Format a Markdown table whose header is the first row. The cells are not escaped."""
    header, *body = _pad_cells(rows, right_aligned_columns)
    delimiter_row = [
        ("--:" if column in right_aligned_columns else "---").rjust(len(cell), "-")
        for column, cell in enumerate(header)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiter_row, *body))


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with its Markdown syntax escaped."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def format_latex_table(
    rows: TextRows, right_aligned_columns: Container[int] = (), groups: Sequence[ColumnGroup] = ()
) -> str:
    """Format a tabular with booktabs rules, whose header is the first row. The cells are escaped."""
    escaped_rows = [list(map(_format_latex_heading, rows[0]))]
    escaped_rows += [list(map(_escape_latex, row)) for row in rows[1:]]
    header, *body = (" & ".join(row) + r" \\" for row in _pad_cells(escaped_rows, right_aligned_columns))
    alignments = "".join("r" if column in right_aligned_columns else "l" for column in range(len(rows[0])))
    rules_and_rows = [r"\toprule", *_format_latex_groups(groups), header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{alignments}}}", *rules_and_rows, r"\end{tabular}"])


def fit_latex_to_line(tabular: str) -> str:
    """Narrow the column gaps of `tabular`, and scale it down with graphicx if it is wider than the line."""
    width = r"\ifdim\width>\linewidth\linewidth\else\width\fi"
    return rf"\resizebox{{{width}}}{{!}}{{\setlength{{\tabcolsep}}{{4pt}}%" + f"\n{tabular}}}"


def _format_latex_heading(heading: str) -> str:
    """Escape `heading`, and stack its lines if it has several."""
    lines = r"\\".join(map(_escape_latex, heading.splitlines()))
    return rf"\shortstack[r]{{{lines}}}" if "\n" in heading else lines


def _format_latex_groups(groups: Sequence[ColumnGroup]) -> list[str]:
    """Return the row of the groups' headings, and the rules below them."""
    cells = [rf"\multicolumn{{{count}}}{{c}}{{{_escape_latex(heading)}}}" for heading, _, count in groups]
    rules = [rf"\cmidrule(lr){{{start + 1}-{start + count}}}" for heading, start, count in groups if heading]
    return [" & ".join(cells) + r" \\", " ".join(rules)] if groups else []


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))


def _pad_cells(rows: TextRows, right_aligned_columns: Container[int]) -> list[list[str]]:
    widths = [max(map(len, cells)) for cells in zip(*rows)]

    def pad_cell(cell: str, column: int) -> str:
        return cell.rjust(widths[column]) if column in right_aligned_columns else cell.ljust(widths[column])

    return [[pad_cell(cell, column) for column, cell in enumerate(row)] for row in rows]
