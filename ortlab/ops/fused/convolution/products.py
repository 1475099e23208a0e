"""Convolves an image of `[row, column, channel]`, as matrix products."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ortlab import subroutine
from ortlab.ops.fused.convolution.blocks import Block, Blocks
from ortlab.ops.fused.convolution.geometry import Span, has_padded_taps, locate_tap
from ortlab.ops.fused.convolution.packing import Array, Filters, get_tap_matrix
from ortlab.ops.fused.matmul.kernel import divide_up

# A transform spreads the rounding error of an element over its tile. Elements that are this much
# smaller than the largest would lose their accuracy.
_MAX_DYNAMIC_RANGE = 2.0**14
_COPY_UNIT = 8  # A vectorized loop of a multiple of this has no scalar remainder.


def copy_range(source: Array, start: int, target: Array, target_start: int, count: int) -> None:
    for i in range(count):
        target[target_start + i] = source[start + i]


@subroutine
def gather_windows(image: Array, filters: Filters, span: Span, step_count: int) -> Array:
    """Return the taps of each step, as consecutive elements of a vector."""
    vertical, horizontal = filters.vertical, filters.horizontal
    _, width, channels = image.shape
    source, length = image.reshape(image.size), horizontal.taps * channels
    rounded = divide_up(length, _COPY_UNIT) * _COPY_UNIT
    windows = np.empty(step_count * vertical.taps * length + _COPY_UNIT, np.float32)
    offset = 0
    for row in range(step_count // span.step_count):
        for step in range(span.step_count):
            left = span.origin + step * horizontal.stride
            is_run = horizontal.dilation == 1 and 0 <= left <= width - horizontal.taps
            for tap in range(vertical.taps):
                start = (
                    (row * vertical.stride + tap * vertical.dilation) * width + left
                ) * channels
                if is_run and start + rounded <= len(source):  # The next run overwrites the excess.
                    copy_range(source, start, windows, offset, rounded)
                else:
                    for index in range(horizontal.taps):
                        shift, target = index * horizontal.dilation, offset + index * channels
                        if 0 <= left + shift < width:
                            copy_range(source, start + shift * channels, windows, target, channels)
                        else:
                            windows[target : target + channels].fill(0)
                offset += length
    return windows


def multiply_windows(
    image: Array, filters: Filters, matrix: Any, first: int, span: Span, out: Array
) -> None:
    """Set `out[step, :]`, with the columns of `matrix` from `first` for the first segment."""
    vertical, horizontal, plan = filters.vertical, filters.horizontal, filters.plan
    (step_count, column_count), depth = out.shape, matrix.shape[0]
    width, channels = image.shape[1:]
    is_unit = horizontal.taps == horizontal.stride == 1 and span.origin == 0
    is_adjacent = vertical.taps == filters.segment_count or width == vertical.dilation == 1
    source, stride = image.reshape(image.size), vertical.stride * channels
    if not (
        is_unit and span.step_count == width and is_adjacent and min(width, vertical.stride) == 1
    ):
        source, stride = gather_windows(image, filters, span, step_count), depth
    point_count = plan.group_count * len(filters.input_transform)
    segment_width = matrix.shape[1] // (point_count * filters.segment_count)
    for segment in range(filters.segment_count):
        shifted = source[segment * vertical.dilation * channels :]
        windows = as_strided(shifted, (step_count, depth), (4 * stride, 4))
        start = first + segment * segment_width
        if segment == 0:
            np.matmul(windows, matrix[:, start : start + column_count], out=out)
        else:
            out += windows @ matrix[:, start : start + column_count]


def multiply_tiles(
    image: Array, filters: Filters, matrix: Any, group: int, first: int, span: Span, out: Array
) -> None:
    """Set `out[step, :]` to the group's columns from `first`, by the algorithm of the plan."""
    tile_size, point_count = filters.output_transform.shape
    point_width = matrix.shape[1] // (filters.plan.group_count * point_count)
    first += group * point_count * point_width
    dilation, (_, width, channels) = filters.vertical.dilation, image.shape
    step_count = len(out) // tile_size
    tile_count = step_count // (dilation * span.step_count)
    if point_count == 1:
        images = image.reshape((1, len(image), width, channels))
        products = out.reshape((1, step_count, out.shape[1]))
    else:
        # Rows that are `dilation` apart form a tile, so `dilation` tiles are transformed at once.
        input_count, length = tile_count + filters.vertical.taps - 1, dilation * width * channels
        images = np.empty((point_count, input_count * dilation, width, channels), np.float32)
        products = np.empty((point_count, step_count, out.shape[1]), np.float32)
        rows = image.reshape((image.size // length, length))
        points = images.reshape((point_count, input_count, length))
        for tile in range(input_count):
            top = tile * tile_size
            np.matmul(filters.input_transform, rows[top : top + point_count], out=points[:, tile])
    for point in range(point_count):
        multiply_windows(
            images[point], filters, matrix, first + point * point_width, span, products[point]
        )
    if point_count > 1:
        length = out.size // (tile_count * tile_size)
        points = products.reshape((point_count, tile_count, length))
        tiles = out.reshape((tile_count, tile_size, length))
        for tile in range(tile_count):
            np.matmul(filters.output_transform, points[:, tile], out=tiles[tile])


@subroutine
def needs_exact_taps(image: Array, filters: Filters) -> bool:
    """Whether a transform, or a tap that is padding, would spread an element to other outputs."""
    plan, values = filters.plan, image.reshape(image.size)
    is_padded = plan.is_transposed and has_padded_taps(plan.vertical) | has_padded_taps(
        plan.horizontal
    )
    if image.size == 0 or not (is_padded or plan.tile_size > 1):
        return image.size == 0
    largest = np.float32(0)
    for i in range(len(values)):
        largest = max(largest, abs(values[i]))
    if not largest <= filters.max_input:
        return True
    if plan.tile_size == 1:
        return False
    threshold, balance = largest / _MAX_DYNAMIC_RANGE, np.float32(0)
    for i in range(len(values)):
        magnitude = abs(values[i])
        balance += np.float32(-3) if magnitude > threshold else np.float32(magnitude > 0)
    return bool(balance > 0)  # Over 3 in 4 of the nonzero elements are below the threshold.


@subroutine
def multiply_exact_taps(
    image: Array, filters: Filters, weight: Array, group: int, first: int, span: Span, out: Array
) -> None:
    """As `multiply_tiles`, from the original weights. Each output reads only its own inputs."""
    plan, vertical, horizontal = filters.plan, filters.vertical, filters.horizontal
    row_count = len(out) // span.step_count
    steps = out.reshape((row_count, span.step_count, out.shape[1]))
    count = min(plan.output_channels, out.shape[1])
    out.fill(0)
    for row in range(plan.vertical.kernel):
        tap, phase = locate_tap(plan.vertical, plan.is_transposed, row)
        rows = image[tap * vertical.dilation :: vertical.stride][:row_count]
        for column in range(plan.horizontal.kernel):
            inner_tap, inner_phase = locate_tap(plan.horizontal, plan.is_transposed, column)
            right = get_tap_matrix(weight, plan, group, row, column)[:, first : first + count]
            start = (phase * horizontal.phases + inner_phase) * count
            for step in range(span.step_count):
                index = span.origin + step * horizontal.stride + inner_tap * horizontal.dilation
                if 0 <= index < image.shape[1]:
                    target = steps[:, step, start : start + count]
                    target += rows[:, index] @ right


def interleave_phases(steps: Array, filters: Filters, columns: Span) -> Array:
    """Return the `[pixel, channel]` of a ConvTranspose, from its `[step, (phases, channel)]`."""
    phases, channels = filters.vertical.phases, filters.plan.output_channels
    if columns.step_count == columns.output_size == filters.horizontal.phases == 1:
        return steps.reshape((len(steps) * phases, channels))
    row_count, inner_phases = len(steps) // columns.step_count * phases, filters.horizontal.phases
    pixels = np.empty((row_count * columns.output_size, channels), np.float32)
    source, target = steps.reshape(steps.size), pixels.reshape(pixels.size)
    for row in range(row_count):
        for column in range(columns.output_size):
            step, phase = divmod(column + columns.first_phase, inner_phases)
            step += row // phases * columns.step_count
            start = ((step * phases + row % phases) * inner_phases + phase) * channels
            copy_range(
                source, start, target, (row * columns.output_size + column) * channels, channels
            )
    return pixels


@subroutine
def multiply_block(pixels: Array, weight: Array, state: Any, blocks: Blocks, block: Block) -> Array:
    """Return the block's output as `[pixel, channel]`."""
    filters, matrix = state
    vertical, columns, first = filters.vertical, blocks.columns, block.first_channel
    height = len(pixels) // max(columns.input_size, 1)
    image = pixels.reshape((height, columns.input_size, pixels.shape[1]))
    width = block.channel_count * vertical.phases * filters.horizontal.phases
    steps = np.empty((block.row_count * columns.step_count, width), np.float32)
    if needs_exact_taps(image, filters):
        multiply_exact_taps(image, filters, weight, block.group, first, columns, steps)
    else:
        multiply_tiles(image, filters, matrix, block.group, first, columns, steps)
    result = interleave_phases(steps, filters, columns) if filters.plan.is_transposed else steps
    return result[block.output_range[0] : block.output_range[1]]
