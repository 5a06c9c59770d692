"""The conversion of CAM++'s ONNX graph, as OpenVINO reads it, to a table of layers."""

from typing import Any

import numpy as np

from spkid.arrays import Array
from spkid.models.neural.int16.layers import (
    BUFFER_COUNT,
    FILTER_COUNT,
    LAYER_DTYPE,
    MAX_INPUT_LEVEL,
    TILE_CHANNELS,
    WINOGRAD_INPUT_TRANSFORM,
    WINOGRAD_WEIGHT_TRANSFORM,
    Layer,
)

RESIDUAL_STAGE_COUNT = 2
DENSE_LAYER_COUNTS = (12, 24, 16)
DENSE_BLOCK_WIDTH = 1024
"""The columns of a dense block's buffer, to which each of its layers appends its output."""


def quantize_weights(weights: Array, uses_winograd: bool) -> tuple[Array, Array]:
    """Return `weights` [outputs, frames, inputs] as `CompiledNetwork.weights`, and each output's scale.

    The scales are the smallest with which no input overflows a 32-bit sum.
    """
    weights = np.pad(weights.astype(np.float64), [(0, 0), (0, 0), (0, weights.shape[2] % 2)])
    # [matrices, outputs, inputs]
    if uses_winograd:
        matrices = (WINOGRAD_WEIGHT_TRANSFORM @ weights).swapaxes(0, 1)
        max_levels = MAX_INPUT_LEVEL * abs(WINOGRAD_INPUT_TRANSFORM).sum(1, keepdims=True)
    else:
        matrices = weights.reshape(1, len(weights), -1)
        max_levels = np.array(MAX_INPUT_LEVEL)
    # Rounding adds at most half a level to each weight.
    max_totals = np.iinfo(np.int32).max / max_levels - matrices.shape[2] / 2
    scales = np.maximum(abs(matrices).sum(2) / max_totals, abs(matrices).max(2) / np.iinfo(np.int16).max).max(
        0
    )
    levels = np.rint(matrices / scales[:, None]).astype(np.int16)
    return levels.reshape(-1, TILE_CHANNELS, levels.shape[2] // 2, 2).swapaxes(1, 2).ravel(), scales


class _LayerTableBuilder:
    """Appends the convolutions of a graph, by their names, to a table."""

    def __init__(self, model: Any) -> None:
        self.layers: list[Layer] = []
        self.weights: list[Array] = []
        self.parameters: list[Array] = []
        self._nodes = {node.get_friendly_name(): node for node in model.get_ordered_ops()}
        self._widths_and_bins = {0: (FILTER_COUNT, FILTER_COUNT)}

    def read_convolution(self, name: str) -> tuple[Array, Array, dict[str, Any]]:
        """Return the weights, the biases and the attributes of a convolution."""
        node = self._nodes[f"{name}/Conv"]
        biases = np.zeros(node.output(0).partial_shape[1].get_length())
        if node.get_type_name() == "Add":
            node, reshaped_biases = (value.node for value in node.input_values())
            biases = reshaped_biases.input_value(0).node.data
        return node.input_value(1).node.data, biases, node.get_attributes()

    def read_batch_norm(self, name: str) -> tuple[Array, Array]:
        """Return the scales and the shifts of a batch normalization."""
        node = self._nodes[name]
        gains, biases, means, variances = (value.node.data for value in node.input_values()[1:])
        scales = gains / np.sqrt(variances + node.get_attributes()["epsilon"])
        return scales, biases - means * scales

    def add_layer(
        self,
        name: str,
        source: int,
        target: int,
        *,
        target_column: int | None = None,
        input_norm: str = "",
        mask: str = "",
        adds_to_target: bool = False,
        has_output_relu: bool = True,
    ) -> int:
        """Append a layer, and return the column after its output. A `target_column` is in a dense block."""
        weights, biases, attributes = self.read_convolution(name)
        source_width, input_bins = self._widths_and_bins[source]
        if weights.ndim == 3:  # Its inputs are [channels, bins], and those of a buffer are [bins, channels].
            weights = weights.reshape(len(weights), -1, input_bins, weights.shape[2]).swapaxes(1, 2)
            weights = weights.reshape(len(weights), -1, 1, weights.shape[3])
            input_bins = 1
        output_channels, input_channels, kernel_bins, kernel_frames = weights.shape
        bin_stride, frame_stride = [1, *attributes["strides"]][-2:]
        output_bins = input_bins // bin_stride
        target_width = output_bins * output_channels if target_column is None else DENSE_BLOCK_WIDTH
        self._widths_and_bins[target] = target_width, output_bins

        # With one input channel, the transforms would take longer than the products that they save.
        uses_winograd = (kernel_bins, kernel_frames) == (3, 3) and input_channels > 1
        levels, scales = quantize_weights(
            weights.transpose(0, 3, 2, 1).reshape(output_channels, kernel_frames, -1), uses_winograd
        )
        norm = np.zeros((2, input_bins * input_channels))
        if input_norm:
            norm[:] = self.read_batch_norm(f"{input_norm}/batchnorm/BatchNormalization")
        mask_arrays = [
            array for index in (1, 2) if mask for array in self.read_convolution(f"{mask}/linear{index}")[:2]
        ]
        parameters = np.concatenate([norm, np.tile([scales, biases], output_bins), *mask_arrays], axis=None)
        weight_start = sum(map(len, self.weights))
        parameter_start = sum(map(len, self.parameters))
        layer = Layer(
            source=source,
            source_width=source_width,
            input_bins=input_bins,
            input_channels=input_channels,
            target=target,
            target_width=target_width,
            target_column=target_column or 0,
            output_bins=output_bins,
            output_channels=output_channels,
            kernel_frames=kernel_frames,
            kernel_bins=kernel_bins,
            frame_stride=frame_stride,
            bin_stride=bin_stride,
            frame_dilation=attributes["dilations"][-1],
            uses_winograd=uses_winograd,
            has_input_norm=bool(input_norm),
            adds_to_target=adds_to_target,
            has_output_relu=has_output_relu,
            mask_channels=len(mask_arrays[0]) if mask else 0,
            weight_start=weight_start,
            weight_end=weight_start + len(levels),
            parameter_start=parameter_start,
            parameter_end=parameter_start + len(parameters),
        )
        self.layers.append(layer)
        self.weights.append(levels)
        self.parameters.append(parameters.astype(np.float32))
        return layer.target_column + output_channels


def convert_campplus(model: Any) -> tuple[Array, Array, Array, Array]:
    """Return the `layers`, `weights`, `parameters` and `projection` of a `CompiledNetwork`."""
    builder = _LayerTableBuilder(model)
    add_layer = builder.add_layer
    hidden, current, spare = range(BUFFER_COUNT)
    add_layer("/head/conv1", hidden, current)
    for stage in range(1, RESIDUAL_STAGE_COUNT + 1):
        prefix = f"/head/layer{stage}/layer{stage}"
        add_layer(f"{prefix}.0/conv1", current, hidden)
        add_layer(f"{prefix}.0/shortcut/shortcut.0", current, spare, has_output_relu=False)
        current, spare = spare, current
        add_layer(f"{prefix}.0/conv2", hidden, current, adds_to_target=True)
        add_layer(f"{prefix}.1/conv1", current, hidden)
        add_layer(f"{prefix}.1/conv2", hidden, current, adds_to_target=True)
    add_layer("/head/conv2", current, hidden)

    column = add_layer("/xvector/tdnn/linear", hidden, current, target_column=0)
    for block, layer_count in enumerate(DENSE_LAYER_COUNTS, 1):
        for index in range(1, layer_count + 1):
            prefix = f"/xvector/block{block}/tdnnd{index}"
            add_layer(f"{prefix}/linear1", current, hidden, input_norm=f"{prefix}/nonlinear1")
            column = add_layer(
                f"{prefix}/cam_layer/linear_local",
                hidden,
                current,
                target_column=column,
                mask=f"{prefix}/cam_layer",
                has_output_relu=False,
            )
        is_last = block == len(DENSE_LAYER_COUNTS)
        column = add_layer(
            f"/xvector/transit{block}/linear",
            current,
            spare,
            target_column=None if is_last else 0,
            input_norm=f"/xvector/transit{block}/nonlinear",
            has_output_relu=is_last,
        )
        current, spare = spare, current

    scales, shifts = builder.read_batch_norm("embedding")
    projection = scales[:, None] * builder.read_convolution("/xvector/dense/linear")[0][:, :, 0]
    return (
        np.array(builder.layers, LAYER_DTYPE),
        np.concatenate(builder.weights),
        np.concatenate(builder.parameters),
        np.column_stack([projection, shifts]).ravel(),
    )
