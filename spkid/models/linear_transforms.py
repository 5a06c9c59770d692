"""Linear transforms estimated from embeddings: PCA, whitening, LDA and NAP.

`embeddings` is a matrix [N, D], and `speaker_rows` has the row indices of each speaker.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, count_even_blocks, make_batch_slices
from spkid.parallel import map_in_threads

MAX_EXACT_PCA_ROWS = 600
MAX_COVARIANCE_PCA_DIM = 2400
SKETCH_OVERSAMPLING = 32
"""The directions that a randomized sketch keeps beyond the requested rank."""
MIN_EIGENVALUE = 1e-20
MIN_SHRINKAGE = 1e-6
SCATTER_BLOCK_SIZE = 1024
MAX_BLOCK_COLUMNS = 1024


class SpeakerStatistics(NamedTuple):
    """The float64 sufficient statistics of labelled embeddings, for PCA, LDA, WCCN, NAP and PLDA."""

    utterance_counts: Array
    """[speakers]"""
    speaker_means: Array
    """[speakers, D]"""
    within_scatter: Array
    """The sum [D, D] of the outer products of each embedding's deviation from its speaker's mean."""

    @classmethod
    def from_embeddings(cls, embeddings: Array, speaker_rows: list[Array]) -> SpeakerStatistics:
        """Return the statistics of embeddings that are in memory."""
        deviations = subtract_class_means(embeddings, speaker_rows)
        within_scatter = np.zeros((embeddings.shape[1],) * 2)
        for rows in make_batch_slices(len(deviations), SCATTER_BLOCK_SIZE):
            block = deviations[rows].astype(np.float64)
            within_scatter += block.T @ block
        return cls(
            utterance_counts=np.array([len(rows) for rows in speaker_rows]),
            speaker_means=compute_class_means(embeddings, speaker_rows).astype(np.float64),
            within_scatter=within_scatter,
        )

    @property
    def dim(self) -> int:
        return len(self.within_scatter)

    @property
    def mean(self) -> Array:
        """The mean [D] of all the embeddings."""
        return self.utterance_counts @ self.speaker_means / self.utterance_counts.sum()

    @property
    def within_covariance(self) -> Array:
        """[D, D], over the speakers who have more than one embedding."""
        return self.within_scatter / max(self.utterance_counts[self.utterance_counts > 1].sum(), 1)

    @property
    def total_covariance(self) -> Array:
        """[D, D]"""
        within = self.within_scatter / self.utterance_counts.sum()
        return within + self.compute_between_covariance(weight_by_size=True)

    def compute_between_covariance(self, weight_by_size: bool = False) -> Array:
        """Return the covariance [D, D] of the speakers' means. `weight_by_size` counts each per utterance."""
        weights = self.utterance_counts if weight_by_size else np.ones(len(self.utterance_counts))
        weights = weights / weights.sum()
        deviations = self.speaker_means - weights @ self.speaker_means
        return deviations.T @ (deviations * weights[:, None])

    def apply_transform(self, matrix: Array) -> SpeakerStatistics:
        """Return the statistics of `embeddings @ matrix`."""
        within_scatter = matrix.T @ self.within_scatter @ matrix
        return SpeakerStatistics(self.utterance_counts, self.speaker_means @ matrix, within_scatter)


def make_column_blocks(column_count: int) -> list[slice]:
    """Divide a wide matrix among threads: into an even number of nearly equal blocks, if not just one."""
    block_count = count_even_blocks(column_count, MAX_BLOCK_COLUMNS)
    return make_batch_slices(column_count, -(-column_count // block_count))


def map_column_blocks[R](function: Callable[[Array], R], matrix: Array) -> Iterator[R]:
    """Yield `function(block)` for a view of each block of the columns of `matrix`, computed in parallel."""
    return map_in_threads(function, [matrix[:, columns] for columns in make_column_blocks(matrix.shape[1])])


def multiply_in_blocks(left: Array, right: Array) -> Array:
    """Return `left @ right`, computed in parallel over the columns of `right`."""
    product = np.empty((len(left), right.shape[1]), np.result_type(left, right))

    def multiply_block(columns: slice) -> None:
        np.matmul(left, right[:, columns], out=product[:, columns])

    list(map_in_threads(multiply_block, make_column_blocks(right.shape[1])))
    return product


def compute_column_means(matrix: Array) -> Array:
    """Return `matrix.mean(0)`, computed in parallel."""
    return np.concatenate(list(map_column_blocks(partial(np.mean, axis=0), matrix)))


def subtract_column_means(matrix: Array) -> Array:
    """Center `matrix` [N, D] in place, in parallel, and return its former mean [D]."""

    def center_block(block: Array) -> Array:
        mean = block.mean(0)
        block -= mean
        return mean

    return np.concatenate(list(map_column_blocks(center_block, matrix)))


def _multiply_by_gram_matrix(basis: Array, matrix: Array) -> Array:
    return matrix @ (basis @ matrix).T


def compute_covariance_axes(covariance: Array, rank: int) -> tuple[Array, Array]:
    """Return the leading eigenvectors [rank, D] of `covariance` [D, D], and their eigenvalues [rank]."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors.T[::-1][:rank], np.maximum(eigenvalues[::-1][:rank], MIN_EIGENVALUE)


def compute_principal_axes(
    centered: Array, rank: int, seed: int, iteration_count: int = 2
) -> tuple[Array, Array]:
    """Return the leading principal axes [rank, D] of `centered` [N, D], and the variance along each [rank].

    A large matrix is first reduced by `iteration_count` subspace iterations. Unlike a general randomized SVD,
    this orthogonalizes only on the short side, so nearly all the work is matrix products.
    """
    row_count, dim = centered.shape
    if dim <= min(row_count, MAX_COVARIANCE_PCA_DIM):
        axes, eigenvalues = compute_covariance_axes((centered.T @ centered).astype(np.float64), rank)
        return axes.astype(centered.dtype), eigenvalues / row_count

    sketch_size = rank + SKETCH_OVERSAMPLING
    if row_count > max(MAX_EXACT_PCA_ROWS, 2 * sketch_size):
        rng = np.random.default_rng(seed)
        basis = rng.standard_normal((sketch_size, row_count), centered.dtype)
        for _ in range(iteration_count):
            basis = np.linalg.qr(
                sum(map_column_blocks(partial(_multiply_by_gram_matrix, basis), centered))
            ).Q.T
        centered = multiply_in_blocks(basis, centered)

    # The axes are combinations of the rows, with coefficients from the eigenvectors of the Gram matrix.
    gram_matrix = sum(map_column_blocks(lambda block: block @ block.T, centered), np.zeros(1))
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix)
    eigenvalues = np.maximum(eigenvalues[::-1][:rank], MIN_EIGENVALUE)
    is_above_rounding_error = eigenvalues > 1e-6 * eigenvalues[0]
    scales = np.where(is_above_rounding_error, eigenvalues**-0.5, 0)
    coefficients = (eigenvectors.T[::-1][:rank] * scales[:, None]).astype(centered.dtype)
    return multiply_in_blocks(coefficients, centered), eigenvalues / row_count


def compute_class_means(embeddings: Array, speaker_rows: list[Array]) -> Array:
    """Return each speaker's mean embedding [speakers, D]."""
    return np.stack([embeddings[rows].mean(0) for rows in speaker_rows])


def subtract_class_means(embeddings: Array, speaker_rows: list[Array], in_place: bool = False) -> Array:
    """Return each embedding minus its speaker's mean, omitting the speakers with a single embedding.

    `in_place` overwrites `embeddings`, which must then be in the order of `speaker_rows`.
    """
    speaker_rows = [rows for rows in speaker_rows if len(rows) > 1]
    buffer = embeddings if in_place else np.empty_like(embeddings)

    def subtract_block(columns: slice) -> None:
        start = 0
        for rows in speaker_rows:
            values = embeddings[rows, columns]
            np.subtract(values, values.mean(0), out=buffer[start : start + len(rows), columns])
            start += len(rows)

    list(map_in_threads(subtract_block, make_column_blocks(embeddings.shape[1])))
    return buffer[: sum(map(len, speaker_rows))]


def shrink_covariance(covariance: Array, shrinkage: float) -> Array:
    """Interpolate `covariance` [D, D] toward the multiple of the identity that has the same trace.

    `shrinkage` is the identity's weight, from 0 to 1. Even at 0 the result is invertible.
    """
    mean_variance = np.trace(covariance) / len(covariance) or 1.0
    identity_weight = max(shrinkage, MIN_SHRINKAGE) * mean_variance
    return (1 - shrinkage) * covariance + identity_weight * np.eye(len(covariance))


def estimate_covariance(centered: Array, shrinkage: float = 0) -> Array:
    """Return the float64 covariance [D, D] of `centered` [N, D], after `shrink_covariance`."""
    return shrink_covariance((centered.T @ centered).astype(np.float64) / max(len(centered), 1), shrinkage)


def compute_whitening_matrix(covariance: Array) -> Array:
    """Return W [D, D] such that Wᵀ `covariance` W = I."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors / np.sqrt(eigenvalues)


def diagonalize_jointly(within: Array, between: Array) -> tuple[Array, Array]:
    """Return W [D, D] and descending λ [D] such that Wᵀ `within` W = I and Wᵀ `between` W = diag(λ)."""
    whitening = compute_whitening_matrix(within)
    eigenvalues, eigenvectors = np.linalg.eigh(whitening.T @ between @ whitening)
    return whitening @ eigenvectors[:, ::-1], np.maximum(eigenvalues[::-1], 0)


def fit_lda(
    statistics: SpeakerStatistics, rank: int, shrinkage: float, weight_by_size: bool = False
) -> Array:
    """Return the LDA projection [D, rank].

    `shrinkage` regularizes the within-speaker covariance. In the between-speaker covariance each speaker
    counts once or, with `weight_by_size`, once for each utterance.
    """
    within = shrink_covariance(statistics.within_covariance, shrinkage)
    between = shrink_covariance(statistics.compute_between_covariance(weight_by_size), 0)
    transform, _ = diagonalize_jointly(within, between)
    return transform[:, :rank]


def apply_nap(embeddings: Array, axes: Array, strengths: Array) -> Array:
    """Apply nuisance attribute projection to `embeddings` in place, and return them.

    `strengths` [rank] is the fraction that is removed along each of the `axes` [rank, D].
    """
    embeddings -= (embeddings @ axes.T * strengths) @ axes
    return embeddings
