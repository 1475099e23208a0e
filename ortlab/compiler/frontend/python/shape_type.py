"""The type of a shape in a compiled shape function: a tuple whose length is a run-time value.

numba's tuples have a static length, so they cannot express `x[:axis] + x[axis + 1 :]`. The
overloads match only this type, so the user's own numba code is unaffected.
"""

import math
import operator
from typing import Any

from numba.core import types
from numba.core.datamodel import models, register_default
from numba.core.extending import intrinsic, overload
from numba.cpython.listobj import ListInstance


class ShapeType(types.List):
    def __init__(self) -> None:
        super().__init__(types.int64)
        self.name = "shape"

    def __unliteral__(self) -> Any:
        return self

    def copy(self, dtype: Any = None, reflected: Any = None) -> Any:
        return self

    def unify(self, context: Any, other: Any) -> Any:
        return self if isinstance(other, types.List) and other.dtype == self.dtype else None


register_default(ShapeType)(models.ListModel)
SHAPE = ShapeType()


@intrinsic
def _create_empty_shape(typing_context: Any) -> Any:
    def emit_allocation(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return ListInstance.allocate(context, builder, SHAPE, 0).value

    return SHAPE(), emit_allocation


def convert_to_shape(sizes: Any) -> Any:
    """Replaces the built-in `tuple` in a shape function."""
    return _create_empty_shape() + sizes


def _is_size_tuple(numba_type: Any) -> bool:
    is_tuple = isinstance(numba_type, types.BaseTuple)
    return is_tuple and all(isinstance(item, types.Integer) for item in numba_type)


@overload(operator.add)
@overload(operator.iadd)
def _overload_concatenation(left, right):  # type: ignore[no-untyped-def]
    if left == SHAPE and _is_size_tuple(right):
        return (lambda left, right: left + list(right)) if right else lambda left, right: left[:]
    if right == SHAPE and _is_size_tuple(left):
        return lambda left, right: right[:0] + left + right
    return None


@overload(tuple)
def _overload_tuple(shape):  # type: ignore[no-untyped-def]
    return (lambda shape: shape[:]) if shape == SHAPE else None  # For `(*shape, 1)`.


@overload(math.prod)
def _overload_product(shape):  # type: ignore[no-untyped-def]
    def multiply_sizes(shape):  # type: ignore[no-untyped-def]
        product = 1
        for size in shape:
            product *= size
        return product

    return multiply_sizes if shape == SHAPE else None
