"""Arrays and streams as audio."""

import os
import sys

import numpy as np
import pytest

from spkid.audio import waveform
from spkid.audio.streams import resolve_audio_path
from spkid.errors import NotAudio
from spkid.inference.recording import Recording, load_speaker_channels
from tests.layouts import RATE, generate_noise
from tests.limits import run_with_resource_limits

SAMPLES = generate_noise(0, 0, seconds=2)
PCM = (SAMPLES * 2**15).astype(np.int16)
EQUIVALENT_ARRAYS = {
    "row": SAMPLES[None],
    "column": SAMPLES[:, None],
    "two_rows": np.stack([SAMPLES, SAMPLES]),
    "list": PCM.tolist(),
    "pcm16_in_int64_row": PCM.astype(np.int64)[None],
    "pcm16_in_int32": PCM.astype(np.int32),
    "pcm32": PCM.astype(np.int32) << 16,
    "pcm32_in_int64": PCM.astype(np.int64) << 16,
    "pcm64": PCM.astype(np.int64) << 48,
}


@pytest.mark.parametrize("array", EQUIVALENT_ARRAYS.values(), ids=EQUIVALENT_ARRAYS)
def test_array_layout_and_dtype_preserve_samples(array):
    np.testing.assert_array_equal(Recording.from_audio((array, RATE)).waveform.samples(RATE), SAMPLES)


def test_channel_selection_in_channels_first_array():
    call = np.stack([np.r_[SAMPLES, 0 * SAMPLES], np.r_[0 * SAMPLES, SAMPLES]])
    np.testing.assert_array_equal(
        Recording.from_audio((call, RATE), channel=1).waveform.samples(RATE), call[1]
    )
    channels = load_speaker_channels((call, RATE))
    np.testing.assert_array_equal([channel.waveform.samples(RATE) for channel in channels], call)


def test_read_segments_across_batches_and_past_end(monkeypatch):
    monkeypatch.setattr(waveform, "SEGMENT_BATCH_SECONDS", 1)
    samples = np.arange(1, 451, dtype=np.float32)
    intervals = np.array([[0, 30], [20, 250], [380, 390], [440, 460]])
    batches = waveform.Waveform.from_samples(samples, 100).read_segments(100, intervals)
    expected = [np.pad(samples, (0, 10))[start:end].tolist() for start, end in intervals]
    assert [segment.tolist() for batch in batches for segment in batch] == expected


def test_resolve_audio_path_closed_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(NotAudio, match="standard input, which is closed"):
        resolve_audio_path("-")


def test_resolve_audio_path_unreadable_standard_input(monkeypatch, tmp_path):
    with open(os.open(tmp_path / "output", os.O_WRONLY | os.O_CREAT)) as write_only_file:
        monkeypatch.setattr(sys, "stdin", write_only_file)
        with pytest.raises(NotAudio, match="Cannot read the standard input"):
            resolve_audio_path("-")


@pytest.mark.parametrize(
    "statement",
    [
        "resolve_audio_path(bytes(10**5))",
        "Waveform(np.ones(10**5, np.float32), 100, 1000, is_shared=True).blocks(100)",
    ],
)
def test_temporary_file_error_names_directory(monkeypatch, tmp_path, statement):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = f"""
        import numpy as np
        from spkid.audio.streams import resolve_audio_path
        from spkid.audio.waveform import Waveform
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        {statement}
    """
    assert f"Cannot write a temporary file in {tmp_path}: File too large" in run_with_resource_limits(code)
    assert not list(tmp_path.iterdir())
