"""A convolution with one filter for each channel, as loops over consecutive pixels."""

from typing import Any

import numpy as np

from ortlab import subroutine
from ortlab.ops.fused.convolution.blocks import Block, Blocks
from ortlab.ops.fused.convolution.geometry import get_window
from ortlab.ops.fused.convolution.packing import Array, Filters, Plan
from ortlab.ops.fused.convolution.products import copy_range
from ortlab.ops.fused.matmul.kernel import divide_up

_MIN_LOOP_LENGTH = 512  # The weights are repeated for as many pixels as fill this.


@subroutine
def repeat_filters(weight: Array, plan: Plan) -> tuple[Filters, Array]:
    """Return the filters, and their weights as `[tap, (pixel, channel)]`."""
    channels, _, height, width = weight.shape
    matrix = np.empty(
        (height * width, divide_up(_MIN_LOOP_LENGTH, channels) * channels), np.float32
    )
    taps = weight.reshape((channels, height * width))
    for start in range(0, matrix.shape[1], channels):
        matrix[:, start : start + channels] = taps.T
    vertical, horizontal = get_window(plan.vertical, False), get_window(plan.horizontal, False)
    identity = np.ones((1, 1), np.float32)
    return Filters(plan, vertical, horizontal, 1, identity, identity, np.float64(0)), matrix


def sum_taps(source: Array, offsets: Array, matrix: Array, out: Array) -> None:
    """Set the vector `out`. Tap `i` reads `source` from `offsets[i]`."""
    for start in range(0, len(out), matrix.shape[1]):
        total, window = out[start : start + matrix.shape[1]], source[start:]
        single_count = (len(offsets) - 1) % 4 + 1
        for tap in range(single_count):
            x, w = window[offsets[tap] :], matrix[tap]
            for i in range(len(total)):
                total[i] = x[i] * w[i] + (total[i] if tap else np.float32(0))
        for tap in range(single_count, len(offsets), 4):
            x0, x1 = window[offsets[tap] :], window[offsets[tap + 1] :]
            x2, x3 = window[offsets[tap + 2] :], window[offsets[tap + 3] :]
            w0, w1, w2, w3 = matrix[tap], matrix[tap + 1], matrix[tap + 2], matrix[tap + 3]
            for i in range(len(total)):
                total[i] += (x0[i] * w0[i] + x1[i] * w1[i]) + (x2[i] * w2[i] + x3[i] * w3[i])


@subroutine
def multiply_channels(
    pixels: Array, weight: Array, state: Any, blocks: Blocks, block: Block
) -> Array:
    """Return the block's output as `[pixel, channel]`."""
    filters, matrix = state
    vertical, horizontal, columns = filters.vertical, filters.horizontal, blocks.columns
    channels, source = pixels.shape[1], pixels.reshape(pixels.size)
    dense_width = (columns.step_count - 1) * horizontal.stride + 1  # With a stride of 1.
    width = max(
        dense_width + (horizontal.taps - 1) * horizontal.dilation,
        columns.input_size - columns.origin,
    )
    if width != columns.input_size:
        height = (
            (block.row_count - 1) * vertical.stride + (vertical.taps - 1) * vertical.dilation + 1
        )
        padded, length = (
            np.zeros(height * width * channels, np.float32),
            columns.input_size * channels,
        )
        for row in range(height):
            copy_range(
                source, row * length, padded, (row * width - columns.origin) * channels, length
            )
        source = padded
    offsets = np.empty(len(matrix), np.int64)
    for tap in range(len(matrix)):
        row, column = divmod(tap, horizontal.taps)
        offsets[tap] = (row * vertical.dilation * width + column * horizontal.dilation) * channels
    out = np.empty((block.row_count * columns.step_count, channels), np.float32)
    is_one_run = width == vertical.stride == 1 and horizontal.stride == 1
    run_count = 1 if is_one_run else block.row_count
    runs = out.reshape((run_count, out.size // run_count))
    dense = np.empty(dense_width * channels, np.float32)
    for row in range(run_count):
        run = runs[row]
        window = source[row * vertical.stride * width * channels :]
        sum_taps(window, offsets, matrix, run if horizontal.stride == 1 else dense)
        for step in range(0 if horizontal.stride == 1 else columns.step_count):
            copy_range(dense, step * horizontal.stride * channels, run, step * channels, channels)
    return out
