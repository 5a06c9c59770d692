"""Checks that the audio enrolled under one name is of one speaker, and has no duplicates."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from spkid.arrays import Array, Batch, select_rows
from spkid.audio import speech_classifier
from spkid.audio.segments import split_at_pauses
from spkid.errors import NoSpeech, UnsuitedAudio, raise_if_errors
from spkid.formats.digests import match_recordings
from spkid.inference.audio_checks import select_longest_recordings
from spkid.inference.enrollment import (
    EnrollmentFeatures,
    SpeakerModels,
    build_speaker_model,
    concatenate_tables,
    extract_enrollment_features,
)
from spkid.inference.model import Model
from spkid.inference.recording import Recording
from spkid.inference.saved_embeddings import (
    Embedding,
    LoadedSpeech,
    convert_to_enrollment_features,
)
from spkid.inference.speech_input import select_recordings
from spkid.inference.system_steps import FrontEndCache
from spkid.inference.trial_scoring import compute_test_outputs, score_recording, score_test_outputs

CALIBRATED_SEGMENT_SECONDS = 2.0
UNCALIBRATED_SEGMENT_SECONDS = 6.0
"""Uncalibrated scores do not allow for duration, and are too low on shorter segments."""
PAUSE_WINDOW_FRAMES = 10
MAX_SEGMENT_COUNT = 20
MAX_ADDED_RECORDINGS = 8
SAME_SPEAKER_LLR = 0.0
DIFFERENT_SPEAKER_LLR = -math.log(100)
MIN_LLR_CONTRAST = math.log(1000)
"""How much likelier one speaker must be within two groups of segments than between them, for a refusal."""
DIFFERENT_SPEAKER_NORMALIZED_SCORE = 0.4
"""For uncalibrated scores, in standard deviations of the model's held-out impostor scores."""


@dataclass(frozen=True)
class _EnrollmentSegment:
    """A segment's description for messages, and its features as an enrollment and as a test."""

    description: str
    enrollment_features: EnrollmentFeatures
    test_outputs: list[Batch]


def check_no_duplicates(name: str, features: EnrollmentFeatures, added_names: Sequence[str]) -> None:
    """Raise `SpkidError` if one of the last rows of `features`, which have `added_names`, is a repeat."""
    digests = features.recordings
    first_added_row = features.recording_count - len(added_names)
    duplicates = [
        added_name
        for row, added_name in enumerate(added_names, first_added_row)
        if match_recordings(select_rows(digests, slice(row, row + 1)), select_rows(digests, slice(row)))
    ]
    raise_if_errors(f"{name} would have this audio twice:", duplicates)


def _can_compare_speakers(model: Model) -> bool:
    return model.supports_open_set and not model.uses_text


def _choose_threshold(model: Model, llr_threshold: float) -> float:
    """Return `llr_threshold`, or for uncalibrated scores the one below which speakers count as different."""
    if model.outputs_scorer_llrs:
        return llr_threshold
    return float(model.score_scale.denormalize_scores(np.array(DIFFERENT_SPEAKER_NORMALIZED_SCORE)))


def _join_short_recordings(recordings: Sequence[Recording], segment_seconds: float) -> list[Recording]:
    """Return the recordings of half a segment or more, and the others concatenated if they fill a segment."""
    min_seconds = segment_seconds / 2
    usable = [recording for recording in recordings if recording.audio_info.seconds >= min_seconds]
    short = [recording for recording in recordings if recording.audio_info.seconds < min_seconds]
    if sum(recording.audio_info.seconds for recording in short) >= segment_seconds:
        rate = short[0].audio_info.rate
        samples = np.concatenate([recording.waveform.samples(rate) for recording in short])
        usable.append(replace(Recording.from_audio((samples, rate)), name=short[0].name))
    return usable


def check_added_speaker(
    model: Model, name: str, speaker_model: SpeakerModels, items: Sequence[LoadedSpeech]
) -> None:
    """Raise `UnsuitedAudio` if `items` are not clearly of the speaker `name`."""
    if not _can_compare_speakers(model):
        return
    recordings = select_longest_recordings(select_recordings(items), MAX_ADDED_RECORDINGS)
    if not model.outputs_scorer_llrs:
        recordings = _join_short_recordings(recordings, UNCALIBRATED_SEGMENT_SECONDS)
    tests: list[LoadedSpeech] = [*recordings, *(item for item in items if isinstance(item, Embedding))]
    if not tests:
        return
    score = np.mean([score_recording(model, speaker_model, test, model.path).scores for test in tests])
    threshold = _choose_threshold(model, SAME_SPEAKER_LLR + model.contents.metadata.threshold_offset)
    if score < threshold:
        raise UnsuitedAudio(
            f"Cannot add {tests[0].name} to speaker {name!r}: its score {score:.1f} is below the threshold "
            f"{threshold:.1f}, so it may be another person. Enrol it under their own name. If it is the same "
            "person, give all their audio at once, with --replace."
        )


def check_single_speaker(model: Model, items: Sequence[LoadedSpeech]) -> None:
    """Raise `UnsuitedAudio` if `items` hold two speakers, in one recording or in different ones.

    The segments are ordered along the principal axis of their score matrix. The first and the last quarter,
    which exclude the segments that span a speaker change, are two speakers if they score low against
    each other, or much lower than within themselves.
    """
    if not _can_compare_speakers(model):
        return
    segments = [*_extract_segments(model, select_recordings(items)), *_convert_to_segments(model, items)]
    if len(segments) < 2:
        return
    scores = _score_segment_pairs(model, segments)
    centering = np.eye(len(segments)) - 1 / len(segments)
    _, eigenvectors = np.linalg.eigh(centering @ scores @ centering)
    order = eigenvectors[:, -1].argsort()
    group_size = max(len(segments) // 4, min(len(segments) // 2, 2))
    first = order[:group_size]
    last = order[-group_size:]
    between_score = scores[np.ix_(first, last)].mean()
    threshold = _choose_threshold(model, DIFFERENT_SPEAKER_LLR)
    if model.outputs_scorer_llrs and group_size > 1:
        is_distinct_pair = ~np.eye(group_size, dtype=bool)
        within_score = min(scores[np.ix_(group, group)][is_distinct_pair].mean() for group in (first, last))
        threshold = np.clip(within_score - MIN_LLR_CONTRAST, threshold, SAME_SPEAKER_LLR)
    if between_score < threshold:
        raise UnsuitedAudio(
            f"The enrollment holds different people, as in {segments[first[0]].description} and "
            f"{segments[last[-1]].description}: the score {between_score:.1f} between the voices is below "
            f"the threshold {threshold:.1f}. Enrol each person from audio in which only they speak."
        )


def _find_segment_times(recording: Recording, segment_seconds: float) -> list[tuple[float, float]]:
    """Return the start and the end, in seconds, of each speech segment of about `segment_seconds`."""
    from scipy.ndimage import binary_dilation, uniform_filter1d

    hop_seconds = speech_classifier.HOP_SECONDS
    activity = speech_classifier.detect_speech(recording.waveform.blocks(speech_classifier.SAMPLE_RATE))
    if not activity.is_speech.any():
        return []
    frame_indices = np.flatnonzero(binary_dilation(activity.is_speech, iterations=PAUSE_WINDOW_FRAMES))
    levels_db = uniform_filter1d(activity.level_db, PAUSE_WINDOW_FRAMES)
    segments = split_at_pauses(frame_indices, levels_db, segment_seconds / hop_seconds)
    times = [(hop_seconds * frames[0], hop_seconds * (frames[-1] + 1)) for frames in segments]
    return [(start, end) for start, end in times if segment_seconds / 2 <= end - start <= 2 * segment_seconds]


def _extract_segments(model: Model, recordings: Sequence[Recording]) -> list[_EnrollmentSegment]:
    """Return at most `MAX_SEGMENT_COUNT` speech segments, evenly spaced over `recordings`."""
    seconds = CALIBRATED_SEGMENT_SECONDS if model.outputs_scorer_llrs else UNCALIBRATED_SEGMENT_SECONDS
    candidates = [
        (recording, *times) for recording in recordings for times in _find_segment_times(recording, seconds)
    ]
    segments = []
    for index in np.linspace(0, len(candidates) - 1, min(len(candidates), MAX_SEGMENT_COUNT)).astype(int):
        recording, start, end = candidates[index]
        audio = replace(recording.cut_segment(start, end), name=f"{recording.name} at {start:.1f} s")
        cache: FrontEndCache = {}
        with suppress(NoSpeech):
            features = extract_enrollment_features(model, [audio], cache)
            outputs = compute_test_outputs(model, audio, cache)
            segments.append(_EnrollmentSegment(audio.name, features, outputs))
    return segments


def _convert_to_segments(model: Model, items: Sequence[LoadedSpeech]) -> list[_EnrollmentSegment]:
    """Return at most `MAX_SEGMENT_COUNT` of the embeddings among `items`, evenly spaced, as segments."""
    embeddings = [(number, item) for number, item in enumerate(items, 1) if isinstance(item, Embedding)]
    return [
        _EnrollmentSegment(
            f"embedding {number}",
            convert_to_enrollment_features(model, [embedding]),
            compute_test_outputs(model, embedding),
        )
        for number, embedding in embeddings[:: len(embeddings) // MAX_SEGMENT_COUNT + 1]
    ]


def _score_segment_pairs(model: Model, segments: list[_EnrollmentSegment]) -> Array:
    """Return the symmetric matrix of scores between `segments`."""
    segment_models = concatenate_tables(
        [build_speaker_model(model, "", segment.enrollment_features) for segment in segments]
    )
    scores = np.stack(
        [
            score_test_outputs(model, segment_models, test.test_outputs, test.description, model.path).scores
            for test in segments
        ]
    )
    return (scores + scores.T) / 2
