"""Selects the algorithm of a convolution by a cost model, in units of one multiply-add."""

from typing import NamedTuple

from ortlab.compiler.frontend.onnx.template import Precision
from ortlab.ops.fused.convolution.geometry import get_window
from ortlab.ops.fused.convolution.packing import COLUMN_ALIGNMENT, Plan
from ortlab.ops.fused.matmul.kernel import divide_up

# The rounding error grows with the number of points. These keep it far below `fuse`'s tolerance.
_MAX_POINTS = {"float32": 11, "bfloat16": 4}
_MAX_TILE = 7
_SPEEDS = {"float32": 1.0, "bfloat16": 1.8}
_WEIGHT_COST = 20  # Reading one weight from memory.
_BLOCK_ROWS = 400  # Rows of a product that share that cost, at most.
_TRANSFORM_COST = 2
_ELEMENT_COST = 10  # Of a pass over a buffer.
_CALL_COST = 4000  # Of a small matrix product.
# A weight of more elements is expanded at most this much, to bound a session's memory.
_LARGE_WEIGHT, _MAX_EXPANSION = 1 << 20, 1.5


class Algorithm(NamedTuple):
    tile_size: int
    chunk_size: int
    precision: Precision


def select_algorithm(plan: Plan, height: int, width: int, permitted: Precision) -> Algorithm:
    """Return the fastest algorithm for `height` by `width` steps."""
    window = get_window(plan.vertical, plan.is_transposed)
    precisions: list[Precision] = ["float32", permitted]
    candidates = [Algorithm(1, 1, precision) for precision in precisions]
    if window.stride == 1 and not plan.is_depthwise:
        for precision in precisions:
            limit = _MAX_POINTS[precision]
            sizes = [
                (tile, window.taps)
                for tile in range(2, min(limit + 1 - window.taps, _MAX_TILE) + 1)
            ]
            # Chunks share the input's transform only if they are a tile apart.
            sizes += [(size, size) for size in range(2, min(window.taps, (limit + 3) // 2))]
            candidates += [Algorithm(*pair, precision) for pair in sizes if window.taps > 1]
    return min(candidates, key=lambda item: _estimate_cost(plan, height, width, item))


def _estimate_cost(plan: Plan, height: int, width: int, algorithm: Algorithm) -> float:
    tile_size, chunk_size, precision = algorithm
    vertical = get_window(plan.vertical, plan.is_transposed)
    horizontal = get_window(plan.horizontal, plan.is_transposed)
    points, channels = tile_size + chunk_size - 1, plan.input_channels
    columns = plan.output_channels * vertical.phases * horizontal.phases
    aligned = divide_up(columns, COLUMN_ALIGNMENT) * COLUMN_ALIGNMENT
    taps = points * divide_up(vertical.taps, chunk_size)
    tap_size = horizontal.taps * channels * aligned
    expansion = taps / vertical.taps / (2 if precision == "bfloat16" else 1)
    if vertical.taps * tap_size > _LARGE_WEIGHT and expansion > _MAX_EXPANSION:
        return float("inf")
    tile_count = divide_up(height, tile_size * vertical.dilation)
    rows = tile_count * vertical.dilation * width
    cost: float = taps * tap_size * (rows + _WEIGHT_COST * divide_up(rows, _BLOCK_ROWS))
    if precision == "bfloat16":  # The rows are converted.
        cost = (
            cost / _SPEEDS[precision] + rows * taps * horizontal.taps * channels * _ELEMENT_COST / 2
        )
    if horizontal.taps > 1:
        cost += rows * taps * horizontal.taps * channels * _ELEMENT_COST
    if points > 1:
        cost += rows * points * (points * channels + tile_size * columns) * _TRANSFORM_COST
        cost += rows * (points * (channels + columns) + tile_size * channels) * _ELEMENT_COST
        cost += 2 * tile_count * _CALL_COST
    return cost
