"""ONNX operators as PyTorch functions. Each takes a node's inputs in order, and its attributes by name.

Convolutions leave their output channels-last in memory, which a GPU's tensor cores need, and the other
operators keep that layout.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

type Integers = Sequence[int]

LSTM_GATE_ORDER = [0, 2, 3, 1]
"""PyTorch's input, forget, cell and output gates, as indices of ONNX's."""
PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _pad_axes(x: Tensor, pads: Integers, value: float | None = None, *, mode: str = "constant") -> Tensor:
    """`pads` has the leading padding of each of the last axes, and then the trailing padding of each."""
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :]))
    while pairs and not any(pairs[0]):
        del pairs[0]
    sizes = [size for pair in reversed(pairs) for size in pair]
    return functional.pad(x, sizes, PAD_MODES[mode], value) if sizes else x


def _apply_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Integers = (),
    strides: Integers = (),
    pads: Integers = (),
    dilations: Integers = (),
    group: int = 1,
) -> Tensor:
    rank = x.ndim - 2
    padding = list(pads[:rank] or [0] * rank)
    if padding != list(pads[rank:] or padding):
        x = _pad_axes(x, pads)
        padding = [0] * rank
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    if rank == 2:
        x = x.contiguous(memory_format=torch.channels_last)
        return functional.conv2d(x, weight, bias, strides, padding, dilations, group)
    if (weight.shape[2], *strides, *padding, group) == (1, 1, 0, 1):
        return functional.linear(x.mT, weight.squeeze(2), bias).mT
    x = x.unsqueeze(2).contiguous(memory_format=torch.channels_last)
    options = (1, *strides), (0, *padding), (1, *dilations), group
    return functional.conv2d(x, weight.unsqueeze(2), bias, *options).squeeze(2)


def _pool_averages(
    x: Tensor,
    *,
    kernel_shape: Integers,
    strides: Integers = (),
    pads: Integers = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    rank = len(kernel_shape)
    if pads[:rank] != pads[rank:]:
        raise NotImplementedError(f"AveragePool with the asymmetric pads {pads}")
    pool = getattr(functional, f"avg_pool{rank}d")
    return pool(x, kernel_shape, strides or 1, pads[:rank] or 0, bool(ceil_mode), bool(count_include_pad))


def _pool_maxima(
    x: Tensor,
    *,
    kernel_shape: Integers,
    strides: Integers = (),
    pads: Integers = (),
    dilations: Integers = (),
    ceil_mode: int = 0,
) -> Tensor:
    pool = getattr(functional, f"max_pool{len(kernel_shape)}d")
    return pool(_pad_axes(x, pads, -math.inf), kernel_shape, strides or 1, 0, dilations or 1, bool(ceil_mode))


def _normalize_batch(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0,
) -> Tensor:
    x = x.movedim(1, -1)
    rows = functional.batch_norm(x.flatten(0, -2), mean, variance, scale, bias, eps=epsilon)
    return rows.view(x.shape).movedim(-1, 1)


def _normalize_instances(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(x, len(scale), scale, bias, epsilon)


@cache
def _build_lstm(weights: Tensor, recurrent_weights: Tensor, biases: Tensor | None) -> torch.nn.LSTM:
    """Return a module with these parameters, each [directions, 4 gates × size, ...]."""
    parameters = {"weight_ih": weights, "weight_hh": recurrent_weights}
    if biases is not None:
        parameters["bias_ih"], parameters["bias_hh"] = biases.chunk(2, 1)
    lstm = torch.nn.LSTM(
        weights.shape[2], recurrent_weights.shape[2], bias=biases is not None, bidirectional=len(weights) == 2
    )
    lstm.load_state_dict(
        {
            f"{name}_l0{suffix}": gates.unflatten(0, (4, -1))[LSTM_GATE_ORDER].flatten(0, 1)
            for name, directions in parameters.items()
            for suffix, gates in zip(("", "_reverse"), directions)
        }
    )
    return lstm.to(weights).requires_grad_(False).eval()


def _run_lstm(
    x: Tensor,
    weights: Tensor,
    recurrent_weights: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    *,
    hidden_size: int,
    direction: str = "forward",
) -> tuple[Tensor, ...]:
    if lengths is not None or direction == "reverse":
        raise NotImplementedError("LSTM with sequence_lens or the direction reverse")
    shape = len(weights), x.shape[1], hidden_size
    states = [x.new_zeros(shape) if state is None else state.contiguous() for state in (hidden, cell)]
    outputs, final_states = _build_lstm(weights, recurrent_weights, biases)(x, tuple(states))
    return outputs.unflatten(2, (-1, hidden_size)).transpose(1, 2), *final_states


def _multiply_matrices(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * (a.T if transA else a) @ (b.T if transB else b)
    return product if c is None else product + beta * c


def _reduce_axes(
    function: Callable[..., Tensor], x: Tensor, axes: Integers = (), *, keepdims: int = 1
) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes or range(x.ndim)), reverse=True):
        x = function(x, axis, keepdim=bool(keepdims))
    return x


def _divide_elements(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _concatenate_tensors(*parts: Tensor, axis: int) -> Tensor:
    first = parts[0]
    if first.ndim == 3 and first.stride(1) == 1:
        return torch.cat([part.mT for part in parts], (0, 2, 1)[axis]).mT
    return torch.cat(parts, axis)


def _slice_axes(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Tensor:
    for axis, start, end, step in zip(axes or range(x.ndim), starts, ends, steps or [1] * x.ndim):
        indices = range(x.shape[axis])[start:end:step]
        if step < 0:  # PyTorch has no negative strides.
            x = x.index_select(axis, torch.tensor(indices, dtype=torch.int64, device=x.device))
        else:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(indices.start, indices.stop, step),)]
    return x


def _insert_axes(x: Tensor, axes: Integers) -> Tensor:
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _cast_elements(x: Tensor, *, to: int) -> Tensor:
    return x.to(getattr(torch, onnx.helper.tensor_dtype_to_np_dtype(to).name))


def _fill_shape(shape: Integers, *, value: Tensor | None = None) -> Tensor:
    return torch.zeros(shape) if value is None else value.reshape(()).expand(shape)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "AveragePool": _pool_averages,
    "BatchNormalization": _normalize_batch,
    "Cast": _cast_elements,
    "Clip": lambda x, low=None, high=None: x if low is high is None else x.clip(low, high),
    "Concat": _concatenate_tensors,
    "ConstantOfShape": _fill_shape,
    "Conv": _apply_convolution,
    "Div": _divide_elements,
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, *, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices,)],
    "Gemm": _multiply_matrices,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "Identity": lambda x: x,
    "InstanceNormalization": _normalize_instances,
    "LSTM": _run_lstm,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "MatMul": torch.matmul,
    "MaxPool": _pool_maxima,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Pad": _pad_axes,
    "Pow": torch.pow,
    "Range": torch.arange,
    "ReduceMean": partial(_reduce_axes, torch.mean),
    "ReduceProd": partial(_reduce_axes, torch.prod),
    "ReduceSum": partial(_reduce_axes, torch.sum),
    "Relu": torch.relu,
    "Reshape": lambda x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)]),
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice_axes,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _insert_axes,
    "Where": torch.where,
}
TENSOR_INPUT_COUNTS = {
    "ConstantOfShape": 0, "Range": 0, "Clip": 1, "Expand": 1, "Pad": 1, "ReduceMean": 1, "ReduceProd": 1,
    "ReduceSum": 1, "Reshape": 1, "Slice": 1, "Squeeze": 1, "Unsqueeze": 1,
}  # fmt: skip
"""For the operators whose later inputs are Python numbers or lists: how many inputs are tensors."""
DEFAULT_ATTRIBUTES = {
    "allowzero": 0,
    "auto_pad": "NOTSET",
    "dilations": [1],
    "input_forget": 0,
    "layout": 0,
    "noop_with_empty_axes": 0,
    "saturate": 1,
    "storage_order": 0,
    "training_mode": 0,
}
"""An attribute with this value is not passed, so a function need not have it."""
MIN_OPSETS = {"Clip": 11, "LogSoftmax": 13, "Pad": 11, "Slice": 10, "Softmax": 13}
"""Earlier versions of these operators had other inputs or another meaning."""
