"""Parsing SubRip and WebVTT subtitles to plain text."""

import html
import re
from collections.abc import Callable

from spkid.errors import raise_if_errors
from spkid.formats.captions import WORD_JOINER, Cue

TIMESTAMP = r"(?:(\d{1,6}):)?(\d{1,6}):([0-5]?\d)(?:[.,](\d{1,9}))?"
TIMING_PATTERN = re.compile(rf"{TIMESTAMP}\s*-->\s*{TIMESTAMP}(?:\s.*)?", re.ASCII)
"""Cue settings, such as a position, may follow the times."""
DAMAGED_TIMING_PATTERN = re.compile(r"-?\d+:\d+[:.,][\d:.,]+\s*(?:[-–—]+ ?>|→)|-?\d[^<>]*-->")
LINE_BREAK_PATTERN = re.compile(r"\r*\n|\r")
SUBRIP_MARKUP_PATTERN = re.compile(r"</?(?:[ibus]|font(?: [^<>]*)?)>|\{\\[^{}]*\}", re.IGNORECASE)
SUBRIP_ESCAPE_PATTERN = re.compile(rf"(?<=[<{{\\-]){WORD_JOINER}")
WEBVTT_MARKUP_PATTERN = re.compile(rf"</?(?:[cibuv]|ruby|rt|lang)(?:[. \t][^<>]*)?>|<{TIMESTAMP}>")
"""Only the standard tags: Whisper does not escape a `<` in its text."""
WEBVTT_METADATA_PATTERN = re.compile(r"(?:WEBVTT|NOTE)(?:\s.*)?|STYLE|REGION")

NumberedLine = tuple[int, str]


def parse_subrip(text: str, path: str) -> list[Cue]:
    """Return the cues of a SubRip file's `text`, without their formatting. `path` names it in errors."""

    def remove_markup(cue_text: str) -> str:
        return SUBRIP_ESCAPE_PATTERN.sub("", SUBRIP_MARKUP_PATTERN.sub("", cue_text))

    return _parse_cues(_split_into_blocks(text), path, str.isdecimal, remove_markup)


def parse_webvtt(text: str, path: str) -> list[Cue]:
    """Return the cues of a WebVTT file's `text`, without their tags. `path` names it in errors."""

    def remove_markup(cue_text: str) -> str:
        return html.unescape(WEBVTT_MARKUP_PATTERN.sub("", cue_text))

    blocks = []
    for block in _split_into_blocks(text):
        if WEBVTT_METADATA_PATTERN.fullmatch(block[0][1]):
            timing_indices = (
                index for index, (_, line) in enumerate(block) if TIMING_PATTERN.fullmatch(line)
            )
            block = block[next(timing_indices, len(block)) :]
        blocks.append(block)
    return _parse_cues(blocks, path, lambda line: True, remove_markup)


def _split_into_blocks(text: str) -> list[list[NumberedLine]]:
    """Return the stripped lines of `text`, in the groups that empty lines separate."""
    blocks: list[list[NumberedLine]] = [[]]
    for line_number, line in enumerate(map(str.strip, LINE_BREAK_PATTERN.split(text)), 1):
        if line:
            blocks[-1].append((line_number, line))
        elif blocks[-1]:
            blocks.append([])
    return list(filter(None, blocks))


def _parse_cues(
    blocks: list[list[NumberedLine]],
    path: str,
    is_identifier: Callable[[str], bool],
    remove_markup: Callable[[str], str],
) -> list[Cue]:
    """Return a cue for each timing line. `is_identifier` judges a block's first line, if a timing follows.

    A missing empty line between cues, and an extra one in a cue's text, are tolerated.
    """
    cues: list[tuple[float, float, list[str]]] = []
    errors = []
    for block in blocks:
        timings = [TIMING_PATTERN.fullmatch(line) for _, line in block]
        for index, ((line_number, line), timing) in enumerate(zip(block, timings)):
            if timing:
                start = _convert_to_seconds(*timing.groups("")[:4])
                end = _convert_to_seconds(*timing.groups("")[4:])
                if end < start:
                    errors.append(f"line {line_number}: the cue ends before it starts")
                cues.append((start, end, []))
            elif DAMAGED_TIMING_PATTERN.match(line):
                errors.append(
                    f"line {line_number}: expected 00:00:01,000 --> 00:00:02,500, got {line[:50]!r}"
                )
            elif any(timings[index + 1 : index + 2]) and (line.isdecimal() if index else is_identifier(line)):
                continue
            elif cues:
                cues[-1][2].append(line)
            else:
                errors.append(f"line {line_number}: {line[:50]!r} is before the first cue's times")
    raise_if_errors(f"The subtitles {path} cannot be read:", errors)
    return [Cue(start, end, remove_markup("\n".join(lines))) for start, end, lines in cues]


def _convert_to_seconds(hours: str, minutes: str, seconds: str, fraction: str) -> float:
    whole_seconds = 3600 * int(hours or 0) + 60 * int(minutes) + int(seconds)
    return float(f"{whole_seconds}.{fraction}")
