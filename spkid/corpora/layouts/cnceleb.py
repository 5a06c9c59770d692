"""CN-Celeb 1: data/id00000/singing-01-001.flac, with eval/enroll, eval/test and eval/lists/trials.lst."""

import os
import re

from spkid.corpora.field_values import TRAIN_ROLE
from spkid.corpora.rows import CorpusListing, CorpusRow
from spkid.corpora.source import CorpusSource

FILE_PATTERN = re.compile(
    r"(?P<root>(?:.*/)?)(?P<partition>data|eval/enroll|eval/test)/"
    r"(?P<utterance>(?P<speaker>id\d{5})[/-](?:(?P<session>.*)-\d+|enroll))"
)
ROLE_BY_PARTITION = {"data": TRAIN_ROLE, "eval/enroll": "enrol", "eval/test": "test"}


def matches_layout(source: CorpusSource) -> bool:
    """Return whether the files have CN-Celeb's paths, including its enrollment directory."""
    has_matching_names = source.has_matching_majority(FILE_PATTERN)
    return has_matching_names and any("eval/enroll/" in file for file in source.audio_files)


def read_listing(source: CorpusSource) -> CorpusListing:
    """List the evaluation set with its trial list, and the other speakers as the training partition."""
    matches = source.match_files(FILE_PATTERN)
    rows = [
        CorpusRow(
            utterance=match["utterance"],
            path=source.get_absolute_path(file),
            speaker=match["speaker"],
            session=match["session"] or "",
            role=ROLE_BY_PARTITION[match["partition"]],
        )
        for file, match in matches.items()
    ]
    listing = source.create_listing(rows)
    # data/ also has the evaluated speakers' recordings, which eval/ repeats.
    evaluated_speakers = {row.speaker for row in rows if row.role != TRAIN_ROLE}
    listing.rows = [row for row in rows if row.role != TRAIN_ROLE or row.speaker not in evaluated_speakers]
    roots = {match["root"] for match in matches.values()}
    trial_list_paths = sorted(source.get_absolute_path(f"{root}eval/lists/trials.lst") for root in roots)
    listing.trial_list_path = next(filter(os.path.isfile, trial_list_paths), "")
    return listing
