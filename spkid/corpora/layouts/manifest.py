"""A manifest: a CSV or TSV table with one row for each utterance."""

import os
from collections import Counter
from collections.abc import Container, Iterable
from operator import itemgetter

from spkid.audio.directories import strip_audio_extension
from spkid.corpora.field_values import (
    DEVELOPMENT_SPLITS,
    ROLE_BY_ALIAS,
    UNLABELED_ROLES,
    UNLABELED_SPEAKER,
    parse_channel_field,
    parse_role,
    parse_seconds,
    parse_segment_times,
    parse_sex,
)
from spkid.corpora.layouts import speechbrain
from spkid.corpora.layouts.manifest_header import ALIASES_BY_COLUMN, ManifestHeader
from spkid.corpora.rows import CorpusListing, CorpusRow, abbreviate_names
from spkid.corpora.source import CorpusSource
from spkid.corpora.split import clear_disjoint_test_roles
from spkid.errors import SpkidError
from spkid.formats.names import unescape_bytes
from spkid.formats.table import Cells, read_lines, read_table

MANIFEST_FILE_NAMES = ("corpus.csv", "manifest.csv", "corpus.tsv", "manifest.tsv", "validated.tsv")
"""The names under which a directory's manifest is found."""


def matches_layout(source: CorpusSource) -> bool:
    """Return whether `source` is a file, or a directory with one of the `MANIFEST_FILE_NAMES`."""
    return not os.path.isdir(_find_manifest(source))


def read_listing(source: CorpusSource) -> CorpusListing:
    """Read the manifest's rows, and derive the names, sessions and roles that it omits."""
    path = _find_manifest(source)
    required_columns = {"path", "speaker"} if source.needs_speakers else {"path"}
    names, lines = read_table(path, lambda cells: required_columns <= ManifestHeader(cells).columns.keys())
    if not names:
        raise _create_missing_header_error(path, source.needs_speakers)
    header = ManifestHeader(names)
    directory = os.path.dirname(path)
    has_clips_directory = header.is_common_voice and os.path.isdir(f"{directory}/clips")
    audio_directory = f"{directory}/clips" if has_clips_directory else directory

    listing = _parse_rows(path, header, lines, audio_directory, source.needs_speakers)
    for row in listing.rows:
        if not row.session and row.is_segment:
            row.session = strip_audio_extension(row.path.removeprefix(directory + "/"))
    assign_ids_from_paths([row for row in listing.rows if not row.utterance], audio_directory)
    label_columns = [
        name
        for name, index in header.extra_columns.items()
        if index != header.duration_index and name not in ("split", "model")
    ]
    if label_columns:
        listing.notes.append(f"These columns are kept as labels only: {abbreviate_names(label_columns)}.")
    if "split" in header.extra_columns and "role" not in header.columns and source.needs_roles:
        assign_roles_from_splits(listing, path)
    return listing


def assign_roles_from_splits(listing: CorpusListing, path: str) -> None:
    """Convert each row's `extra["split"]` to its role, if any is one, and remove the development split."""
    splits = [(row.extra or {})["split"].lower() for row in listing.rows]
    if not any(split and split in ROLE_BY_ALIAS for split in splits):
        return
    if unknown_splits := sorted(set(splits) - set(ROLE_BY_ALIAS) - DEVELOPMENT_SPLITS):
        listing.problems.append(
            f"{path}: beside roles such as train and test, the split column has "
            f"{abbreviate_names(unknown_splits)}; give those rows a role, or rename the column"
        )
        return
    kept_rows = []
    for row, split in zip(listing.rows, splits):
        if split not in DEVELOPMENT_SPLITS:
            row.role = ROLE_BY_ALIAS[split]
            kept_rows.append(row)
    if removed_count := len(listing.rows) - len(kept_rows):
        listing.notes.append(f"The {removed_count:,} utterances of the development split are left out.")
    listing.rows = kept_rows
    clear_disjoint_test_roles(listing.rows)


def resolve_manifest_path(path: str, directory: str) -> str:
    """Make a manifest's `path` absolute from `directory`. It may have `~`, backslashes or byte escapes."""
    if "\\" in path:
        path = unescape_bytes(path)
        # A backslash is a Windows separator, except in the absolute path of an existing file.
        if not (path.startswith("/") and os.path.exists(path)):
            path = path.replace("\\", "/")
    if path.startswith("~/"):
        path = os.path.expanduser(path)
    if not path.startswith("/"):
        path = f"{directory}/{path}"
    return os.path.normpath(path) if "/./" in path or "//" in path else path


def assign_ids_from_paths(
    rows: list[CorpusRow], directory: str, whole_file_paths: Container[str] = ()
) -> None:
    """Set each row's `utterance` to its path from `directory`, its channel and its times in milliseconds.

    The extension is omitted unless it distinguishes two files. The times are omitted for `whole_file_paths`.
    """
    stem_counts = Counter(map(strip_audio_extension, {row.path for row in rows}))
    for row in rows:
        stem = strip_audio_extension(row.path)
        name = (stem if stem_counts[stem] == 1 else row.path).removeprefix(directory + "/")
        if row.channel >= 0:
            name += f"-ch{row.channel}"
        if row.is_segment and row.path not in whole_file_paths:
            end = f"{round(row.end * 1000):08d}" if row.end >= 0 else "end"
            name += f"-{round(row.start * 1000):08d}-{end}"
        row.utterance = name


def _find_manifest(source: CorpusSource) -> str:
    return next(filter(os.path.isfile, map(source.get_absolute_path, MANIFEST_FILE_NAMES)), source.path)


def _create_missing_header_error(path: str, needs_speakers: bool) -> SpkidError:
    _, first_line = next(read_lines(path), (0, ""))
    excerpt = first_line[:200]
    if not needs_speakers:
        return SpkidError(f"{path} starts with {excerpt!r}. Put the header path above its files.")
    return SpkidError(
        f"{path} has no header row with the columns path and speaker; it starts with {excerpt!r}. "
        "Give the column of files the header path, and that of the speakers the header speaker."
    )


def _parse_rows(
    manifest_path: str,
    header: ManifestHeader,
    lines: Iterable[tuple[int, Cells]],
    audio_directory: str,
    needs_speakers: bool,
) -> CorpusListing:
    """Convert the cells of `lines` to rows. A file name without a directory is in `audio_directory`."""
    listing = CorpusListing(problems=[f"{manifest_path}: {problem}" for problem in header.list_problems()])
    directory = os.path.dirname(manifest_path)
    column_count = len(header.names)
    # An absent column has the index -1, which is an empty cell that is appended to each row.
    get_known_cells = itemgetter(*(header.columns.get(column, -1) for column in ALIASES_BY_COLUMN))
    has_durations = header.duration_index is not None
    speechbrain_durations = []
    for line_number, cells in lines:
        try:
            if any(cells[column_count:]):
                raise ValueError(
                    "more cells than the header has; put quotes round text that holds the separator"
                )
            cells += [""] * (column_count + 1 - len(cells))
            utterance, path, speaker, session, sex, role, text, start, end, channel = get_known_cells(cells)
            role = parse_role(role)
            if not path:
                raise ValueError("the path is empty")
            if not speaker and role not in UNLABELED_ROLES and needs_speakers:
                raise ValueError("the speaker is empty")
            if header.is_speechbrain:
                path = speechbrain.DATA_ROOT_PATTERN.sub("", path)
            path = resolve_manifest_path(path, directory if "/" in path else audio_directory)
            row = CorpusRow(
                utterance, path, speaker or UNLABELED_SPEAKER, session, parse_sex(sex), role, text
            )
            if start or end or channel or has_durations:
                duration = "" if header.duration_index is None else cells[header.duration_index]
                row.start, row.end = parse_segment_times(start, end, duration)
                row.channel = parse_channel_field(channel)
                if header.is_speechbrain and has_durations:
                    speechbrain_durations.append(parse_seconds(duration, "duration"))
        except ValueError as error:
            listing.add_line_problem(manifest_path, line_number, error)
            continue
        if header.extra_columns:
            row.extra = {name: cells[index] for name, index in header.extra_columns.items()}
        row.list_path = manifest_path
        row.line_number = line_number
        listing.rows.append(row)
    speechbrain.convert_times_to_seconds(listing.rows, speechbrain_durations)
    return listing
