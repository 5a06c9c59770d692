"""HDF5 archives: named arrays, with an `origin` record that says how they were made.

A ragged column `x` is one matrix `x` and `x_offsets`: row i is `x[x_offsets[i] : x_offsets[i + 1]]`.
A float16 dataset is read as float32.

An *index* is an archive whose large datasets are virtual: their rows are in shards, in a directory beside it.
"""

import json
import math
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from spkid.arrays import Array, Batch, make_batch_slices, ragged
from spkid.errors import SpkidError
from spkid.formats import migrations
from spkid.formats.atomic import DEFAULT_MODE, replace_atomically
from spkid.formats.checksums import ChecksummedFile, ChecksummingWriter, append_checksums
from spkid.formats.float16 import convert_to_float32
from spkid.formats.hdf5 import create_hdf5_file, map_datasets
from spkid.formats.sharded_dataset import ShardedDataset, ShardSet
from spkid.ragged_offsets import RaggedOffsets

FORMAT_VERSION = 2
INDEX_FORMAT_VERSION = 3
"""Only an index has this version, so that an earlier spkid still reads every other archive."""
SHARD_LINK_GROUP = "shards"
SHARD_DIRECTORY_ATTRIBUTE = "shard_directory"
MAX_COPY_BLOCK_BYTES = 1 << 24
HDF5_SIGNATURE_BYTES = 8
OFFSETS_SUFFIX = "_offsets"
MAX_CHUNK_BYTES = 1 << 20
MIN_VECTOR_CHUNK_ROWS = 1024
MAX_CACHED_VECTOR_ROWS = 500_000
"""A one-dimensional dataset up to this length is read once, so that no block waits for HDF5's lock for it."""


class Archive(Mapping[str, Array]):
    """A read-only mapping of the columns in one `group` of an archive. The file is opened on first use."""

    def __init__(self, path: Path, group: str = "/") -> None:
        self.path = path
        self.group = group
        self._column_cache: dict[str, Array] = {}
        self._column_cache_lock = threading.Lock()
        self._vector_cache: dict[str, Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Archive, (self.path, self.group)

    def __hash__(self) -> int:
        return hash((self.path, self.group))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Archive) and (self.path, self.group) == (other.path, other.group)

    def __iter__(self) -> Iterator[str]:
        return iter(self._column_names)

    def __len__(self) -> int:
        return len(self._column_names)

    def __contains__(self, name: object) -> bool:
        return name in self._column_names

    def __getitem__(self, name: str) -> Array:
        """Return a whole column, which stays in memory until `clear_cache`."""
        with self._column_cache_lock:
            if name not in self._column_cache:
                self._column_cache[name] = self._read_column(name)
            return self._column_cache[name]

    @cached_property
    def origin(self) -> dict[str, Any]:
        """The record that was given to `create_archive`, in the form of the current format version."""
        with self._translate_errors():
            return migrations.upgrade_archive_origin(self._version, json.loads(self._file.attrs["origin"]))

    @cached_property
    def shard_paths(self) -> list[Path]:
        """The shards that it is an index over, if any. A missing one raises `SpkidError`."""
        with self._translate_errors():
            if self._version < INDEX_FORMAT_VERSION:
                return []
            directory = self.path.resolve().with_name(self._file.attrs[SHARD_DIRECTORY_ATTRIBUTE])
            names = list(self._file[SHARD_LINK_GROUP])
            existing_names = os.listdir(directory) if directory.is_dir() else []
        if missing_names := sorted(set(names).difference(existing_names)):
            raise SpkidError(
                f"{self.path} is an index over {len(names)} shards, and lacks {len(missing_names)}, such as "
                f"{directory / missing_names[0]}. Copy that directory with it, or have its stage write a "
                "single file, as `spkid extract-feats --feats-test FILE` does. If the shards of an "
                f"experiment are lost, delete {self.path.resolve()} and run again."
            )
        return [directory / name for name in names]

    def count_bytes(self) -> int:
        """Return the size of its file and its shards."""
        return sum(path.stat().st_size for path in [self.path, *self.shard_paths])

    def clear_cache(self) -> None:
        """Release the whole columns that have been read."""
        with self._column_cache_lock:
            self._column_cache = {}

    def count_rows(self, name: str) -> int:
        """Return the length of the column `name` without reading it."""
        with self._translate_errors():
            offsets = self._datasets.get(name + OFFSETS_SUFFIX)
            return len(self._datasets[name]) if offsets is None else len(offsets) - 1

    def describe_datasets(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Return the shape and the dtype's name of every dataset in the group and its subgroups."""
        with self._translate_errors():
            return map_datasets(self._file[self.group], _describe_dataset)

    def read_rows(self, name: str, rows: Array) -> Array:
        """Read the column `name` at the indices `rows`. Only a one-dimensional one is read beyond them."""
        with self._translate_errors():
            if self._is_ragged(name):
                return ragged(row for run in _find_runs(rows) for row in self._read_ragged_rows(name, run))
            dataset = self._datasets[name]
            if len(rows) and (name in self._vector_cache or dataset.ndim == 1):
                return self._read_selection(name, slice(rows.min(), rows.max() + 1))[rows - rows.min()]
            runs = _find_runs(rows)
            if len(runs) <= 1:
                return self._read_selection(name, runs[0] if runs else slice(0))
            values = np.empty((len(rows), *dataset.shape[1:]), dataset.dtype)
            targets = RaggedOffsets([run.stop - run.start for run in runs]).split(values)
            if isinstance(dataset, ShardedDataset):
                dataset.read_runs((run.start, target) for run, target in zip(runs, targets))
            else:
                for run, target in zip(runs, targets):
                    dataset.read_direct(target, run)
            return convert_to_float32(values)

    def read_stored_blocks(self, name: str) -> Iterator[Array]:
        """Yield the rows of the dataset `name` in its stored dtype, in at least one block of bounded size."""
        with self._translate_errors():
            dataset = self._datasets[name]
            source = dataset.astype("T") if dataset.dtype == object else dataset
            row_bytes = max(dataset.dtype.itemsize * math.prod(dataset.shape[1:]), 1)
            for rows in make_batch_slices(max(len(dataset), 1), max(MAX_COPY_BLOCK_BYTES // row_bytes, 1)):
                yield source[rows]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Replace an error from reading the file with a `SpkidError` that gives its probable cause."""
        try:
            yield
        except (OSError, RuntimeError, KeyError, json.JSONDecodeError) as error:
            if not self.path.exists():
                raise SpkidError(f"{self.path} does not exist.") from error
            if isinstance(error, OSError) and error.errno:  # A system call failed; the file may be intact.
                raise SpkidError(f"Cannot read {error.filename or self.path}: {error.strerror}.") from error
            if self.path.stat().st_size > HDF5_SIGNATURE_BYTES and not h5py.is_hdf5(self.path):
                raise SpkidError(
                    f"{self.path} is not a spkid archive or model. A store of speakers goes after --speakers."
                ) from error
            raise SpkidError(
                f"{self.path} is cut short, damaged or not a spkid archive ({error}). Copy it again or, "
                "if it is one of an experiment's archives, delete it and run again."
            ) from error

    @cached_property
    def _file(self) -> h5py.File:
        with self._translate_errors():
            stream = ChecksummedFile(self.path)
            try:
                file = h5py.File(stream, "r", rdcc_nbytes=0)
            except BaseException:
                stream.close()
                raise
            # HDF5 calls the stream when it closes the file, so that must precede interpreter shutdown.
            weakref.finalize(self, _close_file, file, stream)
            return file

    @cached_property
    def _version(self) -> int:
        with self._translate_errors():
            version = int(self._file.attrs["format_version"])
        if version > INDEX_FORMAT_VERSION:
            raise SpkidError(f"{self.path} has format version {version}: it needs a newer spkid.")
        return version

    @cached_property
    def _datasets(self) -> dict[str, Any]:
        """Opened once, because every HDF5 call waits for a global lock, which a writer may hold for long."""
        with self._translate_errors():
            version = self._version
            group = self._file.get(self.group, {})
            members = {name: group[name] for name in group}
            datasets = {name: member for name, member in members.items() if isinstance(member, h5py.Dataset)}
            if self.shard_paths:
                virtual_names = [name for name, dataset in datasets.items() if dataset.is_virtual]
                shards = ShardSet(self.shard_paths[0].parent, virtual_names)
                datasets |= {name: ShardedDataset(name, datasets[name], shards) for name in virtual_names}
            return migrations.upgrade_archive_datasets(version, self.group, datasets)

    @cached_property
    def _column_names(self) -> list[str]:
        offset_names = {name + OFFSETS_SUFFIX for name in self._datasets}
        return [name for name in self._datasets if name not in offset_names]

    def _is_ragged(self, name: str) -> bool:
        return name + OFFSETS_SUFFIX in self._datasets

    def _read_column(self, name: str) -> Array:
        if name not in self:
            raise KeyError(name)
        with self._translate_errors():
            if self._is_ragged(name):
                return self.read_rows(name, np.arange(self.count_rows(name)))
            return self._read_selection(name, ())

    def _read_selection(self, name: str, selection: slice | tuple[()]) -> Array:
        if name in self._vector_cache:
            return self._vector_cache[name][selection]
        dataset = self._datasets[name]
        source = dataset.astype("T") if dataset.dtype == object else dataset
        if dataset.ndim == 1 and len(dataset) <= MAX_CACHED_VECTOR_ROWS:
            return self._vector_cache.setdefault(name, convert_to_float32(source[()]))[selection]
        return convert_to_float32(np.asarray(source[selection]))

    def _read_ragged_rows(self, name: str, run: slice) -> list[Array]:
        offsets = self._read_selection(name + OFFSETS_SUFFIX, slice(run.start, run.stop + 1))
        values = self._read_selection(name, slice(offsets[0], offsets[-1]))
        return np.split(values, offsets[1:-1] - offsets[0])


def _describe_dataset(dataset: h5py.Dataset) -> tuple[tuple[int, ...], str]:
    return dataset.shape, "text" if dataset.dtype == object else str(dataset.dtype)


def _close_file(file: h5py.File, stream: ChecksummedFile) -> None:
    with stream:
        file.close()


def _find_runs(rows: Array) -> list[slice]:
    """Split the indices `rows` into slices of consecutive ones."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


class VirtualSource(NamedTuple):
    """One shard's part of a virtual dataset."""

    shard_name: str
    shape: tuple[int, ...]
    dtype: np.dtype


class ArchiveWriter:
    """Writes the arrays of a new archive. `origin` is stored last, so the caller can still add to it."""

    def __init__(self, file: h5py.File, origin: dict[str, Any]) -> None:
        self.origin = origin
        self._file = file
        self._resizable_datasets: dict[str, h5py.Dataset] = {}

    def write_arrays(self, arrays: Batch, group: str = "") -> None:
        """Write complete `arrays` to `group`. An object array is stored as a ragged column."""
        for name, values in arrays.items():
            dataset_path = f"{group}/{name}"
            array = np.asarray(values)
            if array.dtype == object:
                self._file[dataset_path + OFFSETS_SUFFIX] = np.cumsum([0, *map(len, array)])
                array = np.concatenate(array)
            self._file[dataset_path] = array

    def append_rows(self, batch: Batch) -> None:
        """Append the rows of `batch` to the columns of the root group, which are created on first use."""
        for name, column in batch.items():
            if column.dtype == object:
                dataset = self._resizable_datasets.get(name)
                offsets = np.cumsum([0 if dataset is None else len(dataset), *map(len, column)])
                self._extend_dataset(name + OFFSETS_SUFFIX, offsets if dataset is None else offsets[1:])
                column = np.concatenate(column)
            self._extend_dataset(name, column)

    def write_virtual_datasets(
        self, sources: Mapping[str, Sequence[VirtualSource]], directory_name: str
    ) -> None:
        """Make the archive an index, with one dataset for each name that concatenates its `sources`.

        The shards belong in the directory `directory_name`, beside the archive.
        """
        self._file.attrs[SHARD_DIRECTORY_ATTRIBUTE] = directory_name
        # HDF5 reads a missing source file as the fill value, but it fails on a dangling link to one.
        links = self._file.create_group(SHARD_LINK_GROUP)
        for shard_name in sorted({part.shard_name for parts in sources.values() for part in parts}):
            links[shard_name] = h5py.ExternalLink(f"{directory_name}/{shard_name}", "/")
        for name, parts in sources.items():
            dtype = np.result_type(*{part.dtype for part in parts})
            layout = h5py.VirtualLayout((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), dtype)
            start = 0
            for part in parts:
                if math.prod(part.shape):
                    source_path = f"{SHARD_LINK_GROUP}/{part.shard_name}/{name}"
                    layout[start : start + part.shape[0]] = h5py.VirtualSource(".", source_path, part.shape)
                start += part.shape[0]
            self._file.create_virtual_dataset(name, layout, np.nan if dtype.kind == "f" else None)

    def _extend_dataset(self, name: str, rows: Array) -> None:
        dataset = self._resizable_datasets.get(name)
        if dataset is not None and rows.dtype == np.float32 and dataset.dtype == np.float16:
            self._promote_to_float32(name)
        if name not in self._resizable_datasets:
            self._resizable_datasets[name] = self._create_resizable_dataset(name, rows)
        dataset = self._resizable_datasets[name]
        start = len(dataset)
        dataset.resize(start + len(rows), axis=0)
        dataset[start:] = rows

    def _create_resizable_dataset(self, name: str, first_rows: Array) -> h5py.Dataset:
        row_shape = first_rows.shape[1:]
        row_bytes = max(first_rows.itemsize * math.prod(row_shape), 1)
        max_chunk_rows = max(MAX_CHUNK_BYTES // row_bytes, 1)
        min_chunk_rows = MIN_VECTOR_CHUNK_ROWS if first_rows.ndim == 1 else 1
        chunk_rows = min(max(len(first_rows), min_chunk_rows), max_chunk_rows)
        is_text = first_rows.dtype.kind == "T"
        return self._file.create_dataset(
            name,
            (0, *row_shape),
            h5py.string_dtype() if is_text else first_rows.dtype,
            maxshape=(None, *row_shape),
            chunks=(chunk_rows, *row_shape),
            # Without a fill value to write, HDF5 writes the rows directly to the file.
            fill_time="ifset" if is_text else "never",
        )

    def _promote_to_float32(self, name: str) -> None:
        """Rewrite a float16 dataset as float32, so that it can take rows that overflow float16."""
        dataset = self._resizable_datasets.pop(name)
        del self._file[name]
        for rows in make_batch_slices(len(dataset), dataset.chunks[0]):
            self._extend_dataset(name, convert_to_float32(dataset[rows]))


@contextmanager
def create_archive(path: Path, origin: dict[str, Any], mode: int = DEFAULT_MODE) -> Iterator[ArchiveWriter]:
    """Yield the writer of an archive that appears at `path` atomically, with the permission bits `mode`."""
    with replace_atomically(path, mode) as partial_path, ChecksummingWriter(partial_path) as stream:
        with create_hdf5_file(stream) as file:
            writer = ArchiveWriter(file, origin)
            yield writer
            is_index = SHARD_DIRECTORY_ATTRIBUTE in file.attrs
            file.attrs["format_version"] = INDEX_FORMAT_VERSION if is_index else FORMAT_VERSION
            file.attrs["origin"] = json.dumps(writer.origin, ensure_ascii=False)
        append_checksums(stream, stream.page_checksums)
