"""PLDA training and scoring against the generative model."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from spkid.arrays import group_rows
from spkid.models.linear_transforms import SpeakerStatistics
from spkid.scoring.plda import compute_model_coefficients, expand_embeddings, train_plda
from tests.scoring.embeddings import BETWEEN_SPEAKER_VARIANCES, simulate_embeddings


def test_train_plda_recovers_between_speaker_variances():
    embeddings, labels = simulate_embeddings(speaker_count=3000, utterances_per_speaker=3)
    statistics = SpeakerStatistics.from_embeddings(embeddings, group_rows(labels))
    model = train_plda(statistics, iteration_count=30, shrinkage=0)
    np.testing.assert_allclose(model.between, BETWEEN_SPEAKER_VARIANCES, rtol=0.15)


@pytest.mark.parametrize("utterance_count", [1, 4])
def test_plda_score_matches_ratio_of_joint_densities(utterance_count):
    rng = np.random.default_rng(0)
    between = np.array([4, 1, 0.2])
    enrollment = rng.normal(size=(utterance_count, 3))
    test = rng.normal(size=(1, 3))

    def compute_log_density(embeddings):
        """Return the joint log-density of embeddings that come from one speaker."""
        shared_covariance = np.kron(np.ones((len(embeddings), len(embeddings))), np.diag(between))
        return multivariate_normal(cov=shared_covariance + np.eye(embeddings.size)).logpdf(embeddings.ravel())

    coefficients = compute_model_coefficients(enrollment.mean(0)[None], np.array([utterance_count]), between)
    scores = expand_embeddings(test) @ coefficients.T

    same_speaker = compute_log_density(np.vstack([enrollment, test]))
    different_speakers = compute_log_density(enrollment) + compute_log_density(test)
    assert scores[0, 0] == pytest.approx(same_speaker - different_speakers)
