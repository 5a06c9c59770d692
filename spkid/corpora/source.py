"""The location of a corpus, and the audio files in it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from spkid.audio.directories import (
    AUDIO_EXTENSIONS,
    describe_skipped_files,
    scan_audio_directory,
    strip_audio_extension,
)
from spkid.corpora.rows import CorpusListing, CorpusRow, abbreviate_names
from spkid.corpora.settings import DataSettings

MAX_SAMPLED_FILES = 200


class _DirectoryScan(NamedTuple):
    audio_files: list[str]
    duplicate_audio_files: list[str]
    other_files: list[str]


@dataclass
class CorpusSource:
    """The input of a layout's reader."""

    path: str
    """The absolute path of a directory or a list."""
    settings: DataSettings
    needs_speakers: bool = True
    """If false, a row may omit its speaker."""
    needs_roles: bool = True
    """If false, splits are not converted to roles, so no split is omitted."""

    @property
    def audio_files(self) -> list[str]:
        """The audio below the directory, as sorted relative paths. Of `a.wav` and `a.mp3`, only the first."""
        return self._scan.audio_files

    def get_absolute_path(self, relative_path: str) -> str:
        """Join `relative_path` to the directory."""
        return f"{self.path}/{relative_path}"

    def match_files(self, pattern: re.Pattern[str]) -> dict[str, re.Match[str]]:
        """Return the match of each of the `audio_files` that matches `pattern` without its extension."""
        matches = ((file, pattern.fullmatch(strip_audio_extension(file))) for file in self.audio_files)
        return {file: match for file, match in matches if match}

    def has_matching_majority(self, pattern: re.Pattern[str]) -> bool:
        """Return whether over half of an even sample of the `audio_files` match as in `match_files`."""
        sample = self.audio_files[:: 1 + len(self.audio_files) // MAX_SAMPLED_FILES]
        match_count = sum(bool(pattern.fullmatch(strip_audio_extension(file))) for file in sample)
        return 2 * match_count > len(sample)

    def create_listing(self, rows: list[CorpusRow]) -> CorpusListing:
        """Return a listing of `rows` made from the `audio_files`, with messages on the files not used."""
        listing = CorpusListing(rows)
        if self._scan.other_files:
            listing.ignored_file_notes.append(describe_skipped_files(self.path, self._scan.other_files))
        used_paths = {row.path for row in rows}
        unmatched_files = [
            file for file in self.audio_files if self.get_absolute_path(file) not in used_paths
        ]
        for files, reason in (
            (unmatched_files, "do not fit the layout"),
            (self._scan.duplicate_audio_files, "repeat a name in another format"),
        ):
            if files:
                listing.warnings.append(
                    f"Audio files in {self.path} that {reason} are not used: {abbreviate_names(files)}."
                )
        return listing

    @cached_property
    def _scan(self) -> _DirectoryScan:
        audio_files, other_files = scan_audio_directory(self.path)
        file_by_stem: dict[str, str] = {}
        duplicates = []
        for file in sorted(audio_files, key=_rank_by_format):
            stem = strip_audio_extension(
                strip_audio_extension(file)
            )  # `a.WAV.wav` is a conversion of `a.WAV`.
            if file_by_stem.setdefault(stem, file) != file:
                duplicates.append(file)
        return _DirectoryScan(sorted(file_by_stem.values()), duplicates, other_files)


def _rank_by_format(file: str) -> tuple[int, str]:
    """Return a sort key in the order of `AUDIO_EXTENSIONS`, which lists the lossless formats first."""
    extension = file[file.rfind(".") :].lower()
    return AUDIO_EXTENSIONS.index(extension), file
