"""Maximum likelihood linear regression (MLLR) of the means (Leggetter and Woodland, 1995).

A transform [D, 1 + D] adds `transform @ [1, μ]` to a mean μ, so a zero matrix is the identity. The G
Gaussians are a UBM's components or an HMM's states × mixtures. Baum-Welch statistics are `counts` [rows, G]
and `sums` [rows, G, D].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Annotated, Literal

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.data import Data
from spkid.core.method import NoSettings, Vector
from spkid.core.settings import Section, Size, doc, fit_size
from spkid.features.settings import FeatureSettings
from spkid.models.gmm.adaptation import AdaptSettings, MeanAdaptation, map_adapt_means
from spkid.models.gmm.kmeans import fit_kmeans
from spkid.models.gmm.symmetric import pack_symmetric, unpack_symmetric
from spkid.models.gmm.ubm import Ubm

MIN_FRAMES_PER_UNKNOWN = 3
"""A transform whose rows have n unknowns each needs n times this many frames."""


def assign_regression_classes(means: Array, variances: Array, class_count: int, seed: int) -> Array:
    """Return each Gaussian's regression class [G], by k-means on `means` [G, D] scaled by `variances`."""
    if class_count == 1:
        return np.zeros(len(means), np.int64)
    return fit_kmeans(means / np.sqrt(variances.mean(0)), class_count, seed, n_init=3).labels_


@dataclass(frozen=True)
class MllrEstimator:
    """Estimates and applies the MLLR transforms of a fixed set of Gaussians."""

    means: Array
    """The unadapted means [G, D]."""
    variances: Array
    """[G, D]"""
    classes: Array
    """Each Gaussian's regression class [G]."""
    block_count: int = 1
    """The diagonal blocks of a transform: 1 for a full matrix, and D for a diagonal one."""
    prior_counts: Array | float = 0.0
    """Pseudo-counts [G] at the unadapted means, which shrink a transform toward the identity."""

    @property
    def feature_dim(self) -> int:
        return self.means.shape[1]

    @property
    def class_count(self) -> int:
        return int(self.classes.max()) + 1

    @property
    def parameter_mask(self) -> Array:
        """The elements [D, 1 + D] of a transform that can be nonzero."""
        block_sizes = [len(block) for block in np.array_split(np.arange(self.feature_dim), self.block_count)]
        block_indices = np.repeat(np.arange(self.block_count), block_sizes)
        return np.column_stack([np.ones(self.feature_dim, bool), block_indices[:, None] == block_indices])

    def estimate_transforms(self, counts: Array, sums: Array) -> Array:
        """Return each row's transforms [rows, classes, D, 1 + D].

        A class with too few frames backs off to the global transform, then to a global diagonal transform,
        and then to the identity.
        """
        dim = self.feature_dim
        centered_sums = sums - counts[..., None] * self.means.astype(np.float32)
        transforms = np.zeros((len(counts), self.class_count, dim, 1 + dim), np.float32)
        is_pending = np.ones((len(counts), self.class_count), bool)
        for gaussians, class_mask, block_count in self._iterate_backoff_levels():
            min_frames = MIN_FRAMES_PER_UNKNOWN * (1 + ceil(dim / block_count))
            has_enough_frames = counts[:, gaussians].sum(1) >= min_frames
            update_mask = is_pending & class_mask & has_enough_frames[:, None]
            rows = np.flatnonzero(update_mask.any(1))
            if len(rows):
                estimates = self._solve_regression(gaussians, block_count, counts[rows], centered_sums[rows])
                row_mask = update_mask[rows, :, None, None]
                transforms[rows] = np.where(row_mask, estimates[:, None], transforms[rows])
                is_pending &= ~update_mask
        return transforms

    def apply_transforms(self, transforms: Array) -> Array:
        """Return the adapted means [rows, G, D] for `transforms` [rows, classes, D, 1 + D]."""
        extended_means = np.column_stack([np.ones(len(self.means)), self.means]).astype(np.float32)
        offsets = np.empty((len(transforms), *self.means.shape), np.float32)
        for class_index in range(transforms.shape[1]):
            is_member = self.classes == class_index
            offsets[:, is_member] = extended_means[is_member] @ transforms[:, class_index].mT
        return offsets + extended_means[:, 1:]

    def adapt_means(self, counts: Array, sums: Array) -> Array:
        """Estimate each row's transforms, and return its adapted means [rows, G, D]."""
        return self.apply_transforms(self.estimate_transforms(counts, sums))

    def _iterate_backoff_levels(self) -> Iterator[tuple[Array, Array, int]]:
        """Yield each level's Gaussians, a mask of the classes that it applies to, and its block count."""
        class_indices = np.arange(self.class_count)
        for class_index in class_indices:
            yield np.flatnonzero(self.classes == class_index), class_indices == class_index, self.block_count
        for block_count in (self.block_count, self.feature_dim):
            yield np.arange(len(self.means)), np.ones(self.class_count, bool), block_count

    def _solve_regression(
        self, gaussians: Array, block_count: int, counts: Array, centered_sums: Array
    ) -> Array:
        """Return a transform for each row. Each output dimension is a weighted least-squares problem."""
        dim = self.feature_dim
        counts = (counts + self.prior_counts)[:, gaussians].astype(np.float32)
        precisions = (1 / self.variances[gaussians]).astype(np.float32)
        residuals = (centered_sums[:, gaussians] * precisions).swapaxes(1, 2)
        transforms = np.zeros((len(counts), dim, 1 + dim), np.float32)
        for block in np.array_split(np.arange(dim), block_count):
            block_means = self.means[gaussians][:, block]
            inputs = np.column_stack([np.ones(len(gaussians)), block_means]).astype(np.float32)
            weights = (counts[:, None] * precisions.T[block]).reshape(-1, len(gaussians))
            normal_matrices = unpack_symmetric(weights @ pack_symmetric(inputs[:, :, None] * inputs[:, None]))
            diagonals = np.einsum("...ii->...i", normal_matrices)  # A view: this adds a small ridge.
            diagonals *= 1 + 1e-5
            diagonals += 1e-9
            right_sides = residuals[:, block].reshape(len(normal_matrices), -1) @ inputs
            solutions = np.linalg.solve(normal_matrices, right_sides[:, :, None])
            columns = np.r_[0, 1 + block]
            transforms[:, block[:, None], columns] = solutions.reshape(len(counts), len(block), -1)
        return transforms


class MllrSettings(Section, frozen=True):
    """MLLR: affine transforms of the UBM's means. Short speech backs off to one class, then to a diagonal."""

    classes: Annotated[Size, doc("Regression classes, each with a transform.", ge=1, le=256)] = "up to 1"
    shape: Annotated[
        Literal["full", "block", "diagonal"],
        doc("Matrix structure. `block` has a diagonal block each for the cepstra, their Δ and their ΔΔ."),
    ] = "block"
    prior: Annotated[
        float, doc("Pseudo-counts, in frames, that shrink a transform toward the identity.", ge=0)
    ] = 500.0


class MllrAdaptation(MeanAdaptation):
    """MLLR, with regression classes from k-means on the UBM's means."""

    name = "mllr"
    Settings = MllrSettings
    learns = "classes"
    uses = (Ubm,)

    def train(self, data: Data) -> Arrays:
        ubm = self.part(Ubm).gmm
        reason = f"the UBM has {ubm.component_count} Gaussians"
        class_count = fit_size(self.settings.classes, ubm.component_count, "mllr.classes", reason)
        classes = assign_regression_classes(ubm.means, ubm.diagonal_variances, class_count, self.seed)
        return {"classes": classes}

    @cached_property
    def estimator(self) -> MllrEstimator:
        ubm = self.part(Ubm).gmm
        delta_order = self.config[FeatureSettings].deltas
        block_counts = {"full": 1, "block": 1 + delta_order, "diagonal": ubm.feature_dim}
        return MllrEstimator(
            ubm.means,
            ubm.diagonal_variances,
            self.params["classes"],
            block_count=block_counts[self.settings.shape],
            prior_counts=self.settings.prior * ubm.weights,
        )

    def adapt_means(self, statistics: Batch) -> Array:
        return self.estimator.adapt_means(statistics["counts"], statistics["sums"])


class MllrMapAdaptation(MeanAdaptation):
    """MAP, with the MLLR means as the prior."""

    name = "mllr-map"
    uses = (MllrAdaptation,)

    def adapt_means(self, statistics: Batch) -> Array:
        prior_means = self.part(MllrAdaptation).adapt_means(statistics)
        relevance = self.config[AdaptSettings].relevance
        return map_adapt_means(prior_means, statistics["counts"], statistics["sums"], relevance)


class MllrTransformExtractor(Vector[NoSettings]):
    """Uses the free parameters of an utterance's MLLR transforms as its embedding."""

    name = "mllr-transform"
    is_supervector = True
    reads = ("counts", "sums")
    uses = (MllrAdaptation,)

    def apply(self, batch: Batch) -> Arrays:
        estimator = self.part(MllrAdaptation).estimator
        transforms = estimator.estimate_transforms(batch["counts"], batch["sums"])
        return {"raw": transforms[:, :, estimator.parameter_mask].reshape(len(transforms), -1)}
