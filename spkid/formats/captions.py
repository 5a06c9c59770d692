"""Writing one recording's SubRip or WebVTT captions, or Audacity labels."""

import html
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from spkid.formats.atomic import open_atomic
from spkid.formats.names import escape_bytes
from spkid.formats.rttm import Turn

WORD_JOINER = "\u2060"
SUBRIP_SYNTAX = re.compile(r"[<{\\]|-(?=->)")
WHITESPACE_AND_CONTROLS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")


class Cue(NamedTuple):
    """A caption: its times in seconds, and its plain text, which has no empty line."""

    start: float
    end: float
    text: str


def _format_timestamp(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", decimal_mark)


def _format_cue_timing(cue: Cue, decimal_mark: str) -> str:
    return f"{_format_timestamp(cue.start, decimal_mark)} --> {_format_timestamp(cue.end, decimal_mark)}"


def _format_subrip(cues: Sequence[Cue]) -> str:
    blocks = []
    for number, cue in enumerate(cues, 1):
        # SubRip has no escapes, so an invisible character prevents text from parsing as a tag or a timing.
        text = SUBRIP_SYNTAX.sub(rf"\g<0>{WORD_JOINER}", cue.text)
        blocks.append(f"{number}\n{_format_cue_timing(cue, ',')}\n{text}\n\n")
    return "".join(blocks)


def _format_webvtt(cues: Sequence[Cue]) -> str:
    blocks = (f"{_format_cue_timing(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in cues)
    return "WEBVTT\n\n" + "".join(blocks)


def _format_audacity_labels(cues: Sequence[Cue]) -> str:
    return "".join(f"{start:.3f}\t{end:.3f}\t{format_single_line(text)}\n" for start, end, text in cues)


CAPTION_FORMATTERS: dict[str, Callable[[Sequence[Cue]], str]] = {
    ".srt": _format_subrip,
    ".vtt": _format_webvtt,
    ".txt": _format_audacity_labels,
}


def format_single_line(text: str) -> str:
    """Return `text` with one space for each run of whitespace and control characters."""
    return WHITESPACE_AND_CONTROLS.sub(" ", text).strip()


def write_cues(path: Path, cues: Sequence[Cue]) -> None:
    """Write `cues` in the format that the extension of `path` selects in `CAPTION_FORMATTERS`."""
    text = CAPTION_FORMATTERS[path.suffix.lower()](cues)
    with open_atomic(path) as file:
        file.write(escape_bytes(text).encode())


def write_captions(path: Path, turns: Sequence[Turn]) -> None:
    """Write a cue with the speaker's name for each of `turns`."""
    write_cues(path, [Cue(start, end, format_single_line(speaker)) for start, end, speaker in turns])
