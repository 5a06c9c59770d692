"""A PLDA model with spherical covariances, which compares clusters of length-normalized embeddings.

The mean embedding of a cluster is the sum of four independent Gaussian vectors. One is shared by all the
speakers, as a channel or a language is. One is the speaker's. One is the drift between two clusters of a
speaker. The last is noise, whose variance falls with the duration. So the evidence grows with the size of a
cluster, until the drift bounds it. A variance is summed over the dimensions, and the first two sum to 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.clustering.agglomerative import sum_by_label

MIN_WITHIN_COSINE = 0.01
"""Bounds an estimate away from 0 and 1, where a variance would be infinite or zero."""


class ClusterStatistics(NamedTuple):
    """The sufficient statistics of some clusters."""

    sums: Array
    """[clusters, dimension]: the sum of the scaled embeddings, each weighted by its duration."""
    durations: Array
    """[clusters], in seconds."""

    def pool(self, labels: Array) -> ClusterStatistics:
        """Return the statistics of the clusters that `labels` [clusters], numbered from 0, form."""
        return ClusterStatistics(sum_by_label(self.sums, labels), np.bincount(labels, self.durations))


@dataclass(frozen=True)
class SphericalPlda:
    """The variances of the model."""

    shared_variance: float
    drift_variance: float
    noise_seconds: float
    """The noise variance of a cluster is this divided by its duration."""
    dimension: float
    """The number of independent dimensions, which scales every log-likelihood ratio."""

    @classmethod
    def from_cosines(
        cls, between_cosine: float, within_cosine: float, relative_drift: float, dimension: float
    ) -> SphericalPlda:
        """Return the model in which embeddings of duration 1 have these cosines between and within speakers.

        `relative_drift` is the ratio of the drift's variance to the speaker's.
        """
        speaker_cosine = (within_cosine - between_cosine) / (1 + relative_drift)
        total_cosine = max(between_cosine, 0) + speaker_cosine
        return cls(
            shared_variance=1 - speaker_cosine / total_cosine,
            drift_variance=relative_drift * speaker_cosine / total_cosine,
            noise_seconds=max(1 - within_cosine, MIN_WITHIN_COSINE) / total_cosine,
            dimension=dimension,
        )

    def compute_variances(self, durations: Array) -> Array:
        """Return the expected squared norm of the mean embedding of clusters of `durations` seconds."""
        return 1 + self.drift_variance + self.noise_seconds / durations

    def compute_statistics(self, embeddings: Array, durations: Array) -> ClusterStatistics:
        """Return a cluster for each of the length-normalized `embeddings` [count, dimension].

        Each is scaled to its expected norm, as length normalization shrinks a short segment's speaker vector.
        """
        weights = durations * np.sqrt(self.compute_variances(durations))
        return ClusterStatistics(embeddings * weights[:, None].astype(embeddings.dtype), durations)

    def compute_llrs(
        self, products: Array, squared_norms: tuple[Array, Array], durations: tuple[Array, Array]
    ) -> Array:
        """Return the log-likelihood ratios of one speaker against two, for pairs of clusters.

        `products` are the dot products of the two `sums`. The other arguments have an array for each side of
        the pairs: the squared norm of its sum, and its duration. All the arrays are broadcast together.
        """
        first_variances, second_variances = map(self.compute_variances, durations)
        variance_products = first_variances * second_variances
        same_determinants = variance_products - 1
        different_determinants = variance_products - self.shared_variance**2
        # The weights depend only on the durations, which have fewer elements than the pairs.
        same_weights = (self.dimension / 2) / same_determinants
        different_weights = (self.dimension / 2) / different_determinants
        norm_weights = different_weights - same_weights
        product_weights = (same_weights - self.shared_variance * different_weights) * (2 / durations[0])
        llrs = products * (product_weights / durations[1])
        llrs += norm_weights * second_variances / durations[0] ** 2 * squared_norms[0]
        log_terms = (self.dimension / 2) * np.log(different_determinants / same_determinants)
        llrs += norm_weights * first_variances * (squared_norms[1] / durations[1] ** 2) + log_terms
        return llrs

    def adapt(self, within_cosines: Array, seconds: float) -> SphericalPlda:
        """Return the model for embeddings of `seconds` that have these cosines [pairs] within a speaker.

        The dimension is at most that at which a sample correlation has the variance of `within_cosines`. Less
        noise per dimension than this model's is attributed to a shared vector, which raises every cosine.
        """
        cosine = float(within_cosines.mean().clip(MIN_WITHIN_COSINE, 1 - MIN_WITHIN_COSINE))
        dimension = 1 / max(float(within_cosines.var()) / (1 - cosine**2) ** 2, 1 / self.dimension)
        noise_seconds = seconds * (1 / cosine - 1)
        scale = min((noise_seconds / dimension) / (self.noise_seconds / self.dimension), 1)
        return SphericalPlda(
            shared_variance=1 - scale * (1 - self.shared_variance),
            drift_variance=scale * self.drift_variance,
            noise_seconds=noise_seconds,
            dimension=dimension,
        )
