"""Validation of a clip and its basic properties, with as little decoding as possible."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.audio.clips import CHUNK_SAMPLE_COUNT, Clip, count_clip_frames, open_clip, read_mono_chunks
from spkid.audio.decoders.source import AudioSourceError
from spkid.audio.quality import compute_channel_powers, find_voice_channels
from spkid.audio.samples import regroup_chunks, report_sample_errors
from spkid.audio.tracks import describe_tracks
from spkid.errors import NoSpeech, UnsuitedAudio
from spkid.formats.digests import compute_prefix_digest

PREFIX_SAMPLE_COUNT = 512
ANALYSIS_SEGMENT_COUNT = 18
ANALYSIS_SEGMENT_SECONDS = 10
MAX_SILENCE_AMPLITUDE = 2.0**-24
MAX_DITHER_VALUE_COUNT = 5
"""Dither takes three values, or five once two channels are mixed."""
QUICK_CHECK_SAMPLE_COUNT = 64
"""Nearly all audio has more values than dither among so many samples."""
MAX_DITHER_RANGE = 2 * 2.0**-7
"""The peak-to-peak range of dither in 8-bit audio."""


class AudioInfo(NamedTuple):
    """The properties of a valid clip."""

    seconds: float
    rate: int
    prefix_digest: int
    """A digest of the length and the first non-silent samples. Lossless copies share it, and different
    recordings can too."""


def probe_clip(clip: Clip, require_single_voice: bool = False) -> AudioInfo:
    """Validate `clip`, decoding only up to its first non-silent samples unless it may hold NaN.

    `require_single_voice` rejects a downmix of channels that carry different voices.
    """
    with open_clip(clip) as source:
        frame_count = count_clip_frames(source, clip)
        info = _probe_chunks(
            read_mono_chunks(source, clip, 2 * PREFIX_SAMPLE_COUNT), frame_count, source.rate
        )
        if source.is_floating_point:
            for _ in read_mono_chunks(source, clip, CHUNK_SAMPLE_COUNT // source.channel_count):
                pass  # Reading checks that the samples are finite.
        is_downmix = source.channel_count > 1 and clip.channel < 0
        if require_single_voice and is_downmix and (channels := find_clip_voice_channels(clip)):
            options = " or ".join(f"--channel {channel}" for channel in channels)
            raise AudioSourceError(
                f"its channels carry different voices; choose one with {options}"
                + describe_tracks(source.track_channel_counts),
                UnsuitedAudio,
            )
    return info


def probe_samples(samples: Array, rate: int) -> AudioInfo:
    """Return what `probe_clip` would for a file of these mono float32 `samples`."""
    with report_sample_errors():
        return _probe_chunks(iter([samples]), len(samples), rate)


def select_analysis_segments(frame_count: int, rate: int) -> list[tuple[int, int]]:
    """Return the first frame and the frame count of each segment in which to compare the channels.

    They are spread over the recording, as the second speaker of a call may start only after a long hold.
    """
    segment_frames = ANALYSIS_SEGMENT_SECONDS * rate
    if frame_count <= ANALYSIS_SEGMENT_COUNT * segment_frames:
        return [(0, frame_count)]
    starts = np.linspace(0, frame_count - segment_frames, ANALYSIS_SEGMENT_COUNT).astype(int)
    return [(start, segment_frames) for start in starts.tolist()]


def find_clip_voice_channels(clip: Clip) -> list[int]:
    """Return the channels of `clip` that carry different voices, or an empty list."""
    with open_clip(clip) as source:
        if source.channel_count == 1:
            return []
        rate = source.rate
        segments = select_analysis_segments(count_clip_frames(source, clip), rate)
    powers = []
    for first_frame, frame_count in segments:
        segment = clip._replace(start=clip.start + first_frame / rate)
        with open_clip(segment) as source:
            chunks = regroup_chunks(source.read_chunks(round(segment.start * rate), rate), rate)
            powers += [
                compute_channel_powers(chunk, rate) for chunk in islice(chunks, -(-frame_count // rate))
            ]
    return find_voice_channels(np.concatenate(powers), source.track_channel_counts)


def _probe_chunks(chunks: Iterator[Array], frame_count: int, rate: int) -> AudioInfo:
    initial_value, prefix = _skip_leading_silence(chunks)
    _check_exceeds_dither(initial_value, chain([prefix], chunks))
    quantized = np.rint(prefix[:PREFIX_SAMPLE_COUNT] * 2.0**15) + 0  # Adding 0 turns -0 into 0.
    return AudioInfo(
        frame_count / rate, rate, compute_prefix_digest(quantized.tobytes() + b"%d" % frame_count)
    )


def _skip_leading_silence(chunks: Iterator[Array]) -> tuple[float, Array]:
    """Return the value of the first sample, and the samples from where the signal first leaves it."""
    initial_value = None
    for chunk in chunks:
        if initial_value is None:
            initial_value = chunk[0]
        is_nonsilent = np.abs(chunk - initial_value) > MAX_SILENCE_AMPLITUDE
        onset = is_nonsilent.argmax()
        if is_nonsilent[onset]:
            prefix = chunk[onset:]
            if len(prefix) < PREFIX_SAMPLE_COUNT:
                prefix = np.concatenate([prefix, next(chunks, prefix[:0])])
            return float(initial_value), prefix
    raise AudioSourceError("it is all silence", NoSpeech)


def _check_exceeds_dither(initial_value: float, chunks: Iterator[Array]) -> None:
    values = np.array([initial_value], np.float32)
    for chunk in chunks:
        if len(set(chunk[:QUICK_CHECK_SAMPLE_COUNT].tolist())) > MAX_DITHER_VALUE_COUNT:
            return
        values = np.union1d(values, chunk)
        if len(values) > MAX_DITHER_VALUE_COUNT or np.ptp(values) > MAX_DITHER_RANGE:
            return
    raise AudioSourceError("it is all silence, apart from dither", NoSpeech)
