"""The loop over recordings that continues past the ones that fail."""

import pytest

from spkid import NoSpeech, SpkidError
from spkid.inference.recording_loop import AUDIO_ERRORS, map_recordings


def return_or_raise(item):
    if isinstance(item, Exception):
        raise item
    return item


def test_map_recordings_yields_errors_in_order():
    items = [1, NoSpeech("a.wav"), 3, SpkidError("b.wav"), 5]
    assert list(map_recordings(return_or_raise, items)) == items


def test_map_recordings_raises_unrecoverable_error():
    with pytest.raises(SpkidError, match="model"):
        list(map_recordings(return_or_raise, [NoSpeech("a.wav"), SpkidError("model")], AUDIO_ERRORS))
