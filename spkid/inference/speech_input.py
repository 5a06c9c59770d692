"""Either side of a trial, which is audio or a saved embedding."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from spkid.arrays import Array
from spkid.inference.audio_checks import check_enrollment_bandwidth, load_recordings
from spkid.inference.enrollment import EnrollmentFeatures, extract_enrollment_features
from spkid.inference.model import Model
from spkid.inference.recording import Audio, Channel, Recording
from spkid.inference.saved_embeddings import (
    Embedding,
    LoadedSpeech,
    convert_to_enrollment_features,
)

Speech = Audio | Embedding | Array
"""An array is the vector of an `Embedding`."""


def load_speech(
    model: Model,
    sources: Sequence[Speech],
    text: str | Sequence[str] = "",
    channel: Channel = None,
    is_enrollment: bool = False,
) -> list[LoadedSpeech]:
    """Return `sources` in their order, with the audio loaded by `load_recordings`."""
    items = [Embedding(source) if isinstance(source, np.ndarray) else source for source in sources]
    audio = [item for item in items if not isinstance(item, Embedding)]
    recordings = iter(load_recordings(model, audio, text, channel, is_enrollment) if audio else [])
    return [item if isinstance(item, Embedding) else next(recordings) for item in items]


def select_recordings(items: Sequence[LoadedSpeech]) -> list[Recording]:
    """Return those of `items` that are audio."""
    return [item for item in items if isinstance(item, Recording)]


def extract_features(model: Model, items: Sequence[LoadedSpeech]) -> EnrollmentFeatures:
    """Check `items` as an enrollment, and return their features in their order."""
    recordings = select_recordings(items)
    if recordings:
        check_enrollment_bandwidth(model, recordings)
    if len(recordings) == len(items):
        return extract_enrollment_features(model, recordings)
    if not recordings:
        return convert_to_enrollment_features(model, [item for item in items if isinstance(item, Embedding)])
    return reduce(EnrollmentFeatures.concatenate_with, (extract_features(model, [item]) for item in items))
