"""Energy-based voice activity detection (VAD), for the front ends and the speech classifier."""

from dataclasses import dataclass

import numpy as np

from spkid.arrays import Array
from spkid.ragged_offsets import RaggedOffsets

NOISE_PERCENTILE = 5


@dataclass(frozen=True)
class EnergyVad:
    """A threshold on frame levels. It follows each recording's own levels, so the gain has no effect.

    A frame is active if it is within `range_db` of the speech level and `margin_db` above the noise floor.
    The methods take `levels` [frames] of one recording, or of several with their `offsets`.
    """

    range_db: float
    margin_db: float
    silence_db: float = 80
    """A frame this far below the loudest one is digital silence."""
    outlier_percent: int = 5
    outlier_count: int = 0
    """The speech level is that of the loudest frame after this percentage and this count are set aside."""
    excludes_noise_frames: bool = False
    """Whether `outlier_percent` counts only the frames above the margin. With none, no frame is active."""
    limits_margin: bool = True
    """Whether the margin stops halfway to the speech level, so that a noisy recording keeps some frames."""
    is_inclusive: bool = False
    """Whether a level that equals a threshold passes it."""
    units_per_db: float = 1
    """The size of a decibel in the unit of the levels."""

    def find_audible_frames(self, levels: Array, offsets: RaggedOffsets | None = None) -> Array:
        """Return a mask of the frames that are not digital silence."""
        offsets = offsets or RaggedOffsets([len(levels)])
        peaks = np.maximum.reduceat(levels, offsets.starts)
        return self._compare_levels(levels, offsets, peaks - self.silence_db * self.units_per_db)

    def detect_activity(
        self, levels: Array, offsets: RaggedOffsets | None = None, is_audible: Array | None = None
    ) -> Array:
        """Return a mask of the active frames. The thresholds ignore the frames outside `is_audible`."""
        offsets = offsets or RaggedOffsets([len(levels)])
        noise_levels, speech_levels = self.estimate_levels(levels, offsets, is_audible)
        range_thresholds = speech_levels - self.range_db * self.units_per_db
        noise_thresholds = noise_levels + self.margin_db * self.units_per_db
        if not self.limits_margin:
            return self._compare_levels(levels, offsets, np.maximum(range_thresholds, noise_thresholds))
        midpoints = (noise_levels + speech_levels) / 2
        thresholds = np.maximum(range_thresholds, np.minimum(noise_thresholds, midpoints))
        # Sorting a batch rounds the levels, which must not lift a threshold above the loudest frame.
        peaks = np.maximum.reduceat(levels, offsets.starts)
        return self._compare_levels(levels, offsets, np.minimum(thresholds, peaks))

    def estimate_levels(
        self, levels: Array, offsets: RaggedOffsets, is_audible: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the noise floor and the speech level of each recording."""
        if is_audible is not None:
            levels = levels[is_audible]
            offsets = offsets.apply_mask(is_audible)
        sorted_levels = offsets.sort_values(levels)
        noise_levels = sorted_levels[offsets.starts + offsets.lengths * NOISE_PERCENTILE // 100]
        frame_counts = offsets.lengths
        if self.excludes_noise_frames:
            noise_thresholds = noise_levels + self.margin_db * self.units_per_db
            frame_counts = offsets.apply_mask(self._compare_levels(levels, offsets, noise_thresholds)).lengths
        outlier_counts = self.outlier_count + frame_counts * self.outlier_percent // 100
        speech_levels = sorted_levels[np.maximum(offsets.ends - 1 - outlier_counts, offsets.starts)]
        speech_levels[frame_counts == 0] = np.inf
        return noise_levels, speech_levels

    def _compare_levels(self, levels: Array, offsets: RaggedOffsets, thresholds: Array) -> Array:
        frame_thresholds = offsets.repeat_per_row(thresholds)
        return levels >= frame_thresholds if self.is_inclusive else levels > frame_thresholds


def count_in_context(mask: Array, context_frames: int) -> Array:
    """Return the number of true values of `mask` within `context_frames` of each frame."""
    return np.convolve(mask, np.ones(2 * context_frames + 1))[context_frames:-context_frames]


def dilate_mask(mask: Array, context_frames: int) -> Array:
    """Extend each run of true values by `context_frames` on both sides."""
    return count_in_context(mask, context_frames) > 0
