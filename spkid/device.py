"""The device that runs the networks, the GMM statistics and the i-vector solver: the CPU, or a CUDA GPU.

The CPU computes with NumPy and OpenVINO. A GPU computes with PyTorch, which is imported only if there is one.
"""

import ctypes
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, get_args

import numpy as np

from spkid.arrays import Array
from spkid.errors import SpkidError

log = logging.getLogger(__name__)

DeviceName = Literal["auto", "cpu", "cuda"]
TORCH_CPU = "torch-cpu"
"""A further name, for tests: the GPU's code on PyTorch's CPU device."""
DEVICE_VARIABLE = "SPKID_DEVICE"
BATCH_SIZE_VARIABLE = "SPKID_BATCH_SIZE"
"""These override the config keys. Worker processes and Slurm jobs inherit them."""
DEFAULT_BATCH_SIZE = 256
MAX_BATCH_SIZE = 4096
MIN_CONCURRENT_CALLS = 3
MAX_CONCURRENT_CALLS = 6
GPU_BYTES_PER_CALL = 10**10
"""Several threads overlap their transfers with computation, but each needs GPU memory for its batch."""

type DeviceArray = Any
"""A NumPy array or a PyTorch tensor."""

_resolve_lock = threading.Lock()


class Device:
    """The CPU, and the interface of any device. `xp` is its array namespace."""

    xp: Any = np
    name = "cpu"
    uses_torch = False
    batch_size = 1

    def upload_array(self, array: Array) -> DeviceArray:
        """Return `array` on this device, with the same dtype."""
        return array

    def run_batches[R](self, function: Callable[[], R]) -> R:
        """Return `function()`. It must size its batches by `batch_size`, and be safe to repeat."""
        return function()

    def keep_or_download(self, array: DeviceArray) -> DeviceArray:
        """Return `array`, which is to wait in a queue. It stays on this device unless memory is short."""
        return array


CPU = Device()


class TorchDevice(Device):
    """PyTorch's device `name`. `is_optional` is whether `auto` selected it, so that the CPU may stand in."""

    uses_torch = True

    def __init__(self, name: str, batch_size: int, is_optional: bool = False) -> None:
        import torch

        self.xp = torch
        self.name = name
        self.batch_size = batch_size
        self.is_optional = is_optional
        self._memory_bytes = torch.cuda.get_device_properties().total_memory if name == "cuda" else 0
        call_count = min(self._memory_bytes // GPU_BYTES_PER_CALL, MAX_CONCURRENT_CALLS)
        self._call_slots = threading.Semaphore(max(call_count, MIN_CONCURRENT_CALLS))
        log.info("Device: %s", f"cuda ({torch.cuda.get_device_name()})" if name == "cuda" else TORCH_CPU)

    def upload_array(self, array: Array) -> DeviceArray:
        # From page-locked memory, a transfer is several times as fast and waits for no other thread's work.
        dtype = self.xp.from_numpy(np.empty(0, array.dtype)).dtype
        staging_buffer = self.xp.empty(array.shape, dtype=dtype, pin_memory=self.name == "cuda")
        np.copyto(staging_buffer.numpy(), array)
        return staging_buffer.to(self.name, non_blocking=True)

    def run_batches[R](self, function: Callable[[], R]) -> R:
        """Return `function()`. Whenever it runs out of GPU memory, halve `batch_size` and call it again."""
        while True:
            batch_size = self.batch_size
            try:
                with self._call_slots:
                    return function()
            except self.xp.OutOfMemoryError:
                if batch_size == 1:
                    raise SpkidError(
                        "The GPU is out of memory even at batch_size 1. Use --device cpu."
                    ) from None
            if self.batch_size == batch_size:  # Or else another thread has halved it.
                self.batch_size = batch_size // 2
                log.warning("The GPU is out of memory, so batch_size is now %d.", self.batch_size)

    def keep_or_download(self, array: DeviceArray) -> DeviceArray:
        if self.name != "cuda":
            return array
        return array if self.xp.cuda.memory_allocated() < self._memory_bytes / 3 else download_array(array)


def get_namespace(array: DeviceArray) -> Any:
    """Return `numpy` or `torch`, whichever `array` belongs to."""
    torch = sys.modules.get("torch")
    return torch if isinstance(array, getattr(torch, "Tensor", ())) else np


def download_array(array: DeviceArray) -> Array:
    """Return `array` as a NumPy array."""
    torch = get_namespace(array)
    if torch is np:
        return array
    # Page-locked memory is reused, and takes a transfer several times as fast.
    return torch.empty(array.shape, dtype=array.dtype, pin_memory=array.is_cuda).copy_(array).numpy()


@contextmanager
def use_device(device: str | None = None, batch_size: int | None = None) -> Iterator[None]:
    """Override the config keys `device` and `batch_size` in the enclosed calls, for the whole process."""
    values = {DEVICE_VARIABLE: device, BATCH_SIZE_VARIABLE: batch_size}
    previous_values = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update({name: str(value) for name, value in values.items() if value is not None})
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(previous_values)


def resolve_device(name: str = "auto", batch_size: int = DEFAULT_BATCH_SIZE) -> Device:
    """Return the device for these config keys and their overrides. Raise `SpkidError` if it is unusable."""
    name = os.environ.get(DEVICE_VARIABLE) or name
    batch_size_text = os.environ.get(BATCH_SIZE_VARIABLE) or str(batch_size)
    with _resolve_lock:
        return _open_device(name, batch_size_text)


@cache
def _open_device(name: str, batch_size_text: str) -> Device:
    names = get_args(DeviceName)
    if name not in (*names, TORCH_CPU):
        raise SpkidError(f"device ({DEVICE_VARIABLE}) must be one of {', '.join(names)}, got {name!r}.")
    if not (batch_size_text.isdecimal() and 1 <= int(batch_size_text) <= MAX_BATCH_SIZE):
        raise SpkidError(
            f"batch_size ({BATCH_SIZE_VARIABLE}) must be from 1 to {MAX_BATCH_SIZE}, got {batch_size_text!r}."
        )
    if name == TORCH_CPU:
        return TorchDevice("cpu", int(batch_size_text))
    if name == "cpu" or (name == "auto" and not (_has_torch() and _has_cuda_gpu())):
        return CPU
    if not (error := _find_cuda_error()):
        return TorchDevice("cuda", int(batch_size_text), is_optional=name == "auto")
    if name == "cuda":
        raise SpkidError(f"device is cuda, but {error}. Use --device cpu to run without a GPU.")
    log.info("The GPU is not used, as %s.", error)
    return CPU


def _has_torch() -> bool:
    return bool(find_spec("torch") and find_spec("onnx"))


def _has_cuda_gpu() -> bool:
    """Return whether NVIDIA's driver shows this process a GPU. Asking PyTorch would take seconds."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def _find_cuda_error() -> str:
    """Return why PyTorch cannot compute on a GPU, or an empty string if it can."""
    if not _has_cuda_gpu():
        return "no NVIDIA GPU is visible"
    if not _has_torch():
        return "the extra spkid[torch] is not installed"
    try:
        import torch

        torch.ones(1, device="cuda").item()
    except (ImportError, OSError, AssertionError, RuntimeError) as error:  # A build without CUDA asserts.
        return f"PyTorch cannot use the GPU ({str(error).strip().partition('\n')[0]})"
    return ""
