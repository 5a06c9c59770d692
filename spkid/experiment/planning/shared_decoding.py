"""The pass that decodes each file once, for all the front ends, roles and folds that read its waveform."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from spkid.arrays import Array, Arrays, Batch, concatenate_batches, group_rows, ragged
from spkid.audio.waveform import Waveform, make_waveforms
from spkid.core.data import SECONDS_PER_BLOCK, make_duration_blocks
from spkid.core.method import Step
from spkid.engine.node import MapTask
from spkid.experiment.planning.cached_rows import CachedRows
from spkid.features.extractor import Features
from spkid.features.settings import FeatureSettings
from spkid.features.shared_cepstra import CepstraCache, SharedCepstra, group_front_ends
from spkid.systems.chain import attach_step

MAX_RECORDINGS_PER_BLOCK = 96
CHUNKS_PER_BLOCK = 5
"""A chunk's samples stay in the CPU cache until every consumer has processed them."""

Chunk = Sequence[Array]
"""Some consecutive recordings, as the row indices that each consumer has for them."""


@dataclass(frozen=True)
class WaveformConsumer:
    """The `output` of a step that reads the waveforms of `waveform_step`, sorted by `corpus_row`."""

    waveform_step: Step[Any]
    output: CachedRows


@dataclass(frozen=True)
class _ChunkReader:
    """Provides the consumers' input for one chunk, and keeps what more than one of them can use."""

    group_by_front_end: dict[FeatureSettings, SharedCepstra]
    is_shared: bool
    waveform_by_corpus_row: dict[int, Waveform] = field(default_factory=dict)
    cepstra_by_group: dict[SharedCepstra, CepstraCache] = field(default_factory=dict)

    def read_inputs(self, consumer: WaveformConsumer, rows: Array) -> Batch:
        """Return the input of `consumer` for `rows`."""
        data = consumer.output.data.select(rows)
        # Waveforms decode lazily, so only the first one made for a recording is ever decoded.
        waveforms = make_waveforms(data.read(), is_shared=self.is_shared)
        originals = map(self.waveform_by_corpus_row.setdefault, data.column("corpus_row").tolist(), waveforms)
        data = attach_step(consumer.waveform_step, data.with_columns({"original": ragged(originals)}))
        settings = consumer.output.step.settings
        if isinstance(consumer.output.step, Features) and (group := self.group_by_front_end.get(settings)):
            column = data.column("waveform")
            cepstra = group.compute_cepstra(settings, column, self.cepstra_by_group.setdefault(group, {}))
            data = data.with_columns({"waveform": column, "shared_cepstra": cepstra})
        return data.read()


def make_shared_task(consumers: list[WaveformConsumer]) -> MapTask:
    """Return one pass for all `consumers`. It names the columns of consumer N as `N:name`."""
    steps = [consumer.output.step for consumer in consumers]
    group_by_front_end = group_front_ends(step.settings for step in steps if isinstance(step, Features))
    return MapTask(partial(_process_block, consumers, group_by_front_end), partial(_make_blocks, consumers))


def _make_blocks(consumers: list[WaveformConsumer]) -> list[list[Chunk]]:
    consumer_rows = [consumer.output.data.column("corpus_row") for consumer in consumers]
    corpus_rows = np.unique(np.concatenate(consumer_rows))
    # A recording's duration counts all its copies, for the consumer that has the largest total.
    seconds = np.zeros(corpus_rows[-1] + 1)
    for rows, consumer in zip(consumer_rows, consumers):
        seconds = np.maximum(seconds, np.bincount(rows, consumer.output.data.column("seconds"), len(seconds)))

    def make_chunk(chunk_rows: Array) -> Chunk:
        bounds = [chunk_rows[0], chunk_rows[-1] + 1]
        return [np.arange(*rows.searchsorted(bounds)) for rows in consumer_rows]

    blocks = []
    for block_indices in make_duration_blocks(seconds[corpus_rows], MAX_RECORDINGS_PER_BLOCK):
        block_rows = corpus_rows[block_indices]
        start_seconds = seconds[block_rows].cumsum() - seconds[block_rows]
        chunk_indices = group_rows(start_seconds * CHUNKS_PER_BLOCK // SECONDS_PER_BLOCK)
        blocks.append([make_chunk(block_rows[indices]) for indices in chunk_indices])
    return blocks


def _process_block(
    consumers: list[WaveformConsumer],
    group_by_front_end: dict[FeatureSettings, SharedCepstra],
    block: Sequence[Chunk],
) -> Arrays:
    outputs: dict[int, list[Arrays]] = {}
    for chunk in block:
        reader = _ChunkReader(group_by_front_end, is_shared=sum(len(rows) > 0 for rows in chunk) > 1)
        for index, (consumer, rows) in enumerate(zip(consumers, chunk)):
            if len(rows):
                read_inputs = partial(reader.read_inputs, consumer)
                outputs.setdefault(index, []).append(consumer.output.read_or_compute(rows, read_inputs))
    return {
        f"{index}:{name}": column
        for index, batches in outputs.items()
        for name, column in concatenate_batches(batches).items()
    }
