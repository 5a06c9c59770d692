"""The generalized linear discriminant sequence (GLDS) kernel: the mean polynomial expansion of the frames."""

from functools import cache
from itertools import combinations_with_replacement
from math import comb
from typing import Annotated

import numpy as np

from spkid.arrays import Array, Arrays, Batch, make_batch_slices
from spkid.core.data import Data
from spkid.core.method import Vector
from spkid.core.sampling import sample_frames
from spkid.core.settings import Section, Size, doc, fit_size
from spkid.models.frame_level.standardization import FrameStandardizer

FRAME_BATCH_SIZE = 1024
MAX_MONOMIALS = 25_000
MAX_BACKGROUND_FRAMES = 50_000


def count_monomials(input_dim: int, degree: int) -> int:
    """Return the number of monomials of `input_dim` variables up to `degree`, including the constant."""
    return comb(input_dim + degree, degree)


def _expand_monomials(factors: Array, degree: int) -> Array:
    """Return every product [monomials, T] of `degree` rows of `factors`, in lexicographic order."""
    monomials = factors if degree else factors[:1]
    for order in range(1, degree):
        # The monomials that have no factor before a given row are a suffix of the list.
        suffix_lengths = [comb(len(factors) - row + order - 1, order) for row in range(len(factors))]
        next_monomials = np.empty((sum(suffix_lengths), factors.shape[1]), np.float32)
        start = 0
        for factor, length in zip(factors, suffix_lengths):
            np.multiply(factor, monomials[-length:], out=next_monomials[start : start + length])
            start += length
        monomials = next_monomials
    return monomials


def _index_monomials(factor_count: int, degree: int) -> dict[tuple[int, ...], int]:
    monomials = combinations_with_replacement(range(factor_count), degree)
    return {monomial: index for index, monomial in enumerate(monomials)}


@cache
def _get_half_indices(input_dim: int, degree: int) -> tuple[Array, Array]:
    """Return the indices of each monomial's first and second half in the expansions of half the degree."""
    half_degree = degree // 2
    first_indices = _index_monomials(input_dim + 1, half_degree)
    second_indices = _index_monomials(input_dim + 1, degree - half_degree)
    monomials = _index_monomials(input_dim + 1, degree)
    return (
        np.array([first_indices[monomial[:half_degree]] for monomial in monomials]),
        np.array([second_indices[monomial[half_degree:]] for monomial in monomials]),
    )


def compute_mean_monomials(frames: Array, degree: int) -> Array:
    """Return the mean over `frames` [T, D] of every monomial up to `degree`, as a vector.

    A monomial is the product of two of half its degree, so all the sums are one matrix product.
    """
    factors = np.ones((frames.shape[1] + 1, len(frames)), np.float32)
    factors[1:] = frames.T
    half_degree = degree // 2
    products = sum(
        _expand_monomials(factors[:, block], half_degree)
        @ _expand_monomials(factors[:, block], degree - half_degree).T
        for block in make_batch_slices(len(frames), FRAME_BATCH_SIZE)
    )
    return np.asarray(products)[_get_half_indices(frames.shape[1], degree)] / np.float32(len(frames))


class GldsSettings(Section, frozen=True):
    """The GLDS kernel's embedding: the mean polynomial expansion of the standardized frames."""

    degree: Annotated[int, doc("Maximum degree of a monomial.", ge=1, le=8)] = 3
    inputs: Annotated[Size, doc("Number of leading features of a frame to expand.", ge=1)] = "up to 30"


class GldsExtractor(Vector[GldsSettings]):
    """Uses the mean monomials of an utterance's frames as its embedding."""

    name = "glds"
    is_supervector = True
    Settings = GldsSettings
    learns = "glds"

    def train(self, data: Data) -> Arrays:
        """Choose the number of input features, and estimate their mean and scale."""
        frames = sample_frames(data, MAX_BACKGROUND_FRAMES, self.seed)
        degree = self.settings.degree
        feature_dim = frames.shape[1]
        max_dim = max(dim for dim in range(feature_dim + 1) if count_monomials(dim, degree) <= MAX_MONOMIALS)
        reason = (
            f"the feature dimension is {feature_dim}, and degree {degree} may give at most "
            f"{MAX_MONOMIALS:,} monomials"
        )
        input_dim = fit_size(self.settings.inputs, max_dim, "glds.inputs", reason)
        return FrameStandardizer.from_frames(frames[:, :input_dim]).to_arrays()

    def apply(self, batch: Batch) -> Arrays:
        standardizer = FrameStandardizer.from_arrays(self.params)
        input_dim = len(standardizer.mean)
        inputs = (standardizer.standardize_frames(frames[:, :input_dim]) for frames in batch["frames"])
        return {"raw": np.stack([compute_mean_monomials(frames, self.settings.degree) for frames in inputs])}
