"""Assignment of the speakers of turns to the segments and words of a transcript."""

import copy
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from spkid.arrays import Array
from spkid.diarization.intervals import compute_union
from spkid.formats.rttm import UNKNOWN_SPEAKER, Turn
from spkid.formats.transcripts import Transcript, check_transcript, has_times

log = logging.getLogger(__name__)

TIME_DECIMALS = 6
"""Overlaps are rounded, so that equal ones tie."""

TranscriptItem = dict[str, Any]
"""A segment or a word."""


def _warn_of_late_segments(transcript: Transcript, turns: Sequence[Turn]) -> None:
    last_end = max((turn.end for turn in turns), default=math.inf)
    late_count = sum(segment["start"] > last_end for segment in transcript["segments"])
    if late_count:
        log.warning(
            "Warning: %d segments of the transcript start after the last turn, which ends at %.1f s. "
            "Check that it is of this recording.",
            late_count,
            last_end,
        )


def label_transcript(transcript: Transcript, turns: Sequence[Turn]) -> Transcript:
    """Return a copy of `transcript` in which each segment and word has a `speaker`.

    As in WhisperX with `fill_nearest`, it is the speaker of `turns` who overlaps it the longest, or else the
    nearest. A word without times has the speaker of the word before it.
    """
    check_transcript(transcript)
    transcript = copy.deepcopy(transcript)
    turns = list(map(Turn._make, turns))
    _warn_of_late_segments(transcript, turns)
    intervals_by_speaker = {
        speaker: compute_union([turn[:2] for turn in turns if turn.speaker == speaker])
        for speaker in dict.fromkeys(turn.speaker for turn in sorted(turns))
    }
    segments = transcript["segments"]
    _label_timed_items(segments, [""] * len(segments), intervals_by_speaker)
    word_lists = [(segment.get("words") or [], segment["speaker"]) for segment in segments]
    words = [word for segment_words, _ in word_lists for word in segment_words]
    # WhisperX's file repeats all the words in one list.
    repeated_words = transcript.get("word_segments") or []
    if len(repeated_words) != len(words):
        word_lists.append((repeated_words, UNKNOWN_SPEAKER))
    _label_words(word_lists, intervals_by_speaker)
    if len(repeated_words) == len(words):
        for repeated_word, word in zip(repeated_words, words):
            repeated_word["speaker"] = word["speaker"]
    return transcript


def _label_words(
    word_lists: list[tuple[list[TranscriptItem], str]], intervals_by_speaker: dict[str, Array]
) -> None:
    """Set the `speaker` of each word in `word_lists`, which pairs a segment's words with its speaker."""
    timed_words = [(word, speaker) for words, speaker in word_lists for word in filter(has_times, words)]
    _label_timed_items(
        [word for word, _ in timed_words], [speaker for _, speaker in timed_words], intervals_by_speaker
    )
    for words, segment_speaker in word_lists:
        speaker = next((word["speaker"] for word in filter(has_times, words)), segment_speaker)
        for word in words:
            if has_times(word):
                speaker = word["speaker"]
            word["speaker"] = speaker


def _label_timed_items(
    items: list[TranscriptItem], preferred_speakers: list[str], intervals_by_speaker: dict[str, Array]
) -> None:
    """Set the `speaker` of each of `items`. A tie goes to its entry in `preferred_speakers`."""
    spans = np.sort(np.array([(item["start"], item["end"]) for item in items], float).reshape(-1, 2))
    best_overlaps = np.full(len(items), -np.inf)
    best_speakers = np.full(len(items), UNKNOWN_SPEAKER, object)
    for speaker, intervals in intervals_by_speaker.items():
        overlaps = _compute_signed_overlaps(spans, intervals).round(TIME_DECIMALS)
        is_preferred = np.array(preferred_speakers, object) == speaker
        is_best = (overlaps > best_overlaps) | ((overlaps == best_overlaps) & is_preferred)
        best_overlaps[is_best] = overlaps[is_best]
        best_speakers[is_best] = speaker
    for item, speaker in zip(items, best_speakers):
        item["speaker"] = speaker


def _compute_signed_overlaps(spans: Array, intervals: Array) -> Array:
    """Return the seconds of each of `spans` [spans, 2] in the sorted, disjoint `intervals`.

    For a span outside them, it is minus the distance to the nearest.
    """
    durations = np.diff(intervals)[:, 0]
    elapsed_seconds = np.column_stack([durations.cumsum() - durations, durations.cumsum()])
    overlaps = np.diff(np.interp(spans, intervals.ravel(), elapsed_seconds.ravel()))[:, 0]
    next_indices = intervals[:, 1].searchsorted(spans[:, 0])
    gaps_after = np.r_[intervals[:, 0], np.inf][next_indices] - spans[:, 1]
    gaps_before = spans[:, 0] - np.r_[-np.inf, intervals[:, 1]][next_indices]
    return np.where(gaps_after <= 0, overlaps, -np.minimum(gaps_after, gaps_before))
