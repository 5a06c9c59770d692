"""Combines a command's config with the one saved in the experiment's directory, which the user may edit."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from spkid.config.dump import flatten_config
from spkid.config.load import load_config, parse_config
from spkid.config.sections import StorageSettings
from spkid.config.unused_keys import warn_about_unused_keys
from spkid.core.settings import Config
from spkid.corpora.settings import DataSettings
from spkid.errors import MAX_LISTED_ITEMS, SpkidError, raise_if_errors
from spkid.experiment.directory import CONFIG_FILE, ExperimentDirectory

log = logging.getLogger(__name__)

Edits = dict[str, str]
"""Values by dotted key, as `--set` takes them. A system that was removed has `systems.NAME` set to `null`."""


def resolve_config(path: Path, source: str | None, overrides: Sequence[str]) -> Config:
    """Return the config for a command in the directory `path`, and warn about its unused keys.

    `source` is a config's name or path; None for the saved config. `overrides` are `KEY=VALUE` strings.
    """
    if source is None:
        config = load_saved_config(path, overrides)
    else:
        config = load_replacement_config(path, source, overrides)
    warn_about_unused_keys([config])
    return config


def load_saved_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Load the config saved in the directory `path`, with `KEY=VALUE` `overrides`."""
    if not (path / CONFIG_FILE).is_file():
        if nested_config := next(path.glob(f"*/{CONFIG_FILE}"), None):
            raise SpkidError(
                f"{path} holds experiments, and is not one. Name one, such as {nested_config.parent}."
            )
        raise SpkidError(f"{path} has no {CONFIG_FILE}. Start with `spkid run` or `spkid prepare-data`.")
    config = load_config(path / CONFIG_FILE, overrides)
    directory = ExperimentDirectory(path)
    edited_keys = {
        key.split(".", 2)[-1] if key.startswith("systems.") else key for key in find_new_edits(directory)
    }
    # spkid wrote the other keys of the file, so they get no warning about being unused.
    for system_config in (config, *config.systems.values()):
        for key, location in list(system_config.user_keys.items()):
            if not location.startswith("--set") and key not in edited_keys:
                del system_config.user_keys[key]
    return _relocate_paths(config, directory)


def load_replacement_config(path: Path, source: str, overrides: Sequence[str]) -> Config:
    """Load `source` to replace the config saved in the directory `path`.

    It keeps the user's edits of the saved config and, if it names no corpus, the saved data and cache.
    """
    directory = ExperimentDirectory(path)
    if not directory.has_config:
        return load_config(source, overrides)
    if os.path.realpath(source) == os.path.realpath(path / CONFIG_FILE):
        return load_saved_config(path, overrides)
    config = _load_config_with_edits(directory, source, overrides)
    saved_config = load_saved_config(path)
    saved_storage = saved_config[StorageSettings]
    if not config[DataSettings].corpus:
        saved_data = msgspec.structs.asdict(saved_config[DataSettings])
        inherited = {key: value for key, value in saved_data.items() if f"data.{key}" not in config.user_keys}
        config = config.with_values(DataSettings, **inherited)
        config = config.with_values(
            StorageSettings, cache=config[StorageSettings].cache or saved_storage.cache
        )
    if not saved_storage.archives or config[StorageSettings].archives:
        return config
    config_with_archives = config.with_values(StorageSettings, archives=saved_storage.archives)
    if flatten_config(config_with_archives) == flatten_config(saved_config):
        return config_with_archives
    archive_names = ", ".join(saved_storage.archives)
    log.warning("The settings differ, so these given archives are set aside: %s", archive_names)
    return config


def find_new_edits(directory: ExperimentDirectory) -> Edits:
    """Return the changes to the saved config since spkid last used it."""
    last_text = directory.state.get("config")
    path = directory.path / CONFIG_FILE
    if not (last_text and directory.has_config) or path.read_bytes() == last_text.encode():
        return {}
    last_config = parse_config(last_text, CONFIG_FILE)
    current_config = load_config(path)
    last_values = flatten_config(last_config)
    edits = {
        key: value for key, value in flatten_config(current_config).items() if last_values.get(key) != value
    }
    return edits | {
        f"systems.{name}": "null" for name in last_config.systems if name not in current_config.systems
    }


def find_retained_edits(config: Config, directory: ExperimentDirectory) -> Edits:
    """Return the edits, new or earlier, that are still in effect in `config`."""
    values = flatten_config(config)

    def get_value(key: str) -> str:
        is_removed_system = key.count(".") == 1 and key.removeprefix("systems.") not in config.systems
        return values.get(key, "null" if is_removed_system else "")

    edits = directory.state.get("edits", {}) | find_new_edits(directory)
    return {key: value for key, value in edits.items() if get_value(key) == value}


def _load_config_with_edits(directory: ExperimentDirectory, source: str, overrides: Sequence[str]) -> Config:
    """Load `source` with the user's edits, or raise `SpkidError` if the command conflicts with them."""
    new_edits = find_new_edits(directory)
    unedited_config = load_config(source, overrides)
    edit_overrides = [
        f"{key}={value}"
        for key, value in (directory.state.get("edits", {}) | new_edits).items()
        if unedited_config.systems or not key.startswith("systems.")
    ]
    config = load_config(source, [*edit_overrides, *overrides]) if edit_overrides else unedited_config
    retained_edits = find_retained_edits(config, directory)
    unedited_values = flatten_config(unedited_config)
    effective_edits = {
        key: value for key, value in retained_edits.items() if unedited_values.get(key) != value
    }
    conflicts = {key: value for key, value in new_edits.items() if key not in retained_edits}
    # An edit must not turn the system that the command names into another.
    conflicts |= {key: effective_edits[key] for key in ("scorer", "vector") if key in effective_edits}
    raise_if_errors(
        f"{directory.path / CONFIG_FILE} was edited, and this command would undo that. Give that file as "
        "the config to keep the edit, or delete it to start again. The edit set:",
        _format_edits(conflicts),
    )
    if edit_overrides and effective_edits:
        listed_edits = ", ".join(_format_edits(effective_edits)[:MAX_LISTED_ITEMS])
        log.warning("Keeping the edits of %s, until you undo them: %s", CONFIG_FILE, listed_edits)
    return config


def _format_edits(edits: Edits) -> list[str]:
    return [f"{key} = {value}" for key, value in edits.items()]


def _relocate_paths(config: Config, directory: ExperimentDirectory) -> Config:
    """Update the paths of the files that were moved or copied together with the experiment."""
    previous_directory = directory.state.get("place", directory.path)

    def relocate_path(path: str) -> str:
        new_path = path and os.path.normpath(directory.path / os.path.relpath(path, previous_directory))
        if os.path.realpath(new_path) == os.path.realpath(path) or not os.path.exists(new_path):
            return path
        if os.path.exists(path) and not Path(new_path).is_relative_to(directory.path):
            log.warning("This is a copy of an experiment. It now uses %s, not %s.", new_path, path)
        return new_path

    data = config[DataSettings]
    storage = config[StorageSettings]
    config = config.with_values(
        DataSettings,
        corpus=relocate_path(data.corpus),
        trials=relocate_path(data.trials)
        if isinstance(data.trials, str)
        else tuple(map(relocate_path, data.trials)),
        background=tuple(map(relocate_path, data.background)),
        adapt=tuple(map(relocate_path, data.adapt)),
    )
    return config.with_values(
        StorageSettings,
        cache=relocate_path(storage.cache),
        archives={name: relocate_path(path) for name, path in storage.archives.items()},
    )
