"""Joins shards into one archive, and copies an archive with its shards to a single file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spkid.arrays import Arrays
from spkid.formats.archive import OFFSETS_SUFFIX, Archive, ArchiveWriter, VirtualSource, create_archive
from spkid.formats.atomic import copy_atomically, remove_stale_partial_files

MAX_COPIED_BYTES = 1 << 24
"""Shards up to this total size are copied, which takes milliseconds and leaves a single file."""


class ShardSummary(NamedTuple):
    """What an index needs of the shard at `path`."""

    path: Path
    vectors: Arrays
    """Its datasets of text, or with one number per row, which the index copies."""
    matrices: dict[str, VirtualSource]
    """Its other datasets."""


def read_shard_summary(path: Path) -> ShardSummary:
    """Return the summary of the shard at `path`."""
    shard = Archive(path)
    summary = ShardSummary(path, {}, {})
    descriptions = shard.describe_datasets()
    for name, (shape, dtype) in descriptions.items():
        if (len(shape) > 1 or name + OFFSETS_SUFFIX in descriptions) and dtype != "text":
            summary.matrices[name] = VirtualSource(path.name, shape, np.dtype(dtype))
        else:
            summary.vectors[name] = np.concatenate(list(shard.read_stored_blocks(name)))
    return summary


def join_shards(writer: ArchiveWriter, shards: Sequence[ShardSummary], shard_directory: Path | None) -> None:
    """Give `writer` the rows of `shards`, in order.

    Large shards are moved to `shard_directory`, beside the archive, which becomes an index over them.
    Without `shard_directory`, their rows are copied.
    """
    vectors = _group_by_name(shard.vectors for shard in shards)
    matrices = _group_by_name(shard.matrices for shard in shards)
    for name, parts in vectors.items():
        values_name = name.removesuffix(OFFSETS_SUFFIX)
        if values_name != name and (values_name in matrices or values_name in vectors):
            writer.append_rows({name: np.concatenate([[0], *map(np.diff, parts)]).cumsum()})
        else:
            writer.append_rows({name: np.concatenate(parts)})
    matrix_shards = [shard for shard in shards if shard.matrices]
    byte_count = sum(shard.path.stat().st_size for shard in matrix_shards)
    if shard_directory and byte_count > MAX_COPIED_BYTES:
        writer.write_virtual_datasets(matrices, shard_directory.name)
        shard_directory.mkdir()
        for shard in matrix_shards:
            shard.path.rename(shard_directory / shard.path.name)
    else:
        for shard in matrix_shards:
            _copy_datasets(Archive(shard.path), shard.matrices, writer)


def _group_by_name[T](mappings: Iterable[Mapping[str, T]]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for mapping in mappings:
        for name, value in mapping.items():
            groups[name].append(value)
    return groups


def copy_archive(source: Path, destination: Path) -> None:
    """Write the archive at `source` to `destination` atomically, as one file that needs no shards."""
    archive = Archive(source)
    if not archive.shard_paths:
        copy_atomically(source, destination)
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_partial_files(destination)
    with create_archive(destination, archive.origin) as writer:
        _copy_datasets(archive, archive.describe_datasets(), writer)


def _copy_datasets(archive: Archive, names: Iterable[str], writer: ArchiveWriter) -> None:
    for name in names:
        for block in archive.read_stored_blocks(name):
            writer.append_rows({name: block})
