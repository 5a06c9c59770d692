"""Loading and calling the compiled network.

The machine code is cached as an object file, as numba takes half a second to load a function from its cache.
"""

import ctypes
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from spkid.arrays import Array
from spkid.formats.digests import compute_file_digest
from spkid.models.neural import blob_cache
from spkid.models.neural.int16.layers import (
    BUFFER_COUNT,
    COMPILED_DTYPES,
    ENTRY_POINT,
    FILTER_COUNT,
    CompiledNetwork,
)

log = logging.getLogger(__name__)

CAMPPLUS_DIGEST = 9166210751026551144
"""The `OnnxNetwork.digest` of the one file whose graph `conversion` describes."""
MIN_FRAMES = 3
"""The pooled variance needs two frames, after a subsampling by 2."""
SCRATCH_ROWS = 64
"""A block's levels, or its sums, fit so many rows of a buffer."""
CACHE_LINE_BYTES = 64

_POINTER = ctypes.c_void_p
_SIZE = ctypes.c_ssize_t
_RunLayers = ctypes.CFUNCTYPE(_SIZE, _POINTER, _SIZE, _POINTER, _POINTER, _POINTER, _POINTER, _SIZE)


def is_int16_fastest() -> bool:
    """Return whether the CPU has AVX2 but not AVX-512, whose float32 or bfloat16 products are as fast."""
    extensions = np.show_config("dicts")["SIMD Extensions"]
    levels = [*extensions.get("baseline", []), *extensions.get("found", [])]
    return "X86_V3" in levels and "X86_V4" not in levels


def is_valid_shape(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is [1, frames, `FILTER_COUNT`], as `Int16Network` requires."""
    return len(shape) == 3 and shape[0] == 1 and shape[1] >= MIN_FRAMES and shape[2] == FILTER_COUNT


def _allocate_aligned(shape: tuple[int, int]) -> Array:
    """Return float32 zeros that start at a cache line."""
    byte_count = 4 * shape[0] * shape[1]
    memory = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE_BYTES :][:byte_count].view(np.float32).reshape(shape)


def _get_row_addresses(rows: Array) -> Any:
    return (_POINTER * len(rows))(*(row.ctypes.data for row in rows))


def _load_compiled_network(read_model: Callable[[], Any], target_machine: Any, cpu: str) -> CompiledNetwork:
    """Map the arrays from the user's cache, or else compile them and cache them."""
    source_digests = [compute_file_digest(str(path)) for path in sorted(Path(__file__).parent.glob("*.py"))]
    paths = [blob_cache.get_blob_path(name, cpu, *source_digests) for name in CompiledNetwork._fields]
    blobs: list[Any] = list(map(blob_cache.map_blob, paths))
    if any(blob is None for blob in blobs):
        from spkid.models.neural.int16.conversion import convert_campplus
        from spkid.models.neural.int16.kernels import compile_object_code

        log.info("Compiling the network for this processor. The result is cached.")
        blobs = [compile_object_code(target_machine), *convert_campplus(read_model())]
        for path, blob in zip(paths, blobs):
            blob_cache.write_blob(path, blob)
    return CompiledNetwork._make(np.frombuffer(*pair) for pair in zip(blobs, COMPILED_DTYPES))


class Int16Network:
    """CAM++ for inputs of any length. It is thread-safe, and all threads share its weights."""

    def __init__(self, read_model: Callable[[], Any]) -> None:
        """`read_model` returns OpenVINO's graph of the file, and is called only to compile it."""
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        cpu_name = binding.get_host_cpu_name()
        features = binding.get_host_cpu_features().flatten()
        target = binding.Target.from_triple(binding.get_process_triple())
        target_machine = target.create_target_machine(cpu_name, features, opt=3, jit=True)
        self._compiled = _load_compiled_network(read_model, target_machine, cpu_name + features)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(self._compiled.object_code.tobytes()))
        self._engine.finalize_object()
        self._run_layers = _RunLayers(self._engine.get_function_address(ENTRY_POINT))
        self._row_width = int(self._compiled.layers["target_width"].max())
        self._idle_memory: list[tuple[Array, Array]] = []

    def _acquire_memory(self, frame_count: int) -> tuple[Array, Array]:
        """Return the buffers and the scratch memory. They are reused, as page faults would take a tenth."""
        try:
            buffers, scratch = self._idle_memory.pop()
        except IndexError:
            buffers = np.empty((BUFFER_COUNT, 0))
            scratch = _allocate_aligned((2, SCRATCH_ROWS * self._row_width))
        if buffers.shape[1] < frame_count * self._row_width:
            buffers = _allocate_aligned((BUFFER_COUNT, frame_count * self._row_width))
        return buffers, scratch

    def __call__(self, batch: Array) -> Array:
        """Return the embedding [1, dimension] of the features `batch` [1, frames, `FILTER_COUNT`]."""
        if not is_valid_shape(batch.shape):
            raise ValueError(f"Expected the shape [1, >= {MIN_FRAMES}, {FILTER_COUNT}], got {batch.shape}.")
        _, layers, weights, parameters, projection = self._compiled
        buffers, scratch = self._acquire_memory(batch.shape[1])
        buffers[0, : batch.size] = batch.ravel()
        frame_count = self._run_layers(
            layers.ctypes.data,
            len(layers),
            weights.ctypes.data,
            parameters.ctypes.data,
            _get_row_addresses(buffers),
            _get_row_addresses(scratch),
            batch.shape[1],
        )
        outputs = buffers[layers[-1]["target"], : frame_count * layers[-1]["target_width"]]
        outputs = outputs.reshape(frame_count, -1)
        statistics = np.concatenate([outputs.mean(0), outputs.std(0, ddof=1), [1]], dtype=np.float32)
        self._idle_memory.append((buffers, scratch))
        return np.vecdot(projection.reshape(1, -1, len(statistics)), statistics)
