"""An experiment's directory: its lock, its state file, its links into the cache, and its result files."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from spkid.engine.cache import get_archive_path
from spkid.engine.locks import try_lock
from spkid.errors import SpkidError, raise_if_errors
from spkid.formats import migrations
from spkid.formats.archive import Archive
from spkid.formats.atomic import remove_stale_partial_files, replace_atomically
from spkid.formats.digests import compute_file_crc32

log = logging.getLogger(__name__)

CONFIG_FILE = "config.yaml"
RESULT_FILES = (
    CONFIG_FILE,
    "scores.txt",
    "metrics.json",
    "timings.json",
    "det.png",
    "det.pdf",
    "report.html",
)
SHARED_CACHE_MARKER = ".shared"
"""A file in a cache that more than one experiment uses."""

GroupWriter = Callable[[Path], object]
"""Writes a group of files into the directory that it is given."""


class PublishedGroup(TypedDict):
    """Files that are written and replaced together, such as those of one stage."""

    key: str | None
    """The key of what they were computed from; None while they are being moved in."""
    files: list[str]


class CommandAttempt(TypedDict, total=False):
    """The progress of the running or the last command."""

    config: str
    """Its config, as YAML."""
    building: list[str]
    """The keys of the archives that it is building, or failed on."""
    error: str


class ExperimentState(TypedDict):
    """The content of `.spkid/state.json`. The field names are part of the file format."""

    files: dict[str, list[int]]
    """The files that spkid wrote, with their CRC-32 checksums. A link has none."""
    published: dict[str, PublishedGroup]
    attempt: CommandAttempt
    command: NotRequired[str]
    """The command that the directory belongs to."""
    config: NotRequired[str | None]
    """The saved config as spkid last used it, as YAML."""
    edits: NotRequired[dict[str, str]]
    """The user's edits of the saved config, by dotted key."""
    place: NotRequired[str]
    """The directory's path at that time."""
    prepared: NotRequired[int]
    """The digest of the trial list that the corpus was prepared with; 0 for none."""


class ExperimentDirectory:
    """The files of one experiment. A file that spkid did not write is never replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.private_directory = self.path / ".spkid"
        self.default_cache_directory = self.path / "store"
        self._state_path = self.private_directory / "state.json"
        self._lock_path = self.private_directory / "lock"

    @cached_property
    def state(self) -> ExperimentState:
        """The state file's content. Changes are written by `save_state`."""
        if not self._state_path.exists():
            return ExperimentState(files={}, published={}, attempt={})
        state = migrations.upgrade_experiment_state(json.loads(self._state_path.read_bytes()))
        return cast(ExperimentState, state)

    @property
    def has_config(self) -> bool:
        """Whether it has a config file that spkid saved."""
        return (self.path / CONFIG_FILE).is_file() and CONFIG_FILE in self.state["files"]

    def save_state(self) -> None:
        """Write `state` atomically."""
        with replace_atomically(self._state_path) as temporary_path:
            temporary_path.write_text(json.dumps(self.state))

    @contextmanager
    def acquire_lock(self, shared: bool = False) -> Iterator[None]:
        """Lock the directory without waiting, and reload `state`. The shards of one stage are `shared`."""
        self.private_directory.mkdir(parents=True, exist_ok=True)
        with open(self._lock_path, "a+") as file:
            if not try_lock(file, shared):
                raise SpkidError(
                    f"Another spkid is running in {self.path}. Wait for it, or use another --exp."
                )
            vars(self).pop("state", None)
            if not shared:
                remove_stale_partial_files(self._state_path)
            yield

    def is_locked(self) -> bool:
        """Return whether a command holds the exclusive lock."""
        if not self._lock_path.exists():
            return False
        with open(self._lock_path) as file:
            return not try_lock(file, shared=True)

    def check_names_available(self, names: Iterable[str]) -> None:
        """Raise `SpkidError` if any of the file `names` exists, and was not written by spkid."""
        raise_if_errors(
            f"spkid did not write these files in {self.path}. Move them, or use another --exp:",
            [name for name in names if os.path.lexists(self.path / name) and not self._is_managed(name)],
        )

    def get_published_key(self, group: str) -> str:
        """Return the key that `group` was published under; empty if it has none."""
        record = self.state["published"].get(group)
        return (record["key"] or "") if record else ""

    def is_published(self, group: str, key: str) -> bool:
        """Return whether all files of `group` exist, under `key`. An empty key never matches."""
        if not key or self.get_published_key(group) != key:
            return False
        return all((self.path / name).exists() for name in self.state["published"][group]["files"])

    def publish(
        self, groups: Mapping[str, tuple[str, GroupWriter]], stale_groups: Iterable[str] = ()
    ) -> None:
        """Replace the files of each of `groups`, given as a key and a writer, and withdraw `stale_groups`.

        A group that is already published under its key is skipped. All new files are written to a staging
        directory first, and all old ones are removed before any is moved in, so that the two never mix.
        """
        pending = {
            group: (key, write) for group, (key, write) in groups.items() if not self.is_published(group, key)
        }
        staging_root = self.private_directory / "scratch"
        shutil.rmtree(staging_root, ignore_errors=True)
        try:
            checksums = {}
            for group, (_, write_files) in pending.items():
                staging_directory = staging_root / group
                staging_directory.mkdir(parents=True)
                write_files(staging_directory)
                checksums[group] = {
                    path.name: compute_file_crc32(path) for path in staging_directory.iterdir()
                }
                self.check_names_available(checksums[group])
            self.withdraw_groups(stale_groups)
            for path in self._list_group_files(group for group in pending if group != "config"):
                path.unlink()
            for group, (key, _) in pending.items():
                self._move_staged_files(group, key, staging_root / group, checksums[group])
            self.save_state()
        finally:
            shutil.rmtree(staging_root, ignore_errors=True)

    def withdraw_groups(self, groups: Iterable[str]) -> None:
        """Move the files of stale `groups` to a backup directory, with the config that produced them."""
        groups = list(groups)
        backup_directory = self.private_directory / "earlier"
        if paths := self._list_group_files(groups):
            backup_directory.mkdir(exist_ok=True)
            (backup_directory / CONFIG_FILE).write_text(self.state.get("config") or "", "utf-8")
            for path in paths:
                path.replace(backup_directory / path.name)
            log.info("The results of the earlier settings or data are now in %s.", backup_directory)
        for group in groups:
            self.state["published"].pop(group, None)

    def link_archives(self, archives: dict[str, Path], only: bool = False) -> None:
        """Link `NAME.h5` to each of `archives` that exists. With `only`, remove all other links."""
        resolved_directory = self.path.resolve()
        targets = {
            f"{name}.h5": path.resolve()
            for name, path in archives.items()
            if path.exists() and path.resolve() != resolved_directory / f"{name}.h5"
        }
        self.check_names_available(targets)
        if targets.keys() - self.state["files"].keys():
            self.state["files"].update({name: [] for name in targets})
            self.save_state()
        for name in self.state["files"]:
            link = self.path / name
            is_affected = name.endswith(".h5") and (only or name in targets)
            if is_affected and link.resolve() != targets.get(name) and self._is_managed(name):
                link.unlink(missing_ok=True)
            if name in targets and not link.is_symlink():
                target = targets[name]
                # The experiment's own cache, or that of its sweep, moves with it.
                sweep_cache = resolved_directory.parent / self.default_cache_directory.name
                is_relative = target.is_relative_to(resolved_directory) or target.parent == sweep_cache
                link.symlink_to(os.path.relpath(target, resolved_directory) if is_relative else target)

    def _move_staged_files(
        self, group: str, key: str, staging_directory: Path, checksums: dict[str, int]
    ) -> None:
        # The state is saved first, so that a kill between two moves leaves every file recorded as spkid's.
        record = PublishedGroup(key=None, files=list(checksums))
        self.state["files"].update({name: [checksum] for name, checksum in checksums.items()})
        self.state["published"][group] = record
        self.save_state()
        for name in checksums:
            with open(staging_directory / name, "rb") as file:
                os.fsync(file.fileno())
            (staging_directory / name).replace(self.path / name)
        record["key"] = key

    def _list_group_files(self, groups: Iterable[str]) -> list[Path]:
        published = self.state["published"]
        names = [name for group in groups if group in published for name in published[group]["files"]]
        return [self.path / name for name in names if (self.path / name).exists() and self._is_managed(name)]

    def _is_managed(self, name: str) -> bool:
        """Return whether spkid wrote the file `name`, and it is unmodified. The config may be edited."""
        path = self.path / name
        if name not in self.state["files"]:
            return False
        if name.endswith(".h5"):
            return path.is_symlink() or self._is_dereferenced_link(path)
        return name == CONFIG_FILE or compute_file_crc32(path) in self.state["files"][name]

    def _is_dereferenced_link(self, path: Path) -> bool:
        """Return whether `path` duplicates an archive in the cache, as after `scp -r` or `cp -rL`."""
        try:
            origin = Archive(path).origin
        except SpkidError:
            return False
        return get_archive_path(
            self.default_cache_directory, origin.get("kind", ""), origin.get("key", "")
        ).exists()
