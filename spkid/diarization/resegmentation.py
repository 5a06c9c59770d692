"""The resegmenters, which turn a label for each segment into labels for each frame."""

import numpy as np

from spkid.arrays import Array
from spkid.clustering.speaker_count import SpeakerCountRange, keep_speaker_count
from spkid.diarization.embedding import SUPERVECTOR_RELEVANCE_FACTOR
from spkid.diarization.frame_labels import NO_SPEAKER, FrameLabels
from spkid.diarization.intervals import find_nearest_indices
from spkid.diarization.neural_segmentation import TrackSegmentation
from spkid.diarization.vad_segmentation import SpeechFrames, UniformSegmentation
from spkid.diarization.viterbi import compute_change_costs, decode_viterbi
from spkid.inference.hyperparameters import Hyperparameters
from spkid.models.gmm.adaptation import map_adapt_means
from spkid.models.gmm.gmm_ubm import compute_frame_llrs
from spkid.models.gmm.mixture import Gmm
from spkid.models.neural.segmentation import FIRST_FRAME_SAMPLE, HOP_SECONDS, SAMPLE_RATE
from spkid.parallel import map_in_threads

TOP_GAUSSIAN_COUNT = 2
FOLD_COUNT = 4
VITERBI_STEP_SECONDS = 0.1
"""These three bound the work of the GMM resegmenter."""


def expand_segment_labels(
    segmentation: UniformSegmentation,
    labels: Array,
    _count_range: SpeakerCountRange,
    _hyperparameters: Hyperparameters,
) -> FrameLabels:
    """Give each frame its segment's label, so that speaker changes stay at segment boundaries."""
    return segmentation.make_frame_labels(labels.repeat(segmentation.segments.lengths))


def resegment_with_gmm(
    segmentation: UniformSegmentation,
    labels: Array,
    count_range: SpeakerCountRange,
    hyperparameters: Hyperparameters,
    ubm: Gmm,
) -> FrameLabels:
    """Move the speaker changes by Viterbi decoding, with a GMM adapted from `ubm` for each speaker."""
    frames = segmentation.frames
    initial_labels = labels.repeat(segmentation.segments.lengths)

    def resegment_chunk(chunk: slice) -> Array:
        rows = segmentation.get_frame_slice(chunk)
        speakers, local_labels = np.unique(initial_labels[rows], return_inverse=True)
        if len(speakers) == 1:
            return initial_labels[rows]
        chunk_frames = SpeechFrames(frames.times[rows], frames.hop_seconds, frames.features[rows])
        return speakers[_decode_frames(ubm, chunk_frames, local_labels, hyperparameters)]

    refined_labels = np.concatenate(list(map_in_threads(resegment_chunk, segmentation.chunks)))
    return segmentation.make_frame_labels(keep_speaker_count(initial_labels, refined_labels, count_range))


def _decode_frames(ubm: Gmm, frames: SpeechFrames, labels: Array, hyperparameters: Hyperparameters) -> Array:
    """Return refined `labels` [frames]. Each frame's log-likelihood ratio is weighted by its seconds.

    A cluster that keeps less than `segment_seconds` is a phone class, so decoding is repeated without it.
    """
    step_frames = max(round(VITERBI_STEP_SECONDS / frames.hop_seconds), 1)
    pause_seconds = frames.pause_seconds
    follows_pause = pause_seconds > VITERBI_STEP_SECONDS
    step_starts = np.flatnonzero(follows_pause | (np.arange(len(labels)) % step_frames == 0))
    frame_scores = _score_frames(ubm, frames, labels, hyperparameters.segment_seconds)
    scores = frames.hop_seconds * np.add.reduceat(frame_scores, step_starts)
    change_costs = compute_change_costs(pause_seconds[step_starts], hyperparameters)
    step_lengths = np.diff(step_starts, append=len(labels))
    durations = frames.hop_seconds * np.bincount(decode_viterbi(scores, change_costs), step_lengths)
    speakers = np.flatnonzero(durations >= min(hyperparameters.segment_seconds, durations.max()))
    return speakers[decode_viterbi(scores[:, speakers], change_costs)].repeat(step_lengths)


def _score_frames(ubm: Gmm, frames: SpeechFrames, labels: Array, block_seconds: float) -> Array:
    """Return log-likelihood ratios [frames, speakers], cross-validated in blocks of `block_seconds`.

    No frame is scored by a GMM that was adapted on it, or a wrong label would confirm itself.
    """
    speaker_count = labels.max() + 1
    folds = np.arange(len(labels)) // round(block_seconds / frames.hop_seconds) % FOLD_COUNT
    statistics = [
        [
            ubm.accumulate_statistics(frames.features[(labels == speaker) & (folds == fold)])
            for speaker in range(speaker_count)
        ]
        for fold in range(FOLD_COUNT)
    ]
    counts = np.array([[speaker["counts"] for speaker in fold] for fold in statistics])
    sums = np.array([[speaker["sums"] for speaker in fold] for fold in statistics])
    scores = np.empty((len(labels), speaker_count), np.float32)
    for fold in np.unique(folds):
        training_counts = counts.sum(0) - counts[fold]
        training_sums = sums.sum(0) - sums[fold]
        speaker_means = map_adapt_means(
            ubm.means, training_counts, training_sums, SUPERVECTOR_RELEVANCE_FACTOR
        )
        speaker_gmms = [Gmm(ubm.weights, means, ubm.variances) for means in speaker_means]
        coefficients = np.stack([gmm.coefficients.T for gmm in speaker_gmms], axis=2)
        is_in_fold = folds == fold
        fold_features = frames.features[is_in_fold]
        scores[is_in_fold] = compute_frame_llrs(ubm, coefficients, fold_features, TOP_GAUSSIAN_COUNT)
    return scores


def resegment_by_track(
    segmentation: TrackSegmentation,
    labels: Array,
    count_range: SpeakerCountRange,
    hyperparameters: Hyperparameters,
) -> FrameLabels:
    """Give each active track the speaker of its nearest segment, for up to two speakers in a frame."""
    activity = segmentation.detect_activity(
        hyperparameters.speech_threshold, hyperparameters.overlap_threshold
    )
    frame_indices = np.flatnonzero(activity.any(1))
    first_labels, second_labels = _label_active_tracks(
        segmentation, labels, frame_indices, activity[frame_indices]
    ).T

    def find_other_speakers(is_selected: Array, default_label: int) -> Array:
        return _find_nearest_other_speakers(
            segmentation.segments,
            labels,
            frame_indices[is_selected],
            first_labels[is_selected],
            default_label,
        )

    lacks_first = first_labels == NO_SPEAKER
    first_labels[lacks_first] = find_other_speakers(lacks_first, NO_SPEAKER)

    is_overlap = activity[frame_indices].sum(1) > 1
    lacks_second = is_overlap & ((second_labels == NO_SPEAKER) | (second_labels == first_labels))
    allows_new_speaker = count_range.max_speakers > len(np.unique(labels))
    # A speaker who never talks alone needs as much speech as the shorter part of a split segment.
    unattributed_seconds = lacks_second.sum() * HOP_SECONDS
    has_new_speaker = allows_new_speaker and unattributed_seconds > hyperparameters.segment_seconds / 2
    default_label = labels.max() + 1 if has_new_speaker else NO_SPEAKER
    second_labels[lacks_second] = find_other_speakers(lacks_second, default_label)

    frame_labels = np.full((len(activity), 2), NO_SPEAKER)
    frame_labels[frame_indices, 0] = first_labels
    frame_labels[frame_indices, 1] = np.where(is_overlap, second_labels, NO_SPEAKER)
    return FrameLabels(frame_labels, HOP_SECONDS, FIRST_FRAME_SAMPLE / SAMPLE_RATE)


def _label_active_tracks(
    segmentation: TrackSegmentation, labels: Array, frame_indices: Array, activity: Array
) -> Array:
    """Return the speakers [frames, 2] of the two active tracks that have the nearest segments.

    `activity` [frames, tracks] is that of `frame_indices`. A track without segments gets `NO_SPEAKER`.
    """
    track_labels = np.full(activity.shape, NO_SPEAKER)
    distances = np.full(activity.shape, len(segmentation.probabilities), float)
    for track in np.unique(segmentation.tracks):
        is_on_track = segmentation.tracks == track
        track_segments = segmentation.segments[is_on_track]
        nearest_segments, distances[:, track] = _find_nearest_segments(track_segments, frame_indices)
        track_labels[:, track] = labels[is_on_track][nearest_segments]
    track_order = np.where(activity, distances, np.inf).argsort(1)
    return np.take_along_axis(track_labels, track_order[:, :2], 1)


def _find_nearest_segments(segments: Array, frame_indices: Array) -> tuple[Array, Array]:
    """Return the index of the nearest segment to each frame, and its distance in frames."""
    indices = find_nearest_indices((segments - [0, 0.5]).ravel(), frame_indices) // 2
    starts, ends = segments[indices].T
    return indices, np.maximum(starts - frame_indices, frame_indices + 1 - ends).clip(0)


def _find_nearest_other_speakers(
    segments: Array, labels: Array, frame_indices: Array, excluded_labels: Array, default_label: int
) -> Array:
    """Return the nearest speaker to each frame other than its excluded one, or `default_label`."""
    nearest_labels = np.full(len(frame_indices), default_label)
    min_distances = np.full(len(frame_indices), np.inf)
    for label in np.unique(labels):
        distances = _find_nearest_segments(segments[labels == label], frame_indices)[1]
        distances = np.where(excluded_labels == label, np.inf, distances)
        nearest_labels = np.where(distances < min_distances, label, nearest_labels)
        min_distances = np.minimum(distances, min_distances)
    return nearest_labels
