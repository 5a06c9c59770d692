"""The exceptions whose messages are shown to the user, and helpers that format those messages."""

from collections.abc import Iterable, Sequence

MAX_LISTED_ITEMS = 20


class SpkidError(Exception):
    """An error in the input, the config or the environment. The message gives the cause and the remedy."""

    code = "other"
    """The error's identifier in `--json` output."""


class NotAudio(SpkidError):
    """The input cannot be decoded: it is missing, in another format, corrupt or truncated."""

    code = "not_audio"


class NoSpeech(SpkidError):
    """The audio contains only silence, noise, tones or music."""

    code = "no_speech"


class TooLittleSpeech(SpkidError):
    """The speech is shorter than the minimum duration."""

    code = "too_little_speech"


class UnsuitedAudio(SpkidError):
    """The audio has a channel that the model is unreliable on, has several speakers, or exceeds a limit."""

    code = "unsuited_audio"


class UnknownName(SpkidError):
    """No speaker is enrolled under the name."""

    code = "unknown_name"


def format_error_list(heading: str, items: Sequence[str], max_items: int = MAX_LISTED_ITEMS) -> str:
    """Return `heading` and one indented line per item, truncated after `max_items`."""
    lines = [heading, *(f"  {item}" for item in items[:max_items])]
    if len(items) > max_items:
        lines.append(f"  ... and {len(items) - max_items:,} more")
    return "\n".join(lines)


def raise_if_errors(heading: str, messages: Sequence[str], max_items: int = MAX_LISTED_ITEMS) -> None:
    """Raise one `SpkidError` that lists `messages`, unless there are none."""
    if messages:
        raise SpkidError(format_error_list(heading, messages, max_items))


def raise_combined_error(
    heading: str, errors: Sequence[SpkidError], max_items: int = MAX_LISTED_ITEMS
) -> None:
    """Raise one error that lists `errors`, unless there are none. It has their class if they share one."""
    if errors:
        error_classes = set(map(type, errors))
        error_class = error_classes.pop() if len(error_classes) == 1 else SpkidError
        raise error_class(format_error_list(heading, list(map(str, errors)), max_items))


def suggest_closest_match(word: str, choices: Iterable[str]) -> str:
    """Return the end of a message about an unknown `word`: the closest of `choices`, or all of them."""
    from difflib import get_close_matches

    choices = list(choices)
    matches = get_close_matches(word.lower(), choices, n=1, cutoff=0.6)
    return f"did you mean {matches[0]}?" if matches else f"the choices are {', '.join(choices)}"
