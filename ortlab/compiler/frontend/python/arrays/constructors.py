"""`np.zeros`, `np.arange` and the like. numba takes a tenth of a second to compile each."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numba.core import cgutils, types

from ortlab.compiler.frontend.python.array_view import REAL_TYPES, allocate_array, is_real_array
from ortlab.compiler.frontend.python.arrays import expressions, loops
from ortlab.compiler.frontend.python.arrays.calls import bind_call
from ortlab.compiler.frontend.python.arrays.expressions import ArrayOperand, Expression, FlatIndex
from ortlab.compiler.frontend.python.emit import (
    INT64,
    CallSite,
    TypedValue,
    call_intrinsic,
    get_item_types,
    unpack_items,
)
from ortlab.compiler.frontend.python.type_promotion import to_concrete_type

_SIGNATURES: dict[Any, inspect.Signature] = {
    function: inspect.signature(prototype)
    for functions, prototype in (
        ((np.empty, np.zeros, np.ones), lambda shape, dtype=None: None),
        ((np.empty_like, np.zeros_like, np.ones_like), lambda a, /, dtype=None: None),
        ((np.full,), lambda shape, fill_value, dtype=None: None),
        ((np.full_like,), lambda a, fill_value, dtype=None: None),
        ((np.arange,), lambda first, second=None, /, *, dtype=None: None),
    )
    for function in functions
}
_FILL_VALUES: dict[Any, int] = {np.zeros: 0, np.zeros_like: 0, np.ones: 1, np.ones_like: 1}


def bind_constructor(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The arguments by parameter name; empty unless `function` is a constructor that takes them."""
    return bind_call(_SIGNATURES[function], arguments, keywords) if function in _SIGNATURES else {}


def infer_constructed_type(function: Any, bound: Mapping[str, Any]) -> Any:
    """The result type for the argument types in `bound`, or None to leave the call to numba."""
    if not bound or not isinstance(bound.get("fill_value", types.int64), REAL_TYPES):
        return None
    if function is np.arange:
        limits = [bound["first"], bound.get("second", types.int64)]
        is_valid = all(types.unliteral(limit) == types.int64 for limit in limits)
        result = types.Array(types.int64, 1, "C")
    elif "a" in bound:
        if not (is_valid := is_real_array(array := bound["a"])):
            return None
        result = types.Array(array.dtype, array.ndim, "F" if array.layout == "F" else "C")
    else:
        dims = get_item_types(bound["shape"])
        is_valid = all(isinstance(dim, types.Integer) for dim in dims)
        dtype = to_concrete_type(types.unliteral(bound.get("fill_value", types.float64)))
        result = types.Array(dtype, len(dims), "C")
    if not is_valid or not result.ndim:
        return None
    if "dtype" not in bound:
        return result
    dtype = bound["dtype"].dtype if isinstance(bound["dtype"], types.DTypeSpec) else None
    return result.copy(dtype=dtype) if isinstance(dtype, REAL_TYPES) else None


def build_constructor(
    site: CallSite,
    function: Any,
    result_type: Any,
    bound: Mapping[str, TypedValue],
    unit_axes: frozenset[int],
) -> Expression:
    builder = site.builder
    if function is np.arange:
        limits = [site.cast_value(bound[name]) for name in ("first", "second") if name in bound]
        return _build_range(site, result_type.dtype, *[INT64(0), *limits][-2:])
    if "a" in bound:
        array = site.context.make_array(bound["a"][0])(site.context, builder, bound["a"][1])
        shape = cgutils.unpack_tuple(builder, array.shape)
    else:
        shape = list(map(site.cast_value, unpack_items(builder, *bound["shape"])))
        is_negative = cgutils.is_neg_int(builder, functools.reduce(builder.or_, shape))
        site.raise_unless(builder.not_(is_negative), ValueError, "negative dimensions not allowed")
    view = allocate_array(site, result_type.dtype, shape, result_type.layout)
    if function not in (np.empty, np.empty_like):
        fill_value = bound.get("fill_value") or (types.int64, INT64(_FILL_VALUES[function]))
        flat = ArrayOperand(view.make_alias([view.array.nitems], [view.array.itemsize], "C"))
        loops.store_expression(site, flat, flat, expressions.make_scalar(site, fill_value))
    return ArrayOperand(view, unit_axes.intersection(range(-result_type.ndim, 0)))


def _build_range(site: CallSite, dtype: Any, start: Any, stop: Any) -> Expression:
    builder = site.builder
    difference = call_intrinsic(builder, "llvm.ssub.sat", stop, start)
    count = call_intrinsic(builder, "llvm.smax", difference, INT64(0))
    indices = FlatIndex(types.int64, [count], frozenset(), "C", [-1])
    add_start = functools.partial(builder.add, start)
    values = expressions.make_operation(site, types.int64, [indices], add_start)
    return expressions.make_cast(site, values, dtype)
