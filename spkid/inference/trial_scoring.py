"""Scoring one test recording against speaker models."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, Batch
from spkid.errors import SpkidError
from spkid.inference.model import Model
from spkid.inference.saved_embeddings import Embedding, LoadedSpeech, convert_to_scorer_input
from spkid.inference.system_steps import FrontEndCache, apply_steps, check_is_speech
from spkid.inference.trial_quality import compute_quality, compute_signal_column
from spkid.scoring.calibration import apply_calibration
from spkid.systems.system import System

MAX_SCORE_MAGNITUDE = 1e12
SIDE_COLUMNS = ("utterance", "text", "seconds", "quality", "signal", "raw")
"""The columns of a test that its messages and its quality measures need."""
NO_TRIALS = (np.empty(0, np.int64), np.empty(0, np.int64))


class TrialScores(NamedTuple):
    """The scores of one recording against several speakers."""

    scores: Array
    """The model's final scores [speakers]; NaN for a speaker who never enrolled the recording's text."""
    llrs: Array | None
    """The log-likelihood ratios [speakers] before normalization and fusion, if the model `has_llr_scorer`."""

    def select_speakers(self, indices: Array) -> TrialScores:
        return TrialScores(self.scores[indices], None if self.llrs is None else self.llrs[indices])


def compute_test_outputs(
    model: Model, recording: LoadedSpeech, cache: FrontEndCache | None = None
) -> list[Batch]:
    """Return the input of each system's scorer for `recording`, reusing the front ends in `cache`."""
    if isinstance(recording, Embedding):
        return [convert_to_scorer_input(model, recording)]
    cache = {} if cache is None else cache
    signal_column = compute_signal_column(model, recording)
    return [
        apply_steps(system.steps, recording.to_data(), cache).with_columns(signal_column).read()
        for system in model.systems
    ]


def select_scorer_inputs(model: Model, outputs: Sequence[Batch]) -> list[Batch]:
    """Return the `outputs` of `compute_test_outputs` without the columns that scoring does not read."""
    return [
        {name: test[name] for name in (*system.scorer.reads, *SIDE_COLUMNS) if name in test}
        for system, test in zip(model.systems, outputs)
    ]


def score_recording(
    model: Model, speaker_models: Sequence[Batch], recording: LoadedSpeech, store_path: Path
) -> TrialScores:
    """Score `recording` against each speaker. Raise `SpkidError` if no speaker has enrolled its text.

    `store_path` names the file that `speaker_models` came from, in messages.
    """
    outputs = compute_test_outputs(model, recording)
    return score_test_outputs(model, speaker_models, outputs, recording.name, store_path)


def _score_with_system(system: System, speaker_table: Batch, test: Batch) -> Array:
    scores = system.score(speaker_table, test, NO_TRIALS)[0]
    if np.isnan(scores).all():
        system.score(speaker_table, test)  # With every trial required, this raises the specific error.
    return scores


def score_test_outputs(
    model: Model,
    speaker_models: Sequence[Batch],
    outputs: Sequence[Batch],
    recording_name: str,
    store_path: Path,
) -> TrialScores:
    """Score the `outputs` of `compute_test_outputs`, as `score_recording` does."""
    columns = []
    llrs = None
    for system, speaker_table, test in zip(model.systems, speaker_models, outputs):
        check_is_speech(system, test, recording_name)
        columns.append(_score_with_system(system, speaker_table, test))
        if system.scorer.is_calibrated:
            llrs = system.scorer.score(speaker_table, test)[0]
    system_scores = np.stack(columns, -1)
    scores = columns[0]
    if model.contents.metadata.has_fusion:
        quality = compute_quality(model, speaker_models, outputs)
        scores = apply_calibration(system_scores, quality, model.contents.fusion)
    lacks_text = np.isnan(system_scores).any(1) & model.uses_text
    magnitudes = abs(np.column_stack([system_scores, scores])[~lacks_text])
    if not (magnitudes < MAX_SCORE_MAGNITUDE).all():
        raise SpkidError(
            f"{recording_name} got a score that is NaN or beyond ±{MAX_SCORE_MAGNITUDE:g}. {model.path} or "
            f"{store_path} is damaged: restore it from a backup."
        )
    return TrialScores(scores, llrs)
