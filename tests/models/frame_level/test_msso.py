"""The second-order statistical measures and their scorer."""

import numpy as np
import pytest
from scipy.linalg import eigvalsh

from spkid.models.frame_level.msso import compute_dissimilarities, estimate_gaussian, stack_gaussians
from tests.in_memory import DIMS, TrainedSystem, simulate_utterances

MEASURES = ["sphericity", "symmetric-sphericity", "likelihood", "divergence"]


@pytest.mark.parametrize("use_means", [False, True])
@pytest.mark.parametrize("measure", MEASURES)
def test_compute_dissimilarities_matches_generalized_eigenvalues(measure, use_means):
    test_frames, model_frames = simulate_utterances([0, 1], 1, seed=0).column("frames")
    tests = stack_gaussians([estimate_gaussian(test_frames, np.eye(DIMS), relevance=0)])
    models = stack_gaussians([estimate_gaussian(model_frames, np.eye(DIMS), relevance=0)])

    dissimilarities = compute_dissimilarities(tests, models, measure, use_means)

    test_covariance = np.cov(test_frames.T, bias=True)
    model_covariance = np.cov(model_frames.T, bias=True)
    mean_difference = test_frames.mean(0) - model_frames.mean(0)
    mean_term = use_means * np.outer(mean_difference, mean_difference)
    arithmetic = eigvalsh(test_covariance + mean_term, model_covariance).mean()
    inverse_harmonic = eigvalsh(model_covariance + mean_term, test_covariance).mean()
    log_geometric = np.log(eigvalsh(test_covariance, model_covariance)).mean()
    expected = {
        "sphericity": np.log(arithmetic) - log_geometric,
        "symmetric-sphericity": np.log(arithmetic * inverse_harmonic),
        "likelihood": arithmetic - log_geometric - 1,
        "divergence": (arithmetic + inverse_harmonic) / 2 - 1,
    }
    np.testing.assert_allclose(dissimilarities, [[expected[measure]]], rtol=1e-4)


@pytest.mark.parametrize("measure", MEASURES)
def test_msso_identifies_speakers_and_scores_single_frame(measure):
    trained = TrainedSystem("msso", f"msso.measure={measure}", "msso.relevance=5")
    trained.assert_identifies_all()
    trained.assert_trials_independent()
    single_frame = simulate_utterances([0], 1, seed=0, length=1).read()
    assert np.isfinite(trained.system.scorer.score(trained.models, single_frame)).all()
