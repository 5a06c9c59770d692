"""Pitch, voicing and duration contours. The pitch is estimated by autocorrelation, after Boersma (1993)."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spkid.arrays import Array, make_batch_slices
from spkid.features.cepstra import CepstralTables, compute_cepstra
from spkid.features.settings import FeatureSettings

CONTOUR_COUNT = 3
SAMPLE_RATE = 4000
WINDOW_SAMPLES = 184
"""Nearly three periods of the lowest pitch."""
FFT_SIZE = 256
"""It leaves room for the lag of the lowest pitch."""
LOG_PITCH_CANDIDATES = np.linspace(np.log(60), np.log(450), 128, dtype=np.float32)
LOW_PASS_HZ = 900
HIGH_PASS_HZ = 40
OCTAVE_COST = 0.04
"""Twice the period correlates as well as the period, so a candidate loses this much per octave down."""
VOICING_THRESHOLD = 0.6
VOICED_RANGE_DB = 30
DEFAULT_PITCH_HZ = 150
"""The origin of the log pitch, and the pitch of a recording that has no voiced frame."""
FRAME_BATCH_SIZE = 512
"""A batch fits the CPU cache."""


class PitchTrack(NamedTuple):
    """Each array has a value for each frame."""

    log_pitch: Array
    voicing: Array
    """The normalized autocorrelation at the pitch lag, from 0 to 1."""
    is_voiced: Array


def compute_prosodic_features(
    blocks: Iterable[Array], settings: FeatureSettings, tables: CepstralTables
) -> Array:
    """Return the cepstra, or only their energy, followed by the contours. `blocks` are read once."""
    import soxr

    resampler = soxr.ResampleStream(settings.sample_rate, SAMPLE_RATE, 1, quality="LQ")
    downsampled_blocks = []

    def iterate_and_downsample() -> Iterator[Array]:
        for block in blocks:
            downsampled_blocks.append(resampler.resample_chunk(np.ascontiguousarray(block, np.float32)))
            yield block
        downsampled_blocks.append(resampler.resample_chunk(np.empty(0, np.float32), last=True))

    cepstra = compute_cepstra([iterate_and_downsample()], settings, tables)[0]
    center_samples = np.arange(len(cepstra)) * settings.hop_samples + settings.window_samples / 2
    contours = compute_contours(np.concatenate(downsampled_blocks), center_samples / settings.sample_rate)
    return np.hstack([cepstra if settings.prosody == "appended" else cepstra[:, :1], contours])


def compute_contours(samples: Array, times: Array) -> Array:
    """Return the log pitch, the voicing and the log duration [times, 3] of `samples` at `SAMPLE_RATE`.

    The pitch is interpolated across unvoiced runs. The duration is the length in frames of the voiced or
    unvoiced run, interpolated between the centers of the runs so that it has a slope.
    """
    log_pitch, voicing, is_voiced = estimate_pitch(samples, times)
    frame_indices = np.arange(len(times))
    if is_voiced.any():
        log_pitch = np.interp(frame_indices, frame_indices[is_voiced], log_pitch[is_voiced])
    else:
        log_pitch[:] = np.log(DEFAULT_PITCH_HZ)
    boundaries = np.concatenate([[0], np.flatnonzero(np.diff(is_voiced)) + 1, [len(times)]])
    run_centers = (boundaries[:-1] + boundaries[1:] - 1) / 2
    log_duration = np.interp(frame_indices, run_centers, np.log(np.diff(boundaries)))
    return np.column_stack([log_pitch - np.log(DEFAULT_PITCH_HZ), voicing, log_duration]).astype(np.float32)


def estimate_pitch(samples: Array, times: Array) -> PitchTrack:
    """Estimate the pitch of `samples`, at `SAMPLE_RATE`, in windows centered on `times` in seconds."""
    window, transform = _build_tables()
    starts = np.rint(times * SAMPLE_RATE).astype(np.intp)
    padded = np.pad(samples, (WINDOW_SAMPLES // 2, max(starts[-1] - len(samples), 0) + WINDOW_SAMPLES))
    log_pitch, voicing, energies = np.empty((3, len(times)), np.float32)
    for batch in make_batch_slices(len(times), FRAME_BATCH_SIZE):
        frames = sliding_window_view(padded, WINDOW_SAMPLES)[starts[batch]]
        frames -= frames.mean(1, keepdims=True)
        spectra = np.fft.rfft(frames * window, FFT_SIZE, norm="ortho")
        autocorrelation = (np.square(spectra.real) + np.square(spectra.imag)) @ transform
        energies[batch] = autocorrelation[:, 0]
        log_pitch[batch], voicing[batch] = _select_candidates(autocorrelation)
    is_loud = energies > np.quantile(energies, 0.95) * 10 ** (-VOICED_RANGE_DB / 10)
    is_voiced = (voicing > VOICING_THRESHOLD) & is_loud
    return PitchTrack(_apply_median_filter(log_pitch), voicing, _apply_median_filter(is_voiced))


@cache
def _build_tables() -> tuple[Array, Array]:
    """Return the window, and the matrix from a power spectrum to the autocorrelation at lag 0 and at the
    lag of each candidate."""
    window = np.hanning(WINDOW_SAMPLES + 2)[1:-1]
    frequencies = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
    cosines = np.cos(2 * np.pi * np.outer(frequencies, np.append(0, np.exp(-LOG_PITCH_CANDIDATES))))
    cosines[0] /= 2
    window_autocorrelation = np.square(abs(np.fft.rfft(window, FFT_SIZE))) @ cosines
    passband = 1 / (1 + (frequencies / LOW_PASS_HZ) ** 6) * (frequencies > HIGH_PASS_HZ)
    transform = passband[:, None] * cosines / window_autocorrelation
    return window.astype(np.float32), transform.astype(np.float32)


def _select_candidates(autocorrelation: Array) -> tuple[Array, Array]:
    """Return the log pitch and the voicing of each frame's best peak, refined by parabolic interpolation."""
    octave_bonuses = (OCTAVE_COST * LOG_PITCH_CANDIDATES / np.log(2)).astype(np.float32)
    scores = autocorrelation[:, 1:] / np.maximum(autocorrelation[:, :1], 1e-20) + octave_bonuses
    is_peak = (scores[:, 1:-1] > scores[:, :-2]) & (scores[:, 1:-1] >= scores[:, 2:])
    rows = np.arange(len(scores))
    peak_indices = (scores[:, 1:-1] * is_peak).argmax(1) + 1
    left_scores = scores[rows, peak_indices - 1]
    peak_scores = scores[rows, peak_indices]
    right_scores = scores[rows, peak_indices + 1]
    curvatures = np.minimum(2 * (left_scores + right_scores - 2 * peak_scores), -1e-9)
    shifts = ((left_scores - right_scores) / curvatures).clip(-0.5, 0.5)
    candidate_spacing = LOG_PITCH_CANDIDATES[1] - LOG_PITCH_CANDIDATES[0]
    log_pitch = LOG_PITCH_CANDIDATES[peak_indices] + shifts * candidate_spacing
    voicing = (peak_scores - octave_bonuses[peak_indices]) * is_peak[rows, peak_indices - 1]
    return log_pitch, voicing.clip(0, 1)


def _apply_median_filter(values: Array) -> Array:
    """Return the running median of five frames, which removes short octave jumps."""
    return np.sort(sliding_window_view(np.pad(values, 2, "edge"), 5))[:, 2]
