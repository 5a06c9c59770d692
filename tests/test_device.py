"""The choice of a device, on a machine that has no usable GPU. tests/torch_device has the GPU's code."""

import json
import os
import subprocess
import sys

import pytest

from spkid import Model, SpkidError, use_device
from spkid import device as device_module
from spkid.device import BATCH_SIZE_VARIABLE, CPU, DEVICE_VARIABLE, resolve_device
from spkid.engine.settings import ClusterSettings, SlurmResources
from spkid.engine.slurm import SlurmExecutor
from spkid.formats.archive import Archive
from tests.runs import SMALL_UBM_OPTIONS, list_built_archives


@pytest.fixture(autouse=True)
def _hide_gpu(monkeypatch):
    monkeypatch.setattr(device_module, "_has_cuda_gpu", lambda: False)
    monkeypatch.delenv(DEVICE_VARIABLE, raising=False)
    device_module._open_device.cache_clear()
    yield
    device_module._open_device.cache_clear()


def test_auto_without_gpu_skips_torch_import(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit(1)")
    code = "import spkid.api, spkid.device as d; assert d.resolve_device() is d.CPU"
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | variables).returncode == 0


def test_gpu_without_torch_raises_only_for_cuda(monkeypatch):
    monkeypatch.setattr(device_module, "_has_cuda_gpu", lambda: True)
    monkeypatch.setattr(device_module, "_has_torch", lambda: False)
    assert resolve_device("auto") is CPU
    with pytest.raises(SpkidError, match=r"device is cuda, but the extra spkid\[torch\]"):
        resolve_device("cuda")


def test_broken_torch_raises_only_for_cuda(monkeypatch, caplog):
    monkeypatch.setattr(device_module, "_has_cuda_gpu", lambda: True)
    monkeypatch.setattr(device_module, "_has_torch", lambda: True)
    monkeypatch.setitem(sys.modules, "torch", None)
    with caplog.at_level("INFO", "spkid"):
        assert resolve_device("auto") is CPU
    assert "The GPU is not used, as PyTorch cannot use the GPU" in caplog.text
    with pytest.raises(SpkidError, match="device is cuda, but PyTorch cannot use the GPU"):
        resolve_device("cuda")


@pytest.mark.parametrize(
    ("values", "message"), [({"device": "gpu"}, "auto, cpu, cuda, got 'gpu'"), ({"batch_size": 0}, "got '0'")]
)
def test_use_device_rejects_invalid_value_and_restores_environment(values, message):
    with use_device(**values), pytest.raises(SpkidError, match=message):
        resolve_device()
    assert not {DEVICE_VARIABLE, BATCH_SIZE_VARIABLE} & os.environ.keys()


@pytest.mark.parametrize("option", [["--device", "cuda"], ["--set", "device=cuda"]])
def test_run_rejects_unusable_gpu(spkid, corpus, tmp_path, option):
    result = spkid("run", "gmm-svm", "--corpus", corpus, "--exp", tmp_path, *option, status=2)
    assert "device is cuda, but no NVIDIA GPU is visible" in result.stderr
    assert not list_built_archives(result)


@pytest.mark.parametrize("command", ["match", "diarize"])
def test_inference_command_rejects_unusable_gpu(spkid, command):
    result = spkid(command, "pretrained", "a.wav", "b.wav", "--device", "cuda", "--json", status=2)
    assert "no NVIDIA GPU" in json.loads(result.stdout)["error"]


def test_device_keys_change_no_archive_or_model(spkid, corpus, store, tmp_path):
    command = "run", "gmm-svm", "--corpus", corpus, "--exp", tmp_path, "--cache", store, "--until", "score"
    assert "Device: cpu" in spkid(*command, *SMALL_UBM_OPTIONS).stderr
    keys = "--set", "device=cuda", "--set", "batch_size=8"
    assert not list_built_archives(spkid(*command, *SMALL_UBM_OPTIONS, *keys, "--device", "cpu"))
    spkid("export", "--exp", tmp_path, tmp_path / "model.h5", "--device", "cpu")
    assert (
        not {"device", "batch_size"} & Archive(tmp_path / "model.h5").origin["systems"][0]["general"].keys()
    )
    assert Model(tmp_path / "model.h5").systems[0].config.device is CPU


def test_slurm_stage_requests_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda program: program)
    stages = {"score": SlurmResources(gpus=0), "adapt": SlurmResources(sbatch={"gres": "gpu:a100:1"})}
    executor = SlurmExecutor(ClusterSettings(gpus=1, stages=stages), tmp_path, None)
    requests = [
        executor.resolve_resources(stage).sbatch_options.get("gres") for stage in ("train-ubm", *stages)
    ]
    assert requests == ["gpu:1", None, "gpu:a100:1"]
