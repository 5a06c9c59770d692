"""NeMo's manifests, which have one JSON object for each utterance."""

import os
from collections import Counter

from msgspec import Struct

from spkid.audio.directories import strip_audio_extension
from spkid.corpora.field_values import parse_role, parse_segment_times, parse_sex
from spkid.corpora.layouts.json_records import JsonRecords, convert_records, parse_speaker, resolve_audio_path
from spkid.corpora.layouts.manifest import assign_ids_from_paths
from spkid.corpora.rows import CorpusListing, CorpusRow
from spkid.corpora.source import CorpusSource


class NemoEntry(Struct):
    """The keys that are read from a line. `offset` and `duration` are in seconds."""

    audio_filepath: str
    offset: float | None = None
    duration: float | None = None
    label: str | int | None = None
    speaker: str | int | None = None
    speaker_id: str | int | None = None
    text: str | None = None
    session: str | int | None = None
    gender: str | None = None
    role: str | None = None


def read_entries(path: str, records: JsonRecords, source: CorpusSource, listing: CorpusListing) -> None:
    """Append a row to `listing` for each of the `records` of the manifest at `path`."""
    rows = []
    for line_number, entry in convert_records(path, records, NemoEntry, listing):
        try:
            rows.append(_create_row(entry, path, line_number, source.needs_speakers))
        except ValueError as error:
            listing.add_line_problem(path, line_number, error)

    # NeMo gives whole files a duration too. A file's only segment counts as the whole file if it starts at 0.
    directory = os.path.dirname(path)
    row_counts = Counter(row.path for row in rows)
    whole_file_paths = {row.path for row in rows if row_counts[row.path] == 1 and not row.start}
    for row in rows:
        if not row.session and row.path not in whole_file_paths:
            row.session = strip_audio_extension(row.path.removeprefix(directory + "/"))
    assign_ids_from_paths(rows, directory, whole_file_paths)
    listing.rows += rows


def _create_row(entry: NemoEntry, path: str, line_number: int, needs_speakers: bool) -> CorpusRow:
    row = CorpusRow(
        utterance="",
        path=resolve_audio_path(entry.audio_filepath, path),
        speaker=parse_speaker((entry.label, entry.speaker, entry.speaker_id), "label", needs_speakers),
        session="" if entry.session is None else str(entry.session),
        sex=parse_sex(entry.gender or ""),
        role=parse_role(entry.role or ""),
        text=entry.text or "",
        list_path=path,
        line_number=line_number,
    )
    row.start, row.end = parse_segment_times(str(entry.offset or 0), duration=str(entry.duration or ""))
    return row
