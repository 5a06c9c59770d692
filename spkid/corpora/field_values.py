"""Parsing of a row's role, sex, times and channel. Each parser raises ValueError for an invalid value."""

import math

from spkid.audio.clips import CHANNEL_INDEX_BY_NAME

TRAIN_ROLE = "train"
"""A provisional role. It becomes `enrol` for the speakers who are tested, and `background` for the others."""
UNLABELED_SPEAKER = "(unknown)"
"""The speaker of a row that may omit it, such as one with the role `unknown`."""
UNLABELED_ROLES = ("unknown", "adapt")
"""The roles whose rows may omit the speaker."""
ROLE_BY_ALIAS = {
    "": "",
    **dict.fromkeys(["background", "ubm", "world"], "background"),
    "adapt": "adapt",
    **dict.fromkeys(["enrol", "enroll", "enrolment", "enrollment"], "enrol"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "probe"], "test"),
    **dict.fromkeys(["unknown", "impostor", "imposter"], "unknown"),
    **dict.fromkeys(["train", "training"], TRAIN_ROLE),
}
DEVELOPMENT_SPLITS = {"dev", "devel", "development", "val", "valid", "validation"}
SEX_BY_ALIAS = {
    **dict.fromkeys(["", "u", "x", "?", "-", "na", "n/a", "unknown", "other"], ""),
    **dict.fromkeys(["non-binary", "transgender", "intersex", "do_not_wish_to_say"], ""),
    **dict.fromkeys(["m", "male", "man", "h", "homme", "male_masculine"], "m"),
    **dict.fromkeys(["f", "female", "woman", "w", "femme", "female_feminine"], "f"),
}
MAX_SECONDS = 1e9
MAX_CHANNEL_DIGITS = 3
DURATION_TOLERANCE_SECONDS = 0.011
"""A segment is a whole recording if their durations differ by at most this rounding error."""


def parse_role(text: str) -> str:
    """Return one of the `ROLES`, `TRAIN_ROLE`, or the empty string for no role."""
    try:
        return ROLE_BY_ALIAS[text.lower()]
    except KeyError:
        raise ValueError(f"the role is '{text}'; write background, enrol, test, unknown or adapt") from None


def parse_sex(text: str) -> str:
    """Return `m`, `f`, or the empty string for any other or an unknown sex."""
    try:
        return SEX_BY_ALIAS[text.lower()]
    except KeyError:
        raise ValueError(f"the sex is '{text}'; write m, f or nothing") from None


def parse_segment_times(start: str, end: str = "", duration: str = "") -> tuple[float, float]:
    """Return the start and the end in seconds. Without `end` or `duration`, the end is -1."""
    start_seconds = parse_seconds(start or "0", "start")
    end_seconds = parse_seconds(end or "-1", "end")
    if duration and not end:
        end_seconds = round(start_seconds + parse_seconds(duration, "duration"), 9)
    if start_seconds < 0 or (end_seconds <= start_seconds and end_seconds != -1):
        raise ValueError(
            f"the segment runs from {start_seconds:g} to {end_seconds:g} s; it must start at 0 or later, and "
            "end after its start"
        )
    return start_seconds, end_seconds


def parse_channel_field(text: str) -> int:
    """Return the channel's index from 0, or -1 if `text` is empty. A spreadsheet's `1.0` is accepted."""
    if text.lower() in CHANNEL_INDEX_BY_NAME:
        return CHANNEL_INDEX_BY_NAME[text.lower()]
    digits = text.removesuffix(".0").removesuffix(",0")
    if not digits.isdecimal() or len(digits) > MAX_CHANNEL_DIGITS:
        raise ValueError(f"the channel is '{text}'; write A, B, left, right or a number from 0")
    return int(digits)


def parse_seconds(text: str, column: str) -> float:
    """Parse a finite number with a decimal point or comma. `column` is its name for the error message."""
    try:
        seconds = float(text.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not abs(seconds) < MAX_SECONDS:
        raise ValueError(f"the {column} is '{text}'; write a number of seconds")
    return seconds
