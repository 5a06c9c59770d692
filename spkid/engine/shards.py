"""Passes over a corpus and their shards: result files, written locally or by a batch scheduler's jobs."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from spkid.arrays import Array, Arrays
from spkid.formats.archive import Archive, ArchiveWriter, create_archive
from spkid.parallel import map_in_threads, sum_arrays

MIN_WRITE_BYTES = 1 << 18
"""A smaller write to HDF5 costs as much time as one of this size."""
ROW_PASS_NAME = "rows"
"""In a job's work directory: the directory of its `Reduction.APPEND` pass."""


class Reduction(Enum):
    """How the results of a pass's blocks are combined."""

    APPEND = auto()
    """They are the rows of a job's archives, and are not read back."""
    CONCATENATE = auto()
    SUM = auto()
    SINGLE = auto()
    """There is only one block."""


@dataclass(frozen=True)
class CorpusPass:
    """A map of `function` over `blocks`. Its shards are stored in `directory`."""

    function: Callable[[Any], Arrays]
    blocks: Sequence[Any]
    reduction: Reduction
    directory: Path
    archive_count: int = 1
    """The number of archives that it appends to. Each has its own file in each shard."""

    def make_shard(self, number: int, count: int) -> Shard:
        """Return shard `number` of `count`, counted from 1."""
        block_count = len(self.blocks)
        blocks = self.blocks[(number - 1) * block_count // count : number * block_count // count]
        return Shard(replace(self, blocks=blocks), number, count)

    def make_shards(self, count: int) -> list[Shard]:
        """Split the pass into `count` shards of consecutive blocks."""
        return [self.make_shard(number, count) for number in range(1, count + 1)]

    def get_manual_marker(self, count: int) -> Path:
        """Return the file which records that the user runs the `count` shards, with `--shard`."""
        return self.directory / f"{count}.manual"


def find_progress(directory: Path) -> tuple[int, int]:
    """Return the finished and the total shards of the most complete attempt in `directory`; zeros if none."""
    matches = (re.fullmatch(r"\d+-of-(\d+)\.h5", path.name) for path in directory.glob("*.h5"))
    finished_by_count = Counter(int(match[1]) for match in matches if match)
    count = max(sorted(finished_by_count), key=lambda count: finished_by_count[count] / count, default=0)
    return finished_by_count[count], count


@dataclass(frozen=True)
class Shard:
    """Shard `number` of `count`. Its `corpus_pass` has only this shard's blocks."""

    corpus_pass: CorpusPass
    number: int
    count: int

    @property
    def path(self) -> Path:
        """The file of its results, or of those for the job's first archive."""
        return self.corpus_pass.directory / f"{self.number}-of-{self.count}.h5"

    @property
    def paths(self) -> list[Path]:
        """The file of its results for each archive of the job."""
        other_indices = range(1, self.corpus_pass.archive_count)
        return [self.path, *(self.path.with_suffix(f".{index}.h5") for index in other_indices)]

    def is_finished(self) -> bool:
        """Return whether all its files exist."""
        return all(path.exists() for path in self.paths)

    def compute_and_write(self) -> None:
        """Compute the blocks on threads, and write their results."""
        self.write_results(map_in_threads(self.corpus_pass.function, self.corpus_pass.blocks))

    def write_results(self, results: Iterator[Arrays]) -> None:
        """Reduce the blocks' `results` into the shard's files."""
        self.corpus_pass.directory.mkdir(parents=True, exist_ok=True)
        if self.corpus_pass.reduction is Reduction.APPEND:
            with ExitStack() as archives:
                writers = [
                    archives.enter_context(create_archive(path, {"kind": "shard"})) for path in self.paths
                ]
                append_results(writers, results)
            return
        # The origin's `rows` has each block's row count per column, so that blocks are read back one by one.
        with create_archive(self.path, {"kind": "shard", "rows": []}) as archive:
            match self.corpus_pass.reduction:
                case Reduction.SUM:
                    archive.write_arrays(sum_arrays(results))
                case Reduction.SINGLE:
                    archive.write_arrays(next(results))
            for columns in results:
                archive.append_rows(columns)
                archive.origin["rows"].append({name: len(column) for name, column in columns.items()})

    def read_results(self) -> Iterator[Arrays]:
        """Yield the result of each block of a concatenation, or else the one reduced result."""
        archive = Archive(self.path)
        if self.corpus_pass.reduction is not Reduction.CONCATENATE:
            yield dict(archive)
        offsets = Counter[str]()
        for row_counts in archive.origin["rows"]:
            yield {
                name: archive.read_rows(name, offsets[name] + np.arange(row_count))
                for name, row_count in row_counts.items()
            }
            offsets.update(row_counts)


def append_results(writers: Sequence[ArchiveWriter], results: Iterable[Arrays]) -> None:
    """Append the columns of `results` to the first of `writers`, or those named `N:name` to writer N."""
    for qualified_name, column in _merge_small_blocks(results):
        writer_index, _, name = qualified_name.rpartition(":")
        writers[int(writer_index or 0)].append_rows({name: column})


def _merge_small_blocks(results: Iterable[Arrays]) -> Iterator[tuple[str, Array]]:
    """Yield each column's name and rows in order, concatenated until they have `MIN_WRITE_BYTES`."""
    pending_blocks: dict[str, list[Array]] = defaultdict(list)
    pending_bytes = Counter[str]()
    for columns in results:
        for name, column in columns.items():
            pending_blocks[name].append(column)
            pending_bytes[name] += column.nbytes
            # The size of a ragged column does not count its rows' content.
            if column.dtype == object or pending_bytes[name] >= MIN_WRITE_BYTES:
                blocks = pending_blocks.pop(name)
                del pending_bytes[name]
                yield name, np.concatenate(blocks) if len(blocks) > 1 else column
    for name, blocks in pending_blocks.items():
        yield name, np.concatenate(blocks)
