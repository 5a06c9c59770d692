"""Packed symmetric matrices and their solver, against NumPy."""

import numpy as np
import pytest

from spkid.models.gmm.symmetric import invert_packed, pack_symmetric, solve_packed, unpack_symmetric


def test_pack_symmetric_round_trip():
    matrices = np.random.default_rng(0).normal(size=(3, 7, 7))
    symmetric = matrices + matrices.mT
    np.testing.assert_array_equal(unpack_symmetric(pack_symmetric(symmetric)), symmetric)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dim", [1, 7, 150])
def test_solve_and_invert_packed_match_numpy_on_fortran_order_input(dim, dtype):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(3, dim, 2 * dim))
    matrices = factors @ factors.mT
    packed = np.asfortranarray(pack_symmetric(matrices), dtype)
    right_sides = rng.normal(size=(4, dim, 3)).astype(dtype).T
    original_right_sides = right_sides.copy()

    expected_inverses = np.linalg.inv(matrices + 2 * np.eye(dim))
    expected_solutions = expected_inverses @ right_sides
    np.testing.assert_allclose(solve_packed(packed, 2, right_sides), expected_solutions, atol=1e-5)
    np.testing.assert_allclose(
        solve_packed(packed, 2, right_sides[:, :, 0]), expected_solutions[:, :, 0], atol=1e-5
    )
    np.testing.assert_allclose(list(invert_packed(packed, 2)), expected_inverses, atol=1e-5)
    np.testing.assert_array_equal(right_sides, original_right_sides)


def test_solve_packed_solves_consistent_singular_system():
    factors = np.random.default_rng(0).normal(0, 100, (1, 60, 5)).astype(np.float32)
    matrices = factors @ factors.mT
    right_sides = factors[:, :, 0]

    solutions = solve_packed(pack_symmetric(matrices), 0, right_sides)

    np.testing.assert_allclose(matrices[0] @ solutions[0], right_sides[0], atol=0.5)


def test_solve_packed_raises_ridge_only_for_indefinite_matrix():
    matrices = np.array([[[2, 1], [1, 2]], [[1, 1.001], [1.001, 1]], [[2, 1], [1, 2]]])

    solutions = solve_packed(pack_symmetric(matrices), 0, np.ones((3, 2)))

    np.testing.assert_allclose(solutions[::2], 1 / 3, rtol=1e-5)
    np.testing.assert_allclose(solutions[1], 1 / (2.001 + 0.0101), rtol=1e-4)
    with pytest.raises(np.linalg.LinAlgError):
        solve_packed(-pack_symmetric(matrices), 0, np.ones((3, 2)))
