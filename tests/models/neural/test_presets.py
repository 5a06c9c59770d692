"""The front ends of WeSpeaker's and NeMo's exports, and `embed` with a network as its model."""

import kaldi_native_fbank
import numpy as np
import pytest
import soundfile
from scipy.signal import lfilter, windows

from scripts.simulate import RATE
from spkid import SpkidError, embed, read_vectors
from spkid.config.load import load_config
from spkid.inference.model_file import compute_content_key
from spkid.models.neural.extractor import Neural
from spkid.models.neural.nemo_features import compute_nemo_features
from spkid.systems.system import System
from tests.models.neural.extraction import SAMPLES, compute_kaldi_fbank, extract_embedding
from tests.networks import make_random_weights, write_nemo_network, write_network

SHERPA_NEMO_METADATA = {
    "framework": "nemo",
    "sample_rate": "16000",
    "feature_normalize_type": "per_feature",
    "window_size_ms": "20",
    "window_stride_ms": "10",
    "window_type": "hann",
    "feat_dim": "64",
}


def compute_reference_nemo_features(samples, filter_count=80, window_samples=400):
    """NeMo's steps, frame by frame, with kaldi-native-fbank's implementation of librosa's mel filters."""
    mel_options = kaldi_native_fbank.MelBanksOptions()
    mel_options.num_bins = filter_count
    mel_options.low_freq = 0
    mel_options.is_librosa = True
    frame_options = kaldi_native_fbank.FrameExtractionOptions()
    filters = kaldi_native_fbank.MelBanks(mel_options, frame_options).get_matrix()
    padded = np.pad(lfilter([1, -0.97], 1, samples), window_samples // 2, "reflect")
    frames = [padded[center : center + window_samples] for center in range(0, len(samples) + 1, 160)]
    powers = abs(np.fft.rfft(frames * windows.hann(window_samples, sym=True), 512)) ** 2
    features = np.log(powers @ filters.T + 2**-24)
    return (features - features.mean(0)) / (features.std(0, ddof=1) + 1e-5)


def compute_nemo_embedding(features):
    return np.maximum(features, 0).mean(0) @ make_random_weights()[: features.shape[1]]


def compute_wespeaker_embedding(samples):
    frames = compute_kaldi_fbank(samples * 2**15, window_type="hamming")
    return abs(frames - frames.mean(0)).mean(0) @ make_random_weights()


@pytest.mark.parametrize(("filter_count", "window_ms", "gain"), [(80, 25, 1), (64, 20, 1), (80, 25, 1e-3)])
def test_nemo_features_match_reference(filter_count, window_ms, gain):
    expected = compute_reference_nemo_features(gain * SAMPLES, filter_count, 16 * window_ms)
    actual = compute_nemo_features(gain * SAMPLES, RATE, filter_count, window_ms)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("sample_count", [1, 159, 160, 4000])
def test_nemo_features_of_silence_are_zero(sample_count):
    features = compute_nemo_features(np.zeros(sample_count, np.float32), RATE, 80, 25)
    np.testing.assert_allclose(features, 0, atol=1e-6)


@pytest.mark.parametrize("whole_utterance", [False, True])
def test_nemo_preset_passes_length_and_selects_embedding(tmp_path, whole_utterance):
    samples = SAMPLES[: 299 * 160]  # One window of 300 frames.
    path = str(write_nemo_network(tmp_path / "n.onnx"))
    actual = extract_embedding(samples, model=path, preset="nemo", whole_utterance=whole_utterance)
    expected = compute_nemo_embedding(compute_reference_nemo_features(samples))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_sherpa_nemo_metadata_sets_front_end(tmp_path):
    path = str(write_nemo_network(tmp_path / "n.onnx", 64, **SHERPA_NEMO_METADATA))
    expected = compute_nemo_embedding(compute_reference_nemo_features(SAMPLES, 64, 320))
    np.testing.assert_allclose(extract_embedding(model=path, whole_utterance=True), expected, atol=2e-3)


def test_wespeaker_preset_matches_kaldi_fbank(tmp_path):
    samples = SAMPLES / 1000  # At a full scale of 1, these would reach the energy floor.
    path = str(write_network(tmp_path / "n.onnx"))
    actual = extract_embedding(samples, model=path, preset="wespeaker", whole_utterance=True)
    np.testing.assert_allclose(actual, compute_wespeaker_embedding(samples), atol=0.05)


@pytest.mark.parametrize(
    ("metadata", "settings", "message"),
    [
        ({}, {}, "neural.preset.*wespeaker or nemo"),
        ({}, {"preset": "wespeaker", "output": "embs"}, "cannot run on.*neural.preset"),
        ({}, {"preset": "wespeaker", "output": "embs", "input": "transposed"}, r"takes \[\?,80,\?\] and \["),
        ({"framework": "nemo"}, {"preset": "wespeaker"}, "preset is wespeaker, but .* is from nemo"),
        ({"framework": "nemo", "window_type": "hamming"}, {}, "window_type: expected 'hann', got 'hamming'"),
        ({"framework": "nemo", "feat_dim": "many"}, {}, "feat_dim must be a positive integer, got 'many'"),
    ],
)
def test_unsuitable_front_end_rejected(tmp_path, metadata, settings, message):
    with pytest.raises(SpkidError, match=message):
        extract_embedding(model=str(write_nemo_network(tmp_path / "n.onnx", **metadata)), **settings)


def test_preset_changes_keys_only_when_set():
    overrides = [[], ["neural.whole_utterance=true"], ["neural.preset=nemo"], ["neural.preset=wespeaker"]]
    systems = [System(load_config("pretrained", ["scorer=cosine", *keys])) for keys in overrides]
    has_preset = ["preset" in system.get_method(Neural).get_cache_settings() for system in systems]
    assert has_preset == [False, False, True, True]
    assert len({compute_content_key([system], {}) for system in systems}) == len(systems)


def test_embed_command_takes_network(spkid, tmp_path):
    soundfile.write(tmp_path / "a.wav", SAMPLES, RATE, "FLOAT")
    network = write_network(tmp_path / "n.onnx")
    arguments = "embed", network, tmp_path / "a.wav", "--out", tmp_path / "xvector.ark"
    assert "embed --preset" in spkid(*arguments, status=2).stderr
    assert not (tmp_path / "xvector.ark").exists()
    spkid(*arguments, "--preset", "wespeaker", "--whole-utterance")
    actual = read_vectors(tmp_path / "xvector.scp")["a"]
    np.testing.assert_allclose(actual, compute_wespeaker_embedding(SAMPLES), atol=0.5)  # For bfloat16.


def test_embed_takes_hub_name(tmp_path, monkeypatch):
    monkeypatch.setenv("SPKID_MODELS", str(write_nemo_network(tmp_path / "a--b--n.onnx").parent))
    embeddings = embed("hf:a/b/n.onnx", (SAMPLES, RATE), preset="nemo", whole_utterance=True).vectors
    expected = compute_nemo_embedding(compute_reference_nemo_features(SAMPLES))
    np.testing.assert_allclose(embeddings["audio"], expected, atol=0.1)


@pytest.mark.parametrize(
    ("model", "preset", "message"),
    [
        ("pretrained", "nemo", "A model file has its own settings"),
        ("n.onnx", "kaldi", "wespeaker or nemo, got 'kaldi'"),
        ("missing.onnx", "nemo", "There is no network missing.onnx"),
    ],
)
def test_embed_rejects_invalid_network_options(model, preset, message):
    with pytest.raises(SpkidError, match=message):
        embed(model, (SAMPLES, RATE), preset=preset)
