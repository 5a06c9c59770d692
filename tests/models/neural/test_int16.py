"""CAM++ in int16, against OpenVINO's float32."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import binding

from spkid.arrays import normalize_length
from spkid.models.neural import blob_cache, network
from spkid.models.neural.int16 import kernels, layers
from spkid.models.neural.int16.conversion import quantize_weights
from spkid.models.neural.int16.network import Int16Network, is_int16_fastest
from spkid.models.neural.network import OnnxNetwork
from tests.models.neural.extraction import SAMPLES, compute_kaldi_fbank


@pytest.fixture(scope="module")
def exact_network(campplus):
    return OnnxNetwork(str(campplus), exact=True)


@pytest.fixture(scope="module")
def int16_network(exact_network):
    return Int16Network(exact_network._read_model)


def make_features(frame_count, samples=SAMPLES):
    frames = compute_kaldi_fbank(samples)
    return (frames - frames.mean(0))[None, np.arange(frame_count) % len(frames)]


def assert_same_embedding(actual, expected):
    assert normalize_length(actual[0]) @ normalize_length(expected[0]) > 0.9999
    assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(expected), rel=0.005)


@pytest.mark.parametrize("frame_count", [3, 49, 200, 333, 450, 600])
def test_int16_network_matches_float32(int16_network, exact_network, frame_count):
    features = make_features(frame_count)
    assert_same_embedding(int16_network(features), exact_network(features, dynamic_axis=1))


@pytest.mark.parametrize(
    "samples",
    [np.zeros_like(SAMPLES), np.random.default_rng(0).uniform(-1, 1, len(SAMPLES)), SAMPLES * (SAMPLES > 0)],
    ids=["silence", "noise", "rectified"],
)
def test_int16_network_matches_float32_on_unusual_audio(int16_network, exact_network, samples):
    features = make_features(200, samples)
    assert_same_embedding(int16_network(features), exact_network(features, dynamic_axis=1))


def test_int16_network_is_independent_of_other_calls(int16_network):
    batches = [make_features(frame_count) for frame_count in (57, 300, 101, 200)]
    expected = list(map(int16_network, batches))
    with ThreadPoolExecutor(4) as executor:
        np.testing.assert_array_equal(
            list(executor.map(int16_network, 2 * batches[::-1])), 2 * expected[::-1]
        )


@pytest.mark.parametrize("shape", [(1, 200, 81), (1, 2, 80), (2, 200, 80), (200, 80)])
def test_int16_network_rejects_other_shape(int16_network, shape):
    with pytest.raises(ValueError, match="Expected the shape"):
        int16_network(np.zeros(shape))


def test_cached_code_runs_without_numba_or_openvino(int16_network):
    code = """
import sys, numpy as np
from spkid.models.neural.int16.network import Int16Network
embedding = Int16Network(None)(np.ones((1, 50, 80)))
print(embedding.tobytes().hex(), {"numba", "openvino"} & set(sys.modules))
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == f"{int16_network(np.ones((1, 50, 80))).tobytes().hex()} set()\n", process.stderr


@pytest.mark.parametrize("is_writable", [True, False])
def test_unusable_cache_triggers_compilation(
    int16_network, exact_network, tmp_path, monkeypatch, is_writable
):
    object_code = int16_network._compiled.object_code.tobytes()
    monkeypatch.setattr(kernels, "compile_object_code", lambda _: object_code)  # It takes seconds.
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path if is_writable else tmp_path / "file"))
    Int16Network(exact_network._read_model)
    paths = list(tmp_path.rglob("*.blob"))
    assert bool(paths) == is_writable
    for path in paths[:1]:
        path.write_bytes(bytes(99))
    features = make_features(50)
    np.testing.assert_array_equal(Int16Network(exact_network._read_model)(features), int16_network(features))
    assert all(blob_cache.map_blob(path) is not None for path in paths)


@pytest.mark.parametrize(("is_fastest", "exact"), [(True, False), (True, True), (False, False)])
def test_onnx_network_uses_int16_if_fastest_and_not_exact(
    int16_network, campplus, monkeypatch, is_fastest, exact
):
    monkeypatch.setattr(network, "is_int16_fastest", lambda: is_fastest)
    features = make_features(200)
    is_int16 = np.array_equal(OnnxNetwork(str(campplus), exact)(features), int16_network(features))
    assert is_int16 == (is_fastest and not exact)


def test_is_int16_fastest_matches_llvm_features():
    features = binding.get_host_cpu_features()
    assert is_int16_fastest() == bool(features.get("avx2") and not features.get("avx512f"))


def test_winograd_transforms_compute_correlation():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=6)
    weights = rng.normal(size=3)
    products = (layers.WINOGRAD_INPUT_TRANSFORM @ inputs) * (layers.WINOGRAD_WEIGHT_TRANSFORM @ weights)
    actual = layers.WINOGRAD_OUTPUT_TRANSFORM @ products
    np.testing.assert_allclose(actual, np.correlate(inputs, weights), atol=1e-5)


@pytest.mark.parametrize("uses_winograd", [False, True])
def test_quantize_weights_fills_int32_without_overflow(uses_winograd):
    weights = np.random.default_rng(0).normal(size=(layers.TILE_CHANNELS, 3, 96))
    levels, _ = quantize_weights(weights, uses_winograd)
    gains = abs(layers.WINOGRAD_INPUT_TRANSFORM).sum(1, keepdims=True) if uses_winograd else np.ones((1, 1))
    max_inputs = layers.MAX_INPUT_LEVEL * gains
    max_sums = max_inputs * abs(levels.astype(int)).reshape(len(gains), -1, layers.TILE_CHANNELS, 2).sum(
        (1, 3)
    )
    assert max_inputs.max() < 2**15
    assert (max_sums < 2**31).all()
    assert (max_sums.max(0) > 0.99 * 2**31).all()
