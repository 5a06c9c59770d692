"""The segmenter that needs no download: the speech classifier as the VAD, then uniform segments."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spkid.arrays import Array, make_batch_slices
from spkid.audio import speech_classifier
from spkid.audio.speech_classifier import FIRST_FRAME_SECONDS, HOP_SECONDS
from spkid.audio.vad import dilate_mask
from spkid.audio.waveform import Waveform
from spkid.diarization.frame_labels import NO_SPEAKER, FrameLabels
from spkid.diarization.intervals import (
    compute_region_mask,
    find_nearest_indices,
    merge_close_intervals,
    split_at_minima,
)
from spkid.features.extractor import Features
from spkid.features.postprocessing import postprocess_features
from spkid.models.neural.preprocessing import HANGOVER_SECONDS
from spkid.ragged_offsets import RaggedOffsets

CHUNK_SEGMENT_COUNT = 300
"""A long recording is embedded and resegmented in chunks, which bounds the memory."""


@dataclass(frozen=True)
class SpeechFrames:
    """The speech frames of a recording, on the front end's frame grid if there is a front end."""

    times: Array
    """[frames]: the centers, in seconds."""
    hop_seconds: float
    features: Array
    """[frames, dimension]. The dimension is 0 without a front end."""

    @property
    def pause_seconds(self) -> Array:
        """[frames]: the duration of the pause before each, which is 0 for most."""
        return np.diff(self.times, prepend=self.times[0] - self.hop_seconds) - self.hop_seconds


@dataclass(frozen=True)
class UniformSegmentation:
    """Consecutive segments of about equal length, which cover all the speech frames."""

    is_speech: Array
    """The VAD decision for each frame of the speech classifier."""
    frames: SpeechFrames
    segments: RaggedOffsets
    """The range of `frames` of each segment."""
    chunks: list[slice]
    """The range of segments of each chunk."""

    @classmethod
    def from_frames(
        cls, is_speech: Array, frames: SpeechFrames, segment_seconds: float
    ) -> UniformSegmentation:
        """Split `frames` at their longest pauses, into segments with up to `segment_seconds` of speech."""
        pause_frames = np.rint(frames.pause_seconds / frames.hop_seconds)
        lengths = np.diff(split_at_minima(-pause_frames, segment_seconds / frames.hop_seconds))[:, 0]
        chunk_count = -(-len(lengths) // CHUNK_SEGMENT_COUNT)
        chunks = list(make_batch_slices(len(lengths), -(-len(lengths) // chunk_count)))
        return cls(is_speech, frames, RaggedOffsets(lengths), chunks)

    @property
    def durations(self) -> Array:
        """[segments], in seconds."""
        return self.frames.hop_seconds * self.segments.lengths

    def order_segments(self) -> tuple[Array, Array]:
        """Return the segment indices in order of time, and the pause before each, infinite for the first."""
        pause_seconds = np.r_[np.inf, self.frames.pause_seconds[self.segments.starts[1:]]]
        return np.arange(len(pause_seconds)), pause_seconds

    def get_frame_slice(self, chunk: slice) -> slice:
        """Return the range of `frames` that the segments in `chunk` cover."""
        return slice(self.segments.starts[chunk][0], self.segments.ends[chunk][-1])

    def split_by_segment(self, frame_values: Array, chunk: slice) -> list[Array]:
        """Return the rows of `frame_values` [frames, ...] for each segment in `chunk`."""
        return RaggedOffsets(self.segments.lengths[chunk]).split(frame_values[self.get_frame_slice(chunk)])

    def read_segment_audio(self, waveform: Waveform) -> Iterator[list[Waveform]]:
        """Yield the audio of the segments, without pauses longer than their speech, in batches of one."""
        frame_extent = [-self.frames.hop_seconds, self.frames.hop_seconds]
        for times in self.segments.split(self.frames.times):
            intervals = merge_close_intervals(
                (times[:, None] + frame_extent).clip(0), len(times) * self.frames.hop_seconds
            )
            parts = [waveform.part(start, end).samples(waveform.rate) for start, end in intervals]
            yield [Waveform.from_samples(np.concatenate(parts), waveform.rate)]

    def make_frame_labels(self, speech_frame_labels: Array) -> FrameLabels:
        """Transfer a label for each of `frames` to the frame grid of the speech classifier."""
        centers = FIRST_FRAME_SECONDS + HOP_SECONDS * (np.flatnonzero(self.is_speech) + 0.5)
        labels = np.full(len(self.is_speech), NO_SPEAKER)
        labels[self.is_speech] = speech_frame_labels[find_nearest_indices(self.frames.times, centers)]
        return FrameLabels(labels[:, None], HOP_SECONDS, FIRST_FRAME_SECONDS)


def segment_with_vad(
    waveform: Waveform,
    speech_regions: Array | None,
    segment_seconds: float,
    front_end: Features | None = None,
) -> UniformSegmentation | None:
    """Segment `waveform`, or return None if it has no speech.

    `speech_regions` [regions, 2], in seconds, replace the VAD. With a `front_end`, the segments hold its
    features.
    """
    activity = speech_classifier.detect_speech(waveform.blocks(speech_classifier.SAMPLE_RATE))
    frame_starts = FIRST_FRAME_SECONDS + HOP_SECONDS * np.arange(len(activity.is_speech))
    if speech_regions is None:
        is_speech = speech_classifier.find_speech_near_vowels(activity)
    else:
        is_speech = compute_region_mask(speech_regions, frame_starts, HOP_SECONDS)
    if not is_speech.any():
        return None
    frame_centers = frame_starts + HOP_SECONDS / 2
    frames = (
        _extract_speech_features(front_end, waveform, is_speech, frame_centers)
        if front_end
        else SpeechFrames(frame_centers[is_speech], HOP_SECONDS, np.empty((is_speech.sum(), 0)))
    )
    return UniformSegmentation.from_frames(is_speech, frames, segment_seconds) if frames else None


def _extract_speech_features(
    front_end: Features, waveform: Waveform, is_speech: Array, vad_times: Array
) -> SpeechFrames | None:
    """Return the frames that both `is_speech` and the front end's energy VAD keep, if there are any."""
    settings = front_end.settings
    static_features = front_end.compute_static_features([waveform.blocks(settings.sample_rate)])[0]
    hop_seconds = settings.hop_samples / settings.sample_rate
    times = hop_seconds * np.arange(len(static_features)) + settings.window / 2
    is_selected = is_speech[find_nearest_indices(vad_times, times)]
    if not is_selected.any():
        return None
    # The deltas and the energy VAD need the frames beside the speech, but music must be excluded from CMVN.
    rows = np.flatnonzero(dilate_mask(is_selected, round(HANGOVER_SECONDS / hop_seconds)))
    features, _, kept_rows = postprocess_features(static_features[rows], RaggedOffsets([len(rows)]), settings)
    rows = rows[kept_rows]
    is_kept = is_selected[rows]
    return SpeechFrames(times[rows][is_kept], hop_seconds, features[is_kept]) if is_kept.any() else None
