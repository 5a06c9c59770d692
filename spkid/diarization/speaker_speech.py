"""The speech of one speaker of a conversation, without overlap, for enrollment or identification."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spkid.arrays import Array
from spkid.audio.clips import MAX_OVERSHOOT_SECONDS, MIN_CLIP_SECONDS
from spkid.diarization.intervals import find_non_overlapped_intervals
from spkid.errors import SpkidError, TooLittleSpeech, suggest_closest_match
from spkid.formats.rttm import Turn
from spkid.inference.model import Model
from spkid.inference.recording import Audio, Channel, Recording

MAX_IDENTIFICATION_SECONDS = 40.0
"""A speaker is identified from this much of their longest turns."""
MAX_ENROLLMENT_SECONDS = 600.0
"""Bounds the memory for one recording."""


def cut_speaker_audio(
    audio: Audio, turns: Sequence[Turn], speaker: str, channel: Channel = None
) -> tuple[Array, int]:
    """Return the samples and the rate of the parts of `audio` in which `speaker` talks alone, joined.

    They are the longest parts first, up to ten minutes. `Speakers.enrol` takes the result.
    """
    recording = open_conversation(audio, turns, channel)
    labels = sorted({turn.speaker for turn in turns})
    if speaker not in labels:
        advice = suggest_closest_match(speaker, labels) if labels else "it has no turns"
        raise SpkidError(f"No turn of {recording.name} has the speaker {speaker!r}; {advice}")
    samples = _join_longest_intervals(recording, turns, speaker, MAX_ENROLLMENT_SECONDS)
    if not len(samples):
        raise TooLittleSpeech(f"{recording.name}: {speaker} has no speech without overlap.")
    return samples, recording.audio_info.rate


def open_conversation(audio: Audio, turns: Sequence[Turn], channel: Channel) -> Recording:
    """Open `audio`, and raise `SpkidError` if one of `turns` cannot be of it."""
    recording = Recording.from_audio(audio, channel=channel, one_voice=False)
    seconds = recording.audio_info.seconds
    for start, end, _ in turns:
        if not 0 <= start <= min(end, seconds + MAX_OVERSHOOT_SECONDS):
            raise SpkidError(
                f"{recording.name} lasts {seconds:g} s, and cannot have a turn from {start:g} to {end:g} s. "
                "Give this recording's turns, in seconds."
            )
    return recording


def cut_identification_speech(
    model: Model, recording: Recording, turns: Sequence[Turn], speaker: str
) -> Recording:
    """Return the speech that `speaker` is identified from. Raise `TooLittleSpeech` if `model` needs more."""
    rate = recording.audio_info.rate
    samples = _join_longest_intervals(recording, turns, speaker, MAX_IDENTIFICATION_SECONDS)
    if not len(samples) or len(samples) < model.min_speech_seconds * rate:
        raise TooLittleSpeech(f"{recording.name}: {speaker} has too little speech without overlap.")
    return replace(Recording.from_audio((samples, rate)), name=recording.name)


def _join_longest_intervals(
    recording: Recording, turns: Sequence[Turn], speaker: str, max_seconds: float
) -> Array:
    """Return up to `max_seconds` of samples in which only `speaker` talks, the longest interval first."""
    seconds = recording.audio_info.seconds
    waveform = recording.waveform.part(0, seconds)  # This joins a short file's blocks once for all intervals.
    intervals = [(start, min(end, seconds)) for start, end in find_non_overlapped_intervals(turns, speaker)]
    remaining_seconds = max_seconds
    segments = [np.empty(0, np.float32)]
    for start, end in sorted(intervals, key=lambda interval: interval[1] - interval[0], reverse=True):
        if min(remaining_seconds, end - start) > MIN_CLIP_SECONDS:
            segments.append(waveform.part(start, min(end, start + remaining_seconds)).samples(waveform.rate))
            remaining_seconds -= end - start
    return np.concatenate(segments)
