"""Maximum-likelihood training of Gaussian mixtures by EM.

`frames` is a matrix [T, D], and `variance_floor` [D] comes from `compute_variance_floor`.
"""

import warnings
from typing import cast

import numpy as np

from spkid.arrays import Array, Arrays, make_batch_slices
from spkid.device import CPU, Device
from spkid.models.gmm.kmeans import fit_kmeans
from spkid.models.gmm.mixture import BaumWelchStatistics, Gmm
from spkid.parallel import map_in_threads, sum_arrays

FRAME_BATCH_SIZE = 8192
MIN_FRAMES_PER_GAUSSIAN = 20
"""Limits the size of a mixture to what its data supports."""
MIN_OCCUPANCY = 2.0
"""A component with a smaller count, in frames, is replaced."""
MIN_VARIANCE = 1e-6
SPLIT_PERTURBATION = 0.2
"""The offset of a split component's two means from the original, in standard deviations."""
MIN_SAMPLE_GAUSSIANS = 16
"""A smaller mixture is trained on as many frames as one of this size."""


def count_supported_gaussians(frame_count: int) -> int:
    """Return the size of the largest diagonal mixture that `frame_count` frames support."""
    return max(frame_count // MIN_FRAMES_PER_GAUSSIAN, 1)


def compute_variance_floor(frames: Array, ratio: float) -> Array:
    """Return `ratio` times each feature's variance [D], and at least what float32 likelihoods need."""
    rounding_error = 1e-5 * np.square(frames.mean(0, dtype=np.float64))
    return np.maximum(ratio * frames.var(0, dtype=np.float64), rounding_error + MIN_VARIANCE)


def apply_variance_floor(variances: Array, variance_floor: Array) -> Array:
    """Return variances [C, D], or covariances [C, D, D], that reach the floor in every direction."""
    if variances.ndim == 2:
        return np.maximum(variances, variance_floor)
    scale = np.sqrt(np.outer(variance_floor, variance_floor))
    eigenvalues, eigenvectors = np.linalg.eigh(variances / scale)
    return (eigenvectors * np.maximum(eigenvalues, 1)[:, None]) @ eigenvectors.swapaxes(1, 2) * scale


def compute_outer_squares(means: Array, full_covariance: bool) -> Array:
    """Return the outer product [..., D, D] of each mean with itself, or else only its diagonal [..., D]."""
    return means[..., :, None] * means[..., None, :] if full_covariance else np.square(means)


def run_e_step(gmm: Gmm, frames: Array, device: Device = CPU) -> BaumWelchStatistics:
    """Accumulate the statistics of `frames` up to the second order, on several threads."""

    def accumulate_block(block: slice) -> Arrays:
        return cast(Arrays, gmm.accumulate_statistics(frames[block], second_order=True, device=device))

    blocks = make_batch_slices(len(frames), FRAME_BATCH_SIZE * device.batch_size)
    return cast(BaumWelchStatistics, sum_arrays(map_in_threads(accumulate_block, blocks)))


def run_m_step(statistics: BaumWelchStatistics, variance_floor: Array) -> Gmm:
    """Return the maximum-likelihood mixture for second-order `statistics`.

    Components below `MIN_OCCUPANCY` are replaced by splitting those with the largest weights.
    """
    counts = statistics["counts"]
    is_occupied = counts >= min(MIN_OCCUPANCY, counts.max())
    counts = counts[is_occupied]
    squares = statistics["squares"][is_occupied]
    means = statistics["sums"][is_occupied] / counts[:, None]
    variances = (squares.T / counts).T - compute_outer_squares(means, full_covariance=squares.ndim == 3)
    gmm = Gmm(counts / counts.sum(), means, apply_variance_floor(variances, variance_floor))
    return split_components(gmm, len(is_occupied))


def split_components(gmm: Gmm, component_count: int) -> Gmm:
    """Split the components with the largest weights until there are `component_count`."""
    while gmm.component_count < component_count:
        parents = np.argsort(-gmm.weights, kind="stable")[: component_count - gmm.component_count]
        signs = np.random.default_rng(gmm.component_count).choice([-1, 1], gmm.means[parents].shape)
        offsets = SPLIT_PERTURBATION * signs * np.sqrt(gmm.diagonal_variances[parents])
        weights = gmm.weights.copy()
        weights[parents] /= 2
        means = gmm.means.copy()
        means[parents] -= offsets
        gmm = Gmm(
            np.concatenate([weights, weights[parents]]),
            np.concatenate([means, gmm.means[parents] + offsets]),
            np.concatenate([gmm.variances, gmm.variances[parents]]),
        )
    return gmm


def run_em(gmm: Gmm, frames: Array, variance_floor: Array, iteration_count: int, device: Device = CPU) -> Gmm:
    """Return the mixture after `iteration_count` EM iterations that start from `gmm`."""
    for _ in range(iteration_count):
        gmm = run_m_step(run_e_step(gmm, frames, device), variance_floor)
    return gmm


def fit_single_gaussian(frames: Array, variance_floor: Array) -> Gmm:
    """Return the diagonal mixture of one component that has the mean and variance of `frames`."""
    variances = apply_variance_floor(frames.var(0, dtype=np.float64)[None], variance_floor)
    return Gmm(np.ones(1), frames.mean(0, dtype=np.float64)[None], variances)


def train_by_splitting(
    frames: Array,
    component_count: int,
    variance_floor: Array,
    iteration_count: int,
    frames_per_gaussian: int,
    device: Device = CPU,
) -> Gmm:
    """Train a diagonal mixture by binary splitting, with `iteration_count` EM iterations after each split.

    Each size uses only the first `frames_per_gaussian` frames for each component, so shuffle `frames` first.
    """
    gmm = fit_single_gaussian(frames, variance_floor)
    while gmm.component_count < component_count:
        gmm = split_components(gmm, min(2 * gmm.component_count, component_count))
        frame_count = max(gmm.component_count, MIN_SAMPLE_GAUSSIANS) * frames_per_gaussian
        gmm = run_em(gmm, frames[:frame_count], variance_floor, iteration_count, device)
    return gmm


def initialize_by_kmeans(frames: Array, component_count: int, variance_floor: Array, seed: int) -> Gmm:
    """Return a diagonal mixture with one component for each k-means cluster of the variance-scaled frames."""
    # Repeated frames leave clusters empty. scikit-learn warns, and the M step replaces them.
    with warnings.catch_warnings(action="ignore"):
        scaled_frames = frames / np.sqrt(variance_floor, dtype=np.float32)
        kmeans = fit_kmeans(scaled_frames, component_count, seed, init="random", n_init=1, max_iter=20)
    sums, squares = np.zeros((2, component_count, frames.shape[1]))
    np.add.at(sums, kmeans.labels_, frames)
    np.add.at(squares, kmeans.labels_, np.square(frames, dtype=np.float64))
    counts = np.bincount(kmeans.labels_, minlength=component_count)
    return run_m_step(BaumWelchStatistics(counts=counts, sums=sums, squares=squares), variance_floor)


def convert_to_full_covariance(gmm: Gmm) -> Gmm:
    """Return the density of a diagonal mixture with its variances as matrices [C, D, D]."""
    return Gmm(gmm.weights, gmm.means, gmm.variances[:, :, None] * np.eye(gmm.feature_dim))
