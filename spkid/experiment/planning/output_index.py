"""An index of one step's stored output, so that the step processes each sound only once.

A sound is a recording, or one augmented copy of it. The `sound` column holds its ID.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from spkid.arrays import Array
from spkid.core.data import Data
from spkid.formats.archive import Archive


@dataclass
class OutputIndex:
    """The archives that hold the output of one step with one lineage, and the sound ID of each row."""

    archives: list[Archive] = field(default_factory=list)
    sound_ids: list[Array] = field(default_factory=list)

    def find_new_rows(self, data: Data) -> Array:
        """Return one row index of `data` for each sound that no archive has, in corpus order."""
        sound_ids = data.column("sound")
        _, first_rows = np.unique(sound_ids, return_index=True)
        rows = np.sort(first_rows)
        rows = rows[~self.contains(sound_ids[rows])]
        return rows[data.column("corpus_row")[rows].argsort(kind="stable")]

    def add_archive(self, archive: Archive, sound_ids: Array) -> None:
        """Record that the rows of `archive` have the output for `sound_ids`."""
        self.archives.append(archive)
        self.sound_ids.append(sound_ids)
        vars(self).pop("_sorted_ids", None)

    def contains(self, sound_ids: Array) -> Array:
        """Return a mask of the `sound_ids` that any archive has."""
        sorted_ids, _ = self._sorted_ids
        return sorted_ids.searchsorted(sound_ids) < sorted_ids.searchsorted(sound_ids, side="right")

    @cached_property
    def _sorted_ids(self) -> tuple[Array, Array]:
        """The IDs of all archives in sorted order, and the index of each in their concatenation."""
        stored_ids = np.concatenate([np.zeros(0, np.int64), *self.sound_ids])
        order = stored_ids.argsort(kind="stable")
        return stored_ids[order], order

    def attach_columns(self, data: Data, names: Iterable[str]) -> Data:
        """Return `data` with the columns `names`, read from whichever archive has each row's sound."""
        sorted_ids, order = self._sorted_ids
        archive_offsets = np.cumsum([0, *map(len, self.sound_ids)])
        stored_indices = order[sorted_ids.searchsorted(data.column("sound"))]
        archive_indices = archive_offsets.searchsorted(stored_indices, side="right") - 1
        archive_rows = stored_indices - archive_offsets[archive_indices]
        return data.with_gathered_columns(names, list(self.archives), archive_indices, archive_rows)
