"""MLED, MLES and i-vector training, on statistics simulated from a known subspace."""

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from scipy.optimize import lsq_linear

from spkid.models.gmm.symmetric import unpack_symmetric
from spkid.models.subspace import ivector
from spkid.models.subspace.eigenvoice_training import align_first_axis, run_mles_e_step, run_mles_m_step
from spkid.models.subspace.linear_subspace import Subspace, estimate_coordinates
from tests.mixtures import make_random_gmm, simulate_statistics

RANK = 3
UBM = make_random_gmm(8, 5)


def make_random_subspace(seed):
    loading_matrix = np.random.default_rng(seed).normal(0, 0.5, (RANK, *UBM.means.shape))
    return Subspace(UBM.means, loading_matrix, UBM.variances)


TRUE_SUBSPACE = make_random_subspace(seed=0)
INITIAL_SUBSPACE = make_random_subspace(seed=1)


def build_least_squares_problem(subspace, counts, sums):
    """Return the design matrix and observations of one row's MLED, as a regression of its observed means."""
    weights = np.sqrt(counts[:, None] / subspace.variances)
    design = (subspace.loading_matrix * weights).reshape(subspace.rank, -1).T
    observations = ((sums / counts[:, None] - subspace.mean) * weights).ravel()
    return design, observations


def compute_marginal_log_likelihood(subspace, counts, sums):
    """Return the log-likelihood under the total variability model, up to a constant."""
    total = 0
    for row_counts, row_sums in zip(counts, sums):
        design, observations = build_least_squares_problem(subspace, row_counts, row_sums)
        covariance = np.eye(len(design)) + design @ design.T
        mahalanobis = observations @ np.linalg.solve(covariance, observations)
        total -= (np.linalg.slogdet(covariance).logabsdet + mahalanobis) / 2
    return total


def measure_angle_to_truth(subspace):
    """Return the largest principal angle to `TRUE_SUBSPACE`, in degrees."""
    basis = subspace.loading_matrix.reshape(RANK, -1).T
    true_basis = TRUE_SUBSPACE.loading_matrix.reshape(RANK, -1).T
    return np.degrees(subspace_angles(basis, true_basis).max())


@pytest.mark.parametrize("prior_precision", [0, 1, 30])
def test_estimate_coordinates_matches_ridge_regression(prior_precision):
    counts, sums, _ = simulate_statistics(TRUE_SUBSPACE, 5, 2)

    coordinates = estimate_coordinates(TRUE_SUBSPACE, counts, sums, prior_precision)

    for row in range(len(counts)):
        design, observations = build_least_squares_problem(TRUE_SUBSPACE, counts[row], sums[row])
        expected = np.linalg.solve(
            design.T @ design + prior_precision * np.eye(RANK), design.T @ observations
        )
        np.testing.assert_allclose(coordinates[row], expected, atol=1e-3)


def test_estimate_coordinates_with_signs_matches_bounded_least_squares():
    counts, sums, _ = simulate_statistics(TRUE_SUBSPACE, 12, 2)
    signs = np.tile([1.0, -1, 0], 4)

    coordinates = estimate_coordinates(TRUE_SUBSPACE, counts, sums, 0, signs)

    for row, sign in enumerate(signs):
        design, observations = build_least_squares_problem(TRUE_SUBSPACE, counts[row], sums[row])
        lower_bounds = [0 if sign > 0 else -np.inf, -np.inf, -np.inf]
        upper_bounds = [0 if sign < 0 else np.inf, np.inf, np.inf]
        expected = lsq_linear(design, observations, (lower_bounds, upper_bounds)).x
        np.testing.assert_allclose(coordinates[row], expected, atol=1e-3)


@pytest.mark.parametrize("is_constrained", [False, True])
def test_mles_increases_monotonically_and_recovers_subspace(is_constrained):
    counts, sums, true_coordinates = simulate_statistics(TRUE_SUBSPACE, 80, 30)
    weights = np.random.default_rng(0).uniform(0.2, 3, 80)
    signs = np.sign(true_coordinates[:, 0]) if is_constrained else None
    subspace = INITIAL_SUBSPACE
    if is_constrained:
        subspace = align_first_axis(subspace, estimate_coordinates(subspace, counts, sums, 0), signs)

    log_likelihoods = []
    for _ in range(30):
        accumulators = run_mles_e_step(subspace, counts, sums, weights, signs)
        log_likelihoods.append(accumulators.log_likelihood / accumulators.frames)
        subspace = run_mles_m_step(subspace, accumulators, keep_first=is_constrained)

    assert np.diff(log_likelihoods).min() > -1e-4
    assert measure_angle_to_truth(INITIAL_SUBSPACE) > 60
    assert measure_angle_to_truth(subspace) < 8
    coordinates = estimate_coordinates(subspace, counts, sums, 0, signs)
    np.testing.assert_allclose(np.cov(coordinates.T, aweights=weights, ddof=0), np.eye(RANK), atol=0.05)
    if is_constrained:
        assert (coordinates[:, 0] * signs >= -1e-6).all()


def test_mles_speaker_weight_equals_repeated_rows():
    counts, sums, _ = simulate_statistics(TRUE_SUBSPACE, 10, 5)
    rows = [0, *range(10)]

    weighted = run_mles_e_step(INITIAL_SUBSPACE, counts, sums, weights=np.bincount(rows))
    repeated = run_mles_e_step(INITIAL_SUBSPACE, counts[rows], sums[rows])

    for weighted_sum, repeated_sum in zip(weighted, repeated):
        np.testing.assert_allclose(weighted_sum, repeated_sum, rtol=1e-3, atol=1e-3)


def test_ivector_em_recovers_subspace_with_unit_prior():
    utterance_count = 300
    counts, sums, _ = simulate_statistics(TRUE_SUBSPACE, utterance_count, 5)

    subspace = INITIAL_SUBSPACE
    log_likelihoods = []
    for _ in range(10):
        accumulators = ivector.run_e_step(subspace, counts, sums)
        subspace = ivector.run_m_step(subspace, accumulators)
        log_likelihoods.append(compute_marginal_log_likelihood(subspace, counts, sums))

    assert np.diff(log_likelihoods).min() > -0.05
    assert log_likelihoods[-1] > compute_marginal_log_likelihood(TRUE_SUBSPACE, counts, sums)
    assert measure_angle_to_truth(subspace) < 8
    np.testing.assert_allclose(
        unpack_symmetric(accumulators.second) / utterance_count, np.eye(RANK), atol=0.02
    )


def test_ivector_e_step_with_shared_covariances_approximates_exact():
    counts, sums, _ = simulate_statistics(TRUE_SUBSPACE, 300, 5)

    exact = ivector.run_e_step(TRUE_SUBSPACE, counts, sums)
    approximate = ivector.run_e_step(TRUE_SUBSPACE, counts, sums, utterances_per_covariance=8)

    np.testing.assert_array_equal(approximate.targets, exact.targets)
    assert 0 < np.linalg.norm(approximate.systems - exact.systems) < 0.01 * np.linalg.norm(exact.systems)
