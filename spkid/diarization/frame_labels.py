"""Speaker labels for each frame, and their conversion to turns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spkid.arrays import Array
from spkid.diarization.intervals import find_runs, intersect_intervals
from spkid.formats.rttm import Turn

NO_SPEAKER = -1


@dataclass(frozen=True)
class FrameLabels:
    """The speakers who are active in each frame of a recording."""

    labels: Array
    """[frames, simultaneous speakers]: labels from 0, or `NO_SPEAKER`."""
    hop_seconds: float
    start_seconds: float
    """The start of the first frame."""

    def count_speakers(self, min_seconds: float = 0) -> int:
        """Return the number of speakers who talk for more than `min_seconds`."""
        frame_counts = np.bincount(self.labels[self.labels != NO_SPEAKER])
        return int((self.hop_seconds * frame_counts > min_seconds).sum())

    def to_turns(
        self, duration_seconds: float, speech_regions: Array | None, max_pause_seconds: float
    ) -> list[Turn]:
        """Return the turns of a recording of `duration_seconds`, with the labels as speaker names.

        A turn spans pauses of up to `max_pause_seconds` in which nobody talks. If the `speech_regions`
        [regions, 2] are known, the turns are cut to them.
        """
        is_labelled = self.labels != NO_SPEAKER
        speech_frame_counts = np.r_[0, is_labelled.any(1).cumsum()]
        turns = []
        for label in np.unique(self.labels[is_labelled]):
            runs = find_runs((self.labels == label).any(1))
            gaps = runs.ravel()[1:-1].reshape(-1, 2)
            is_long = self.hop_seconds * np.diff(gaps)[:, 0] > max_pause_seconds
            has_other_speaker = np.diff(speech_frame_counts[gaps])[:, 0] > 0
            frame_intervals = np.r_[runs[0, 0], gaps[is_long | has_other_speaker].ravel(), runs[-1, 1]]
            frame_intervals = frame_intervals.reshape(-1, 2)
            intervals = self.start_seconds + self.hop_seconds * frame_intervals
            intervals[frame_intervals == 0] = 0
            intervals[frame_intervals == len(self.labels)] = duration_seconds
            intervals = intervals.clip(0, duration_seconds)
            spans = (
                intervals.tolist()
                if speech_regions is None
                else intersect_intervals(intervals, speech_regions)
            )
            turns += [Turn(round(float(start), 3), round(float(end), 3), str(label)) for start, end in spans]
        return [turn for turn in turns if turn.end > turn.start]


def compute_speaker_durations(turns: Sequence[Turn]) -> dict[str, float]:
    """Return the total seconds of each speaker, in order of first appearance in `turns`."""
    durations: dict[str, float] = {}
    for start, end, speaker in turns:
        durations[speaker] = durations.get(speaker, 0) + end - start
    return durations
