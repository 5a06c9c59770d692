"""Thresholds from held-out impostor scores, and the scale of normalized scores."""

import numpy as np
import pytest

from spkid.inference.thresholds.base_threshold import compute_empirical_threshold
from spkid.inference.thresholds.rates import compute_trial_rate
from spkid.inference.thresholds.score_scale import ImpostorScoreScale

IMPOSTOR_SCORES = -np.sort(-np.random.default_rng(0).exponential(size=20000))


@pytest.mark.parametrize("rate", [0.5, 0.01, 0.0005])
def test_empirical_threshold_false_accept_rate(rate):
    threshold = compute_empirical_threshold(IMPOSTOR_SCORES, rate)
    assert np.mean(threshold.score < IMPOSTOR_SCORES) == rate
    assert not threshold.extrapolated


def test_empirical_threshold_extrapolates_exponential_tail():
    assert compute_empirical_threshold(IMPOSTOR_SCORES, 1e-7) == (
        pytest.approx(-np.log(1e-7), rel=0.07),
        True,
    )


@pytest.mark.parametrize("trial_count", [10, 300, 20000])
def test_empirical_threshold_monotonic_in_rate(trial_count):
    scores = IMPOSTOR_SCORES[:: 20000 // trial_count]
    thresholds = [compute_empirical_threshold(scores, rate).score for rate in np.geomspace(0.5, 1e-9, 200)]
    assert (np.diff(thresholds) >= 0).all()


def test_compute_trial_rate_compounds_over_speakers():
    assert 1 - (1 - compute_trial_rate(0.01, 500)) ** 500 == pytest.approx(0.01)


def test_score_scale_standardizes_gaussian_scores():
    scale = ImpostorScoreScale(np.random.default_rng(0).normal(5, 2, 100_000))
    np.testing.assert_allclose(scale.normalize_scores(np.array([5.0, 9, 17])), [0, 2, 6], atol=0.1)
    np.testing.assert_allclose(scale.denormalize_scores(scale.normalize_scores(np.array([4.0, 30]))), [4, 30])
