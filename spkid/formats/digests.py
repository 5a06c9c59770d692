"""Every hash that spkid stores. Released files hold these values, so no algorithm here may change.

- A checksum is `CHECKSUM_BYTES` bytes that detect damage to stored data.
- A digest is a positive 63-bit integer that identifies a file or a recording. Callers use 0 for unknown.
- A key is `KEY_LENGTH` hexadecimal digits that identify an archive or a model.
"""

import hashlib
import json
import os
import stat
import time
import zlib
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_digest, xxh3_128

from spkid.arrays import Array, Batch, make_batch_slices
from spkid.formats.atomic import open_atomic
from spkid.parallel import map_in_threads

CHECKSUM_BYTES = 8
KEY_LENGTH = 20
READ_BLOCK_BYTES = 1 << 20
MIN_FILE_BATCH_COUNT = 12
MAX_FILE_BATCH_SIZE = 256
TIMESTAMP_RESOLUTION_SECONDS = 2
"""A file that was modified this recently can be modified again without a change in its timestamps."""
UNREADABLE_FILE_DIGEST = 1
"""The digest of a file that exists but cannot be read. The audio check reports the cause."""


def compute_checksum(content: Buffer) -> bytes:
    """Return the XXH3 checksum of `content`."""
    return xxh3_64_digest(content)


def compute_value_checksum(*values: Any) -> bytes:
    """Return the checksum of the MessagePack encoding of `values`."""
    return compute_checksum(msgspec.msgpack.encode(values))


def _read_blocks(path: str | os.PathLike[str]) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while block := file.read(READ_BLOCK_BYTES):
            yield block


def compute_file_crc32(path: str | os.PathLike[str]) -> int:
    """Return the CRC-32 of a file, which an experiment directory records for each result file."""
    crc = 0
    for block in _read_blocks(path):
        crc = zlib.crc32(block, crc)
    return crc


def compute_file_sha256(path: str | os.PathLike[str]) -> str:
    """Return the hexadecimal SHA-256 of a file, for comparison with a published one."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_json_key(*values: Any) -> str:
    """Return the key of JSON-serializable `values`. The order of a mapping's items has no effect."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]


def compute_column_key(columns: Iterable[Array]) -> str:
    """Return the key of the content of text or numeric `columns`."""
    hasher = hashlib.sha256()
    for column in columns:
        is_text = column.dtype.kind == "T"
        content = "\0".join(column.tolist()).encode() if is_text else column.tobytes()
        hasher.update(b"%d:" % len(content))
        hasher.update(content)
    return hasher.hexdigest()[:KEY_LENGTH]


def compute_buffer_key(buffers: Iterable[Buffer]) -> str:
    """Return the key of the concatenated `buffers`, by a hash that is fast enough for a whole model."""
    hasher = xxh3_128()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.hexdigest()[:KEY_LENGTH]


def _finalize_digest(hasher: xxh3_64) -> int:
    return (hasher.intdigest() >> 1) or 1


def compute_value_digest(*values: str | int | float | bytes) -> int:
    """Return the digest of the MessagePack encoding of `values`."""
    return _finalize_digest(xxh3_64(msgspec.msgpack.encode(values)))


def compute_file_digest(path: str) -> int:
    """Return the digest of all the bytes of a file."""
    hasher = xxh3_64()
    for block in _read_blocks(path):
        hasher.update(block)
    return _finalize_digest(hasher)


def compute_stat_digest(status: os.stat_result) -> int:
    """Return a digest that changes whenever the file's content does, and often when it does not."""
    return compute_value_digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


class WaveformHasher:
    """Hashes all the samples of a recording at its native rate, so lossless copies have the same digest.

    `int(hasher)` is the digest of the samples so far.
    """

    def __init__(self) -> None:
        self._hasher = xxh3_64()

    def hash_chunks(self, chunks: Iterable[Array]) -> Iterator[Array]:
        """Yield each of the `chunks` of samples unchanged, after adding it to the digest."""
        for chunk in chunks:
            self._hasher.update(np.ascontiguousarray(chunk, np.float32).data)
            yield chunk

    def __int__(self) -> int:
        return _finalize_digest(self._hasher)


def compute_waveform_digest(chunks: Iterable[Array]) -> int:
    """Return the digest of a recording from its consecutive `chunks` of samples."""
    hasher = WaveformHasher()
    for _ in hasher.hash_chunks(chunks):
        pass
    return int(hasher)


def compute_prefix_digest(content: bytes) -> int:
    """Return the digest of the start of a recording, which the column `opening` stores."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 1


def match_recordings(recordings: Batch, candidates: Batch) -> Array:
    """Return a mask of the `recordings` that are among the `candidates`.

    Both have the columns `wave_digest` and `opening`. A pair is compared by `wave_digest`, or by the prefix
    digest in `opening` if either `wave_digest` is 0.
    """
    digests = recordings["wave_digest"]
    prefixes = recordings["opening"]
    candidate_digests = candidates["wave_digest"]
    candidate_prefixes = candidates["opening"]
    matches_known = np.isin(digests, candidate_digests)
    matches_unknown = np.isin(prefixes, candidate_prefixes[candidate_digests == 0])
    return np.where(digests == 0, np.isin(prefixes, candidate_prefixes), matches_known | matches_unknown)


def _read_stat_digest(path: str) -> tuple[int, bool]:
    """Return the stat digest, or 0 if `path` is no regular file, and whether any edit will change it."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return 0, False
    if not stat.S_ISREG(status.st_mode):
        return 0, False
    return compute_stat_digest(status), time.time() - status.st_ctime > TIMESTAMP_RESOLUTION_SECONDS


def _hash_files(
    compute_digest: Callable[[str], int], paths: list[str]
) -> tuple[dict[str, int], dict[int, int]]:
    """Return the digest of each of `paths` that is a regular file, and the cache entries for them."""
    digests = {}
    entries = {}
    for path in paths:
        stat_digest, is_cacheable = _read_stat_digest(path)
        if stat_digest:
            digests[path] = UNREADABLE_FILE_DIGEST
            with suppress(OSError):
                digests[path] = compute_digest(path)
                if is_cacheable:
                    entries[stat_digest] = digests[path]
    return digests, entries


class FileDigestCache:
    """Computes the digests of many files, without reading those whose stat digest is in `cache_path`.

    `map_batches` is a parallel `map`. It may run in processes if `compute_digest` can be pickled.
    """

    def __init__(
        self,
        compute_digest: Callable[[str], int],
        cache_path: Path | None = None,
        map_batches: Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]] = map_in_threads,
    ) -> None:
        self._compute_digest = compute_digest
        self._map_batches = map_batches
        self._cache_path = cache_path
        # Both map a file's stat digest to the digest of its content.
        self._loaded_entries: dict[int, int] = {}
        self._current_entries: dict[int, int] = {}
        if cache_path and cache_path.is_file():
            with suppress(msgspec.DecodeError):
                self._loaded_entries = msgspec.msgpack.decode(cache_path.read_bytes(), type=dict[int, int])

    def get_digests(self, paths: Iterable[str]) -> dict[str, int]:
        """Return the digest of each path, which is 0 if the path is not a regular file."""
        digests = dict.fromkeys(paths, 0)
        if self._loaded_entries:
            for path in digests:
                stat_digest, _ = _read_stat_digest(path)
                if stat_digest in self._loaded_entries:
                    digests[path] = self._current_entries[stat_digest] = self._loaded_entries[stat_digest]
        new_paths = [path for path, digest in digests.items() if not digest]
        batch_size = min(len(new_paths) // MIN_FILE_BATCH_COUNT + 1, MAX_FILE_BATCH_SIZE)
        batches = [new_paths[rows] for rows in make_batch_slices(len(new_paths), batch_size)]
        for batch_digests, entries in self._map_batches(partial(_hash_files, self._compute_digest), batches):
            digests |= batch_digests
            self._current_entries |= entries
        return digests

    def save(self) -> None:
        """Replace the cache file with the entries of the files seen since it was loaded, if they differ."""
        if self._cache_path and self._current_entries != self._loaded_entries:
            with open_atomic(self._cache_path) as file:
                file.write(msgspec.msgpack.encode(self._current_entries))
