"""The digest of an audio file in cache keys, which covers its content and the way that it is decoded."""

import re

from spkid.audio.decoders import open_source
from spkid.audio.decoders.source import AudioFile, AudioSourceError
from spkid.formats.digests import compute_file_digest, compute_value_digest

TIMELINE_VERSION = 2
"""Raise it when files with a late start, gaps, chained streams or several tracks give other samples."""
CONTAINER_SIGNATURE = re.compile(
    rb"OggS|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|RIFF.{4}AVI |.{4}(?:ftyp|moov|mdat|wide|free|skip)", re.S
)
"""Ogg, Matroska, ASF, AVI and MP4."""


def compute_audio_file_digest(path: str) -> int:
    """Return the file's content digest, combined with `TIMELINE_VERSION` only if that affects its samples."""
    digest = compute_file_digest(path)
    return compute_value_digest(digest, TIMELINE_VERSION) if _has_irregular_timeline(path) else digest


def _has_irregular_timeline(path: str) -> bool:
    with AudioFile.from_path(path) as file:
        if not CONTAINER_SIGNATURE.match(file.head):
            return False
    try:
        if file.head.startswith(b"OggS"):
            from spkid.audio.decoders.ogg import is_plain_ogg

            return not is_plain_ogg(path)
        with open_source(path, needs_seek=False) as source:
            return bool(source.track_channel_counts) or source.has_gaps()
    except AudioSourceError:  # Probing the file reports the cause.
        return False
