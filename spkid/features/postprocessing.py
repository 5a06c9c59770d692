"""What follows the static features: the energy VAD, deltas and CMVN.

The functions take several recordings at once, as concatenated rows and their `offsets`.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from spkid.arrays import Array
from spkid.audio.vad import EnergyVad
from spkid.features.prosody import CONTOUR_COUNT
from spkid.features.settings import FeatureSettings
from spkid.ragged_offsets import RaggedOffsets

LOG_ENERGY_PER_DB = np.log(10) / 10
VARIANCE_FLOOR = 1e-4


class ProcessedFeatures(NamedTuple):
    """The final features of the frames that the VAD keeps."""

    frames: Array
    offsets: RaggedOffsets
    source_rows: Array
    """[frames]: the row of each in the static features."""


def make_energy_vad(range_db: float = np.inf, margin_db: float = 0) -> EnergyVad:
    """Return the front end's VAD, which takes natural log energies and always keeps the loudest frame."""
    return EnergyVad(range_db, margin_db, is_inclusive=True, units_per_db=LOG_ENERGY_PER_DB)


def estimate_snr_db(log_energies: Array, offsets: RaggedOffsets) -> Array:
    """Return the ratio of the speech level to the noise floor for each recording."""
    vad = make_energy_vad()
    is_audible = vad.find_audible_frames(log_energies, offsets)
    noise_levels, speech_levels = vad.estimate_levels(log_energies, offsets, is_audible)
    return (speech_levels - noise_levels) / LOG_ENERGY_PER_DB


def compute_deltas(frames: Array, offsets: RaggedOffsets, width: int) -> Array:
    """Return the regression slope of each column over `width` frames on each side.

    The first and last frames of each recording are repeated as padding.
    """
    repeat_counts = np.ones(len(frames), np.intp)
    repeat_counts[offsets.starts] += width
    repeat_counts[offsets.ends - 1] += width
    padded = frames.repeat(repeat_counts, axis=0)
    lags = np.arange(-width, width + 1, dtype=frames.dtype)
    shifted = as_strided(padded, (len(lags), padded[2 * width :].size), padded.strides, writeable=False)
    slopes = np.einsum("l,lx->x", lags / (lags @ lags), shifted).reshape(-1, frames.shape[1])
    padding_rows = offsets.repeat_per_row(2 * width * np.arange(len(offsets.starts)))
    return slopes.take(np.arange(len(frames)) + padding_rows, axis=0)


def apply_cmvn(
    frames: Array,
    offsets: RaggedOffsets,
    normalizes_variance: bool,
    window_frames: int | None,
    kept_mean_fraction: Array | float = 0,
) -> Array:
    """Normalize the mean, and optionally the variance, of each column of `frames`.

    The statistics are those of the utterance, or of `window_frames` centered on each frame.
    `kept_mean_fraction` is the part of each column's mean that stays.
    """
    means = offsets.compute_means(frames)
    normalized = frames - offsets.repeat_per_row(means)  # Centered first, so float32 keeps the variance.
    kept_means = offsets.repeat_per_row(kept_mean_fraction * means)
    variances = None
    if window_frames is None:
        if normalizes_variance:
            variances = offsets.compute_means(np.square(normalized))
        normalized += kept_means
    else:
        local_means = _compute_sliding_means(normalized, offsets, window_frames)
        if normalizes_variance:
            mean_squares = _compute_sliding_means(np.square(normalized), offsets, window_frames)
            variances = mean_squares - np.square(local_means)
        normalized += kept_means - (1 - kept_mean_fraction) * local_means
    if variances is not None:
        deviations = np.sqrt(np.maximum(variances, VARIANCE_FLOOR))
        normalized /= deviations if window_frames else offsets.repeat_per_row(deviations)
    return normalized


def _compute_sliding_means(frames: Array, offsets: RaggedOffsets, window_frames: int) -> Array:
    """Return the mean of a window around each frame. The window is shifted to stay inside the recording."""
    cumulative_sums = np.zeros((len(frames) + 1, frames.shape[1]))
    np.cumsum(frames, axis=0, out=cumulative_sums[1:])
    widths = np.minimum(offsets.lengths, window_frames).repeat(offsets.lengths)
    min_starts = offsets.starts.repeat(offsets.lengths)
    max_starts = offsets.ends.repeat(offsets.lengths) - widths
    starts = (np.arange(len(frames)) - window_frames // 2).clip(min_starts, max_starts)
    window_sums = cumulative_sums[starts + widths] - cumulative_sums[starts]
    return (window_sums / widths[:, None]).astype(frames.dtype)


def postprocess_features(
    static_features: Array, offsets: RaggedOffsets, settings: FeatureSettings
) -> ProcessedFeatures:
    """Apply deltas, the VAD and CMVN to `static_features` [frames, coefficients], log energy first."""
    source_rows = np.arange(len(static_features))
    vad = None if settings.vad is None else make_energy_vad(settings.vad, settings.vad_margin)
    if vad:
        # Digital silence is removed first, so that it affects neither the thresholds nor the deltas.
        is_audible = vad.find_audible_frames(static_features[:, 0], offsets)
        if not is_audible.all():
            static_features = static_features.compress(is_audible, axis=0)
            offsets = offsets.apply_mask(is_audible)
            source_rows = source_rows[is_audible]

    derivatives = [static_features]
    for _ in range(settings.deltas):
        derivatives.append(compute_deltas(derivatives[-1], offsets, settings.delta_width))
    if settings.energy == "none":
        derivatives[0] = static_features[:, 1:]
    frames = np.concatenate(derivatives, axis=1)

    if vad:
        is_speech = vad.detect_activity(static_features[:, 0], offsets)
        frames = frames.compress(is_speech, axis=0)
        offsets = offsets.apply_mask(is_speech)
        source_rows = source_rows[is_speech]

    if settings.normalise != "none":
        frames = _normalize_features(frames, offsets, settings, static_dimension=derivatives[0].shape[1])
    elif settings.energy == "relative":
        frames[:, 0] -= offsets.repeat_per_row(offsets.compute_means(frames[:, 0]))
    return ProcessedFeatures(frames, offsets, source_rows)


def _normalize_features(
    frames: Array, offsets: RaggedOffsets, settings: FeatureSettings, static_dimension: int
) -> Array:
    window_frames = None if settings.sliding is None else max(round(settings.sliding / settings.hop), 2)
    first_cepstrum = 0 if settings.energy == "none" else 1
    kept_mean_fraction = np.zeros(frames.shape[1], np.float32)
    kept_mean_fraction[first_cepstrum:static_dimension] = settings.keep_mean
    normalizes_variance = settings.normalise == "variance"
    normalized = apply_cmvn(frames, offsets, normalizes_variance, window_frames, kept_mean_fraction)
    if settings.prosody != "none":
        # The channel does not shift the contours, and the mean pitch is their most useful statistic.
        contour_columns = slice(static_dimension - CONTOUR_COUNT, static_dimension)
        normalized[:, contour_columns] = frames[:, contour_columns]
    return normalized
