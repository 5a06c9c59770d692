"""Back ends that compare a test embedding with the mean of a speaker's enrollment embeddings."""

import numpy as np

from spkid.arrays import Array, Arrays, Batch, encode_labels, normalize_length
from spkid.core.method import Backend, NoSettings


def compute_squared_norms(embeddings: Array) -> Array:
    """Return the squared Euclidean norm [N] of each row of `embeddings` [N, D]."""
    return np.einsum("ij,ij->i", embeddings, embeddings)


def compute_squared_distances(left: Array, right: Array) -> Array:
    """Return the squared distances [left rows, right rows]. Rounding can make one slightly negative."""
    return compute_squared_norms(left)[:, None] + compute_squared_norms(right) - 2 * left @ right.T


def compute_model_means(batch: Batch) -> Array:
    """Return the mean of `vectors` [models, D] for each value of `model`, in sorted order."""
    _, model_indices = encode_labels(batch["model"])
    counts = np.bincount(model_indices)
    sums = np.add.reduceat(batch["vectors"][model_indices.argsort(stable=True)], counts.cumsum() - counts)
    return sums / counts[:, None].astype(sums.dtype)


class CosineBackend(Backend[NoSettings]):
    """Scores by the cosine similarity."""

    name = "cosine"
    is_symmetric = True

    def enrol(self, batch: Batch) -> Arrays:
        return {"vector": normalize_length(compute_model_means(batch))}

    def score(self, models: Batch, tests: Batch) -> Array:
        return normalize_length(tests["vectors"]) @ models["vector"].T


class AngleBackend(CosineBackend):
    """Scores by the negative angle, in radians."""

    name = "angle"

    def score(self, models: Batch, tests: Batch) -> Array:
        return -np.arccos(super().score(models, tests).clip(-1, 1))


class EuclideanBackend(Backend[NoSettings]):
    """Scores by the negative Euclidean distance."""

    name = "euclidean"
    is_symmetric = True

    def enrol(self, batch: Batch) -> Arrays:
        return {"vector": compute_model_means(batch)}

    def score(self, models: Batch, tests: Batch) -> Array:
        test_embeddings = tests["vectors"].astype(np.float64)
        squared_distances = compute_squared_distances(test_embeddings, models["vector"].astype(np.float64))
        return -np.sqrt(np.maximum(squared_distances, 0))
