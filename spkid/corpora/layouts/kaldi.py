"""A Kaldi data directory, or a directory of them that are named by role."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

from spkid.corpora.field_values import (
    ROLE_BY_ALIAS,
    UNLABELED_SPEAKER,
    parse_channel_field,
    parse_role,
    parse_segment_times,
    parse_sex,
)
from spkid.corpora.rows import CorpusListing, CorpusRow, abbreviate_names
from spkid.corpora.source import CorpusSource
from spkid.formats.kaldi.commands import parse_conversion_command
from spkid.formats.kaldi.tables import KaldiTable, KaldiTableLine, read_kaldi_table, resolve_kaldi_path
from spkid.formats.names import normalize_unicode, unescape_id

OPTIONAL_TABLES = ("wav.scp", "feats.scp", "segments", "spk2gender", "text", "utt2role", "utt2session")


class WavEntry(NamedTuple):
    """A parsed value of wav.scp. `path` is a shell command if `is_command`, and a `channel` of -1 is all."""

    path: str
    channel: int
    is_command: bool


def matches_layout(source: CorpusSource) -> bool:
    """Return whether `source` is or contains a data directory."""
    return bool(_find_data_directories(source))


def read_listing(source: CorpusSource) -> CorpusListing:
    """Read the utterances of each data directory."""
    listing = CorpusListing()
    for directory, role in _find_data_directories(source).items():
        _DataDirectoryReader(directory, source, listing).read_rows(role)
        if os.path.isfile(f"{directory}/trials") and not source.settings.trials:
            listing.notes.append(f"{directory}/trials is not used; to use it, name it in data.trials.")
    return listing


def parse_wav_entry(entry: str, directory: str, allow_commands: bool) -> WavEntry:
    """Parse an `entry` of the wav.scp in `directory`. A plain conversion command becomes its input."""
    if not entry.endswith("|"):
        return WavEntry(resolve_kaldi_path(entry, directory), -1, is_command=False)
    command = entry.removesuffix("|").strip()
    if conversion := parse_conversion_command(command, allow_commands):
        path, channel = conversion
        return WavEntry(resolve_kaldi_path(path, directory), channel, is_command=False)
    return WavEntry(command, -1, is_command=True)


def set_row_audio(row: CorpusRow, entry: WavEntry, allow_commands: bool) -> None:
    """Set the row's audio from `entry`. A command raises ValueError unless `allow_commands`."""
    if row.feats and not (allow_commands if entry.is_command else os.path.isfile(entry.path)):
        return  # Features are often distributed without their audio.
    if entry.is_command and not allow_commands:
        raise ValueError(f"its audio is the command `{entry.path}`; if you trust it, give --allow-commands")
    row.path = entry.path
    row.command = entry.is_command
    if entry.channel >= 0:
        row.channel = entry.channel


def _is_data_directory(directory: str) -> bool:
    return any(os.path.isfile(f"{directory}/{name}") for name in ("utt2spk", "wav.scp", "feats.scp"))


def _find_data_directories(source: CorpusSource) -> dict[str, str]:
    """Return each data directory's path, and the default role of its utterances."""
    if _is_data_directory(source.path):
        return {source.path: ""}
    role_by_directory = {source.get_absolute_path(alias): role for alias, role in ROLE_BY_ALIAS.items()}
    return {directory: role for directory, role in role_by_directory.items() if _is_data_directory(directory)}


class _DataDirectoryReader:
    """Joins the tables of one data directory, and appends rows and problems to `listing`."""

    def __init__(self, directory: str, source: CorpusSource, listing: CorpusListing) -> None:
        self._directory = directory
        self._source = source
        self._listing = listing
        self._tables: dict[str, KaldiTable] = {}
        self._has_only_labels = not any(
            os.path.lexists(f"{directory}/{name}") for name in ("wav.scp", "feats.scp")
        )
        for name in (*OPTIONAL_TABLES, "utt2dur") if self._has_only_labels else OPTIONAL_TABLES:
            path = f"{directory}/{name}"
            self._tables[name] = read_kaldi_table(path, listing.problems) if os.path.isfile(path) else {}
        self._wav_entries: dict[str, WavEntry] = {}

    def read_rows(self, default_role: str) -> None:
        """Append a row for each line of utt2spk or, if speakers are optional, for each utterance.

        Without wav.scp and feats.scp, the rows have no audio, and suit only external embeddings.
        """
        tables = self._tables
        utterances = tables["segments"] or tables["wav.scp"] or tables["feats.scp"]
        list_path = f"{self._directory}/utt2spk"
        if self._source.needs_speakers or os.path.exists(list_path):
            speakers = read_kaldi_table(list_path, self._listing.problems)
        else:
            list_path = f"{self._directory}/{'segments' if tables['segments'] else 'wav.scp'}"
            speakers = {
                key: KaldiTableLine(line.line_number, UNLABELED_SPEAKER) for key, line in utterances.items()
            }

        for key, (line_number, speaker) in speakers.items():
            row = CorpusRow(
                utterance=unescape_id(key),
                path="",
                speaker=unescape_id(speaker),
                sex=self._get_value("spk2gender", normalize_unicode(speaker), parse_sex),
                text=self._get_value("text", key),
                role=self._get_value("utt2role", key, parse_role) or default_role,
                session=self._get_value("utt2session", key, unescape_id),
                feats=self._get_value("feats.scp", key, self._resolve_features_entry),
                list_path=list_path,
                line_number=line_number,
            )
            try:
                if len(speaker.split()) != 1:
                    raise ValueError("expected an utterance and a speaker")
                recording_key = self._set_segment(row, key) if tables["segments"] else key
                if self._has_only_labels:
                    self._set_duration(row, key)
                else:
                    self._set_audio(row, recording_key)
            except ValueError as error:
                self._listing.add_line_problem(list_path, line_number, error)
            else:
                self._listing.rows.append(row)
        if unlabeled_keys := [key for key in utterances if key not in speakers]:
            self._listing.problems.append(
                f"{list_path}: no speaker is given for {abbreviate_names(unlabeled_keys)}"
            )

    def _get_value(self, table_name: str, key: str, parse: Callable[[str], str] = str) -> str:
        """Return the parsed value of `key`, or the empty string if it is absent or invalid."""
        line = self._tables[table_name].get(key)
        if line is None:
            return ""
        try:
            return parse(line.value)
        except ValueError as error:
            self._listing.add_line_problem(f"{self._directory}/{table_name}", line.line_number, error)
            return ""

    def _resolve_features_entry(self, entry: str) -> str:
        return resolve_kaldi_path(entry, self._directory) if entry else ""

    def _set_segment(self, row: CorpusRow, key: str) -> str:
        """Set the row's times and channel from the table `segments`, and return its recording's key."""
        line = self._tables["segments"].get(key)
        if line is None:
            raise ValueError(f"{key} is not in segments")
        fields = line.value.split()
        try:
            if len(fields) not in (3, 4):
                raise ValueError("expected an utterance, a recording, a start, an end and perhaps a channel")
            recording_key, start, end, *channel = fields
            row.start, row.end = parse_segment_times(start, end)
            row.channel = parse_channel_field("".join(channel))
        except ValueError as error:
            raise ValueError(f"in line {line.line_number} of segments, {error}") from None
        row.session = row.session or unescape_id(recording_key)
        return normalize_unicode(recording_key)

    def _set_duration(self, row: CorpusRow, key: str) -> None:
        """Set the row's `end` from the table `utt2dur`, if there is one."""
        if not self._tables["utt2dur"]:
            return
        line = self._tables["utt2dur"].get(key)
        if line is None:
            raise ValueError(f"{key} is not in utt2dur")
        try:
            seconds = float(line.value)
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise ValueError(
                f"in line {line.line_number} of utt2dur, expected seconds above 0, got '{line.value}'"
            )
        row.end = row.start + seconds

    def _set_audio(self, row: CorpusRow, recording_key: str) -> None:
        line = self._tables["wav.scp"].get(recording_key)
        if line is None:
            if not row.feats:
                raise ValueError(f"{recording_key} is in neither wav.scp nor feats.scp")
            return
        allow_commands = self._source.settings.allow_commands
        if recording_key not in self._wav_entries:
            self._wav_entries[recording_key] = parse_wav_entry(line.value, self._directory, allow_commands)
        set_row_audio(row, self._wav_entries[recording_key], allow_commands)
