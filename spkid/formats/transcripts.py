"""Transcripts in the form of Whisper's JSON: read from that or from subtitles, and written as either."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from spkid.errors import SpkidError
from spkid.formats.atomic import open_atomic
from spkid.formats.captions import CAPTION_FORMATTERS, Cue, format_single_line, write_cues
from spkid.formats.names import escape_bytes
from spkid.formats.subtitles import parse_subrip, parse_webvtt
from spkid.formats.text import read_text

MAX_TRANSCRIPT_BYTES = 1 << 27
MAX_SECONDS = 1e9
JSON_EXTENSION = ".json"
SUBTITLE_PARSERS = {".srt": parse_subrip, ".vtt": parse_webvtt}
TRANSCRIPT_OUTPUT_EXTENSIONS = (*CAPTION_FORMATTERS, JSON_EXTENSION)

Transcript = dict[str, Any]
"""Has the fields of `_TranscriptSchema`, and any others that its file had."""
Seconds = Annotated[float, msgspec.Meta(ge=-MAX_SECONDS, le=MAX_SECONDS)]


class _WordSchema(msgspec.Struct):
    """WhisperX gives no times for a word that it cannot align, such as a number."""

    word: str = ""
    start: Seconds | None = None
    end: Seconds | None = None


class _SegmentSchema(msgspec.Struct):
    start: Seconds
    end: Seconds
    text: str
    words: list[_WordSchema] | None = None


class _TranscriptSchema(msgspec.Struct):
    segments: list[_SegmentSchema]
    word_segments: list[_WordSchema] | None = None


GENERATED_LABEL_PATTERN = re.compile(r"^\[(speaker\d+|unknown\d*|SPEAKER_\d+)\]: ")
"""A cue's label from spkid or WhisperX, which a new one replaces."""


def read_transcript(path: str | os.PathLike[str]) -> Transcript:
    """Read Whisper's or WhisperX's .json, or .srt or .vtt subtitles, whose cues become `segments`."""
    extension = Path(path).suffix.lower()
    if extension != JSON_EXTENSION and extension not in SUBTITLE_PARSERS:
        raise SpkidError(
            f"{path}: a transcript ends in one of {JSON_EXTENSION}, {', '.join(SUBTITLE_PARSERS)}."
        )
    text = read_text(path, MAX_TRANSCRIPT_BYTES)
    if extension in SUBTITLE_PARSERS:
        return {"segments": [cue._asdict() for cue in SUBTITLE_PARSERS[extension](text, os.fspath(path))]}
    try:
        transcript = json.loads(text, parse_constant=lambda _: None)  # Python writes NaN, which JSON lacks.
    except (ValueError, RecursionError) as error:
        raise SpkidError(f"{path} is not valid JSON: {error}.") from None
    check_transcript(transcript, os.fspath(path))
    return transcript


def check_transcript(transcript: object, name: str = "The transcript") -> None:
    """Raise `SpkidError` unless `transcript` has Whisper's fields. `name` starts the message."""
    try:
        msgspec.convert(transcript, _TranscriptSchema)
    except msgspec.ValidationError as error:
        raise SpkidError(
            f"{name} needs Whisper's `segments`, each with a `start`, an `end` and a `text`: {error}."
        ) from None


def has_times(word: dict[str, Any]) -> bool:
    """Return whether `word` has both a start and an end."""
    return word.get("start") is not None and word.get("end") is not None


def write_transcript(path: str | os.PathLike[str], transcript: Transcript) -> None:
    """Write `transcript` as .json, or the cues of `make_transcript_cues` as .srt, .vtt or .txt."""
    path = Path(path)
    if path.suffix.lower() not in TRANSCRIPT_OUTPUT_EXTENSIONS:
        raise SpkidError(f"{path}: a transcript ends in one of {', '.join(TRANSCRIPT_OUTPUT_EXTENSIONS)}.")
    if path.suffix.lower() in CAPTION_FORMATTERS:
        write_cues(path, make_transcript_cues(transcript))
        return
    with open_atomic(path) as file:
        file.write(escape_bytes(json.dumps(transcript, ensure_ascii=False) + "\n").encode())


def make_transcript_cues(transcript: Transcript) -> list[Cue]:
    """Return a cue for each part of a segment that has one speaker, as `[speaker]: text`."""
    cues = []
    for segment in transcript["segments"]:
        for (start, end, text), speaker in _split_segment(segment):
            lines = list(filter(None, map(str.strip, text.splitlines())))
            if speaker and lines:
                lines[0] = GENERATED_LABEL_PATTERN.sub("", lines[0])
            prefix = f"[{format_single_line(speaker)}]: " if speaker else ""
            if lines:
                cues.append(Cue(max(start, 0), max(start, end, 0), prefix + "\n".join(lines)))
    return cues


def _split_segment(segment: dict[str, Any]) -> Iterator[tuple[Cue, str]]:
    """Yield consecutive parts of the segment's text, each with the speaker of its words.

    The text is cut, and not joined from the words, so that its spacing and punctuation are unchanged.
    """
    text = segment["text"]
    speaker = segment.get("speaker", "")
    start = segment["start"]
    part_offset = 0
    search_offset = 0
    previous_word = None
    for word in segment.get("words") or ():
        word_text = word.get("word", "").strip()
        word_offset = text.find(word_text, search_offset)
        if not word_text or word_offset < 0:
            continue
        search_offset = word_offset + len(word_text)
        if not has_times(word):
            continue
        word_speaker = word.get("speaker", speaker)
        if previous_word and word_speaker != speaker:
            yield Cue(start, previous_word["end"], text[part_offset:word_offset]), speaker
            start = word["start"]
            part_offset = word_offset
        speaker = word_speaker
        previous_word = word
    yield Cue(start, segment["end"], text[part_offset:]), speaker
