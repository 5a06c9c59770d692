"""The file names in a cache directory. Each has the form `KIND-KEY.SUFFIX`."""

import re
from pathlib import Path

from spkid.formats.digests import KEY_LENGTH

_ENTRY_NAME_PATTERN = re.compile(rf"[\w-]+-[0-9a-f]{{{KEY_LENGTH}}}\.(h5|shards|parts|lock)")


def get_archive_path(cache_directory: Path, kind: str, key: str) -> Path:
    """Return the path of an archive. The archive is complete if this file exists."""
    return cache_directory / f"{kind}-{key}.h5"


def get_shard_directory(archive_path: Path) -> Path:
    """Return the directory that holds the shards of a complete archive, if that is an index."""
    return archive_path.with_suffix(".shards")


def count_archive_bytes(archive_path: Path) -> int:
    """Return the size of an archive in the cache, with its shards. No file is opened."""
    paths = [archive_path, *get_shard_directory(archive_path).glob("*.h5")]
    return sum(path.stat().st_size for path in paths if path.exists())


def get_work_directory(cache_directory: Path, kind: str, key: str) -> Path:
    """Return the directory that holds an unfinished job's shards."""
    return cache_directory / f"{kind}-{key}.parts"


def get_lock_path(archive_path: Path) -> Path:
    """Return the file that the builder of an archive locks."""
    return archive_path.with_suffix(".lock")


def list_cache_entries(cache_directory: Path) -> list[Path]:
    """Return the archives, their directories and their locks in `cache_directory`, and no other files."""
    return [path for path in cache_directory.iterdir() if _ENTRY_NAME_PATTERN.fullmatch(path.name)]


def list_archives(cache_directory: Path, kind: str) -> list[Path]:
    """Return the complete archives of `kind` in sorted order; none if `cache_directory` does not exist."""
    return sorted(cache_directory.glob(f"{kind}-{'?' * KEY_LENGTH}.h5"))
