"""Reading a clip of an audio file as mono float32 samples at a given sample rate."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, Batch
from spkid.audio.decoders import open_source
from spkid.audio.decoders.source import AudioSource, AudioSourceError, TruncatedFileError
from spkid.audio.samples import (
    check_finite,
    check_format_limits,
    concatenate_chunks,
    downmix_channels,
    regroup_chunks,
    resample_chunks,
)
from spkid.audio.streams import SpooledPath
from spkid.audio.tracks import describe_tracks, remove_duplicate_tracks
from spkid.errors import NotAudio, SpkidError, TooLittleSpeech, UnsuitedAudio
from spkid.formats.names import escape_bytes, unescape_bytes

MAX_DURATION_HOURS = 24
MIN_CLIP_SECONDS = 0.025
MAX_OVERSHOOT_SECONDS = 0.5
"""A segment may end this far past the end of its file, as in Kaldi."""
BLOCK_SECONDS = 60
CHUNK_SAMPLE_COUNT = 2**21
"""The samples that are decoded at a time, over all channels."""
MAX_STDERR_CHARACTERS = 200
CHANNEL_INDEX_BY_NAME = {"": -1, "-1": -1, "a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}


class Clip(NamedTuple):
    """A time range and a channel of an audio file. The fields are also columns of a corpus."""

    path: str
    start: float = 0
    end: float = -1
    """In seconds, like `start`. -1 is the end of the file."""
    channel: int = -1
    """Counted from 0, across all the audio tracks. -1 is the downmix."""
    command: bool = False
    """Whether `path` is a shell command that writes audio to its standard output."""

    def __str__(self) -> str:
        name = self.path.display_name if isinstance(self.path, SpooledPath) else escape_bytes(self.path)
        if not self.start and self.end < 0:
            return name
        end = "the end" if self.end < 0 else f"{self.end:g} s"
        return f"{name} (from {self.start:g} s to {end})"


def parse_channel(channel: str | int | None) -> int:
    """Return the index of a channel such as `left`, `B` or `0`, or -1 for None."""
    name = "" if channel is None else str(channel).strip().lower()
    if name in CHANNEL_INDEX_BY_NAME:
        return CHANNEL_INDEX_BY_NAME[name]
    if not name.isdecimal():
        raise SpkidError(f"The channel {channel!r} is not A, B, left, right or a number from 0.")
    return int(name)


def make_clips(batch: Batch) -> list[Clip]:
    """Return the clip of each row of a corpus, whose column `path` has byte escapes."""
    paths, *other_fields = (batch[name].tolist() for name in Clip._fields)
    return list(map(Clip, map(unescape_bytes, paths), *other_fields))


def read_clip(clip: Clip, rate: int) -> Array:
    """Validate `clip`, and return all its samples at `rate` Hz."""
    with open_clip(clip) as source:
        count_clip_frames(source, clip)
        return concatenate_chunks(list(_decode_blocks(source, clip, rate)))


def read_blocks(clip: Clip, rate: int) -> Iterator[Array]:
    """Yield the samples at `rate` Hz in blocks of a minute. The last of several has between 1 and 61 s.

    `clip` must have passed `probe_clip`. Its length is not validated again, which in some formats would cost
    a fifth of the decoding.
    """
    with open_clip(clip) as source:
        yield from _decode_blocks(source, clip, rate)


def _decode_blocks(source: AudioSource, clip: Clip, rate: int) -> Iterator[Array]:
    chunks = read_mono_chunks(source, clip, CHUNK_SAMPLE_COUNT // source.channel_count)
    if source.rate != rate:
        chunks = resample_chunks(chunks, source.rate, rate)
    return regroup_into_blocks(chunks, rate)


def regroup_into_blocks(chunks: Iterator[Array], rate: int) -> Iterator[Array]:
    """Regroup samples at `rate` Hz into blocks of `BLOCK_SECONDS`. A remainder under 1 s joins the last."""
    return regroup_chunks(chunks, BLOCK_SECONDS * rate, min_last_length=rate)


@contextmanager
def open_clip(clip: Clip) -> Iterator[AudioSource]:
    """Open the file or run the command of `clip`. Decoding errors become a `SpkidError` that names it."""
    try:
        with (
            _capture_command_output(clip.path) if clip.command else nullcontext(clip.path) as path,
            open_source(path, needs_seek=clip.start > 0) as source,
        ):
            check_format_limits(source.rate, source.channel_count)
            if clip.channel >= source.channel_count:
                raise AudioSourceError(
                    f"there is no channel {clip.channel}: it has {source.channel_count}, from 0 at the left"
                    + describe_tracks(source.track_channel_counts),
                    UnsuitedAudio,
                )
            yield source
    except AudioSourceError as error:
        raise error.public_type(f"{clip}: {error}") from None
    except OSError as error:
        raise NotAudio(f"{clip}: {error.strerror}") from None


@contextmanager
def _capture_command_output(command: str) -> Iterator[str]:
    """Run `command`, and yield the path of a temporary file that has its standard output."""
    import subprocess
    import tempfile

    with tempfile.NamedTemporaryFile(prefix="spkid-") as output:
        process = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE
        )
        if process.returncode:
            stderr = process.stderr.decode(errors="replace").strip()[-MAX_STDERR_CHARACTERS:]
            raise AudioSourceError(
                f"the command failed with status {process.returncode}: {stderr} "
                f"(its output was written to {output.name})"
            )
        yield output.name


def count_clip_frames(source: AudioSource, clip: Clip) -> int:
    """Return the number of frames in `clip`, after validating its range and the length of `source`."""
    file_frames = source.length()
    file_seconds = file_frames / source.rate
    if file_frames <= 0:
        raise AudioSourceError("the file is empty: it has a header but no samples", TooLittleSpeech)
    if file_seconds > MAX_DURATION_HOURS * 3600:
        raise AudioSourceError(
            f"it lasts {file_seconds / 3600:,.1f} hours, and the limit is {MAX_DURATION_HOURS}; split it",
            UnsuitedAudio,
        )
    if clip.start >= file_seconds or clip.end > file_seconds + MAX_OVERSHOOT_SECONDS:
        raise AudioSourceError(
            f"the file ends at {file_seconds:g} s; give start and end in seconds, within the file", SpkidError
        )
    end_frame = file_frames if clip.end < 0 else min(file_frames, round(clip.end * source.rate))
    frame_count = end_frame - round(clip.start * source.rate)
    if frame_count < MIN_CLIP_SECONDS * source.rate:
        raise AudioSourceError(
            f"it is shorter than one frame of {MIN_CLIP_SECONDS * 1000:g} ms", TooLittleSpeech
        )
    return frame_count


def read_mono_chunks(source: AudioSource, clip: Clip, chunk_frames: int) -> Iterator[Array]:
    """Yield the clip's channel, or the downmix, in chunks of `chunk_frames` at the source's rate."""
    first_frame = round(clip.start * source.rate)
    remaining_frames = round(clip.end * source.rate) - first_frame if clip.end >= 0 else 2**62
    chunk_frames = min(chunk_frames, remaining_frames)
    chunk = None
    for chunk in regroup_chunks(source.read_chunks(first_frame, chunk_frames), chunk_frames):
        chunk = chunk[:remaining_frames]
        if source.is_floating_point:
            check_finite(chunk)
        if clip.channel >= 0:
            yield np.ascontiguousarray(chunk[:, clip.channel])
        elif source.track_channel_counts:
            yield downmix_channels(remove_duplicate_tracks(chunk, source.track_channel_counts, source.rate))
        else:
            yield downmix_channels(chunk)
        remaining_frames -= len(chunk)
        if not remaining_frames:
            return
    if chunk is None:
        raise TruncatedFileError
