"""An affine subspace of mixture means: the model that eigenvoices and i-vectors have in common.

The G Gaussians are a UBM's components or an HMM's states × mixtures, and E is the subspace's rank. Baum-Welch
statistics are `counts` [rows, G] and `sums` [rows, G, D], where a row is an utterance or a speaker.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.device import CPU, Device, DeviceArray, download_array
from spkid.models.gmm.symmetric import make_matrix_blocks, pack_symmetric, solve_packed, unpack_symmetric
from spkid.models.linear_transforms import multiply_in_blocks
from spkid.parallel import map_in_threads, map_on_idle_cpus

MIN_DAMPING_FRAMES = 1e-3


class SubspaceProducts(NamedTuple):
    """The float32 terms of the normal equations that do not depend on the utterance.

    V is a Gaussian's part [E, D] of the loading matrix, μ its mean and Σ its diagonal covariance.
    """

    projection: DeviceArray
    """V Σ⁻¹ [E, G × D]."""
    projected_mean: DeviceArray
    """V Σ⁻¹ μ [G, E]."""
    gram_matrices: DeviceArray
    """V Σ⁻¹ Vᵀ, packed [G, E (E + 1) / 2]."""


@dataclass(frozen=True)
class Subspace:
    """The means `mean + w @ loading_matrix`, for all coordinates w [E]."""

    mean: Array
    """[G, D]"""
    loading_matrix: Array
    """The eigenvoices, or the total variability matrix [E, G, D]. Archives name it `voices`."""
    variances: Array
    """The Gaussians' diagonal variances [G, D]."""
    _products_by_device: dict[Device, SubspaceProducts] = field(default_factory=dict, init=False, repr=False)
    _products_lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    @classmethod
    def from_arrays(cls, arrays: Batch, prefix: str = "") -> Subspace:
        """Read the arrays that `to_arrays` names, and ignore any others."""
        return cls(arrays[f"{prefix}mean"], arrays[f"{prefix}voices"], arrays[f"{prefix}variances"])

    def to_arrays(self, prefix: str = "") -> Arrays:
        """Return the parameters as float32, under the names that archives use."""
        arrays = {"mean": self.mean, "voices": self.loading_matrix, "variances": self.variances}
        return {prefix + name: array.astype(np.float32) for name, array in arrays.items()}

    def __reduce__(self) -> tuple[type, tuple[Array, ...]]:
        """Pickle without the cached products, which are larger than the parameters."""
        return Subspace, (self.mean, self.loading_matrix, self.variances)

    @property
    def rank(self) -> int:
        return len(self.loading_matrix)

    def get_products(self, device: Device = CPU) -> SubspaceProducts:
        """Return the products on `device`, where they are computed once."""
        with self._products_lock:
            if device not in self._products_by_device:
                self._products_by_device[device] = self._compute_products(device)
            return self._products_by_device[device]

    def _compute_products(self, device: Device) -> SubspaceProducts:
        mean, loading_matrix, variances = (
            device.upload_array(array.astype(np.float32, copy=False))
            for array in (self.mean, self.loading_matrix, self.variances)
        )
        projection = loading_matrix / variances
        left = projection.swapaxes(0, 1)
        right = loading_matrix.swapaxes(0, 1).mT
        blocks = make_matrix_blocks(len(left), self.rank, device)
        map_blocks = map if device.uses_torch else map_on_idle_cpus
        gram_blocks = list(map_blocks(lambda block: pack_symmetric(left[block] @ right[block]), blocks))
        return SubspaceProducts(
            projection=projection.reshape(self.rank, -1),
            projected_mean=(left @ mean[:, :, None])[:, :, 0],
            gram_matrices=device.xp.concat(gram_blocks),
        )

    def truncate_rank(self, rank: int) -> Subspace:
        """Return the subspace of the first `rank` axes."""
        return Subspace(self.mean, self.loading_matrix[:rank], self.variances)

    def compute_means(self, coordinates: Array) -> Array:
        """Return the means [..., G, D] at `coordinates` [..., E]."""
        return self.mean + np.tensordot(coordinates, self.loading_matrix, 1)

    def change_basis(self, center: Array, basis: Array) -> Subspace:
        """Return the same subspace, in which coordinates w stand for the old `center + w @ basis`."""
        dtype = self.loading_matrix.dtype
        mean = self.compute_means(center.astype(dtype))
        axes = multiply_in_blocks(basis.astype(dtype), self.loading_matrix.reshape(self.rank, -1))
        return Subspace(mean, axes.reshape(-1, *self.mean.shape), self.variances)

    def build_normal_equations(
        self, counts: DeviceArray, sums: DeviceArray, device: Device = CPU
    ) -> tuple[DeviceArray, DeviceArray]:
        """Return each row's system for its coordinates: the packed matrix, and the right side [rows, E].

        The statistics and the results are on `device`.
        """
        xp = device.xp
        products = self.get_products(device)
        counts = xp.asarray(counts, dtype=xp.float32)
        sums = xp.asarray(sums, dtype=xp.float32)
        right_sides = sums.reshape(len(sums), -1) @ products.projection.T - counts @ products.projected_mean
        return counts @ products.gram_matrices, right_sides


def solve_in_blocks(
    packed: DeviceArray, diagonal_prior: Array | float, right_sides: DeviceArray, device: Device
) -> DeviceArray:
    """Return the result of `solve_packed`. A GPU factorizes a whole block at once, and the CPU one matrix."""
    if not device.uses_torch:
        return solve_packed(packed, diagonal_prior, right_sides)
    blocks = make_matrix_blocks(len(packed), right_sides.shape[1], device)
    return device.xp.concat(
        [solve_packed(packed[block], diagonal_prior, right_sides[block]) for block in blocks]
    )


def estimate_coordinates(
    subspace: Subspace,
    counts: Array,
    sums: Array,
    prior_precision: Array | float,
    signs: Array | None = None,
    device: Device = CPU,
) -> Array:
    """Return the MAP coordinates [rows, E] under a zero-mean Gaussian prior.

    `prior_precision` is a scalar or [E], and 0 gives maximum likelihood. Where `signs` [rows] is 1 or −1, the
    first coordinate is constrained not to have the opposite sign.
    """

    def solve_systems() -> Array:
        packed, right_sides = subspace.build_normal_equations(
            device.upload_array(counts), device.upload_array(sums), device
        )
        if signs is not None:
            unit_vectors = device.xp.zeros_like(right_sides)
            unit_vectors[:, 0] = 1
            right_sides = device.xp.stack([right_sides, unit_vectors], axis=-1)
        return download_array(solve_in_blocks(packed, prior_precision, right_sides, device))

    solutions = device.run_batches(solve_systems)
    if signs is None:
        return solutions
    # The solution for the first unit vector is the direction that moves the first coordinate at minimum cost.
    coordinates, directions = solutions.transpose(2, 0, 1)
    violations = np.where(coordinates[:, 0] * signs < 0, coordinates[:, 0], 0)
    return coordinates - directions / directions[:, :1] * violations[:, None]


def solve_loading_matrix(
    current: Array, packed_systems: Array, get_targets: Callable[[slice], Array], damping_frames: float = 0
) -> Array:
    """Return the re-estimated loading matrix [E, G, D], by solving one linear system for each Gaussian.

    `packed_systems` has a packed matrix for each Gaussian, and `get_targets` returns the right sides
    [E, Gaussians, D] of a slice of them. The result stays near `current` in the directions that the
    statistics do not determine. `damping_frames` is a pseudo-count that holds it closer. The likelihood
    cannot decrease.
    """
    damping_frames = max(damping_frames, MIN_DAMPING_FRAMES)

    def solve_block(block: slice) -> Array:
        systems = packed_systems[block].astype(np.float32)
        previous = current[:, block].swapaxes(0, 1).astype(np.float32)
        residuals = (
            get_targets(block).swapaxes(0, 1).astype(np.float32) - unpack_symmetric(systems) @ previous
        )
        return (previous + solve_packed(systems, damping_frames, residuals)).swapaxes(0, 1)

    blocks = make_matrix_blocks(len(packed_systems), len(current))
    return np.concatenate(list(map_in_threads(solve_block, blocks)), axis=1)
