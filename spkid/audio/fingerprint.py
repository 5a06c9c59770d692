"""Detection of near-duplicate recordings: one recording after a codec, resampling or a change of gain.

The fingerprint is the fine structure of a long spectrum, which is random for each recording: two utterances
of one word by one speaker do not share it. It is invariant to delay, and a codec preserves it where speech is
strong. One matrix product of fingerprints finds the candidate pairs, and their waveforms then decide.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from spkid.arrays import Array, normalize_length

FINGERPRINT_SECONDS = 2
BIN_WIDTH_HZ = 2
SMOOTHING_BINS = 7
STRONG_BAND_HZ = (100, 1000)
TELEPHONE_BAND_HZ = (100, 3400)
MAX_RIPPLE_NEPERS = 1.0
"""It limits the weight of the few peaks of a steady tone or a hum."""
MIN_RMS_RIPPLE_NEPERS = 0.25
"""A click or a pure tone has less, which is too little to tell one from another."""
MIN_FINGERPRINT_SIMILARITY = 0.45
"""The dot product of two fingerprints. Different recordings of a speaker seldom exceed 0.35."""

COMPARISON_SAMPLE_RATE = 8000
MIN_CORRELATION = 0.8
"""A noise that two recordings share reaches this only if it is 6 dB above their speech."""
MIN_WHITENED_CORRELATION = 0.4
MIN_WORD_WHITENED_CORRELATION = 0.6
"""Two utterances of a word can agree in their strong partials, but not after spectral whitening."""
WHITENING_WIDTH_HZ = 30
MAX_WORD_SECONDS = 1.0
ACTIVE_RANGE_DB = 20


def compute_fingerprints(recordings: Iterable[Array], rate: int) -> Array:
    """Return a unit vector, or zeros for a featureless signal, for each of `recordings`.

    Each is up to `FINGERPRINT_SECONDS` of samples at `rate` Hz.
    """
    fft_size = round(rate / BIN_WIDTH_HZ)
    spectra = np.fft.rfft(
        np.stack([_fold_samples(samples, fft_size) for samples in recordings]), norm="ortho"
    )
    low_hz, high_hz = STRONG_BAND_HZ
    log_magnitudes = np.log(abs(spectra[:, low_hz // BIN_WIDTH_HZ : high_hz // BIN_WIDTH_HZ]) + 1e-12)
    bin_count = log_magnitudes.shape[1] - SMOOTHING_BINS + 1
    shifted = [log_magnitudes[:, shift : shift + bin_count] for shift in range(SMOOTHING_BINS)]
    ripples = shifted[SMOOTHING_BINS // 2] - np.mean(shifted, axis=0)
    ripples = ripples.clip(-MAX_RIPPLE_NEPERS, MAX_RIPPLE_NEPERS)
    ripples -= ripples.mean(1, keepdims=True)
    is_distinctive = np.square(ripples).mean(1, keepdims=True) > MIN_RMS_RIPPLE_NEPERS**2
    return normalize_length(ripples) * is_distinctive


def _fold_samples(samples: Array, fft_size: int) -> Array:
    """Window `samples` and alias them in time, so that a shorter FFT gives every few bins."""
    padded = np.zeros(-(-len(samples) // fft_size) * fft_size, np.float32)
    np.multiply(samples, _build_window(len(samples)), out=padded[: len(samples)])
    return padded.reshape(-1, fft_size).sum(0)


@lru_cache(maxsize=8)
def _build_window(sample_count: int) -> Array:
    return np.hanning(sample_count).astype(np.float32)


def is_same_recording(samples: Array, other_samples: Array) -> bool:
    """Return whether two signals at `COMPARISON_SAMPLE_RATE` are one recording, at any delay and phase."""
    fft_size = 1 << (len(samples) + len(other_samples)).bit_length()
    spectrum = np.fft.rfft(samples, fft_size, norm="ortho")
    other_spectrum = np.fft.rfft(other_samples, fft_size, norm="ortho")
    if _compute_peak_correlation(spectrum, other_spectrum, STRONG_BAND_HZ) <= MIN_CORRELATION:
        return False
    is_word = _compute_active_seconds(samples) < MAX_WORD_SECONDS
    threshold = MIN_WORD_WHITENED_CORRELATION if is_word else MIN_WHITENED_CORRELATION
    whitened = _whiten_spectrum(spectrum)
    other_whitened = _whiten_spectrum(other_spectrum)
    return _compute_peak_correlation(whitened, other_whitened, TELEPHONE_BAND_HZ) > threshold


def _compute_peak_correlation(spectrum: Array, other_spectrum: Array, band_hz: tuple[int, int]) -> float:
    """Return the normalized cross-correlation of two signals within a band, at the best delay and phase."""
    fft_size = 2 * (len(spectrum) - 1)
    bins = slice(*(edge_hz * fft_size // COMPARISON_SAMPLE_RATE for edge_hz in band_hz))
    peak = abs(np.fft.ifft(spectrum[bins] * other_spectrum[bins].conj(), fft_size, norm="forward")).max()
    return float(peak / max(np.linalg.norm(spectrum[bins]) * np.linalg.norm(other_spectrum[bins]), 1e-30))


def _whiten_spectrum(spectrum: Array) -> Array:
    width_bins = max(2 * WHITENING_WIDTH_HZ * len(spectrum) // COMPARISON_SAMPLE_RATE, 1)
    local_powers = np.convolve(np.square(abs(spectrum)), np.ones(width_bins, np.float32), "same")
    return spectrum / np.sqrt(local_powers + 1e-30)


def _compute_active_seconds(samples: Array) -> float:
    hop_samples = COMPARISON_SAMPLE_RATE // 50
    energies = np.add.reduceat(np.square(samples), np.arange(0, len(samples), hop_samples))
    is_active = energies > energies.max() * 10 ** (-ACTIVE_RANGE_DB / 10)
    return float(is_active.sum() * hop_samples / COMPARISON_SAMPLE_RATE)
