"""Which existing files a command may replace: those that spkid wrote, or with `--overwrite` any but an input.

For each output, spkid leaves a *receipt*: an empty file in the user's cache, named by its path and content.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from spkid.cli.options import STANDARD_STREAM
from spkid.errors import SpkidError


@dataclass(frozen=True)
class OverwritePolicy:
    """The files that a command reads, and its `--overwrite` flag."""

    input_paths: Sequence[str | Path | None]
    overwrite: bool

    @cached_property
    def _input_inodes(self) -> set[tuple[int, int]]:
        inodes = set()
        for path in filter(None, self.input_paths):
            with suppress(OSError):  # The reader reports a missing input.
                status = os.fstat(0) if path == STANDARD_STREAM else os.stat(path)
                inodes.add((status.st_dev, status.st_ino))
        return inodes

    def check_output(self, path: Path) -> None:
        """Raise `SpkidError` if `path` exists and may not be replaced."""
        if not path.exists():
            return
        status = path.stat()
        if (status.st_dev, status.st_ino) in self._input_inodes:
            raise SpkidError(f"{path} is also an input of this command. Name another file.")
        is_regular_file = path.is_file() and not path.is_symlink()
        if (self.overwrite and is_regular_file) or (path.is_file() and _get_receipt_path(path).exists()):
            return
        if not is_regular_file:
            raise SpkidError(f"{path} exists, and is not a regular file. Name another file.")
        raise SpkidError(
            f"{path} exists, and {_explain_missing_receipt(path)}. Give --overwrite, or name another file."
        )

    def check_image_output(self, path: Path) -> None:
        """Check `path` as `check_output` does, and that its extension is that of an image format."""
        from spkid.evaluation.report.figure import check_image_extension

        check_image_extension(path)
        self.check_output(path)

    @contextmanager
    def record_output(self, path: Path) -> Iterator[None]:
        """Check `path`, and leave a receipt for what the `with` block writes to it."""
        self.check_output(path)
        old_receipt = _get_receipt_path(path) if path.exists() and os.access(path, os.R_OK) else None
        yield
        with suppress(OSError):  # Without a receipt, replacing the file needs --overwrite.
            if old_receipt:
                old_receipt.unlink(missing_ok=True)
            _get_receipt_directory().mkdir(parents=True, exist_ok=True)
            _get_receipt_path(path).touch()
            _get_marker_path(path).touch()


def _get_receipt_directory() -> Path:
    from spkid.formats.atomic import get_user_cache_directory

    return get_user_cache_directory() / "written"


def _get_receipt_path(path: Path) -> Path:
    from spkid.formats.digests import compute_file_digest, compute_value_digest

    digest = compute_value_digest(bytes(path.resolve()), compute_file_digest(str(path)))
    return _get_receipt_directory() / f"{digest:016x}"


def _get_marker_path(path: Path) -> Path:
    """Return an empty file's path in the user's cache, which exists if spkid has ever written to `path`."""
    from spkid.formats.digests import compute_value_digest

    return _get_receipt_directory() / f"{compute_value_digest(bytes(path.resolve())):016x}.path"


def _explain_missing_receipt(path: Path) -> str:
    import tempfile

    directory = _get_receipt_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        return f"spkid cannot record which files it wrote: {directory} is not writable ({error.strerror})"
    if _get_marker_path(path).exists():
        return "it has changed since spkid wrote it"
    return (
        f"{directory} has no record that spkid wrote it. Either another program did, or spkid ran with "
        "another cache directory, as in another container"
    )
