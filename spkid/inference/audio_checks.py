"""Loading the recordings of an enrollment or a test, with the checks that they must pass."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spkid.audio import speech_classifier
from spkid.audio.clips import Clip
from spkid.errors import NoSpeech, SpkidError, TooLittleSpeech, UnsuitedAudio, raise_combined_error
from spkid.inference.model import Model
from spkid.inference.recording import Audio, Channel, Recording
from spkid.inference.system_steps import NOT_SPEECH_MESSAGE

log = logging.getLogger(__name__)

MIN_SPEECH_FRACTION = 0.4
"""Of the active frames. The classifier takes some frames of music for speech, and long music has many."""
MIN_BANDWIDTH_RATIO = 0.8
"""An enrollment's bandwidth over that of the training audio."""
MAX_MEASURED_RECORDINGS = 8
CHANNEL_MISMATCH_ADVICE = "Use the model `pretrained`, or train one on such audio."


def resolve_texts(model: Model, recording_count: int, text: str | Sequence[str]) -> list[str]:
    """Return one text for each recording, from one `text` for all or one for each.

    The texts are empty, with a warning, if the model is text-independent.
    """
    texts = [text] if isinstance(text, str) else list(text) or [""]
    if len(texts) not in (1, recording_count):
        raise SpkidError(
            f"Give one text for all {recording_count} recordings or one for each, not {len(texts)}."
        )
    if not model.uses_text and any(texts):
        log.warning("Warning: the text changes nothing, as this model is text-independent.")
        texts = [""]
    return texts * (recording_count // len(texts))


def load_recordings(
    model: Model,
    audio: Sequence[Audio | Clip],
    text: str | Sequence[str] = "",
    channel: Channel = None,
    is_enrollment: bool = False,
) -> list[Recording]:
    """Load `audio`, and raise one error for all the recordings that are unusable.

    Each must be mostly speech. The model's minimum speech duration applies to their total if they are one
    speaker's enrollment, and otherwise to each.
    """
    texts = resolve_texts(model, len(audio), text)
    if model.uses_text and not all(map(str.strip, texts)):
        raise SpkidError("This model is text-dependent: give the spoken words with --text.")
    min_seconds = 0 if is_enrollment else model.min_speech_seconds
    recordings = []
    errors = []
    total_speech_seconds = 0.0
    for source, source_text in zip(audio, texts):
        try:
            recording = Recording.from_audio(source, source_text, channel)
            speech_start_seconds, speech_seconds = _find_speech(model, recording, min_seconds)
        except SpkidError as error:
            errors.append(error)
            continue
        recordings.append(replace(recording, speech_start_seconds=speech_start_seconds))
        total_speech_seconds += speech_seconds
    if len(audio) == len(errors) == 1:
        raise errors[0]
    raise_combined_error("This audio cannot be used:", errors)
    _check_duration("The enrollment", total_speech_seconds, model.min_speech_seconds)
    return recordings


def _find_speech(model: Model, recording: Recording, min_seconds: float) -> tuple[float, float]:
    """Return the start and the total duration of the speech, in seconds, or raise if there is too little."""
    _check_duration(recording.name, recording.audio_info.seconds, min_seconds)
    max_steadiness = max(model.contents.metadata.max_steadiness, speech_classifier.MIN_STEADINESS_LIMIT)
    blocks = recording.waveform.blocks(speech_classifier.SAMPLE_RATE)
    activity = speech_classifier.detect_speech(blocks, max_steadiness)
    if activity.is_speech.sum() <= MIN_SPEECH_FRACTION * activity.is_active.sum():
        raise NoSpeech(f"{recording.name}: {NOT_SPEECH_MESSAGE}")
    _check_duration(recording.name, activity.seconds, min_seconds)
    return speech_classifier.HOP_SECONDS * int(activity.is_speech.argmax()), activity.seconds


def _check_duration(name: str, seconds: float, min_seconds: float) -> None:
    if seconds < min_seconds:
        raise TooLittleSpeech(
            f"{name}: it has at most {seconds:.2f} s of speech, and this model needs {min_seconds:g} s"
        )


def select_longest_recordings(recordings: Sequence[Recording], count: int) -> list[Recording]:
    """Return the `count` longest of `recordings`, longest first."""
    return sorted(recordings, key=lambda recording: -recording.audio_info.seconds)[:count]


def check_enrollment_bandwidth(model: Model, recordings: Sequence[Recording]) -> None:
    """Raise `UnsuitedAudio` if `recordings` have a much narrower band than the model's training audio.

    Against a narrowband enrollment, every narrowband test scores high, unless the scorer allows for channel.
    """
    if model.has_llr_scorer or not model.supports_open_set:
        return
    longest = select_longest_recordings(recordings, MAX_MEASURED_RECORDINGS)
    bandwidth_hz = np.median([recording.measure_quality().bandwidth_hz for recording in longest])
    training_bandwidth_hz = model.contents.metadata.training_quality.bandwidth_hz
    if bandwidth_hz < MIN_BANDWIDTH_RATIO * training_bandwidth_hz:
        raise UnsuitedAudio(
            f"{recordings[0].name} has no sound above {bandwidth_hz:,.0f} Hz, and {model.path.name} was "
            f"trained on a bandwidth of {training_bandwidth_hz:,.0f} Hz, so it would accept impostors. "
            f"{CHANNEL_MISMATCH_ADVICE}"
        )
