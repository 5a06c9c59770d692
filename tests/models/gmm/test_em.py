"""EM training of Gaussian mixtures."""

import warnings

import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

from spkid.models.gmm import em
from spkid.models.gmm.mixture import Gmm
from tests.mixtures import make_random_gmm, sample_frames

BOTH_COVARIANCE_TYPES = pytest.mark.parametrize("is_full", [False, True], ids=["diagonal", "full"])


@BOTH_COVARIANCE_TYPES
def test_run_em_single_iteration_matches_sklearn(is_full):
    initial_gmm = make_random_gmm(full=is_full, seed=3)
    frames = sample_frames(make_random_gmm(full=is_full, seed=3, spread=2.5), 5000)

    gmm = em.run_em(initial_gmm, frames, np.full(4, 1e-6), iteration_count=1)

    reference = GaussianMixture(
        initial_gmm.component_count,
        covariance_type="full" if is_full else "diag",
        max_iter=1,
        reg_covar=0,
        init_params="random",
        weights_init=initial_gmm.weights,
        means_init=initial_gmm.means,
        precisions_init=np.linalg.inv(initial_gmm.variances) if is_full else 1 / initial_gmm.variances,
    )
    with warnings.catch_warnings(action="ignore"):
        reference.fit(frames.astype(float))
    np.testing.assert_allclose(gmm.weights, reference.weights_, atol=1e-3)
    np.testing.assert_allclose(gmm.means, reference.means_, atol=1e-3)
    np.testing.assert_allclose(gmm.variances, reference.covariances_, atol=1e-3)


@pytest.mark.parametrize("initialization", ["split", "kmeans"])
def test_run_em_increases_monotonically_to_true_likelihood(initialization):
    true_gmm = make_random_gmm(4, spread=2)
    frames = sample_frames(true_gmm, 6000)
    variance_floor = em.compute_variance_floor(frames, 0.001)
    if initialization == "split":
        gmm = em.train_by_splitting(frames, 7, variance_floor, iteration_count=5, frames_per_gaussian=500)
    else:
        gmm = em.initialize_by_kmeans(frames, 7, variance_floor, seed=0)

    log_likelihoods = []
    for _ in range(25):
        gmm = em.run_em(gmm, frames, variance_floor, iteration_count=1)
        log_likelihoods.append(gmm.compute_log_likelihoods(frames).mean())

    assert gmm.component_count == 7
    assert np.diff(log_likelihoods).min() > -1e-5
    assert log_likelihoods[-1] > true_gmm.compute_log_likelihoods(frames).mean() - 0.02


@BOTH_COVARIANCE_TYPES
@pytest.mark.parametrize("distinct_frame_count", [1, 3])
def test_run_em_floors_variances_of_repeated_frames(is_full, distinct_frame_count):
    frames = np.tile(100 * sample_frames(make_random_gmm(), distinct_frame_count), (100, 1))
    variance_floor = em.compute_variance_floor(frames, 0.01)
    gmm = em.train_by_splitting(frames, 8, variance_floor, iteration_count=3, frames_per_gaussian=100)
    if is_full:
        gmm = em.convert_to_full_covariance(gmm)

    gmm = em.run_em(gmm, frames, variance_floor, iteration_count=3)

    assert np.isfinite(gmm.compute_log_likelihoods(frames)).all()
    assert (gmm.diagonal_variances >= variance_floor * 0.999).all()


def test_run_em_replaces_unoccupied_component():
    true_gmm = make_random_gmm()
    frames = sample_frames(true_gmm, 2000)
    means = true_gmm.means.copy()
    means[2] = 1000

    gmm = em.run_em(
        Gmm(true_gmm.weights, means, true_gmm.variances), frames, np.full(4, 0.01), iteration_count=1
    )

    assert gmm.weights.shape == (6,)
    assert gmm.weights.min() > 0.02
    assert abs(gmm.means).max() < 20
