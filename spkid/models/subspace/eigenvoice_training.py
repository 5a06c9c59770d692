"""Training of an eigenvoice space (Nguyen, Kuhn, Junqua, Niedzielski and Wellekens, 1999).

The paper's equation 8, maximum likelihood eigen-decomposition (MLED), is `estimate_coordinates`. Its equation
10, maximum likelihood eigenspace (MLES) training, is here. In a trained space the reference speakers'
coordinates have zero mean and unit variance, so a prior precision of 1 matches them. Shapes are those of
`linear_subspace`.
"""

from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.models.gmm.symmetric import pack_symmetric, unpack_symmetric
from spkid.models.subspace.linear_subspace import Subspace, estimate_coordinates, solve_loading_matrix


class MlesAccumulators(NamedTuple):
    """The weighted sums over speakers in equation 10.

    The mean is treated as one more eigenvoice, so a speaker's extended coordinates are z = [1, w].
    """

    systems: Array
    """Σ counts × z zᵀ: a packed matrix for each Gaussian."""
    targets: Array
    """Σ z × sums [1 + E, G, D]."""
    moments: Array
    """Σ z zᵀ, packed."""
    log_likelihood: Array
    """Up to a constant."""
    frames: Array
    """The weighted frame count."""


def compute_map_offsets(
    means: Array, variances: Array, counts: Array, sums: Array, relevance: float
) -> Array:
    """Return the offsets [rows, G × D] of the MAP-adapted means from `means`, in standard deviations."""
    offsets = sums - counts[..., None] * means.astype(np.float32)
    offsets *= (variances**-0.5).astype(np.float32)
    offsets /= (counts + relevance)[..., None]
    return offsets.reshape(len(offsets), -1)


def build_subspace(means: Array, variances: Array, center: Array, axes: Array) -> Subspace:
    """Return the subspace through `center` [G × D] along `axes` [E, G × D].

    Both are offsets from `means` in standard deviations, as `compute_map_offsets` returns them.
    """
    deviations = np.sqrt(variances).astype(np.float32)
    mean = (means + center.reshape(means.shape) * deviations).astype(np.float32)
    loading_matrix = axes.reshape(-1, *means.shape).astype(np.float32, copy=False) * deviations
    return Subspace(mean, loading_matrix, variances)


def align_first_axis(subspace: Subspace, coordinates: Array, signs: Array) -> Subspace:
    """Rotate `subspace` so that its first axis points from the speakers of sign −1 to those of sign 1.

    `coordinates` [speakers, E] and `signs` [speakers] describe the same speakers.
    """
    direction = (signs - signs.mean()) @ coordinates
    if not direction.any():
        return subspace
    basis = np.linalg.qr(np.column_stack([direction, np.eye(subspace.rank)])).Q.T
    return subspace.change_basis(np.zeros(subspace.rank), basis * np.sign(basis[0] @ direction))


def run_mles_e_step(
    subspace: Subspace, counts: Array, sums: Array, weights: Array | None = None, signs: Array | None = None
) -> MlesAccumulators:
    """Estimate each speaker's coordinates by MLED, and accumulate the sums of equation 10.

    `weights` [rows] scales each speaker's contribution. `signs` is that of `estimate_coordinates`.
    """
    weights = np.ones(len(counts), np.float32) if weights is None else weights.astype(np.float32)
    coordinates = estimate_coordinates(subspace, counts, sums, 0, signs)
    means = subspace.compute_means(coordinates)
    log_likelihoods = np.einsum(
        "rgd,rgd->r", sums - counts[..., None] * means / 2, means / subspace.variances, dtype=np.float64
    )
    extended = np.column_stack([np.ones(len(counts), np.float32), coordinates])
    outer_products = pack_symmetric(extended[:, :, None] * extended[:, None]) * weights[:, None]
    return MlesAccumulators(
        systems=counts.T @ outer_products,
        targets=np.tensordot(extended.T * weights, sums, 1),
        moments=outer_products.sum(0),
        log_likelihood=np.array(weights @ log_likelihoods),
        frames=np.array(weights @ counts.sum(1)),
    )


def run_mles_m_step(
    subspace: Subspace, accumulators: MlesAccumulators, damping_frames: float = 0, keep_first: bool = False
) -> Subspace:
    """Re-estimate the mean and the eigenvoices, then standardize and sort the coordinates.

    Equation 10 diverges if all the eigenvoices are updated at once, so each Gaussian's are solved jointly.
    `damping_frames` is that of `solve_loading_matrix`. `keep_first` only rescales the first coordinate, and
    so preserves its sign.
    """
    extended = np.concatenate([subspace.mean[None], subspace.loading_matrix])
    extended = solve_loading_matrix(
        extended, accumulators.systems, lambda block: accumulators.targets[:, block], damping_frames
    )
    return _standardize_axes(
        Subspace(extended[0], extended[1:], subspace.variances), accumulators, keep_first
    )


def _standardize_axes(subspace: Subspace, accumulators: MlesAccumulators, keep_first: bool) -> Subspace:
    """Whiten the coordinates, and sort the axes by decreasing energy for `Subspace.truncate_rank`."""
    rank = subspace.rank
    moments = unpack_symmetric(accumulators.moments).astype(np.float64)
    center = moments[0, 1:] / moments[0, 0]
    covariance = moments[1:, 1:] / moments[0, 0] - np.outer(center, center)
    basis = np.linalg.cholesky(covariance + 1e-6 * np.trace(covariance) / rank * np.eye(rank)).T

    counts = accumulators.systems[:, 0].astype(np.float32)
    weighted_axes = (subspace.loading_matrix * np.sqrt(counts[:, None] / subspace.variances)).reshape(
        rank, -1
    )
    free_axes = slice(int(keep_first), None)
    energies = basis[free_axes] @ (weighted_axes @ weighted_axes.T) @ basis[free_axes].T
    basis[free_axes] = np.linalg.eigh(energies).eigenvectors.T[::-1] @ basis[free_axes]
    if keep_first:
        center[0] = 0
    return subspace.change_basis(center, basis)
