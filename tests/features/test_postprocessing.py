"""Deltas, the energy VAD and CMVN."""

import numpy as np
import pytest
import python_speech_features
from hypothesis import given
from hypothesis import strategies as st

from scripts.simulate import synthesize_voice
from spkid.features.cepstra import build_cepstral_tables, compute_cepstra
from spkid.features.postprocessing import apply_cmvn, compute_deltas, make_energy_vad, postprocess_features
from spkid.features.settings import FeatureSettings
from spkid.ragged_offsets import RaggedOffsets, concatenate_with_offsets

FRAMES = np.random.default_rng(0).normal(3, 2, (50, 4)).astype(np.float32)


@pytest.mark.parametrize(("frame_count", "width"), [(50, 2), (50, 3), (1, 2), (2, 3)])
def test_deltas_match_python_speech_features(frame_count, width):
    frames = FRAMES[:frame_count]
    actual = compute_deltas(frames, RaggedOffsets([frame_count]), width)
    np.testing.assert_allclose(actual, python_speech_features.delta(frames, width), atol=1e-5)


@pytest.mark.parametrize("normalizes_variance", [False, True])
@pytest.mark.parametrize("window_frames", [None, 11, 20, 80])
def test_cmvn_matches_formula(normalizes_variance, window_frames):
    width = min(window_frames or 50, 50)
    for row, actual in enumerate(apply_cmvn(FRAMES, RaggedOffsets([50]), normalizes_variance, window_frames)):
        start = min(max(row - width // 2, 0), 50 - width)
        window = FRAMES[start : start + width]
        expected = (FRAMES[row] - window.mean(0)) / (window.std(0) if normalizes_variance else 1)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_cmvn_kept_mean_fraction():
    actual = apply_cmvn(FRAMES, RaggedOffsets([50]), True, None, np.float32([0, 0.25, 1, 0]))
    np.testing.assert_allclose(actual, (FRAMES - [1, 0.75, 0, 1] * FRAMES.mean(0)) / FRAMES.std(0), atol=1e-4)


@pytest.mark.parametrize("log_gain", [0, -7, 20])
def test_energy_vad_independent_of_gain(log_gain):
    log_energies = np.repeat([-12.0, 0.0, -3.0, -12.0], 25) + log_gain
    is_speech = make_energy_vad(30, 3).detect_activity(log_energies)
    assert is_speech.tolist() == [False] * 25 + [True] * 50 + [False] * 25


@pytest.mark.parametrize("normalise", ["none", "mean", "variance"])
def test_features_independent_of_gain_and_dc_offset(normalise):
    settings = FeatureSettings(normalise=normalise, deltas=2)

    def extract_features(samples):
        cepstra, offsets = compute_cepstra([[samples]], settings, build_cepstral_tables(settings))
        return postprocess_features(cepstra, offsets, settings).frames

    samples = synthesize_voice(3, 0, 0)
    expected = extract_features(samples)
    np.testing.assert_allclose(extract_features(samples / 32), expected, atol=0.01)
    np.testing.assert_allclose(extract_features(samples + 0.2), expected, atol=0.05)


def test_postprocess_features_constant_input():
    settings = FeatureSettings(normalise="variance")
    features = postprocess_features(np.ones((9, 30), np.float32), RaggedOffsets([9]), settings)
    assert len(features.source_rows) == 9
    np.testing.assert_allclose(features.frames, 0, atol=1e-3)


@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=6),
    st.sampled_from(["none", "mean", "variance"]),
    st.sampled_from([None, 0.3]),
    st.sampled_from([None, 30]),
)
def test_postprocess_features_independent_of_batching(lengths, normalise, sliding, vad):
    settings = FeatureSettings(normalise=normalise, sliding=sliding, vad=vad, deltas=2, keep_mean=0.25)
    rng = np.random.default_rng(lengths)
    recordings = [rng.normal(rng.uniform(-9, 9), 5, (length, 4)).astype(np.float32) for length in lengths]
    batch = postprocess_features(*concatenate_with_offsets(recordings), settings)
    for recording, actual in zip(recordings, batch.offsets.split(batch.frames), strict=True):
        expected = postprocess_features(recording, RaggedOffsets([len(recording)]), settings).frames
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
