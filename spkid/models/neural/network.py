"""An ONNX network that runs on the CPU."""

import os
import sys
import threading
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.errors import SpkidError
from spkid.formats.digests import compute_file_digest, compute_value_digest
from spkid.models.neural import blob_cache
from spkid.models.neural.int16.network import CAMPPLUS_DIGEST, Int16Network, is_int16_fastest, is_valid_shape

BLOB_VERSION = 1
"""The version of the compiled models in the user's cache."""
MAX_WEIGHTLESS_GRAPH_BYTES = 1 << 24
"""A larger ONNX file is assumed to contain its weights."""
DYNAMIC_SIZE = -1
"""The size of an axis that OpenVINO compiles for any length."""
CONVERTER_MODULE = "openvino.tools.ovc"
CONTEXT_MASK_OPERATORS = [
    "AvgPool", "Unsqueeze", "Broadcast", "Reshape", "Slice", "Add",
    "Convolution", "Add", "Relu", "Convolution", "Add", "Sigmoid",
]  # fmt: skip
"""The chain with which CAM++ computes its context-aware mask."""


@cache
def _load_openvino_core() -> Any:
    # OpenVINO imports its converter, which sends telemetry, unless the module seems to be missing.
    modules: dict[str, Any] = sys.modules
    blocks_converter = CONVERTER_MODULE not in modules
    if blocks_converter:
        modules[CONVERTER_MODULE] = None
    import openvino

    if blocks_converter:
        del modules[CONVERTER_MODULE]
    return openvino.Core()


class UnsupportedNetwork(SpkidError):
    """The network has an operator that only the CPU can run."""


def make_unreadable_error(path: str) -> SpkidError:
    """Return the error for a file that cannot be parsed."""
    return SpkidError(f"{path} is not an ONNX model, or is truncated. Download it again.")


def make_input_error(path: str, input_shapes: Sequence[str], shape: Sequence[int]) -> SpkidError:
    """Return the error for a network that declares `input_shapes`, and fails on an input of `shape`."""
    return SpkidError(
        f"{path} takes {' and '.join(input_shapes)}, and cannot run on {list(shape)}. "
        "Check neural.preset, neural.input and neural.filters."
    )


class NetworkInfo(NamedTuple):
    """What an ONNX file declares."""

    metadata: dict[str, str]
    output_names: list[str]


class OnnxNetwork:
    """A network with one input, and optionally a second for its length. It is thread-safe.

    OpenVINO compiles it for each input shape, which takes a second, so use few shapes or a dynamic axis.
    Unless `exact` is set, it computes in bfloat16 on a CPU that supports it, and CAM++ in int16 on one where
    that is the fastest.
    """

    def __init__(self, path: str, exact: bool = False) -> None:
        self.path = path
        self._exact = exact
        self._idle_requests: dict[tuple[int, ...], list[Any]] = {}
        self._mapped_blobs: dict[tuple[Path, int], Array] = {}
        self._compile_lock = threading.Lock()
        self._int16_network: Int16Network | None = None

    @cached_property
    def digest(self) -> int:
        """A digest of the ONNX file, and of the external weight files that it names in its directory."""
        graph_path = Path(self.path)
        graph = graph_path.read_bytes() if graph_path.stat().st_size < MAX_WEIGHTLESS_GRAPH_BYTES else b""
        weight_paths = [
            path for path in sorted(graph_path.parent.iterdir()) if os.fsencode(path.name) in graph
        ]
        file_digests = [
            compute_file_digest(str(path)) for path in (graph_path, *weight_paths) if path.is_file()
        ]
        return compute_value_digest(*file_digests)

    @cached_property
    def info(self) -> NetworkInfo:
        """The metadata and the output names, which need the whole graph to be read."""
        model = self._read_model()
        runtime_info = model.get_rt_info()
        entries = runtime_info["framework"].items() if "framework" in runtime_info else ()
        return NetworkInfo(
            metadata={key: value.astype(str) for key, value in entries},
            output_names=[output.get_any_name() for output in model.outputs],
        )

    def __call__(
        self, batch: Array, output: str | int = 0, dynamic_axis: int | None = None, length: int | None = None
    ) -> Array:
        """Run the network on `batch`, and return the output that has the name or index `output`.

        One compiled model serves every size of `dynamic_axis`, but runs more slowly. `length` is the value of
        the second input, which a network may have only if it is given.
        """
        if self._uses_int16 and dynamic_axis is None and is_valid_shape(batch.shape):
            with self._compile_lock:
                self._int16_network = self._int16_network or Int16Network(self._read_model)
            return self._int16_network(batch)
        shape = tuple(DYNAMIC_SIZE if axis == dynamic_axis else size for axis, size in enumerate(batch.shape))
        idle_requests = self._idle_requests.setdefault(shape, [])
        try:
            request = idle_requests.pop()
        except IndexError:
            request = self._load_compiled_model(shape).create_infer_request()
        try:
            inputs = [np.ascontiguousarray(batch, np.float32)]
            length_ports = request.model_inputs[1:]
            if len(length_ports) > (length is not None):
                raise self._make_input_error(shape)
            inputs += [np.full(1, length, port.element_type.to_dtype()) for port in length_ports]
            return request.infer(inputs)[output]
        finally:
            idle_requests.append(request)

    @cached_property
    def _uses_int16(self) -> bool:
        return not self._exact and is_int16_fastest() and self.digest == CAMPPLUS_DIGEST

    def _read_model(self) -> Any:
        try:
            return _load_openvino_core().read_model(self.path)
        except RuntimeError:
            raise make_unreadable_error(self.path) from None

    def _load_compiled_model(self, shape: tuple[int, ...]) -> Any:
        """Import the compiled model for `shape` from the cache, or else compile it and cache it.

        OpenVINO's CACHE_DIR takes twice as long: it needs the graph, read and rewritten, for every lookup.
        """
        core = _load_openvino_core()
        uses_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") and not self._exact
        properties = {
            "INFERENCE_PRECISION_HINT": "bf16" if uses_bfloat16 else "f32",
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_NUM_THREADS": 1,
            "NUM_STREAMS": 1,
        }
        cpu_name = core.get_property("CPU", "FULL_DEVICE_NAME")
        openvino_version = sys.modules["openvino"].__version__
        blob_path = blob_cache.get_blob_path(
            BLOB_VERSION, self.digest, uses_bfloat16, *shape, cpu_name, openvino_version
        )
        if compiled_model := self._import_blob(blob_path, properties):
            return compiled_model
        with self._compile_lock:
            # Another thread may have compiled it meanwhile.
            if compiled_model := self._import_blob(blob_path, properties):
                return compiled_model
            compiled_model = self._compile_model(shape, properties)
            blob_cache.write_blob(blob_path, compiled_model.export_model().getbuffer())
        return self._import_blob(blob_path, properties) or compiled_model

    def _import_blob(self, path: Path, properties: dict[str, Any]) -> Any | None:
        """Return the compiled model at `path`. It is memory-mapped, so all threads share its weights.

        Return None if the file is missing, unreadable, corrupt or compiled for another instruction set.
        """
        try:
            key = path, path.stat().st_ino
            if key not in self._mapped_blobs:
                if (blob := blob_cache.map_blob(path)) is None:
                    return None
                self._mapped_blobs.setdefault(key, blob)
            tensor = sys.modules["openvino"].Tensor(self._mapped_blobs[key], shared_memory=True)
            return _load_openvino_core().import_model(tensor, "CPU", properties)
        except OSError, RuntimeError:
            return None

    def _compile_model(self, shape: tuple[int, ...], properties: dict[str, Any]) -> Any:
        model = self._read_model()
        try:
            input_shapes = [list(shape), [1]][: len(model.inputs)]
            model.reshape(dict(enumerate(input_shapes)))
            if DYNAMIC_SIZE in shape:
                _pad_segment_pooling(model)
            else:
                _optimize_context_masks(model)
            return _load_openvino_core().compile_model(model, "CPU", properties)
        except RuntimeError:
            raise self._make_input_error(shape) from None

    def _make_input_error(self, shape: tuple[int, ...]) -> SpkidError:
        input_shapes = [str(port.get_partial_shape()) for port in self._read_model().inputs]
        return make_input_error(self.path, input_shapes, shape)


def _pad_segment_pooling(model: Any) -> None:
    """Rewrite in place each mean over disjoint segments, to use padding instead of `ceil_mode`.

    The two are equivalent, but the original is wrong in OpenVINO for an input shorter than one segment,
    which for CAM++ is 2 s.
    """
    from openvino import opset13

    for pooling in [node for node in model.get_ordered_ops() if node.get_type_name() == "AvgPool"]:
        attributes = pooling.get_attributes()
        kernel = attributes["kernel"]
        is_padded = any(attributes["pads_begin"] + attributes["pads_end"])
        if is_padded or attributes["strides"] != kernel or attributes["rounding_type"] == "floor":
            continue
        pads_end = [size - 1 for size in kernel]
        padded_pooling = opset13.avg_pool(
            pooling.input_value(0), kernel, attributes["pads_begin"], pads_end, kernel, exclude_pad=True
        )
        pooling.output(0).replace(padded_pooling.output(0))
    model.validate_nodes_and_infer_types()


def _optimize_context_masks(model: Any) -> None:
    """Rewrite CAM++'s graph in place, to compute its mask once for each segment.

    CAM++ repeats each segment's mean for all its frames, and then computes the same mask from each. Repeating
    the mask instead gives the same result in a fifth less time.
    """
    from openvino import opset13

    for pooling in [node for node in model.get_ordered_ops() if node.get_type_name() == "AvgPool"]:
        if not (nodes := _match_context_mask(pooling)):
            continue
        repeated_means = nodes[CONTEXT_MASK_OPERATORS.index("Slice")]
        repeated_means.output(0).replace(pooling.output(0))
        mask = nodes[-1]
        consumers = list(mask.output(0).get_target_inputs())
        segment_indices = np.arange(pooling.input_value(0).shape[2]) // pooling.get_attributes()["strides"][0]
        repeated_mask = opset13.gather(mask, segment_indices, 2)
        for consumer in consumers:
            consumer.replace_source_output(repeated_mask.output(0))
    model.validate_nodes_and_infer_types()


def _match_context_mask(pooling: Any) -> list[Any] | None:
    """Return the nodes of `CONTEXT_MASK_OPERATORS` from `pooling` on, if their convolutions are pointwise."""
    nodes = [pooling]
    for operator in CONTEXT_MASK_OPERATORS[1:]:
        consumers = (port.get_node() for port in nodes[-1].output(0).get_target_inputs())
        node = next((consumer for consumer in consumers if consumer.get_type_name() == operator), None)
        if node is None or (operator == "Convolution" and list(node.input_value(1).shape)[2:] != [1]):
            return None
        nodes.append(node)
    return nodes
