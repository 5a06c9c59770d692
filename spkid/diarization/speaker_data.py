"""What follows from a recording's turns: talk time, turns without overlap, and each speaker's audio."""

import logging
import os
import wave
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, Arrays
from spkid.audio.clips import Clip
from spkid.audio.waveform import Waveform
from spkid.diarization.frame_labels import compute_speaker_durations
from spkid.diarization.intervals import find_non_overlapped_intervals, intersect_intervals
from spkid.errors import SpkidError
from spkid.formats.atomic import open_atomic
from spkid.formats.rttm import TimeSpan, Turn
from spkid.inference.model import Model, ModelSource
from spkid.inference.recording import Audio, Channel, Recording
from spkid.inference.recording_loop import AUDIO_ERRORS
from spkid.parallel import map_in_threads

log = logging.getLogger(__name__)

MAX_EMBEDDING_SECONDS = 120
"""Bounds the time and the memory for one speaker."""
INT16_FULL_SCALE = 2**15


class TalkTime(NamedTuple):
    """The total duration of a speaker's turns, its fraction of all speakers' total, and their number."""

    seconds: float
    share: float
    turn_count: int


def measure_talk_time(turns: Sequence[Turn]) -> dict[str, TalkTime]:
    """Return each speaker's talk time, in order of appearance. Overlap counts for each of its speakers."""
    turns = list(map(Turn._make, turns))
    durations = compute_speaker_durations(sorted(turns))
    turn_counts = Counter(turn.speaker for turn in turns)
    total_seconds = sum(durations.values()) or 1
    return {
        speaker: TalkTime(round(seconds, 3), round(seconds / total_seconds, 4), turn_counts[speaker])
        for speaker, seconds in durations.items()
    }


def remove_overlap(turns: Sequence[Turn]) -> list[Turn]:
    """Return sorted turns with one speaker at a time, which cover the same time as `turns`.

    An overlap goes to the turn that started first, or to the longer one if they start together.
    """
    exclusive_turns: list[Turn] = []
    for turn in sorted(map(Turn._make, turns), key=lambda turn: (turn.start, -turn.end)):
        start = max(turn.start, exclusive_turns[-1].end) if exclusive_turns else turn.start
        if start < turn.end:
            exclusive_turns.append(turn._replace(start=start))
    return exclusive_turns


def embed_speakers(
    model: ModelSource, audio: Audio, turns: Sequence[Turn], channel: Channel = None
) -> Arrays:
    """Return each speaker's embedding [D], from the longest parts of `audio` in which they talk alone.

    A speaker without usable speech is omitted, with a warning.
    """
    model = Model.from_source(model)
    recording = open_shared_recording(audio, channel)

    def embed_speaker(speaker: str) -> Array | None:
        intervals = _select_longest_intervals(find_non_overlapped_intervals(turns, speaker))
        samples = np.concatenate(list(_read_intervals(recording, intervals)))
        try:
            speech = Recording.from_audio((samples, recording.audio_info.rate))
            return model.embed(replace(speech, name=recording.name))
        except AUDIO_ERRORS:
            log.warning(
                "%s: %s has no embedding: too little speech without overlap.", recording.name, speaker
            )
            return None

    speakers = list(compute_speaker_durations(sorted(turns)))
    embeddings = zip(speakers, list(map_in_threads(embed_speaker, speakers)))
    return {speaker: embedding for speaker, embedding in embeddings if embedding is not None}


def open_shared_recording(audio: Audio, channel: Channel) -> Recording:
    """Decode `audio` once for all its speakers. A long recording is spooled to a temporary file."""
    recording = Recording.from_audio(audio, channel=channel, one_voice=False)
    waveform = recording.waveform
    if isinstance(waveform.source, Clip):
        waveform = Waveform(waveform.source, waveform.rate, waveform.seconds, is_shared=True)
    waveform.blocks(waveform.rate)  # Otherwise each of several threads would decode it.
    return replace(recording, waveform=waveform)


def write_speaker_audio(
    path: str | os.PathLike[str], audio: Audio, turns: Sequence[Turn], speaker: str, channel: Channel = None
) -> None:
    """Write the parts of `audio` in which `speaker` talks alone, joined, as mono 16-bit WAV at its rate."""
    if not any(turn.speaker == speaker for turn in turns):
        raise SpkidError(f"No turn has the speaker {speaker!r}.")
    write_speaker_from_recording(
        path, Recording.from_audio(audio, channel=channel, one_voice=False), turns, speaker
    )


def write_speaker_from_recording(
    path: str | os.PathLike[str], recording: Recording, turns: Sequence[Turn], speaker: str
) -> None:
    """Do the work of `write_speaker_audio` on an open `recording`."""
    with open_atomic(path) as file, wave.open(file, "wb") as writer:
        writer.setparams((1, 2, recording.audio_info.rate, 0, "NONE", ""))
        for samples in _read_intervals(recording, find_non_overlapped_intervals(turns, speaker)):
            scaled = np.rint(samples * INT16_FULL_SCALE).clip(-INT16_FULL_SCALE, INT16_FULL_SCALE - 1)
            writer.writeframes(scaled.astype(np.int16).tobytes())


def _select_longest_intervals(intervals: Sequence[TimeSpan]) -> list[TimeSpan]:
    """Return the longest of `intervals` in order of time, cut to a total of `MAX_EMBEDDING_SECONDS`."""
    selected = []
    remaining_seconds: float = MAX_EMBEDDING_SECONDS
    for start, end in sorted(intervals, key=lambda interval: interval[0] - interval[1]):
        if remaining_seconds > 0:
            selected.append((start, min(end, start + remaining_seconds)))
            remaining_seconds -= end - start
    return sorted(selected)


def _read_intervals(recording: Recording, intervals: Sequence[TimeSpan]) -> Iterator[Array]:
    """Yield the samples of each block of `recording` that lie in the sorted, disjoint `intervals`."""
    rate = recording.audio_info.rate
    sample_intervals = np.rint(np.reshape(intervals, (-1, 2)) * rate).astype(np.int64)
    block_start = 0
    for block in recording.waveform.blocks(rate):
        parts = intersect_intervals(np.array([[0, len(block)]]), sample_intervals - block_start)
        yield np.concatenate([block[:0], *(block[slice(*part)] for part in parts)])
        block_start += len(block)
