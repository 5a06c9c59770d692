"""The numba source of the machine code that runs the layers. It allocates no memory, and raises nothing.

A layer works on blocks of frames. It quantizes a block's inputs to int16 *levels*, by their own peak, and
accumulates their products with the weights in int32 *sums*.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding

from spkid.arrays import Array
from spkid.models.neural.int16.layers import (
    ENTRY_POINT,
    LAYER_DTYPE,
    MASK_SEGMENT_FRAMES,
    MAX_INPUT_LEVEL,
    TILE_CHANNELS,
    WINOGRAD_INPUT_TRANSFORM,
    WINOGRAD_OUTPUT_TRANSFORM,
)
from spkid.models.neural.int16.tile import TILE_FRAMES, multiply_tile

WINOGRAD_FRAMES, WINOGRAD_POINTS = WINOGRAD_OUTPUT_TRANSFORM.shape
DIRECT_BLOCK_FRAMES = 5 * TILE_FRAMES
"""A block's levels and sums fit the L2 cache."""
WINOGRAD_BLOCK_FRAMES = WINOGRAD_FRAMES * TILE_FRAMES
ZERO = np.float32(0)
MIN_PEAK = np.float32(1e-20)
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "nnan"},
    "error_model": "numpy",
    "no_cpython_wrapper": True,
}

compile_kernel = numba.njit(**OPTIONS)


@compile_kernel
def _get_magnitude_bits(value: Any) -> Any:
    """Return an int32 with the order of `abs(value)`, as LLVM vectorizes a maximum only of integers."""
    return np.float32(abs(value)).view(np.int32)


@compile_kernel
def _quantize_block(layer: Any, source: Array, first_frame: int, parameters: Array, levels: Array) -> Any:
    """Write the padded input of a block to `levels` [frames, columns], and return the value of one level."""
    width = layer.input_bins * layer.input_channels
    scales = parameters[:width]
    shifts = parameters[width:]
    peak_bits = _get_magnitude_bits(MIN_PEAK)
    for frame in range(max(first_frame, 0), min(first_frame + len(levels), len(source))):
        row = source[frame]
        if layer.has_input_norm:
            for column in range(width):
                value = np.float32(row[column] * scales[column] + shifts[column])
                peak_bits = max(peak_bits, value.view(np.int32))  # A negative float's bits are negative too.
        else:
            for column in range(width):
                peak_bits = max(peak_bits, _get_magnitude_bits(row[column]))
    peak = np.int32(peak_bits).view(np.float32)
    gain = np.float32(MAX_INPUT_LEVEL) / peak

    padding = layer.kernel_bins // 2 * layer.input_channels
    for index in range(len(levels)):
        if not 0 <= first_frame + index < len(source):
            levels[index] = 0
            continue
        row = source[first_frame + index]
        levels[index, :padding] = 0
        levels[index, padding + width :] = 0
        level_row = levels[index][padding:]
        if layer.has_input_norm:
            for column in range(width):
                level_row[column] = np.rint(gain * max(row[column] * scales[column] + shifts[column], ZERO))
        else:
            for column in range(width):
                level_row[column] = np.rint(gain * row[column])
    return peak * np.float32(1 / MAX_INPUT_LEVEL)


@compile_kernel
def _multiply_block(
    layer: Any, levels: Array, kernel_frames: int, weights: Array, sums: Array, upcoming: Array
) -> tuple[Array, Array]:
    """Write the convolution of `levels` to `sums` [frames, bins * channels].

    `upcoming` is the next block's input, to prefetch. Return what remains of `weights` and of `upcoming`.
    """
    pair_count = (layer.kernel_bins * layer.input_channels + 1) // 2
    for channel in range(0, layer.output_channels, TILE_CHANNELS):
        for frame in range(0, len(sums), TILE_FRAMES):
            for output_bin in range(layer.output_bins):
                first_column = output_bin * layer.bin_stride * layer.input_channels
                multiply_tile(
                    levels[frame * layer.frame_stride][first_column:],
                    layer.frame_stride * levels.shape[1],
                    layer.frame_dilation * levels.shape[1],
                    kernel_frames,
                    pair_count,
                    weights,
                    sums[frame][output_bin * layer.output_channels + channel :],
                    sums.shape[1],
                    upcoming,
                )
                upcoming = upcoming[layer.source_width if layer.input_bins == 1 else 2 * pair_count :]
        weights = weights[TILE_CHANNELS * kernel_frames * 2 * pair_count :]
    return weights, upcoming


@compile_kernel
def _multiply_winograd_block(
    layer: Any, levels: Array, weights: Array, sums: Array, transformed: Array, upcoming: Array
) -> None:
    """Write the products of the transformed `levels` and `weights` to `sums` [points * groups, columns]."""
    for point in range(WINOGRAD_POINTS):
        coefficients = WINOGRAD_INPUT_TRANSFORM[point]
        for group in range(TILE_FRAMES):
            rows = levels[WINOGRAD_FRAMES * group :]
            for column in range(levels.shape[1]):
                level = np.int16(0)
                for frame in range(WINOGRAD_POINTS):
                    level = np.int16(level + coefficients[frame] * rows[frame, column])
                transformed[group, column] = level
        point_sums = sums[point * TILE_FRAMES :][:TILE_FRAMES]
        weights, upcoming = _multiply_block(layer, transformed, 1, weights, point_sums, upcoming)


@compile_kernel
def _compute_winograd_row(sums: Array, frame: int, row: Array) -> None:
    """Write the sums of a block's `frame` to `row`, from the result of `_multiply_winograd_block`."""
    coefficients = WINOGRAD_OUTPUT_TRANSFORM[frame % WINOGRAD_FRAMES]
    rows = sums[frame // WINOGRAD_FRAMES :]
    for column in range(len(row)):
        total = ZERO
        for point in range(WINOGRAD_POINTS):
            total += coefficients[point] * np.float32(rows[point * TILE_FRAMES, column])
        row[column] = total


@compile_kernel
def _dequantize_row(layer: Any, sums: Array, unit: Any, parameters: Array, target: Array) -> None:
    """Write the outputs for one frame's `sums` to its row `target`."""
    scales = parameters[: len(sums)]
    biases = parameters[len(sums) :]
    floor = np.float32(0 if layer.has_output_relu else -np.inf)
    row = target[layer.target_column :]
    if layer.adds_to_target:
        for column in range(len(sums)):
            value = np.float32(sums[column]) * unit * scales[column] + biases[column]
            row[column] = max(row[column] + value, floor)
    else:
        for column in range(len(sums)):
            row[column] = max(np.float32(sums[column]) * unit * scales[column] + biases[column], floor)


@compile_kernel
def _apply_linear(inputs: Array, parameters: Array, outputs: Array) -> Array:
    """Apply the weights [outputs, inputs] and the biases that start `parameters`, and return the rest."""
    for output in range(len(outputs)):
        weights = parameters[output * len(inputs) :]
        total = parameters[len(outputs) * len(inputs) + output]
        for index in range(len(inputs)):
            total += weights[index] * inputs[index]
        outputs[output] = total
    return parameters[len(outputs) * (len(inputs) + 1) :]


@compile_kernel
def _add_mean(rows: Array, totals: Array) -> None:
    weight = np.float32(1 / len(rows))
    for frame in range(len(rows)):
        row = rows[frame]
        for column in range(len(totals)):
            totals[column] += weight * row[column]


@compile_kernel
def _apply_context_mask(layer: Any, source: Array, parameters: Array, target: Array, scratch: Any) -> None:
    """Multiply each segment of `target` by a mask, from the means of `source` over it and over all frames."""
    vectors = numba.carray(scratch, (4, layer.input_channels), np.float32)
    overall_mean = vectors[0]
    context = vectors[1]
    hidden = vectors[2][: layer.mask_channels]
    mask = vectors[3][: layer.output_channels]
    overall_mean[:] = 0
    _add_mean(source, overall_mean)
    for start in range(0, len(source), MASK_SEGMENT_FRAMES):
        end = min(start + MASK_SEGMENT_FRAMES, len(source))
        for column in range(len(context)):
            context[column] = overall_mean[column]
        _add_mean(source[start:end], context)
        output_parameters = _apply_linear(context, parameters, hidden)
        for column in range(len(hidden)):
            hidden[column] = max(hidden[column], 0)
        _apply_linear(hidden, output_parameters, mask)
        for column in range(len(mask)):
            mask[column] = 1 / (1 + np.exp(-mask[column]))
        for frame in range(start, end):
            row = target[frame][layer.target_column :]
            for column in range(len(mask)):
                row[column] *= mask[column]


@compile_kernel
def _run_layer(
    layer: Any, frame_count: int, weights: Array, parameters: Array, buffers: Any, scratch: Any
) -> int:
    """Run `layer` on `frame_count` frames, and return the output's frame count.

    `buffers` has a pointer to each buffer, and `scratch` two pointers to temporary memory.
    """
    source = numba.carray(buffers[layer.source], (frame_count, layer.source_width), np.float32)
    flat_source = numba.carray(buffers[layer.source], source.size, np.float32)
    target_shape = -(-frame_count // layer.frame_stride), layer.target_width
    target = numba.carray(buffers[layer.target], target_shape, np.float32)
    block_frames = WINOGRAD_BLOCK_FRAMES if layer.uses_winograd else DIRECT_BLOCK_FRAMES
    context_frames = (layer.kernel_frames - 1) * layer.frame_dilation
    level_frames = (block_frames - 1) * layer.frame_stride + 1 + context_frames
    level_width = (layer.input_bins + layer.kernel_bins - 1) * layer.input_channels
    level_rows = numba.carray(scratch[0], (level_frames + TILE_FRAMES, level_width), np.int16)
    levels = level_rows[:level_frames]
    sum_count = WINOGRAD_POINTS * TILE_FRAMES if layer.uses_winograd else block_frames
    sum_width = layer.output_bins * layer.output_channels
    sums = numba.carray(scratch[1], (sum_count, sum_width), np.int32)
    winograd_row = numba.carray(scratch[1], (sum_count + 1, sum_width), np.float32)[sum_count]
    output_parameters = parameters[2 * layer.input_bins * layer.input_channels :]
    for block in range(-(-len(target) // block_frames)):
        first_frame = block * block_frames * layer.frame_stride - context_frames // 2
        unit = _quantize_block(layer, source, first_frame, parameters, levels)
        upcoming = flat_source[(first_frame + level_frames) * layer.source_width :]
        upcoming = upcoming[: block_frames * layer.source_width]
        outputs = target[block * block_frames :][:block_frames]
        if layer.uses_winograd:
            _multiply_winograd_block(layer, levels, weights, sums, level_rows[level_frames:], upcoming)
            for frame in range(len(outputs)):
                _compute_winograd_row(sums, frame, winograd_row)
                _dequantize_row(layer, winograd_row, unit, output_parameters, outputs[frame])
        else:
            _multiply_block(layer, levels, layer.kernel_frames, weights, sums, upcoming)
            for frame in range(len(outputs)):
                _dequantize_row(layer, sums[frame], unit, output_parameters, outputs[frame])
    if layer.mask_channels:
        _apply_context_mask(layer, source, output_parameters[2 * sum_width :], target, scratch[1])
    return len(target)


def _run_layers(
    layers: Any, layer_count: int, weights: Any, parameters: Any, buffers: Any, scratch: Any, frame_count: int
) -> int:
    """Run the `layers` on the `frame_count` rows of the first buffer, and return the output's row count."""
    layer: Any
    for layer in numba.carray(layers, layer_count, LAYER_DTYPE):
        layer_weights = numba.carray(weights, layer.weight_end, np.int16)[layer.weight_start :]
        layer_parameters = numba.carray(parameters, layer.parameter_end, np.float32)[layer.parameter_start :]
        frame_count = _run_layer(layer, frame_count, layer_weights, layer_parameters, buffers, scratch)
    return frame_count


def compile_object_code(target_machine: binding.TargetMachine) -> bytes:
    """Return an object file whose `ENTRY_POINT` is `_run_layers`, with the C calling convention."""
    pointer = numba.types.voidptr
    pointers = numba.types.CPointer(pointer)
    signature = numba.intp(pointer, numba.intp, pointer, pointer, pointers, pointers, numba.intp)
    callback = numba.cfunc(signature, **OPTIONS)(_run_layers)
    module = binding.parse_assembly(callback.inspect_llvm())
    module.get_function(callback.native_name).name = ENTRY_POINT
    # numba's runtime will not be loaded. The code that refers to it, to free memory or raise, never executes.
    symbols = [symbol for symbol in (*module.functions, *module.global_variables) if symbol.is_declaration]
    stubs = [f"@{symbol.name} = global i64 0" for symbol in symbols if not symbol.name.startswith("llvm.")]
    module.link_in(binding.parse_assembly("\n".join(stubs)))
    return target_machine.emit_object(module)
