"""An ONNX network that PyTorch runs, by interpreting its graph.

A value is *static* if the shape of the input determines it. Most nodes of an exported graph only compute such
values, on the CPU. So the first run on each shape records the other nodes, and later runs replay only those.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from spkid.arrays import make_batch_slices
from spkid.device import Device
from spkid.errors import SpkidError
from spkid.models.neural.network import UnsupportedNetwork, make_input_error, make_unreadable_error
from spkid.models.neural.torch_operators import DEFAULT_ATTRIBUTES, MIN_OPSETS, OPERATORS, TENSOR_INPUT_COUNTS

MAX_PROGRAM_COUNT = 64
PADDED_BATCH_SIZE_COUNT = 4
"""A batch is padded to `batch_size`, or to its half, its quarter and so on, as each new shape is slow."""


class _Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    expired_names: list[str]
    """The values that no later node reads."""


class _Graph(NamedTuple):
    nodes: list[_Node]
    constants: dict[str, Tensor]
    outputs: list[str]


class _Instruction(NamedTuple):
    """One recorded node. An argument is a static value, or else the name of a computed tensor."""

    function: Callable[..., Any]
    arguments: list[Any]
    outputs: list[str]
    expired_names: list[str]

    def execute(self, tensors: dict[str, Tensor]) -> None:
        """Add the outputs to `tensors`."""
        result = self.function(*[tensors[item] if type(item) is str else item for item in self.arguments])
        tensors.update(zip(self.outputs, result if type(result) is tuple else [result], strict=False))


class TorchNetwork:
    """A network with one input, and optionally a second for its length. It computes in `dtype`."""

    def __init__(self, path: str, device: Device, dtype: torch.dtype = torch.float32) -> None:
        self.path = path
        self.device = device
        self._dtype = dtype
        try:
            model = onnx.load(path)
        except DecodeError, onnx.checker.ValidationError:
            raise make_unreadable_error(path) from None
        if not model.graph.output:
            raise make_unreadable_error(path)
        self._graph = _read_graph(model.graph)
        _mark_expired_names(self._graph)
        opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        if unsupported := sorted(set(_find_unsupported_operators(self._graph, opset))):
            raise self._make_unsupported_error(", ".join(unsupported))
        self._inputs = [port for port in model.graph.input if port.name not in self._graph.constants]
        self._uploaded_constants: dict[str, Tensor] = {}
        self._programs: dict[tuple[Any, ...], list[_Instruction]] = {}

    @property
    def has_fixed_batch_size(self) -> bool:
        """Whether the export declares a batch size, and so runs on one input at a time."""
        return any(size.dim_value for size in self._inputs[0].type.tensor_type.shape.dim[:1])

    def run_in_batches(
        self,
        make_batch: Callable[[slice], Tensor],
        row_count: int,
        output: str | int = 0,
        length: int | None = None,
    ) -> Tensor:
        """Return the output for `row_count` inputs of one shape, of which `make_batch` returns a slice."""
        batch_size = 1 if self.has_fixed_batch_size else self.device.batch_size
        padded_sizes = [1, *(batch_size >> shift for shift in range(PADDED_BATCH_SIZE_COUNT))]
        outputs = []
        for rows in make_batch_slices(row_count, batch_size):
            batch = make_batch(rows)
            size = len(batch)
            padded_size = min(padded_size for padded_size in padded_sizes if padded_size >= size)
            if padded_size > size:
                batch = torch.cat([batch, batch[:1].expand(padded_size - size, *batch.shape[1:])])
            result = self(batch, output, length)
            if padded_size == 1 and result.shape[:1] != (1,):
                result = result[None]
            if result.shape[:1] != (padded_size,):
                raise SpkidError(f"{self.path} does not give an output for each input. Use --batch-size 1.")
            outputs.append(result[:size])
        return torch.cat(outputs)

    def __call__(self, batch: Tensor, output: str | int = 0, length: int | None = None) -> Tensor:
        """Run the network on `batch`, and return the output that has the name or index `output`, as float32.

        `length` is the value of the second input, which a network may have only if it is given.
        """
        tensors = {self._inputs[0].name: batch.to(self._dtype)}
        key = batch.shape, length
        if program := self._programs.get(key):
            for instruction in program:
                instruction.execute(tensors)
                for name in instruction.expired_names:
                    del tensors[name]
        else:
            program = self._record_program(tensors, batch.shape, length)
            if len(self._programs) >= MAX_PROGRAM_COUNT:
                self._programs.clear()
            self._programs[key] = program
        return tensors[self._graph.outputs[output] if isinstance(output, int) else output].float()

    def _record_program(
        self, tensors: dict[str, Tensor], shape: Sequence[int], length: int | None
    ) -> list[_Instruction]:
        """Run the graph on `tensors`, and return the instructions that repeat the run."""
        if len(self._inputs) > 1 + (length is not None) or not self._accepts_shape(shape):
            raise self._make_input_error(shape)
        statics: dict[str, Any] = {"": None}
        statics |= {port.name: torch.full(shape[:1], length) for port in self._inputs[1:]}
        program: list[_Instruction] = []
        try:
            self._run_graph(self._graph, statics, tensors, program)
            for name in set(self._graph.outputs) - tensors.keys():
                program.append(_Instruction(torch.clone, [self._upload_static(name, statics)], [name], []))
                program[-1].execute(tensors)
        except torch.OutOfMemoryError:
            raise
        except NotImplementedError as error:
            raise self._make_unsupported_error(str(error)) from None
        except (RuntimeError, ValueError, IndexError) as error:
            raise SpkidError(f"{self._make_input_error(shape)} PyTorch's error: {error}") from None
        return program

    def _run_graph(
        self, graph: _Graph, statics: dict[str, Any], tensors: dict[str, Tensor], program: list[_Instruction]
    ) -> None:
        """Add each value of `graph` to `statics` or `tensors`, and each node of the latter to `program`."""
        statics |= graph.constants
        for node in graph.nodes:
            if node.operator == "If":
                if node.inputs[0] in tensors:
                    raise NotImplementedError("If with a condition that depends on the audio")
                branch = node.attributes["then_branch" if statics[node.inputs[0]] else "else_branch"]
                self._run_graph(branch, statics, tensors, program)
                for source, target in zip(branch.outputs, node.outputs):
                    self._run_node(_Node("Identity", [source], [target], {}, []), statics, tensors, program)
            else:
                self._run_node(node, statics, tensors, program)
            for name in node.expired_names:
                if program and name in tensors:
                    del tensors[name]
                    program[-1].expired_names.append(name)

    def _run_node(
        self, node: _Node, statics: dict[str, Any], tensors: dict[str, Tensor], program: list[_Instruction]
    ) -> None:
        tensor_count = TENSOR_INPUT_COUNTS.get(node.operator, len(node.inputs))
        tensor_names = node.inputs[:tensor_count]
        if any(name in tensors for name in node.inputs[tensor_count:]):
            raise NotImplementedError(f"{node.operator} with a parameter that depends on the audio")
        numbers = [statics[name].tolist() if name else None for name in node.inputs[tensor_count:]]
        function = partial(OPERATORS[node.operator], **node.attributes)
        if node.operator == "Shape" or not any(name in tensors for name in tensor_names):
            arguments = [tensors[name] if name in tensors else statics[name] for name in tensor_names]
            _Instruction(function, arguments + numbers, node.outputs, []).execute(statics)
            return
        operands = [name if name in tensors else self._upload_static(name, statics) for name in tensor_names]
        program.append(_Instruction(function, operands + numbers, node.outputs, []))
        program[-1].execute(tensors)

    def _upload_static(self, name: str, statics: dict[str, Any]) -> Tensor | None:
        """Return the static value `name` on the device. The programs share one copy of the weights."""
        value = self._uploaded_constants.get(name, statics[name])
        if value is not None:
            value = value.to(self.device.name, self._dtype if value.is_floating_point() else value.dtype)
        if name in self._graph.constants:
            self._uploaded_constants[name] = value
        return value

    def _accepts_shape(self, shape: Sequence[int]) -> bool:
        declared_sizes = self._inputs[0].type.tensor_type.shape.dim
        return len(declared_sizes) in (0, len(shape))

    def _make_input_error(self, shape: Sequence[int]) -> SpkidError:
        input_shapes = [
            "[" + ",".join(str(size.dim_value or "?") for size in port.type.tensor_type.shape.dim) + "]"
            for port in self._inputs
        ]
        return make_input_error(self.path, input_shapes, shape)

    def _make_unsupported_error(self, operators: str) -> UnsupportedNetwork:
        return UnsupportedNetwork(
            f"{self.path} has ONNX operators that spkid cannot run on a GPU: {operators}. Use --device cpu."
        )


def _read_tensor(tensor: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(onnx.numpy_helper.to_array(tensor).copy())


def _read_attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    match value:
        case bytes():
            return value.decode()
        case onnx.TensorProto():
            return _read_tensor(value)
        case onnx.GraphProto():
            return _read_graph(value)
    return value


def _read_graph(graph: onnx.GraphProto) -> _Graph:
    constants = {tensor.name: _read_tensor(tensor) for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        attributes = {attribute.name: _read_attribute(attribute) for attribute in node.attribute}
        for name in attributes.keys() & DEFAULT_ATTRIBUTES.keys():
            if attributes[name] == DEFAULT_ATTRIBUTES[name]:
                del attributes[name]
        operator = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        if operator == "Constant" and "value" in attributes:
            constants[node.output[0]] = attributes["value"]
        else:
            nodes.append(_Node(operator, list(node.input), list(node.output), attributes, []))
    return _Graph(nodes, constants, [port.name for port in graph.output])


def _iterate_branches(node: _Node) -> Iterator[_Graph]:
    return (value for value in node.attributes.values() if isinstance(value, _Graph))


def _iterate_input_names(node: _Node) -> Iterator[str]:
    """Yield the names that `node` reads, also in its branches."""
    yield from node.inputs
    for branch in _iterate_branches(node):
        yield from branch.outputs
        for inner_node in branch.nodes:
            yield from _iterate_input_names(inner_node)


def _mark_expired_names(graph: _Graph) -> None:
    """Fill in `expired_names`, so that each tensor is freed after its last use."""
    last_readers = {name: node for node in graph.nodes for name in _iterate_input_names(node)}
    for name in last_readers.keys() - set(graph.outputs):
        last_readers[name].expired_names.append(name)


def _find_unsupported_operators(graph: _Graph, opset: int) -> Iterator[str]:
    for node in graph.nodes:
        if node.operator == "If":
            for branch in _iterate_branches(node):
                yield from _find_unsupported_operators(branch, opset)
        elif node.operator not in OPERATORS:
            yield node.operator
        elif opset < MIN_OPSETS.get(node.operator, 0):
            yield f"{node.operator} of opset {opset}"
        elif node.attributes:
            parameters = inspect.signature(OPERATORS[node.operator]).parameters
            yield from (f"{node.operator} with {name}" for name in node.attributes if name not in parameters)
