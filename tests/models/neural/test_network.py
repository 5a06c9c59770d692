"""Compiling and caching ONNX networks, and fetching them from the hub."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from spkid.models.neural import blob_cache
from spkid.models.neural.extractor import CAMPPLUS
from spkid.models.neural.network import OnnxNetwork
from tests.networks import make_random_weights, write_network

INPUT = np.ones((1, 200, 80))


class CachedNetwork(NamedTuple):
    """An ONNX file, and its only compiled blob in the cache."""

    path: str
    blob_path: Path


@pytest.fixture
def cached_network(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = str(write_network(tmp_path / "n.onnx"))
    assert_network_runs(path)
    (blob_path,) = (tmp_path / "spkid").iterdir()
    return CachedNetwork(path, blob_path)


def assert_network_runs(path):
    actual = OnnxNetwork(path, exact=True)(INPUT)
    np.testing.assert_allclose(actual[0], make_random_weights().sum(0), atol=1e-4)


def assert_runs_without_compiling(path, monkeypatch):
    monkeypatch.delattr(OnnxNetwork, "_compile_model")
    assert_network_runs(path)


def run_in_subprocess(code, **variables):
    """Run `code` in a new process, as the hub's client and oneDNN read their variables only once."""
    code = f"import sys, numpy as np; from spkid.models.neural import extractor, hub, network; {code}"
    environment = os.environ | {"SPKID_MODELS": ""} | {name: str(value) for name, value in variables.items()}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def test_blob_key_includes_external_weights(tmp_path):
    outputs = []
    for seed in (0, 1):
        path = tmp_path / str(seed) / "n.onnx"
        path.parent.mkdir()
        model = onnx.load(write_network(path, seed=seed))
        onnx.save(model, path, save_as_external_data=True, location="n.onnx.data")
        outputs.append(OnnxNetwork(str(path))(INPUT))
    assert not np.allclose(*outputs)


@pytest.mark.parametrize("size", [0, 3, 9999])
def test_corrupt_blob_triggers_recompilation(cached_network, monkeypatch, size):
    cached_network.blob_path.write_bytes(bytes(size))
    assert_network_runs(cached_network.path)
    assert_runs_without_compiling(cached_network.path, monkeypatch)


def test_blob_for_other_instruction_set_triggers_recompilation(cached_network, monkeypatch):
    cached_network.blob_path.unlink()
    code = f"network.OnnxNetwork({cached_network.path!r}, exact=True)(np.ones({INPUT.shape}))"
    assert run_in_subprocess(code, ONEDNN_MAX_CPU_ISA="SSE41").returncode == 0
    assert cached_network.blob_path.exists()
    assert_network_runs(cached_network.path)
    assert_runs_without_compiling(cached_network.path, monkeypatch)


def test_network_runs_with_inaccessible_cache(cached_network, monkeypatch):
    def deny_access(*arguments, **options):  # File modes do not stop root.
        raise PermissionError

    monkeypatch.setattr(np, "memmap", deny_access)
    monkeypatch.setattr(blob_cache, "open_atomic", deny_access)
    assert_network_runs(cached_network.path)


def test_openvino_loads_no_telemetry():
    code = "network._load_openvino_core(); print([name for name in sys.modules if 'telemetry' in name])"
    assert run_in_subprocess(code).stdout == "[]\n"


def test_fetch_model_file_downloads_pinned_revision_once(tmp_path):
    requested_paths = []

    class MockHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_response(200)
            self.send_header("X-Repo-Commit", CAMPPLUS.revision)
            self.send_header("ETag", '"abc"')
            self.send_header("Content-Length", "7")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"network")

    code = "print(open(hub.fetch_model_file(extractor.CAMPPLUS)).read())"
    with HTTPServer(("127.0.0.1", 0), MockHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": tmp_path,
            "NO_PROXY": "127.0.0.1",
            "HF_HUB_ETAG_TIMEOUT": 10**9,
            "HF_HUB_DOWNLOAD_TIMEOUT": 10**9,
        }
        assert run_in_subprocess(code, **variables).stdout == "network\n"
        request_count = len(requested_paths)
        assert run_in_subprocess(code, **variables).stdout == "network\n"
        assert len(requested_paths) == request_count
        server.shutdown()
    assert f"/{CAMPPLUS.repository}/resolve/{CAMPPLUS.revision}/{CAMPPLUS.file}" in requested_paths


def test_fetch_model_file_offline_error_names_file_and_directory(tmp_path):
    process = run_in_subprocess(
        "hub.fetch_model_file(extractor.CAMPPLUS)", HF_HUB_OFFLINE=1, HF_HUB_CACHE=tmp_path
    )
    for expected_text in (CAMPPLUS.file, "campplus.onnx", "SPKID_MODELS"):
        assert expected_text in process.stderr


@pytest.mark.skipif(not os.environ.get("SPKID_TEST_HUB"), reason="SPKID_TEST_HUB is not set")
def test_fetch_model_file_from_real_hub(tmp_path):
    name = "hf:onnx-community/pyannote-segmentation-3.0/onnx/model.onnx"
    code = f"path = hub.fetch_model_file(hub.parse_hub_name({name!r}))\n"
    code += "print(network.OnnxNetwork(path)(np.zeros((1, 1, 16000))).shape[2])"
    process = run_in_subprocess(code, HF_HUB_CACHE=tmp_path)
    assert process.stdout == "7\n", process.stderr


@pytest.mark.parametrize("frame_count", [3, 49, 99, 100, 101, 250])
def test_dynamic_axis_pools_partial_segments(tmp_path, frame_count):
    node = helper.make_node(
        "AveragePool", ["x"], ["y"], kernel_shape=[100], strides=[100], ceil_mode=1, count_include_pad=1
    )
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4, name])] for name in "xy"]
    graph = helper.make_graph([node], "pooling", *ports)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), tmp_path / "n.onnx")
    frames = np.random.default_rng(0).normal(1, 1, (1, 4, frame_count))
    expected = [frames[..., start : start + 100].mean(-1) for start in range(0, frame_count, 100)]
    actual = OnnxNetwork(str(tmp_path / "n.onnx"), exact=True)(frames, dynamic_axis=2)
    np.testing.assert_allclose(actual, np.stack(expected, -1), atol=1e-5)
