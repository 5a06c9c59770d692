"""Calibration and fusion on Gaussian scores, whose true log-likelihood ratio is known."""

import numpy as np
import pytest

from spkid.scoring.calibration import apply_calibration, train_calibration

TRIAL_COUNT = 60000
NO_QUALITY = np.empty((TRIAL_COUNT, 0))


def test_calibration_recovers_true_llr_of_two_systems():
    rng = np.random.default_rng(0)
    is_target = rng.random(TRIAL_COUNT) < 0.2
    target_means = np.array([2.0, 1.0])
    scores = rng.normal(size=(TRIAL_COUNT, 2)) + is_target[:, None] * target_means
    miscalibrated_scores = 7 * scores + 3

    params = train_calibration(miscalibrated_scores, NO_QUALITY, is_target, penalty=0)

    llrs = apply_calibration(miscalibrated_scores, NO_QUALITY, params)
    expected = scores @ target_means - target_means @ target_means / 2
    assert abs(llrs - expected).mean() < 0.06


def test_calibration_with_outliers_floors_llr_and_preserves_slope():
    rng = np.random.default_rng(0)
    is_target = rng.random(TRIAL_COUNT) < 0.5
    scores = rng.normal(size=(TRIAL_COUNT, 1))
    is_outlier = rng.random(TRIAL_COUNT) <= 0.05
    scores[is_target & ~is_outlier] += 4

    params = train_calibration(scores, NO_QUALITY, is_target, penalty=0, outlier_fraction=0.05)

    expected = np.log(0.05 + 0.95 * np.exp(4 * scores[:, 0] - 8))
    assert abs(apply_calibration(scores, NO_QUALITY, params) - expected).mean() < 0.15


def test_calibration_slope_follows_quality_within_training_range():
    rng = np.random.default_rng(0)
    is_target, is_high_quality = rng.random((2, 40000)) < 0.5
    scores = rng.normal(size=40000) + (is_target - 0.5) * np.where(is_high_quality, 3, 0.5)

    params = train_calibration(scores[:, None], is_high_quality[:, None], is_target, penalty=0)

    llrs = apply_calibration(np.ones((3, 1)), np.array([[0], [1], [50]]), params)
    np.testing.assert_allclose(llrs, [0.5, 3, 3], atol=0.15)


def test_apply_calibration_without_quality_uses_training_mean():
    rng = np.random.default_rng(0)
    is_target = np.arange(200) < 100
    scores = rng.normal(size=(200, 2)) + 2 * is_target[:, None]
    quality = rng.normal(5, 1, (200, 3))

    params = train_calibration(scores, quality, is_target, penalty=0.001)

    expected = apply_calibration(scores, quality.mean(0)[None], params)
    np.testing.assert_array_equal(apply_calibration(scores, None, params), expected)


@pytest.mark.parametrize("seed", range(6))
def test_calibration_on_uninformative_trials_preserves_ranking(seed):
    rng = np.random.default_rng(seed)
    training_scores = rng.normal(size=(60, 3))
    training_quality = rng.normal(size=(60, 2))
    is_target = np.arange(60) < 20

    params = train_calibration(
        training_scores, training_quality, is_target, penalty=0.001, outlier_fraction=0.02
    )

    increasing_scores = np.arange(4.0)[:, None] * np.ones(3)
    for quality in 3 * rng.normal(size=(20, 1, 2)):
        assert (np.diff(apply_calibration(increasing_scores, quality, params)) > 0).all()
