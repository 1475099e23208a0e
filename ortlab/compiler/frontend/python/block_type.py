"""The numba type of a strided block, whose last axis is contiguous."""

from typing import Any

from numba.core import types
from numba.core.datamodel import models
from numba.extending import register_model

from ortlab.compiler.frontend.python.emit import get_item_types


class BlockType(types.Array):
    """An array of layout "A" and rank 2 or more, whose last stride is its item size."""

    def __init__(self, dtype: Any, ndim: int, *, readonly: bool = False) -> None:
        name = f"{'readonly ' * readonly}block({dtype}, {ndim}d)"
        super().__init__(dtype, ndim, "A", readonly=readonly, name=name)


register_model(BlockType)(models.ArrayModel)


def refine_view_type(array_type: Any, index_type: Any, view_type: Any) -> Any:
    """The type of `array[index]`, for which numba infers `view_type` and loses a block's layout."""
    if not isinstance(array_type, BlockType) or not isinstance(view_type, types.Array):
        return view_type
    items = get_item_types(index_type)
    if not all(isinstance(item, types.Integer | types.SliceType) for item in items):
        return view_type
    last = items[-1] if len(items) == array_type.ndim else None
    if isinstance(last, types.Integer) or (last is not None and last.has_step):
        return view_type
    if view_type.ndim == 1:
        return view_type.copy(layout="C")
    return BlockType(view_type.dtype, view_type.ndim, readonly=not view_type.mutable)
