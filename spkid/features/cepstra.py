"""MFCC, LFCC and PLP cepstra of streams of samples."""

import threading
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.audio.framing import split_into_frames
from spkid.features import plp
from spkid.features.settings import FeatureSettings
from spkid.ragged_offsets import RaggedOffsets

FRAME_BATCH_SIZE = 512
FILTERS_PER_BAND = 8
ENERGY_FLOOR = np.float32(np.finfo(np.float64).eps)
"""Replaces the energy of digital silence, as in python_speech_features."""


class CepstralTables(NamedTuple):
    """The matrices of a front end. A model file stores them under these names."""

    filters: Array
    """[bins, filters]: from a power spectrum to the filter bank energies."""
    bands: Array
    """[bands, 4]: a range of filters and a range of bins. `filters` is zero outside these blocks."""
    transform: Array
    """[filters + 1, cepstra]: from the log energies of the filters and the frame to the log energy and the
    liftered cepstra. For PLP it is the transform to the autocorrelation instead."""


def build_cepstral_tables(settings: FeatureSettings) -> CepstralTables:
    """Build the filter bank and the cepstral transform for `settings`."""
    filter_bank = _build_filter_bank(settings)
    transform = (
        plp.build_autocorrelation_transform(settings) if settings.kind == "plp" else _build_dct(settings)
    )
    bands = []
    band_count = -(-settings.filters // FILTERS_PER_BAND)
    for filter_indices in np.array_split(np.arange(settings.filters), band_count):
        is_bin_used = filter_bank[filter_indices].any(0)
        bins = np.flatnonzero(is_bin_used) if is_bin_used.any() else [0]
        bands.append((filter_indices[0], filter_indices[-1] + 1, bins[0], bins[-1] + 1))
    filters = filter_bank.T.astype(np.float32, order="C")
    return CepstralTables(filters, np.array(bands), transform.astype(np.float32))


def _build_filter_bank(settings: FeatureSettings) -> Array:
    """Return the filters [filters, bins]."""
    from python_speech_features import get_filterbanks

    rate = settings.sample_rate
    if settings.kind == "plp":
        return plp.build_loudness_filter_bank(settings)
    if settings.kind == "mfcc":
        return get_filterbanks(
            settings.filters, settings.fft_size, rate, settings.low, settings.upper_edge_hz
        )
    frequencies = np.r_[settings.low, settings.upper_edge_hz, np.fft.rfftfreq(settings.fft_size, 1 / rate)]
    warped = np.log1p(frequencies / settings.knee) if settings.knee else frequencies
    edges, spacing = np.linspace(warped[0], warped[1], settings.filters + 2, retstep=True)
    return np.maximum(1 - abs(warped[2:] - edges[1:-1, None]) / spacing, 0)


def _build_dct(settings: FeatureSettings) -> Array:
    """Return the liftered DCT, in which the frame's log energy replaces C0."""
    from python_speech_features import lifter

    filter_count = settings.filters
    cosines = np.cos(
        np.pi / filter_count * np.outer(np.arange(filter_count) + 0.5, np.arange(settings.cepstra))
    )
    transform = np.zeros((filter_count + 1, settings.cepstra))
    transform[:filter_count, 1:] = lifter(np.sqrt(2 / filter_count) * cosines, settings.lifter)[:, 1:]
    transform[filter_count, 0] = 1
    return transform


def compute_cepstra(
    recordings: Iterable[Iterable[Array]], settings: FeatureSettings, tables: CepstralTables
) -> tuple[Array, RaggedOffsets]:
    """Return the cepstra [frames, cepstra], log energy first, and the frames of each recording.

    Each of `recordings` is a stream of sample blocks at `settings.sample_rate`.
    """
    frame_counts = []

    def iterate_frames() -> Iterator[Array]:
        for blocks in recordings:
            frame_counts.append(0)
            for frames in split_into_frames(
                blocks,
                settings.window_samples,
                settings.hop_samples,
                settings.preemphasis,
                settings.remove_dc,
            ):
                frame_counts[-1] += len(frames)
                yield frames

    frame_buffer, spectrum_buffer = _fft_buffers.get_buffers(settings.window_samples, settings.fft_size)
    cepstra = []
    for frames in _batch_frames(iterate_frames(), frame_buffer):
        energies = _compute_energies(frames, spectrum_buffer[: len(frames)], settings, tables)
        if settings.kind == "plp":
            cepstra.append(plp.compute_plp_cepstra(energies, tables.transform, settings.lifter))
        else:
            cepstra.append(np.log(energies, out=energies) @ tables.transform)
    return np.concatenate(cepstra), RaggedOffsets(frame_counts)


class _FftBuffers(threading.local):
    """Each thread's buffers. New ones for every utterance would never be in the CPU cache."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int], tuple[Array, Array]] = {}

    def get_buffers(self, window_samples: int, fft_size: int) -> tuple[Array, Array]:
        """Return buffers for frames and spectra. The frames' columns after `window_samples` stay zero."""
        key = window_samples, fft_size
        if key not in self._buffers:
            frames = np.zeros((FRAME_BATCH_SIZE, fft_size), np.float32)
            spectra = np.empty((FRAME_BATCH_SIZE, fft_size // 2 + 1), np.complex64)
            self._buffers[key] = frames, spectra
        return self._buffers[key]


_fft_buffers = _FftBuffers()


def _batch_frames(frame_arrays: Iterable[Array], buffer: Array) -> Iterator[Array]:
    """Copy frames of any recordings into the rows of `buffer`, and yield it whenever it is full."""
    row_count = 0
    for frames in frame_arrays:
        while len(frames):
            copy_count = min(len(frames), len(buffer) - row_count)
            buffer[row_count : row_count + copy_count, : frames.shape[1]] = frames[:copy_count]
            frames = frames[copy_count:]
            row_count += copy_count
            if row_count == len(buffer):
                yield buffer
                row_count = 0
    if row_count:
        yield buffer[:row_count]


@cache
def _build_weights(window_samples: int, fft_size: int) -> tuple[Array, Array, Array]:
    """Return the window, and the weights that give a frame's mean and a spectrum's sum."""
    window = np.hamming(window_samples).astype(np.float32)
    mean_weights = np.full((window_samples, 1), 1 / window_samples, np.float32)
    sum_weights = np.ones(fft_size // 2 + 1, np.float32)
    return window, mean_weights, sum_weights


def _compute_energies(
    frames: Array, spectrum_buffer: Array, settings: FeatureSettings, tables: CepstralTables
) -> Array:
    """Return the energies [frames, filters + 1] of each filter and of the frame. This overwrites `frames`."""
    window, mean_weights, sum_weights = _build_weights(settings.window_samples, settings.fft_size)
    samples = frames[:, : len(window)]
    with np.errstate():  # It restores the buffer size.
        np.setbufsize(16)  # NumPy would copy these rows into a buffer, which doubles the time.
        if settings.remove_dc:
            samples -= samples @ mean_weights
        samples *= window
    # With a norm, NumPy keeps float32, which is six times faster.
    squares = np.fft.rfft(frames, norm="ortho", out=spectrum_buffer).view(np.float32)
    np.square(squares, out=squares)
    powers = squares[:, ::2] + squares[:, 1::2]
    energies = np.empty((len(frames), settings.filters + 1), np.float32)
    for first_filter, end_filter, first_bin, end_bin in tables.bands.tolist():
        band_filters = tables.filters[first_bin:end_bin, first_filter:end_filter]
        np.matmul(powers[:, first_bin:end_bin], band_filters, out=energies[:, first_filter:end_filter])
    frame_energies = powers @ sum_weights
    energies[:, -1] = frame_energies
    if settings.floor is not None:
        energies += frame_energies[:, None] * np.float32(10 ** (-settings.floor / 10))
    return np.maximum(energies, ENERGY_FLOOR, out=energies)
