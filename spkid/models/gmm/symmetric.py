"""Stacks of symmetric matrices in packed storage, and their float32 Cholesky solver.

A packed matrix is the upper triangle of a matrix [D, D], row by row: D (D + 1) / 2 elements. The functions
take NumPy arrays or PyTorch tensors.
"""

import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from spkid.arrays import Array, make_batch_slices
from spkid.device import CPU, Device, DeviceArray, get_namespace
from spkid.models.gmm.lapack import bind_lapack

RELATIVE_RIDGES = (1e-6, 1e-4, 1e-2)
"""Fractions of the diagonal, tried in order: a system from speech can be nearly singular in float32."""
CPU_CACHE_BYTES = 1 << 21

_cholesky_lock = threading.Lock()
"""PyTorch loads its CUDA solvers on first use, which fails if two threads do so at once."""


@cache
def _get_pack_indices(dim: int) -> Array:
    return np.flatnonzero(np.tri(dim, dtype=bool).T)


@cache
def _get_unpack_indices(dim: int) -> Array:
    indices = np.empty((dim, dim), np.intp)
    rows, columns = np.triu_indices(dim)
    indices[rows, columns] = indices[columns, rows] = np.arange(len(rows))
    return indices


def _get_matrix_dim(packed: Array) -> int:
    return int((2 * packed.shape[-1]) ** 0.5)


@cache
def _get_tensor_indices(get_indices: Callable[[int], Array], dim: int, xp: Any, device: Any) -> DeviceArray:
    return xp.asarray(get_indices(dim), device=device)


def _take_elements(rows: DeviceArray, get_indices: Callable[[int], Array], dim: int) -> DeviceArray:
    """Return `rows[..., get_indices(dim)]`, which NumPy's `take` does several times as fast."""
    xp = get_namespace(rows)
    if xp is np:
        return rows.take(get_indices(dim), axis=-1, mode="wrap")
    return rows[..., _get_tensor_indices(get_indices, dim, xp, rows.device)]


def pack_symmetric(matrices: DeviceArray) -> DeviceArray:
    """Return the upper triangles [..., D (D + 1) / 2] of `matrices` [..., D, D]."""
    return _take_elements(matrices.reshape(*matrices.shape[:-2], -1), _get_pack_indices, matrices.shape[-1])


def unpack_symmetric(packed: DeviceArray) -> DeviceArray:
    """Return the matrices [..., D, D] whose upper triangles are `packed`."""
    return _take_elements(packed, _get_unpack_indices, _get_matrix_dim(packed))


def make_matrix_blocks(matrix_count: int, dim: int, device: Device = CPU) -> list[slice]:
    """Divide a stack of float32 matrices [matrix_count, dim, dim] into blocks that fit the CPU's cache.

    A GPU's blocks are `batch_size` times as large.
    """
    return make_batch_slices(matrix_count, max(CPU_CACHE_BYTES * device.batch_size // (4 * dim * dim), 1))


def _regularize_diagonals(diagonals: DeviceArray, diagonal_prior: DeviceArray | float, ridge: float) -> None:
    """Add the prior and the relative `ridge` to `diagonals` [..., D], in place."""
    diagonals += diagonal_prior + ridge * (diagonals + diagonals.mean(-1)[..., None] / 100) + 1e-20


def _factorize_tensors(packed: DeviceArray, diagonal_prior: Array | float) -> DeviceArray:
    """Return, for all matrices at once, the lower triangular L such that LLᵀ = matrix + diag(prior)."""
    torch = get_namespace(packed)
    prior = torch.tensor(diagonal_prior, dtype=torch.float32, device=packed.device)
    factors = None
    pending_rows = torch.arange(len(packed), device=packed.device)
    for ridge in RELATIVE_RIDGES:
        matrices = unpack_symmetric(packed[pending_rows].float())
        _regularize_diagonals(matrices.diagonal(0, 1, 2), prior, ridge)
        with _cholesky_lock:
            new_factors, statuses = torch.linalg.cholesky_ex(matrices)
        factors = new_factors if factors is None else factors.index_copy_(0, pending_rows, new_factors)
        pending_rows = pending_rows[statuses != 0]
        if not len(pending_rows):
            return factors
    raise np.linalg.LinAlgError("a matrix is not positive definite")


def _iterate_factorizations(
    packed: Array, diagonal_prior: Array | float, factors: Array, factorize: Callable[[int], int]
) -> Iterator[int]:
    """Put each matrix + diag(`diagonal_prior`) in `factors`, call `factorize` on its index, and yield that.

    `factorize` is a LAPACK routine that leaves the upper triangular U with UᵀU = the matrix. It reads in
    column order, and so as lower triangular. NumPy's solvers use float64 and LU decomposition, which takes
    several times as long.
    """
    dim = _get_matrix_dim(packed)
    packed = np.ascontiguousarray(packed, np.float32)
    unpack_matrix = bind_lapack("stpttr", b"L", dim, packed, factors, dim)
    diagonals = np.einsum("nii->ni", factors)

    @cache
    def get_regularized_diagonals(ridge: float) -> Array:
        values = packed.take(_get_unpack_indices(dim).diagonal(), axis=1)
        _regularize_diagonals(values, diagonal_prior, ridge)
        return values

    for index in range(len(packed)):
        for ridge in RELATIVE_RIDGES:
            unpack_matrix(index)
            diagonals[index] = get_regularized_diagonals(ridge)[index]
            if factorize(index) == 0:
                break
        else:
            raise np.linalg.LinAlgError("a matrix is not positive definite")
        yield index


def _make_factor_buffer(count: int, dim: int) -> Array:
    """Return float32 zeros [count, dim, dim] whose matrices share their memory, so that it stays in cache."""
    matrix = np.zeros((dim, dim), np.float32)
    return np.ndarray((count, dim, dim), np.float32, matrix, strides=(0, *matrix.strides))


def solve_packed(packed: DeviceArray, diagonal_prior: Array | float, right_sides: DeviceArray) -> DeviceArray:
    """Solve (matrix + diag(`diagonal_prior`)) x = right side, for each of N packed matrices.

    `right_sides` is [N, D] or [N, D, K], and the float32 result has the same shape.
    """
    dim = _get_matrix_dim(packed)
    if (xp := get_namespace(packed)) is not np:
        factors = _factorize_tensors(packed, diagonal_prior)
        halves = xp.linalg.solve_triangular(factors, right_sides.reshape(len(packed), dim, -1), upper=False)
        return xp.linalg.solve_triangular(factors.mT, halves, upper=True).reshape(right_sides.shape)
    solutions = np.array(right_sides.reshape(len(packed), dim, -1).mT, np.float32, order="C")
    factors = _make_factor_buffer(len(packed), dim)
    solve_system = bind_lapack("sposv", b"L", dim, solutions.shape[1], factors, dim, solutions, dim)
    list(_iterate_factorizations(packed, diagonal_prior, factors, solve_system))
    return solutions.mT.reshape(right_sides.shape)


def invert_packed(packed: DeviceArray, diagonal_prior: Array | float) -> DeviceArray:
    """Return the inverses [N, D, D] of matrix + diag(`diagonal_prior`), for N packed matrices."""
    dim = _get_matrix_dim(packed)
    if (xp := get_namespace(packed)) is not np:
        factors = _factorize_tensors(packed, diagonal_prior)
        inverse_factors = xp.linalg.solve_triangular(factors, xp.eye(dim, device=packed.device), upper=False)
        return inverse_factors.mT @ inverse_factors
    inverses = np.empty((len(packed), dim, dim), np.float32)
    factors = _make_factor_buffer(len(packed), dim)
    factorize = bind_lapack("spotrf", b"L", dim, factors, dim)
    invert_factor = bind_lapack("strtri", b"L", b"N", dim, factors, dim)
    for index in _iterate_factorizations(packed, diagonal_prior, factors, factorize):
        invert_factor(index)
        np.matmul(factors[index], factors[index].T, out=inverses[index])
    return inverses
