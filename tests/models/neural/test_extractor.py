"""The input pipeline, the settings and the verification of the neural embedding extractor."""

import gc
import re
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

from scripts.simulate import RATE
from spkid import SpkidError
from spkid.arrays import normalize_length
from spkid.audio.waveform import Waveform
from spkid.config.load import load_config
from spkid.core.data import Data
from spkid.core.settings import Config
from spkid.inference.model_file import compute_content_key
from spkid.models.neural import extractor, network
from spkid.models.neural.extractor import Neural, split_into_windows
from spkid.models.neural.filter_bank import compute_fbank
from spkid.models.neural.settings import NeuralSettings
from spkid.parallel import map_in_threads, use_threads
from spkid.systems.system import System
from tests.models.neural.extraction import SAMPLES, compute_kaldi_fbank, extract_embedding
from tests.networks import add_logits, make_random_weights, write_network

INPUT_SETTINGS = {"input": "frames", "rate": RATE, "samples": "float", "window": "povey"}


@pytest.fixture(autouse=True)
def disabled_preprocessing(monkeypatch):
    monkeypatch.setattr(extractor, "remove_silence", lambda samples, rate: samples)
    monkeypatch.setattr(extractor, "normalize_peak", lambda samples: samples)


@pytest.mark.parametrize(("rate", "window_type"), [(16000, "povey"), (16000, "hamming"), (22050, "povey")])
def test_fbank_matches_kaldi(rate, window_type):
    samples = SAMPLES + 0.01
    expected = compute_kaldi_fbank(samples, rate, window_type)
    np.testing.assert_allclose(compute_fbank(samples, rate, 80, window_type), expected, atol=0.02)


@given(st.integers(1, 6100))
def test_split_into_windows_covers_input_with_few_lengths(frame_count):
    windows = list(split_into_windows(np.arange(frame_count), 150))
    assert {len(window) for window in windows} <= {200, 300, 450, 600}
    assert len(np.unique(np.concatenate(windows))) >= (
        frame_count if frame_count <= 600 else frame_count - 80
    )


@pytest.mark.parametrize(
    ("layout", "metadata", "settings", "scale", "window_type"),
    [
        ("frames", {"framework": "3d-speaker", "normalize_samples": "1"}, {}, 1, "povey"),
        (
            "frames",
            {"framework": "wespeaker", "normalize_samples": "0"},
            {"normalise": "none"},
            2**15,
            "hamming",
        ),
        ("transposed", {}, INPUT_SETTINGS | {"input": "transposed"}, 1, "povey"),
        ("frames", {}, INPUT_SETTINGS | {"samples": "int16", "window": "hamming"}, 2**15, "hamming"),
    ],
)
def test_network_input_follows_metadata_or_settings(tmp_path, layout, metadata, settings, scale, window_type):
    frames = compute_kaldi_fbank(SAMPLES * scale, window_type=window_type)
    if "normalise" not in settings:
        frames -= frames.mean(0)
    path = write_network(tmp_path / "n.onnx", layout, **metadata)
    expected = abs(frames).mean(0) @ make_random_weights()
    np.testing.assert_allclose(extract_embedding(model=str(path), **settings), expected, atol=0.05)


def test_apply_is_independent_of_threads_and_other_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(extractor, "MAX_CPU_REQUEST_SECONDS", 10)
    settings = INPUT_SETTINGS | {"model": str(write_network(tmp_path / "n.onnx")), "exact": True}
    signals = [np.resize(SAMPLES, seconds * RATE) for seconds in (1, 7, 70, 4, 2)]
    with threadpool_limits(1):
        expected = [extract_embedding(samples, **settings) for samples in signals]
    step = Neural(Config({NeuralSettings: NeuralSettings(**settings)}))
    with use_threads(3), threadpool_limits(1):
        actual = step.apply({"waveform": [Waveform.from_samples(samples, RATE) for samples in signals]})
    np.testing.assert_array_equal(actual["raw"], expected)


def test_apply_runs_windows_of_different_rows_concurrently(tmp_path, monkeypatch):
    barrier = threading.Barrier(3, timeout=30)
    monkeypatch.setattr(Neural, "_run_network", lambda self, rows: np.array([barrier.wait()]))
    settings = NeuralSettings(str(write_network(tmp_path / "n.onnx")), **INPUT_SETTINGS)
    with use_threads(3):
        output = Neural(Config({NeuralSettings: settings})).apply(
            {"waveform": 3 * [Waveform.from_samples(SAMPLES, RATE)]}
        )
    assert sorted(output["raw"][:, 0]) == [0, 1, 2]


def test_apply_frees_features_without_garbage_collection(tmp_path, monkeypatch):
    references = []

    def run_network(self, rows):
        references.append(weakref.ref(rows.base))
        return np.ones(1)

    monkeypatch.setattr(Neural, "_run_network", run_network)
    settings = NeuralSettings(str(write_network(tmp_path / "n.onnx")), **INPUT_SETTINGS)
    step = Neural(Config({NeuralSettings: settings}))
    gc.disable()
    try:
        with use_threads(2):
            list(map_in_threads(step.apply, 2 * [{"waveform": 2 * [Waveform.from_samples(SAMPLES, RATE)]}]))
        assert [reference() is None for reference in references] == 4 * [True]
    finally:
        gc.enable()


def test_network_with_waveform_input(tmp_path):
    path = str(write_network(tmp_path / "n.onnx", "waveform"))
    samples = SAMPLES[: 3 * RATE]
    expected = abs(samples).reshape(-1, 80).mean(0) @ make_random_weights()
    actual = extract_embedding(samples, model=path, input="waveform", rate=RATE, samples="float")
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("metadata", "settings", "expected_keys"),
    [
        ({}, {}, ["input", "rate", "samples", "window", "output"]),
        ({}, {"input": "frames", "output": "embs"}, ["rate", "samples", "window"]),
        ({"sample_rate": "8000"}, {"input": "waveform", "output": "embs"}, ["samples"]),
        ({"framework": "wespeaker"}, {}, ["output"]),
        ({"framework": "wespeaker"}, {"output": "embedding"}, ["output"]),
    ],
)
def test_error_lists_every_missing_setting(tmp_path, metadata, settings, expected_keys):
    path = add_logits(write_network(tmp_path / "n.onnx", **metadata))
    with pytest.raises(SpkidError) as error:
        extract_embedding(model=str(path), **settings)
    assert re.findall(r"^  neural\.(\w+):", str(error.value), re.M) == expected_keys
    assert ("logits or embs" in str(error.value)) == ("output" in expected_keys)


@pytest.mark.parametrize(("output", "sign"), [("embs", 1), ("logits", -1)])
def test_output_selects_embedding(tmp_path, output, sign):
    expected = sign * extract_embedding(model=str(write_network(tmp_path / "one.onnx")), **INPUT_SETTINGS)
    path = str(add_logits(write_network(tmp_path / "two.onnx")))
    np.testing.assert_allclose(
        extract_embedding(model=path, output=output, **INPUT_SETTINGS), expected, atol=1e-4
    )


def test_exported_model_preserves_training_settings(tmp_path):
    path = str(add_logits(write_network(tmp_path / "n.onnx")))
    explicit = Neural(Config({NeuralSettings: NeuralSettings(path, output="logits", **INPUT_SETTINGS)}))
    exported = Neural(
        Config({NeuralSettings: NeuralSettings(path, "frames")}), params=explicit.export_params()
    )
    batch = {"waveform": [Waveform.from_samples(SAMPLES, RATE)]}
    np.testing.assert_array_equal(exported.apply(batch)["raw"], explicit.apply(batch)["raw"])


def test_output_changes_keys_only_when_set():
    def get_keys(*overrides):
        system = System(load_config("pretrained", ["scorer=cosine", *overrides]))
        return list(system.get_method(Neural).get_cache_settings()), compute_content_key([system], {})

    released_fields = ["model", "input", "rate", "samples", "filters", "window", "normalise", "exact"]
    released_key = "c2f21ac02a78fff3d9d1"
    assert get_keys() == (released_fields, released_key)
    fields, key = get_keys("neural.output=embs")
    assert fields == [*released_fields, "output"]
    assert key != released_key


def test_invalid_network_errors_name_cause(tmp_path):
    path = write_network(tmp_path / "n.onnx")
    truncated_path = tmp_path / "truncated.onnx"
    truncated_path.write_bytes(path.read_bytes()[:999])
    for settings, message in [
        ({"model": str(path)}, "neural.input: frames"),
        ({"model": str(path), **INPUT_SETTINGS, "filters": 41}, "cannot run on"),
        ({"model": str(truncated_path)}, "not an ONNX model"),
        ({"model": "missing.onnx"}, "There is no network"),
    ]:
        with pytest.raises(SpkidError, match=message):
            extract_embedding(**settings)


def test_default_model_rejects_other_network(tmp_path, monkeypatch):
    monkeypatch.setenv("SPKID_MODELS", str(write_network(tmp_path / "campplus.onnx").parent))
    with pytest.raises(SpkidError, match="is not the network campplus"):
        extract_embedding()


def test_campplus_matches_unoptimized_graph(campplus):
    frames = compute_kaldi_fbank(SAMPLES)
    reference = network._load_openvino_core().compile_model(
        campplus, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    expected = normalize_length(reference([(frames - frames.mean(0))[None]])[0][0])
    assert normalize_length(extract_embedding()) @ expected > 0.99999
    assert normalize_length(extract_embedding(exact=False)) @ expected > 0.998


@pytest.mark.parametrize("layout", ["frames", "transposed"])
def test_whole_utterance_single_pass_and_compilation(tmp_path, monkeypatch, layout):
    monkeypatch.undo()  # The preprocessing is enabled, and must not run.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    settings = INPUT_SETTINGS | {"input": layout, "model": str(write_network(tmp_path / "n.onnx", layout))}
    for pause_seconds in 0, 2, 70:
        pause = np.random.default_rng(0).normal(0, 1e-4, pause_seconds * RATE).astype(np.float32)
        samples = np.concatenate([SAMPLES / 20, pause, SAMPLES / 20])
        frames = compute_kaldi_fbank(samples)
        expected = abs(frames - frames.mean(0)).mean(0) @ make_random_weights()
        actual = extract_embedding(samples, whole_utterance=True, **settings)
        np.testing.assert_allclose(actual, expected, atol=0.05)
    assert len(list(tmp_path.rglob("*.blob"))) == 1


def test_whole_utterance_repeats_short_audio(tmp_path):
    path = write_network(tmp_path / "n.onnx", "waveform")
    settings = {"model": str(path), "input": "waveform", "rate": RATE, "samples": "float"}
    samples = SAMPLES[RATE : RATE + 1000]
    expected = abs(np.tile(samples, 4)).reshape(-1, 80).mean(0) @ make_random_weights()
    actual = extract_embedding(samples, whole_utterance=True, **settings)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_whole_utterance_rejects_long_audio(tmp_path):
    settings = INPUT_SETTINGS | {"model": str(write_network(tmp_path / "n.onnx")), "whole_utterance": True}
    data = Data.from_columns({"utterance": np.array(["short", "long"]), "seconds": np.array([300, 301])})
    with pytest.raises(SpkidError, match=r"at most 300 s.*\n\W*long: 301.0 s$"):
        Neural(Config({NeuralSettings: NeuralSettings(**settings)})).check_input(data)
    with pytest.raises(SpkidError, match="at most 300 s"):
        extract_embedding(np.zeros(301 * RATE, np.float32), **settings)


@pytest.mark.parametrize("settings", [{}, {"output": "embs"}, {"whole_utterance": True}])
def test_whole_utterance_in_cache_key_only_if_set(settings):
    step = Neural(Config({NeuralSettings: NeuralSettings(**settings)}))
    assert ("whole_utterance" in step.get_cache_settings()) == ("whole_utterance" in settings)
