"""VoxCeleb 1 and 2: .../id10270/video/00001.wav or .m4a. A video is a session."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from spkid.corpora.field_values import SEX_BY_ALIAS, TRAIN_ROLE
from spkid.corpora.rows import CorpusListing, CorpusRow
from spkid.corpora.source import CorpusSource
from spkid.formats.table import MAX_TABLE_BYTES, read_table
from spkid.formats.text import read_text

FILE_PATTERN = re.compile(r"(?P<prefix>(?:.*/)?)(?P<utterance>(?P<speaker>id\d{5})/(?P<video>[^/]+)/\d{5})")
TRAIN_DIRECTORY_PATTERN = re.compile(r"(?<![a-z])(dev|train)(?![a-z])", re.I)
METADATA_FILE_NAMES = ("vox1_meta.csv", "vox2_meta.csv")
TRIAL_LIST_FILE_NAMES = ("veri_test2.txt", "veri_test.txt")
"""In order of preference: the first is the cleaned list."""

SpeakerRecords = dict[str, dict[str, str]]
"""For each speaker, the cells of a table by header."""


class _SpeakerMetadata(NamedTuple):
    sex: str
    role: str


def matches_layout(source: CorpusSource) -> bool:
    """Return whether the files have VoxCeleb's paths."""
    return source.has_matching_majority(FILE_PATTERN)


def read_listing(source: CorpusSource) -> CorpusListing:
    """List the files, with the speaker metadata and the trial list if they are in or near the directory."""
    matches = source.match_files(FILE_PATTERN)
    prefixes = {match["prefix"] for match in matches.values()}
    # The lists are downloaded separately from the audio, so they may be at any level above it.
    ancestors = {
        "/".join(prefix.split("/")[:depth]) for prefix in prefixes for depth in range(prefix.count("/") + 1)
    }
    inner_directories = _list_search_directories(source, sorted(ancestors))
    outer_directories = _list_search_directories(source, ["..", "../.."])

    records = _read_speaker_tables([*outer_directories, *inner_directories])
    metadata_by_speaker = {speaker: _parse_speaker_record(record) for speaker, record in records.items()}
    default_by_prefix = {
        prefix: _SpeakerMetadata("", TRAIN_ROLE if TRAIN_DIRECTORY_PATTERN.search(prefix) else "")
        for prefix in prefixes
    }
    rows: dict[str, CorpusRow] = {}
    for file, match in matches.items():
        prefix, utterance, speaker, video = match.groups()
        sex, role = metadata_by_speaker.get(speaker) or default_by_prefix[prefix]
        # A copy converted to WAV is often in a tree beside the M4A files.
        if utterance not in rows or file.lower().endswith(".wav"):
            rows[utterance] = CorpusRow(utterance, source.get_absolute_path(file), speaker, video, sex, role)

    listing = source.create_listing(list(rows.values()))
    listing.trial_list_path = _find_trial_list(inner_directories, outer_directories, listing.rows)
    listing.speaker_metadata = records
    return listing


def read_nearby_speaker_metadata(source: CorpusSource) -> SpeakerRecords:
    """Read VoxCeleb's tables of speakers for a corpus of any layout, in its directory or up to two above."""
    directory = "." if os.path.isdir(source.path) else ".."
    levels = [f"{directory}/../..", f"{directory}/..", directory]
    return _read_speaker_tables(_list_search_directories(source, levels))


def _list_search_directories(source: CorpusSource, relative_paths: Iterable[str]) -> list[str]:
    """Return each directory as an absolute path, followed by its subdirectory `meta`."""
    return [
        os.path.normpath(source.get_absolute_path(f"{path}/{subdirectory}"))
        for path in relative_paths
        for subdirectory in ("", "meta")
    ]


def _find_files(directories: list[str], names: tuple[str, ...]) -> list[str]:
    paths = (f"{directory}/{name}" for name in names for directory in directories)
    return list(filter(os.path.isfile, paths))


def _find_trial_list(
    inner_directories: list[str], outer_directories: list[str], rows: list[CorpusRow]
) -> str:
    if inner_paths := _find_files(inner_directories, TRIAL_LIST_FILE_NAMES):
        return inner_paths[0]
    # A list outside the corpus may be for a sibling partition, so all its speakers must be in the corpus.
    speakers = {row.speaker for row in rows}
    for path in _find_files(outer_directories, TRIAL_LIST_FILE_NAMES):
        if speakers.issuperset(re.findall(r"id\d{5}(?=/)", read_text(path, MAX_TABLE_BYTES))):
            return path
    return ""


def _read_speaker_tables(directories: list[str]) -> SpeakerRecords:
    """Read the tables in `directories`. vox1_meta.csv has tabs, and vox2_meta.csv has commas."""
    records: SpeakerRecords = {}
    for path in _find_files(directories, METADATA_FILE_NAMES):
        header, lines = read_table(path, lambda cells: "Gender" in cells and "Set" in cells)
        records |= {cells[0]: dict(zip(header, cells)) for _, cells in lines}
    return records


def _parse_speaker_record(record: dict[str, str]) -> _SpeakerMetadata:
    return _SpeakerMetadata(
        sex=SEX_BY_ALIAS.get(record.get("Gender", "").lower(), ""),
        role=TRAIN_ROLE if record.get("Set") == "dev" else "",
    )
