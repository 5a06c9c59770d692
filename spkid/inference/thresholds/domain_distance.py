"""The distance of an enrollment from the training data, by its quality measures.

It is the sum of the measures' excesses over their in-domain means, each in standard deviations.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from spkid.arrays import Array


class EnrollmentMeasures(NamedTuple):
    """The quality measures of an enrollment, in which larger is worse, and its duration. NaN is unknown."""

    log_divergence: float
    """Of its occupancy of the UBM's components from their weights (Kullback-Leibler)."""
    log_likelihood_deficit: float
    """For each frame under the UBM, from that of the UBM's training frames."""
    negative_log_recording_seconds: float
    """Of the median recording."""
    negative_snr_db: float
    negative_crest_factor_db: float
    negative_decay_db: float
    log_seconds: float
    """Of all its recordings together. It is no part of the distance, but predicts the divergence."""


MEASURE_CAUSES = (
    "unlike the training speech",
    "unlike the training audio",
    "in short recordings",
    "noisy",
    "clipped",
    "reverberant",
)


class DomainStatistics(msgspec.Struct, frozen=True):
    """The distribution of in-domain enrollments. The lists follow `MEASURE_CAUSES`.

    A short enrollment has few phones and so a large divergence. Its mean is therefore a line in the
    duration's logarithm, which reaches `means[0]` at `max_log_seconds` and is constant from there.
    """

    means: list[float]
    deviations: list[float]
    divergence_slope: float
    max_log_seconds: float

    @classmethod
    def from_measures(cls, measures: Array) -> DomainStatistics:
        """Estimate the statistics of `measures` [enrollments, `EnrollmentMeasures`]; 0 for an unknown one."""
        values = np.nan_to_num(measures[:, :-1])
        max_log_seconds = float(measures[:, -1].max())
        shortness = max_log_seconds - measures[:, -1]
        centered_shortness = (shortness - shortness.mean())[:, None]
        # Sampling noise alone falls as 1 / duration, which bounds the slope.
        slope = float(np.linalg.lstsq(centered_shortness, values[:, 0])[0].clip(0, 1)[0])
        values[:, 0] -= slope * shortness
        return cls(values.mean(0).tolist(), values.std(0).tolist(), slope, max_log_seconds)

    def recenter(self, measures: Array) -> DomainStatistics:
        """Return these statistics with the means of `measures` [enrollments, `EnrollmentMeasures`]."""
        means = self.means + np.nan_to_num(self._compute_residuals(measures)).mean(0)
        return msgspec.structs.replace(self, means=means.tolist())

    def compute_excess(self, measures: Array, min_deviations: list[float]) -> Array:
        """Return the terms [..., causes] of the distance of `measures` [..., `EnrollmentMeasures`].

        Without `min_deviations`, any other audio would be far from a uniform corpus, such as single words.
        """
        return np.fmax(self._compute_residuals(measures) / np.maximum(self.deviations, min_deviations), 0)

    def _compute_residuals(self, measures: Array) -> Array:
        residuals = measures[..., :-1] - self.means
        residuals[..., 0] -= self.divergence_slope * np.maximum(self.max_log_seconds - measures[..., -1], 0)
        return residuals
