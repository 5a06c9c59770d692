"""The store's SQLite file: its schema and its header."""

import sqlite3
from pathlib import Path

from spkid.errors import SpkidError, UnknownName
from spkid.formats import migrations
from spkid.formats.database import PrivateDatabase
from spkid.formats.digests import compute_value_checksum

# `material` holds a speaker's enrollment features, and `facts_checksum` covers the columns before it.
SCHEMA = (
    "CREATE TABLE store (model TEXT NOT NULL, revision BLOB NOT NULL, speakers INTEGER NOT NULL, "
    "tuning BLOB NOT NULL)",
    "CREATE TABLE speakers (name TEXT PRIMARY KEY, recordings INTEGER NOT NULL, seconds REAL NOT NULL, "
    "updated TEXT NOT NULL, facts_checksum BLOB NOT NULL, models_checksum BLOB NOT NULL, "
    "material_checksum BLOB NOT NULL, models BLOB NOT NULL, material BLOB NOT NULL)",
)


class SpeakerDatabase(PrivateDatabase):
    """A store's file. Unless `model_key` is None, it must be of that model. A write renews its revision."""

    application_id = int.from_bytes(b"spkd")
    format_version = 3
    description = "a store of speakers"
    rebuild_advice = "enrol again in a new store"

    def __init__(self, path: Path, model_key: str | None) -> None:
        super().__init__(path)
        self.model_key = model_key

    def _make_uninitialized_error(self) -> SpkidError:
        if self.path.exists():
            return UnknownName(f"No speaker is enrolled in {self.path}.")
        return UnknownName(f"{self.path} does not exist. `spkid enrol` creates a store.")

    def _create_tables(self, connection: sqlite3.Connection) -> None:
        for statement in SCHEMA:
            connection.execute(statement)
        connection.execute("INSERT INTO store VALUES (?, '', 0, x'')", [self.model_key])

    def _validate_content(self, connection: sqlite3.Connection, version: int, write: bool) -> None:
        """Check the speaker count and the model. An older version is upgraded."""
        if version < self.format_version:
            self.check_integrity(
                migrations.upgrade_store(connection, version, compute_value_checksum, in_place=write)
            )
        query = "SELECT model, speakers = (SELECT count(*) FROM speakers) FROM store"
        model_key, has_all_speakers = connection.execute(query).fetchone() or ("", False)
        self.check_integrity(has_all_speakers)
        self._check_model_key(model_key, self.model_key)

    def _update_header(self, connection: sqlite3.Connection) -> None:
        connection.execute(
            "UPDATE store SET revision = randomblob(16), speakers = (SELECT count(*) FROM speakers)"
        )
