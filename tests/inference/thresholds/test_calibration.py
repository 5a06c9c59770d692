"""The offsets and the log-likelihood ratios of a trained model's decisions."""

import numpy as np
import pytest
from scipy.stats import norm

from spkid.audio.quality import QualityMeasures
from spkid.inference.thresholds.base_threshold import compute_cohort_threshold, compute_llr_threshold
from spkid.inference.thresholds.calibration import (
    CalibrationTrials,
    DecisionCalibration,
    LlrMap,
    fit_calibration,
    make_default_calibration,
)
from spkid.inference.thresholds.domain_distance import DomainStatistics, EnrollmentMeasures
from spkid.inference.thresholds.store_offset import compute_threshold_offset

DEVIATION = 20
"""Of each simulated measure. It is above every default deviation."""


def draw_measures(rng, count):
    return np.column_stack([rng.normal(0, DEVIATION, (count, 6)), np.zeros(count)])


def test_domain_excess_allows_for_duration():
    rng = np.random.default_rng(0)
    log_seconds = rng.uniform(1, 4, 5000)
    measures = np.column_stack([rng.normal(5, 2, (5000, 6)), log_seconds])
    measures[:, 0] += 0.5 * (4 - log_seconds)
    domain = DomainStatistics.from_measures(measures)
    short, whole, longer = (EnrollmentMeasures(6, 9, 1, np.nan, 5, 5, seconds) for seconds in (2, 4, 8))
    excess = domain.compute_excess(np.array([short, whole, longer]), [0.1] * 6)
    np.testing.assert_allclose(excess[:, 0], [0, 0.5, 0.5], atol=0.05)
    np.testing.assert_allclose(excess[0, 1:], [2, 0, 0, 0, 0], atol=0.05)


def test_domain_excess_of_uniform_corpus_uses_min_deviations():
    domain = DomainStatistics.from_measures(np.ones((10, 7)))
    np.testing.assert_allclose(domain.compute_excess(np.full(7, 2.0), [0.5] * 6), 2)


def test_fit_calibration_recovers_offset_slope():
    rng = np.random.default_rng(0)
    measures = draw_measures(rng, 40_000)
    measures[::2, 3] += rng.uniform(0, 5 * DEVIATION, 20_000)
    is_target = rng.random(len(measures)) < 0.3
    squared_distances = np.square((measures / DEVIATION).clip(0).sum(1))
    scores = 0.1 * squared_distances + rng.standard_normal(len(measures)) + 3 * is_target
    trials = CalibrationTrials(scores, is_target, measures)
    calibration = fit_calibration(trials, draw_measures(rng, 20_000), LlrMap(), threshold=2.3)
    assert calibration.offset_slope == pytest.approx(0.1, rel=0.05)
    offsets = calibration.compute_offsets(draw_measures(rng, 20_000))
    assert np.mean(offsets == 0) == pytest.approx(0.5, abs=0.02)


def test_recenter_retains_offsets_for_other_channels():
    rng = np.random.default_rng(0)
    domain = DomainStatistics.from_measures(draw_measures(rng, 5000))
    calibration = DecisionCalibration(domain, 2, 0.1, LlrMap(), 5, 20)
    reverberant, noisy = 5 * DEVIATION * np.eye(7)[[5, 3]]
    measures = draw_measures(rng, 40) + reverberant
    measures[0] += 2 * noisy  # One outlier must not make its channel in-domain.
    recentered = calibration.recenter(measures)
    assert np.median(calibration.compute_offsets(measures)) > 3
    assert np.mean(recentered.compute_offsets(measures) == 0) == 0.5
    assert recentered.compute_offsets(reverberant + noisy) > 1.5


def test_fit_calibration_clips_negative_offset_slope():
    rng = np.random.default_rng(0)
    measures = draw_measures(rng, 4000)
    is_target = rng.random(len(measures)) < 0.3
    scores = rng.standard_normal(len(measures)) + 3 * is_target - (measures / DEVIATION).clip(0).sum(1)
    calibration = fit_calibration(CalibrationTrials(scores, is_target, measures), measures, LlrMap(), 2.3)
    assert calibration.offset_slope == 0


def test_default_calibration_follows_training_data():
    clean = QualityMeasures(7200, 32, 9, 10, 2.5)
    means = make_default_calibration(256, 300, clean).domain.means
    assert make_default_calibration(32, 300, clean).domain.means[0] < means[0]
    assert make_default_calibration(256, 10, clean).domain.means[1] > means[1]
    assert make_default_calibration(256, 300, clean._replace(snr_db=10)).domain.means[3] > means[3] + 10


def test_llr_map_matches_gaussian_ratio():
    is_target = np.arange(40_000) % 4 == 0
    scores = np.random.default_rng(0).standard_normal(len(is_target)) + 2 * is_target
    llr_map = LlrMap.from_trials(scores, is_target)
    assert llr_map.convert_score(3) == pytest.approx(norm.logpdf(3, 2) - norm.logpdf(3), abs=0.15)


@pytest.mark.parametrize("rate", [0.1, 0.01, 1e-4])
def test_llr_threshold_bounds_gaussian_false_accepts(rate):
    variances = np.linspace(0.01, 60, 6000)
    false_accepts = norm.sf(compute_llr_threshold(rate, 1).score, -variances / 2, np.sqrt(variances))
    assert false_accepts.max() == pytest.approx(rate, rel=1e-3)


def test_cohort_threshold_false_accept_rate():
    scores = np.random.default_rng(0).normal(3, 2, (4000, 41))
    is_accepted = [row[0] > compute_cohort_threshold(row[1:], 0.05) for row in scores]
    assert np.mean(is_accepted) == pytest.approx(0.05, abs=0.015)


def test_threshold_offset_ignores_duplicate_speaker():
    assert compute_threshold_offset(np.array([9.0])) == 0
    assert compute_threshold_offset(np.array([9.0, 0.1, -0.2])) == 0
    assert compute_threshold_offset(np.full(100, 2.0)) == pytest.approx(2, abs=0.15)
