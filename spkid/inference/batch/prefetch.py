"""Embedding many utterances on a GPU, while worker processes decode the next ones.

Threads would hold the GIL for most of the time that a short utterance takes to decode, and so starve the GPU.
"""

import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Any, cast

import numpy as np

from spkid.arrays import Array
from spkid.audio.streams import report_temporary_file_errors
from spkid.errors import SpkidError
from spkid.inference.batch.inputs import InputUtterance
from spkid.inference.recording import Recording
from spkid.inference.recording_loop import AUDIO_ERRORS, map_recordings, process_items
from spkid.inference.system_steps import extract_embedding, extract_embeddings
from spkid.models.neural.extractor import Neural
from spkid.ragged_offsets import RaggedOffsets
from spkid.systems.system import System

UTTERANCES_PER_GROUP = 8
MAX_PREFETCH_SECONDS = 30
"""This bounds the decoded audio in memory. A longer recording is streamed by a thread."""
UTTERANCES_PER_BATCH_ITEM = 2
"""So many times `batch_size` utterances are embedded together."""

type _Prefetched = Recording | SpkidError | None
"""None stands for a recording that is too long."""


@dataclass(frozen=True)
class _PrefetchedGroup:
    """When it is pickled, its samples go through a file in `directory`, which is far faster than a pipe."""

    items: list[_Prefetched]
    directory: str

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        pickled_items = pickle.dumps(self.items, 5, buffer_callback=buffers.append)
        with (
            report_temporary_file_errors(),
            tempfile.NamedTemporaryFile(dir=self.directory, delete=False) as file,
        ):
            byte_counts = [file.write(buffer) for buffer in buffers]
        return _load_group, (pickled_items, file.name, byte_counts)


def _load_group(pickled_items: bytes, path: str, byte_counts: list[int]) -> _PrefetchedGroup:
    buffers: list[Any] = RaggedOffsets(byte_counts).split(np.fromfile(path, np.uint8))
    os.unlink(path)
    return _PrefetchedGroup(pickle.loads(pickled_items, buffers=buffers), os.path.dirname(path))


def _prefetch_utterance(neural: Neural, utterance: InputUtterance) -> Recording | None:
    recording = utterance.load_recording()
    if recording.audio_info.seconds > MAX_PREFETCH_SECONDS:
        return None
    return replace(recording, waveform=neural.prepare_waveform(recording.waveform))


def _prefetch_group(neural: Neural, directory: str, utterances: Sequence[InputUtterance]) -> _PrefetchedGroup:
    items = process_items(partial(_prefetch_utterance, neural), AUDIO_ERRORS, utterances)
    return _PrefetchedGroup(items, directory)


def _embed_prefetched(
    system: System, require_speech: bool, pairs: Sequence[tuple[InputUtterance, _Prefetched]]
) -> list[Array | SpkidError]:
    results: dict[int, Array | SpkidError] = {
        index: item for index, (_, item) in enumerate(pairs) if isinstance(item, SpkidError)
    }
    recordings = {index: item for index, (_, item) in enumerate(pairs) if isinstance(item, Recording)}
    if recordings:
        embeddings = extract_embeddings(system, list(recordings.values()), require_speech)
        results |= zip(recordings, embeddings)

    def embed_long_utterance(index: int) -> Array:
        return extract_embedding(system, pairs[index][0].load_recording(), require_speech)

    long_indices = [index for index in range(len(pairs)) if index not in results]
    results |= zip(long_indices, list(map_recordings(embed_long_utterance, long_indices, AUDIO_ERRORS)))
    return [results[index] for index in range(len(pairs))]


def iterate_batched_embeddings(
    system: System, utterances: Sequence[InputUtterance], require_speech: bool
) -> Iterator[Array | SpkidError]:
    """Yield the embedding of each utterance by the network of `system`, or else the error of its audio."""
    groups = list(batched(utterances, UTTERANCES_PER_GROUP, strict=False))
    # Audio from memory or from a pipe belongs to this process.
    is_on_disk = all(item.samples is None and type(item.clip.path) is str for item in utterances)
    with report_temporary_file_errors():
        temporary_directory = tempfile.TemporaryDirectory(prefix="spkid-")
    with temporary_directory as directory:
        prefetch_group = partial(_prefetch_group, system.get_method(Neural), directory)
        with closing(map_recordings(prefetch_group, groups, (), use_processes=is_on_disk)) as results:
            items = (item for group in results for item in cast(_PrefetchedGroup, group).items)
            batch_size = UTTERANCES_PER_BATCH_ITEM * system.config.device.batch_size
            for pairs in batched(zip(utterances, items, strict=True), batch_size, strict=False):
                yield from _embed_prefetched(system, require_speech, pairs)
