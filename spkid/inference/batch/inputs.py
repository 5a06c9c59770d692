"""Listing the utterances of recordings, directories and corpora, under the names that an experiment gives."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from spkid.arrays import Array
from spkid.audio.clips import Clip, parse_channel
from spkid.audio.streams import STANDARD_INPUT, SpooledPath, resolve_audio_path
from spkid.corpora import DataSettings
from spkid.corpora.layouts import detect_layout, read_layout
from spkid.corpora.layouts.manifest import MANIFEST_FILE_NAMES, assign_ids_from_paths
from spkid.corpora.rows import CorpusListing, CorpusRow
from spkid.corpora.source import CorpusSource
from spkid.errors import SpkidError, raise_if_errors
from spkid.formats.names import escape_bytes, normalize_unicode
from spkid.inference.recording import Audio, Channel, Recording, flatten_audio_inputs

LIST_EXTENSIONS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".gz")
WAV_SCP_SUFFIX = "/wav.scp"
"""A path that ends in it stands for its Kaldi data directory."""
CORPUS_LIST_NAMES = (*MANIFEST_FILE_NAMES, "wav.scp", "feats.scp", "vox1_meta.csv", "vox2_meta.csv")
"""The lists that a layout reads from a corpus directory, among the file types that spkid writes."""
IN_MEMORY_NAME = "audio"

AudioInput = Audio | Sequence[Audio]


@dataclass(frozen=True)
class InputUtterance:
    """One utterance of the input. `speaker` is empty if it has no label."""

    name: str
    clip: Clip
    speaker: str = ""
    samples: tuple[Array, int] | None = field(default=None, compare=False)
    """The samples and their rate, if there is no file. `clip.path` is then only the name in messages."""

    def load_recording(self) -> Recording:
        """Open and validate the audio. An error names the utterance's clip."""
        if self.samples is None:
            return Recording.from_audio(self.clip)
        try:
            return replace(Recording.from_audio(self.samples, channel=self.clip.channel), name=str(self.clip))
        except SpkidError as error:
            raise type(error)(f"{self.clip}: {error}") from None


class _PathListing(NamedTuple):
    listing: CorpusListing
    naming_directory: str = ""
    """For audio files outside a corpus, the directory that their names are relative to."""


def _list_path(path: str | os.PathLike[str], needs_speakers: bool) -> _PathListing:
    """List a stream, a corpus, a directory of audio files or one audio file."""
    resolved_path = resolve_audio_path(path)
    if isinstance(resolved_path, SpooledPath):
        name = os.path.basename(path)
        row = CorpusRow("stdin" if name == STANDARD_INPUT else name, resolved_path, "")
        return _PathListing(CorpusListing([row]))
    absolute_path = os.path.abspath(resolved_path).removesuffix(WAV_SCP_SUFFIX)
    source = CorpusSource(absolute_path, DataSettings(), needs_speakers, needs_roles=False)
    is_directory = os.path.isdir(absolute_path)
    is_corpus = (
        needs_speakers
        or absolute_path.lower().endswith(LIST_EXTENSIONS)
        or (is_directory and detect_layout(source) not in ("", "folders"))
    )
    if is_corpus:
        listing = read_layout(source, "auto")
        raise_if_errors(f"The corpus {resolved_path} cannot be used:", listing.problems)
        if not any(row.path for row in listing.rows):
            raise SpkidError(f"The corpus {resolved_path} has no audio: it needs a wav.scp.")
        return _PathListing(listing)
    if not is_directory:
        return _PathListing(CorpusListing([CorpusRow("", absolute_path, "")]), os.path.dirname(absolute_path))
    if not source.audio_files:
        raise SpkidError(f"There are no audio files in {source.path}.")
    rows = [CorpusRow("", source.get_absolute_path(file), "") for file in source.audio_files]
    return _PathListing(source.create_listing(rows), absolute_path)


def _generate_in_memory_names(input_count: int, used_names: set[str]) -> Iterator[str]:
    """Yield `audio` for a single input, otherwise `audio1`, `audio2` and so on, except the `used_names`."""
    if input_count == 1 and IN_MEMORY_NAME not in used_names:
        yield IN_MEMORY_NAME
    numbered_names = (f"{IN_MEMORY_NAME}{number}" for number in count(1))
    yield from (name for name in numbered_names if name not in used_names)


def list_utterances(
    audio: Iterable[AudioInput], channel: Channel, needs_speakers: bool = False
) -> tuple[list[InputUtterance], list[str]]:
    """Return the distinct utterances of `audio` in order, and notes about them for the user.

    Files outside a corpus are named by their paths from their common directory. With `needs_speakers`, every
    path is read as a labelled corpus.
    """
    inputs = list(flatten_audio_inputs(audio))
    path_listings = {
        index: _list_path(source, needs_speakers)
        for index, source in enumerate(inputs)
        if isinstance(source, str | os.PathLike)
    }
    file_rows = []
    notes = []
    for listing, _ in path_listings.values():
        file_rows += listing.rows
        notes += listing.notes + listing.ignored_file_notes + listing.warnings
    if directories := [directory for _, directory in path_listings.values() if directory]:
        unnamed_rows = [row for row in file_rows if not row.utterance]
        assign_ids_from_paths(unnamed_rows, os.path.commonpath(directories).rstrip("/"))
    in_memory_count = len(inputs) - len(path_listings)
    in_memory_names = _generate_in_memory_names(in_memory_count, {row.utterance for row in file_rows})
    rows = []
    samples_by_name = {}
    for index, source in enumerate(inputs):
        if index in path_listings:
            rows += path_listings[index].listing.rows
            continue
        name = next(in_memory_names)
        if isinstance(source, tuple):
            samples_by_name[name] = source
            rows.append(CorpusRow(name, name, ""))
        else:
            path = resolve_audio_path(source)
            if isinstance(path, SpooledPath) and in_memory_count > 1:
                path.display_name = name
            rows.append(CorpusRow(name, path, ""))
    return _build_utterances(rows, parse_channel(channel), samples_by_name), notes


def _build_utterances(
    rows: list[CorpusRow], default_channel: int, samples_by_name: dict[str, tuple[Array, int]]
) -> list[InputUtterance]:
    """Convert `rows`, dropping repeats. Raise `SpkidError` if different clips have one name."""
    utterances: dict[str, InputUtterance] = {}
    collisions = []
    for row in rows:
        clip = Clip(row.path, row.start, row.end, default_channel if row.channel < 0 else row.channel)
        name = escape_bytes(normalize_unicode(row.utterance))
        speaker = escape_bytes(normalize_unicode(row.speaker))
        first = utterances.setdefault(name, InputUtterance(name, clip, speaker, samples_by_name.get(name)))
        if first.clip != clip:
            collisions.append(f"{name}: {first.clip} and {clip}")
    raise_if_errors("These recordings have the same name. Rename one, or run them separately:", collisions)
    if not utterances:
        raise SpkidError("Give at least one recording.")
    return list(utterances.values())
