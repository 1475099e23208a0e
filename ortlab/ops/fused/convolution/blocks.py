"""Partitions a convolution's output into blocks."""

from typing import Any, NamedTuple

import numpy as np

from ortlab import subroutine
from ortlab.ops.fused.convolution.geometry import Span, measure_span
from ortlab.ops.fused.convolution.packing import Array, Filters
from ortlab.ops.fused.matmul.kernel import divide_up

_BLOCK_ELEMENTS = 48 << 10  # Of a block's input and output together, for the L2 cache.
_MIN_PRODUCT_ROWS = 48  # Fewer do not amortize reading the weights.
_MIN_TASK_COUNT = 8
_MIN_TASK_PRODUCTS, _MIN_TASK_TAPS = 1 << 19, 1 << 17
_COLUMN_UNIT, _MIN_COLUMNS = 64, 128  # Each block of columns loads the input again.

Origin = tuple[int, int, int]  # A batch index, a channel and a pixel.


class Blocks(NamedTuple):
    rows: Span
    columns: Span
    unit: int  # A block has a multiple of this many steps of `rows`.
    row_block_count: int
    channel_block_count: int


class Block(NamedTuple):
    """The part of the output that one task computes."""

    group: int
    row_count: int  # Of steps.
    first_channel: int  # In the group's output.
    channel_count: int
    input_origin: Origin
    output_origin: Origin
    output_range: tuple[int, int]  # The computed pixels that lie inside the output.


@subroutine
def plan_blocks(state: Any, batch_size: int, height: int, width: int) -> tuple[int, Blocks]:
    """Return the number of tasks, and their partition. `state` starts with the filters."""
    plan = state[0].plan
    rows = measure_span(plan.vertical, plan.is_transposed, height)
    columns = measure_span(plan.horizontal, plan.is_transposed, width)
    image_count = batch_size * plan.group_count
    blocks = _partition_image(state[0], max(image_count, 1), rows, columns)
    return image_count * blocks.row_block_count * blocks.channel_block_count, blocks


def _partition_image(filters: Filters, image_count: int, rows: Span, columns: Span) -> Blocks:
    plan, vertical, horizontal = filters.plan, filters.vertical, filters.horizontal
    unit = plan.tile_size * vertical.dilation if plan.tile_size > 1 else 1
    unit_count, unit_steps = divide_up(rows.step_count, unit), unit * columns.step_count
    width = plan.output_channels * vertical.phases * horizontal.phases
    depth = plan.input_channels * horizontal.taps * (vertical.taps if columns.input_size > 1 else 1)
    if plan.is_depthwise:
        element_count = unit_count * unit_steps * width
        task_count = element_count * vertical.taps * horizontal.taps // _MIN_TASK_TAPS
        task_count = min(divide_up(_MIN_TASK_COUNT, image_count), task_count, unit_count // 3)
        row_count = divide_up(max(element_count // _BLOCK_ELEMENTS, task_count, 1), 2) * 2
        return Blocks(rows, columns, unit, min(row_count, unit_count), 1)
    min_steps = _MIN_PRODUCT_ROWS * plan.tile_size
    block_steps = max(_BLOCK_ELEMENTS // (depth + min(width, 512)), min_steps)
    row_count = max(unit_count // divide_up(block_steps, unit_steps), 1)
    products = unit_count * unit_steps * depth * width
    task_count = min(divide_up(_MIN_TASK_COUNT, image_count), products // _MIN_TASK_PRODUCTS)
    row_count = max(row_count, min(task_count, unit_count * unit_steps // min_steps))
    channel_count = 1
    while not plan.is_transposed and width >= 2 * channel_count * _MIN_COLUMNS:
        if row_count * channel_count >= task_count and width <= 512 * channel_count:
            break
        channel_count *= 2
    if task_count > 1 and row_count * channel_count % 2:  # Two threads then finish together.
        row_count += 1
    return Blocks(rows, columns, unit, min(row_count, unit_count), channel_count)


@subroutine
def prepare_block(index: int, state: Any, blocks: Blocks) -> tuple[Block, Array, Array]:
    """Return a block, the `[pixel, channel]` buffer for its input, and the part to load of that."""
    filters = state[0]
    plan, vertical, rows, columns = filters.plan, filters.vertical, blocks.rows, blocks.columns
    index, row_block = divmod(index, blocks.row_block_count)
    index, channel_block = divmod(index, blocks.channel_block_count)
    batch, group = divmod(index, plan.group_count)
    unit_count = divide_up(rows.step_count, blocks.unit)
    top = unit_count * row_block // blocks.row_block_count * blocks.unit
    row_count = unit_count * (row_block + 1) // blocks.row_block_count * blocks.unit - top
    unit_count = divide_up(plan.output_channels, _COLUMN_UNIT)
    first = unit_count * channel_block // blocks.channel_block_count * _COLUMN_UNIT
    last = unit_count * (channel_block + 1) // blocks.channel_block_count * _COLUMN_UNIT

    reach = (vertical.taps * plan.chunk_size - 1) * vertical.dilation + 1
    height, width = (row_count - 1) * vertical.stride + reach, columns.input_size
    origin = rows.origin + top * vertical.stride
    start = min(max(-origin, 0), height) * width
    stop = max(min(rows.input_size - origin, height) * width, start)
    image = np.empty((height * width, plan.input_channels), np.float32)
    image[:start].fill(0)
    image[stop:].fill(0)

    top = top * vertical.phases - rows.first_phase
    skipped = max(-top, 0) * columns.output_size
    end = min(rows.output_size - top, row_count * vertical.phases) * columns.output_size
    count, pixel = min(last, plan.output_channels) - first, top * columns.output_size + skipped
    source = batch, group * plan.input_channels, origin * width + start
    target = batch, group * plan.output_channels + first, pixel
    block = Block(group, row_count, first, count, source, target, (skipped, end))
    return block, image, image[start:stop]
