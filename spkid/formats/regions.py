"""Time regions of recordings: NIST's UEM files, and reference speech segments."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from spkid.errors import SpkidError, raise_if_errors
from spkid.formats.rttm import (
    COMMENT_PREFIXES,
    LINE_TYPES,
    RecordingChannel,
    TimeSpan,
    parse_recording_channel,
    read_annotations,
)
from spkid.formats.table import read_lines

AUDACITY_FREQUENCY_PREFIX = "\\"
"""Audacity writes a label's frequency range on a separate line that starts with this."""


def read_uem(path: str | os.PathLike[str]) -> dict[RecordingChannel, list[TimeSpan]]:
    """Read the scoring regions of each recording and channel."""
    regions: dict[RecordingChannel, list[TimeSpan]] = {}
    errors = []
    for line_number, fields in _read_fields(path):
        if span := _parse_span(fields[2:]):
            regions.setdefault(parse_recording_channel(fields[0], fields[1]), []).append(span)
        else:
            errors.append(f"line {line_number}: {' '.join(fields)[:80]}")
    raise_if_errors(
        f"{path} is not UEM, whose lines have a recording, a channel, a start and a later end:", errors
    )
    return regions


def read_speech_segments(
    path: str | os.PathLike[str], names: Sequence[str], channel: int = -1
) -> dict[str, list[TimeSpan]]:
    """Read the speech segments of recordings from RTTM, from UEM, or from one recording's `start end` lines.

    The file must have all the recordings in `names`. `channel` counts from 0, and -1 selects all channels.
    """
    lines = _read_fields(path)
    first_fields = lines[0][1] if lines else ["0", "0"]
    if first_fields[0].upper() in LINE_TYPES:
        annotations = read_annotations(path)
        turn_spans = {key: [turn[:2] for turn in annotation.turns] for key, annotation in annotations.items()}
        segments = _select_channel(turn_spans, channel)
    elif _is_uem(path, first_fields, names):
        segments = _select_channel(read_uem(path), channel)
    elif len(names) > 1:
        raise SpkidError(f"{path} names no recordings, so it can serve only one. For more, give RTTM or UEM.")
    else:
        spans = {line_number: _parse_span(fields[:2]) for line_number, fields in lines}
        raise_if_errors(
            f"{path} has lines that do not begin with a start and a later end, in seconds:",
            [f"line {line_number}" for line_number, span in spans.items() if not span],
        )
        segments = {names[0]: [span for span in spans.values() if span]}
    raise_if_errors(f"{path} lacks these recordings:", [name for name in names if name not in segments])
    return segments


def _read_fields(path: str | os.PathLike[str]) -> list[tuple[int, list[str]]]:
    return [
        (line_number, line.split())
        for line_number, line in read_lines(os.fspath(path))
        if not line.startswith((*COMMENT_PREFIXES, AUDACITY_FREQUENCY_PREFIX))
    ]


def _parse_span(fields: Sequence[str]) -> TimeSpan | None:
    """Return the start and end in seconds, or None unless `fields` are exactly two valid times."""
    try:
        start, end = (float(field.rstrip(",;").replace(",", ".")) for field in fields)
    except ValueError:
        return None
    return (start, end) if 0 <= start <= end < math.inf else None


def _is_uem(path: str | os.PathLike[str], first_fields: list[str], names: Sequence[str]) -> bool:
    """Distinguish UEM from `start end` lines, also where a recording's name is a number."""
    if Path(path).suffix.lower() == ".uem" or not _parse_span(first_fields[:2]):
        return True
    return first_fields[0] in names and _parse_span(first_fields[2:]) is not None


def _select_channel(
    regions: dict[RecordingChannel, list[TimeSpan]], channel: int
) -> dict[str, list[TimeSpan]]:
    """Return each recording's regions on `channel`. If it has only one channel, its label is ignored."""
    channel_counts = Counter(name for name, _ in regions)
    selected: dict[str, list[TimeSpan]] = defaultdict(list)
    for (name, channel_label), spans in regions.items():
        if channel < 0 or channel_counts[name] == 1 or channel_label == str(channel + 1):
            selected[name] += spans
    return dict(selected)
