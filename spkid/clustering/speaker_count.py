"""Constraints on the number of speakers that a clustering finds."""

from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.errors import SpkidError


class SpeakerCountRange(NamedTuple):
    """Inclusive bounds on the number of speakers."""

    min_speakers: int = 1
    max_speakers: float = np.inf


def make_speaker_count_range(
    num_speakers: int | None = None, min_speakers: int | None = None, max_speakers: int | None = None
) -> SpeakerCountRange:
    """Validate an exact speaker count, or bounds on it, and return the range that they allow."""
    if num_speakers is not None and (min_speakers is not None or max_speakers is not None):
        raise SpkidError("Give num_speakers, or min_speakers and max_speakers, not both.")
    arguments = {"num_speakers": num_speakers, "min_speakers": min_speakers, "max_speakers": max_speakers}
    for name, count in arguments.items():
        if count is not None and count < 1:
            raise SpkidError(f"{name} must be at least 1, not {count}.")
    count_range = SpeakerCountRange(num_speakers or min_speakers or 1, num_speakers or max_speakers or np.inf)
    if count_range.min_speakers > count_range.max_speakers:
        raise SpkidError(f"max_speakers ({max_speakers}) must be at least min_speakers ({min_speakers}).")
    return count_range


def keep_speaker_count(labels: Array, refined_labels: Array, count_range: SpeakerCountRange) -> Array:
    """Return `refined_labels`, or `labels` if the refinement drops a speaker that `min_speakers` requires."""
    required_count = min(count_range.min_speakers, len(np.unique(labels)))
    return refined_labels if len(np.unique(refined_labels)) >= required_count else labels
