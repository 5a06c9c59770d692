"""The maths of anchor models, and of adaptation from reference speakers.

Everything is normalized by the UBM, whose frame alignment is kept:

- `offsets` [R, C, D] are the R reference speakers' (mean − UBM mean) / σ;
- `centered_sums` [rows, C, D] are the first-order statistics (sums − counts × UBM mean) / σ.
"""

from typing import NamedTuple

import numpy as np

from spkid.arrays import Array


def compute_reference_llrs(
    offsets: Array, squared_norms: Array, counts: Array, centered_sums: Array
) -> Array:
    """Return each row's total log-likelihood ratio [rows, R] of each reference against the UBM.

    `squared_norms` [R, C] are those of `offsets`, and `counts` is [rows, C].
    """
    linear_terms = centered_sums.reshape(len(centered_sums), -1) @ offsets.reshape(len(offsets), -1).T
    return linear_terms - counts @ squared_norms.T / 2


def cluster_references(offsets: Array, ubm_weights: Array, cluster_count: int) -> Array:
    """Return the centroids [cluster_count, C, D] of Ward's clustering, under the KL kernel's distance."""
    if cluster_count == len(offsets):
        return offsets
    from sklearn.cluster import AgglomerativeClustering

    # The offsets are already divided by σ, so the weights complete the KL scaling.
    supervectors = (offsets * np.sqrt(ubm_weights)[:, None]).reshape(len(offsets), -1)
    # Distances depend only on the Gram matrix, so its square root replaces the much wider supervectors.
    eigenvalues, eigenvectors = np.linalg.eigh(supervectors @ supervectors.T)
    points = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    labels = AgglomerativeClustering(cluster_count).fit_predict(points)
    return np.stack([offsets[labels == label].mean(0) for label in range(cluster_count)])


def combine_references(offsets: Array, counts: Array, centered_sums: Array, ridge: float) -> Array:
    """Return the weighted sum [C, D] of the references that maximizes one utterance's likelihood.

    `counts` is [C] and `centered_sums` is [C, D]. `ridge` is the precision of the prior on each weight.
    """
    supervectors = offsets.reshape(len(offsets), -1)
    scaled = (offsets * np.sqrt(counts)[:, None]).reshape(supervectors.shape)
    normal_matrix = scaled @ scaled.T + ridge * np.eye(len(supervectors))
    weights = np.linalg.solve(normal_matrix, supervectors @ centered_sums.ravel())
    return (weights.astype(supervectors.dtype) @ supervectors).reshape(centered_sums.shape)


class ComponentRegressions(NamedTuple):
    """Linear predictors of each component's offset from those of K other components, for each dimension."""

    sources: Array
    """The indices [C, K] of the predicting components."""
    slopes: Array
    """[C, K, D]"""
    intercepts: Array
    """[C, D]"""


def fit_component_regressions(offsets: Array, source_count: int, ridge: float) -> ComponentRegressions:
    """Regress each component on the `source_count` that correlate with it most over the references."""
    _, component_count, dim = offsets.shape
    mean_offset = offsets.mean(0)
    centered = np.ascontiguousarray((offsets - mean_offset).transpose(1, 2, 0))
    flattened = centered.reshape(component_count, -1)
    products = flattened @ flattened.T
    # Up to a factor for each row, which does not change that row's ranking.
    correlations = abs(products) / np.sqrt(np.maximum(np.diag(products), 1e-20))
    np.fill_diagonal(correlations, -1)
    sources = np.argsort(-correlations, axis=1, kind="stable")[:, :source_count]

    slopes = np.empty((component_count, source_count, dim), np.float32)
    for target, target_sources in enumerate(sources):
        inputs = centered[target_sources].swapaxes(0, 1)
        normal_matrices = inputs @ inputs.swapaxes(1, 2) + ridge * np.eye(source_count)
        slopes[target] = np.linalg.solve(normal_matrices, inputs @ centered[target, :, :, None])[..., 0].T
    intercepts = mean_offset - (slopes * mean_offset[sources]).sum(1)
    return ComponentRegressions(sources, slopes, intercepts)


def predict_offsets(offsets: Array, regressions: ComponentRegressions) -> Array:
    """Predict each component of `offsets` [rows, C, D] from its source components."""
    predictions = np.tile(regressions.intercepts, (len(offsets), 1, 1))
    for sources, slopes in zip(regressions.sources.T, regressions.slopes.swapaxes(0, 1)):
        predictions += offsets[:, sources] * slopes
    return predictions
