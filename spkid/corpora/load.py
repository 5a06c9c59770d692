"""Loading of the corpus that the config's `data:` section describes, without decoding any audio."""

import os
import unicodedata
from operator import attrgetter

import msgspec
import numpy as np

from spkid.arrays import Array, Arrays, make_text_column
from spkid.audio.clips import parse_channel
from spkid.audio.directories import strip_audio_extension
from spkid.audio.file_digest import compute_audio_file_digest
from spkid.corpora import protocol
from spkid.corpora.corpus import Corpus
from spkid.corpora.field_values import UNLABELED_SPEAKER
from spkid.corpora.layouts import detect_layout, read_layout
from spkid.corpora.layouts.voxceleb import read_nearby_speaker_metadata
from spkid.corpora.rows import CorpusListing, CorpusRow
from spkid.corpora.settings import DataSettings
from spkid.corpora.source import CorpusSource
from spkid.corpora.split import SPLIT_KEYS, assign_roles, warn_unused_keys
from spkid.corpora.trial_roles import assign_roles_from_trials
from spkid.errors import SpkidError, raise_if_errors
from spkid.formats.digests import FileDigestCache, compute_value_digest
from spkid.formats.kaldi.tables import parse_scp_entry
from spkid.formats.names import escape_bytes, normalize_unicode
from spkid.formats.trials.pairs import Trials

TEXT_COLUMNS = ("utterance", "name", "path", "speaker", "model", "session", "sex", "role", "text", "feats")
NUMERIC_COLUMN_DTYPES = {
    "start": float,
    "end": float,
    "channel": np.int64,
    "command": bool,
    "digest": np.int64,
}


def load_corpus(
    settings: DataSettings,
    seed: int,
    digests: FileDigestCache | None = None,
    needs_background: bool = True,
    can_skip_training: bool = False,
    keeps_speaker_metadata: bool = False,
) -> Corpus:
    """Read the corpus and any background and adaptation corpora, assign roles, and hash the files.

    Args:
        settings: The corpus's path, and how to read and split it.
        seed: The seed of the split into roles, where the corpus gives none.
        digests: A cache that avoids reading unchanged files again.
        needs_background: Whether the system trains on background speakers.
        can_skip_training: Whether it can still score a trial list that leaves no speakers for a background.
        keeps_speaker_metadata: Whether the columns of the corpus's table of speakers become extra columns.

    Raises:
        SpkidError: With all the errors in the corpus's lists.
    """
    if not settings.corpus:
        raise SpkidError("No corpus is named. Give --corpus, or data.corpus in the config.")
    layout = "pattern" if settings.layout == "auto" and settings.pattern else settings.layout
    listing = _read_listing(settings.corpus, layout, settings)
    default_channel = parse_channel(settings.channel)
    for row in listing.rows:
        if row.channel < 0:
            row.channel = default_channel
    if keeps_speaker_metadata:
        _add_speaker_metadata(listing, _make_source(settings.corpus, settings))

    trials, trial_lists = _apply_protocol(listing, settings, seed, needs_background, can_skip_training)
    for number, path in enumerate(settings.background, 1):
        _add_corpus(listing, _read_listing(path, "auto", settings), "background", number)
    for number, path in enumerate(settings.adapt, 1):
        _add_corpus(listing, _read_unlabeled_listing(path, settings), "adapt", number)
    _match_file_name_normalization(listing.rows)
    missing_rows = _set_row_digests(listing.rows, digests or FileDigestCache(compute_audio_file_digest))
    if not settings.skip_bad:  # Otherwise `validate_corpus` removes them.
        listing.problems += [
            f"{row.origin}: there is no file {_list_input_files(row)[0]}; correct it, or give --skip-bad"
            for row in missing_rows
        ]
    problems = list(map(escape_bytes, dict.fromkeys(listing.problems)))
    raise_if_errors(f"The corpus {settings.corpus} cannot be used:", problems)

    for row in listing.rows:
        row.model = row.model or row.speaker
        row.name = row.name or row.utterance
    for key in ("utterance", "model", "role"):
        listing.rows.sort(key=attrgetter(key))
    warnings = listing.warnings + protocol.list_protocol_warnings(listing.rows, trials, needs_background)
    return Corpus(
        _build_columns(listing.rows),
        trials,
        notes=list(map(escape_bytes, listing.notes)),
        warnings=list(map(escape_bytes, warnings)),
        ignored_file_notes=list(map(escape_bytes, listing.ignored_file_notes)),
        trial_lists=trial_lists,
    )


def _make_source(path: str, settings: DataSettings) -> CorpusSource:
    return CorpusSource(os.path.abspath(os.path.expanduser(path)), settings)


def _add_speaker_metadata(listing: CorpusListing, source: CorpusSource) -> None:
    """Add each speaker's cells to the extra columns of their rows. A row's own value takes precedence."""
    metadata = listing.speaker_metadata or read_nearby_speaker_metadata(source)
    for row in listing.rows:
        if cells := metadata.get(row.speaker):
            row.extra = cells | row.extra if row.extra else cells


def _read_listing(path: str, layout: str, settings: DataSettings) -> CorpusListing:
    """Read one corpus, with the labels of its rows normalized."""
    return _normalize_labels(read_layout(_make_source(path, settings), layout))


def _read_unlabeled_listing(path: str, settings: DataSettings) -> CorpusListing:
    """Read a corpus that may lack speakers, or else all the audio files below the directory `path`."""
    path = os.path.abspath(os.path.expanduser(path))
    settings = msgspec.structs.replace(settings, pattern="")
    source = CorpusSource(path, settings, needs_speakers=False, needs_roles=False)
    if not (os.path.isdir(path) and detect_layout(source) in ("", "folders") and source.audio_files):
        return _normalize_labels(read_layout(source, "auto"))
    rows = [
        CorpusRow(strip_audio_extension(file), source.get_absolute_path(file), UNLABELED_SPEAKER)
        for file in source.audio_files
    ]
    listing = source.create_listing(rows)
    listing.notes.append(f"Read {len(rows):,} utterances from {path}.")
    return _normalize_labels(listing)


def _normalize_labels(listing: CorpusListing) -> CorpusListing:
    for row in listing.rows:
        labels = (row.utterance, row.speaker, row.session, row.text)
        if not all(map(str.isascii, labels)):
            row.utterance, row.speaker, row.session, row.text = map(_normalize_label, labels)
    return listing


def _normalize_label(label: str) -> str:
    """Normalize a label, which may come from a file name that is not UTF-8."""
    return escape_bytes(normalize_unicode(label))


def _apply_protocol(
    listing: CorpusListing, settings: DataSettings, seed: int, needs_background: bool, can_skip_training: bool
) -> tuple[Trials | None, dict[str, Trials]]:
    """Give each row its role, and return `Corpus.trials` and `Corpus.trial_lists`."""
    has_read_errors = bool(listing.problems)
    paths = list(map(os.path.expanduser, filter(None, settings.trial_paths or [listing.trial_list_path])))
    listing.problems += protocol.find_duplicate_utterances(listing.rows, has_trial_list=bool(paths))
    if has_read_errors:
        return None, {}  # The missing rows would cause spurious errors, as for the tests of their speakers.
    if not paths:
        assign_roles(listing, settings, seed)
        listing.problems += protocol.find_role_conflicts(listing.rows)
        return None, {}

    from spkid.formats.trials.lists import read_trials
    from spkid.formats.trials.merging import merge_trial_lists, name_trial_lists

    warn_unused_keys(settings, SPLIT_KEYS, "the trial list gives the roles")
    default_names = name_trial_lists(paths)
    lists_by_path = {path: read_trials(path) for path in paths}
    trials = merge_trial_lists(lists_by_path)
    requires_background = needs_background and not settings.background
    assign_roles_from_trials(listing, trials, " + ".join(paths), requires_background, can_skip_training)
    names = map(_normalize_label, settings.trial_names or default_names)
    return trials, dict(zip(names, lists_by_path.values())) if len(paths) > 1 else {}


def _add_corpus(listing: CorpusListing, other: CorpusListing, role: str, number: int) -> None:
    """Append the rows of `other` with `role`, and a prefix such as `background1/` on their names."""
    prefix = f"{role}{number}/"
    listing.problems += other.problems
    listing.problems += protocol.find_duplicate_utterances(other.rows, has_trial_list=False)
    listing.notes += [*other.notes, f"They are all {role}, and their names start with {prefix}."]
    listing.warnings += other.warnings
    listing.warnings += protocol.list_shared_name_warnings(listing.rows, other.rows, prefix)
    listing.ignored_file_notes += other.ignored_file_notes
    for row in other.rows:
        row.role = role
        row.utterance = prefix + row.utterance
        row.speaker = prefix + row.speaker
    listing.rows += other.rows


def _match_file_name_normalization(rows: list[CorpusRow]) -> None:
    """Change each path to the Unicode normal form, NFC or NFD, under which its file exists."""
    for row in rows:
        if not (row.path.isascii() or row.command):
            variants = (row.path, normalize_unicode(row.path), unicodedata.normalize("NFD", row.path))
            row.path = next(filter(os.path.isfile, variants), row.path)


def _list_input_files(row: CorpusRow) -> list[str]:
    """Return the row's audio file, and then its ark. Any token of a command may be a file that it reads."""
    files = [token.strip("'\"") for token in row.path.split()] if row.command else [row.path]
    files = list(filter(None, files))
    return [*files, parse_scp_entry(row.feats).path] if row.feats else files


def _set_row_digests(rows: list[CorpusRow], cache: FileDigestCache) -> list[CorpusRow]:
    """Set each row's `digest` from its files' content and its segment. Return the rows that lack a file."""
    file_digests = cache.get_digests(file for row in rows for file in _list_input_files(row))
    missing_rows = []
    for row in rows:
        files = _list_input_files(row)
        if not (files or row.command):  # Without audio or features, only its name identifies it.
            row.digest = compute_value_digest(row.name or row.utterance, row.start, row.end)
            continue
        if not row.command and not file_digests[files[0]]:
            missing_rows.append(row)
            continue
        ark_offset_and_range = row.feats.removeprefix(files[-1])
        command = row.path if row.command else ""
        row.digest = compute_value_digest(
            *map(file_digests.__getitem__, files),
            ark_offset_and_range,
            command,
            row.start,
            row.end,
            row.channel,
        )
    return missing_rows


def _build_columns(rows: list[CorpusRow]) -> Arrays:
    columns = {name: _make_escaped_column(list(map(attrgetter(name), rows))) for name in TEXT_COLUMNS}
    for name, dtype in NUMERIC_COLUMN_DTYPES.items():
        columns[name] = np.fromiter(map(attrgetter(name), rows), dtype, len(rows))
    for name in sorted({name for row in rows if row.extra for name in row.extra}):
        values = [normalize_unicode(row.extra.get(name, "")) if row.extra else "" for row in rows]
        columns[f"extra.{name}"] = _make_escaped_column(values)
    return columns


def _make_escaped_column(values: list[str]) -> Array:
    return make_text_column(values if all(map(str.isascii, values)) else map(escape_bytes, values))
