"""Several systems' score files, with or without labels, joined by the names of their trials."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from spkid.arrays import Array, make_text_column
from spkid.errors import SpkidError
from spkid.formats.trials.labelled_scores import detect_labelled_layout, read_labelled_scores
from spkid.formats.trials.layout import TrialFileLayout, ValueField, detect_trial_file_layout
from spkid.formats.trials.lists import extract_names, find_duplicate_rows, parse_trial_list
from spkid.formats.trials.pairs import Trials
from spkid.formats.trials.scores import SCORE_FIELD, join_scores, parse_scores
from spkid.formats.trials.table import FilePath, TrialTable, read_trial_table


def read_listed_scores(score_paths: Sequence[FilePath], trials_path: FilePath) -> tuple[Trials, list[Array]]:
    """Return the trials of the list, and each file's scores [trials]. The files' own labels are ignored."""
    trials, has_side_suffixes, _ = parse_trial_list(trials_path)
    return trials, [
        join_scores(_read_score_table(path), path, trials, trials_path, has_side_suffixes)
        for path in score_paths
    ]


def read_matching_scores(score_paths: Sequence[FilePath], has_labels: bool) -> tuple[Trials, list[Array]]:
    """Return the trials of the first file, and each file's scores [trials]. All must have the same trials.

    With `has_labels`, the labels are those of the first file. Otherwise `target` is false for every trial.
    """
    first_path, *other_paths = score_paths
    trials, first_scores = (read_labelled_scores if has_labels else _read_unlabelled_scores)(first_path)
    return trials, [first_scores] + [
        join_scores(_read_score_table(path), path, trials, first_path, None, allow_unlisted=False)
        for path in other_paths
    ]


def _read_unlabelled_scores(path: FilePath) -> tuple[Trials, Array]:
    """Return the distinct trials of a score file in its order, all as non-targets, and their scores."""
    table = _read_score_table(path)
    # `extract_names` consumes the columns. `join_scores` needs them too, and reports their errors.
    models, tests, _ = extract_names(replace(table, columns=dict(table.columns)), errors=[])
    models = models.sort_categories()
    tests = tests.sort_categories()
    names = make_text_column(models.categories), make_text_column(tests.categories)
    columns = models.codes, tests.codes, np.zeros(len(table.scores), bool)
    repeated_rows = find_duplicate_rows(Trials(*names, *columns).compute_pair_keys()).later_rows
    trials = Trials(*names, *(np.delete(column, repeated_rows) for column in columns))
    return trials, join_scores(table, path, trials, path, None)


def _read_score_table(path: FilePath) -> TrialTable:
    return read_trial_table(path, SCORE_FIELD, parse_scores, _detect_any_layout)


def _detect_any_layout(lines: list[str], value_field: ValueField, path: str) -> TrialFileLayout:
    """Detect a layout without labels, or else one with labels. If neither fits, raise the first error."""
    try:
        return detect_trial_file_layout(lines, value_field, path)
    except SpkidError:
        with suppress(SpkidError):
            return detect_labelled_layout(lines, value_field, path)
        raise
