"""The quality measures, against their definitions."""

import numpy as np
import pytest

from spkid.audio.waveform import Waveform
from spkid.scoring.calibration import apply_calibration, train_calibration
from spkid.scoring.quality_measures import (
    compute_signal_measures,
    compute_trial_quality,
    measure_signal,
    train_quality_calibration,
)


@pytest.mark.parametrize("rate", [8000, 44100])
@pytest.mark.parametrize("gain, offset, padding_seconds", [(1, 0, 0), (0.03, 0, 0), (1, 0.1, 0), (1, 0, 9)])
def test_measure_signal_finds_duration_and_snr(rate, gain, offset, padding_seconds):
    """A tone of 2 s is 35 dB above 5 s of noise."""
    samples = np.random.default_rng(0).normal(0, 0.2 / 2**0.5 * 10 ** (-35 / 20), 5 * rate)
    samples[rate : 3 * rate] += 0.2 * np.sin(2 * np.pi * 400 * np.arange(2 * rate) / rate)
    samples = np.pad(gain * samples + offset, (0, padding_seconds * rate)).astype(np.float32)
    seconds, snr_db = measure_signal(Waveform.from_samples(samples, rate))
    assert seconds == pytest.approx(2, abs=0.06)
    assert snr_db == pytest.approx(35, abs=1)


@pytest.mark.parametrize("sample_count", [10, 16000])
def test_measure_signal_finite_for_silence(sample_count):
    signal = measure_signal(Waveform.from_samples(np.zeros(sample_count, np.float32), 16000))
    assert np.isfinite(list(compute_signal_measures(signal[None], np.array([0])).values())).all()


def test_compute_signal_measures_pools_groups():
    measures = compute_signal_measures(np.array([[1, 10], [2, 5], [3, 30]]), np.array([1, 0, 1]))
    np.testing.assert_allclose(measures["duration"], np.log([2, 4]))
    np.testing.assert_allclose(measures["snr"], [5, 25])


def test_compute_trial_quality_symmetric():
    sides = np.array([1, 5, np.nan]), np.array([2, 3, 7])
    assert compute_trial_quality(*sides).tolist() == [1, 3, 7, 2, 5, 7]
    assert compute_trial_quality(*sides[::-1]).tolist() == [1, 3, 7, 2, 5, 7]


def test_train_quality_calibration_retains_measure_with_outlier():
    """The measure is the log precision of the score, and one trial has an extreme value."""
    rng = np.random.default_rng(0)
    is_target = np.arange(4000) % 2 == 0
    quality = rng.normal(0, 0.5, (len(is_target), 1))
    scores = np.where(is_target, 1, -1)[:, None] + rng.normal(0, np.exp(-quality / 2))
    quality[0] = -8
    scores[0] = 0
    assert not train_calibration(scores, quality, is_target, 0)["weights"][1::2].any()
    llrs = apply_calibration(scores, quality, train_quality_calibration(scores, quality, is_target, 0))
    expected_llrs = (2 * scores * np.exp(quality))[:, 0]
    assert np.median(abs(llrs - expected_llrs)) < 0.25


def test_train_quality_calibration_warns_without_monotonic_fit(caplog):
    is_target = np.arange(100) % 2 == 0
    quality = np.random.default_rng(0).normal(size=(100, 2))
    train_quality_calibration(np.where(is_target, -1.0, 1.0)[:, None], quality, is_target, 0)
    assert "omits all quality measures" in caplog.text
