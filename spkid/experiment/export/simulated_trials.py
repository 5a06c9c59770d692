"""Trials among held-out speakers who share a simulated channel, for the calibration of decisions."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np

from spkid.arrays import Array, Batch, group_rows, select_rows
from spkid.audio import channel_simulation
from spkid.audio.clips import make_clips
from spkid.audio.samples import convert_to_mono
from spkid.core.settings import Config
from spkid.errors import SpkidError
from spkid.experiment.calibration.regression import ScoredFold, label_trials
from spkid.features.augmentation import Augment, AugmentSettings
from spkid.inference.audio_checks import check_enrollment_bandwidth
from spkid.inference.enrollment import build_speaker_model, concatenate_tables, extract_enrollment_features
from spkid.inference.model import Model
from spkid.inference.recording import Recording
from spkid.inference.thresholds.calibration import CalibrationTrials
from spkid.inference.thresholds.enrollment_quality import measure_enrollment
from spkid.inference.trial_scoring import score_recording
from spkid.parallel import map_in_threads
from spkid.systems.system import System

log = logging.getLogger(__name__)

RATE = 16000
NO_EFFECTS = AugmentSettings(filter=0.5, band=0, room=0, noise=0, codec=0)
EFFECTS: dict[str, dict[str, float]] = {
    "microphone": {"filter": 1},
    "band": {"band": 1},
    "room": {"room": 1, "hall": 0.5},
    "noise": {"noise": 1},
    "hum": {"hum": 1},
    "clipping": {"clip": 1},
    "music": {},
    "speed": {},
    "words": {},
}
"""A channel has one of these. The values are its `AugmentSettings`."""
CHANNEL_COUNT = 8 * len(EFFECTS)
SPEAKERS_PER_CHANNEL = 5
TESTS_PER_SPEAKER = 2
MAX_TEST_SECONDS = 10
MAX_ENROLLMENT_SECONDS = 60
MIN_SHORT_ENROLLMENT_SECONDS = 4
SHORT_ENROLLMENT_PROBABILITY = 0.5
WORD_RANGE_SECONDS = (0.8, 3)
SPEED_RANGE = (0.85, 1.35)
"""Speed perturbation stands for another population, such as children."""
MUSIC_SNR_RANGE_DB = (5, 20)
MIN_HELD_OUT_SECONDS = 900
"""With less test audio in the folds, the fit would be worse than the default one."""


@dataclass(frozen=True)
class HeldOutSpeakers:
    """One fold: a model that was trained without its speakers, and their utterances."""

    model: Model
    enrollment: Batch
    tests: Batch
    model_rows: list[Array]
    is_target: Array
    is_valid: Array
    """The two masks [tests, models] of `label_trials`."""

    @classmethod
    def from_fold(cls, model: Model, fold: ScoredFold, systems: list[System]) -> HeldOutSpeakers:
        enrollment, tests = (
            data.select(np.flatnonzero(data.column("copy") == 0)) if "copy" in data.sources else data
            for data in (fold.enrollment, fold.tests)
        )
        contents = replace(model.contents, systems=systems, training_recordings={})
        return cls(
            Model.from_contents(contents, model.path),
            enrollment.read(),
            tests.read(),
            group_rows(enrollment.column("model")),
            *label_trials(enrollment, tests),
        )


@dataclass(frozen=True)
class _SharedChannel:
    """A random channel with one of `EFFECTS`, which is the same for every recording."""

    effect: str
    seed: int

    def apply_to(self, recording: Recording) -> list[Recording]:
        """Return `recording` after this channel, whole or as words."""
        samples = recording.waveform.samples(RATE)
        rng = np.random.default_rng(self.seed)
        part_count = 1
        if self.effect == "speed":
            samples = convert_to_mono(samples, round(RATE * rng.uniform(*SPEED_RANGE)), RATE)
        elif self.effect == "music":
            music = channel_simulation.generate_music(rng, RATE, len(samples))
            samples = channel_simulation.mix_at_snr(samples, music, rng.uniform(*MUSIC_SNR_RANGE_DB))
        elif self.effect == "words" and not recording.text:
            part_count = max(round(len(samples) / RATE / rng.uniform(*WORD_RANGE_SECONDS)), 1)
        settings = msgspec.structs.replace(NO_EFFECTS, **EFFECTS[self.effect])
        samples = Augment(Config({AugmentSettings: settings})).apply_random_channel(samples, rng, RATE)
        parts = np.array_split(samples, part_count)
        return [Recording.from_audio((part, RATE), recording.text) for part in parts if np.ptp(part)]


def _load_recording(model: Model, utterances: Batch, row: int, max_seconds: float) -> Recording:
    """Return the first `max_seconds` of one of `utterances`."""
    (clip,) = make_clips(select_rows(utterances, slice(row, row + 1)))
    text = str(utterances["text"][row]) if model.uses_text else ""
    recording = Recording.from_audio(clip, text, one_voice=False)
    return recording.cut_segment(0, max_seconds) if recording.audio_info.seconds > max_seconds else recording


def draw_enrollment_seconds(model: Model, rng: np.random.Generator) -> float:
    """Return a random duration to cut an enrollment to. A text-dependent one needs all its phrases."""
    if rng.random() >= SHORT_ENROLLMENT_PROBABILITY or model.uses_text:
        return MAX_ENROLLMENT_SECONDS
    return float(np.exp(rng.uniform(*np.log([MIN_SHORT_ENROLLMENT_SECONDS, MAX_ENROLLMENT_SECONDS]))))


def load_enrollment(model: Model, utterances: Batch, rows: Array, max_seconds: float) -> list[Recording]:
    """Return the first `max_seconds` of these `rows` of `utterances`."""
    seconds = utterances["seconds"][rows]
    remaining_seconds = max_seconds - (seconds.cumsum() - seconds)
    return [
        _load_recording(model, utterances, row, remaining)
        for row, remaining in zip(rows.tolist(), remaining_seconds.tolist())
        if remaining >= 1
    ]


def _select_models(fold: HeldOutSpeakers, rng: np.random.Generator) -> Array:
    """Return the indices of models of different speakers, who have the sex of a random one."""
    order = rng.permutation(len(fold.model_rows))
    first_rows = np.array([fold.model_rows[index][0] for index in order])
    sexes = fold.enrollment["sex"][first_rows]
    candidates = np.flatnonzero(sexes == sexes[0])
    _, unique_indices = np.unique(fold.enrollment["speaker"][first_rows[candidates]], return_index=True)
    return order[candidates[np.sort(unique_indices)[:SPEAKERS_PER_CHANNEL]]]


def _simulate_channel_trials(folds: Sequence[HeldOutSpeakers], index: int) -> CalibrationTrials | None:
    """Return the trials of channel `index`, or None if the model refuses its enrollments."""
    rng = np.random.default_rng(index)
    fold = folds[index % len(folds)]
    model = fold.model
    channel = _SharedChannel(list(EFFECTS)[index % len(EFFECTS)], int(rng.integers(2**31)))
    model_indices = _select_models(fold, rng)
    enrollment_seconds = draw_enrollment_seconds(model, rng)
    speaker_models = []
    measures = []
    for model_index in model_indices:
        originals = load_enrollment(model, fold.enrollment, fold.model_rows[model_index], enrollment_seconds)
        recordings = [part for recording in originals for part in channel.apply_to(recording)]
        try:
            check_enrollment_bandwidth(model, recordings)
        except SpkidError:
            return None
        features = extract_enrollment_features(model, recordings)
        speaker_models.append(build_speaker_model(model, "", features))
        measures.append(measure_enrollment(model, features))

    is_valid = fold.is_valid[:, model_indices]
    is_target = fold.is_target[:, model_indices]
    test_rows = np.concatenate(
        [rng.permutation(np.flatnonzero(column))[:TESTS_PER_SPEAKER] for column in (is_target & is_valid).T]
    )
    tables = concatenate_tables(speaker_models)
    scores = np.full((len(test_rows), len(model_indices)), np.nan)
    for test_index, row in enumerate(test_rows):
        with suppress(SpkidError):  # None of these speakers has enrolled its text.
            parts = channel.apply_to(_load_recording(model, fold.tests, row, MAX_TEST_SECONDS))
            test = parts[len(parts) // 2]
            scores[test_index] = score_recording(model, tables, test, model.path).scores
    mask = is_valid[test_rows] & np.isfinite(scores)
    return CalibrationTrials(scores[mask], is_target[test_rows][mask], np.array(measures)[mask.nonzero()[1]])


def simulate_trials(folds: Sequence[HeldOutSpeakers]) -> list[CalibrationTrials]:
    """Return the trials of each usable channel, or none if the folds have too little audio."""
    if sum(fold.tests["seconds"].sum() for fold in folds) < MIN_HELD_OUT_SECONDS:
        return []
    log.info("Calibrating the thresholds on %d simulated channels", CHANNEL_COUNT)
    channel_trials = map_in_threads(partial(_simulate_channel_trials, folds), range(CHANNEL_COUNT))
    return [trials for trials in channel_trials if trials is not None and trials.is_target.any()]
