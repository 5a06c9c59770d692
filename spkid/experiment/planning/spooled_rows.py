"""Reuse within one process of a step's rows that `storage.skip` keeps out of the archives.

Each calibration fold reads much the same sample of the background as the system itself. An archive would need
the rows outside that sample too, and would outlast the run.
"""

import os
import pickle
import tempfile
import threading
import weakref
from contextlib import suppress
from functools import partial
from typing import IO, Any

import numpy as np

from spkid.arrays import Arrays, Batch, concatenate_batches
from spkid.core.data import Data
from spkid.core.method import Step
from spkid.formats.float16 import convert_to_float32
from spkid.systems.chain import apply_step, apply_step_for_storage, get_param_archives

MAX_SPOOL_BYTES = 1 << 29
"""Further rows are computed whenever they are read."""


class SpooledRows:
    """The output of `step`, which reads only `frames`. If `is_enabled`, it is kept in a temporary file."""

    def __init__(self, step: Step[Any], is_enabled: bool = False, is_original: bool = True) -> None:
        self.step = step
        self.is_enabled = is_enabled
        self._is_original = is_original
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._byte_range_by_sound: dict[int, tuple[int, int]] = {}
        """The size and the offset of each row in the file."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the file. A worker or a cluster job reads each row once, so it stores none."""
        return SpooledRows, (self.step, self.is_enabled, False)

    def attach_columns(self, data: Data) -> Data:
        """Return `data` with the step's output columns, as `attach_step` does."""
        input_archives = data.get_archives(self.step.reads) | get_param_archives(self.step)
        data = data.with_columns({"source_row": np.arange(data.count)})
        return data.with_computed_columns(self.step.writes, partial(self._read_rows, data), input_archives)

    def _read_rows(self, data: Data, batch: Batch) -> Arrays:
        if not self.is_enabled or self.step.config.device.uses_torch:  # A GPU needs whole batches.
            return apply_step(self.step, batch)
        rows = map(partial(self._read_row, data), batch["source_row"].tolist(), batch["sound"].tolist())
        return concatenate_batches(
            [{name: convert_to_float32(column) for name, column in row.items()} for row in rows]
        )

    def _read_row(self, data: Data, index: int, sound_id: int) -> Arrays:
        """Return one row. It is computed alone, so that its rounding does not depend on what the file has."""
        if self._file and sound_id in self._byte_range_by_sound:
            return pickle.loads(os.pread(self._file.fileno(), *self._byte_range_by_sound[sound_id]))
        row = apply_step_for_storage(self.step, data.read(np.array([index])))
        if self._is_original:
            self._save_row(sound_id, row)
        return row

    def _save_row(self, sound_id: int, row: Arrays) -> None:
        content = pickle.dumps(row)
        with self._lock, suppress(OSError):  # A row that the file cannot take is computed again.
            if not self._file:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.tell()
            if offset + len(content) <= MAX_SPOOL_BYTES and self._file.write(content) == len(content):
                self._byte_range_by_sound[sound_id] = len(content), offset
