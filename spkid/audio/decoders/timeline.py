"""The position of an audio track's samples on its container's timeline.

Time 0 is the start of the first audio or video stream. A late start or a timestamp gap is filled with
silence, an overlap is trimmed, and the audio after a timestamp reset follows the audio before it.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from spkid.arrays import Array

MAX_JITTER_SECONDS = 0.1
"""A frame whose timestamp is this close to the end of the previous frame is contiguous with it."""
MAX_PRIMING_SECONDS = 0.25
"""A decoder can discard this much at the start of a stream."""


class PacketTimes(NamedTuple):
    """A summary of the packet timestamps of a stream."""

    end_seconds: float
    """The largest timestamp of a packet's end."""
    frame_count: int
    """From the stream's start to `end_seconds`."""
    has_gaps: bool
    has_resets: bool


def get_start_seconds(stream: av.stream.Stream) -> float:
    """Return the first timestamp of `stream`, or 0 if it has none."""
    return float((stream.start_time or 0) * (stream.time_base or 0))


def compute_delay_frames(container: InputContainer, stream: av.AudioStream) -> int:
    """Return the number of frames from time 0 to the start of `stream`."""
    start_times = [
        get_start_seconds(other)
        for other in (*container.streams.audio, *container.streams.video)
        if other.start_time is not None and not other.disposition & Disposition.attached_pic
    ]
    delay_seconds = get_start_seconds(stream) - min(start_times, default=0)
    return (
        round(delay_seconds * stream.codec_context.sample_rate) if delay_seconds > MAX_JITTER_SECONDS else 0
    )


def scan_packets(container: InputContainer, stream: av.AudioStream) -> PacketTimes:
    """Read the timestamps of all the packets of `stream`, without decoding them."""
    time_base = stream.time_base or 1
    timed_packets = (packet for packet in container.demux(stream) if packet.pts is not None)
    times: Array = np.fromiter(
        ((packet.pts, packet.duration or 0) for packet in timed_packets), np.dtype((np.float64, 2))
    )
    starts, durations = times.T
    if not len(starts):
        return PacketTimes(0, 0, has_gaps=False, has_resets=False)
    end = int((starts + durations).max())
    max_jitter = MAX_JITTER_SECONDS / time_base
    if frame_size := stream.codec_context.frame_size:  # MP4 stores a gap as the duration of one packet.
        durations = np.full(len(starts), float(frame_size / (stream.codec_context.sample_rate * time_base)))
    return PacketTimes(
        end_seconds=float(end * time_base),
        frame_count=round((end - (stream.start_time or 0)) * time_base * stream.codec_context.sample_rate),
        has_gaps=bool((abs(np.cumsum(np.diff(starts) - durations[:-1])) > max_jitter).any()),
        has_resets=bool((np.diff(starts) < -max_jitter).any()),
    )


def compute_origin(container: InputContainer, stream: av.AudioStream, first_frame: av.AudioFrame) -> float:
    """Return the timestamp of time 0, in seconds. `first_frame` is the first that the decoder outputs."""
    start_seconds = get_start_seconds(stream)
    if first_frame.time is not None and (
        stream.start_time is None or abs(first_frame.time - start_seconds) <= MAX_PRIMING_SECONDS
    ):
        start_seconds = first_frame.time
    return start_seconds - compute_delay_frames(container, stream) / stream.codec_context.sample_rate


def label_runs(
    frames: Iterable[av.AudioFrame], rate: int, origin_seconds: float, position: int
) -> Iterator[tuple[tuple[int, int], av.AudioFrame]]:
    """Pair each frame with the index and the start position of its run of contiguous frames.

    `position` is where the first frame is expected. Positions count samples from time 0.
    """
    run_index = 0
    run_start = position
    previous_seconds = -math.inf
    for frame in frames:
        if (seconds := frame.time) is not None:
            if seconds < previous_seconds - MAX_JITTER_SECONDS:
                origin_seconds = seconds - position / rate
            previous_seconds = seconds
            timestamp_position = (seconds - origin_seconds) * rate
            if abs(timestamp_position - position) > MAX_JITTER_SECONDS * rate:
                position = round(timestamp_position)
                run_index += 1
                run_start = position
        position += frame.samples
        yield (run_index, run_start), frame


def fill_gaps(blocks: Iterable[tuple[int, Array]], position: int, chunk_frames: int) -> Iterator[Array]:
    """Yield contiguous samples from `position` on, given blocks of samples and their start positions."""
    for start, samples in blocks:
        for gap_start in range(position, start, chunk_frames):
            yield np.zeros((min(chunk_frames, start - gap_start), samples.shape[1]), np.float32)
        if start + len(samples) > position:
            yield samples[max(0, position - start) :]
            position = start + len(samples)
