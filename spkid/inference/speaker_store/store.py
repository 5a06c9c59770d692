"""`Store`: reading and changing the enrolled speakers and their tuning scores."""

import logging
import os
import sqlite3
import tempfile
import threading
import time
import unicodedata
import weakref
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from spkid.arrays import Array, Arrays, make_text_column
from spkid.errors import SpkidError, UnknownName, format_error_list
from spkid.formats import migrations
from spkid.formats.checksums import CHECKSUM_BYTES
from spkid.formats.digests import compute_value_checksum
from spkid.formats.names import escape_bytes
from spkid.formats.rttm import UNKNOWN_SPEAKER
from spkid.inference.speaker_store.database import SpeakerDatabase
from spkid.inference.speaker_store.model_cache import SpeakerModelCache
from spkid.inference.speaker_store.serialization import decode_tables, encode_tables
from spkid.inference.thresholds.calibration import LlrMap, OffsetCalibration

log = logging.getLogger(__name__)

MIN_TUNING_TRIALS = 50
IN_MEMORY_PATH = ":memory:"
MAX_NAME_LENGTH = 200
INSERT_SPEAKER = (
    "INSERT OR REPLACE INTO speakers (name, recordings, seconds, updated, models, material, "
    "facts_checksum, models_checksum, material_checksum) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
)


@dataclass(frozen=True)
class Enrolled:
    """An enrolled speaker: the number and duration of their recordings, and the last change's UTC time."""

    name: str
    recordings: int
    seconds: float
    updated: str


@dataclass(frozen=True)
class SpeakerRecord:
    """What a store saves for one speaker."""

    speaker_model: list[Arrays]
    """For each system, a table of one row."""
    enrollment_tables: list[Arrays]
    """The output of `EnrollmentFeatures.to_tables`. The first table has the recordings' `seconds`."""


class TuningScores(msgspec.Struct, frozen=True):
    """The decision scores of impostor trials, and the enrolled speakers in those trials."""

    speakers: list[str]
    scores: list[float]


class Tuning(msgspec.Struct, frozen=True):
    """What `spkid tune` measured on the user's own recordings."""

    groups: list[TuningScores]
    calibration: OffsetCalibration | None = None
    """The model's, centered on the user's enrollments. The scores are less its offsets."""
    llr_map: LlrMap | None = None
    """None if there were no target trials."""
    is_approximate: bool = False
    """Whether the scores are on the scale of format version 2."""

    def compute_offsets(self, measures: Array) -> Array:
        """Return the offsets [...] for the enrollments' `measures` [..., measures]."""
        return (
            self.calibration.compute_offsets(measures) if self.calibration else np.zeros(measures.shape[:-1])
        )


def normalize_speaker_name(name: str) -> str:
    """Validate `name`, and return it stripped and in NFC, as systems compose accents differently."""
    name = unicodedata.normalize("NFC", str(name)).strip()
    is_printable = all(unicodedata.category(character) not in ("Cc", "Cs") for character in name)
    if not (0 < len(name) <= MAX_NAME_LENGTH and is_printable):
        raise SpkidError(f"A name must have 1 to {MAX_NAME_LENGTH} printable characters, got {name[:40]!r}.")
    return name


def normalize_new_speaker_name(name: str) -> str:
    """Return `normalize_speaker_name(name)`, which must not be the reserved name."""
    name = normalize_speaker_name(name)
    if name.casefold() == UNKNOWN_SPEAKER:
        raise SpkidError(f"The name {name!r} is reserved for unidentified speakers. Choose another name.")
    return name


def _encode_speaker_row(speaker: Enrolled, record: SpeakerRecord) -> list[object]:
    """Return the values for `INSERT_SPEAKER`."""
    blobs = [encode_tables(record.speaker_model), encode_tables(record.enrollment_tables)]
    blob_checksums = [compute_value_checksum(speaker.name, blob) for blob in blobs]
    return [*astuple(speaker), *blobs, compute_value_checksum(*astuple(speaker)), *blob_checksums]


class Store:
    """The enrolled speakers in the file at `path`, or in a temporary file for `":memory:"`.

    Every call is one transaction. With `model`, the key of a model file, a store of another model is refused.
    """

    def __init__(self, path: str | os.PathLike[str], model: str | None = None) -> None:
        if os.fspath(path) == IN_MEMORY_PATH:
            directory = tempfile.TemporaryDirectory(prefix="spkid-store-")
            weakref.finalize(self, directory.cleanup)
            path = Path(directory.name, "speakers.db")
        self.path = Path(path).absolute()
        self._database = SpeakerDatabase(self.path, model)
        self._model_cache = SpeakerModelCache()
        self._cached_revision = b""
        self._cache_lock = threading.Lock()

    def speakers(self) -> list[Enrolled]:
        """Return the enrolled speakers, in order of name."""
        with self._database.open_transaction() as connection:
            return self._read_speakers(connection)

    def has_speaker(self, name: str) -> bool:
        """Return whether the normalized `name` is enrolled."""
        with self._database.open_transaction() as connection:
            query = "SELECT 1 FROM speakers WHERE name = ?"
            return bool(connection.execute(query, [escape_bytes(name)]).fetchone())

    def rename(self, name: str, new_name: str) -> Enrolled:
        """Give the speaker `name` the unused `new_name`. Their model and tuning scores are kept."""
        name = normalize_speaker_name(name)
        new_name = normalize_new_speaker_name(new_name)
        with self._database.open_transaction(write=True) as connection:
            speakers = {speaker.name: speaker for speaker in self._read_speakers(connection)}
            if name not in speakers:
                raise self._make_unknown_name_error(name, speakers)
            if new_name in speakers:
                raise SpkidError(f"{new_name} is already enrolled in {self.path}. Choose another name.")
            name_column = {"model": make_text_column([new_name])}
            record = SpeakerRecord(
                [table | name_column for table in self._read_tables(connection, "models", name)],
                self._read_enrollment_tables(connection, name),
            )
            speaker = Enrolled(new_name, *astuple(speakers[name])[1:])
            connection.execute("DELETE FROM speakers WHERE name = ?", [name])
            connection.execute(INSERT_SPEAKER, _encode_speaker_row(speaker, record))
            if tuning := self._read_tuning(connection):
                groups = [
                    TuningScores(
                        [new_name if item == name else item for item in group.speakers], group.scores
                    )
                    for group in tuning.groups
                ]
                self._write_tuning(connection, msgspec.structs.replace(tuning, groups=groups))
            return speaker

    def remove(self, *names: str) -> None:
        """Remove all the speakers `names`, or none if one is not enrolled. Their pages are zeroed."""
        with self._database.open_transaction(write=True) as connection:
            unique_names = dict.fromkeys(map(normalize_speaker_name, names))
            missing_names = []
            for name in unique_names:
                if not connection.execute("DELETE FROM speakers WHERE name = ?", [name]).rowcount:
                    missing_names.append(name)
            if missing_names:
                heading = f"No speaker was removed, as these are not enrolled in {self.path}:"
                raise UnknownName(format_error_list(heading, missing_names))
            self._drop_tuning_scores(connection, set(unique_names))

    def update_speaker(
        self, name: str, build_record: Callable[[list[Arrays] | None], SpeakerRecord], replace: bool = False
    ) -> Enrolled:
        """Save what `build_record` makes of the speaker's stored enrollment tables; None if they are new.

        It is called outside the lock, and again if another writer has changed that speaker meanwhile.
        With `replace`, the tuning scores of the speaker's earlier model are erased too.
        """
        checksum_query = "SELECT material_checksum FROM speakers WHERE name = ?"
        while True:
            stored_tables = None
            expected_checksum = None
            if self._database.is_initialized:
                with self._database.open_transaction() as connection:
                    stored_tables = self._read_enrollment_tables(connection, name) or None
                    expected_checksum = connection.execute(checksum_query, [name]).fetchone()
            record = build_record(stored_tables)
            seconds = record.enrollment_tables[0]["seconds"]
            timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            speaker = Enrolled(name, len(seconds), round(float(seconds.sum()), 2), timestamp)
            row = _encode_speaker_row(speaker, record)
            with self._database.open_transaction(write=True, create=True) as connection:
                if connection.execute(checksum_query, [name]).fetchone() == expected_checksum:
                    connection.execute(INSERT_SPEAKER, row)
                    if replace:
                        self._drop_tuning_scores(connection, {name})
                    return speaker

    def read_speaker_model(self, name: str) -> list[Arrays]:
        """Return the model of the speaker `name`, or raise `UnknownName`."""
        with self._database.open_transaction() as connection:
            if speaker_model := self._read_tables(connection, "models", name):
                return speaker_model
            speakers = self._read_speakers(connection)  # It detects damage, which can hide a name.
        raise self._make_unknown_name_error(name, [speaker.name for speaker in speakers])

    def read_all_models(self) -> list[Arrays]:
        """Return, for each system, a table of all speakers. Only changed speakers are read again."""
        with self._cache_lock, self._database.open_transaction() as connection:
            revision, speaker_count = connection.execute("SELECT revision, speakers FROM store").fetchone()
            if not speaker_count:
                raise UnknownName(f"No speaker is enrolled in {self.path}.")

            def read_listed_model(name: str) -> list[Arrays]:
                speaker_model = self._read_tables(connection, "models", name)
                self._database.check_integrity(bool(speaker_model))
                return speaker_model

            if revision != self._cached_revision:
                checksums = dict(
                    connection.execute("SELECT CAST(name AS TEXT), models_checksum FROM speakers")
                )
                self._database.check_integrity(len(checksums) == speaker_count)
                self._model_cache = self._model_cache.with_speakers(checksums, read_listed_model)
                self._cached_revision = revision
            return self._model_cache.tables

    def read_latest_models(self, count: int) -> dict[str, list[Arrays]]:
        """Return the models of the `count` speakers who were changed last, by name."""
        if not self._database.is_initialized:
            return {}
        with self._database.open_transaction() as connection:
            query = "SELECT name FROM speakers ORDER BY updated DESC, name LIMIT ?"
            rows = connection.execute(query, [count]).fetchall()
            return {name: self._read_tables(connection, "models", name) for (name,) in rows}

    def read_first_speakers(self, count: int) -> list[SpeakerRecord]:
        """Return the records of the first `count` speakers, in order of name."""
        with self._database.open_transaction() as connection:
            rows = connection.execute("SELECT name FROM speakers ORDER BY name LIMIT ?", [count]).fetchall()
            return [
                SpeakerRecord(
                    self._read_tables(connection, "models", name),
                    self._read_enrollment_tables(connection, name),
                )
                for (name,) in rows
            ]

    def read_enrollment_tables(self, name: str) -> list[Arrays]:
        """Return the `enrollment_tables` of the speaker `name`, or raise `UnknownName`."""
        with self._database.open_transaction() as connection:
            if tables := self._read_enrollment_tables(connection, name):
                return tables
        raise UnknownName(f"{name} is not enrolled in {self.path}.")

    def read_revision(self) -> bytes:
        """Return a value that every change of the store renews."""
        with self._database.open_transaction() as connection:
            return connection.execute("SELECT revision FROM store").fetchone()[0]

    def read_tuning(self) -> Tuning | None:
        """Return what `spkid tune` saved, if any."""
        with self._database.open_transaction() as connection:
            return self._read_tuning(connection)

    def write_tuning(self, tuning: Tuning | None) -> None:
        """Replace the tuning. None undoes it."""
        with self._database.open_transaction(write=True) as connection:
            self._write_tuning(connection, tuning)

    def _make_unknown_name_error(self, name: str, enrolled_names: Iterable[str]) -> UnknownName:
        similar_names = [other for other in enrolled_names if other.casefold() == name.casefold()]
        advice = (
            f"did you mean {similar_names[0]}?" if similar_names else "`spkid speakers list` shows who is."
        )
        return UnknownName(f"{name} is not enrolled in {self.path}; {advice}")

    def _read_speakers(self, connection: sqlite3.Connection) -> list[Enrolled]:
        query = "SELECT name, recordings, seconds, updated, facts_checksum FROM speakers ORDER BY name"
        rows = connection.execute(query).fetchall()
        self._database.check_integrity(all(compute_value_checksum(*row[:-1]) == row[-1] for row in rows))
        (speaker_count,) = connection.execute("SELECT speakers FROM store").fetchone()
        self._database.check_integrity(len(set(rows)) == speaker_count)
        return [Enrolled(*row[:-1]) for row in rows]

    def _read_tables(
        self, connection: sqlite3.Connection, column: Literal["models", "material"], name: str
    ) -> list[Arrays]:
        """Return the tables in a speaker's `column`, or none if `name` is not enrolled."""
        query = f"SELECT {column}, {column}_checksum FROM speakers WHERE name = ?"
        row = connection.execute(query, [name]).fetchone()
        if not row:
            return []
        blob, checksum = row
        self._database.check_integrity(compute_value_checksum(name, blob) == checksum)
        return migrations.upgrade_speaker_models(decode_tables(blob))

    def _read_enrollment_tables(self, connection: sqlite3.Connection, name: str) -> list[Arrays]:
        tables = self._read_tables(connection, "material", name)
        return migrations.upgrade_enrollment_features(tables) if tables else []

    def _read_tuning(self, connection: sqlite3.Connection) -> Tuning | None:
        (blob,) = connection.execute("SELECT tuning FROM store").fetchone()
        if not blob:
            return None
        content = blob[:-CHECKSUM_BYTES]
        self._database.check_integrity(compute_value_checksum(content) == blob[-CHECKSUM_BYTES:])
        return msgspec.msgpack.decode(content, type=Tuning | None)

    def _write_tuning(self, connection: sqlite3.Connection, tuning: Tuning | None) -> None:
        content = msgspec.msgpack.encode(tuning)
        connection.execute("UPDATE store SET tuning = ?", [content + compute_value_checksum(content)])

    def _drop_tuning_scores(self, connection: sqlite3.Connection, names: set[str]) -> None:
        """Erase the tuning scores of every trial that involves one of `names`."""
        tuning = self._read_tuning(connection)
        if tuning is None:
            return
        groups = [group for group in tuning.groups if names.isdisjoint(group.speakers)]
        if sum(len(group.scores) for group in groups) >= MIN_TUNING_TRIALS:
            self._write_tuning(connection, msgspec.structs.replace(tuning, groups=groups))
            return
        log.warning(
            "Warning: the tuning of %s came from the erased speakers, so it is erased too. "
            "Run `spkid tune` again.",
            self.path,
        )
        self._write_tuning(connection, None)
