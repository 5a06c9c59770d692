"""Quality measures of a recording and the activity of its channels, from the signal and not the header."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.audio.framing import split_into_disjoint_frames
from spkid.audio.tracks import compute_channel_ranges

QUALITY_SAMPLE_RATE = 16000
FRAME_SAMPLES = 512
SILENCE_DB = 80
DECAY_RANGE_DB = 15
DECAY_FRAMES = 3
MIN_BANDWIDTH_HZ = 2500
CUTOFF_DROP_DB = 22
CUTOFF_WIDTH_HZ = 750
"""The spectrum of speech rolls off gradually. Only a low-pass filter drops this fast and stays down."""

POWER_FRAMES_PER_SECOND = 10
DOMINANCE_DB = 12
MIN_DOMINANT_SECONDS = 0.5
MIN_DOMINANT_FRACTION = 0.03


class QualityMeasures(NamedTuple):
    """What the channel has done to a recording."""

    bandwidth_hz: float
    snr_db: float
    """The speech level above the noise floor."""
    crest_factor_db: float
    """The peaks above the speech level. Clipping reduces it."""
    decay_db: float
    """How far the level can fall in a tenth of a second. Reverberation reduces it."""
    seconds: float
    """The duration without digital silence."""


def compute_quality_measures(samples: Array) -> QualityMeasures:
    """Measure up to a minute of mono `samples` at `QUALITY_SAMPLE_RATE`."""
    frames = split_into_disjoint_frames(samples, FRAME_SAMPLES)
    frames = frames - frames.mean(1, keepdims=True)
    levels_db = 10 * np.log10(np.square(frames).mean(1) + 1e-20)
    audible_levels_db = levels_db[levels_db >= levels_db.max() - SILENCE_DB]
    noise_db, speech_db = np.quantile(audible_levels_db, [0.05, 0.9])
    peak_db = 20 * np.log10(np.quantile(abs(frames[levels_db >= speech_db]), 0.999) + 1e-10)
    drops_db = levels_db - np.maximum(np.roll(levels_db, -DECAY_FRAMES), noise_db)
    return QualityMeasures(
        bandwidth_hz=_estimate_bandwidth_hz(frames),
        snr_db=float(speech_db - noise_db),
        crest_factor_db=float(peak_db - speech_db),
        decay_db=float(np.quantile(drops_db[levels_db >= speech_db - DECAY_RANGE_DB], 0.9)),
        seconds=len(audible_levels_db) * FRAME_SAMPLES / QUALITY_SAMPLE_RATE,
    )


def _estimate_bandwidth_hz(frames: Array) -> float:
    """Return the cutoff of a low-pass filter in the mean spectrum, or else the Nyquist frequency."""
    spectra = np.fft.rfft(frames * np.blackman(FRAME_SAMPLES).astype(np.float32), norm="ortho")
    levels_db = 10 * np.log10(np.convolve(np.square(abs(spectra)).mean(0), np.ones(3), "same") + 1e-20)
    width_bins = CUTOFF_WIDTH_HZ * FRAME_SAMPLES // QUALITY_SAMPLE_RATE
    min_bin = MIN_BANDWIDTH_HZ * FRAME_SAMPLES // QUALITY_SAMPLE_RATE
    max_above_db = np.maximum.accumulate(levels_db[::-1])[::-1]
    drops_db = (levels_db[:-width_bins] - max_above_db[width_bins:])[min_bin:]
    if drops_db.max() < CUTOFF_DROP_DB:
        return QUALITY_SAMPLE_RATE / 2
    edge_bin = min_bin + int(drops_db.argmax())
    cutoff_bin = edge_bin + np.argmax(max_above_db[edge_bin:] < levels_db[edge_bin] - CUTOFF_DROP_DB)
    return float(cutoff_bin) * QUALITY_SAMPLE_RATE / FRAME_SAMPLES


def compute_channel_powers(frames: Array, rate: int) -> Array:
    """Return the powers [tenths of a second, channels] of `frames` [frames, channels] at `rate` Hz."""
    hop_frames = rate // POWER_FRAMES_PER_SECOND
    channels = np.ascontiguousarray(frames[: len(frames) // hop_frames * hop_frames].T)
    return channels.reshape(frames.shape[1], -1, hop_frames).var(2).T + 1e-12


def find_voice_channels(powers: Array, track_channel_counts: Sequence[int] = ()) -> list[int]:
    """Return the channels that carry different voices, or an empty list.

    `powers` are from `compute_channel_powers`. Of several tracks, each is represented by its loudest channel,
    unless its own channels differ in voice.
    """
    if not track_channel_counts:
        return _find_alternating_channels(powers)
    within_track_voices: list[int] = []
    candidates: list[int] = []
    for channels in compute_channel_ranges(track_channel_counts):
        voices = [channels[index] for index in _find_alternating_channels(powers[:, channels])]
        within_track_voices += voices
        candidates += voices or [channels[powers[:, channels].sum(0).argmax()]]
    across_track_voices = [candidates[index] for index in _find_alternating_channels(powers[:, candidates])]
    return across_track_voices or within_track_voices


def _find_alternating_channels(powers: Array) -> list[int]:
    """Return the channels that dominate in turn, as in a call, if there are several."""
    if min(powers.shape) < 2:
        return []
    levels_db = 10 * np.log10(powers)
    noise_db, peak_db = np.quantile(levels_db, [0.1, 0.99], axis=0)
    is_active = (levels_db > noise_db + DOMINANCE_DB) & (levels_db > peak_db.max() - 3 * DOMINANCE_DB)
    second_loudest_db = np.sort(levels_db)[:, -2:-1]
    is_dominant = is_active & (levels_db > second_loudest_db + DOMINANCE_DB)
    active_frame_count = is_active.any(1).sum()
    min_frames = max(
        MIN_DOMINANT_SECONDS * POWER_FRAMES_PER_SECOND, MIN_DOMINANT_FRACTION * active_frame_count
    )
    channels: list[int] = np.flatnonzero(is_dominant.sum(0) >= min_frames).tolist()
    return channels if len(channels) > 1 else []
