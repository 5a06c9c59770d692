"""Score files, and their join with a trial list."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from spkid.arrays import Array, make_batch_slices
from spkid.errors import SpkidError
from spkid.formats.trials.columns import ArrowArray, CategoricalColumn, view_as_arrow
from spkid.formats.trials.layout import ValueField
from spkid.formats.trials.lists import (
    describe_errors,
    extract_names,
    find_duplicate_rows,
    parse_trial_list,
    write_trial_lines,
)
from spkid.formats.trials.pairs import Trials
from spkid.formats.trials.table import FilePath, TrialTable, read_trial_table

log = logging.getLogger(__name__)

UNICODE_MINUS = "\N{MINUS SIGN}"
NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
JOIN_BATCH_SIZE = 2**20


def _is_number(cell: str) -> bool:
    try:
        # `float` would accept underscores between digits, which only a name has.
        float(cell.replace(",", ".").replace(UNICODE_MINUS, "-").replace("_", " "))
    except ValueError:
        return False
    return True


SCORE_FIELD = ValueField(
    name="score", headers=("score", "scores", "llr"), is_valid=_is_number, example_line="alice take1 0.83"
)


def write_scores(path: FilePath, trials: Trials, scores: Array) -> None:
    """Write `model test score` lines, with the fewest digits that reproduce each float32."""
    write_trial_lines(
        path, trials, lambda rows: view_as_arrow(scores[rows].astype(np.float32)).cast("string")
    )


def read_scored_trials(scores_path: FilePath, trials_path: FilePath) -> tuple[Trials, Array]:
    """Return the trials of the list and the score of each. The lines of the two files may be in any order."""
    with ThreadPoolExecutor(1) as executor:
        table_future = executor.submit(read_trial_table, scores_path, SCORE_FIELD, parse_scores)
        trials, has_side_suffixes, _ = parse_trial_list(trials_path)
        table = table_future.result()
    return trials, join_scores(table, scores_path, trials, trials_path, has_side_suffixes)


def join_scores(
    table: TrialTable,
    scores_path: FilePath,
    trials: Trials,
    trials_path: FilePath,
    has_side_suffixes: bool | None,
    allow_unlisted: bool = True,
) -> Array:
    """Return the score in `table` of each of the `trials`. The two paths are for messages.

    `has_side_suffixes` is as in `ParsedTrials`; with None, `table` determines it. Unless `allow_unlisted`, a
    row that is not among the `trials` is an error.
    """
    errors: list[str] = []
    models, tests, _ = extract_names(table, errors, has_side_suffixes)
    scores = table.scores
    trial_keys = trials.compute_pair_keys()
    rows, row_keys = _find_listed_rows(models, tests, trials)

    def describe_row(row: int) -> str:
        return f"line {table.line_numbers[row]}: {models[row]} {tests[row]}"

    if not allow_unlisted:
        unlisted_rows = np.delete(np.arange(len(scores)), rows[np.isin(row_keys, trial_keys)])
        errors += describe_errors(f"Trials have no score in {trials_path}", unlisted_rows, describe_row)
    if not np.array_equal(row_keys, trial_keys):
        earlier_rows, later_rows = (rows[indices] for indices in find_duplicate_rows(row_keys))

        def describe_conflict(index: int) -> str:
            earlier_score = f"{scores[earlier_rows[index]]} on line {table.line_numbers[earlier_rows[index]]}"
            return f"{describe_row(later_rows[index])} is {scores[later_rows[index]]}, but {earlier_score}"

        conflicts = np.flatnonzero(scores[earlier_rows] != scores[later_rows])
        errors += describe_errors("Trials have two different scores", conflicts, describe_conflict)
        rows = _join_rows(row_keys, rows, trial_keys)

    unscored_trials = np.flatnonzero(rows < 0)
    errors += describe_errors("Trials have no score", unscored_trials, trials.format_trial)
    if len(unscored_trials) == len(trials):
        errors.append(f"The two files share no trial. The scores begin with {describe_row(0)}")
    invalid_rows = rows[(rows >= 0) & ~np.isfinite(scores[rows])]
    errors += describe_errors("Scores are not finite numbers", invalid_rows, describe_row)
    if errors:
        heading = f"{scores_path} must give one score to each trial of {trials_path}:"
        raise SpkidError("\n".join([heading, *errors]))
    if len(scores) > len(trials):
        unused_count = f"{len(scores) - len(trials):,}"
        log.info("%s scores of %s are repeats or not in %s.", unused_count, scores_path, trials_path)
    return scores[rows]


def find_trial_indices(trials: Trials, query_trials: Trials) -> Array:
    """Return, for each of the `query_trials`, the index in `trials` of the same model and test, or -1."""
    models = CategoricalColumn(trials.models.tolist(), trials.model_index)
    tests = CategoricalColumn(trials.tests.tolist(), trials.test_index)
    rows, row_keys = _find_listed_rows(models, tests, query_trials)
    return _join_rows(row_keys, rows, query_trials.compute_pair_keys())


def has_same_trials(trials: Trials, other_trials: Trials) -> bool:
    """Return whether the two have the same pairs with the same labels, in any order."""
    if len(trials) != len(other_trials):
        return False
    indices = find_trial_indices(trials, other_trials)
    return bool((indices >= 0).all()) and np.array_equal(trials.target[indices], other_trials.target)


def parse_scores(cells: ArrowArray) -> Array:
    """Convert strings to float64, with NaN for any that is not a number. Decimal commas are accepted."""
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        return np.from_dlpack(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.replace_substring(cells, ",", ".")
        cells = pc.replace_substring(cells, UNICODE_MINUS, "-")
        cells = pc.if_else(pc.match_substring_regex(cells, NUMBER_PATTERN), cells, "nan")
        return np.from_dlpack(cells.cast(pa.float64()))


def _find_listed_rows(
    models: CategoricalColumn, tests: CategoricalColumn, trials: Trials
) -> tuple[Array, Array]:
    """Return the rows whose model and test are in `trials`, and their keys as in `compute_pair_keys`."""
    model_indices = _find_indices(models, trials.models)
    test_indices = _find_indices(tests, trials.tests)
    is_listed = (model_indices >= 0) & (test_indices >= 0)
    rows = np.flatnonzero(is_listed).astype(np.int32)
    return rows, model_indices[is_listed] * np.int64(len(trials.tests)) + test_indices[is_listed]


def _find_indices(column: CategoricalColumn, names: Array) -> Array:
    """Return the index in `names` of each row's value, or -1."""
    index_by_name = {name: index for index, name in enumerate(names.tolist())}
    return np.array([index_by_name.get(name, -1) for name in column.categories], np.int32)[column.codes]


def _join_rows(row_keys: Array, rows: Array, query_keys: Array) -> Array:
    """Return, for each of the `query_keys`, the element of `rows` that has it in `row_keys`, or -1."""
    matched_rows = np.full(len(query_keys), -1, np.int32)
    if not len(row_keys):
        return matched_rows
    order = np.argsort(row_keys)
    row_keys = row_keys[order]
    rows = rows[order]
    order = np.argsort(query_keys)  # Sorted queries make the binary searches cache-efficient.
    query_keys = query_keys[order]
    for batch in make_batch_slices(len(query_keys), JOIN_BATCH_SIZE):
        indices = np.searchsorted(row_keys[:-1], query_keys[batch])
        matched_rows[order[batch]] = np.where(row_keys[indices] == query_keys[batch], rows[indices], -1)
    return matched_rows
