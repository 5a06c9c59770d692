"""TIMIT: partition/dialect/speaker/sentence.wav, in upper or lower case. Each speaker has one session."""

import os
import re

from spkid.audio.directories import strip_audio_extension
from spkid.corpora.field_values import TRAIN_ROLE
from spkid.corpora.rows import CorpusListing, CorpusRow
from spkid.corpora.source import CorpusSource
from spkid.formats.table import read_lines

FILE_PATTERN = re.compile(
    r"(?:.*/)?(?P<dialect>dr[1-8])/(?P<speaker>[mf][a-z]{3}\d)/(?P<sentence>s[aix]\d+)(?:\.wav)?", re.I
)


def matches_layout(source: CorpusSource) -> bool:
    """Return whether the files have TIMIT's paths."""
    return source.has_matching_majority(FILE_PATTERN)


def read_listing(source: CorpusSource) -> CorpusListing:
    """List the files with their transcripts, sexes and dialects."""
    rows = []
    for file, match in source.match_files(FILE_PATTERN).items():
        dialect, speaker, sentence = map(str.lower, match.groups())
        path = source.get_absolute_path(file)
        partition = path.split("/")[-4].lower()
        rows.append(
            CorpusRow(
                f"{speaker}_{sentence}",
                path,
                speaker,
                session="1",
                sex=speaker[0],
                role=TRAIN_ROLE if partition == "train" else "",
                text=_read_transcript(path),
                extra={"dialect": dialect},
            )
        )
    return source.create_listing(rows)


def _read_transcript(audio_path: str) -> str:
    """Read the sentence from the .TXT beside the audio, where it follows two sample indices."""
    stem = strip_audio_extension(strip_audio_extension(audio_path))
    for path in filter(os.path.isfile, (f"{stem}.TXT", f"{stem}.txt")):
        for _, line in read_lines(path):
            return " ".join(line.split()[2:])
    return ""
