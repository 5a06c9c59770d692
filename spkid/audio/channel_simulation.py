"""Random rooms, microphones, noises and codecs, for data augmentation.

Every `rate` is a sample rate in Hz. The order of the random draws determines the cached augmented copies.
"""

import io
from collections.abc import Callable

import numpy as np
import soundfile

from spkid.arrays import Array
from spkid.audio.samples import convert_to_mono

CONTROL_POINT_COUNT = 257
"""A smooth frequency response is drawn at this many frequencies and interpolated."""
CODECS = {"ULAW": 8000, "ALAW": 8000, "GSM610": 8000, "G721_32": 8000, "IMA_ADPCM": None, "MS_ADPCM": None}
"""libsndfile's subtypes, each with its fixed sample rate if it has one."""
CODEC_PEAK = 0.7
COMPRESSION_SAMPLE_RATE = 16000
NOISE_PERIOD_SAMPLES = 1 << 15
FILTER_PADDING_SAMPLES = 512


def generate_room_response(rng: np.random.Generator, rate: int) -> Array:
    """Return an impulse response: the direct path, early reflections, and a tail that decays by 60 dB."""
    sample_count = int(rng.uniform(0.1, 0.9) * rate)
    decay = 10 ** (-3 * np.arange(sample_count, dtype=np.float32) / sample_count)
    response = rng.standard_normal(sample_count, np.float32) * decay
    response[: int(rng.uniform(0.001, 0.015) * rate)] = 0
    reflections = rng.integers(rate // 500, rate // 25, 6)
    response[reflections] += 6 * rng.standard_normal(len(reflections)) * decay[reflections]
    direct_to_reverberant_db = rng.uniform(-3, 14)
    response *= 10 ** (-direct_to_reverberant_db / 20) / np.linalg.norm(response)
    response[0] = 1
    return response


def generate_hall_response(rng: np.random.Generator, rate: int) -> Array:
    """Return a far-field impulse response: a long tail, louder than the direct path, whose high frequencies
    decay first."""
    rt60_seconds = rng.uniform(0.4, 1.8)
    times = np.arange(int(rt60_seconds * rate), dtype=np.float32) / rate
    spectrum = np.fft.rfft(rng.standard_normal(len(times), np.float32))
    frequencies = np.fft.rfftfreq(len(times), 1 / rate)
    crossover_hz = rng.uniform(800, 3000)
    low_band = np.fft.irfft(spectrum / (1 + (frequencies / crossover_hz) ** 2), len(times))
    high_band = np.fft.irfft(spectrum, len(times)) - low_band
    log_decay = -3 * times / rt60_seconds
    high_band_rt60_ratio = rng.uniform(0.4, 1)
    response = low_band * 10**log_decay + high_band * 10 ** (log_decay / high_band_rt60_ratio)
    tail_db = rng.uniform(-2, 14)
    response *= 10 ** (tail_db / 20) / np.linalg.norm(response)
    response[0] = 1
    return response.astype(np.float32)


def generate_mains_hum(rng: np.random.Generator, rate: int, sample_count: int) -> Array:
    """Return a hum of 50 or 60 Hz with its harmonics."""
    orders = np.arange(1, rng.integers(4, 30))[:, None]
    mains_hz = rng.choice([50, 60])
    phases = 2 * np.pi * (mains_hz * orders * np.arange(rate // 10) / rate + rng.random(orders.shape))
    amplitudes = rng.uniform(0.3, 1, orders.shape) / orders ** rng.uniform(0.3, 1.5)
    return np.resize((amplitudes * np.sin(phases)).sum(0, dtype=np.float32), sample_count)


def generate_music(rng: np.random.Generator, rate: int, sample_count: int) -> Array:
    """Return a loop of chords, whose notes are decaying harmonic tones of one pentatonic scale."""
    times = np.arange(int(rng.uniform(0.2, 0.8) * rate), dtype=np.float32) / rate
    semitones = rng.choice([0, 2, 4, 7, 9], (8, 3)) + 12 * rng.integers(3, size=(8, 3))
    pitches_hz = (rng.uniform(80, 200) * 2 ** (semitones / 12)).astype(np.float32)
    orders = np.arange(1, rng.integers(3, 9), dtype=np.float32)
    frequencies_hz = pitches_hz[..., None] * orders
    amplitudes = orders ** -np.float32(rng.uniform(0.5, 2)) * (frequencies_hz < rate / 2)
    chords = (amplitudes[..., None] * np.sin(2 * np.pi * frequencies_hz[..., None] * times)).sum((1, 2))
    return np.resize(chords * np.exp(-np.float32(rng.uniform(0, 5)) * times), sample_count)


def generate_microphone_gains(
    rng: np.random.Generator, rate: int, bin_count: int, is_band_limited: bool
) -> Array:
    """Return a frequency response [bin_count] with a tilt, resonances and, optionally, a band-pass filter."""
    frequencies = np.linspace(1, rate / 2, CONTROL_POINT_COUNT)
    gains_db = _generate_resonances_db(rng, frequencies, 5)
    tilt_db_per_octave = rng.normal(0, 1.2)
    gains_db += tilt_db_per_octave * np.log2(np.maximum(frequencies, 200) / 1000)
    if is_band_limited:
        low_cutoff_hz = rng.uniform(50, 450)
        high_cutoff_hz = 2800 * 2 ** rng.uniform(0, 1.2)
        gains_db -= 10 * np.log10(1 + (low_cutoff_hz / frequencies) ** rng.uniform(4, 12))
        gains_db -= 10 * np.log10(1 + (frequencies / high_cutoff_hz) ** rng.uniform(8, 32))
    return _interpolate_gains(gains_db, bin_count)


def generate_noise(rng: np.random.Generator, rate: int, sample_count: int) -> Array:
    """Return noise between white and brown, with random resonances and a drifting level."""
    frequencies = np.linspace(1, rate / 2, CONTROL_POINT_COUNT)
    gains_db = _generate_resonances_db(rng, frequencies, 4)
    rolloff_db_per_octave = rng.uniform(0, 7)
    corner_hz = rng.uniform(50, 400)
    gains_db -= rolloff_db_per_octave * np.log2(np.maximum(frequencies, corner_hz))
    spectrum = rng.standard_normal(NOISE_PERIOD_SAMPLES + 2, np.float32).view(np.complex64)
    spectrum *= _interpolate_gains(gains_db - gains_db.max(), len(spectrum))
    drift_db = rng.normal(0, rng.uniform(0, 4), 2 + 2 * sample_count // rate)
    noise = np.resize(np.fft.irfft(spectrum, norm="ortho"), sample_count)
    return noise * _interpolate_gains(drift_db, sample_count)


def _generate_resonances_db(rng: np.random.Generator, frequencies: Array, deviation_db: float) -> Array:
    """Return six broad peaks and dips, anywhere in the band."""
    centers = frequencies[-1] * rng.uniform(0, 1, (6, 1)) ** 1.5
    widths = (200 + centers / 4) * rng.uniform(0.4, 2, (6, 1))
    return rng.normal(0, deviation_db, 6) @ np.exp(-(((frequencies - centers) / widths) ** 2))


def _interpolate_gains(gains_db: Array, count: int) -> Array:
    """Interpolate linearly to `count` linear gains, several times faster than `np.interp`."""
    control_gains = (10 ** (gains_db / 20)).astype(np.float32)
    steps = np.linspace(0, 1, max(count // (len(control_gains) - 1), 1), endpoint=False, dtype=np.float32)
    gains = (control_gains[:-1, None] + np.diff(control_gains)[:, None] * steps).ravel()[:count]
    return np.concatenate([gains, np.full(count - len(gains), control_gains[-1])])


def apply_filter(
    samples: Array, impulse_response: Array | None, generate_gains: Callable[[int], Array] | None
) -> Array:
    """Apply an impulse response, a frequency response or both, and keep the length of `samples`.

    `generate_gains(bin_count)` returns the frequency response.
    """
    from scipy.fft import irfft, next_fast_len, rfft

    response_samples = 0 if impulse_response is None else len(impulse_response)
    fft_size = next_fast_len(len(samples) + response_samples + FILTER_PADDING_SAMPLES, real=True)
    spectrum = rfft(samples, fft_size)
    if impulse_response is not None:
        spectrum *= rfft(impulse_response, fft_size)
    if generate_gains is not None:
        spectrum *= generate_gains(len(spectrum))
    return irfft(spectrum, fft_size)[: len(samples)]


def mix_at_snr(samples: Array, noise: Array, snr_db: float) -> Array:
    """Add `noise`, of the same length as `samples`, scaled to `snr_db` below them."""
    norm_ratio = np.linalg.norm(samples) / max(float(np.linalg.norm(noise)), 1e-12)
    return samples + noise * np.float32(norm_ratio * 10 ** (-snr_db / 20))


def apply_clipping(samples: Array, rng: np.random.Generator) -> Array:
    """Apply hard or soft clipping at 1/3 to 3 standard deviations, and restore the peak."""
    scaled = samples / np.float32(max(samples.std(), 1e-12) * 3 ** rng.uniform(-1, 1))
    clipped = scaled.clip(-1, 1) if rng.random() < 0.6 else np.tanh(scaled)
    return abs(samples).max() * clipped


def apply_telephone_codec(samples: Array, rate: int, codec: str) -> Array:
    """Encode and decode `samples` with one of `CODECS`, and keep their length."""
    codec_rate = CODECS[codec] or rate
    resampled = convert_to_mono(samples, rate, codec_rate)
    file = io.BytesIO()
    soundfile.write(file, _scale_to_codec_peak(resampled), codec_rate, codec, format="WAV")
    file.seek(0)
    decoded = soundfile.read(file, len(resampled), dtype="float32")[0]
    return np.resize(convert_to_mono(decoded, codec_rate, rate), len(samples))


def apply_lossy_compression(samples: Array, rate: int, rng: np.random.Generator) -> Array:
    """Encode and decode `samples` with MP3 or Opus at a low bit rate, as in a voice memo or a VoIP call."""
    container, codec = ("MP3", "MPEG_LAYER_III") if rng.random() < 0.6 else ("OGG", "OPUS")
    resampled = convert_to_mono(_scale_to_codec_peak(samples), rate, COMPRESSION_SAMPLE_RATE)
    level = rng.uniform(0.9, 0.99)
    file = io.BytesIO()
    soundfile.write(
        file, resampled, COMPRESSION_SAMPLE_RATE, codec, format=container, compression_level=level
    )
    file.seek(0)
    decoded = soundfile.read(file, dtype="float32")[0]
    return np.resize(convert_to_mono(decoded, COMPRESSION_SAMPLE_RATE, rate), len(samples))


def _scale_to_codec_peak(samples: Array) -> Array:
    return samples * (CODEC_PEAK / abs(samples).max(initial=1e-9))
