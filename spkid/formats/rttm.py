"""NIST's RTTM files, which have one speaker turn on each line."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spkid.errors import raise_if_errors
from spkid.formats.atomic import open_atomic
from spkid.formats.names import escape_bytes, escape_id, unescape_id
from spkid.formats.table import read_lines

IGNORED_LINE_TYPES = {
    *("SPKR-INFO", "SEGMENT", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
}
LINE_TYPES = {"SPEAKER", "NOSCORE", *IGNORED_LINE_TYPES}
COMMENT_PREFIXES = (";", "#")
UNKNOWN_SPEAKER = "unknown"

TimeSpan = tuple[float, float]
"""A start and an end, in seconds."""
RecordingChannel = tuple[str, str]
"""A recording's name and a channel's label."""


class Turn(NamedTuple):
    """A segment in which one speaker talks. The times are seconds from the start of the recording."""

    start: float
    end: float
    speaker: str


class ChannelAnnotation(NamedTuple):
    """The SPEAKER turns and the NOSCORE regions of one channel of a recording."""

    turns: list[Turn]
    unscored: list[TimeSpan]


def read_rttm(path: str | os.PathLike[str]) -> dict[str, list[Turn]]:
    """Read the turns of each recording, on all its channels."""
    recordings: dict[str, list[Turn]] = {}
    for (name, _), annotation in read_annotations(path).items():
        recordings.setdefault(name, []).extend(annotation.turns)
    return recordings


def read_annotations(path: str | os.PathLike[str]) -> dict[RecordingChannel, ChannelAnnotation]:
    """Read each channel of each recording. Comments, empty turns and other line types are ignored."""
    annotations: dict[RecordingChannel, ChannelAnnotation] = {}
    unscored_on_all_channels: dict[str, list[TimeSpan]] = {}
    errors = []
    for line_number, line in read_lines(os.fspath(path)):
        fields = line.split()
        line_type = fields[0].upper()
        if line.startswith(COMMENT_PREFIXES) or line_type in IGNORED_LINE_TYPES:
            continue
        try:
            turn = _parse_turn(fields)
        except ValueError as error:
            errors.append(f"line {line_number}: {error}")
            continue
        name, channel = parse_recording_channel(fields[1], fields[2])
        if line_type == "NOSCORE" and _is_null_field(channel):
            unscored_on_all_channels.setdefault(name, []).append((turn.start, turn.end))
            continue
        annotation = annotations.setdefault((name, channel), ChannelAnnotation([], []))
        if line_type == "NOSCORE":
            annotation.unscored.append((turn.start, turn.end))
        elif turn.end > turn.start:
            annotation.turns.append(turn)
    example = _format_line("talk", 1, Turn(1.5, 3.5, "name")).strip()
    raise_if_errors(f"{path} is not RTTM, whose lines read `{example}`:", errors)
    for (name, _), annotation in annotations.items():
        annotation.unscored.extend(unscored_on_all_channels.get(name, ()))
    return annotations


def encode_rttm(recordings: Mapping[str, Sequence[Turn]], channel: int = 1) -> bytes:
    """Return the UTF-8 lines of each recording's turns. `channel` counts from 1."""
    lines = [_format_line(name, channel, turn) for name, turns in recordings.items() for turn in turns]
    return escape_bytes("".join(lines)).encode()


def write_rttm(
    path: str | os.PathLike[str], recordings: Mapping[str, Sequence[Turn]], channel: int = 1
) -> None:
    """Write each recording's turns to `path` atomically. `channel` counts from 1."""
    with open_atomic(path) as file:
        file.write(encode_rttm(recordings, channel))


def parse_recording_channel(recording_field: str, channel_field: str) -> RecordingChannel:
    """Parse these two fields of a NIST file. The channels `A` and `B` are the same as `1` and `2`."""
    return unescape_id(recording_field), {"A": "1", "B": "2"}.get(channel_field.upper(), channel_field)


def _format_line(recording: str, channel: int, turn: Turn) -> str:
    start, end, speaker = turn
    times = f"{start:.3f} {end - start:.3f}"
    return f"SPEAKER {escape_id(recording)} {channel} {times} <NA> <NA> {escape_id(speaker)} <NA> <NA>\n"


def _is_null_field(field: str) -> bool:
    return field.strip("<>").upper() == "NA"


def _parse_turn(fields: list[str]) -> Turn:
    """Parse a SPEAKER or NOSCORE line. Any other raises ValueError."""
    line_type = fields[0].upper()
    if line_type not in ("SPEAKER", "NOSCORE"):
        raise ValueError(f"it starts with {fields[0][:30]!r}, not SPEAKER")
    if line_type == "NOSCORE":
        fields = fields[:5] + ["<NA>"] * 3
    if not 8 <= len(fields) <= 10:
        raise ValueError(f"it has {len(fields)} fields, not 10")
    # Otherwise the second word of a name would be read as the confidence, and two speakers could merge.
    confidence = fields[8] if len(fields) > 8 else "<NA>"
    if not _is_null_field(confidence) and not confidence.lstrip("-")[:1].isdigit():
        raise ValueError(f"{confidence!r} follows the speaker's name; write a space in a name as %20")
    time_error = f"the start and duration are seconds from 0 up, not {fields[3]} and {fields[4]}"
    try:
        start, duration = (float(field.replace(",", ".")) for field in fields[3:5])
    except ValueError:
        raise ValueError(time_error) from None
    if not (start >= 0 and duration >= 0 and start + duration < math.inf):
        raise ValueError(time_error)
    return Turn(start, start + duration, unescape_id(fields[7]))
