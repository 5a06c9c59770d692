"""The utterance table. Its columns are in memory, in archives or computed, and are read lazily."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np

from spkid.arrays import (
    Array,
    Arrays,
    Batch,
    count_even_blocks,
    encode_labels,
    group_rows,
    make_batch_slices,
    ragged,
)
from spkid.formats.archive import Archive

SECONDS_PER_BLOCK = 600
POOLING_BATCH_SIZE = 256
Pooling = Literal["sum", "concatenate"]
"""How several rows of a column combine into one."""


class ColumnSource(Protocol):
    """The provider of one or more columns of a `Data` table."""

    def read_rows(self, name: str, rows: Array) -> Arrays:
        """Return `rows` of the column `name`, and of any other column that is computed along with it."""

    def get_archives(self, name: str) -> set[Archive]:
        """Return the archives that must exist before the column `name` can be read."""


@dataclass(frozen=True)
class Data:
    """An immutable table with `count` rows, usually one per utterance.

    `sources` has the provider of each column, and `pooling` the rules that `pool_rows` applies.
    """

    count: int
    sources: dict[str, ColumnSource]
    pooling: Mapping[str, Pooling] = field(default_factory=lambda: {"seconds": "sum"})

    @classmethod
    def from_columns(cls, columns: Arrays) -> Data:
        """Return a table of in-memory `columns`, which have equal lengths."""
        return cls(len(next(iter(columns.values()))), {}).with_columns(columns)

    def _with_source(self, names: Iterable[str], source: ColumnSource) -> Data:
        return replace(self, sources=self.sources | dict.fromkeys(names, source))

    def with_columns(self, columns: Arrays) -> Data:
        """Return the table with these in-memory columns added or replaced."""
        return self._with_source(columns, _MemoryColumns(columns))

    def with_stored_columns(self, names: Iterable[str], archive: Archive) -> Data:
        """Return the table with the columns `names` read from `archive`, which has the same rows."""
        return self._with_source(names, _ArchiveColumns(archive))

    def with_gathered_columns(
        self, names: Iterable[str], archives: list[Archive], archive_indices: Array, archive_rows: Array
    ) -> Data:
        """Return the table with the columns `names` read from several archives.

        Row i is row `archive_rows[i]` of `archives[archive_indices[i]]`.
        """
        return self._with_source(names, _GatheredColumns(archives, archive_indices, archive_rows))

    def with_computed_columns(
        self, names: Iterable[str], function: Callable[[Batch], Arrays], input_archives: set[Archive]
    ) -> Data:
        """Return the table with the columns `names` computed by `function` whenever they are read.

        `input_archives` are those that `function` depends on.
        """
        return self._with_source(names, _ComputedColumns(self, function, input_archives))

    def with_pooling(self, pooling: Mapping[str, Pooling]) -> Data:
        """Return the table with these pooling rules added, by column."""
        return replace(self, pooling={**self.pooling, **pooling})

    def select(self, rows: Array) -> Data:
        """Return a lazy view of the rows with these indices, which may repeat."""
        return Data(len(rows), dict.fromkeys(self.sources, _SelectedColumns(self, rows)), self.pooling)

    def pool_rows(self, key_column: str) -> Data:
        """Return one row per value of `key_column`. A column without a `pooling` rule keeps its first row."""
        row_groups = group_rows(self.column(key_column))
        source = _PooledColumns(self, row_groups)
        return Data(len(row_groups), dict.fromkeys(self.sources, source), self.pooling)

    def get_archives(self, names: Iterable[str]) -> set[Archive]:
        """Return the archives that the columns `names` depend on. Absent columns are ignored."""
        sources = self.sources
        return {archive for name in names if name in sources for archive in sources[name].get_archives(name)}

    def read(self, rows: Array | None = None) -> Batch:
        """Return a batch of `rows`, or of all rows. It loads each column on first access."""
        return _LazyBatch(self, np.arange(self.count) if rows is None else rows)

    def column(self, name: str) -> Array:
        """Read all rows of the column `name`."""
        return self.read()[name]

    def blocks(self, size: int, by_duration: bool = True) -> list[Array]:
        """Split the row indices into consecutive blocks of at most `size` rows.

        With `by_duration`, a block also has at most about `SECONDS_PER_BLOCK` of audio. The blocks depend on
        the data alone, so the thread count changes no result.
        """
        if by_duration and "seconds" in self.sources:
            return make_duration_blocks(self.column("seconds"), size)
        block_count = count_even_blocks(self.count, size)
        return [block for block in np.array_split(np.arange(self.count), block_count) if len(block)]

    def make_model_blocks(self, size: int) -> list[Array]:
        """Split the row indices into blocks of about `size` rows, with all rows of a `model` in one block."""
        model_rows = group_rows(self.column("model"))
        row_counts = np.array([len(rows) for rows in model_rows])
        block_models = group_rows((row_counts.cumsum() - row_counts) // size)
        return [np.concatenate([model_rows[index] for index in indices]) for indices in block_models]

    def spread(self, max_rows: int, seed: int, rows_per_draw: int = 1) -> Data:
        """Sample at most `max_rows` rows, round-robin over the speakers, `rows_per_draw` at a time."""
        if self.count <= max_rows:
            return self
        rng = np.random.default_rng(seed)
        _, speaker_codes = encode_labels(self.column("speaker"))
        draw_indices = np.empty(self.count, np.int64)
        for rows in group_rows(speaker_codes):
            draw_indices[rng.permutation(rows)] = np.arange(len(rows)) // rows_per_draw
        speaker_ranks = rng.permutation(speaker_codes.max() + 1)[speaker_codes]
        order = np.lexsort((speaker_ranks, draw_indices))
        return self.select(np.sort(order[:max_rows]))


def make_duration_blocks(seconds: Array, max_rows: int) -> list[Array]:
    """Split the indices of `seconds` [rows] into blocks of about `SECONDS_PER_BLOCK`, or of `max_rows`."""
    block_fractions = np.maximum(seconds / SECONDS_PER_BLOCK, 1 / max_rows)
    return group_rows(np.floor(block_fractions.cumsum() - block_fractions + 1e-9))


def apply_to_rows(function: Callable[[Batch], Arrays], data: Data, rows: Array) -> Arrays:
    """Return `function(data.read(rows))`. Unlike a lambda, a `partial` of this can be pickled."""
    return function(data.read(rows))


class _LazyBatch(Mapping[str, Array]):
    def __init__(self, data: Data, rows: Array) -> None:
        self._data = data
        self._rows = rows
        self._loaded_columns: Arrays = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._loaded_columns:
            self._loaded_columns |= self._data.sources[name].read_rows(name, self._rows)
        return self._loaded_columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._data.sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._data.sources)

    def __len__(self) -> int:
        return len(self._data.sources)


@dataclass(frozen=True)
class _MemoryColumns:
    columns: Arrays

    def read_rows(self, name: str, rows: Array) -> Arrays:
        return {name: self.columns[name][rows]}

    def get_archives(self, name: str) -> set[Archive]:
        return set()


@dataclass(frozen=True)
class _ArchiveColumns:
    archive: Archive

    def read_rows(self, name: str, rows: Array) -> Arrays:
        return {name: self.archive.read_rows(name, rows)}

    def get_archives(self, name: str) -> set[Archive]:
        return {self.archive}


@dataclass(frozen=True)
class _GatheredColumns:
    archives: list[Archive]
    archive_indices: Array
    archive_rows: Array

    def read_rows(self, name: str, rows: Array) -> Arrays:
        index_groups = group_rows(self.archive_indices[rows])
        chunks = []
        for indices in index_groups:
            archive = self.archives[self.archive_indices[rows[indices[0]]]]
            chunks.append(archive.read_rows(name, self.archive_rows[rows[indices]]))
        if len(chunks) == 1:
            return {name: chunks[0]}
        return {name: np.concatenate(chunks)[np.concatenate(index_groups).argsort()]}

    def get_archives(self, name: str) -> set[Archive]:
        return {self.archives[index] for index in np.unique(self.archive_indices)}


@dataclass(frozen=True)
class _ComputedColumns:
    data: Data
    function: Callable[[Batch], Arrays]
    input_archives: set[Archive]

    def read_rows(self, name: str, rows: Array) -> Arrays:
        return self.function(self.data.read(rows))

    def get_archives(self, name: str) -> set[Archive]:
        return self.input_archives


@dataclass(frozen=True)
class _SelectedColumns:
    data: Data
    selected_rows: Array

    def read_rows(self, name: str, rows: Array) -> Arrays:
        return self.data.sources[name].read_rows(name, self.selected_rows[rows])

    def get_archives(self, name: str) -> set[Archive]:
        return self.data.get_archives([name])


@dataclass(frozen=True)
class _PooledColumns:
    data: Data
    row_groups: list[Array]

    def _sum_rows(self, name: str, rows: Array) -> Array:
        batch_slices = make_batch_slices(len(rows), POOLING_BATCH_SIZE)
        return np.sum([self.data.read(rows[batch])[name].sum(0) for batch in batch_slices], axis=0)

    def read_rows(self, name: str, rows: Array) -> Arrays:
        row_groups = [self.row_groups[row] for row in rows]
        match self.data.pooling.get(name):
            case "sum":
                return {name: np.stack([self._sum_rows(name, group) for group in row_groups])}
            case "concatenate":
                return {name: ragged(np.concatenate(self.data.read(group)[name]) for group in row_groups)}
        return {name: self.data.read(np.array([group[0] for group in row_groups]))[name]}

    def get_archives(self, name: str) -> set[Archive]:
        return self.data.get_archives([name])
