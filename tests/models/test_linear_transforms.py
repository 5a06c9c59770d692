"""PCA and LDA against NumPy's SVD and scikit-learn."""

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from threadpoolctl import threadpool_limits

from spkid.arrays import group_rows
from spkid.models.linear_transforms import (
    SpeakerStatistics,
    compute_principal_axes,
    estimate_covariance,
    fit_lda,
    subtract_class_means,
)
from spkid.parallel import use_threads
from tests.scoring.embeddings import simulate_embeddings


@pytest.mark.parametrize("shape", [(200, 30), (30, 200), (700, 2500)], ids=["covariance", "gram", "sketch"])
def test_compute_principal_axes_matches_svd(shape):
    row_count, dim = shape
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(row_count, 20)) * 0.8 ** np.arange(20)
    points = factors @ rng.normal(size=(20, dim)) + 0.05 * rng.normal(size=shape)

    axes, variances = compute_principal_axes(points.astype(np.float32), rank=5, seed=0)

    _, singular_values, expected_axes = np.linalg.svd(points, full_matrices=False)
    np.testing.assert_allclose(abs(axes @ expected_axes[:5].T), np.eye(5), atol=0.01)
    np.testing.assert_allclose(variances, singular_values[:5] ** 2 / row_count, rtol=0.01)


def test_fit_lda_matches_sklearn_and_whitens_within_speaker_covariance():
    embeddings, labels = simulate_embeddings(speaker_count=30, utterances_per_speaker=8)
    speaker_rows = group_rows(labels)

    projection = fit_lda(SpeakerStatistics.from_embeddings(embeddings, speaker_rows), rank=2, shrinkage=0)

    expected = LinearDiscriminantAnalysis(solver="eigen").fit(embeddings, labels).scalings_[:, :2]
    assert subspace_angles(projection, expected).max() < 0.02
    within = estimate_covariance(subtract_class_means(embeddings @ projection, speaker_rows))
    np.testing.assert_allclose(within, np.eye(2), atol=0.02)


@pytest.mark.parametrize("shape", [(30, 2500), (700, 2500)], ids=["gram", "sketch"])
def test_compute_principal_axes_independent_of_thread_count(shape):
    points = np.random.default_rng(0).standard_normal(shape, np.float32)
    with use_threads(1):
        expected_axes, _ = compute_principal_axes(points, rank=5, seed=0)
    with use_threads(3), threadpool_limits(1):
        np.testing.assert_array_equal(compute_principal_axes(points, rank=5, seed=0)[0], expected_axes)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dim", [1, 2500])
def test_subtract_class_means_omits_single_embeddings(dim, in_place):
    embeddings = np.random.default_rng(0).normal(size=(7, dim))
    speaker_rows = np.split(np.arange(7), [1, 4, 5])
    expected = np.vstack([embeddings[rows] - embeddings[rows].mean(0) for rows in speaker_rows[1::2]])
    with use_threads(3):
        np.testing.assert_allclose(subtract_class_means(embeddings, speaker_rows, in_place), expected)
