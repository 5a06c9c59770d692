"""The parameters of the energy VAD."""

import numpy as np
import pytest

from spkid.audio.vad import EnergyVad, dilate_mask
from spkid.ragged_offsets import RaggedOffsets

NOISY_LEVELS_DB = np.repeat([-4.0, 0.0], 50)


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [({}, 50), ({"limits_margin": False}, 0), ({"excludes_noise_frames": True}, 0)],
)
def test_detect_activity_within_noise_margin(options, expected_count):
    assert EnergyVad(30, 6, **options).detect_activity(NOISY_LEVELS_DB).sum() == expected_count


def test_detect_activity_ignores_loud_outliers():
    levels_db = np.repeat([-70.0, -40.0, 0.0], [20, 76, 4])
    assert EnergyVad(30, 6, outlier_percent=0).detect_activity(levels_db).sum() == 4
    assert EnergyVad(30, 6, outlier_percent=0, outlier_count=4).detect_activity(levels_db).sum() == 80


def test_detect_activity_ignores_digital_silence():
    vad = EnergyVad(30, 6)
    levels_db = np.r_[NOISY_LEVELS_DB, np.full(50, -200)]
    assert vad.detect_activity(levels_db, is_audible=vad.find_audible_frames(levels_db)).sum() == 50


def test_detect_activity_thresholds_recordings_separately():
    levels_db = np.r_[NOISY_LEVELS_DB, NOISY_LEVELS_DB - 50]
    actual = EnergyVad(30, 6).detect_activity(levels_db, RaggedOffsets([100, 100]))
    np.testing.assert_array_equal(actual, np.tile(NOISY_LEVELS_DB == 0, 2))


def test_dilate_mask_extends_both_sides():
    assert np.flatnonzero(dilate_mask(np.arange(7) == 1, 2)).tolist() == [0, 1, 2, 3]
