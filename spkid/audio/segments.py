"""Segmentation of speech into short segments that each probably hold one speaker."""

import math

import numpy as np

from spkid.arrays import Array


def split_at_pauses(frame_indices: Array, energies: Array, segment_frames: float) -> list[Array]:
    """Split `frame_indices` into segments of about `segment_frames` frames.

    Each boundary moves to the nearby minimum of `energies`, which has a value for each frame of the
    recording, because a speaker change is most likely at a pause.
    """
    segment_count = math.ceil(len(frame_indices) / segment_frames)
    segment_length = len(frame_indices) / segment_count
    search_offsets = np.arange(-(segment_length // 3), segment_length // 3 + 1)
    candidates = (segment_length * np.arange(1, segment_count)[:, None] + search_offsets).astype(int)
    return np.split(frame_indices, [row[energies[frame_indices[row]].argmin()] for row in candidates])
