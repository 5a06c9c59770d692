"""The GPU's code, on the device that SPKID_TEST_DEVICE names: `cuda`, or by default PyTorch's CPU device."""

import os

import pytest

from spkid import device as device_module
from spkid.device import TORCH_CPU, resolve_device, use_device

BATCH_SIZE = 4


@pytest.fixture(autouse=True)
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


@pytest.fixture
def use_torch(torch):
    """A function that returns a context in which spkid computes with PyTorch, on a new `Device`."""
    device_module._open_device.cache_clear()
    return lambda: use_device(os.environ.get("SPKID_TEST_DEVICE", TORCH_CPU), BATCH_SIZE)


@pytest.fixture
def device(use_torch):
    with use_torch():
        return resolve_device()


@pytest.fixture(autouse=True)
def _default_to_cpu():
    with use_device("cpu"):
        yield
