"""Rule-based classification of frames as speech, as against silence, noise, tones and music.

An active frame is speech if the few seconds around it have all of these:

- a pitch, unlike noise;
- many partials, unlike a tone;
- a level that rises and falls, unlike a siren or a bowed note;
- a spectral envelope that varies, unlike a buzzer or a drum;
- partials that move, unlike musical notes.

*Steadiness* measures the last: it is the cosine between the spectral fine structure of two frames.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, make_batch_slices, normalize_length
from spkid.audio.framing import split_into_frames
from spkid.audio.vad import EnergyVad, count_in_context, dilate_mask

# Analysis
SAMPLE_RATE = 8000
HOP_SECONDS = 0.02
WINDOW_SAMPLES = 384
FIRST_FRAME_SECONDS = (WINDOW_SAMPLES / SAMPLE_RATE - HOP_SECONDS) / 2
"""The start of the first hop, taken as centered in its window."""
FFT_SIZE = 512
BINS = slice(5, 220)
"""80 to 3,400 Hz, which every channel carries."""
MEDIAN_BIN = 107
PITCH_LAGS = np.arange(18, 134)
"""In samples: pitches from 60 to 440 Hz."""
PREEMPHASIS = 0.9
FRAME_BATCH_SIZE = 256
"""A batch fits the CPU cache, and the allocator reuses its arrays' memory without page faults."""
COMPARISON_LAG_FRAMES = 4
"""The distance between the two frames that are compared for steadiness and level change."""
CONTEXT_FRAMES = 100
"""The frames on each side that contribute to a decision."""
NOISE_PEAK_FACTOR = 3
VAD = EnergyVad(range_db=30, margin_db=6, silence_db=90, outlier_percent=10, excludes_noise_frames=True)

# Decision rules
MIN_PITCHED_PERIODICITY = 0.32
MIN_PITCHED_STEADINESS = 0.45
"""Reverberation smears a low voice's pitch, but its partials then ring at least this steadily."""
MIN_PITCHED_FRACTION = 0.02
MIN_RESIDUAL_POWER_FRACTION = 0.02
MIN_LEVEL_CHANGE_DB = 1.4
LEVEL_CHANGE_CAP_DB = 4
FLAT_LEVEL_CHANGE_DB = 0.5
MAX_FLAT_FRACTION = 0.35
MIN_ENVELOPE_DEVIATION_DB = 2.7
MIN_WORD_ENVELOPE_DEVIATION_DB = 2.4
MAX_WORD_FRAMES = 38
"""With no more active frames, the recording is an isolated word, for which some rules are relaxed."""
STEADINESS_PER_DB = 0.16
"""The more the envelope varies, the steadier the partials may be."""
MAX_STEADINESS_LIMIT = 0.7
MIN_STEADINESS_LIMIT = 0.56
"""Reverberation holds the partials of speech almost this steady."""
STEADINESS_MARGIN = 0.1
HELD_NOTE_STEADINESS = 0.85
MAX_HELD_NOTE_FRACTION = 0.35

# The vowel rule
MIN_VOWEL_PERIODICITY = 0.35
MIN_REVERBERANT_VOWEL_PERIODICITY = 0.2
MIN_REVERBERANT_STEADINESS = 0.3
"""Reverberation makes the partials ring, and blurs their period."""
VOWEL_RANGE_DB = 20
VOWEL_LEVEL_BLOCK_FRAMES = 1500
VOWEL_CONTEXT_FRAMES = 3
MIN_VOWEL_FRAMES = 3
MAX_VOWEL_DISTANCE_FRAMES = 20


@dataclass(frozen=True)
class SpeechActivity:
    """The decisions and measurements for a recording. Each array has a value for each `HOP_SECONDS`."""

    is_active: Array
    """The decision of the energy VAD."""
    is_speech: Array
    steadiness: Array
    """Averaged over the frame's context."""
    level_db: Array
    periodicity: Array
    """The normalized autocorrelation at the pitch lag."""

    @property
    def seconds(self) -> float:
        """The total duration of the speech."""
        return HOP_SECONDS * int(self.is_speech.sum())


class _AnalysisTables(NamedTuple):
    window: Array
    autocorrelation: Array
    """[bins, 1 + pitch lags]: from a spectrum to its autocorrelation at lag 0 and at each pitch lag."""
    envelope_filters: Array
    smoothing: Array
    deemphasis: Array
    loudness_weights: Array


class _FrameFeatures(NamedTuple):
    level_db: Array
    periodicity: Array
    residual_power_fraction: Array
    """The power outside the two highest peaks and above the noise."""
    envelope_db: Array
    """[frames, bands], relative to the frame's mean."""
    steadiness: Array


def detect_speech(blocks: Iterable[Array], max_steadiness: float = MAX_STEADINESS_LIMIT) -> SpeechActivity:
    """Classify each frame of `blocks`, which are consecutive samples at `SAMPLE_RATE`.

    A lower `max_steadiness`, from `fit_steadiness_limit`, rejects more music.
    """
    features = _extract_features(blocks)
    level_db = features.level_db
    is_active = VAD.detect_activity(level_db, is_audible=VAD.find_audible_frames(level_db))
    is_word = is_active.sum() <= MAX_WORD_FRAMES
    is_comparable = is_active & np.roll(is_active, COMPARISON_LAG_FRAMES)
    is_comparable[:COMPARISON_LAG_FRAMES] = False

    is_pitched = features.periodicity > MIN_PITCHED_PERIODICITY
    is_pitched |= features.steadiness > MIN_PITCHED_STEADINESS
    has_pitch = _average_in_context(is_pitched, is_active) >= MIN_PITCHED_FRACTION

    residual_fraction = _average_in_context(features.residual_power_fraction, is_active & is_pitched)
    has_many_partials = residual_fraction >= MIN_RESIDUAL_POWER_FRACTION

    change_db = np.minimum(abs(level_db - np.roll(level_db, COMPARISON_LAG_FRAMES)), LEVEL_CHANGE_CAP_DB)
    flat_fraction = _average_in_context(change_db < FLAT_LEVEL_CHANGE_DB, is_comparable)
    has_varying_level = _average_in_context(change_db, is_comparable) >= MIN_LEVEL_CHANGE_DB
    has_varying_level &= is_word | (flat_fraction <= MAX_FLAT_FRACTION)

    deviation_db = _compute_envelope_deviation(features.envelope_db, is_active)
    min_deviation_db = MIN_WORD_ENVELOPE_DEVIATION_DB if is_word else MIN_ENVELOPE_DEVIATION_DB
    has_varying_envelope = deviation_db >= min_deviation_db

    steadiness = _average_in_context(features.steadiness, is_comparable)
    limits = MAX_STEADINESS_LIMIT if is_word else np.minimum(STEADINESS_PER_DB * deviation_db, max_steadiness)
    held_fraction = _average_in_context(features.steadiness > HELD_NOTE_STEADINESS, is_comparable)
    has_moving_partials = (steadiness <= limits) & (held_fraction <= MAX_HELD_NOTE_FRACTION)

    is_speech = is_active & has_pitch & has_many_partials
    is_speech &= has_varying_level & has_varying_envelope & has_moving_partials
    return SpeechActivity(is_active, is_speech, steadiness, level_db, features.periodicity)


def fit_steadiness_limit(activities: Iterable[SpeechActivity]) -> float:
    """Return a `max_steadiness` slightly above the steadiness of the speech in `activities`.

    The partials of continuous speech move fast, so a limit that is fitted on it rejects more music.
    """
    maxima = [
        float(activity.steadiness[activity.is_speech].max())
        for activity in activities
        if activity.is_speech.any()
    ]
    limit = np.quantile(maxima, 0.95) + STEADINESS_MARGIN if maxima else MAX_STEADINESS_LIMIT
    return round(float(np.clip(limit, MIN_STEADINESS_LIMIT, MAX_STEADINESS_LIMIT)), 2)


def find_speech_near_vowels(activity: SpeechActivity) -> Array:
    """Return a mask of the speech frames that are near a vowel.

    This excludes the breaths, knocks and distant voices between the turns of a conversation.
    """
    speech_indices = np.flatnonzero(activity.is_speech)
    is_vowel_frame = np.zeros(len(activity.is_speech), bool)
    if not len(speech_indices):
        return is_vowel_frame
    for indices in np.array_split(speech_indices, len(speech_indices) // VOWEL_LEVEL_BLOCK_FRAMES + 1):
        levels_db = activity.level_db[indices]
        loud_indices = indices[levels_db > np.quantile(levels_db, 0.9) - VOWEL_RANGE_DB]
        is_reverberant = activity.steadiness[loud_indices] > MIN_REVERBERANT_STEADINESS
        min_periodicity = np.where(is_reverberant, MIN_REVERBERANT_VOWEL_PERIODICITY, MIN_VOWEL_PERIODICITY)
        is_vowel_frame[loud_indices] = activity.periodicity[loud_indices] >= min_periodicity
    is_vowel = count_in_context(is_vowel_frame, VOWEL_CONTEXT_FRAMES) >= MIN_VOWEL_FRAMES
    return activity.is_speech & dilate_mask(is_vowel, MAX_VOWEL_DISTANCE_FRAMES)


@cache
def _build_tables() -> _AnalysisTables:
    window = np.hanning(WINDOW_SAMPLES + 2)[1:-1]
    frequencies = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
    cosines = np.cos(2 * np.pi / SAMPLE_RATE * np.outer(frequencies, np.append(0, PITCH_LAGS)))
    cosines /= np.square(abs(np.fft.rfft(window, FFT_SIZE))) @ cosines
    frequencies = frequencies[BINS]
    band_edges = np.geomspace(700, 4100, 14) - 500
    triangles = [np.interp(frequencies, band_edges[band : band + 3], [0, 1, 0]) for band in range(12)]
    gaussians = np.exp(-0.5 * np.square((frequencies[:, None] - frequencies) / 120))
    tables = _AnalysisTables(
        window=window,
        autocorrelation=cosines[BINS] / (1 + (frequencies[:, None] / 1500) ** 6),
        envelope_filters=np.stack(triangles, 1) + 1e-3,
        smoothing=np.where(gaussians > 1e-6, gaussians / gaussians.sum(0), 0),
        deemphasis=1 / abs(1 - PREEMPHASIS * np.exp(2j * np.pi * frequencies / SAMPLE_RATE)),
        loudness_weights=1 / (1 + (frequencies / 600) ** 2),
    )
    return _AnalysisTables._make(table.astype(np.float32) for table in tables)


def _extract_features(blocks: Iterable[Array]) -> _FrameFeatures:
    batches = []
    fine_structure = np.zeros((COMPARISON_LAG_FRAMES, BINS.stop - BINS.start), np.float32)
    for frames in split_into_frames(blocks, WINDOW_SAMPLES, round(HOP_SECONDS * SAMPLE_RATE), PREEMPHASIS):
        for batch in make_batch_slices(len(frames), FRAME_BATCH_SIZE):
            features, fine_structure = _analyze_frames(frames[batch], fine_structure)
            batches.append(features)
    return _FrameFeatures._make(map(np.concatenate, zip(*batches)))


def _analyze_frames(frames: Array, previous_fine_structure: Array) -> tuple[_FrameFeatures, Array]:
    """Return the features of `frames`, and the fine structure of their last frames for the next call."""
    tables = _build_tables()
    # NumPy transforms several frames at once only if it does not have to pad them.
    padded_frames = np.zeros((len(frames), FFT_SIZE), np.float32)
    np.multiply(frames - frames.mean(1, keepdims=True), tables.window, out=padded_frames[:, :WINDOW_SAMPLES])
    magnitudes = abs(np.fft.rfft(padded_frames, norm="ortho")[:, BINS]) + np.float32(1e-12)
    powers = np.square(magnitudes)
    envelope_db = 10 * np.log10(powers @ tables.envelope_filters)

    peak_magnitudes = magnitudes[np.arange(len(frames)), powers.argmax(1)]
    floored_magnitudes = magnitudes + 0.01 * peak_magnitudes[:, None]
    fine_structure = floored_magnitudes / (floored_magnitudes @ tables.smoothing)
    fine_structure = normalize_length(fine_structure - fine_structure.mean(1, keepdims=True))
    history = np.concatenate([previous_fine_structure, fine_structure])

    features = _FrameFeatures(
        level_db=10 * np.log10(powers @ tables.loudness_weights),
        periodicity=_compute_periodicity(magnitudes @ tables.autocorrelation),
        residual_power_fraction=_compute_residual_power(magnitudes, tables.deemphasis) / powers.sum(1),
        envelope_db=envelope_db - envelope_db.mean(1, keepdims=True),
        steadiness=np.einsum("ij,ij->i", history[COMPARISON_LAG_FRAMES:], history[:-COMPARISON_LAG_FRAMES]),
    )
    return features, history[-COMPARISON_LAG_FRAMES:]


def _compute_periodicity(autocorrelation: Array) -> Array:
    """Return the highest local maximum among the pitch lags, relative to lag 0."""
    candidates = autocorrelation[:, 2:-1]
    is_peak = (candidates > autocorrelation[:, 1:-2]) & (candidates >= autocorrelation[:, 3:])
    return (is_peak * candidates).max(1) / autocorrelation[:, 0]


def _compute_residual_power(magnitudes: Array, deemphasis: Array) -> Array:
    """Return the power of each frame's partials, apart from the two strongest."""
    # The noise under a tone is not a partial. It is assumed to be white, at the level of the median bin.
    flat_magnitudes = magnitudes * deemphasis
    noise_ceiling = NOISE_PEAK_FACTOR * np.partition(flat_magnitudes, MEDIAN_BIN)[:, MEDIAN_BIN, None]
    residual = magnitudes * (flat_magnitudes > noise_ceiling)
    rows = np.arange(len(residual))[:, None]
    for _ in range(2):  # DTMF has two tones at once.
        peak_bins = residual.argmax(1)[:, None] + np.arange(-5, 6)
        residual[rows, peak_bins.clip(0, residual.shape[1] - 1)] = 0
    return np.einsum("ij,ij->i", residual, residual)


def _compute_envelope_deviation(envelope_db: Array, is_active: Array) -> Array:
    """Return the standard deviation of the envelope over each frame's context, in dB."""
    mean_squares = _average_in_context(np.square(envelope_db).mean(1), is_active)
    squared_means = np.square(_average_in_context(envelope_db, is_active)).mean(1)
    return np.sqrt(np.maximum(mean_squares - squared_means, 0))


def _average_in_context(values: Array, mask: Array) -> Array:
    """Return the mean of the masked `values` in each frame's context, or 0 if the mask is empty there.

    Near the ends of the recording the context is shifted, so that it keeps its length.
    """
    cumulative_sums = np.zeros((len(values) + 1, values[0].size + 1))
    np.cumsum(np.column_stack([mask, values]) * mask[:, None], axis=0, out=cumulative_sums[1:])
    width = min(2 * CONTEXT_FRAMES, len(values))
    sums = cumulative_sums[width:] - cumulative_sums[:-width]
    means = sums[:, 1:] / np.maximum(sums[:, :1], 1)
    starts = np.arange(-CONTEXT_FRAMES, len(values) - CONTEXT_FRAMES)
    return means.take(starts, axis=0, mode="clip").reshape(values.shape)
