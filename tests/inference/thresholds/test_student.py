"""The quantile of Student's t distribution."""

import pytest
from scipy.stats import t

from spkid.inference.thresholds.student import compute_student_quantile

DEGREES_OF_FREEDOM = [1, 2, 3, 4, 11, 28, 999, 10_000]


@pytest.mark.parametrize("degrees_of_freedom", DEGREES_OF_FREEDOM)
def test_compute_student_quantile_matches_scipy(degrees_of_freedom):
    for rate in 0.5, 0.2, 0.01, 1e-4, 1e-8:
        expected = t.isf(rate, degrees_of_freedom)
        assert compute_student_quantile(degrees_of_freedom, rate) == pytest.approx(expected, 1e-5, 1e-9)


@pytest.mark.parametrize("degrees_of_freedom", DEGREES_OF_FREEDOM)
def test_compute_student_quantile_tiny_rate_is_conservative(degrees_of_freedom):
    for rate in 1e-12, 1e-14, 1e-15:
        assert compute_student_quantile(degrees_of_freedom, rate) >= t.isf(rate, degrees_of_freedom)
