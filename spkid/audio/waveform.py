"""A recording that is decoded lazily and once, however many front ends read it."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from spkid.arrays import Array, Batch
from spkid.audio.clips import Clip, make_clips, read_blocks, regroup_into_blocks
from spkid.audio.samples import concatenate_chunks, regroup_chunks, resample_chunks
from spkid.audio.streams import report_temporary_file_errors
from spkid.formats.digests import WaveformHasher

MAX_IN_MEMORY_SECONDS = 600
SEGMENT_BATCH_SECONDS = 300


class Waveform:
    """Mono float32 samples, with their native sample `rate` in Hz and their duration in `seconds`.

    A long waveform is not held in memory. It is decoded for each reader or, if it `is_shared` by several
    readers, spooled to a temporary file.
    """

    def __init__(
        self, source: Clip | Array, rate: int, seconds: float, is_shared: bool = False, digest: int = 0
    ) -> None:
        self.source = source
        self.rate = rate
        self.seconds = seconds
        self.copies: dict[int, Waveform] = {}
        """Its augmented copies, by their value in the `sound` column."""
        self._is_shared = is_shared
        self._blocks_by_rate: dict[int, Iterable[Array]] = {}
        self._digest = digest

    @classmethod
    def from_samples(cls, samples: Array, rate: int) -> Waveform:
        """Wrap mono `samples` at `rate` Hz."""
        return cls(samples, rate, len(samples) / rate)

    @property
    def digest(self) -> int:
        """A digest of all the samples at the native rate."""
        if not self._digest:
            for _ in self.blocks(self.rate):
                pass  # Decoding sets the digest.
        return self._digest

    def blocks(self, rate: int) -> Iterable[Array]:
        """Return the samples at `rate` Hz in blocks of about a minute. They are shared, so read-only."""
        if rate in self._blocks_by_rate:
            return self._blocks_by_rate[rate]
        if rate == self.rate:
            chunks = self._decode_and_hash()
        else:
            chunks = resample_chunks(self.blocks(self.rate), self.rate, rate)
        blocks = map(_make_read_only, regroup_into_blocks(chunks, rate))
        if self.seconds <= MAX_IN_MEMORY_SECONDS:
            self._blocks_by_rate[rate] = list(blocks)
        elif self._is_shared:
            self._blocks_by_rate[rate] = _SpooledBlocks(blocks)
        return self._blocks_by_rate.get(rate, blocks)

    def samples(self, rate: int) -> Array:
        """Return all the samples at `rate` Hz."""
        return concatenate_chunks(list(self.blocks(rate)))

    def part(self, start: float, end: float) -> Waveform:
        """Return the segment from `start` to `end`, in seconds."""
        source = self.source
        end = min(end, self.seconds)
        if isinstance(source, Clip) and self.seconds > MAX_IN_MEMORY_SECONDS:
            clip = source._replace(start=source.start + start, end=source.start + end)
            return Waveform(clip, self.rate, end - start)
        samples = self.samples(self.rate) if isinstance(source, Clip) else source
        return Waveform.from_samples(samples[round(start * self.rate) : round(end * self.rate)], self.rate)

    def read_segments(self, rate: int, intervals: Array) -> Iterator[list[Array]]:
        """Yield the samples of each segment in one pass, in batches of a few minutes.

        `intervals` [segments, 2] are sample indices at `rate` Hz, and both columns must be sorted. A segment
        that passes the end of the audio is padded with zeros.
        """
        buffer = np.empty(0, np.float32)
        buffer_start = 0
        next_segment = 0
        for block in regroup_chunks(self.blocks(rate), SEGMENT_BATCH_SECONDS * rate):
            buffer = np.concatenate([buffer, block])
            end_segment = int(intervals[:, 1].searchsorted(buffer_start + len(buffer), "right"))
            yield [buffer[start:end] for start, end in intervals[next_segment:end_segment] - buffer_start]
            next_segment = end_segment
            if next_segment == len(intervals):
                return
            consumed_count = min(intervals[next_segment, 0] - buffer_start, len(buffer))
            buffer = buffer[consumed_count:]
            buffer_start += consumed_count
        buffer = np.pad(buffer, (0, intervals[-1, 1] - buffer_start - len(buffer)))
        yield [buffer[start:end] for start, end in intervals[next_segment:] - buffer_start]

    def _decode_and_hash(self) -> Iterator[Array]:
        hasher = WaveformHasher()
        chunks = read_blocks(self.source, self.rate) if isinstance(self.source, Clip) else [self.source]
        yield from hasher.hash_chunks(chunks)
        self._digest = int(hasher)


def make_waveforms(batch: Batch, is_shared: bool = False) -> list[Waveform]:
    """Return the waveform of each row of a corpus, without decoding anything."""
    durations = batch["whole_seconds" if "whole_seconds" in batch else "seconds"]
    rows = zip(make_clips(batch), batch["rate"].tolist(), durations.tolist())
    return [Waveform(clip, rate, seconds, is_shared) for clip, rate, seconds in rows]


class _SpooledBlocks:
    """Blocks of samples in a temporary file, which several threads can iterate over."""

    def __init__(self, blocks: Iterable[Array]) -> None:
        self._byte_offsets = [0]
        with report_temporary_file_errors():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            with open(self._file.fileno(), "wb", closefd=False) as writer:
                for block in blocks:
                    writer.write(block.data)
                    self._byte_offsets.append(self._byte_offsets[-1] + block.nbytes)

    def __iter__(self) -> Iterator[Array]:
        for start, end in pairwise(self._byte_offsets):
            yield np.frombuffer(os.pread(self._file.fileno(), end - start, start), np.float32)


def _make_read_only(block: Array) -> Array:
    block = np.ascontiguousarray(block, np.float32).view()
    block.flags.writeable = False
    return block
