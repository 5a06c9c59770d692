"""Reuse of the rows that earlier runs stored, so that another list or role processes only new audio.

This changes no node and no block of a pass, so shards and resumed builds agree whatever the cache holds.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from spkid.arrays import Array, Arrays, Batch, concatenate_batches, select_rows
from spkid.core.data import Data
from spkid.core.method import Step
from spkid.engine.node import Lineage
from spkid.errors import SpkidError
from spkid.experiment.planning.output_index import OutputIndex
from spkid.formats.archive import Archive
from spkid.formats.digests import compute_json_key, compute_value_digest
from spkid.formats.float16 import convert_to_float16
from spkid.systems.chain import apply_step_for_storage, get_output_columns

INPUT_DIGEST_COLUMN = "input_digest"
"""In a step's archive: identifies each row's audio, and the corpus columns that its output may depend on."""


@dataclass(frozen=True, eq=False)
class CachedRows:
    """The archive rows of `step` for `data`, read from one of `candidate_paths` where possible.

    Attributes:
        requirements: Those of the archive to build. A candidate must have the same, except its utterances.
        input_columns: The columns of `data` that the output may depend on, besides the audio.
    """

    step: Step[Any]
    data: Data
    requirements: Lineage
    input_columns: list[str]
    candidate_paths: list[Path]

    def read_or_compute(self, rows: Array, read_inputs: Callable[[Array], Batch] | None = None) -> Arrays:
        """Return the archive's `rows`. `read_inputs` gives the step's input for those that are not stored."""
        batch = self.data.read(rows)
        digests = self._compute_input_digests(batch)
        is_stored = self._output_index.contains(digests)
        outputs = []
        if is_stored.any():
            outputs.append(self._read_outputs(digests[is_stored]))
        if not is_stored.all():
            outputs.append(compute_outputs(self.step, (read_inputs or self.data.read)(rows[~is_stored])))
        columns = outputs[0]
        if len(outputs) > 1:
            columns = select_rows(concatenate_batches(outputs), np.argsort(~is_stored, stable=True).argsort())
        return get_row_labels(batch) | columns | {INPUT_DIGEST_COLUMN: digests}

    def _compute_input_digests(self, batch: Batch) -> Array:
        audio_ids = batch["digest"]
        if "copy" in batch:  # Only the sound ID covers an augmented copy's settings.
            audio_ids = np.where(batch["copy"], batch["sound"], audio_ids)
        values = [batch[name].tolist() for name in self.input_columns]
        return np.fromiter(map(compute_value_digest, audio_ids.tolist(), *values), np.int64, len(audio_ids))

    def _read_outputs(self, digests: Array) -> Arrays:
        names = list_stored_columns(self.step, self.data)
        table = self._output_index.attach_columns(Data.from_columns({"sound": digests}), names)
        columns = {name: table.column(name) for name in names}
        return columns | {name: convert_to_float16(columns[name]) for name in self.step.float16_columns}

    @cached_property
    def _output_index(self) -> OutputIndex:
        output_index = OutputIndex()
        lineage_key = compute_lineage_key(self.requirements)
        for archive in map(Archive, self.candidate_paths):
            with suppress(SpkidError):  # The rows of a damaged archive are computed again.
                has_same_lineage = compute_lineage_key(archive.origin["needs"]) == lineage_key
                if has_same_lineage and INPUT_DIGEST_COLUMN in archive:
                    output_index.add_archive(archive, archive[INPUT_DIGEST_COLUMN])
        return output_index


def compute_lineage_key(requirements: Lineage) -> str:
    """Return the key of an archive's `requirements` without its utterances."""
    return compute_json_key(requirements | {"utterances": ""})


def list_stored_columns(step: Step[Any], data: Data) -> list[str]:
    """Return the columns of `compute_outputs` for `data`."""
    copied_columns = ["wave_digest"] if "wave_digest" in data.sources else []
    return list(dict.fromkeys([*get_output_columns(step), *copied_columns]))


def get_row_labels(batch: Batch) -> Arrays:
    """Return the `utterance` and `model` columns, which identify the rows in a step's archive."""
    return {"utterance": batch["utterance"], "model": batch.get("model", batch["utterance"])}


def compute_outputs(step: Step[Any], batch: Batch) -> Arrays:
    """Return the output of `step` for `batch`, as an archive stores it.

    `wave_digest` is copied from archive to archive, so that none depends on earlier ones for it.
    """
    columns = apply_step_for_storage(step, batch)
    if "wave_digest" in batch and "wave_digest" not in columns:
        columns["wave_digest"] = batch["wave_digest"]
    return columns
