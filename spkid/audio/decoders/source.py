"""The input, the output and the errors of every audio decoder."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from spkid.arrays import Array
from spkid.errors import NotAudio, SpkidError

HEAD_BYTES = 4096


class AudioSourceError(Exception):
    """The reason why audio cannot be used. The caller adds the file's name, and raises `public_type`."""

    def __init__(self, reason: str, public_type: type[SpkidError] = NotAudio) -> None:
        super().__init__(reason)
        self.public_type = public_type


class TruncatedFileError(AudioSourceError):
    """The file has less audio than it declares."""

    def __init__(self) -> None:
        super().__init__("the file is cut short; copy or download it again")


class AudioFile:
    """An open file. Its `head` is cached, as threads contend for the GIL after each system call."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.size = os.fstat(descriptor).st_size
        self.head = os.pread(descriptor, HEAD_BYTES, 0)

    @classmethod
    @contextmanager
    def from_path(cls, path: str) -> Iterator[AudioFile]:
        """Open `path` for the duration of a `with` block."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            yield cls(descriptor)
        finally:
            os.close(descriptor)

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the file."""
        if offset + size <= len(self.head):
            return self.head[offset : offset + size]
        return os.pread(self.descriptor, size, offset)


class AudioSource(NamedTuple):
    """An open audio file, whichever decoder reads it."""

    rate: int
    channel_count: int
    length: Callable[[], int]
    """Returns the number of frames, or raises `TruncatedFileError`."""
    read_chunks: Callable[[int, int], Iterator[Array]]
    """(first frame, frames per chunk) -> float32 arrays [frames, channels], to the end of the file."""
    is_floating_point: bool = False
    """Whether the samples are stored as floats, and so may be NaN."""
    track_channel_counts: tuple[int, ...] = ()
    """The number of channels of each audio track, if there are several tracks."""
    has_gaps: Callable[[], bool] = lambda: False
    """Returns whether the samples start after time 0, or have a timestamp gap or reset."""
