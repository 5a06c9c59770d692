"""The enrolled speakers' models in memory, updated incrementally."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from spkid.arrays import Arrays, select_rows

GROWTH_FACTOR = 1.5
"""The buffers' capacity over the speaker count. Rows that were never written take no memory."""


@dataclass(frozen=True)
class SpeakerModelCache:
    """A snapshot of the models. Its rows never change, so threads can score while another builds the next."""

    checksums: dict[str, bytes] = field(default_factory=dict)
    """Each model's checksum by the speaker's name, in the order of the rows."""
    _buffers: list[Arrays] = field(default_factory=list)

    @property
    def tables(self) -> list[Arrays]:
        """For each system, a table with one row for each speaker."""
        return [select_rows(buffer, slice(len(self.checksums))) for buffer in self._buffers]

    def with_speakers(
        self, checksums: dict[str, bytes], read_model: Callable[[str], list[Arrays]]
    ) -> SpeakerModelCache:
        """Return a snapshot of the speakers in `checksums`, calling `read_model` for the new or changed."""
        unchanged_rows = {
            name: row
            for row, (name, checksum) in enumerate(self.checksums.items())
            if checksums.get(name) == checksum
        }
        new_names = sorted(checksums.keys() - unchanged_rows.keys())
        buffers = self._buffers
        is_append_only = 0 < len(unchanged_rows) == len(self.checksums)
        if not is_append_only or len(checksums) > len(buffers[0]["model"]):
            template = buffers if unchanged_rows else read_model(new_names[0])
            buffers = _allocate_buffers(template, int(GROWTH_FACTOR * len(checksums)))
            for new_row, old_row in enumerate(unchanged_rows.values()):
                speaker_model = [select_rows(buffer, slice(old_row, old_row + 1)) for buffer in self._buffers]
                _write_row(buffers, new_row, speaker_model)
        for row, name in enumerate(new_names, len(unchanged_rows)):
            _write_row(buffers, row, read_model(name))
        return SpeakerModelCache({name: checksums[name] for name in (*unchanged_rows, *new_names)}, buffers)


def _allocate_buffers(template: list[Arrays], capacity: int) -> list[Arrays]:
    return [
        {name: np.empty((capacity, *column.shape[1:]), column.dtype) for name, column in table.items()}
        for table in template
    ]


def _write_row(buffers: list[Arrays], row: int, speaker_model: list[Arrays]) -> None:
    for buffer, table in zip(buffers, speaker_model):
        for name, column in table.items():
            buffer[name][row : row + 1] = column
