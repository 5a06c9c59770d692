"""Compiled networks in the user's cache. Each file is a blob, followed by its checksum."""

from collections.abc import Buffer
from contextlib import suppress
from pathlib import Path

import numpy as np

from spkid.arrays import Array
from spkid.formats.atomic import get_user_cache_directory, open_atomic
from spkid.formats.checksums import CHECKSUM_BYTES
from spkid.formats.digests import compute_checksum, compute_value_digest


def get_blob_path(*key_values: str | int) -> Path:
    """Return the path of the blob that `key_values` identify. It may not exist."""
    return get_user_cache_directory() / f"{compute_value_digest(*key_values):016x}.blob"


def map_blob(path: Path) -> Array | None:
    """Return the memory-mapped bytes of a blob, or None if the file is missing, unreadable or corrupt."""
    try:
        content = np.memmap(path, mode="c")
    except OSError, ValueError:
        return None
    blob = content[:-CHECKSUM_BYTES]
    return blob if compute_checksum(blob.data) == content[-CHECKSUM_BYTES:].tobytes() else None


def write_blob(path: Path, blob: Buffer) -> None:
    """Write `blob` to `path`, if that is possible. A failure only slows the next start."""
    with suppress(OSError), open_atomic(path) as file:
        file.writelines([blob, compute_checksum(blob)])
