"""Cross-validation folds: trials among speakers whom a system was not trained on."""

from dataclasses import dataclass

import numpy as np

from spkid.arrays import Array, group_rows, make_text_column
from spkid.config.sections import CalibrationSettings
from spkid.core.data import Data
from spkid.errors import SpkidError

MIN_SPEAKERS_PER_FOLD = 3
MODELS_PER_SPEAKER = 2

# These two texts are part of the cache key of `calibration.h5`.
ENROLLMENT_FOLDS_WARNING = (
    "With too little background, the calibration comes from folds of the enrolment. "
    "Its likelihood ratios hold only among the enrolled speakers."
)
SINGLE_SESSION_WARNING = (
    "Few background speakers have two recording sessions, so calibration and thresholds rest on "
    "trials within a session. They will turn true speakers away on another day."
)

Sessions = list[Array]
"""The row indices of each recording session of one speaker."""


@dataclass(frozen=True)
class Fold:
    """The roles of one fold, as row indices of the table that it was made from."""

    background_rows: Array
    enrollment_rows: Array
    model_names: Array
    """The model of each of `enrollment_rows`."""
    test_rows: Array


def make_background_folds(
    data: Data, settings: CalibrationSettings, seed: int, is_text_dependent: bool
) -> list[Fold] | None:
    """Return speaker-disjoint folds of the background `data`, or None if it has too few speakers.

    If `is_text_dependent`, a model gets half of its speaker's utterances, so that it covers every phrase.
    Otherwise it gets `settings.enrolment` seconds of one session.
    """
    rng = np.random.default_rng(seed)
    texts = data.column("text")
    all_speakers = _group_sessions(data)
    min_speakers = MIN_SPEAKERS_PER_FOLD * settings.folds
    speakers = [sessions for sessions in all_speakers if len(sessions) > 1]
    if len(speakers) < min_speakers:
        speakers = [
            _split_in_two(sessions, texts) for sessions in all_speakers if sum(map(len, sessions)) > 1
        ]
        if len(speakers) < min_speakers:
            return None
    speakers = [speakers[index] for index in rng.permutation(len(speakers))[: settings.speakers]]
    sexes = data.column("sex")
    speakers.sort(key=lambda sessions: sexes[sessions[0][0]])  # This stratifies the folds by sex.
    return [
        _make_background_fold(data, speakers[index :: settings.folds], settings, rng, is_text_dependent)
        for index in range(settings.folds)
    ]


def make_enrollment_folds(data: Data, settings: CalibrationSettings, seed: int) -> list[Fold]:
    """Return folds of the enrollment `data`, for when the background is too small.

    Each fold tests one part of every speaker's utterances, and trains and enrolls on the rest.
    """
    rng = np.random.default_rng(seed)
    speakers = _group_sessions(data)
    if len(speakers) < 2:
        raise SpkidError(f"Calibration and thresholds need at least two speakers, and got {len(speakers)}.")
    texts = data.column("text")
    fold_indices = np.empty(data.count, np.int64)
    for speaker_index, sessions in enumerate(speakers):
        if len(sessions) == 1:
            sessions = _split_session(rng.permutation(sessions[0]), settings.folds, texts)
        for index, rows in enumerate(sessions, speaker_index):
            fold_indices[rows] = index % settings.folds
    indexed_data = data.with_columns({"row": np.arange(data.count)})
    folds = []
    for index in np.unique(fold_indices):
        training_rows = np.flatnonzero(fold_indices != index)
        held_out = indexed_data.select(np.flatnonzero(fold_indices == index))
        test_rows = held_out.spread(settings.speakers * settings.tests, seed).column("row")
        folds.append(Fold(training_rows, training_rows, data.column("speaker")[training_rows], test_rows))
    return folds


def get_fold_warnings(data: Data, folds: list[Fold]) -> list[str]:
    """Return the reasons why a calibration on these `folds` of `data` may be too optimistic."""
    fold = folds[0]
    speakers = data.column("speaker")
    test_speakers = speakers[fold.test_rows]
    if set(test_speakers.tolist()) & set(speakers[fold.background_rows].tolist()):
        return [ENROLLMENT_FOLDS_WARNING]
    test_sessions = data.column("session")[fold.test_rows]
    if all(len(set(test_sessions[rows].tolist())) < 2 for rows in group_rows(test_speakers)):
        return [SINGLE_SESSION_WARNING]
    return []


def _make_background_fold(
    data: Data,
    held_out_speakers: list[Sessions],
    settings: CalibrationSettings,
    rng: np.random.Generator,
    is_text_dependent: bool,
) -> Fold:
    texts = data.column("text")
    # Without a duration, as for embeddings that have no audio, one utterance fills an enrollment.
    seconds = np.where(data.column("seconds") > 0, data.column("seconds"), settings.enrolment)
    speaker_names = data.column("speaker")
    enrollment_rows = []
    model_names = []
    test_rows = []
    for sessions in held_out_speakers:
        sessions = [sessions[index] for index in rng.permutation(len(sessions))]
        model_sources = _split_in_two(sessions, texts) if is_text_dependent else sessions[:MODELS_PER_SPEAKER]
        for index, rows in enumerate(model_sources):
            model_name = f"{speaker_names[rows[0]]} {index}"
            if not is_text_dependent:
                start_seconds = seconds[rows].cumsum() - seconds[rows]
                rows = rows[start_seconds < settings.enrolment]
            enrollment_rows.append(rows)
            model_names += [model_name] * len(rows)
        tests_per_session = -(-settings.tests // len(sessions))
        test_rows += [rng.permutation(rows)[:tests_per_session] for rows in sessions]
    held_out_rows = np.concatenate([rows for sessions in held_out_speakers for rows in sessions])
    return Fold(
        background_rows=np.setdiff1d(np.arange(data.count), held_out_rows),
        enrollment_rows=np.concatenate(enrollment_rows),
        model_names=make_text_column(model_names),
        test_rows=np.sort(np.concatenate(test_rows)),
    )


def _group_sessions(data: Data) -> list[Sessions]:
    """Return the sessions of each speaker."""
    session_names = data.column("session")
    return [
        [speaker_rows[indices] for indices in group_rows(session_names[speaker_rows])]
        for speaker_rows in group_rows(data.column("speaker"))
    ]


def _split_session(rows: Array, part_count: int, texts: Array) -> list[Array]:
    """Split one session's `rows`. If every phrase is repeated, its repetitions go to different parts."""
    phrase_indices = group_rows(texts[rows])
    if len(phrase_indices) < 2 or min(map(len, phrase_indices)) < 2:
        return np.array_split(rows, part_count)
    return [rows[np.concatenate(phrase_indices)[offset::part_count]] for offset in range(part_count)]


def _split_in_two(sessions: Sessions, texts: Array) -> list[Array]:
    """Split a speaker's rows into two parts, which share no session if the speaker has several."""
    parts = sessions if len(sessions) > 1 else _split_session(sessions[0], 2, texts)
    return [np.concatenate(parts[offset::2]) for offset in (0, 1)]
