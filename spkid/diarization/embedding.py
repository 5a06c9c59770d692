"""The embedding extractors. Each returns length-normalized embeddings [segments, dimension]."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import batched, chain
from typing import Any, Protocol

import numpy as np

from spkid.arrays import Array, make_batch_slices, normalize_length
from spkid.audio.waveform import Waveform
from spkid.diarization.vad_segmentation import UniformSegmentation
from spkid.inference.recording import Recording
from spkid.inference.system_steps import extract_embeddings, get_batch_size
from spkid.models.gmm.adaptation import map_adapt_means
from spkid.models.gmm.mixture import Gmm
from spkid.models.gmm.supervector import compute_kl_scale
from spkid.parallel import map_in_threads, map_on_idle_cpus
from spkid.systems.system import System

SEGMENT_BATCHES_PER_REQUEST = 4
MIN_DECODED_SEGMENTS = 256
"""So many segments are in memory at a time, or else one request. Idle CPUs share their requests."""
SUPERVECTOR_RELEVANCE_FACTOR = 1.0
MAX_EMBEDDING_DIMENSION = 2048
"""Supervectors are hashed to this dimension, as those of a long recording would take gigabytes."""


class Segmentation(Protocol):
    """What every segmenter returns."""

    @property
    def durations(self) -> Array:
        """[segments], in seconds."""

    def order_segments(self) -> tuple[Array, Array]:
        """Return the segment indices in decoding order, and the pause before each, or infinity."""

    def read_segment_audio(self, waveform: Waveform) -> Iterator[list[Waveform]]:
        """Yield the audio of the segments, in batches."""


def extract_system_embeddings(recording: Recording, segmentation: Segmentation, system: System) -> Array:
    """Run `system` on the audio of each segment."""
    waveforms = chain.from_iterable(segmentation.read_segment_audio(recording.waveform))
    recordings = (replace(recording, waveform=waveform) for waveform in waveforms)
    request_size = SEGMENT_BATCHES_PER_REQUEST * get_batch_size(system)
    requests = batched(recordings, request_size, strict=False)
    embeddings: list[Any] = [
        request_embeddings
        for group in batched(requests, -(-MIN_DECODED_SEGMENTS // request_size), strict=False)
        for request_embeddings in map_on_idle_cpus(partial(extract_embeddings, system), group)
    ]
    return normalize_length(np.vstack(embeddings))


def extract_supervectors(_recording: Recording, segmentation: UniformSegmentation, ubm: Gmm) -> Array:
    """Compute the KL-scaled supervector of each segment, from the segmentation's features."""

    def embed_chunk(chunk: slice) -> Array:
        segment_features = segmentation.split_by_segment(segmentation.frames.features, chunk)
        statistics = ubm.accumulate_utterance_statistics(segment_features)
        means = map_adapt_means(
            ubm.means, statistics["counts"], statistics["sums"], SUPERVECTOR_RELEVANCE_FACTOR
        )
        means -= ubm.means.astype(np.float32)
        means *= compute_kl_scale(ubm)
        return normalize_length(hash_features(means.reshape(len(means), -1), MAX_EMBEDDING_DIMENSION))

    return np.concatenate(list(map_in_threads(embed_chunk, segmentation.chunks)))


def hash_features(vectors: Array, max_dimension: int) -> Array:
    """Fold `vectors` [count, dimension] to `max_dimension` with random signs (Weinberger et al., 2009).

    This preserves their dot products in expectation.
    """
    dimension = vectors.shape[1]
    signs = np.array([-1, 1], np.float32)[np.random.default_rng(0).integers(2, size=dimension)]
    hashed = np.zeros((len(vectors), min(dimension, max_dimension)), np.float32)
    for columns in make_batch_slices(dimension, max_dimension):
        hashed[:, : columns.stop - columns.start] += vectors[:, columns] * signs[columns]
    return hashed
