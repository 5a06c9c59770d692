"""A short dialogue for the tests of the diarization commands."""

import numpy as np
import pytest
import soundfile

from scripts.simulate import RATE, synthesize_voice


@pytest.fixture
def dialogue_path(tmp_path, monkeypatch):
    """`talk.wav` in the working directory: speakers 12 and 13 alternate in four turns of 5 s."""
    monkeypatch.chdir(tmp_path)
    turns = [synthesize_voice(12 + index % 2, 0, 10 + index, 5) for index in range(4)]
    soundfile.write("talk.wav", np.concatenate(turns), RATE)
    return tmp_path / "talk.wav"
