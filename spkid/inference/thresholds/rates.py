"""False-accept rates: parsing them, and dividing one among several speakers."""

import math

from spkid.errors import SpkidError

MAX_RATE = 0.5
MIN_AMBIGUOUS_RATE = 0.1
"""A text without `%` is refused from here: `0.5` may mean 0.5%, and would accept half of all impostors."""

Rate = float | str
"""A fraction, or a text such as `0.001` or `0.1%`."""


def parse_rate(far: Rate) -> float:
    """Validate the false-accept rate `far`, and return it as a fraction."""
    rate = _parse_rate_text(far) if isinstance(far, str) else far
    if not 0 < rate <= MAX_RATE:
        raise SpkidError(
            f"The false-accept rate must be above 0 and at most {MAX_RATE}, got {rate:g}. For 1%, give 0.01."
        )
    return float(rate)


def _parse_rate_text(far: str) -> float:
    text = far.strip().replace(",", ".")
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        raise SpkidError(f"The false-accept rate {far} is not a rate such as 0.01 or 1%.") from None
    if text.endswith("%"):
        return number / 100
    if number >= MIN_AMBIGUOUS_RATE:
        raise SpkidError(
            f"The false-accept rate {far} could be a fraction or a percentage. "
            f"Write it with a % sign, such as {far}%."
        )
    return number


def compute_trial_rate(rate: float, speaker_count: int) -> float:
    """Return the rate of one trial at which an impostor matches any of `speaker_count` speakers at `rate`."""
    return -math.expm1(math.log1p(-rate) / speaker_count)
