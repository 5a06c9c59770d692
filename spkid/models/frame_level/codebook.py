"""Vector quantization: training a codebook of K codewords, and its distortion on frames."""

import numpy as np

from spkid.arrays import Array, make_batch_slices
from spkid.models.gmm.kmeans import fit_kmeans
from spkid.models.gmm.mixture import CPU_CACHE_ELEMENTS

FRAME_BATCH_SIZE = 512


def train_codebook(frames: Array, codeword_count: int, seed: int) -> Array:
    """Return the k-means centroids [K, D] of `frames` [T, D]. Too few distinct frames give repeated ones."""
    _, first_indices, counts = np.unique(frames, axis=0, return_index=True, return_counts=True)
    # Keep the time order. Rounding could change the sorted order, and with it the initial centroids.
    distinct_frames = frames[np.sort(first_indices)]
    counts = counts[first_indices.argsort()]
    cluster_count = min(codeword_count, len(distinct_frames))
    kmeans = fit_kmeans(distinct_frames, cluster_count, seed, counts, init="random", n_init=1, max_iter=20)
    return np.resize(kmeans.cluster_centers_, (codeword_count, frames.shape[1]))


def compute_distance_coefficients(codebooks: Array) -> Array:
    """Return coefficients [..., K, D + 2] for `codebooks` [..., K, D].

    Their product with [x, 1, ‖x‖²] is the squared distance from a frame x to each codeword.
    """
    squared_norms = np.square(codebooks).sum(-1, keepdims=True)
    return np.concatenate([-2 * codebooks, squared_norms, np.ones_like(squared_norms)], axis=-1)


def compute_distortions(coefficients: Array, frames: Array) -> Array:
    """Return the mean distance [codebooks] from `frames` [T, D] to the nearest codeword of each codebook.

    `coefficients` [codebooks, K, D + 2] comes from `compute_distance_coefficients`.
    """
    codebook_count, codeword_count, term_count = coefficients.shape
    totals = np.zeros(codebook_count)
    for frame_block in make_batch_slices(len(frames), FRAME_BATCH_SIZE):
        block_frames = frames[frame_block]
        ones = np.ones(len(block_frames), np.float32)
        terms = np.column_stack([block_frames, ones, np.square(block_frames).sum(1)])
        codebook_batch_size = max(CPU_CACHE_ELEMENTS // (codeword_count * len(terms)), 1)
        for codebook_block in make_batch_slices(codebook_count, codebook_batch_size):
            squared_distances = coefficients[codebook_block].reshape(-1, term_count) @ terms.T
            nearest = squared_distances.reshape(-1, codeword_count, len(terms)).min(1)
            totals[codebook_block] += np.sqrt(np.maximum(nearest, 0)).sum(1)
    return totals / len(frames)
