"""Conversions from earlier format versions to the current one. No other module knows an earlier format.

Version 1 identified a recording only by its prefix digest: the column `opening`, which it named `digest`.
Such a recording gets a `wave_digest` of 0, which means unknown.
"""

import sqlite3
from collections.abc import Callable, Mapping, Sized
from typing import Any, Protocol

import msgspec
import numpy as np

from spkid.arrays import Array, Arrays
from spkid.formats.digests import CHECKSUM_BYTES

# What version 1 did not record is assumed to be that of clean wideband speech.
VERSION_1_BANDWIDTH_HZ = 8000
VERSION_1_SAMPLE_RATE = 16000
# recipes/pretrained/fit_version_2.py fits these two.
VERSION_2_PRETRAINED_OFFSET = 4.3
"""What a threshold of version 2's pretrained back end must rise by, as its ratios are too high."""
VERSION_2_TUNING_LINE = 2.4, -5.9
"""The slope and the intercept from that back end's normalized scores to the shipped one's ratios."""


class ReadableArchive(Protocol):
    """The members of `Archive` that a migration reads. `Archive` itself imports this module."""

    @property
    def origin(self) -> dict[str, Any]: ...

    def __contains__(self, name: object) -> bool: ...

    def __getitem__(self, name: str) -> Array: ...


def _make_unknown_digests(column: Sized) -> Array:
    return np.zeros(len(column), np.int64)


def upgrade_archive_datasets(version: int, group: str, datasets: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `datasets` of an archive's `group`, with those added that format `version` lacks."""
    if group == "held_out" and "familiar_impostors" in datasets:
        return {}  # Thresholds from these held-out trials did not hold the false-accept rate.
    upgraded = dict(datasets)
    if group.endswith("/pretrained") and "whitener" in datasets and "embedding_whitener" not in datasets:
        upgraded |= {"embedding_mean": datasets["mean"], "embedding_whitener": datasets["whitener"]}
    if version != 1:
        return upgraded
    if "digest" in datasets:
        upgraded["opening"] = datasets["digest"]
    if "role" in datasets:
        upgraded["name"] = datasets["utterance"]
    if group == "trained_on":
        upgraded["wave_digest"] = _make_unknown_digests(datasets["digest"])
    elif "utterance" in datasets and "model" in datasets:
        upgraded["wave_digest"] = _make_unknown_digests(datasets["utterance"])
    return upgraded


def _remove_augment_keys(needs: Any) -> Any:
    if not isinstance(needs, dict):
        return needs
    return {key: _remove_augment_keys(value) for key, value in needs.items() if key != "augment"}


def upgrade_archive_origin(version: int, origin: dict[str, Any]) -> dict[str, Any]:
    """Return the `origin` record of an archive of format `version` in the current form.

    Version 1 identified its utterances by their files' modification times, so only their names can be
    compared. The key `known_by_names` records that for `match_legacy_utterances`.
    """
    if version > 1 or "needs" not in origin:
        return origin
    needs = _remove_augment_keys(origin["needs"])
    return origin | {"band": VERSION_1_BANDWIDTH_HZ, "needs": needs, "known_by_names": "utterances" in needs}


def match_legacy_utterances(
    archive: ReadableArchive,
    needs: dict[str, Any],
    expected_needs: Mapping[str, Any],
    column: str,
    get_names: Callable[[], Array],
) -> dict[str, Any]:
    """Return the `needs` of `archive`, adjusted so that they can be compared with `expected_needs`.

    The key of a version 1 archive's utterances never equals a current one. If the archive's `column` has
    the same set of names as `get_names()`, the result has the expected key. Otherwise it is `needs`.
    """
    if not archive.origin.get("known_by_names") or column not in archive:
        return needs
    if set(archive[column].tolist()) != set(get_names().tolist()):
        return needs
    return needs | {"utterances": expected_needs["utterances"]}


def upgrade_model_origin(origin: dict[str, Any]) -> dict[str, Any]:
    """Return a model file's `origin` record in the current form.

    Version 1 did not record the quality measures of its training audio, so those of clean speech are assumed.
    """
    is_pretrained = any("pretrained" in system["methods"] for system in origin["systems"])
    if is_pretrained and "hyperparameters" not in origin:
        return origin | {"rise": VERSION_2_PRETRAINED_OFFSET}
    if origin["model_version"] > 1:
        return origin
    rates = [system["methods"]["features"]["settings"]["rate"] for system in origin["systems"]]
    sample_rate = min(VERSION_1_SAMPLE_RATE, *(rate or VERSION_1_SAMPLE_RATE for rate in rates))
    clean_speech_quality = [0.45 * sample_rate, 32, 8, 10, 4 * origin["least_speech"]]
    return origin | {"rise": 0.0, "usual": clean_speech_quality}


def upgrade_speaker_models(models: list[Arrays]) -> list[Arrays]:
    """Return a stored speaker's models, one table for each system, without the obsolete column `familiar`."""
    return [{name: column for name, column in table.items() if name != "familiar"} for table in models]


def upgrade_storage_keys(section: dict[str, Any]) -> dict[str, Any]:
    """Return a config's `storage` section with version 1's key `store` renamed to `cache`."""
    return {"cache" if key == "store" else key: value for key, value in section.items()}


def upgrade_enrollment_features(tables: list[Arrays]) -> list[Arrays]:
    """Return a stored speaker's `tables` in the current form: recording metadata, then each system's."""
    metadata, *system_tables = tables
    if "digest" in metadata:
        metadata = {
            "opening": metadata["digest"],
            "wave_digest": _make_unknown_digests(metadata["digest"]),
            "seconds": metadata["seconds"],
        }
    return [metadata, *system_tables]


def upgrade_store(
    database: sqlite3.Connection, version: int, checksum: Callable[..., bytes], in_place: bool
) -> bool:
    """Upgrade a speaker store of an earlier `version`, and return whether the converted data was intact.

    `checksum` computes the store's checksum of its arguments. Unless `in_place`, the new columns are in
    temporary views, and the file is unchanged.
    """
    database.create_function("checksum", -1, checksum)
    # For each table, the SQL expression of each new column.
    new_columns: dict[str, dict[str, str]] = {"store": {"tuning": "x''"}}
    if version == 1:
        new_columns["store"]["speakers"] = "(SELECT count(*) FROM main.speakers)"
        new_columns["speakers"] = {
            "facts_checksum": "checksum(name, recordings, seconds, updated)",
            "models_checksum": "checksum(name, models)",
            "material_checksum": "checksum(name, material)",
        }
    else:
        (blob,) = database.execute("SELECT strangers FROM store").fetchone() or [b""]
        if blob:
            content = blob[:-CHECKSUM_BYTES]
            if checksum(content) != blob[-CHECKSUM_BYTES:]:
                return False
            tuning = _convert_tuning_scores(database, content)
            new_columns["store"]["tuning"] = f"x'{(tuning + checksum(tuning)).hex()}'"
    if in_place:
        _add_columns(database, new_columns)
        if version == 2:
            database.execute("ALTER TABLE store DROP COLUMN strangers")
        database.execute("PRAGMA user_version = 3")
    else:
        _create_views(database, new_columns)
    return True


def _convert_tuning_scores(database: sqlite3.Connection, content: bytes) -> bytes:
    """Convert version 2's encoded impostor statistics to the encoding of the column `tuning`."""
    # Version 2 did not record which speakers a tuning score came from, so it may be from any of them.
    speakers = [name for (name,) in database.execute("SELECT name FROM speakers")]
    scores = msgspec.msgpack.decode(content)["tuned"]
    tuning = (
        {"groups": [{"speakers": speakers, "scores": scores}], "is_approximate": True} if scores else None
    )
    return msgspec.msgpack.encode(tuning)


def _add_columns(database: sqlite3.Connection, new_columns: Mapping[str, Mapping[str, str]]) -> None:
    for table, columns in new_columns.items():
        for name, expression in columns.items():
            database.execute(f"ALTER TABLE {table} ADD COLUMN {name}")
            database.execute(f"UPDATE {table} SET {name} = {expression}")


def _create_views(database: sqlite3.Connection, new_columns: Mapping[str, Mapping[str, str]]) -> None:
    for table, columns in new_columns.items():
        expressions = ", ".join(f"{expression} AS {name}" for name, expression in columns.items())
        database.execute(f"CREATE TEMP VIEW {table} AS SELECT *, {expressions} FROM main.{table}")


def convert_normalized_scores_to_llrs(scores: Array) -> Array:
    """Convert the tuning scores that version 2 stored for the pretrained back end to log-likelihood ratios.

    They are standard deviations above a cohort's impostor scores.
    """
    return np.polyval(VERSION_2_TUNING_LINE, scores)


def upgrade_experiment_state(state: dict[str, Any]) -> dict[str, Any]:
    """Add the keys `config` and `command` to an experiment directory's `state` if they are absent.

    Version 1 recorded the config of its last command, which is the saved config if that command finished.
    """
    attempt = state["attempt"]
    published = state["published"]
    if "config" in published and not attempt.get("error") and not attempt.get("building"):
        state.setdefault("config", attempt.get("config"))
    if "config" in published:
        state.setdefault("command", "run")
    elif "phones" in published:
        state.setdefault("command", "adapt-phones")
    return state
