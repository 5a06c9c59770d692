"""Atomic file writes: a file appears complete or not at all."""

import fcntl
import glob
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"
SYNC_INTERVAL_SECONDS = 0.1
DEFAULT_MODE = 0o666
OWNER_ONLY_MODE = 0o600
COPY_BLOCK_BYTES = 1 << 20


@contextmanager
def _sync_in_background(descriptor: int) -> Iterator[None]:
    """Call fsync periodically while the content is computed, so that the final call has little to write."""
    is_done = threading.Event()

    def sync_until_done() -> None:
        while not is_done.wait(SYNC_INTERVAL_SECONDS):
            os.fsync(descriptor)
        os.fsync(descriptor)

    with ThreadPoolExecutor(1) as executor:
        sync_future = executor.submit(sync_until_done)
        try:
            yield
        finally:
            is_done.set()
    sync_future.result()


@contextmanager
def replace_atomically(path: Path, mode: int = DEFAULT_MODE) -> Iterator[Path]:
    """Yield the path of an empty partial file beside `path`, then sync it and rename it to `path`.

    `mode` is its permission bits, before the umask. After an exception, `path` is unchanged.
    """
    partial_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    descriptor = os.open(partial_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with suppress(OSError):  # On a file system without locks, stale partial files are never removed.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        with _sync_in_background(descriptor):
            yield partial_path
        partial_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        os.close(descriptor)
        partial_path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: str | os.PathLike[str], mode: int = DEFAULT_MODE) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` as in `replace_atomically`. Its directory is created."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_partial_files(path)
    with replace_atomically(path, mode) as partial_path, open(partial_path, "wb") as file:
        yield file


@contextmanager
def open_private_output(path: str | os.PathLike[str]) -> Iterator[io.BufferedRandom]:
    """Yield an unnamed temporary file, and then copy it to an owner-only file at `path`.

    A process that is killed while it computes the content leaves no file.
    """
    directory = Path(path).parent
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryFile(dir=directory) as temporary_file:
            yield temporary_file
            temporary_file.seek(0)
            with open_atomic(path, OWNER_ONLY_MODE) as file:
                shutil.copyfileobj(temporary_file, file, COPY_BLOCK_BYTES)
    except OSError as error:
        error.filename = error.filename or os.fspath(path)
        raise


def copy_atomically(source: Path, destination: Path) -> None:
    """Copy a file's content through `open_atomic`."""
    with open(source, "rb") as source_file, open_atomic(destination) as destination_file:
        shutil.copyfileobj(source_file, destination_file, COPY_BLOCK_BYTES)


def remove_stale_partial_files(path: Path) -> None:
    """Delete the partial files of killed writers of `path`. A running writer holds a lock on its file."""
    pattern = f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"
    for partial_path in path.parent.glob(pattern):
        with suppress(OSError), open(partial_path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial_path.unlink()


def get_user_cache_directory() -> Path:
    """Return spkid's directory in `XDG_CACHE_HOME` or ~/.cache. It may not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "spkid")
