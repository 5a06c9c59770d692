"""The quantile of Student's t distribution. Importing SciPy's would add half to `identify`'s time."""

import math
from functools import lru_cache

import numpy as np

BISECTION_STEPS = 50
MAX_ROUNDING_ERROR = 1e-14
"""It is added to each tail probability, so that a rate too small to resolve gets too high a quantile."""


@lru_cache
def compute_student_quantile(degrees_of_freedom: int, rate: float) -> float:
    """Return the value that Student's t exceeds with the probability `rate`.

    The distribution function is a finite series in the angle atan(t / sqrt(`degrees_of_freedom`)), as in
    Abramowitz and Stegun, 26.7.3 and 26.7.4.
    """
    is_odd = degrees_of_freedom % 2
    powers = np.arange(is_odd, degrees_of_freedom - 1, 2)
    coefficients = np.cumprod(np.maximum(powers - 1, 1) / np.maximum(powers, 1))

    def compute_tail_probability(angle: float) -> float:
        cosine_powers = np.exp(-powers / 2 * math.log1p(math.tan(angle) ** 2))
        series = math.sin(angle) * float(coefficients @ cosine_powers)
        return (1 - ((angle + series) * 2 / math.pi if is_odd else series)) / 2

    lower_angle = -math.pi / 2
    upper_angle = math.pi / 2
    for _ in range(BISECTION_STEPS):
        angle = (lower_angle + upper_angle) / 2
        if compute_tail_probability(angle) + MAX_ROUNDING_ERROR > rate:
            lower_angle = angle
        else:
            upper_angle = angle
    return math.sqrt(degrees_of_freedom) * math.tan(upper_angle)
