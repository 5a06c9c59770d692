"""Advisory file locks, which the kernel releases when their holder dies."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from spkid.errors import SpkidError

log = logging.getLogger(__name__)


def try_lock(file: IO[str], shared: bool = False) -> bool:
    """Lock `file` without blocking, and return whether that succeeded. Closing the file releases the lock."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise SpkidError(
            f"The file system of {file.name} has no file locks (flock: {error.strerror}), and an experiment "
            "needs them. Put --exp and --cache on another file system, or mount this one with locks."
        ) from None
    return True


@contextmanager
def acquire_lock(path: Path, wait_message: str) -> Iterator[None]:
    """Hold an exclusive lock on `path`, and delete the file if the enclosed block succeeds.

    `wait_message` is logged if another process holds the lock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+") as file:
        if not try_lock(file):
            log.info("%s", wait_message)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
        path.unlink(missing_ok=True)
