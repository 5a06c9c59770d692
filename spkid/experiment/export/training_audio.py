"""Statistics of the training audio, which a model compares new audio with."""

import os
from typing import NamedTuple

import numpy as np

from spkid.audio import speech_classifier
from spkid.audio.clips import make_clips
from spkid.audio.quality import QualityMeasures
from spkid.core.data import Data
from spkid.features.settings import FeatureSettings
from spkid.inference.recording import Recording
from spkid.parallel import map_in_threads
from spkid.systems.system import System

MAX_MEASURED_RECORDINGS = 200
QUALITY_QUANTILES = QualityMeasures(
    bandwidth_hz=0.1, snr_db=0.1, crest_factor_db=0.02, decay_db=0.02, seconds=0.02
)
"""The quantile of each measure that stands for the training audio."""
CLEAN_SPEECH_QUALITY = QualityMeasures(
    bandwidth_hz=7200.0, snr_db=32, crest_factor_db=8, decay_db=10, seconds=2
)
"""What is assumed if no training recording can be measured."""
MAX_BANDWIDTH_PER_SAMPLE_RATE = 0.45
MIN_SPEECH_FRACTION = 0.15
"""The minimum speech duration of a test, as a fraction of the median training duration."""
MIN_SPEECH_RANGE_SECONDS = (0.15, 0.5)
"""Its bounds. A system trained on single words must accept one word; any other requires more."""


class TrainingAudioStatistics(NamedTuple):
    """The fields of `ModelMetadata` that the training audio gives."""

    min_speech_seconds: float
    max_steadiness: float
    quality: QualityMeasures


def _sample_recordings(data: Data) -> list[Recording]:
    """Open recordings spread over the speakers, except any that were deleted after the run."""
    batch = data.spread(MAX_MEASURED_RECORDINGS, 0).read()
    return [
        Recording.from_audio(clip, text, one_voice=False)
        for clip, text in zip(make_clips(batch), batch["text"].tolist())
        if clip.command or os.path.exists(clip.path)
    ]


def _measure_recording(recording: Recording) -> tuple[speech_classifier.SpeechActivity, QualityMeasures]:
    blocks = recording.cut_excerpt().blocks(speech_classifier.SAMPLE_RATE)
    return speech_classifier.detect_speech(blocks), recording.measure_quality()


def measure_training_audio(background: Data, systems: list[System]) -> TrainingAudioStatistics:
    """Measure a sample of `background`. The bandwidth is limited by the lowest sample rate of `systems`."""
    measurements = list(map_in_threads(_measure_recording, _sample_recordings(background)))
    qualities = [quality for _, quality in measurements] or [CLEAN_SPEECH_QUALITY]
    quantiles = np.quantile(qualities, QUALITY_QUANTILES, axis=0).diagonal().copy()
    min_sample_rate = min(system.config[FeatureSettings].sample_rate for system in systems)
    quantiles[0] = min(quantiles[0], MAX_BANDWIDTH_PER_SAMPLE_RATE * min_sample_rate)
    median_seconds = np.median(background.column("seconds"))
    min_speech_seconds = np.clip(MIN_SPEECH_FRACTION * median_seconds, *MIN_SPEECH_RANGE_SECONDS)
    return TrainingAudioStatistics(
        min_speech_seconds=round(float(min_speech_seconds), 2),
        max_steadiness=speech_classifier.fit_steadiness_limit(activity for activity, _ in measurements),
        quality=QualityMeasures(*quantiles.round(2).tolist()),
    )
