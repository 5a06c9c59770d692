"""Trial lists as Kaldi, VoxCeleb, NIST and ASVspoof write them."""

import logging
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, make_batch_slices, make_text_column
from spkid.errors import SpkidError, format_error_list
from spkid.formats.names import escape_id, normalize_unicode, unescape_id
from spkid.formats.trials.columns import (
    ArrowArray,
    CategoricalColumn,
    get_string_offsets,
    make_arrow_strings,
    view_as_arrow,
)
from spkid.formats.trials.layout import NIST_SIDES, ValueField
from spkid.formats.trials.pairs import Trials
from spkid.formats.trials.table import FilePath, TrialTable, read_trial_table

log = logging.getLogger(__name__)

TARGET_LABELS = {"target", "tgt", "tar", "1", "1.0", "1,0", "true"}
NONTARGET_LABELS = {
    *("nontarget", "non-target", "non_target", "imp", "impostor", "non"),
    *("0", "0.0", "0,0", "false"),
}
SPOOF_LABEL = "spoof"
KNOWN_LABELS = {*TARGET_LABELS, *NONTARGET_LABELS, SPOOF_LABEL}
LABEL_FIELD = ValueField(
    name="label",
    headers=("label", "targettype", "target", "istarget", "key", "type"),
    is_valid=lambda cell: _normalize_label(cell) in KNOWN_LABELS,
    example_line="alice take1 target",
)
MAX_EXAMPLES = 5
WRITE_BATCH_SIZE = 2**18
FILE_EXTENSION_PATTERN = re.compile(r"\.[A-Za-z]\w{1,3}$")
BACKSLASH_SEPARATOR = re.compile(r"\\(?!udc[0-9a-f]{2})")
"""A backslash that does not start a byte escape."""


class DuplicateRows(NamedTuple):
    """Each row whose key an earlier row has, in `later_rows`, and the last such row, in `earlier_rows`."""

    earlier_rows: Array
    later_rows: Array


class ParsedTrials(NamedTuple):
    """The distinct trials of a table, with what a reader of their scores needs to know."""

    trials: Trials
    has_side_suffixes: bool
    """Whether the tests' names end in their NIST side, `-a` or `-b`."""
    duplicates: DuplicateRows
    """The table's rows that were removed as repetitions."""


def read_trials(path: FilePath) -> Trials:
    """Read the trials in the file's order, with sorted names. A repeated trial counts once."""
    return parse_trial_list(path).trials


def parse_trial_list(path: FilePath) -> ParsedTrials:
    """Read the trials as `read_trials` does, with the details of their parsing."""
    table = read_trial_table(path, LABEL_FIELD)
    _resolve_column_order(table, path)
    remove_spoof_trials(table, "value", path)
    return build_trials(table, path)


def build_trials(table: TrialTable, path: FilePath) -> ParsedTrials:
    """Validate a table whose labels are in the column `value`, and remove its repeated trials."""
    line_numbers = table.line_numbers
    labels = table.columns["value"].map_categories(_normalize_label)
    invalid_rows = labels.find_rows(lambda label: label not in KNOWN_LABELS)
    errors = describe_errors(
        "Labels are not target, nontarget, 1 or 0",
        invalid_rows,
        lambda row: f"line {line_numbers[row]}: {labels[row]!r}",
    )
    models, tests, has_side_suffixes = extract_names(table, errors)
    models = models.sort_categories()
    tests = tests.sort_categories()
    is_target = labels.compute_mask(TARGET_LABELS.__contains__)
    model_names = make_text_column(models.categories)
    test_names = make_text_column(tests.categories)
    trials = Trials(model_names, test_names, models.codes, tests.codes, is_target)

    duplicates = find_duplicate_rows(trials.compute_pair_keys())
    earlier_rows, later_rows = duplicates

    def describe_conflict(index: int) -> str:
        lines = f"lines {line_numbers[earlier_rows[index]]} and {line_numbers[later_rows[index]]}"
        return f"{lines}: {trials.format_trial(later_rows[index])}"

    conflicts = np.flatnonzero(is_target[earlier_rows] != is_target[later_rows])
    errors += describe_errors("Trials are both target and non-target", conflicts, describe_conflict)
    if not len(invalid_rows) and (is_target.all() or not is_target.any()):
        missing_label = "non-target" if is_target.all() else "target"
        errors.append(
            f"None of the {len(trials):,} trials is a {missing_label}, and error rates need both kinds."
        )
    if errors:
        raise SpkidError("\n".join([f"Correct the trial list {path}:", *errors]))

    if len(later_rows):
        log.warning("%s repeats %s trials; each counts once.", path, f"{len(later_rows):,}")
        columns = (np.delete(column, later_rows) for column in (models.codes, tests.codes, is_target))
        trials = Trials(model_names, test_names, *columns)
    return ParsedTrials(trials, has_side_suffixes, duplicates)


def remove_spoof_trials(table: TrialTable, label_column: str, path: FilePath) -> None:
    """Remove the spoof trials from `table`. In ASVspoof's EER they are neither targets nor non-targets."""
    rows = table.columns[label_column].find_rows(lambda label: _normalize_label(label) == SPOOF_LABEL)
    if len(rows) == len(table.line_numbers):
        raise SpkidError(f"All {len(rows):,} trials of {path} are spoof trials, which are not evaluated.")
    if len(rows):
        log.warning("%s has %s spoof trials, which are not evaluated.", path, f"{len(rows):,}")
        table.delete_rows(rows)


def extract_names(
    table: TrialTable, errors: list[str], add_side_suffixes: bool | None = None
) -> tuple[CategoricalColumn, CategoricalColumn, bool]:
    """Remove the models and the tests from `table`, and return them normalized.

    If the table has a column `side`, a test on side b gets the suffix `-b`. One on side a gets `-a` if
    `add_side_suffixes`, which by default holds if any test is on side b. The third result is whether it did.
    Messages for empty names and invalid sides are appended to `errors`.
    """
    parse_name = unescape_id if table.layout.delimiter in " \t" else normalize_unicode

    def normalize_name(cell: str) -> str:
        name = parse_name(cell.strip())
        is_windows_path = "\\" in name and FILE_EXTENSION_PATTERN.search(name)
        return BACKSLASH_SEPARATOR.sub("/", name) if is_windows_path else name

    def describe_row(row: int) -> str:
        return f"line {table.line_numbers[row]}"

    models = table.columns.pop("model").map_categories(normalize_name)
    tests = table.columns.pop("test").map_categories(normalize_name)
    for column in (models, tests):
        errors += describe_errors("Names are empty", column.find_rows(lambda name: not name), describe_row)
    if "side" not in table.columns:
        return models, tests, False

    sides = table.columns["side"].map_categories(_normalize_label).sort_categories()
    invalid_rows = sides.find_rows(lambda side: side not in NIST_SIDES)
    errors += describe_errors("Sides are not a or b", invalid_rows, describe_row)
    if add_side_suffixes is None:
        add_side_suffixes = "b" in sides.categories
    suffixes = ("-a" if add_side_suffixes else "", "-b")
    names = [test + suffix for test in tests.categories for suffix in suffixes]
    codes = 2 * tests.codes + sides.compute_mask(lambda side: side == "b")
    return models, CategoricalColumn(names, codes), add_side_suffixes


def find_duplicate_rows(keys: Array) -> DuplicateRows:
    """Find the rows whose integer key repeats that of an earlier row."""
    sorted_keys = np.sort(keys)
    repeats = np.flatnonzero(sorted_keys[1:] == sorted_keys[:-1])
    if not len(repeats):
        return DuplicateRows(repeats, repeats)
    order = np.argsort(keys, kind="stable")
    return DuplicateRows(order[repeats], order[repeats + 1])


def describe_errors(heading: str, indices: Array, describe: Callable[[int], str]) -> list[str]:
    """Return one message with the count of `indices` and examples from `describe`, or none without any."""
    if not len(indices):
        return []
    suffix = ", for example" if len(indices) > MAX_EXAMPLES else ""
    examples = list(map(describe, indices[:MAX_EXAMPLES]))
    return [format_error_list(f"{heading} ({len(indices):,}){suffix}:", examples)]


def write_trials(path: FilePath, trials: Trials) -> None:
    """Write Kaldi's `model test target|nontarget` lines."""
    labels = make_arrow_strings(["nontarget", "target"])
    write_trial_lines(
        path, trials, lambda rows: labels.take(view_as_arrow(trials.target[rows].astype(np.int8)))
    )


def write_trial_lines(path: FilePath, trials: Trials, format_values: Callable[[slice], ArrowArray]) -> None:
    """Write `model test value` lines. `format_values` returns the strings for a slice of the trials."""
    import pyarrow.compute as pc

    model_fields = make_arrow_strings([f"{escape_id(name)} " for name in trials.models.tolist()])
    test_fields = make_arrow_strings([f"{escape_id(name)} " for name in trials.tests.tolist()])
    newline, empty_separator = make_arrow_strings(["\n", ""])
    with open(path, "wb") as file:
        for rows in make_batch_slices(len(trials), WRITE_BATCH_SIZE):
            models = model_fields.take(view_as_arrow(trials.model_index[rows]))
            tests = test_fields.take(view_as_arrow(trials.test_index[rows]))
            lines = pc.binary_join_element_wise(models, tests, format_values(rows), newline, empty_separator)
            file.write(lines.buffers()[2][: get_string_offsets(lines)[-1]])


def _normalize_label(cell: str) -> str:
    return cell.strip().lower()


def _resolve_column_order(table: TrialTable, path: FilePath) -> None:
    """Choose between Kaldi's and VoxCeleb's order by the whole columns: a line such as `1 7 0` fits both."""
    columns = table.columns
    if table.layout.has_header or "side" in columns:
        return
    first_column_has_labels = all(map(LABEL_FIELD.is_valid, columns["model"].categories))
    last_column_has_digits = all(cell.strip().isdigit() for cell in columns["value"].categories)
    if not (first_column_has_labels and last_column_has_digits):
        return
    if all(map(LABEL_FIELD.is_valid, columns["value"].categories)):
        raise SpkidError(
            f"In {path} both the first and the last column could be the label. "
            "Write target and nontarget, or add the header 'model test label' in the file's order."
        )
    columns.update(value=columns["model"], model=columns["test"], test=columns["value"])
