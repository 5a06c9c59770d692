"""Paths in options that name a file for each recording, or for each of its speakers."""

from pathlib import Path

from spkid.errors import SpkidError

NAME_PLACEHOLDER = "{name}"
SPEAKER_PLACEHOLDER = "{speaker}"


def expand_template(template: Path, recording_id: str, speaker: str = SPEAKER_PLACEHOLDER) -> Path:
    """Return `template` with its placeholders replaced by `recording_id` and `speaker`."""
    return Path(str(template).replace(SPEAKER_PLACEHOLDER, speaker).replace(NAME_PLACEHOLDER, recording_id))


def check_recording_template(option: str, template: Path, recording_count: int) -> None:
    """Raise `SpkidError` unless the value `template` of `option` gives each recording its own path."""
    if recording_count > 1 and NAME_PLACEHOLDER not in str(template):
        raise SpkidError(
            f"Each recording needs its own file for {option}: put {NAME_PLACEHOLDER} in the path {template}."
        )
