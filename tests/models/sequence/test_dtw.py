"""Dynamic time warping against its recurrence."""

import numpy as np
import pytest

from spkid.models.sequence import dtw


def compute_expected_distance(test, template):
    costs = np.full((len(test) + 1, len(template) + 1), np.inf)
    costs[0, 0] = 0
    for i, j in np.ndindex(len(test), len(template)):
        distance = np.linalg.norm(test[i] - template[j])
        costs[i + 1, j + 1] = min(
            costs[i, j] + 2 * distance, costs[i, j + 1] + distance, costs[i + 1, j] + distance
        )
    return costs[-1, -1] / (len(test) + len(template))


@pytest.mark.parametrize("feature_offset", [0, 1000])
def test_compute_dtw_distances_matches_recurrence_across_blocks(feature_offset, monkeypatch):
    monkeypatch.setattr(dtw, "MAX_BLOCK_ELEMENTS", 1)
    rng = np.random.default_rng(0)

    def simulate_frames(frame_count):
        return (feature_offset + rng.normal(size=(frame_count, 5))).astype(np.float32)

    template_lengths = [1, *rng.integers(1, 20, 40)]
    tests = [simulate_frames(length) for length in (1, 7, 40)]
    templates = [simulate_frames(length) for length in template_lengths]

    expected = [[compute_expected_distance(test, template) for template in templates] for test in tests]
    np.testing.assert_allclose(dtw.compute_dtw_distances(tests, templates), expected, rtol=1e-4)


def test_compute_dtw_distances_on_slowed_and_reversed_frames():
    frames = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
    templates = [frames.repeat(3, axis=0), frames[::-1]]

    slower_distance, reversed_distance = dtw.compute_dtw_distances([frames], templates)[0]

    assert slower_distance < 0.01
    assert reversed_distance > 1
