"""A two-dimensional map of the speakers, by PCA of their models' mean non-target scores."""

from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.evaluation.metrics.scored_trials import ScoredTrials

MIN_SPEAKERS = 3
MAX_MODEL_SPEAKERS = 1000
MAX_TEST_SPEAKERS = 500
MIN_SCORED_PAIR_FRACTION = 0.25
MAX_LABELED_SPEAKERS = 40
LABEL_SIZE = (0.1, 0.04)
"""The width and the height of a label, as fractions of the map."""


class SpeakerMapPoint(NamedTuple):
    """One speaker, at coordinates from 0 to 1. `has_label` is false where labels would overlap."""

    name: str
    x: float
    y: float
    sex: str
    has_label: bool


class SpeakerMap(NamedTuple):
    """The `points` of all the `speaker_count` enrolled speakers, or of an even sample of them."""

    points: list[SpeakerMapPoint]
    speaker_count: int


def compute_speaker_map(scored_trials: ScoredTrials) -> SpeakerMap | None:
    """Return a map on which speakers are close if their models give similar scores to the same tests.

    The result is None if there are too few speakers, or if too few pairs of them have a trial.
    """
    speakers = scored_trials.speakers
    row_speakers = _sample_speakers(speakers.model_speakers, MAX_MODEL_SPEAKERS)
    column_speakers = _sample_speakers(speakers.test_speakers, MAX_TEST_SPEAKERS)
    if min(len(row_speakers), len(column_speakers)) < MIN_SPEAKERS:
        return None
    counts, sums = _sum_nontarget_scores(scored_trials, row_speakers, column_speakers)
    if (counts > 0).mean() < MIN_SCORED_PAIR_FRACTION:
        return None
    coordinates = _project_score_profiles(counts, sums, row_speakers[:, None] == column_speakers)

    test_sexes = scored_trials.test_info.get("sex", np.empty(0))
    sex_by_speaker = dict(zip(speakers.test_speakers.tolist(), test_sexes.tolist()))
    labeled_rows = _select_labeled_points(coordinates) if len(row_speakers) <= MAX_LABELED_SPEAKERS else set()
    points = [
        SpeakerMapPoint(speakers.names[speaker], x, y, sex_by_speaker.get(speaker, ""), row in labeled_rows)
        for row, (speaker, (x, y)) in enumerate(zip(row_speakers.tolist(), coordinates.tolist()))
    ]
    return SpeakerMap(points, len(np.unique(speakers.model_speakers)))


def _sample_speakers(speakers: Array, max_count: int) -> Array:
    """Return at most `max_count` of the distinct `speakers`, evenly spaced."""
    distinct = np.unique(speakers)
    return distinct[np.linspace(0, len(distinct) - 1, min(max_count, len(distinct))).round().astype(int)]


def _sum_nontarget_scores(
    scored_trials: ScoredTrials, row_speakers: Array, column_speakers: Array
) -> tuple[Array, Array]:
    """Return the count and the sum of the non-target scores, each [model speakers, test speakers]."""
    trials = scored_trials.trials
    speakers = scored_trials.speakers

    def find_indices(sample: Array, queries: Array) -> Array:
        indices = np.full(len(speakers.names), -1, np.int32)
        indices[sample] = np.arange(len(sample))
        return indices[queries]

    rows = find_indices(row_speakers, speakers.model_speakers)[trials.model_index]
    columns = find_indices(column_speakers, speakers.test_speakers)[trials.test_index]
    # Target scores would only move each speaker away from all the others.
    trial_mask = (rows >= 0) & (columns >= 0) & ~trials.target
    cells = rows[trial_mask] * len(column_speakers) + columns[trial_mask]
    shape = (len(row_speakers), len(column_speakers))
    counts = np.bincount(cells, minlength=shape[0] * shape[1])
    sums = np.bincount(cells, scored_trials.scores[trial_mask], counts.size)
    return counts.reshape(shape), sums.reshape(shape)


def _project_score_profiles(counts: Array, sums: Array, is_same_speaker: Array) -> Array:
    """Return [model speakers, 2]: the first two principal components of the mean scores, scaled to 0 to 1."""
    column_means = sums.sum(0) / np.maximum(counts.sum(0), 1)
    profiles = np.where(counts > 0, sums / np.maximum(counts, 1) - column_means, 0)
    # A speaker's score against itself is imputed as that against its nearest neighbor.
    nearest_scores = np.where(counts > 0, profiles, profiles.min()).max(1, keepdims=True)
    profiles = np.where(is_same_speaker, nearest_scores, profiles)
    profiles -= profiles.mean(0)
    eigenvectors = np.linalg.eigh(profiles.T @ profiles)[1]
    coordinates = profiles @ eigenvectors[:, :-3:-1]
    return (coordinates - coordinates.min(0)) / np.maximum(np.ptp(coordinates, axis=0), 1e-30)


def _select_labeled_points(coordinates: Array) -> set[int]:
    """Return the indices of points whose labels do not overlap, chosen greedily."""
    selected: set[int] = set()
    for index, point in enumerate(coordinates):
        if all((np.abs(point - coordinates[other]) > LABEL_SIZE).any() for other in selected):
            selected.add(index)
    return selected
