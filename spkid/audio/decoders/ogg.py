"""The Ogg files that libsndfile misreads: it decodes only the first stream, and ignores timestamp gaps."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import pairwise

from spkid.audio.decoders.composite import SourcePart, concatenate_parts
from spkid.audio.decoders.ffmpeg import open_ffmpeg
from spkid.audio.decoders.source import AudioSource
from spkid.formats.digests import compute_stat_digest

PAGE_START = b"OggS\0"
STREAM_START = PAGE_START + b"\x02" + bytes(8)
"""A page with the beginning-of-stream flag and granule position 0."""


def is_plain_ogg(path: str) -> bool:
    """Return whether the file is one audio stream with contiguous timestamps."""
    return _is_plain_ogg(path, compute_stat_digest(os.stat(path)))


@lru_cache(maxsize=1024)
def _is_plain_ogg(path: str, _stat_digest: int) -> bool:
    if len(_find_link_ranges(path)) > 1:
        return False
    with open_ffmpeg(path, b"") as source:
        return not (source.track_channel_counts or source.has_gaps())


@contextmanager
def open_ogg(path: str) -> Iterator[AudioSource]:
    """Open each link of a chained file separately, as FFmpeg rejects a change of codec or channels."""
    if links := _scan_links(path, compute_stat_digest(os.stat(path))):
        yield concatenate_parts(links)
    else:
        with open_ffmpeg(path, b"") as source:
            yield source


@lru_cache(maxsize=64)
def _scan_links(path: str, _stat_digest: int) -> list[SourcePart]:
    """Return the links of a chained file, or an empty list if it is not chained."""
    byte_ranges = _find_link_ranges(path)
    if len(byte_ranges) == 1:
        return []
    links = []
    for byte_range in byte_ranges:
        open_link = partial(open_ffmpeg, path, b"", byte_range)
        with open_link() as source:
            links.append(SourcePart(open_link, source.rate, source.channel_count, source.length()))
    return links


def _find_link_ranges(path: str) -> list[tuple[int, int]]:
    """Return the byte range of each link. Consecutive first pages are the parallel streams of one link."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        link_offsets = [0]
        previous_offset = 0
        while (offset := content.find(STREAM_START, previous_offset + 1)) > 0:
            if content.find(PAGE_START, previous_offset + 1) < offset:
                link_offsets.append(offset)
            previous_offset = offset
        return list(pairwise([*link_offsets, len(content)]))
