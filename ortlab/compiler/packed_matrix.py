"""A constant right operand of `@`, in the layout that the matrix product microkernel reads."""

from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from ortlab.compiler.targets.matmul import PANEL_COLUMNS

Array = np.ndarray[Any, Any]

SLICE_MESSAGE = (
    "a packed matrix can be indexed only by a block of columns, as `[:, start:stop]`, "
    "and by an even number of leading rows, as `[:count, :]`"
)
_PACK_MATRIX = "ortlab.kernels.matrix_packing", "pack_matrix"


class PackedMatrix(NamedTuple):
    """The result of `pack_matrix`. It is a tuple, so a kernel can take it as its state."""

    panels: Array  # float32, or uint32 for pairs of bfloat16. See `targets.matmul`.
    shape: tuple[int, int]
    first_column: int  # Of this matrix, in `panels`.

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, tuple):  # Code that handles any tuple reads its fields this way.
            return tuple.__getitem__(self, index)
        match index:
            case slice(start=None | 0, step=None | 1) as rows, slice(step=None | 1) as columns:
                count, span = len(range(self.shape[0])[rows]), range(self.shape[1])[columns]
                if count % 2 == 0 or count == self.shape[0]:  # A bfloat16 word holds two rows.
                    first_column = self.first_column + span.start
                    return PackedMatrix(self.panels, (count, len(span)), first_column)
        raise IndexError(SLICE_MESSAGE)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        if ufunc is not np.matmul or method != "__call__" or inputs[0] is self:
            return NotImplemented
        left, panels = np.asarray(inputs[0]), self.panels
        if panels.dtype == np.uint32:
            left = _round_to_bfloat16(left)
            halves = np.stack([panels << 16, panels & 0xFFFF0000], axis=2).view(np.float32)
            panels = halves.reshape(len(panels), 2 * panels.shape[1], PANEL_COLUMNS)
        matrix = panels.swapaxes(0, 1).reshape(panels.shape[1], len(panels) * PANEL_COLUMNS)
        right = matrix[: self.shape[0], self.first_column : self.first_column + self.shape[1]]
        return np.matmul(left, right, **keywords)

    def __repr__(self) -> str:
        precision = "bfloat16" if self.panels.dtype == np.uint32 else "float32"
        return f"<packed {precision} matrix of shape {self.shape}>"


def is_pack_matrix(value: Any) -> bool:
    """Whether `value` is `ortlab.pack_matrix`, which a higher layer defines."""
    return isinstance(value, FunctionType) and (value.__module__, value.__name__) == _PACK_MATRIX


def _round_to_bfloat16(array: Array) -> Array:
    """Round to nearest even and flush subnormals to zero, as the microkernel does."""
    values = array.astype(np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)
    rounded[bits & 0x7F800000 == 0] = 0
    return np.where(np.isnan(values), np.float32("nan"), rounded)
