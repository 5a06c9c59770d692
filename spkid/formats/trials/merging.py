"""Several trial lists as one, so that a trial that they share is scored once."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from spkid.arrays import encode_labels
from spkid.errors import SpkidError
from spkid.formats.trials.lists import describe_errors, find_duplicate_rows
from spkid.formats.trials.pairs import Trials


def name_trial_lists(paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Name each list by its path from their common directory, without the extension unless it is needed."""
    absolute_paths = list(map(os.path.abspath, paths))
    if len(set(absolute_paths)) < len(paths):
        raise SpkidError(f"A trial list is given twice: {', '.join(map(str, paths))}. Remove the repetition.")
    directory = os.path.commonpath(map(os.path.dirname, absolute_paths))
    names = [os.path.relpath(path, directory) for path in absolute_paths]
    stems = [os.path.splitext(name)[0] for name in names]
    return stems if len(set(stems)) == len(stems) else names


def merge_trial_lists(trial_lists: Mapping[str, Trials]) -> Trials:
    """Return the distinct trials of `trial_lists`, in their order. The keys name the lists in messages."""
    lists = list(trial_lists.values())
    if len(lists) == 1:
        return lists[0]
    models, model_codes = encode_labels(np.concatenate([trials.models for trials in lists]))
    tests, test_codes = encode_labels(np.concatenate([trials.tests for trials in lists]))
    model_offsets = np.cumsum([0, *(len(trials.models) for trials in lists)])
    test_offsets = np.cumsum([0, *(len(trials.tests) for trials in lists)])
    model_index = np.concatenate([trials.model_index + start for trials, start in zip(lists, model_offsets)])
    test_index = np.concatenate([trials.test_index + start for trials, start in zip(lists, test_offsets)])
    is_target = np.concatenate([trials.target for trials in lists])
    columns = model_codes.astype(np.int32)[model_index], test_codes.astype(np.int32)[test_index], is_target
    all_trials = Trials(models, tests, *columns)
    earlier_rows, later_rows = find_duplicate_rows(all_trials.compute_pair_keys())

    def describe_conflict(index: int) -> str:
        list_ends = np.cumsum(list(map(len, lists)))
        list_indices = list_ends.searchsorted([earlier_rows[index], later_rows[index]], side="right")
        names = " and ".join(list(trial_lists)[list_index] for list_index in list_indices)
        return f"{names}: {all_trials.format_trial(later_rows[index])}"

    conflicts = np.flatnonzero(is_target[earlier_rows] != is_target[later_rows])
    heading = "Trials are targets in one list and non-targets in another"
    if errors := describe_errors(heading, conflicts, describe_conflict):
        raise SpkidError(errors[0])
    return Trials(models, tests, *(np.delete(column, later_rows) for column in columns))
