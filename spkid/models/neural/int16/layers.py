"""The table of layers that `conversion` writes and `kernels` runs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from spkid.arrays import Array

MAX_INPUT_LEVEL = 3000
"""The largest magnitude of a quantized activation. Its Winograd transform is at most 10 times as large."""
FILTER_COUNT = 80
BUFFER_COUNT = 3
ENTRY_POINT = "run_layers"
MASK_SEGMENT_FRAMES = 100
TILE_CHANNELS = 16
"""The output channels that are computed together: two AVX2 registers of 32-bit sums."""

# Winograd's F(4, 3) along time (Lavin and Gray, 2016): 4 outputs of a 3-frame kernel from 6 products, not 12.
WINOGRAD_INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.int16,
)
WINOGRAD_WEIGHT_TRANSFORM = np.array([[3, 0, 0], [2, 2, 2], [2, -2, 2], [1, 2, 4], [1, -2, 4], [0, 0, 3]])
"""Its rows are scaled to similar norms, as they share a quantization scale. The next matrix undoes it."""
WINOGRAD_OUTPUT_TRANSFORM = np.array(
    [[2, -2, -2, 1, 1, 0], [0, -2, 2, 2, -2, 0], [0, -2, -2, 4, 4, 0], [0, -2, 2, 8, -8, 8]], np.float32
) / np.float32(24)


class Layer(NamedTuple):
    """A convolution over frames and frequency bins, which pads its input by half its kernel.

    It reads one buffer and writes another. A buffer has a row for each frame, which holds [bins, channels].
    """

    source: int
    source_width: int
    input_bins: int
    input_channels: int
    target: int
    target_width: int
    target_column: int
    output_bins: int
    output_channels: int
    kernel_frames: int
    kernel_bins: int
    frame_stride: int
    bin_stride: int
    frame_dilation: int
    uses_winograd: bool
    has_input_norm: bool
    """Whether a batch normalization and a ReLU precede it."""
    adds_to_target: bool
    has_output_relu: bool
    mask_channels: int
    """The hidden size of the context-aware mask that multiplies the output, or 0 if it has none."""
    weight_start: int
    weight_end: int
    parameter_start: int
    parameter_end: int


LAYER_DTYPE = np.dtype([(name, np.int64) for name in Layer._fields])


class CompiledNetwork(NamedTuple):
    """Machine code, and the flat arrays of the network that it runs."""

    object_code: Array
    layers: Array
    weights: Array
    """A layer has [Winograd points, channel tiles, kernel frames, input pairs, `TILE_CHANNELS`, 2]."""
    parameters: Array
    """A layer has its input's scales and shifts, then its output's, then its mask's weights and biases."""
    projection: Array
    """[dimension, statistics + 1]: the affine map from the pooled statistics to the embedding."""


COMPILED_DTYPES: tuple[DTypeLike, ...] = (np.uint8, LAYER_DTYPE, np.int16, np.float32, np.float32)
