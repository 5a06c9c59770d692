"""Score files that include their trials' labels, as SpeechBrain, WeSpeaker and bob write them."""

import numpy as np

from spkid.arrays import Array
from spkid.errors import SpkidError, raise_if_errors
from spkid.formats.table import DELIMITERS
from spkid.formats.trials.columns import CategoricalColumn
from spkid.formats.trials.layout import TrialFileLayout, ValueField, find_header_columns, split_cells
from spkid.formats.trials.lists import LABEL_FIELD, build_trials, remove_spoof_trials
from spkid.formats.trials.pairs import Trials
from spkid.formats.trials.scores import SCORE_FIELD, parse_scores
from spkid.formats.trials.table import FilePath, read_trial_table

# The order of the columns in a file without a header. `value` is the score.
SPEECHBRAIN_COLUMNS = ("model", "test", "label", "value")
WESPEAKER_COLUMNS = ("model", "test", "value", "label")
BOB_COLUMNS_BY_COUNT = {
    4: ("model", "true", "test", "value"),
    5: ("claimed", "model", "true", "test", "value"),
}
"""In bob's files, a trial is a target trial if the claimed and the true speaker are the same."""
BOB_HEADERS = {
    "model": ("bio_ref_template_id", "bio_ref_reference_id", "bio_ref_subject_id"),
    "test": ("probe_key", "probe_template_id"),
    "claimed": ("bio_ref_subject_id",),
    "true": ("probe_subject_id",),
    "value": ("score",),
}


def read_labelled_scores(path: FilePath) -> tuple[Trials, Array]:
    """Return the trials, and the score of each. A repeated trial counts once."""
    table = read_trial_table(path, SCORE_FIELD, parse_scores, detect_labelled_layout)
    columns = table.columns
    if "label" in columns:
        remove_spoof_trials(table, "label", path)
        columns["value"] = columns["label"]
    else:
        columns["value"] = _derive_labels(columns.get("claimed", columns["model"]), columns["true"])
        if not columns["value"].codes.any():
            raise _create_missing_labels_error(path)
    scores = table.scores
    line_numbers = table.line_numbers
    raise_if_errors(
        f"In {path}, these scores are not finite numbers:",
        [f"line {line_number}" for line_number in line_numbers[~np.isfinite(scores)]],
    )
    trials, _, (earlier_rows, later_rows) = build_trials(table, path)
    is_conflict = scores[earlier_rows] != scores[later_rows]
    conflicts = zip(line_numbers[earlier_rows[is_conflict]], line_numbers[later_rows[is_conflict]])
    raise_if_errors(
        f"In {path}, these give one trial two different scores:",
        [f"lines {earlier} and {later}" for earlier, later in conflicts],
    )
    return trials, np.delete(scores, later_rows)


def _create_missing_labels_error(path: FilePath) -> SpkidError:
    return SpkidError(
        f"{path} does not say which trials are targets. Give --trials, or lines such as "
        "'alice take1 0.83 target'."
    )


def _derive_labels(
    claimed_speakers: CategoricalColumn, true_speakers: CategoricalColumn
) -> CategoricalColumn:
    claimed_speakers = claimed_speakers.map_categories(str.strip).sort_categories()
    code_by_speaker = {speaker: code for code, speaker in enumerate(claimed_speakers.categories)}
    true_codes = np.array([code_by_speaker.get(speaker.strip(), -1) for speaker in true_speakers.categories])
    is_target = true_codes[true_speakers.codes] == claimed_speakers.codes
    return CategoricalColumn(["nontarget", "target"], is_target.astype(np.int32))


def detect_labelled_layout(lines: list[str], _: ValueField, path: str) -> TrialFileLayout:
    """Detect the layout from the first `lines`, by their header or else by which order most of them fit."""
    content_lines = {
        index: line
        for index, line in enumerate(lines)
        if line.strip(DELIMITERS + " ") and not line.startswith("# ")
    }

    def count_full_lines(delimiter: str) -> int:
        cell_counts = (_count_filled(split_cells(line, delimiter)) for line in content_lines.values())
        return sum(count >= len(WESPEAKER_COLUMNS) for count in cell_counts)

    delimiter = max("\t;,| ", key=count_full_lines)
    rows = {index: split_cells(line, delimiter) for index, line in content_lines.items()}
    rows = {index: cells for index, cells in rows.items() if _count_filled(cells) > 2}
    first_index, first_cells = next(iter(rows.items()), (0, []))
    if columns := _find_labelled_header_columns(first_cells) or _find_bob_header_columns(first_cells):
        return TrialFileLayout(delimiter, first_index + 1, len(first_cells), columns, has_header=True)
    column_order = _infer_column_order(list(rows.values()), path)
    columns = {name: index for index, name in enumerate(column_order)}
    return TrialFileLayout(delimiter, first_index, len(first_cells), columns, has_header=False)


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _find_labelled_header_columns(header: list[str]) -> dict[str, int]:
    score_columns = find_header_columns(header, SCORE_FIELD)
    label_columns = find_header_columns(header, LABEL_FIELD)
    return score_columns | {"label": label_columns["value"]} if score_columns and label_columns else {}


def _find_bob_header_columns(header: list[str]) -> dict[str, int]:
    columns = {}
    for column, aliases in BOB_HEADERS.items():
        alias = next((alias for alias in aliases if alias in header), None)
        if alias is None:
            return {}
        columns[column] = header.index(alias)
    return columns


def _infer_column_order(rows: list[list[str]], path: str) -> tuple[str, ...]:
    """Return the order of columns that more than half of the `rows` fit."""
    speechbrain_count = _count_fitting_rows(SPEECHBRAIN_COLUMNS, rows)
    wespeaker_count = _count_fitting_rows(WESPEAKER_COLUMNS, rows)
    if speechbrain_count == wespeaker_count > 0:
        raise SpkidError(
            f"In {path} both the third and the fourth column could be the label. Add a header with the "
            "words model, test, score and label, in the file's order."
        )
    if 2 * max(speechbrain_count, wespeaker_count) > len(rows):
        return SPEECHBRAIN_COLUMNS if speechbrain_count > wespeaker_count else WESPEAKER_COLUMNS
    bob_columns = BOB_COLUMNS_BY_COUNT.get(_count_filled(rows[0])) if rows else None
    if bob_columns and 2 * _count_fitting_rows(bob_columns, rows) > len(rows):
        return bob_columns
    raise _create_missing_labels_error(path)


def _count_fitting_rows(column_order: tuple[str, ...], rows: list[list[str]]) -> int:
    fields = {"label": LABEL_FIELD, "value": SCORE_FIELD}

    def is_fitting(cells: list[str]) -> bool:
        return len(cells) >= len(column_order) and all(
            fields[column].is_valid(cell) for column, cell in zip(column_order, cells) if column in fields
        )

    return sum(map(is_fitting, rows))
