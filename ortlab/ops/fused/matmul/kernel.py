"""Partitions a matrix product into tasks, and changes the layout of their blocks."""

from typing import Any

import numpy as np

_MAX_ROWS, _MAX_COLUMNS = 264, 256  # The operands and the result of a block fit the L2 cache.
_ROW_MULTIPLE, _COLUMN_MULTIPLE = 6, 64  # The size of the microkernel's tile.
_MIN_TASK_COUNT = 8
_MIN_TASK_COST = 1 << 19  # In multiplications.
_WEIGHT_LOAD_COST = 16  # Loading a weight from memory costs about this many multiplications.


def divide_up(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def plan_blocks(m: int, n: int, k: int) -> tuple[int, int]:
    """Return the number of row blocks and of column blocks."""
    row_blocks, column_blocks = divide_up(m, _MAX_ROWS), divide_up(n, _MAX_COLUMNS)
    tile_count = divide_up(n, _COLUMN_MULTIPLE)
    max_tasks = (m + _WEIGHT_LOAD_COST) * n * k // _MIN_TASK_COST
    while 0 < row_blocks * column_blocks < min(_MIN_TASK_COUNT, max_tasks):
        if column_blocks < tile_count and 2 * n * row_blocks > m * column_blocks:
            column_blocks = min(2 * column_blocks, tile_count)
        elif m >= 24 * row_blocks:
            row_blocks *= 2
        else:
            break
    return row_blocks, column_blocks


def get_block(index: int, blocks: tuple[int, int], m: int, n: int) -> tuple[int, int, int, int]:
    """Return the range of rows and the range of columns of the task `index`."""
    row_blocks, column_blocks = blocks
    top, bottom = split_evenly(index % row_blocks, row_blocks, m, _ROW_MULTIPLE)
    left, right = split_evenly(index // row_blocks, column_blocks, n, _COLUMN_MULTIPLE)
    return top, bottom, left, right


def split_evenly(index: int, count: int, size: int, multiple: int) -> tuple[int, int]:
    """Return the range of part `index` of `count`. Each part starts at a multiple of `multiple`."""
    unit_count = divide_up(size, multiple)
    start, stop = index * unit_count // count, (index + 1) * unit_count // count
    return start * multiple, min(stop * multiple, size)


def load_transposed(x: Any, top: int, bottom: int) -> Any:
    """Return rows `top` to `bottom` of `x.mT.reshape(-1, k)`, for `x` of shape (batch, k, m)."""
    rows, m = np.empty((bottom - top, x.shape[1]), np.float32), x.shape[2]
    for batch in range(top // m, divide_up(bottom, m)):
        start, stop = max(top, batch * m), min(bottom, batch * m + m)
        rows[start - top : stop - top] = x[batch, :, start - batch * m : stop - batch * m].T
    return rows


def store_transposed(block: Any, out: Any, top: int, left: int) -> None:
    """Store `block` at (`top`, `left`) of `out.mT.reshape(-1, n)`, for `out` of (batch, n, m)."""
    bottom, right, m = top + block.shape[0], left + block.shape[1], out.shape[2]
    for batch in range(top // m, divide_up(bottom, m)):
        start, stop = max(top, batch * m), min(bottom, batch * m + m)
        columns = out[batch, left:right, start - batch * m : stop - batch * m]
        columns[:] = block[start - top : stop - top].T
