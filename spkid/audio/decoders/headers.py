"""The size fields of audio file headers, and the truncation check on them.

libsndfile and FFmpeg both decode what remains of a truncated WAV, W64, CAF, Ogg or MP3 file without an error,
and libsndfile does so for AIFF, AU, RF64 and SPHERE too. Only the declared size reveals the truncation.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from spkid.audio.decoders.source import AudioFile, TruncatedFileError

MAX_CHUNK_COUNT = 1000
PADDING_TOLERANCE_BYTES = 8
MAX_OGG_PAGE_BYTES = 65307
OGG_PAGE_HEADER_BYTES = 27
MP3_SIZE_PATTERN = re.compile(
    rb"\xff[\xe0-\xff].{11,38}?(?:(Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}|VBRI.{6})(.{4})", re.S
)
"""A first frame that declares the size of the stream."""
MP3_SIZE_TOLERANCE = 0.01


class WavHeader(NamedTuple):
    """The format and the data chunk of a RIFF or RIFX file."""

    is_pcm16: bool
    """Whether the samples are 16-bit little-endian PCM."""
    is_streamed: bool
    """Whether it was written to a pipe, with a placeholder for its size."""
    rate: int
    channel_count: int
    data_offset: int
    data_size: int


class Mp3Header(NamedTuple):
    """The Xing, Info or VBRI header of an MP3 file."""

    stream_offset: int
    """The size of the leading ID3v2 tag."""
    stream_size: int
    is_xing: bool


def check_truncation(file: AudioFile, wav_header: WavHeader | None) -> None:
    """Raise `TruncatedFileError` if `file` is smaller than its header declares.

    FLAC and the containers that only FFmpeg reads declare a duration instead, which their decoders check.
    """
    if wav_header:
        min_size = wav_header.data_offset + wav_header.data_size
    else:
        min_size = MIN_SIZE_PARSERS.get(file.head[:4], _parse_mp3_min_size)(file)
    if file.size < min_size:
        raise TruncatedFileError


def parse_wav_header(file: AudioFile) -> WavHeader | None:
    """Return the header of a WAV file, or None for another format or a malformed header."""
    if file.head[:4] not in (b"RIFF", b"RIFX") or file.head[8:12] != b"WAVE":
        return None
    byte_order = "<" if file.head[:4] == b"RIFF" else ">"
    format_fields = None
    for name, offset, size in _iterate_chunks(file, 12, byte_order + "4sI", alignment=2):
        if name == b"fmt " and offset + 16 <= file.size:
            format_fields = struct.unpack(byte_order + "HHI6xH", file.read_bytes(offset, 16))
        elif name == b"data" and format_fields:
            format_tag, channel_count, rate, bit_depth = format_fields
            available_size = file.size - offset
            # Programs that write to a pipe put 0, -1 or about 2 GB for the size.
            is_placeholder = 0x7FFF0000 <= size <= 0x80000000 or size >= 0xFFFF0000
            is_streamed = size == 0 or (size > available_size and is_placeholder)
            is_pcm16 = (byte_order, format_tag, bit_depth) == ("<", 1, 16) and channel_count > 0
            data_size = available_size if is_streamed else size
            return WavHeader(is_pcm16, is_streamed, rate, channel_count, offset, data_size)
    return None


def parse_mp3_header(file: AudioFile) -> Mp3Header | None:
    """Return the header of an MP3 file that declares its size, or else None."""
    stream_offset = 0
    if file.head.startswith(b"ID3"):
        stream_offset = 10 + sum(byte << shift for byte, shift in zip(file.head[6:10], (21, 14, 7, 0)))
    match = MP3_SIZE_PATTERN.match(file.read_bytes(stream_offset, 64))
    return Mp3Header(stream_offset, int.from_bytes(match[2]), is_xing=bool(match[1])) if match else None


def _iterate_chunks(
    file: AudioFile, offset: int, header_format: str, alignment: int
) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name, the data offset and the declared size of each chunk from `offset` on."""
    header_size = struct.calcsize(header_format)
    for _ in range(MAX_CHUNK_COUNT):
        if not 0 <= offset <= file.size - header_size:
            return
        name, size = struct.unpack(header_format, file.read_bytes(offset, header_size))
        yield name, offset + header_size, size
        offset += header_size + size + size % alignment


def _parse_aiff_min_size(file: AudioFile) -> int:
    chunks = _iterate_chunks(file, 12, ">4sI", alignment=2)
    data_end = next((offset + size for name, offset, size in chunks if name == b"SSND"), 0)
    return data_end - PADDING_TOLERANCE_BYTES


def _parse_caf_min_size(file: AudioFile) -> int:
    chunks = _iterate_chunks(file, 8, ">4sq", alignment=1)
    return next((offset + size for name, offset, size in chunks if name == b"data"), 0)


def _parse_au_min_size(file: AudioFile) -> int:
    data_offset = int.from_bytes(file.head[4:8])
    data_size = int.from_bytes(file.head[8:12], signed=True)  # -1 if it is unknown.
    return data_offset + data_size - PADDING_TOLERANCE_BYTES


def _parse_w64_min_size(file: AudioFile) -> int:
    return int.from_bytes(file.head[16:24], "little", signed=True) - PADDING_TOLERANCE_BYTES


def _parse_rf64_min_size(file: AudioFile) -> int:
    if file.head[12:16] != b"ds64":
        return 0
    return 8 + int.from_bytes(file.head[20:28], "little", signed=True) - PADDING_TOLERANCE_BYTES


def _parse_sphere_min_size(file: AudioFile) -> int:
    header_size = re.match(rb"NIST_1A\s+(\d{1,9})", file.head)
    fields = dict(re.findall(rb"(\w+) -\w+ (\d{1,18})\s", file.head))
    if not header_size or b"embedded" in file.head:  # Compressed samples have no fixed size.
        return 0
    channel_size = int(fields.get(b"sample_count", 0)) * int(fields.get(b"sample_n_bytes", 1))
    if file.size == int(header_size[1]) + channel_size:  # Some LDC corpora count both channels together.
        return 0
    return int(header_size[1]) + channel_size * int(fields.get(b"channel_count", 1))


def _parse_ogg_min_size(file: AudioFile) -> int:
    """Return the declared end of the last page."""
    tail = file.read_bytes(max(0, file.size - MAX_OGG_PAGE_BYTES), MAX_OGG_PAGE_BYTES)
    page = tail[tail.rfind(b"OggS\0") :]
    segment_count = int.from_bytes(page[OGG_PAGE_HEADER_BYTES - 1 : OGG_PAGE_HEADER_BYTES])
    segment_sizes = page[OGG_PAGE_HEADER_BYTES:][:segment_count]
    return file.size - len(page) + OGG_PAGE_HEADER_BYTES + segment_count + sum(segment_sizes)


def _parse_mp3_min_size(file: AudioFile) -> int:
    header = parse_mp3_header(file)
    if header is None or header.stream_size == file.size:  # Some encoders count the tags too.
        return 0
    return header.stream_offset + header.stream_size - int(MP3_SIZE_TOLERANCE * header.stream_size)


MIN_SIZE_PARSERS: dict[bytes, Callable[[AudioFile], int]] = {
    b"FORM": _parse_aiff_min_size,
    b"caff": _parse_caf_min_size,
    b".snd": _parse_au_min_size,
    b"riff": _parse_w64_min_size,
    b"RF64": _parse_rf64_min_size,
    b"NIST": _parse_sphere_min_size,
    b"OggS": _parse_ogg_min_size,
}
"""By file signature: the smallest size of a complete file, in bytes. MP3 has no fixed signature."""
