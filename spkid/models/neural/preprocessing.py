"""Silence removal and gain normalization of the input to a neural network."""

import numpy as np

from spkid.arrays import Array
from spkid.audio.framing import split_into_disjoint_frames
from spkid.audio.vad import EnergyVad, dilate_mask

HOP_SECONDS = 0.02
HANGOVER_SECONDS = 0.4
"""This much of a pause stays on each side of an active frame. A tighter cut gives more errors."""
MIN_PEAK = 0.1
"""Below this amplitude, the energy floor of the filter bank would hide part of the speech."""
VAD = EnergyVad(range_db=35, margin_db=6, outlier_percent=0, outlier_count=4, limits_margin=False)


def remove_silence(samples: Array, rate: int) -> Array:
    """Return `samples` without long pauses. The result is empty if no frame exceeds the noise floor.

    Pauses carry no speaker information, and a network gives any two of them similar embeddings.
    """
    hop_samples = round(HOP_SECONDS * rate)
    levels_db = 10 * np.log10(split_into_disjoint_frames(samples, hop_samples).var(1) + 1e-30)
    is_audible = VAD.find_audible_frames(levels_db)
    is_active = VAD.detect_activity(levels_db, is_audible=is_audible)
    is_kept = is_audible & dilate_mask(is_active, round(HANGOVER_SECONDS / HOP_SECONDS))
    return samples if is_kept.all() else samples[is_kept.repeat(hop_samples)[: len(samples)]]


def normalize_peak(samples: Array) -> Array:
    """Amplify `samples` to a peak of `MIN_PEAK` if they are quieter than that."""
    peak = abs(samples).max()
    return samples * np.float32(MIN_PEAK / peak) if 0 < peak < MIN_PEAK else samples
