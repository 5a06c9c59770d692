"""Kaldi's log mel filter bank (fbank), with its default options and no dither."""

from functools import cache

import numpy as np

from spkid.arrays import Array, make_batch_slices
from spkid.audio.framing import split_into_frames

WINDOW_SECONDS = 0.025
HOP_SECONDS = 0.01
PREEMPHASIS = 0.97
LOW_CUTOFF_HZ = 20
ENERGY_FLOOR = np.finfo(np.float32).eps
FRAME_BATCH_SIZE = 256
"""A batch fits the CPU cache."""


def compute_fbank(samples: Array, rate: int, filter_count: int, window_type: str = "povey") -> Array:
    """Return the log mel energies [frames, filter_count]. `window_type` is `povey` or `hamming`.

    Only whole frames are used, as with Kaldi's `snip_edges`, but shorter audio is padded to one frame.
    """
    window, filters = build_tables(rate, filter_count, window_type)
    window_samples = len(window)
    hop_samples = int(HOP_SECONDS * rate)
    samples = np.pad(samples, (0, max(window_samples - len(samples), 0)))
    frame_count = (len(samples) - window_samples) // hop_samples + 1
    # Pre-emphasis is linear, so it is applied once to the signal, and each frame's mean is removed after it.
    (raw_frames,) = split_into_frames([samples], window_samples, hop_samples)
    (emphasized_frames,) = split_into_frames([samples], window_samples, hop_samples, PREEMPHASIS)

    energies = np.empty((frame_count, filter_count), np.float32)
    buffer = np.zeros((FRAME_BATCH_SIZE, 2 * len(filters) - 2), np.float32)
    for batch in make_batch_slices(frame_count, FRAME_BATCH_SIZE):
        frames = buffer[: batch.stop - batch.start]
        dc_offsets = (1 - PREEMPHASIS) * raw_frames[batch].mean(1)
        np.subtract(emphasized_frames[batch], dc_offsets[:, None], out=frames[:, :window_samples])
        frames[:, 0] = (1 - PREEMPHASIS) * raw_frames[batch, 0] - dc_offsets
        frames[:, :window_samples] *= window
        squares = np.square(np.fft.rfft(frames, norm="ortho").view(np.float32))  # A norm keeps it float32.
        energies[batch] = (squares[:, ::2] + squares[:, 1::2]) @ filters
    np.maximum(energies, ENERGY_FLOOR, out=energies)
    return np.log(energies, out=energies)


@cache
def build_tables(rate: int, filter_count: int, window_type: str) -> tuple[Array, Array]:
    """Return the window, and the filters [bins, filters] scaled for an orthonormal FFT."""
    window_samples = int(WINDOW_SECONDS * rate)
    fft_size = 1 << (window_samples - 1).bit_length()
    mels = np.log1p(np.r_[LOW_CUTOFF_HZ, np.fft.rfftfreq(fft_size, 1 / rate)] / 700)
    edges, spacing = np.linspace(mels[0], mels[-1], filter_count + 2, retstep=True)
    filters = np.maximum(1 - abs(mels[1:, None] - edges[1:-1]) / spacing, 0)
    window = np.hamming(window_samples) if window_type == "hamming" else np.hanning(window_samples) ** 0.85
    return window.astype(np.float32), (fft_size * filters).astype(np.float32)
