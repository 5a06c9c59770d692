"""Likelihoods, Baum-Welch statistics, MAP adaptation and top-N scoring, against their formulas."""

import numpy as np
import pytest
from scipy.special import logsumexp

from spkid.models.gmm import em
from spkid.models.gmm.adaptation import map_adapt_means, map_adapt_variances, map_adapt_weights
from spkid.models.gmm.gmm_ubm import compute_frame_llrs
from spkid.models.gmm.mixture import Gmm
from tests.mixtures import compute_log_joint, compute_posteriors, make_random_gmm, sample_frames

BOTH_COVARIANCE_TYPES = pytest.mark.parametrize("is_full", [False, True], ids=["diagonal", "full"])


@BOTH_COVARIANCE_TYPES
def test_accumulate_statistics_matches_formula(is_full):
    gmm = make_random_gmm(full=is_full)
    frames = sample_frames(gmm, 20000)

    statistics = gmm.accumulate_statistics(frames, second_order=True)

    posteriors = compute_posteriors(gmm, frames)
    log_likelihoods = logsumexp(compute_log_joint(gmm, frames), axis=1)
    squares = np.einsum("tc,td,te->cde" if is_full else "tc,td,td->cd", posteriors, frames, frames)
    np.testing.assert_allclose(gmm.compute_log_likelihoods(frames), log_likelihoods, atol=1e-3)
    assert statistics["log_likelihood"] == pytest.approx(log_likelihoods.sum(), rel=1e-5)
    np.testing.assert_allclose(statistics["counts"], posteriors.sum(0), rtol=1e-4)
    np.testing.assert_allclose(statistics["sums"], posteriors.T @ frames, rtol=1e-4, atol=0.05)
    np.testing.assert_allclose(statistics["squares"], squares, rtol=1e-4, atol=0.1)


@BOTH_COVARIANCE_TYPES
def test_accumulate_utterance_statistics_across_block_boundaries(is_full):
    rng = np.random.default_rng(0)
    training_frames = rng.standard_normal((4000, 3), np.float32)
    gmm = em.train_by_splitting(
        training_frames, 512, np.full(3, 0.1), iteration_count=1, frames_per_gaussian=20
    )
    if is_full:
        gmm = em.convert_to_full_covariance(gmm)
    utterances = [
        rng.standard_normal((length, 3), np.float32) for length in (1, 511, 512, 3, 1500, 40, 1, 504)
    ]

    columns = gmm.accumulate_utterance_statistics(utterances, second_order=True)

    for row, frames in enumerate(utterances):
        expected = gmm.accumulate_statistics(frames, second_order=True)
        for name, column in columns.items():
            np.testing.assert_allclose(column[row], expected[name], atol=1e-3)


def test_map_adaptation_matches_reynolds_equations():
    ubm = make_random_gmm()
    relevance = 7
    frames = sample_frames(make_random_gmm(spread=2.5), 300)
    statistics = ubm.accumulate_statistics(frames, second_order=True)

    means = map_adapt_means(ubm.means, statistics["counts"], statistics["sums"], relevance)
    variances = map_adapt_variances(
        ubm, statistics["counts"], statistics["sums"], statistics["squares"], relevance
    )
    weights = map_adapt_weights(ubm.weights, statistics["counts"], relevance)

    posteriors = compute_posteriors(ubm, frames)
    counts = posteriors.sum(0)[:, None]
    alpha = counts / (counts + relevance)
    expected_means = alpha * (posteriors.T @ frames / counts) + (1 - alpha) * ubm.means
    moments = alpha * (posteriors.T @ frames**2 / counts) + (1 - alpha) * (ubm.variances + ubm.means**2)
    expected_weights = (alpha * counts / len(frames))[:, 0] + (1 - alpha[:, 0]) * ubm.weights
    np.testing.assert_allclose(means, expected_means, atol=1e-4)
    np.testing.assert_allclose(variances, moments - expected_means**2, atol=1e-3)
    np.testing.assert_allclose(weights, expected_weights / expected_weights.sum(), atol=1e-5)


@BOTH_COVARIANCE_TYPES
@pytest.mark.parametrize("top_n", [1, 3, 99])
def test_compute_frame_llrs_matches_formula(is_full, top_n):
    ubm = make_random_gmm(full=is_full, spread=1)
    rng = np.random.default_rng(4)
    frames = sample_frames(ubm, 400)
    models = [
        Gmm(ubm.weights, ubm.means + rng.normal(0, 0.3, ubm.means.shape), ubm.variances) for _ in range(3)
    ]

    llrs = compute_frame_llrs(ubm, np.stack([gmm.coefficients.T for gmm in models], axis=2), frames, top_n)

    top_components = np.argsort(-compute_log_joint(ubm, frames), axis=1)[:, :top_n]

    def score_top_components(gmm):
        return logsumexp(np.take_along_axis(compute_log_joint(gmm, frames), top_components, 1), axis=1)

    expected = np.column_stack([score_top_components(gmm) - score_top_components(ubm) for gmm in models])
    np.testing.assert_allclose(llrs, expected, atol=1e-3)
