"""One source from several: parallel tracks, or consecutive parts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.audio.decoders.source import AudioSource
from spkid.audio.samples import check_format_limits, regroup_chunks, resample_chunks


class SourcePart(NamedTuple):
    """A source that is open only while it is read."""

    open_source: Callable[[], AbstractContextManager[AudioSource]]
    rate: int
    channel_count: int
    frame_count: int


def stack_sources(tracks: Sequence[AudioSource]) -> AudioSource:
    """Return the channels of all `tracks` in order, at the highest rate and padded to the longest."""
    for track in tracks:
        check_format_limits(track.rate, track.channel_count)
    rate = max(track.rate for track in tracks)

    def count_frames() -> int:
        return max(round(track.length() * rate / track.rate) for track in tracks)

    def read_chunks(first_frame: int, chunk_frames: int) -> Iterator[Array]:
        readers = [_read_padded(track, rate, first_frame, count_frames(), chunk_frames) for track in tracks]
        return map(np.hstack, zip(*readers))

    channel_counts = tuple(track.channel_count for track in tracks)
    is_floating_point = any(track.is_floating_point for track in tracks)
    return AudioSource(
        rate, sum(channel_counts), count_frames, read_chunks, is_floating_point, channel_counts
    )


def concatenate_parts(parts: Sequence[SourcePart]) -> AudioSource:
    """Return `parts` in sequence, at the highest rate. A part with fewer channels has them repeated."""
    for part in parts:
        check_format_limits(part.rate, part.channel_count)
    rate = max(part.rate for part in parts)
    channel_count = max(part.channel_count for part in parts)
    frame_counts = [round(part.frame_count * rate / part.rate) for part in parts]

    def read_chunks(first_frame: int, chunk_frames: int) -> Iterator[Array]:
        for part, frame_count in zip(parts, frame_counts):
            if first_frame < frame_count:
                with part.open_source() as source:
                    for chunk in _read_padded(source, rate, first_frame, frame_count, chunk_frames):
                        yield chunk[:, np.arange(channel_count) % source.channel_count]
            first_frame = max(0, first_frame - frame_count)

    return AudioSource(rate, channel_count, lambda: sum(frame_counts), read_chunks)


def _read_padded(
    source: AudioSource, rate: int, first_frame: int, end_frame: int, chunk_frames: int
) -> Iterator[Array]:
    """Yield exactly the frames from `first_frame` to `end_frame` at `rate`, padded with silence."""
    source_first_frame = round(first_frame * source.rate / rate)
    chunks = (
        source.read_chunks(source_first_frame, chunk_frames)
        if source_first_frame < source.length()
        else iter(())
    )
    if source.rate != rate:
        chunks = resample_chunks(chunks, source.rate, rate, source.channel_count)
    chunks = regroup_chunks(chunks, chunk_frames)
    empty_chunk = np.zeros((0, source.channel_count), np.float32)
    for start in range(first_frame, end_frame, chunk_frames):
        frame_count = min(chunk_frames, end_frame - start)
        chunk = next(chunks, empty_chunk)[:frame_count]
        yield np.pad(chunk, ((0, frame_count - len(chunk)), (0, 0)))
