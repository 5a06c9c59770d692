"""Enrollment: from a speaker's recordings to enrollment features, and from those to a speaker model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spkid.arrays import Arrays, concatenate_batches, make_text_column, select_rows
from spkid.core.data import Data
from spkid.features.augmentation import Augment
from spkid.formats.digests import match_recordings
from spkid.inference.model import Model
from spkid.inference.recording import Recording
from spkid.inference.system_steps import FrontEndCache, apply_steps, check_is_speech, split_at_pooling
from spkid.inference.trial_quality import compute_signal_column, compute_speaker_measures, get_measure_names
from spkid.models.gmm.ubm import Ubm
from spkid.systems.system import System

LABEL_COLUMNS = ("utterance", "speaker", "model")

SpeakerModels = list[Arrays]
"""For each system, a table with one row for each speaker. The column `model` has their names."""


@dataclass(frozen=True)
class EnrollmentFeatures:
    """The minimum from which a speaker model can be built, now or again with more audio."""

    recordings: Arrays
    """The output of `describe_enrollment`."""
    system_features: list[Arrays]
    """For each system, a row for each recording, followed by the rows of its augmented copies."""

    @classmethod
    def from_tables(cls, tables: Sequence[Arrays]) -> EnrollmentFeatures:
        """Invert `to_tables`."""
        return cls(tables[0], list(tables[1:]))

    def to_tables(self) -> list[Arrays]:
        """Return the list of tables that a speaker store saves."""
        return [self.recordings, *self.system_features]

    def concatenate_with(self, other: EnrollmentFeatures) -> EnrollmentFeatures:
        """Return the features of these recordings followed by those of `other`, in their common columns."""
        return self.from_tables(
            [
                {name: np.concatenate([table[name], added[name]]) for name in table if name in added}
                for table, added in zip(self.to_tables(), other.to_tables())
            ]
        )

    def select_originals(self) -> list[Arrays]:
        """Return `system_features` without the augmented copies."""
        return [
            select_rows(table, slice(None, None, len(table["text"]) // self.recording_count))
            for table in self.system_features
        ]

    @property
    def recording_count(self) -> int:
        return len(self.recordings["seconds"])


def concatenate_tables(table_lists: Sequence[Sequence[Arrays]]) -> list[Arrays]:
    """Concatenate the rows of corresponding tables, such as those of several `SpeakerModels`."""
    return list(map(concatenate_batches, zip(*table_lists)))


def describe_recordings(recordings: Sequence[Recording]) -> Arrays:
    """Return a table of each recording's digests, for `match_recordings`, and its duration in `seconds`."""
    return {
        "opening": np.array([recording.audio_info.prefix_digest for recording in recordings]),
        "wave_digest": np.array([recording.waveform.digest for recording in recordings]),
        "seconds": np.array([recording.audio_info.seconds for recording in recordings]),
    }


def describe_enrollment(model: Model, recordings: Sequence[Recording]) -> Arrays:
    """Return the table of `describe_recordings`, with the measures `channel` if `model` `uses_offsets`."""
    description = describe_recordings(recordings)
    if model.uses_offsets:
        description["channel"] = np.array([recording.measure_channel() for recording in recordings])
    return description


def _extract_system_features(
    system: System, recording: Recording, cache: FrontEndCache, keeps_raw: bool, keeps_fit: bool
) -> Arrays:
    recording_steps, speaker_steps = split_at_pooling(system)
    data = system.get_method(Augment).add_role_copies(recording.to_data(), "enrol")
    batch = apply_steps(recording_steps, data, cache).read()
    check_is_speech(system, batch, recording.name)
    columns = {"text", "seconds"}.union(*(method.reads for method in (*speaker_steps, system.scorer)))
    if keeps_raw:
        columns.add("raw")
    if keeps_fit:
        deficit = system.get_method(Ubm).compute_log_likelihood_deficit(batch["frames"][0])
        batch = {**batch, "deficit": np.full(data.count, deficit)}
        columns |= {"counts", "deficit"}
    return {name: batch[name] for name in sorted(columns) if name in batch}


def extract_enrollment_features(
    model: Model, recordings: Sequence[Recording], cache: FrontEndCache | None = None
) -> EnrollmentFeatures:
    """Run each system's steps on `recordings`, up to the first step that pools them.

    `cache` is for a single recording: it receives the front ends' outputs, for `compute_test_outputs`.
    """
    keeps_raw = "norm" in get_measure_names(model)
    features = []
    for recording in recordings:
        recording_cache = {} if cache is None else cache
        tables = [
            _extract_system_features(
                system,
                recording,
                recording_cache,
                keeps_raw,
                model.uses_offsets and system is model.ubm_system,
            )
            for system in model.systems
        ]
        for name, column in compute_signal_column(model, recording).items():
            tables[0][name] = column.repeat(len(tables[0]["text"]), axis=0)  # Augmented copies repeat it.
        features.append(tables)
    return EnrollmentFeatures(describe_enrollment(model, recordings), concatenate_tables(features))


def _choose_speaker_label(model: Model, name: str, recordings: Arrays) -> str:
    """Return the label under which the systems enrol `name`.

    A system excludes a speaker from their own impostors by label. So the label is a training speaker's only
    for that speaker's audio, or for a name that the experiment enrolled too.
    """
    training = model.contents.training_recordings
    if not training or name in training["enrolled"].tolist():
        return name
    matching_speakers = training["speaker"][match_recordings(training, recordings)]
    if len(matching_speakers):
        return str(matching_speakers[0])
    while (training["speaker"] == name).any():
        name += "'"
    return name


def build_speaker_model(model: Model, name: str, features: EnrollmentFeatures) -> SpeakerModels:
    """Return the model of the speaker `name`: for each system, a table of one row."""
    label = _choose_speaker_label(model, name, features.recordings)
    tables = []
    outputs = []
    for system, columns in zip(model.systems, features.system_features):
        labels = make_text_column([label] * len(columns["text"]))
        data = Data.from_columns(columns | dict.fromkeys(LABEL_COLUMNS, labels))
        for step in system.steps:
            data = data.with_pooling(step.pooling)
        _, speaker_steps = split_at_pooling(system)
        if speaker_steps:
            data = apply_steps(speaker_steps, data.pool_rows("model"))
        outputs.append(data.read())
        table = system.scorer.enrol_with_names(outputs[-1])
        tables.append(
            table | system.norm.compute_z_norm_statistics(table) | {"model": make_text_column([name])}
        )
    signal = features.system_features[0].get("signal")
    if signal is not None:
        signal = signal[:: len(signal) // features.recording_count]
    tables[0] |= compute_speaker_measures(model, signal, outputs)
    return tables
