"""MLLR against a separate weighted least-squares fit for each dimension."""

import numpy as np
import pytest

from spkid.models.gmm.mllr import MllrEstimator, assign_regression_classes
from tests.mixtures import make_random_gmm

GAUSSIAN_COUNT = 40
FEATURE_DIM = 4
UBM = make_random_gmm(GAUSSIAN_COUNT, FEATURE_DIM)
CLASSES = np.arange(GAUSSIAN_COUNT) % 2


def simulate_statistics(frames_per_gaussian):
    """Return `counts` [G] and `sums` [G, D] whose means are randomly offset from the UBM's."""
    rng = np.random.default_rng(0)
    counts = rng.uniform(0.5, 1.5, GAUSSIAN_COUNT) * frames_per_gaussian
    sums = counts[:, None] * (UBM.means + rng.normal(size=UBM.means.shape))
    return counts.astype(np.float32), sums.astype(np.float32)


def compute_expected_means(counts, sums, block_size, gaussian_mask=True):
    """Regress each dimension of the observed means on the UBM's means in its block."""
    means = np.empty(UBM.means.shape)
    for dim in range(FEATURE_DIM):
        block_start = dim // block_size * block_size
        inputs = np.column_stack(
            [np.ones(GAUSSIAN_COUNT), UBM.means[:, block_start : block_start + block_size]]
        )
        weights = np.sqrt(counts / UBM.variances[:, dim]) * gaussian_mask
        coefficients = np.linalg.lstsq(inputs * weights[:, None], sums[:, dim] / counts * weights)[0]
        means[:, dim] = inputs @ coefficients
    return means


def adapt_means(counts, sums, block_count, prior_counts=0.0):
    estimator = MllrEstimator(UBM.means, UBM.variances, CLASSES, block_count, prior_counts)
    transforms = estimator.estimate_transforms(counts[None], sums[None])
    assert not transforms[:, :, ~estimator.parameter_mask].any()
    return estimator.apply_transforms(transforms)[0]


@pytest.mark.parametrize("block_count", [1, 2, 4])
def test_mllr_matches_regression_per_class(block_count):
    counts, sums = simulate_statistics(frames_per_gaussian=20)
    means = adapt_means(counts, sums, block_count)
    for class_index in (0, 1):
        is_member = class_index == CLASSES
        expected = compute_expected_means(counts, sums, FEATURE_DIM // block_count, is_member)
        np.testing.assert_allclose(means[is_member], expected[is_member], atol=2e-3)


@pytest.mark.parametrize(
    ("frames_per_gaussian", "block_size"), [(0.5, 4), (0.25, 1)], ids=["global", "diagonal"]
)
def test_mllr_backs_off_on_short_speech(frames_per_gaussian, block_size):
    counts, sums = simulate_statistics(frames_per_gaussian)
    expected = compute_expected_means(counts, sums, block_size)
    np.testing.assert_allclose(adapt_means(counts, sums, block_count=1), expected, atol=2e-3)


def test_mllr_without_speech_returns_ubm_means():
    counts, sums = simulate_statistics(frames_per_gaussian=0.01)
    np.testing.assert_allclose(adapt_means(counts, sums, block_count=1), UBM.means, atol=1e-6)


def test_mllr_with_strong_prior_returns_ubm_means():
    counts, sums = simulate_statistics(frames_per_gaussian=20)
    np.testing.assert_allclose(
        adapt_means(counts, sums, block_count=1, prior_counts=1e6), UBM.means, atol=1e-3
    )


def test_assign_regression_classes_groups_nearby_gaussians():
    classes = assign_regression_classes(
        UBM.means + 50 * CLASSES[:, None], UBM.variances, class_count=2, seed=0
    )
    assert abs(np.corrcoef(classes, CLASSES)[0, 1]) == pytest.approx(1)
