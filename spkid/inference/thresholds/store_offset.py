"""The threshold offset of a model without log-likelihood ratios, from trials between enrolled speakers.

Speakers who are enrolled together usually share a channel, which raises their impostor scores above those
of the model's held-out trials. The offset is in standard deviations of the held-out impostor scores.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from itertools import pairwise

import numpy as np

from spkid.arrays import Array, Batch, select_rows
from spkid.core.data import Data
from spkid.errors import SpkidError
from spkid.inference.enrollment import LABEL_COLUMNS, EnrollmentFeatures, concatenate_tables
from spkid.inference.model import Model
from spkid.inference.speaker_store import SpeakerRecord, Store
from spkid.inference.system_steps import apply_steps, split_at_pooling
from spkid.inference.trial_scoring import score_test_outputs

MAX_SPEAKERS = 12
MAX_RECORDINGS = 3
MIN_PAIRS = 3
"""The median of fewer could be the score between two names of one person."""


def _find_longest_rows(seconds: Array) -> Array:
    return np.argsort(-seconds, kind="stable")[:MAX_RECORDINGS]


def _compute_test_outputs(model: Model, recordings: Sequence[Data]) -> list[list[Batch]]:
    """Return the scorers' inputs [rows][systems] for `recordings`, which are as in `score_speaker_pairs`.

    All rows are scored against the cohort together, as its matrix takes longer to read than to multiply.
    """
    outputs = []
    for system, data in zip(model.systems, recordings):
        tests = apply_steps(split_at_pooling(system)[1], data)
        outputs.append(tests.with_columns(system.norm.compute_t_norm_statistics(tests.read())))
    return [[tests.read(np.array([row])) for tests in outputs] for row in range(recordings[0].count)]


def _score_tests(model: Model, speaker_models: Sequence[Batch], tests: Sequence[Sequence[Batch]]) -> Array:
    scores = []
    for outputs in tests:
        with suppress(SpkidError):  # No other speaker has enrolled its text.
            scores.append(
                score_test_outputs(model, speaker_models, outputs, "An enrollment", model.path).scores
            )
    normalized_scores = model.score_scale.normalize_scores(np.transpose(scores))
    return np.array([np.nanmean(row) for row in normalized_scores if not np.isnan(row).all()])


def score_speaker_pairs(model: Model, speaker_models: Sequence[Batch], recordings: Sequence[Data]) -> Array:
    """Return one speaker's mean normalized score against each of `speaker_models` that can be scored.

    `recordings` has, for each system, the speaker's enrollment features before any pooling step.
    """
    rows = _find_longest_rows(recordings[0].column("seconds"))
    tests = _compute_test_outputs(model, [data.select(rows) for data in recordings])
    return _score_tests(model, speaker_models, tests)


def compute_threshold_offset(pair_scores: Array) -> float:
    """Return the median of these outputs of `score_speaker_pairs`, less its standard error, or 0."""
    if len(pair_scores) < MIN_PAIRS:
        return 0.0
    return max(float(np.median(pair_scores)) - math.sqrt(math.pi / 2 / len(pair_scores)), 0)


def _select_test_recordings(speaker: SpeakerRecord) -> EnrollmentFeatures:
    """Return the labelled features of the speaker's longest recordings, without the augmented copies."""
    features = EnrollmentFeatures.from_tables(speaker.enrollment_tables)
    originals = features.select_originals()
    rows = _find_longest_rows(originals[0]["seconds"])
    labels = dict.fromkeys(LABEL_COLUMNS, speaker.speaker_model[0]["model"].repeat(len(rows)))
    return EnrollmentFeatures.from_tables(
        [select_rows(table, rows) | labels for table in (features.recordings, *originals)]
    )


def compute_store_offset(model: Model, store: Store) -> float:
    """Return the offset of the speakers who are in `store` now, whatever their order of enrollment."""
    speakers = store.read_first_speakers(MAX_SPEAKERS) if model.uses_offsets else []
    if math.comb(len(speakers), 2) < MIN_PAIRS:
        return 0.0
    speaker_features = list(map(_select_test_recordings, speakers[1:]))
    tables = reduce(EnrollmentFeatures.concatenate_with, speaker_features).system_features
    tests = _compute_test_outputs(model, list(map(Data.from_columns, tables)))
    row_offsets = np.cumsum([0, *(features.recording_count for features in speaker_features)])
    speaker_models = concatenate_tables([speaker.speaker_model for speaker in speakers])
    pair_scores = [
        _score_tests(model, [select_rows(table, slice(index)) for table in speaker_models], tests[start:end])
        for index, (start, end) in enumerate(pairwise(row_offsets), 1)
    ]
    return compute_threshold_offset(np.concatenate(pair_scores))
