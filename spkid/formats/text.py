"""Reading users' text files, with encoding detection, gzip decompression and a size limit."""

import gzip
import math
import os
import zlib
from typing import BinaryIO

from spkid.errors import SpkidError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""In order of preference."""
MAX_GZIP_RATIO = 256
"""Lists compress by a ratio of up to about 100, and a decompression bomb by 1,000."""
MIN_GZIP_LIMIT_BYTES = 2**22


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """Return the text of a file of at most `limit_bytes`, decompressed if its name ends in `.gz`.

    A byte order mark is removed. Line terminators are unchanged.
    """
    try:
        with open(path, "rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size  # It is 0 for a pipe.
            if file_bytes > limit_bytes:
                content = b""
            elif os.fspath(path).lower().endswith(".gz"):
                content = _read_gzip(file, file_bytes, limit_bytes)
            else:
                content = file.read((file_bytes or limit_bytes) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise SpkidError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if max(file_bytes, len(content)) > limit_bytes:
        raise SpkidError(f"{path} is larger than the limit of {limit_bytes:,} bytes for this kind of file.")
    text = _decode_text(content)
    if text is None or "\0" in text:
        raise SpkidError(f"{path} is not a text file. Save it as plain text or CSV, in UTF-8.")
    return text.removeprefix("\ufeff")


def _read_gzip(file: BinaryIO, compressed_bytes: int, limit_bytes: int) -> bytes:
    if compressed_bytes:
        limit_bytes = min(limit_bytes, max(MIN_GZIP_LIMIT_BYTES, MAX_GZIP_RATIO * compressed_bytes))
    content = gzip.GzipFile(fileobj=file).read(limit_bytes + 1)
    if len(content) > limit_bytes:
        raise SpkidError(
            f"{file.name} decompresses to more than the limit of {limit_bytes:,} bytes for a gzip file of "
            "its kind and size. Decompress it with gunzip, or split it."
        )
    return content


def _decode_text(content: bytes) -> str | None:
    """Decode `content` with the first of the `ENCODINGS` that fits it, if any does."""
    from charset_normalizer import from_bytes

    # Lists of names do not resemble natural language, so the plausibility threshold is disabled.
    matches = from_bytes(content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    return str(min(matches, key=lambda match: ENCODINGS.index(match.encoding))) if matches else None
