"""The displayed slice of a tensor, and its display mode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlab.verify.values import Array, is_text
from ortlab.widgets.tensor.summary import Summary

_SMALL_SIZE = 32


@dataclass(frozen=True)
class Window:
    """A rectangle in the plane of the axes `row` and `column`, through the element `cursor`.

    An axis that is None has one element. `channel` is the axis that holds an image's colors.
    """

    mode: str
    cursor: Sequence[int]
    row: int | None
    column: int | None
    rows: Sequence[int]
    columns: Sequence[int]
    channel: int | None = None

    def slice_plane(self, array: Array, channel: int | None = None) -> Array:
        """Return the rectangle as a 2-D view of `array`, in `channel` or else the cursor's."""
        index: list[Any] = list(self.cursor)
        if channel is not None and self.channel is not None:
            index[self.channel] = channel
        for axis, bounds in ((self.row, self.rows), (self.column, self.columns)):
            if axis is not None:
                index[axis] = slice(*bounds)
        view = array[(*index, ...)]
        if self.row is None or self.column is None:
            return view.reshape(1, -1) if self.row is None else view.reshape(-1, 1)
        return view if self.row < self.column else view.T

    def to_tensor_index(self, row: int, column: int) -> list[int]:
        """Convert an index of `slice_plane`'s result to an index of the tensor."""
        offsets = {self.row: self.rows[0] + row, self.column: self.columns[0] + column}
        return [offsets.get(axis, i) for axis, i in enumerate(self.cursor)]


def get_default_window(array: Array, summary: Summary, focus: Sequence[int] | None) -> Window:
    """Select the last two axes that are longer than 1, and a mode that suits the values.

    The slice is the one that contains the element `focus`, or else the first.
    """
    shape = array.shape
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    mode, channel = "heatmap", None
    if is_text(array) or array.size <= _SMALL_SIZE:
        mode = "grid"
    elif len(long_axes) == 1:
        mode = "line"
    elif len(long_axes) == 3 and np.sort(shape)[-2] >= _SMALL_SIZE:
        candidates = long_axes[2], long_axes[0]
        channel = next((a for a in candidates if _is_color_axis(array, summary, a)), None)
        if channel is not None:
            mode = "image"
            long_axes.remove(channel)
    *_, row, column = None, None, *(long_axes or list(range(len(shape))))
    rows, columns = ((0, 1 if axis is None else shape[axis]) for axis in (row, column))
    indices = enumerate(focus or [0] * len(shape))
    cursor = [0 if axis in (row, column, channel) else index for axis, index in indices]
    return Window(mode, cursor, row, column, rows, columns, channel)


def _is_color_axis(array: Array, summary: Summary, axis: int) -> bool:
    """Activations can have 3 or 4 channels too, so the values must also be those of an image."""
    size = array.shape[axis]
    if array.dtype == np.uint8:
        return size in (3, 4)
    is_normalized = (summary.low or 0) >= 0 and (summary.high or 0) <= 1
    return is_normalized and (size == 3 or (size == 4 and axis == array.ndim - 1))
