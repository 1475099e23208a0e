"""The `setup` of a convolution: arranges its weights as right operands of `@`."""

import math
from typing import Any, NamedTuple

import numpy as np

from ortlab import subroutine
from ortlab.ops.fused.convolution.geometry import Axis, Window, get_window, locate_tap
from ortlab.ops.fused.matmul.kernel import divide_up

Array = np.ndarray[Any, Any]

COLUMN_ALIGNMENT = 16  # A slice of a packed matrix is fastest from a multiple of this.
_MAX_SUM = 1e33  # Leaves room below float32's limit for the growth of the Winograd transforms.


class Plan(NamedTuple):
    """Everything about a convolution that does not depend on the input's size."""

    vertical: Axis
    horizontal: Axis
    is_transposed: bool
    is_depthwise: bool  # Then there is one group, whose channels are independent.
    group_count: int
    input_channels: int  # Of one group.
    output_channels: int  # Of one group.
    # Winograd's F(tile_size, chunk_size) along the vertical axis, whose taps are cut into chunks.
    # F(1, 1) is the direct algorithm.
    tile_size: int
    chunk_size: int


class Filters(NamedTuple):
    """A convolution's state, apart from its packed matrix."""

    plan: Plan
    vertical: Window  # With a tap for each chunk.
    horizontal: Window
    segment_count: int  # The number of products that a sum over the taps is split into.
    input_transform: Array
    output_transform: Array
    max_input: float  # An input of larger magnitude may overflow in a transform.


def create_transforms(tile_size: int, chunk_size: int) -> tuple[Array, Array, Array]:
    """Return the input, filter and output transforms of F(tile_size, chunk_size).

    The interpolation points are equally spaced on the projective line, which bounds the error.
    """
    count = tile_size + chunk_size - 1
    inputs = np.zeros((count, count), np.float32)
    filters = np.zeros((count, chunk_size), np.float32)
    outputs = np.zeros((tile_size, count), np.float32)
    for point in range(count):
        angle = math.pi * point / count
        sine, cosine = math.sin(angle), math.cos(angle)
        for power in range(chunk_size):
            filters[point, power] = sine**power * cosine ** (chunk_size - 1 - power)
        for power in range(tile_size):
            outputs[power, point] = sine**power * cosine ** (tile_size - 1 - power)
        basis = np.zeros(count + 1)  # Lagrange's polynomial. The last element stays 0.
        basis[0] = 1
        for other in range(count):
            if other != point:
                root = math.pi * other / count
                for power in range(count - 1, -1, -1):
                    term = math.cos(root) * basis[power - 1] - math.sin(root) * basis[power]
                    basis[power] = term / math.sin(angle - root)
        for power in range(count):
            inputs[point, power] = basis[power]
    return inputs, filters, outputs


def get_tap_matrix(weight: Array, plan: Plan, group: int, row: int, column: int) -> Array:
    """Return the `[input channel, output channel]` view of one element of the kernel."""
    if plan.is_transposed:
        first = group * plan.input_channels
        return weight[first : first + plan.input_channels, :, row, column]
    first = group * plan.output_channels
    return weight[first : first + plan.output_channels, :, row, column].T


@subroutine
def arrange_filters(weight: Array, plan: Plan, is_1d: bool) -> tuple[Filters, Array]:
    """Return the filters, and the matrix to pack.

    Its rows are the (vertical tap, horizontal tap, input channel) of one segment. Its columns are
    (group, Winograd point, segment, aligned (vertical phase, horizontal phase, output channel)).
    """
    vertical = get_window(plan.vertical, plan.is_transposed)
    horizontal = get_window(plan.horizontal, plan.is_transposed)
    chunk_count = divide_up(vertical.taps, plan.chunk_size)
    # The dilated taps of a 1-D input are not adjacent, so each is a product of its own.
    segment_count = chunk_count if is_1d and vertical.dilation > 1 else 1
    inputs, filters, outputs = create_transforms(plan.tile_size, plan.chunk_size)
    channels, point_count = plan.output_channels, len(inputs)
    width = vertical.phases * horizontal.phases * channels
    width = divide_up(width, COLUMN_ALIGNMENT) * COLUMN_ALIGNMENT
    depth = horizontal.taps * plan.input_channels
    row_count = chunk_count // segment_count * depth
    matrix = np.empty(
        (row_count, plan.group_count * point_count * segment_count * width), np.float32
    )
    largest = max(np.float64(weight.max()), -np.float64(weight.min()))
    max_input = _MAX_SUM / (1 + largest * vertical.taps * depth) if largest < _MAX_SUM else -1.0
    is_used = point_count == 1 or max_input > 0  # Otherwise the transform could overflow.
    for group in range(plan.group_count):
        taps = np.zeros((chunk_count * plan.chunk_size, depth, width), np.float32)
        for row in range(plan.vertical.kernel if is_used else 0):
            tap, phase = locate_tap(plan.vertical, plan.is_transposed, row)
            for column in range(plan.horizontal.kernel):
                inner_tap, inner_phase = locate_tap(plan.horizontal, plan.is_transposed, column)
                top = inner_tap * plan.input_channels
                left = (phase * horizontal.phases + inner_phase) * channels
                source = get_tap_matrix(weight, plan, group, row, column)
                taps[tap, top : top + plan.input_channels, left : left + channels] = source
        chunks = taps.reshape((chunk_count, plan.chunk_size, depth * width))
        for chunk in range(chunk_count):
            points = chunks[chunk] if point_count == 1 else filters @ chunks[chunk]
            top = chunk // segment_count * depth
            for point in range(point_count):
                left = (
                    (group * point_count + point) * segment_count + chunk % segment_count
                ) * width
                matrix[top : top + depth, left : left + width] = points[point].reshape(
                    (depth, width)
                )
    window = Window(chunk_count, vertical.stride, vertical.dilation, vertical.phases)
    state = Filters(plan, window, horizontal, segment_count, inputs, outputs, np.float64(max_input))
    return state, matrix
