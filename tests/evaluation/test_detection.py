"""EER, DCF and Cllr, against llreval, Kaldi and brute force."""

import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llreval.quick_eval import tarnon_2_eer_cllr_mincllr

from spkid.evaluation.metrics.detection import DetectionScores

TIED_SCORES = st.lists(st.integers(-6, 6).map(float), min_size=1, max_size=30)


def make_detection_scores(targets, nontargets):
    return DetectionScores(
        np.append(targets, nontargets), np.arange(len(targets) + len(nontargets)) < len(targets)
    )


def sample_gaussian_scores(distance, count=3000):
    rng = np.random.default_rng(0)
    return rng.normal(distance, 1.3, count), rng.normal(0, 1, 10 * count)


def assert_equals_llreval(targets, nontargets):
    detection = make_detection_scores(targets, nontargets)
    expected = tarnon_2_eer_cllr_mincllr(np.array(targets), np.array(nontargets))
    assert (detection.compute_eer(), detection.compute_cllr(), detection.compute_min_cllr()) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("distance", [0, 1, 4])
def test_eer_and_cllr_match_llreval(distance):
    assert_equals_llreval(*sample_gaussian_scores(distance))


@given(TIED_SCORES, TIED_SCORES)
def test_tied_scores_match_llreval(targets, nontargets):
    assert_equals_llreval(targets, nontargets)


@given(TIED_SCORES, TIED_SCORES, st.sampled_from([0.25, 1, 99]))
def test_thresholds_match_brute_force(targets, nontargets, cost_ratio):
    def compute_rates(threshold):
        return np.mean(np.array(targets) < threshold), np.mean(np.array(nontargets) >= threshold)

    def compute_cost(threshold):
        return np.dot(compute_rates(threshold), (1, cost_ratio)) / min(1, cost_ratio)

    detection = make_detection_scores(targets, nontargets)
    all_thresholds = np.arange(-7, 8)
    min_cost, threshold = detection.compute_min_dcf(cost_ratio)
    assert min_cost == pytest.approx(min(map(compute_cost, all_thresholds)))
    assert min_cost == pytest.approx(compute_cost(np.inf if threshold is None else threshold))
    assert max(compute_rates(detection.compute_eer_threshold())) == min(
        max(compute_rates(threshold)) for threshold in all_thresholds
    )
    nearest = min(map(compute_rates, all_thresholds), key=lambda pair: abs(pair[0] - pair[1]))
    assert detection.compute_nearest_eer() == pytest.approx(np.mean(nearest))


def test_equal_and_separable_scores():
    equal = make_detection_scores([1.0] * 3, [1.0] * 9)
    separable = make_detection_scores([3.0, 4.0], [0.0, 1.0])
    assert (equal.compute_eer(), equal.compute_min_cllr(), equal.compute_min_dcf(99)) == (0.5, 1, (1, None))
    assert (separable.compute_eer(), separable.compute_min_cllr(), separable.compute_eer_threshold()) == (
        0,
        0,
        2,
    )


@pytest.mark.skipif(not shutil.which("compute-eer"), reason="Kaldi is not on PATH")
def test_eer_matches_kaldi():
    targets, nontargets = sample_gaussian_scores(4)
    lines = [f"{score} target\n" for score in targets] + [f"{score} nontarget\n" for score in nontargets]
    kaldi = subprocess.run(["compute-eer", "-"], input="".join(lines), capture_output=True, text=True)
    assert 100 * make_detection_scores(targets, nontargets).compute_eer() == pytest.approx(
        float(kaldi.stdout), abs=0.15
    )
