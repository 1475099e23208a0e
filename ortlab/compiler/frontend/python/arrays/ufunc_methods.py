"""The `at` and `accumulate` methods of binary ufuncs, written in Python."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import cgutils, errors, types
from numba.np.numpy_support import as_dtype

from ortlab.compiler.frontend.python.array_view import REAL_TYPES, ArrayView, is_real_array
from ortlab.compiler.frontend.python.emit import CallSite, get_item_types
from ortlab.compiler.frontend.python.intrinsics import (
    FunctionCompiler,
    InlinedFunctionType,
    IntrinsicType,
)
from ortlab.compiler.frontend.python.numpy_semantics import collect_views, copy_value


class _CopyIfOverlappingType(IntrinsicType):
    """`(value, target)`: `value`, or a copy if it has an array that may overlap `target`."""

    def resolve_call(self, compiler: FunctionCompiler, arguments: Any, keywords: Any) -> Any:
        return arguments[0](*arguments)

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        builder, source = site.builder, site.get_argument(0)
        target = ArrayView(site, *site.get_argument(1))
        conditions = map(target.is_disjoint_from, collect_views(site, [source]))
        is_disjoint = functools.reduce(builder.and_, conditions, cgutils.true_bit)
        slot = cgutils.alloca_once_value(builder, source[1])
        with builder.if_else(is_disjoint, likely=True) as (disjoint, overlapping):
            with disjoint:
                site.context.nrt.incref(builder, *source)
            with overlapping:
                builder.store(copy_value(site, *source), slot)
        return builder.load(slot)


_copy_if_overlapping: Any = _CopyIfOverlappingType("copy_if_overlapping")


def _get_broadcast_item(array: Any, index: int, count: int) -> Any:
    if len(array) != count and len(array) != 1:
        raise ValueError("the indices and values of `at` do not broadcast")
    return array[index] if len(array) == count else array[0]


def _get_whole_value(value: Any, index: int, count: int) -> Any:
    return value


def _count_pairs(indices: Any) -> int:
    return len(indices[1]) if len(indices[0]) == 1 else len(indices[0])


def _get_broadcast_pair(indices: Any, index: int, count: int) -> Any:
    rows, columns = indices
    return _get_broadcast_item(rows, index, count), _get_broadcast_item(columns, index, count)


@functools.cache
def _define_at(ufunc: Any, is_pair: bool, has_value_axis: bool) -> Any:
    count_indices: Any = _count_pairs if is_pair else len
    get_index = _get_broadcast_pair if is_pair else _get_broadcast_item
    get_value = _get_broadcast_item if has_value_axis else _get_whole_value

    def apply_at(a: Any, indices: Any, b: Any) -> None:
        safe_indices, values = _copy_if_overlapping(indices, a), _copy_if_overlapping(b, a)
        count = count_indices(safe_indices)
        for i in range(count):
            index = get_index(safe_indices, i, count)
            a[index] = ufunc(a[index], get_value(values, i, count))

    return apply_at


@functools.cache
def _define_accumulate(ufunc: Any, dtype: Any) -> Any:
    def accumulate_axis(array: Any, axis: int = 0) -> Any:
        if not -array.ndim <= axis < array.ndim:
            raise ValueError("`axis` is out of range")
        result = np.empty(array.shape, dtype)
        result[...] = array
        if result.size == 0:
            return result
        flat, step = result.reshape(result.size), result.strides[axis] // result.itemsize
        span = step * array.shape[axis]
        for start in range(0, len(flat), span):
            for i in range(start + step, start + span):
                flat[i] = ufunc(flat[i - step], flat[i])
        return result

    return accumulate_axis


class _UfuncMethodType(InlinedFunctionType):
    """`function` only provides the signature of the method."""

    def __init__(self, ufunc: Any, function: Any) -> None:
        self.ufunc = ufunc
        super().__init__(function)

    @property
    def key(self) -> Any:
        return self.ufunc, self.function


class _AtType(_UfuncMethodType):
    def select_function(self, argument_types: Sequence[Any]) -> Any:
        array, indices, values = argument_types
        items, is_pair = get_item_types(indices), isinstance(indices, types.BaseTuple)
        are_vectors = all(is_real_array(item) and item.ndim == 1 for item in items)
        if not (
            is_real_array(array)
            and (isinstance(values, REAL_TYPES) or is_real_array(values))
            and len(items) == 1 + is_pair <= array.ndim
            and are_vectors
            and all(isinstance(item.dtype, types.Integer) for item in items)
        ):
            parameters = "an array, a vector of integer indices or a pair of them, and values"
            raise errors.TypingError(f"np.{self.ufunc.__name__}.at takes {parameters}")
        selected_rank, value_rank = array.ndim - is_pair, getattr(values, "ndim", 0)
        if value_rank > selected_rank:
            raise errors.TypingError(f"{value_rank}-d values do not fit {selected_rank}-d elements")
        return _define_at(self.ufunc, is_pair, value_rank == selected_rank)


class _AccumulateType(_UfuncMethodType):
    def select_function(self, argument_types: Sequence[Any]) -> Any:
        array, axis = argument_types
        name = f"np.{self.ufunc.__name__}.accumulate"
        if not (is_real_array(array) and array.ndim and isinstance(axis, types.Integer)):
            raise errors.TypingError(f"{name} takes an array and an integer `axis`")
        try:
            dtype = self.ufunc.accumulate(np.ones(1, as_dtype(array.dtype))).dtype
        except TypeError:
            raise errors.TypingError(f"{name} does not take an array of {array.dtype}") from None
        return _define_accumulate(self.ufunc, dtype)


def resolve_method(owner: Any, name: str) -> Any:
    """The type of `owner.name` if it is one of these methods, or None."""
    ufunc = getattr(owner, "typing_key", None)
    if not isinstance(ufunc, np.ufunc) or (ufunc.nin, ufunc.nout, ufunc.signature) != (2, 1, None):
        return None
    if name == "at":
        return _AtType(ufunc, _define_at(None, False, False))
    return _AccumulateType(ufunc, _define_accumulate(None, None)) if name == "accumulate" else None
