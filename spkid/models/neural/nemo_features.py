"""The log mel spectrogram of NeMo's `AudioToMelSpectrogramPreprocessor`, as its speaker models set it."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spkid.arrays import Array, make_batch_slices
from spkid.models.neural.filter_bank import FRAME_BATCH_SIZE, HOP_SECONDS, PREEMPHASIS

MIN_FFT_SIZE = 512
LOG_GUARD = 2.0**-24
"""Added to each mel energy."""
STD_GUARD = 1e-5
"""Added to each mel bin's standard deviation."""
SLANEY_BREAK_HZ = 1000
SLANEY_BREAK_MEL = 15
SLANEY_LOG_STEP = np.log(6.4) / 27
"""Slaney's mel scale is linear up to the break, and then logarithmic, with this step for each mel."""


def compute_nemo_features(samples: Array, rate: int, filter_count: int, window_ms: int) -> Array:
    """Return the log mel energies [frames, filter_count], standardized over time in each bin.

    A frame is centered on each hop, and the signal is reflected at its ends.
    """
    window, filters = _build_tables(rate, filter_count, window_ms)
    hop_samples = int(HOP_SECONDS * rate)
    emphasized = np.pad(samples, (0, max(hop_samples - len(samples), 0)))  # A variance needs two frames.
    emphasized[1:] -= PREEMPHASIS * emphasized[:-1]
    padded = np.pad(emphasized, len(window) // 2, "reflect")
    frames = sliding_window_view(padded, len(window))[::hop_samples]
    energies = np.empty((len(frames), filter_count))
    for batch in make_batch_slices(len(frames), FRAME_BATCH_SIZE):
        energies[batch] = abs(np.fft.rfft(frames[batch] * window)) ** 2 @ filters
    features = np.log(energies + LOG_GUARD)
    return ((features - features.mean(0)) / (features.std(0, ddof=1) + STD_GUARD)).astype(np.float32)


def _convert_mels_to_hz(mels: Array) -> Array:
    linear_hz = mels * SLANEY_BREAK_HZ / SLANEY_BREAK_MEL
    logarithmic_hz = SLANEY_BREAK_HZ * np.exp(SLANEY_LOG_STEP * (mels - SLANEY_BREAK_MEL))
    return np.where(mels < SLANEY_BREAK_MEL, linear_hz, logarithmic_hz)


@cache
def _build_tables(rate: int, filter_count: int, window_ms: int) -> tuple[Array, Array]:
    """Return the Hann window, zero-padded to the FFT size, and the unit-area filters [bins, filters]."""
    window_samples = window_ms * rate // 1000
    fft_size = max(1 << (window_samples - 1).bit_length(), MIN_FFT_SIZE)
    padding = fft_size - window_samples
    window = np.pad(np.hanning(window_samples), (padding // 2, padding - padding // 2))
    nyquist_mel = SLANEY_BREAK_MEL + np.log(rate / 2 / SLANEY_BREAK_HZ) / SLANEY_LOG_STEP
    edges_hz = _convert_mels_to_hz(np.linspace(0, nyquist_mel, filter_count + 2))
    bins_hz = np.fft.rfftfreq(fft_size, 1 / rate)
    filters = [
        np.interp(bins_hz, (low, center, high), (0, 2 / (high - low), 0))
        for low, center, high in sliding_window_view(edges_hz, 3)
    ]
    return window.astype(np.float32), np.array(filters, np.float32).T
