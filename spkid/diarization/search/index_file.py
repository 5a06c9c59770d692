"""The search index's SQLite file, as docs/file-formats.md describes it."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from spkid.arrays import Arrays
from spkid.errors import SpkidError
from spkid.formats.database import PrivateDatabase
from spkid.formats.digests import compute_value_checksum
from spkid.formats.rttm import Turn
from spkid.inference.model import Model
from spkid.inference.model_file import SHIPPED_MODEL_PATHS

# The last column of each table is the checksum of the others.
SCHEMA = (
    "CREATE TABLE header (model TEXT NOT NULL, model_path BLOB NOT NULL, layout TEXT NOT NULL, "
    "speaker_count INTEGER NOT NULL, checksum BLOB NOT NULL)",
    "CREATE TABLE files (path BLOB PRIMARY KEY, digest INTEGER NOT NULL, checksum BLOB NOT NULL)",
    "CREATE TABLE recordings (digest INTEGER PRIMARY KEY, turns TEXT NOT NULL, checksum BLOB NOT NULL)",
    "CREATE TABLE speakers (digest INTEGER NOT NULL, label TEXT NOT NULL, embedding BLOB NOT NULL, "
    "checksum BLOB NOT NULL)",
    "CREATE INDEX files_by_digest ON files (digest)",
    "CREATE INDEX speakers_by_digest ON speakers (digest)",
)
READ_BATCH_BYTES = 2**19
"""Larger batches are slower, as the scorer's temporary arrays then cause page faults."""


class IndexedRecording(NamedTuple):
    """What the index keeps of a recording."""

    turns: list[Turn]
    embeddings: dict[str, Arrays]
    """The scorer's input, as a table of one row, for each speaker who has enough speech."""


class SpeakerBatch(NamedTuple):
    """Indexed speakers: the digest of each one's recording, their label in it, and the scorer's input."""

    digests: Sequence[int]
    labels: Sequence[str]
    embeddings: Arrays


class IndexHeader(NamedTuple):
    """The one row of the table `header`."""

    model_key: str
    model_path: bytes
    layout: str
    """JSON: the name, the NumPy type and the shape of each field of an embedding. Empty before the first."""
    speaker_count: int


class IndexFile(PrivateDatabase):
    """The index at `path`. Unless `model` is None, it must be of that model, and a write saves its path."""

    application_id = int.from_bytes(b"spki")
    format_version = 1
    description = "a search index"
    rebuild_advice = "index the audio again in a new file"

    def __init__(self, path: str | os.PathLike[str], model: Model | None = None) -> None:
        super().__init__(Path(path).absolute())
        self.model = model

    @contextmanager
    def open_tables(self, write: bool = False) -> Iterator[IndexTables]:
        """Yield the content inside one transaction. With `write`, a missing file is created."""
        with self.open_transaction(write, create=write) as connection:
            yield IndexTables(self, connection)

    def _make_uninitialized_error(self) -> SpkidError:
        state = "is empty" if self.path.exists() else "does not exist"
        return SpkidError(f"{self.path} {state}. `spkid index` creates an index.")

    def _create_tables(self, connection: sqlite3.Connection) -> None:
        for statement in SCHEMA:
            connection.execute(statement)
        IndexTables(self, connection).write_header(IndexHeader("", b"", "", 0))

    def _validate_content(self, connection: sqlite3.Connection, version: int, write: bool) -> None:
        header = IndexTables(self, connection).read_header()
        self.check_integrity(header.speaker_count == _count_speakers(connection))
        self._check_model_key(header.model_key, self.model.key if self.model else None)

    def _update_header(self, connection: sqlite3.Connection) -> None:
        tables = IndexTables(self, connection)
        header = tables.read_header()._replace(speaker_count=_count_speakers(connection))
        if self.model:
            shipped_names = {path: name for name, path in SHIPPED_MODEL_PATHS.items()}
            model_path = os.fsencode(shipped_names.get(self.model.path, self.model.path))
            header = header._replace(model_key=self.model.key, model_path=model_path)
        tables.write_header(header)


class IndexTables:
    """The content of `index_file`, during a transaction on `connection`."""

    def __init__(self, index_file: IndexFile, connection: sqlite3.Connection) -> None:
        self._file = index_file
        self._connection = connection

    def read_header(self) -> IndexHeader:
        """Return the header."""
        rows = self._select_rows("SELECT * FROM header")
        self._file.check_integrity(len(rows) == 1)
        return IndexHeader(*rows[0])

    def write_header(self, header: IndexHeader) -> None:
        """Replace the header."""
        self._connection.execute("DELETE FROM header")
        self._insert_row("header", *header)

    def read_file_digests(self) -> dict[str, int]:
        """Return the digest of each indexed path."""
        return {os.fsdecode(path): digest for path, digest in self._select_rows("SELECT * FROM files")}

    def read_recording(self, digest: int) -> tuple[list[str], list[Turn]]:
        """Return the paths that have the recording `digest`, and its turns."""
        files = self._select_rows("SELECT * FROM files WHERE digest = ? ORDER BY path", digest)
        recordings = self._select_rows("SELECT * FROM recordings WHERE digest = ?", digest)
        self._file.check_integrity(bool(files and recordings))
        turns = msgspec.json.decode(recordings[0][1], type=list[Turn])
        return [os.fsdecode(path) for path, _ in files], turns

    def iterate_speakers(self) -> Iterator[SpeakerBatch]:
        """Yield all the speakers, in batches of about `READ_BATCH_BYTES`."""
        header = self.read_header()
        if not header.speaker_count:
            return
        record_type = _parse_layout(header.layout)
        cursor = self._connection.execute("SELECT * FROM speakers")
        speaker_count = 0
        while rows := cursor.fetchmany(READ_BATCH_BYTES // record_type.itemsize + 1):
            digests, labels, blobs, checksums = zip(*rows)
            self._file.check_integrity(
                tuple(map(compute_value_checksum, digests, labels, blobs)) == checksums
            )
            records = np.frombuffer(b"".join(blobs), record_type)
            speaker_count += len(records)
            yield SpeakerBatch(digests, labels, {name: records[name] for name in record_type.names or ()})
        self._file.check_integrity(speaker_count == header.speaker_count)

    def add_recording(self, digest: int, recording: IndexedRecording) -> None:
        """Save `recording`, replacing any with the same `digest`. `update_files` must then give it a path."""
        self._delete_recording(digest)
        self._insert_row("recordings", digest, msgspec.json.encode(recording.turns).decode())
        for label, table in recording.embeddings.items():
            self._check_layout(table)
            embedding = b"".join(column.tobytes() for column in table.values())
            self._insert_row("speakers", digest, label, embedding)

    def update_files(self, digests_by_path: Mapping[str, int], removed_paths: Iterable[str] = ()) -> None:
        """Assign recordings to paths, remove `removed_paths`, and erase recordings left without a path."""
        previous_digests: set[int] = set()
        for path in map(os.fsencode, (*digests_by_path, *removed_paths)):
            cursor = self._connection.execute("DELETE FROM files WHERE path = ? RETURNING digest", [path])
            previous_digests.update(digest for (digest,) in cursor)
        for new_path, digest in digests_by_path.items():
            self._insert_row("files", os.fsencode(new_path), digest)
        for digest in previous_digests:
            if not self._select_rows("SELECT * FROM files WHERE digest = ? LIMIT 1", digest):
                self._delete_recording(digest)

    def _check_layout(self, table: Arrays) -> None:
        """Save the layout of `table` if it is the first, and otherwise require the saved one."""
        fields = [(name, column.dtype.str, column.shape[1:]) for name, column in table.items()]
        layout = msgspec.json.encode(fields).decode()
        header = self.read_header()
        if not header.layout:
            self.write_header(header._replace(layout=layout))
        elif header.layout != layout:
            raise SpkidError(
                f"{self._file.path} has embeddings with the fields {header.layout}, and the model gives "
                f"{layout}. Index the audio again in a new file."
            )

    def _delete_recording(self, digest: int) -> None:
        for table in ("recordings", "speakers"):
            self._connection.execute(f"DELETE FROM {table} WHERE digest = ?", [digest])

    def _insert_row(self, table: str, *values: int | str | bytes) -> None:
        placeholders = ", ".join("?" * (len(values) + 1))
        self._connection.execute(
            f"INSERT INTO {table} VALUES ({placeholders})", [*values, compute_value_checksum(*values)]
        )

    def _select_rows(self, query: str, *parameters: int) -> list[tuple]:
        """Return the rows of a `SELECT *` without their checksums, after verifying those."""
        rows = self._connection.execute(query, parameters).fetchall()
        self._file.check_integrity(all(compute_value_checksum(*row[:-1]) == row[-1] for row in rows))
        return [row[:-1] for row in rows]


def _count_speakers(connection: sqlite3.Connection) -> int:
    return connection.execute("SELECT count(*) FROM speakers").fetchone()[0]


def _parse_layout(layout: str) -> np.dtype:
    return np.dtype(msgspec.json.decode(layout, type=list[tuple[str, str, tuple[int, ...]]]))
