"""Reads a virtual dataset from its shards. After a shard's chunks are located, no read takes HDF5's lock."""

import math
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from spkid.arrays import Array
from spkid.formats.checksums import ChecksummedFile


class ChunkTable(NamedTuple):
    """The location of one dataset's rows in a shard."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    byte_offsets: list[int]
    """Of each chunk, in row order."""


def _get_file_version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _read_chunk_table(dataset: h5py.Dataset) -> ChunkTable:
    chunks: list[h5py.h5d.StoreInfo] = []
    dataset.id.chunk_iter(chunks.append)
    byte_offsets = [chunk.byte_offset for chunk in sorted(chunks, key=lambda chunk: chunk.chunk_offset)]
    return ChunkTable(dataset.shape, dataset.dtype, dataset.chunks[0], byte_offsets)


class ShardFile:
    """The datasets `names` of the shard at `path`, as `ArchiveWriter.append_rows` wrote them.

    The file is open only during a read, as an experiment can have more shards than a process has descriptors.
    """

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path = path
        with ChecksummedFile(path) as stream, h5py.File(stream, "r") as file:
            self.chunk_tables = {name: _read_chunk_table(file[name]) for name in names if name in file}
            self._checksums = stream.checksums
            self._version = _get_file_version(stream.fileno())

    def read_into(self, name: str, requests: Iterable[tuple[int, Array]]) -> None:
        """For each start row and contiguous array of `requests`, fill that from the dataset `name`."""
        with open(self.path, "rb", buffering=0) as file:
            if _get_file_version(file.fileno()) != self._version:
                raise OSError(f"its shard {self.path} changed during the run")
            for start_row, target in requests:
                self._read_chunks(file.fileno(), self.chunk_tables[name], start_row, target)

    def _read_chunks(self, descriptor: int, table: ChunkTable, start_row: int, target: Array) -> None:
        values = target if target.dtype == table.dtype else np.empty(target.shape, table.dtype)
        content = memoryview(values.reshape(-1).view(np.uint8))
        row_bytes = table.dtype.itemsize * math.prod(table.shape[1:])
        chunk_bytes = table.chunk_rows * row_bytes
        chunk_index, chunk_offset = divmod(start_row * row_bytes, chunk_bytes)
        while content:
            byte_count = min(chunk_bytes - chunk_offset, len(content))
            file_offset = table.byte_offsets[chunk_index] + chunk_offset
            self._checksums.read_into(descriptor, content[:byte_count], file_offset)
            content = content[byte_count:]
            chunk_index += 1
            chunk_offset = 0
        if values is not target:
            target[:] = values


class ShardSet:
    """The shards of one archive, in `directory`. Each is opened on the first read of `dataset_names`."""

    def __init__(self, directory: Path, dataset_names: list[str]) -> None:
        self._directory = directory
        self._dataset_names = dataset_names
        self._files: dict[str, ShardFile] = {}

    def open_shard(self, shard_name: str) -> ShardFile:
        """Return the shard `shard_name`. Threads that race here only repeat each other's work."""
        if shard_name not in self._files:
            self._files[shard_name] = ShardFile(self._directory / shard_name, self._dataset_names)
        return self._files[shard_name]


class ShardedDataset:
    """The virtual `dataset` of an index, which is sliced like an `h5py.Dataset`.

    It keeps no reference to `dataset`. That one's property list refers to the index's stream, and HDF5 would
    crash on releasing it after the interpreter has exited.
    """

    def __init__(self, name: str, dataset: h5py.Dataset, shards: ShardSet) -> None:
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype: np.dtype = dataset.dtype
        self.ndim = len(self.shape)
        self._name = name
        self._shards = shards
        sources = dataset.virtual_sources()
        self._shard_names = [Path(source.dset_name).parent.name for source in sources]
        start_rows = [source.vspace.get_select_bounds()[0][0] for source in sources]
        self._row_offsets = [*start_rows, len(self)]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: slice | tuple[()]) -> Array:
        start, stop, _ = (selection or slice(None)).indices(len(self))
        values = np.empty((stop - start, *self.shape[1:]), self.dtype)
        self.read_runs([(start, values)])
        return values

    def read_runs(self, runs: Iterable[tuple[int, Array]]) -> None:
        """For each start row and contiguous array of `runs`, fill that. Each shard is opened once."""
        requests_by_shard: dict[int, list[tuple[int, Array]]] = defaultdict(list)
        for row, target in runs:
            while target.size:
                index = bisect_right(self._row_offsets, row) - 1
                start, stop = self._row_offsets[index : index + 2]
                requests_by_shard[index].append((row - start, target[: stop - row]))
                target = target[stop - row :]
                row = stop
        for index, requests in requests_by_shard.items():
            start, stop = self._row_offsets[index : index + 2]
            shard = self._shards.open_shard(self._shard_names[index])
            if shard.chunk_tables[self._name].shape != (stop - start, *self.shape[1:]):
                raise OSError(f"its shard {shard.path} has other rows than the index lists")
            shard.read_into(self._name, requests)
