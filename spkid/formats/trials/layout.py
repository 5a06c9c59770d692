"""Detection of the delimiter and the columns of a trial list or a score file, from its first lines."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass

from spkid.errors import SpkidError
from spkid.formats.table import DELIMITERS

MODEL_HEADERS = ("model", "enrol", "enroll", "enrolment", "enrollment", "speaker", "spk", "path1")
TEST_HEADERS = ("segment", "test", "utterance", "utt", "probe", "path2")
NIST_SIDES = {"a", "b"}
"""The two channels of a telephone call, in the column `side` of NIST's lists."""
ASVSPOOF_ATTACK = re.compile(r"bonafide|A\d\d|[A-C]{2}")


@dataclass(frozen=True)
class ValueField:
    """The value that a file gives each trial: a label or a score."""

    name: str
    headers: tuple[str, ...]
    is_valid: Callable[[str], bool]
    example_line: str


@dataclass(frozen=True)
class TrialFileLayout:
    """How to parse the lines of a trial list or a score file."""

    delimiter: str
    """A space stands for any run of spaces and tabs."""
    skipped_line_count: int
    column_count: int
    columns: dict[str, int]
    """The index of `model`, `test`, `value` and any other column that is read, such as `side`."""
    has_header: bool


def detect_trial_file_layout(lines: list[str], value_field: ValueField, path: str) -> TrialFileLayout:
    """Detect the layout from the first `lines` of the file at `path`. Comments and titles are skipped."""
    content_lines = {
        index: line
        for index, line in enumerate(lines)
        if line.strip(DELIMITERS + ' "') and (not line.startswith("# ") or _is_kaldi_line(line, value_field))
    }
    sample = list(content_lines.values())
    delimiter = max(" \t;|,", key=lambda candidate: _count_delimited_lines(candidate, sample, value_field))
    for index, line in content_lines.items():
        cells = split_cells(line, delimiter)
        columns = find_header_columns(cells, value_field)
        if columns and not (delimiter == " " and _is_kaldi_line(line, value_field)):
            return TrialFileLayout(delimiter, index + 1, len(cells), columns, has_header=True)
        if columns := _infer_columns(cells, value_field):
            return TrialFileLayout(delimiter, index, len(cells), columns, has_header=False)
        is_title = line.startswith("#") or (delimiter != " " and sum(map(bool, cells)) < 3)
        if is_title:
            continue
        message = (
            f"{path}, line {index + 1}: cannot tell the model, test and {value_field.name} in "
            f"{line[:200]!r}. Write lines such as '{value_field.example_line}', or a header with the columns "
            f"model, test and {value_field.name}."
        )
        if delimiter == ",":
            message += " A decimal comma needs quotes where commas separate the cells."
        if value_field.name == "score" and len(cells) > 3:
            message += " Scores that carry their labels take no --trials."
        raise SpkidError(message)
    raise create_empty_file_error(path, value_field)


def create_empty_file_error(path: str, value_field: ValueField) -> SpkidError:
    """Return the error for a file without trials."""
    return SpkidError(f"{path} holds no trials. Write lines such as '{value_field.example_line}'.")


def split_cells(line: str, delimiter: str) -> list[str]:
    """Return the stripped cells of `line`. Quotes are interpreted unless `delimiter` is a space."""
    if delimiter == " ":
        return line.split()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]


def find_header_columns(cells: list[str], value_field: ValueField) -> dict[str, int]:
    """Return the index of each known column. It is empty unless `cells` name a model, a test and a value."""
    headers = [re.sub(r"[\W_]", "", cell.casefold()).removesuffix("id") for cell in cells]
    aliases_by_column = {
        "model": MODEL_HEADERS,
        "test": TEST_HEADERS,
        "value": value_field.headers,
        "side": ("side",),
    }
    columns = {}
    for column, aliases in aliases_by_column.items():
        if indices := [headers.index(alias) for alias in aliases if alias in headers]:
            columns[column] = indices[0]
    return columns if columns.keys() >= {"model", "test", "value"} else {}


def _is_kaldi_line(line: str, value_field: ValueField) -> bool:
    """Return whether `line` is `model test value`, and not a table row with spaces after its delimiters."""
    tokens = line.split()
    if len(tokens) != 3 or not value_field.is_valid(tokens[2]):
        return False
    return not all(token[-1] in DELIMITERS for token in tokens[:2])


def _count_delimited_lines(delimiter: str, lines: list[str], value_field: ValueField) -> int:
    """Count the `lines` that `delimiter` splits into three cells or more.

    Commas within names do not count, and neither do tabs that only align the fields.
    """
    kaldi_lines = [line for line in lines if _is_kaldi_line(line, value_field)]
    if delimiter == " ":
        return sum(line.count("\t") != 2 for line in kaldi_lines)
    if delimiter == "\t" and any(line.strip().count("\t") != 2 for line in kaldi_lines):
        return 0
    return sum(sum(map(bool, split_cells(line, delimiter))) >= 3 for line in lines)


def _infer_columns(cells: list[str], value_field: ValueField) -> dict[str, int]:
    """Return the index of each column in a row of a file without a header, or nothing if it is ambiguous."""
    indices = [index for index, cell in enumerate(cells) if cell]
    is_value = [value_field.is_valid(cells[index]) for index in indices]
    if len(indices) > 3 and cells[indices[2]].lower() in NIST_SIDES and is_value[3]:  # NIST
        return dict(zip(("model", "test", "side", "value"), indices))
    if len(indices) == 4 and ASVSPOOF_ATTACK.fullmatch(cells[indices[2]]) and is_value[3]:  # ASVspoof
        return {"model": indices[0], "test": indices[1], "value": indices[3]}
    if len(indices) >= 3 and is_value[2] and not any(is_value[3:]):  # Kaldi
        return dict(zip(("model", "test", "value"), indices))
    if len(indices) == 3 and is_value[0]:  # VoxCeleb
        return dict(zip(("value", "model", "test"), indices))
    return {}
