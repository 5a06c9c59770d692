"""The formats that need FFmpeg's decoders: MP3, M4A, WebM, MPEG-TS, AMR, shorten and the like."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from spkid.arrays import Array
from spkid.audio.decoders import timeline
from spkid.audio.decoders.composite import stack_sources
from spkid.audio.decoders.source import AudioSource, AudioSourceError, TruncatedFileError
from spkid.formats.digests import compute_stat_digest

ALLOWED_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,flac,gsm,matroska,mov,mp3,mpegts,nistsphere,ogg,shn,w64,wav,wv"
)
"""This excludes playlists and the other formats that name further files or URLs."""
ESTIMATED_DURATION_FORMATS = {"aac", "ac3", "amr", "gsm", "mp3", "mpegts", "wav"}
"""FFmpeg estimates their duration, so it cannot reveal a truncation."""
ZERO_BASED_DURATION_FORMATS = {"matroska,webm", "ogg"}
DURATION_TOLERANCE_SECONDS = 0.25
PREROLL_SECONDS = 1
"""This much is decoded before a segment, so that the decoder's state has converged."""
FORMAT_CHANGE_MESSAGE = "its sample rate or channels change part-way; convert it to WAV"


class TrackInfo(NamedTuple):
    """The result of scanning an audio track."""

    frame_count: int
    is_seekable: bool
    """Whether a timestamp identifies one position."""
    has_gaps: bool


def _open_container(url: str) -> InputContainer:
    return av.open(url, "r", options={"format_whitelist": ALLOWED_FORMATS})


@contextmanager
def open_ffmpeg(path: str, head: bytes, byte_range: tuple[int, int] | None = None) -> Iterator[AudioSource]:
    """Open all the audio tracks that have a decoder. `byte_range` selects a part of the file."""
    open_error = "it is not audio, or its header is damaged or cut short"
    if head.startswith(b"NIST") and b"shorten" in head:
        open_error = "this kind of shorten-coded SPHERE has no decoder; convert it with `sph2pipe -f wav -p`"
    url = "subfile,,start,{},end,{},,:file:{}".format(*byte_range, path) if byte_range else f"file:{path}"
    with ExitStack() as stack:
        try:
            container = stack.enter_context(_open_container(url))
        except av.FFmpegError:
            raise AudioSourceError(open_error) from None
        unread_containers = [container]

        def open_container() -> InputContainer:
            return unread_containers.pop() if unread_containers else stack.enter_context(_open_container(url))

        def create_source(stream: av.AudioStream) -> AudioSource:
            def get_info() -> TrackInfo:
                return _scan_track(url, stream.index, compute_stat_digest(os.stat(path)))

            return AudioSource(
                stream.codec_context.sample_rate,
                stream.codec_context.channels,
                lambda: get_info().frame_count,
                partial(_read_track, open_container, stream.index, get_info),
                stream.codec_context.name.startswith("pcm_f"),
                has_gaps=lambda: get_info().has_gaps,
            )

        tracks = [
            create_source(stream)
            for stream in container.streams.audio
            if stream.codec_context and stream.codec_context.sample_rate and stream.codec_context.channels
        ]
        if not tracks:
            is_silent_video = container.streams.video and not container.streams.audio
            raise AudioSourceError("it has no sound track" if is_silent_video else open_error)
        try:
            yield tracks[0] if len(tracks) == 1 else stack_sources(tracks)
        except av.FFmpegError as error:
            raise AudioSourceError(f"the file is damaged or cut short ({error.strerror})") from None


def _get_stream(container: InputContainer, stream_index: int) -> av.AudioStream:
    return next(stream for stream in container.streams.audio if stream.index == stream_index)


@lru_cache(maxsize=1024)  # All the segments of a file need the same scan.
def _scan_track(url: str, stream_index: int, _stat_digest: int) -> TrackInfo:
    """Count the frames packet by packet, as headers misstate them."""
    with _open_container(url) as container:
        stream = _get_stream(container, stream_index)
        times = timeline.scan_packets(container, stream)
        delay_frames = timeline.compute_delay_frames(container, stream)
        if stream.codec_context.name != "shorten" and not times.has_resets:  # shorten has no timestamps
            _check_duration(container, stream, times.end_seconds)
            return TrackInfo(delay_frames + times.frame_count, True, delay_frames > 0 or times.has_gaps)
    with _open_container(url) as container:
        blocks = _decode_blocks(container, stream_index, 0, 2**16)
        frame_count = max((start + len(samples) for start, samples in blocks), default=0)
    return TrackInfo(frame_count, False, times.has_resets)


def _check_duration(container: InputContainer, stream: av.AudioStream, end_seconds: float) -> None:
    """Raise if the last packet of `stream` ends before the duration in the header."""
    format_name = container.format.name
    has_stream_duration = (stream.duration and format_name != "asf") or len(container.streams) == 1
    if format_name in ESTIMATED_DURATION_FORMATS or not has_stream_duration:
        return
    if format_name not in ZERO_BASED_DURATION_FORMATS:
        end_seconds -= timeline.get_start_seconds(stream)
    stream_seconds = (stream.duration or 0) * (stream.time_base or 0)
    declared_seconds = stream_seconds or (container.duration or 0) / av.time_base
    if end_seconds < declared_seconds - DURATION_TOLERANCE_SECONDS:
        raise TruncatedFileError


def _read_track(
    open_container: Callable[[], InputContainer],
    stream_index: int,
    get_info: Callable[[], TrackInfo],
    first_frame: int,
    chunk_frames: int,
) -> Iterator[Array]:
    """Yield the samples from `first_frame` on, with silence in the gaps."""
    seek_position = first_frame if first_frame and get_info().is_seekable else 0
    blocks = _decode_blocks(open_container(), stream_index, seek_position, chunk_frames)
    first_block = next(blocks, None)
    if seek_position and (first_block is None or first_block[0] > first_frame):
        # A seek that overshoots is indistinguishable from a gap, except by decoding from the start.
        blocks = _decode_blocks(open_container(), stream_index, 0, chunk_frames)
        first_block = next(blocks, None)
    if first_block is not None:
        yield from timeline.fill_gaps(chain([first_block], blocks), first_frame, chunk_frames)


def _decode_blocks(
    container: InputContainer, stream_index: int, seek_position: int, chunk_frames: int
) -> Iterator[tuple[int, Array]]:
    """Yield blocks of frames x channels with their start positions, from before `seek_position` on."""
    stream = _get_stream(container, stream_index)
    rate = stream.codec_context.sample_rate
    channel_count = stream.codec_context.channels
    frames = _decode_frames(container, stream)
    if (frame := next(frames, None)) is None:
        return
    origin_seconds = timeline.compute_origin(container, stream, frame)
    position = timeline.compute_delay_frames(container, stream)
    if seek_position > position + 2 * PREROLL_SECONDS * rate:
        seek_seconds = origin_seconds + seek_position / rate - PREROLL_SECONDS
        container.seek(int(seek_seconds / (stream.time_base or 1)), stream=stream)
        frames = _decode_frames(container, stream)
        if (frame := next(frames, None)) is None or frame.time is None:
            return
        position = round((frame.time - origin_seconds) * rate)
    # Interleaved, as PyAV mishandles the planes of eight channels or more.
    float_converter = av.AudioResampler("flt", rate=rate)
    runs = timeline.label_runs(chain([frame], frames), rate, origin_seconds, position)
    for (_, position), run in groupby(runs, itemgetter(0)):
        for joined_frame in _join_frames(map(itemgetter(1), run), chunk_frames):
            if (joined_frame.sample_rate, joined_frame.layout.nb_channels) != (rate, channel_count):
                raise AudioSourceError(FORMAT_CHANGE_MESSAGE)
            for part in float_converter.resample(joined_frame):
                yield position, part.to_ndarray().reshape(part.samples, -1).astype(np.float32, copy=False)
                position += part.samples


def _join_frames(frames: Iterator[av.AudioFrame], chunk_frames: int) -> Iterator[av.AudioFrame]:
    """Join the decoder's frames, as converting them one by one would take longer than decoding them."""
    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        try:
            fifo.write(frame)
        except ValueError:
            raise AudioSourceError(FORMAT_CHANGE_MESSAGE) from None
        if fifo.samples >= chunk_frames and (joined_frame := fifo.read()):
            yield joined_frame
    if joined_frame := fifo.read():
        yield joined_frame


def _decode_frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            # Tags between MP3 frames, and a last part of a frame, are normal.
            if container.format.name not in ESTIMATED_DURATION_FORMATS:
                raise
