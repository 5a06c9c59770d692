"""The Gaussian mixture model, with its likelihoods and Baum-Welch statistics as two matrix products.

A component's log-density is linear in the terms [1, x, x²] of a frame x (`expand_frames`). The first product,
terms × coefficients, gives all the log-densities. The second, posteriors × terms, gives all the statistics.
The statistics use only array functions that NumPy and PyTorch share, so they run on either device.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import ceil, log
from typing import NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from spkid.arrays import Array, Arrays, Batch, make_batch_slices
from spkid.device import CPU, Device, DeviceArray, download_array, get_namespace
from spkid.models.gmm.symmetric import unpack_symmetric
from spkid.ragged_offsets import RaggedOffsets

CPU_CACHE_ELEMENTS = 1 << 18
"""The size of a float32 matrix that fits the CPU's cache."""
MIN_BLOCK_FRAMES = 256
MIN_LOG_POSTERIOR = -60 * log(2)
"""Clamping to this keeps denormal numbers, which are slow, out of the products."""
MIN_WEIGHT = 1e-30


class BaumWelchStatistics(TypedDict):
    """Posterior-weighted sums over frames, for each component."""

    counts: Array
    """Zeroth order [C]: the occupancy, in frames."""
    sums: Array
    """First order [C, D]."""
    squares: NotRequired[Array]
    """Second order, in the shape of the mixture's variances."""
    log_likelihood: NotRequired[Array]
    """The total over the frames, as a scalar."""


class _BlockPosteriors(NamedTuple):
    """Two factors whose product is the moments [C, terms] of a block of frames."""

    unnormalized_posteriors: DeviceArray
    """[C, T]"""
    normalized_terms: DeviceArray
    """[T, terms]"""
    log_likelihoods: DeviceArray
    """[T]"""


@dataclass(frozen=True)
class Gmm:
    """A Gaussian mixture with diagonal or full covariances."""

    weights: Array
    """[C]"""
    means: Array
    """[C, D]"""
    variances: Array
    """[C, D] if diagonal, or [C, D, D] if full."""

    @classmethod
    def from_arrays(cls, arrays: Batch) -> Gmm:
        """Read the arrays that `to_arrays` names, and ignore any others."""
        return cls(arrays["weights"], arrays["means"], arrays["variances"])

    def to_arrays(self) -> Arrays:
        """Return the parameters under the names that archives use."""
        return {"weights": self.weights, "means": self.means, "variances": self.variances}

    @property
    def component_count(self) -> int:
        return len(self.weights)

    @property
    def feature_dim(self) -> int:
        return self.means.shape[1]

    @property
    def has_full_covariance(self) -> bool:
        return self.variances.ndim == 3

    @property
    def diagonal_variances(self) -> Array:
        """The variances [C, D], for either covariance type."""
        return np.einsum("cdd->cd", self.variances) if self.has_full_covariance else self.variances

    @cached_property
    def coefficients(self) -> Array:
        """The float32 matrix [terms, C] whose product with `expand_frames` is log(weight × density)."""
        means = self.means.astype(np.float64)
        variances = self.variances.astype(np.float64)
        if self.has_full_covariance:
            precisions = np.linalg.inv(variances)
            linear = np.einsum("cde,ce->cd", precisions, means)
            rows, columns = np.triu_indices(self.feature_dim)
            quadratic = precisions[:, rows, columns] * np.where(rows == columns, -0.5, -1)
            log_determinants = np.linalg.slogdet(variances).logabsdet
        else:
            linear = means / variances
            quadratic = -0.5 / variances
            log_determinants = np.log(variances).sum(1)
        constant = -0.5 * (self.feature_dim * np.log(2 * np.pi) + log_determinants + (linear * means).sum(1))
        constant += np.log(np.maximum(self.weights, MIN_WEIGHT))
        return np.column_stack([constant, linear, quadratic]).T.astype(np.float32, order="C")

    def make_frame_blocks(self, frame_count: int, device: Device = CPU) -> list[slice]:
        """Divide `frame_count` frames into nearly equal blocks whose likelihoods fit the CPU's cache.

        A GPU's blocks are `batch_size` times as large.
        """
        if not frame_count:
            return []
        block_elements = CPU_CACHE_ELEMENTS * device.batch_size
        max_block_size = max(block_elements // max(self.coefficients.shape), MIN_BLOCK_FRAMES)
        block_count = ceil(frame_count / max_block_size)
        return make_batch_slices(frame_count, ceil(frame_count / block_count))

    def compute_log_joint(self, frames: Array) -> Array:
        """Return log(weight × density) [T, C]. `frames` [T, D] is not divided into blocks."""
        return expand_frames(frames, self.has_full_covariance) @ self.coefficients

    def compute_log_likelihoods(self, frames: Array) -> Array:
        """Return the log-likelihood [T] of each of `frames` [T, D]."""
        blocks = self.make_frame_blocks(len(frames))
        return np.concatenate([log_sum_exp(self.compute_log_joint(frames[block])) for block in blocks])

    def accumulate_statistics(
        self, frames: Array, second_order: bool = False, device: Device = CPU
    ) -> BaumWelchStatistics:
        """Return the float64 statistics and the total log-likelihood of `frames` [T, D]."""
        moments, log_likelihood = device.run_batches(partial(self._sum_moments, frames, second_order, device))
        statistics = split_moments(moments, self.feature_dim, self.has_full_covariance)
        statistics["log_likelihood"] = np.array(log_likelihood)
        return statistics

    def accumulate_utterance_statistics(
        self, utterances: Sequence[Array] | Array, second_order: bool = False, device: Device = CPU
    ) -> Arrays:
        """Return the float32 columns `counts`, `sums` and optionally `squares`, with a row per utterance.

        Each of `utterances` is a matrix [T, D]. Short ones share a block of frames.
        """
        return device.run_batches(partial(self._sum_utterance_moments, utterances, second_order, device))

    def _sum_moments(self, frames: Array, second_order: bool, device: Device) -> tuple[Array, float]:
        xp = device.xp
        coefficients = device.upload_array(self.coefficients)
        shape = self.component_count, self._count_moment_terms(second_order)
        moments = xp.zeros(shape, dtype=xp.float64, device=device.name)
        log_likelihood = 0.0
        for block in self.make_frame_blocks(len(frames), device):
            posteriors, terms, log_likelihoods = self._compute_posteriors(
                device.upload_array(frames[block]), coefficients, second_order
            )
            moments += posteriors @ terms
            log_likelihood += float(log_likelihoods.sum(dtype=xp.float64))
        return download_array(moments), log_likelihood

    def _sum_utterance_moments(
        self, utterances: Sequence[Array] | Array, second_order: bool, device: Device
    ) -> Arrays:
        xp = device.xp
        coefficients = device.upload_array(self.coefficients)
        shape = len(utterances), self.component_count, self._count_moment_terms(second_order)
        moments = xp.empty(shape, dtype=xp.float32, device=device.name)
        offsets = RaggedOffsets.from_arrays(utterances)
        starts = offsets.starts.tolist()
        ends = offsets.ends.tolist()
        for block in self.make_frame_blocks(ends[-1], device):
            rows = range(bisect_right(ends, block.start), bisect_left(starts, block.stop))
            segments = [
                utterances[row][max(block.start - starts[row], 0) : block.stop - starts[row]] for row in rows
            ]
            frames = device.upload_array(np.concatenate(segments))
            posteriors, terms, _ = self._compute_posteriors(frames, coefficients, second_order)
            for row in rows:
                segment = slice(max(starts[row] - block.start, 0), ends[row] - block.start)
                continues_previous_block = starts[row] < block.start
                if continues_previous_block:
                    moments[row] += posteriors[:, segment] @ terms[segment]
                else:
                    xp.matmul(posteriors[:, segment], terms[segment], out=moments[row])
        columns = cast(Arrays, split_moments(moments, self.feature_dim, self.has_full_covariance))
        return {name: np.ascontiguousarray(download_array(column)) for name, column in columns.items()}

    def _count_moment_terms(self, second_order: bool) -> int:
        return len(self.coefficients) if second_order else 1 + self.feature_dim

    def _compute_posteriors(
        self, frames: DeviceArray, coefficients: DeviceArray, second_order: bool
    ) -> _BlockPosteriors:
        xp = get_namespace(frames)
        terms = expand_frames(frames, self.has_full_covariance)
        joint = terms @ coefficients
        # NumPy's argmax is three times faster than its max.
        maxima = joint[xp.arange(len(joint), device=joint.device), joint.argmax(1)]
        joint -= maxima[:, None]
        xp.exp(xp.clip(joint, MIN_LOG_POSTERIOR, 0, out=joint), out=joint)
        totals = joint @ xp.ones(joint.shape[1], dtype=xp.float32, device=joint.device)
        # The terms have fewer columns than the posteriors, so it is cheaper to normalize them.
        normalized_terms = terms[:, : self._count_moment_terms(second_order)] / totals[:, None]
        return _BlockPosteriors(joint.T, normalized_terms, maxima + xp.log(totals))


def expand_frames(frames: DeviceArray, full_covariance: bool) -> DeviceArray:
    """Return the float32 terms [1, x, x²] of each frame x of `frames` [T, D], as a matrix [T, terms].

    With `full_covariance`, x² is the upper triangle of the outer product.
    """
    xp = get_namespace(frames)
    frame_count, dim = frames.shape
    quadratic_count = dim * (dim + 1) // 2 if full_covariance else dim
    terms = xp.empty((frame_count, 1 + dim + quadratic_count), dtype=xp.float32, device=frames.device)
    terms[:, 0] = 1
    terms[:, 1 : 1 + dim] = frames
    if not full_covariance:
        terms[:, 1 + dim :] = xp.square(frames)
        return terms
    start = 1 + dim
    for row in range(dim):
        xp.multiply(frames[:, row : row + 1], frames[:, row:], out=terms[:, start : start + dim - row])
        start += dim - row
    return terms


def split_moments(moments: Array, feature_dim: int, full_covariance: bool) -> BaumWelchStatistics:
    """Split `moments` [..., C, terms], the posterior-weighted sums of `expand_frames`, by their order.

    The result has `squares` only if `moments` includes the quadratic terms.
    """
    statistics = BaumWelchStatistics(counts=moments[..., 0], sums=moments[..., 1 : 1 + feature_dim])
    if moments.shape[-1] > 1 + feature_dim:
        squares = moments[..., 1 + feature_dim :]
        statistics["squares"] = unpack_symmetric(squares) if full_covariance else squares
    return statistics


def log_sum_exp(values: Array, axis: int = -1) -> Array:
    """Compute log(sum(exp(values))) along `axis`, without overflow or denormal numbers."""
    maxima = values.max(axis, keepdims=True)
    shifted = values - maxima
    np.exp(shifted.clip(MIN_LOG_POSTERIOR, 0, out=shifted), out=shifted)
    return np.log(shifted.sum(axis)) + maxima.squeeze(axis)
