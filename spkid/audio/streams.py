"""Encoded audio that is not a regular file: bytes, a file object, the standard input or a pipe."""

import io
import os
import stat
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from spkid.errors import NotAudio, SpkidError, UnsuitedAudio

STANDARD_INPUT = "-"
MAX_STREAM_BYTES = 2**32
BLOCK_BYTES = 2**20

EncodedAudio = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO


class SpooledPath(str):
    """The path of a temporary copy of a stream, as decoders need to seek. It is deleted with this object."""

    display_name: str

    @classmethod
    def from_stream(cls, stream: BinaryIO, display_name: str) -> SpooledPath:
        """Copy the rest of `stream` to a temporary file. Messages call it `display_name`."""
        with report_temporary_file_errors():
            descriptor, name = tempfile.mkstemp(prefix="spkid-")
            path = cls(name)
            path.display_name = display_name
            weakref.finalize(path, os.unlink, name)
            with open(descriptor, "wb") as file:
                while block := _read_block(stream, display_name):
                    if file.tell() + len(block) > MAX_STREAM_BYTES:
                        raise UnsuitedAudio(
                            f"{display_name}: it exceeds the limit of {MAX_STREAM_BYTES:,} bytes for a stream"
                        )
                    file.write(block)
        return path


def resolve_audio_path(audio: EncodedAudio) -> str:
    """Return a path from which `audio` can be read repeatedly. Anything but a regular file is spooled."""
    if isinstance(audio, bytes | bytearray | memoryview):
        return SpooledPath.from_stream(io.BytesIO(audio), "the bytes")
    if isinstance(audio, str | os.PathLike):
        path = os.fspath(audio)
        if path == STANDARD_INPUT:
            return _spool_standard_input()
        if not _is_pipe(path):
            return path
        with open(path, "rb") as pipe:
            return SpooledPath.from_stream(pipe, path)
    if not hasattr(audio, "read") or isinstance(audio, io.TextIOBase):
        raise TypeError(
            f"audio must be a path, bytes, a binary file or (samples, rate), not {type(audio).__name__}."
        )
    if hasattr(audio, "seekable") and audio.seekable():
        audio.seek(0)
    name = getattr(audio, "name", None)
    return SpooledPath.from_stream(audio, name if isinstance(name, str) else "the file")


@contextmanager
def report_temporary_file_errors() -> Iterator[None]:
    """Name the temporary directory, which the `OSError` of a failed write does not."""
    try:
        yield
    except OSError as error:
        raise SpkidError(
            f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
            "Free space there, or set TMPDIR to another directory."
        ) from None


def _spool_standard_input() -> SpooledPath:
    if sys.stdin is None or sys.stdin.closed:
        raise NotAudio(f"{STANDARD_INPUT} stands for the standard input, which is closed.")
    if sys.stdin.isatty():
        raise NotAudio(f"{STANDARD_INPUT} stands for the standard input, and no audio is piped into it.")
    return SpooledPath.from_stream(sys.stdin.buffer, "the standard input")


def _read_block(stream: BinaryIO, display_name: str) -> bytes:
    try:
        return stream.read(BLOCK_BYTES)
    except OSError as error:
        raise NotAudio(f"Cannot read {display_name}: {error.strerror or error}.") from None


def _is_pipe(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError:  # Opening the path reports the cause.
        return False
