"""LibriSpeech: subset/speaker/chapter/speaker-chapter-number.flac. A chapter is a session."""

import os
import re

from spkid.corpora.field_values import SEX_BY_ALIAS, TRAIN_ROLE
from spkid.corpora.rows import CorpusListing, CorpusRow
from spkid.corpora.source import CorpusSource
from spkid.formats.table import read_lines

FILE_PATTERN = re.compile(
    r"(?:.*/)?(?P<speaker>\d+)/(?P<chapter>\d+)/(?P<utterance>(?P=speaker)-(?P=chapter)-\d+)"
)


def matches_layout(source: CorpusSource) -> bool:
    """Return whether the files have LibriSpeech's paths."""
    return source.has_matching_majority(FILE_PATTERN)


def read_listing(source: CorpusSource) -> CorpusListing:
    """List the files with their transcripts and sexes. The `train-` subsets are the training partition."""
    rows = []
    transcripts_by_directory: dict[str, dict[str, str]] = {}
    sex_by_speaker: dict[str, str] = {}
    for file, match in source.match_files(FILE_PATTERN).items():
        speaker, chapter, utterance = match.groups()
        path = source.get_absolute_path(file)
        chapter_directory = os.path.dirname(path)
        corpus_directory, subset = os.path.split(os.path.dirname(os.path.dirname(chapter_directory)))
        if chapter_directory not in transcripts_by_directory:
            transcripts_path = f"{chapter_directory}/{speaker}-{chapter}.trans.txt"
            transcripts_by_directory[chapter_directory] = _read_transcripts(transcripts_path)
            sex_by_speaker = sex_by_speaker or _read_sexes(f"{corpus_directory}/SPEAKERS.TXT")
        rows.append(
            CorpusRow(
                utterance,
                path,
                speaker,
                session=chapter,
                sex=sex_by_speaker.get(speaker, ""),
                role=TRAIN_ROLE if subset.startswith("train-") else "",
                text=transcripts_by_directory[chapter_directory].get(utterance, ""),
            )
        )
    return source.create_listing(rows)


def _read_optional_lines(path: str) -> list[str]:
    return [line for _, line in read_lines(path)] if os.path.isfile(path) else []


def _read_transcripts(path: str) -> dict[str, str]:
    parts = (line.partition(" ") for line in _read_optional_lines(path))
    return {utterance: text for utterance, _, text in parts}


def _read_sexes(path: str) -> dict[str, str]:
    rows = (line.split("|") for line in _read_optional_lines(path) if "|" in line)
    return {speaker.strip(): SEX_BY_ALIAS.get(sex.strip().lower(), "") for speaker, sex, *_ in rows}
