"""The conventions in which SpeechBrain's CSV files differ from other manifests."""

import re
from contextlib import suppress

from spkid.audio.clips import Clip, open_clip
from spkid.corpora.field_values import DURATION_TOLERANCE_SECONDS
from spkid.corpora.rows import CorpusRow
from spkid.errors import SpkidError

REQUIRED_HEADERS = {"id", "duration", "wav", "spkid"}
DATA_ROOT_PATTERN = re.compile(r"^(\$data_root|\$?\{data_root\})/")
FALLBACK_SAMPLE_RATE = 16000


def convert_times_to_seconds(rows: list[CorpusRow], durations: list[float]) -> None:
    """Convert each row's start and end from samples, unless they agree with the `durations` in seconds."""
    if not any(row.end - row.start > seconds + 1 for row, seconds in zip(rows, durations)):
        return
    sample_rates = {path: _read_sample_rate(path) for path in {row.path for row in rows}}
    has_one_row_per_file = len(sample_rates) == len(rows)
    for row, seconds in zip(rows, durations):
        row.start /= sample_rates[row.path]
        if row.end >= 0:
            row.end /= sample_rates[row.path]
        if has_one_row_per_file and not row.start and abs(row.end - seconds) < DURATION_TOLERANCE_SECONDS:
            row.end = -1


def _read_sample_rate(path: str) -> int:
    with suppress(SpkidError), open_clip(Clip(path)) as decoder:
        return decoder.rate
    return FALLBACK_SAMPLE_RATE  # `validate_corpus` reports the unreadable file.
