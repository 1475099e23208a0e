"""Min-max downsampling of a 2-D array, which preserves NaNs and outliers."""

from typing import NamedTuple

import numpy as np

from ortlab.verify.values import Array, to_numeric

_TILE_ELEMENTS = 1 << 19
_MIN_FAST_AXIS = 32


class Blocks(NamedTuple):
    """The minimum and maximum of each block of `steps` elements. NaN propagates to both."""

    low: Array
    high: Array
    steps: tuple[int, int]

    def select_extremes(self) -> Array:
        """For each block, return whichever of `low` and `high` is further from the median."""
        if self.steps == (1, 1):
            return self.high
        midpoints = (self.low / 2 + self.high / 2)[np.isfinite(self.low) & np.isfinite(self.high)]
        median = np.quantile(midpoints, 0.5, method="lower") if midpoints.size else 0
        return np.where(median / 2 - self.low / 2 > self.high / 2 - median / 2, self.low, self.high)


def downsample_plane(plane: Array, max_rows: int, max_columns: int) -> Blocks:
    """Reduce a non-empty 2-D array to at most `max_rows` by `max_columns` equal blocks."""
    rows, columns = plane.shape
    steps = -(-rows // max_rows), -(-columns // max_columns)
    # NumPy reduces fastest along a long axis with a small stride.
    is_column_major = abs(plane.strides[0]) < abs(plane.strides[1])
    if rows > columns if min(rows, columns) < _MIN_FAST_AXIS else is_column_major:
        low, high = _reduce_blocks(plane.T, steps[1], steps[0])
        return Blocks(low.T, high.T, steps)
    return Blocks(*_reduce_blocks(plane, *steps), steps)


def _reduce_blocks(plane: Array, height: int, width: int) -> tuple[Array, Array]:
    rows, columns = plane.shape
    shape = -(-rows // height), -(-columns // width)
    dtype = np.result_type(to_numeric(plane[:1, :1]), np.float32)
    low, high = np.empty(shape, dtype), np.empty(shape, dtype)
    blocks_per_tile = max(1, _TILE_ELEMENTS // (height * width))
    for i in range(shape[0]):
        band = plane[i * height : (i + 1) * height]
        for j in range(0, shape[1], blocks_per_tile):
            tile = to_numeric(band[:, j * width : (j + blocks_per_tile) * width])
            starts = np.arange(0, tile.shape[1], width)
            for result, ufunc in ((low, np.minimum), (high, np.maximum)):
                column_values = ufunc.reduce(tile, axis=0) if len(tile) > 1 else tile[0]
                result[i, j : j + blocks_per_tile] = ufunc.reduceat(column_values, starts)
    return low, high
