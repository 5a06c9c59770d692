"""Perceptual linear prediction (Hermansky, 1990), on mel filters as in HTK and Kaldi."""

import numpy as np

from spkid.arrays import Array
from spkid.features.settings import FeatureSettings

MEL_BREAK_HZ = 700


def _convert_to_mel(frequencies: Array) -> Array:
    return np.log1p(frequencies / MEL_BREAK_HZ)


def build_loudness_filter_bank(settings: FeatureSettings) -> Array:
    """Return triangular mel filters [filters, bins], weighted by the equal-loudness curve."""
    low_mel, high_mel = _convert_to_mel(np.array([settings.low, settings.upper_edge_hz]))
    edges, spacing = np.linspace(low_mel, high_mel, settings.filters + 2, retstep=True)
    center_mels = edges[1:-1, None]
    bin_mels = _convert_to_mel(np.fft.rfftfreq(settings.fft_size, 1 / settings.sample_rate))
    squared_hz = np.square(MEL_BREAK_HZ * np.expm1(center_mels))
    loudness = np.square(squared_hz / (squared_hz + 1.6e5)) * (squared_hz + 1.44e6) / (squared_hz + 9.61e6)
    return loudness * np.maximum(1 - abs(bin_mels - center_mels) / spacing, 0)


def build_autocorrelation_transform(settings: FeatureSettings) -> Array:
    """Return the inverse DFT [cepstra, filters] of the bands, with the outer two duplicated at the ends."""
    bands = np.pad(np.eye(settings.filters), ((1, 1), (0, 0)), mode="edge")
    return np.fft.irfft(bands, axis=0)[: settings.cepstra]


def compute_plp_cepstra(energies: Array, transform: Array, lifter: int) -> Array:
    """Return the cepstra [frames, cepstra], log energy first.

    `energies` [frames, filters + 1] are those of the filters and of the frame. `transform` is from
    `build_autocorrelation_transform`.
    """
    lpc = _run_levinson_durbin(transform.astype(np.float64) @ np.cbrt(energies[:, :-1]).T)
    scaled_cepstra = np.zeros_like(lpc)  # The recursion is simplest for n × c[n].
    for n in range(1, len(lpc)):
        scaled_cepstra[n] = -n * lpc[n] - np.einsum("kt,kt->t", scaled_cepstra[1:n], lpc[n - 1 : 0 : -1])
    orders = np.arange(1, len(lpc))
    weights = (1 + lifter / 2 * np.sin(np.pi * orders / max(lifter, 1))) / orders
    return np.column_stack([np.log(energies[:, -1]), scaled_cepstra[1:].T * weights]).astype(np.float32)


def _run_levinson_durbin(autocorrelation: Array) -> Array:
    """Return the LPC coefficients a, with a[0] = 1. Both arrays are [order + 1, frames]."""
    lpc = np.zeros_like(autocorrelation)
    lpc[0] = 1
    prediction_error = autocorrelation[0].copy()
    for order in range(1, len(autocorrelation)):
        reflection = -np.einsum("kt,kt->t", lpc[:order], autocorrelation[order:0:-1]) / prediction_error
        lpc[1 : order + 1] += reflection * lpc[order - 1 :: -1]
        prediction_error *= 1 - np.square(reflection)
    return lpc
