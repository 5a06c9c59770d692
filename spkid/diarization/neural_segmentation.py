"""The segmenter that uses pyannote's segmentation network, which also detects overlapped speech."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spkid.arrays import Array
from spkid.audio.waveform import Waveform
from spkid.diarization.intervals import compute_region_mask, find_runs, split_at_minima
from spkid.models.neural.extractor import MIN_WHOLE_SECONDS
from spkid.models.neural.segmentation import (
    FIRST_FRAME_SAMPLE,
    HOP_SAMPLES,
    HOP_SECONDS,
    OVERLAP_CLASSES,
    SAMPLE_RATE,
    SINGLE_SPEAKER_CLASSES,
    TRACKS_BY_CLASS,
    compute_class_probabilities,
)


@dataclass(frozen=True)
class TrackSegmentation:
    """Single-speaker segments on the network's tracks (local speakers), in frames of `HOP_SECONDS`."""

    probabilities: Array
    """[frames, classes]: the network's probability of each powerset class."""
    segments: Array
    """[segments, 2]: the first frame and the exclusive end, in order of time."""
    tracks: Array
    """[segments]: the track of each."""

    @property
    def durations(self) -> Array:
        """[segments], in seconds."""
        return HOP_SECONDS * np.diff(self.segments)[:, 0]

    def order_segments(self) -> tuple[Array, Array]:
        """Return the segment indices track by track, and the pause before each on its track, or infinity."""
        order = np.argsort(self.tracks, kind="stable")
        starts, ends = self.segments[order].T
        is_same_track = np.diff(self.tracks[order]) == 0
        return order, np.r_[np.inf, np.where(is_same_track, HOP_SECONDS * (starts[1:] - ends[:-1]), np.inf)]

    def detect_activity(self, speech_threshold: float, overlap_threshold: float) -> Array:
        """Return whether each track is active [frames, tracks]."""
        probabilities = self.probabilities
        is_speech = apply_hysteresis_threshold(1 - probabilities[:, 0], speech_threshold)
        is_overlap = apply_hysteresis_threshold(probabilities[:, OVERLAP_CLASSES].sum(1), overlap_threshold)
        classes = np.where(
            is_overlap,
            OVERLAP_CLASSES.start + probabilities[:, OVERLAP_CLASSES].argmax(1),
            SINGLE_SPEAKER_CLASSES.start + probabilities[:, SINGLE_SPEAKER_CLASSES].argmax(1),
        )
        return TRACKS_BY_CLASS[classes * is_speech]

    def read_segment_audio(self, waveform: Waveform) -> Iterator[list[Waveform]]:
        """Yield the audio of the segments, in batches."""
        sample_intervals = FIRST_FRAME_SAMPLE + HOP_SAMPLES * self.segments
        for batch in waveform.read_segments(SAMPLE_RATE, sample_intervals):
            yield [Waveform.from_samples(samples, SAMPLE_RATE) for samples in batch]


def segment_with_network(
    waveform: Waveform, speech_regions: Array | None, segment_seconds: float
) -> TrackSegmentation | None:
    """Split the speech of `waveform` into segments of up to `segment_seconds`, or return None if it has none.

    `speech_regions` [regions, 2], in seconds, replace the network's speech detection.
    """
    probabilities = compute_class_probabilities(waveform)
    if speech_regions is not None:
        probabilities = _condition_on_speech_regions(probabilities, speech_regions)
    classes = probabilities.argmax(1)
    tracks = probabilities[:, SINGLE_SPEAKER_CLASSES].argmax(1)
    runs = _find_track_runs(classes == SINGLE_SPEAKER_CLASSES.start + tracks, tracks)
    runs = runs[HOP_SECONDS * np.diff(runs)[:, 0] >= MIN_WHOLE_SECONDS]
    if not len(runs):
        runs = find_runs(classes > 0)
    if not len(runs):
        return None
    # The network misses some speaker changes, most probably where it is least confident.
    confidences = probabilities.max(1)
    segments = np.concatenate(
        [
            start + split_at_minima(confidences[start:end], segment_seconds / HOP_SECONDS)
            for start, end in runs
        ]
    )
    return TrackSegmentation(probabilities, segments, tracks[segments[:, 0]])


def apply_hysteresis_threshold(probabilities: Array, threshold: float) -> Array:
    """Return a mask of the runs above `threshold` whose peak is nearer to 1 than to `threshold`.

    A run that stays near `threshold` is seldom real, and rounding errors would decide it.
    """
    is_above_threshold = probabilities > threshold
    run_indices = np.cumsum(~is_above_threshold)
    return is_above_threshold & np.isin(run_indices, run_indices[probabilities > (threshold + 1) / 2])


def _condition_on_speech_regions(probabilities: Array, speech_regions: Array) -> Array:
    """Return the class `probabilities` [frames, classes] given that exactly `speech_regions` are speech."""
    frame_starts = (FIRST_FRAME_SAMPLE + HOP_SAMPLES * np.arange(len(probabilities))) / SAMPLE_RATE
    is_speech = compute_region_mask(speech_regions, frame_starts, HOP_SECONDS)
    speaker_probabilities = probabilities[:, 1:] / probabilities[:, 1:].sum(1, keepdims=True)
    return np.column_stack([~is_speech, speaker_probabilities * is_speech[:, None]])


def _find_track_runs(is_selected: Array, tracks: Array) -> Array:
    """Return the sorted frame intervals [runs, 2] in which `is_selected` holds and `tracks` is constant."""
    runs = np.concatenate([find_runs(is_selected & (tracks == track)) for track in np.unique(tracks)])
    return runs[runs[:, 0].argsort()]
