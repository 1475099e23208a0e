"""`pack_matrix` for Python callers. It runs the same routine as compiled code."""

import ctypes
import math
from typing import Any, Literal

import numpy as np

from ortlab.compiler.packed_matrix import Array, PackedMatrix
from ortlab.compiler.targets import get_host_target
from ortlab.compiler.targets.matmul import PACK_PARAMETERS, PACK_SYMBOLS, PANEL_COLUMNS
from ortlab.kernels.routines import load_routine

_ALIGNMENT = 64
_CONVERTED_PANELS = 16  # Another dtype is converted to float32 this many panels at a time.
_PROTOTYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(PACK_PARAMETERS))


def pack_matrix(weight: Array, precision: Literal["float32", "bfloat16"] = "float32") -> Any:
    """Copy a constant right operand of `@` into the layout that the microkernel reads.

    Call it in a kernel's `setup`. The result has a `shape`, can be sliced as `[:, start:stop]`, and
    is the right operand of `@` or `np.matmul`, in a compiled kernel or in NumPy.

    Args:
        weight: A matrix of real numbers. It is converted to float32.
        precision: With `"bfloat16"`, a product rounds both of its operands to bfloat16, and
            accumulates in float32.

    Returns:
        The packed matrix, which shares no memory with `weight`.

    Raises:
        ValueError: `weight` is not a real matrix, or `precision` is unknown.

    Example:
        >>> packed = ortlab.pack_matrix(np.arange(6, dtype=np.float32).reshape(2, 3))
        >>> np.ones((1, 2), np.float32) @ packed[:, 1:]
        array([[5., 7.]], dtype=float32)
    """
    weight = np.asarray(weight)
    if precision not in ("float32", "bfloat16"):
        raise ValueError(f'`precision` must be "float32" or "bfloat16", not {precision!r}')
    if weight.ndim != 2 or not np.can_cast(weight.dtype, np.float32, "same_kind"):
        found = f"{weight.dtype} of shape {weight.shape}"
        raise ValueError(f"`weight` must be a matrix of real numbers, not {found}")
    row_count, column_count = weight.shape
    is_paired = precision == "bfloat16"
    depth = (row_count + 1) // 2 if is_paired else row_count
    dtype = np.dtype("uint32" if is_paired else "float32")
    shape = -(-column_count // PANEL_COLUMNS), depth, PANEL_COLUMNS
    byte_count = dtype.itemsize * math.prod(shape)
    buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
    panels = buffer[-buffer.ctypes.data % _ALIGNMENT :][:byte_count].view(dtype).reshape(shape)
    panels[-1:] = 0
    pack_panels = _PROTOTYPE(load_routine(get_host_target(), PACK_SYMBOLS[precision]))
    step = max(len(panels), 1) if weight.dtype == np.float32 else _CONVERTED_PANELS
    for index in range(0, len(panels), step):
        block = weight[:, index * PANEL_COLUMNS : (index + step) * PANEL_COLUMNS]
        block = block.astype(np.float32, copy=False)
        pack_panels(*block.shape, block.ctypes.data, *block.strides, panels[index].ctypes.data)
    return PackedMatrix(panels, (row_count, column_count), 0)
