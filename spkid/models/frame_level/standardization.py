"""Global mean and variance normalization of frames, with trained statistics."""

from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, Arrays, Batch

MIN_DEVIATION = 1e-3


class FrameStandardizer(NamedTuple):
    """The affine map that gives the training frames zero mean and unit variance."""

    mean: Array
    """[D]"""
    scale: Array
    """The inverse standard deviations [D]."""

    @classmethod
    def from_frames(cls, frames: Array) -> FrameStandardizer:
        """Estimate the statistics of `frames` [T, D]."""
        mean = frames.mean(0, dtype=np.float64)
        scale = 1 / np.maximum(frames.std(0, dtype=np.float64), MIN_DEVIATION)
        return cls(mean.astype(np.float32), scale.astype(np.float32))

    @classmethod
    def from_arrays(cls, arrays: Batch) -> FrameStandardizer:
        """Read the arrays that `to_arrays` names, and ignore any others."""
        return cls(arrays["mean"], arrays["scale"])

    def to_arrays(self) -> Arrays:
        """Return the parameters under the names that archives use."""
        return self._asdict()

    def standardize_frames(self, frames: Array) -> Array:
        """Return a normalized copy of `frames` [T, D]."""
        return (frames - self.mean) * self.scale
