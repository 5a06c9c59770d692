"""An SQLite file that only its owner can read: its creation, validation, locking and transactions."""

import logging
import os
import re
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec

from spkid.errors import SpkidError
from spkid.formats.atomic import OWNER_ONLY_MODE

log = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 600
LOCK_POLL_SECONDS = 0.1
LOCK_NOTICE_ATTEMPT = 20


class _InterruptibleConnection(sqlite3.Connection):
    """Waits for locks in Python, because SQLite's own busy handler defers Ctrl-C until its timeout."""

    path: Path

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        attempt_count = 0
        while True:
            attempt_count += 1
            if attempt_count == LOCK_NOTICE_ATTEMPT:
                log.info("Waiting for another process to unlock %s", self.path)
            try:
                return super().execute(sql, parameters)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise


class PrivateDatabase(ABC):
    """The file at the absolute `path`. Deleted content is overwritten with zeros."""

    application_id: ClassVar[int]
    format_version: ClassVar[int]
    description: ClassVar[str]
    """The file's type in messages, with its article."""
    rebuild_advice: ClassVar[str]
    """How to replace a damaged file, as the end of a sentence."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def is_initialized(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    @contextmanager
    def open_transaction(self, write: bool = False, create: bool = False) -> Iterator[sqlite3.Connection]:
        """Validate the file, yield a connection inside a transaction, and commit if no exception is raised.

        With `write`, take the write lock. With `create`, a missing or empty file is initialized.
        """
        if create and not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, OWNER_ONLY_MODE))
        if not self.path.exists():
            raise self._make_uninitialized_error()
        try:
            with closing(self._open_connection()) as connection:
                connection.execute("PRAGMA secure_delete = ON")
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                if not self._is_empty(connection):
                    self._validate_content(connection, self._read_version(connection), write)
                elif create:
                    self._initialize_file(connection)
                else:
                    raise self._make_uninitialized_error()
                if write:
                    self.path.chmod(OWNER_ONLY_MODE)
                yield connection
                if write:
                    self._update_header(connection)
                connection.execute("COMMIT")
        except (sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
            is_lock_error = re.search("LOCK|BUSY", getattr(error, "sqlite_errorname", ""))
            advice = " It needs a file system with locks, and no stalled writer." if is_lock_error else ""
            raise SpkidError(f"Cannot use {self.path} as {self.description}: {error}.{advice}") from None

    def check_integrity(self, is_intact: bool) -> None:
        """Raise the error for a damaged file, unless `is_intact`."""
        if not is_intact:
            raise SpkidError(
                f"{self.path} is damaged: it does not match its checksums. Restore it from a backup, or "
                f"{self.rebuild_advice}."
            )

    def _check_model_key(self, stored_key: str, expected_key: str | None) -> None:
        """Raise `SpkidError` if the keys differ, unless `expected_key` is None."""
        if expected_key not in (None, stored_key):
            raise SpkidError(
                f"{self.path} was made with another model. Use that one, or {self.rebuild_advice}."
            )

    @abstractmethod
    def _make_uninitialized_error(self) -> SpkidError:
        """Return the error for reading a file that is missing or empty."""

    @abstractmethod
    def _create_tables(self, connection: sqlite3.Connection) -> None:
        """Create the tables of a new file."""

    @abstractmethod
    def _validate_content(self, connection: sqlite3.Connection, version: int, write: bool) -> None:
        """Check a file of this type and of a supported `version`, at the start of each transaction."""

    @abstractmethod
    def _update_header(self, connection: sqlite3.Connection) -> None:
        """Update what describes the content, at the end of each write transaction."""

    def _open_connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"file://{quote(bytes(self.path))}?mode=rw",  # `Path.as_uri` imports the HTTP client.
            timeout=LOCK_POLL_SECONDS,
            isolation_level=None,
            uri=True,
            factory=_InterruptibleConnection,
        )
        connection.path = self.path
        return connection

    def _is_empty(self, connection: sqlite3.Connection) -> bool:
        # The size counts too, as SQLite takes any file of one byte for an empty database.
        return not _read_pragma(connection, "schema_version") and not self.path.stat().st_size

    def _initialize_file(self, connection: sqlite3.Connection) -> None:
        self.path.chmod(OWNER_ONLY_MODE)
        connection.execute(f"PRAGMA application_id = {self.application_id}")
        connection.execute(f"PRAGMA user_version = {self.format_version}")
        self._create_tables(connection)

    def _read_version(self, connection: sqlite3.Connection) -> int:
        """Return the file's format version. Raise `SpkidError` for a newer one, or another type of file."""
        if _read_pragma(connection, "application_id") != self.application_id:
            raise SpkidError(f"{self.path} is not {self.description}. Name another file.")
        version = _read_pragma(connection, "user_version")
        if version > self.format_version:
            raise SpkidError(
                f"{self.path} has format version {version}, above {self.format_version}: "
                "it needs a newer spkid."
            )
        return version


def _read_pragma(connection: sqlite3.Connection, name: str) -> int:
    return connection.execute(f"PRAGMA {name}").fetchone()[0]
