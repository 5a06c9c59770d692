"""The pitch, voicing and duration contours."""

import numpy as np
import pytest
import soundfile
from scipy.signal import lfilter

from spkid.config.load import load_config
from spkid.features.extractor import Features
from spkid.features.postprocessing import postprocess_features
from spkid.features.prosody import DEFAULT_PITCH_HZ
from spkid.ragged_offsets import RaggedOffsets
from spkid.systems.system import System

PITCH_COLUMN = -3
VOICING_COLUMN = -2
DURATION_COLUMN = -1


def build_front_end(*overrides):
    return System(load_config("prosody", overrides)).get_method(Features)


def extract_static_features(blocks, *overrides):
    return build_front_end(*overrides).compute_static_features([blocks])[0]


def synthesize_vowel(pitch_hz, rate=16000):
    """Return the harmonics of `pitch_hz`, which has a value for each sample, through one formant."""
    phase = 2 * np.pi * np.cumsum(pitch_hz) / rate
    excitation = sum(np.sin(order * phase) / order for order in range(1, 9))
    return lfilter([0.02], [1, -1.8 * np.cos(2 * np.pi * 600 / rate), 0.81], excitation).astype(np.float32)


def get_pitch_hz(features):
    return DEFAULT_PITCH_HZ * np.exp(features[:, PITCH_COLUMN])


def compute_errors_against_pyin(samples):
    """Return the relative pitch error on each frame that librosa's pYIN marks as voiced."""
    import librosa

    actual = get_pitch_hz(extract_static_features([samples]))
    # librosa centers frame n on sample n * hop, and spkid half a window later.
    expected, is_voiced, _ = librosa.pyin(
        samples[200:], fmin=60, fmax=450, sr=16000, frame_length=1024, hop_length=160, resolution=0.2
    )
    frame_count = min(len(actual), len(expected))
    return abs(actual[:frame_count] / expected[:frame_count] - 1)[is_voiced[:frame_count]]


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("pitch_hz", [70, 110, 220, 400])
def test_constant_pitch(pitch_hz, rate):
    vowel = synthesize_vowel(np.full(rate // 2, pitch_hz), rate)
    features = extract_static_features([vowel], f"features.rate={rate}")
    np.testing.assert_allclose(get_pitch_hz(features)[5:-5], pitch_hz, rtol=0.015)


def test_pitch_matches_pyin_on_noisy_glide():
    vowel = synthesize_vowel(np.geomspace(90, 300, 24000))
    noise = np.random.default_rng(0).normal(0, vowel.std() / 5, 24000).astype(np.float32)
    errors = compute_errors_against_pyin(vowel + noise)
    assert len(errors) > 130
    assert np.quantile(errors, 0.95) < 0.02


def test_pitch_matches_pyin_on_real_speech(real_data):
    paths = sorted((real_data / "LibriSpeech").rglob("*.opus"))[::800]
    utterances = [soundfile.read(path, 48000, dtype="float32")[0] for path in paths]
    errors = np.concatenate(list(map(compute_errors_against_pyin, utterances)))
    assert np.median(errors) < 0.015
    assert np.mean(errors > 0.2) < 0.08


def test_duration_and_voicing_follow_voiced_runs():
    noise = np.random.default_rng(0).normal(0, 0.02, 4800).astype(np.float32)
    blocks = [synthesize_vowel(np.full(9600, 120)), noise, synthesize_vowel(np.full(3200, 120))]
    features = extract_static_features(blocks)
    np.testing.assert_allclose(np.exp(features[[29, 74, 100], DURATION_COLUMN]), [60, 30, 20], atol=4)
    assert features[[29, 100], VOICING_COLUMN].min() > 0.9
    assert np.median(features[65:85, VOICING_COLUMN]) < 0.6


def test_appended_contours_independent_of_blocks_and_cmvn():
    front_end = build_front_end("features.prosody=appended", "features.normalise=mean")
    vowel = synthesize_vowel(np.full(8000, 200))
    features = front_end.compute_static_features([np.split(vowel, [1, 3000])])[0]
    expected_cepstra = extract_static_features([vowel], "features.prosody=none")
    np.testing.assert_allclose(features[:, :PITCH_COLUMN], expected_cepstra, atol=1e-2)
    np.testing.assert_allclose(features[:, PITCH_COLUMN:], extract_static_features([vowel])[:, 1:], atol=1e-4)
    frames = postprocess_features(features, RaggedOffsets([len(features)]), front_end.settings).frames
    assert np.median(get_pitch_hz(frames[:, : features.shape[1]])) == pytest.approx(200, rel=0.01)


@pytest.mark.parametrize("sample_count", [1, 100, 8000])
def test_contours_finite_for_silence(sample_count):
    assert np.isfinite(extract_static_features([np.zeros(sample_count, np.float32)])).all()
