"""Implementations of NumPy functions for traced arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortlab.compiler.frontend.numpy import checks, tracer
from ortlab.compiler.frontend.numpy.branch_state import BRANCH_STATE
from ortlab.compiler.frontend.numpy.indexing import apply_reshape
from ortlab.compiler.frontend.numpy.tracer import IMPLEMENTATIONS, TracedArray, as_traced
from ortlab.compiler.frontend.numpy.ufuncs import promote_operands
from ortlab.compiler.ir import decompositions, expression
from ortlab.compiler.ir.expression import ONE, ZERO, Expr, apply_op, make_cast, make_select
from ortlab.errors import UnsupportedOperationError

Function = Callable[..., Any]


def _register_for(*numpy_functions: Any) -> Callable[[Function], Function]:
    def register_function(function: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(numpy_functions, function))
        return function

    return register_function


@_register_for(np.astype, np.copy)
def cast_array(x: Any, dtype: Any = None, copy: bool = True) -> TracedArray:
    x = as_traced(x)
    dtype = x.dtype if dtype is None else np.dtype(getattr(dtype, "__wrapped__", dtype))
    if dtype.kind not in "biuf" or dtype == np.float16:
        raise UnsupportedOperationError(f"a conversion to {dtype}")
    if x.is_python_number:
        checks.require_python_integer_in_range(x.value, dtype.name)
    return TracedArray(_cast_like_numpy(x.value, dtype.name), x.loops, None if copy else x)


def _cast_like_numpy(value: Expr, dtype: str) -> Expr:
    """For a float outside the range of an integer type, LLVM's conversion is undefined."""
    if not value.is_float or "int" not in dtype:
        return make_cast(value, dtype)
    wide_dtype = "int64" if dtype in ("int64", "uint32", "uint64") else "int32"
    limit = -float(checks.get_limits(wide_dtype)[0])
    with np.errstate(invalid="ignore"):  # These results depend on the CPU.
        results = [np.array(number).astype(dtype) for number in (math.inf, -math.inf, math.nan)]
    above, below, invalid = map(expression.make_literal, results)
    fallback = invalid if below is invalid else make_select(value < 0, below, invalid)
    fallback = fallback if above is invalid else make_select(value > 0, above, fallback)
    if dtype == "uint64":
        is_large = (value >= limit) & (value < 2 * limit)
        fallback = make_select(is_large, make_cast(value, dtype), fallback)
    converted = make_cast(make_cast(value, wide_dtype), dtype)
    return make_select(abs(value) < limit, converted, fallback)


@_register_for(np.where)
def _trace_where(condition: Any, if_true: Any, if_false: Any) -> TracedArray:
    operands = tracer.expand_unit_slices([condition, if_true, if_false])
    mask, *choices = (operand.value for operand in operands)
    choices = promote_operands(choices)
    for index, (choice, other) in enumerate(zip(choices, choices[::-1], strict=True)):
        if choice.dtype == "int" and other.dtype not in ("int", "bool") and not other.is_float:
            if not operands[1 + index].is_python_number:
                choices = [make_cast(value, "int64") for value in choices]
            elif not checks.is_in_range(choice, other.dtype):
                if not _does_where_wrap():
                    checks.require_python_integer_in_range(choice, other.dtype)
                choices[index] = make_cast(choice, other.dtype)
    value = make_select(make_cast(mask, "bool"), *choices)
    value = make_cast(value, "int64") if value.dtype == "int" else value
    return tracer.wrap_elementwise(operands, value)


@functools.cache
def _does_where_wrap() -> bool:
    """Whether this version of NumPy wraps a Python integer that is out of range, or raises."""
    try:
        np.where(True, np.zeros(1, np.uint8), 300)
    except OverflowError:
        return False
    return True


@_register_for(np.clip)
def _trace_clip(
    x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    for limit, bounds in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for bound in bounds:
            x = x if bound is None else limit(x, _clamp_bound(as_traced(x), bound, limit))
    return x


def _clamp_bound(x: TracedArray, bound: Any, limit: Any) -> Any:
    """`np.clip` ignores a Python integer bound that no element of an integer array can pass."""
    if not tracer.is_python_number(bound) or x.dtype.kind not in "iu":
        return bound
    value = as_traced(bound).value
    if value.dtype != "int" or checks.is_in_range(value, x.value.dtype):
        return bound
    minimum, maximum = checks.get_limits(x.value.dtype)
    if value.op == "literal":
        return max(value.payload, minimum) if limit is np.maximum else min(value.payload, maximum)
    if limit is np.maximum:
        return tracer.make_python_number(apply_op("max", value, minimum))
    return tracer.make_python_number(apply_op("min", value, min(maximum, 2**63 - 1)))


@_register_for(np.round, np.around)
def _trace_round(x: TracedArray, decimals: int = 0) -> Any:
    if x.dtype.kind in "iu":
        if decimals < 0:
            raise UnsupportedOperationError("rounding integers to tens or more")
        return cast_array(x)
    return np.rint(x * 10.0**decimals) / 10.0**decimals if decimals else np.rint(x)


@_register_for(np.full_like)
def _trace_full_like(x: TracedArray, fill_value: Any, dtype: Any = None) -> TracedArray:
    number = cast_array(fill_value, dtype or x.dtype).value
    return TracedArray(expression.make_view(number, x.value.shape, []), x.loops)


IMPLEMENTATIONS[np.zeros_like] = lambda x, dtype=None: _trace_full_like(x, 0, dtype)
IMPLEMENTATIONS[np.ones_like] = lambda x, dtype=None: _trace_full_like(x, 1, dtype)


def _wrap_reduction(lowering: Callable[..., Expr]) -> Function:
    def reduce_array(
        x: TracedArray, axis: Any = None, *, keepdims: Any = False, dtype: Any = None, **kwargs: Any
    ) -> TracedArray:
        if axis is None and x.loops:
            raise UnsupportedOperationError("a reduction over the signature's `...`; give `axis`")
        dims = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
        axes = list(map(x.normalize_axis, dims))
        value = lowering((x if dtype is None else cast_array(x, dtype)).value, axes, **kwargs)
        value = value if keepdims or not axes else expression.drop_axes(value, axes)
        return cast_array(TracedArray(value, x.loops), dtype)

    return reduce_array


def _widen_integer(x: Expr) -> Expr:
    return x if x.is_float else make_cast(x, "uint64" if x.dtype.startswith("u") else "int64")


def _cast_to_float(x: Expr) -> Expr:
    return x if x.is_float else make_cast(x, "float64")


def _reduce_extremum(op: str, x: Expr, axes: Sequence[int], initial: Any = None) -> Expr:
    operand = make_cast(x, "uint8") if x.dtype == "bool" else x
    value = make_cast(expression.make_reduction(op, operand, axes), x.dtype)
    if initial is None:
        return value
    initial = as_traced(initial) if x.is_float else cast_array(initial, x.dtype)
    return apply_op(op, value, initial.value)


def _reduce_nonempty(op: str, x: Expr, axes: Sequence[int], initial: Any = None) -> Expr:
    if initial is None:
        error = ValueError(f"`{op}` of a zero-size axis has no identity; pass `initial`")
        checks.require_nonzero(expression.count_elements(x, axes), error)
    return _reduce_extremum(op, x, axes, initial)


def _reduce_variance(x: Expr, axes: Sequence[int], ddof: Any = 0) -> Expr:
    centered = _cast_to_float(x) - decompositions.make_mean(_cast_to_float(x), axes)
    count = expression.count_elements(x, axes)
    if (correction := as_traced(ddof).value) is not ZERO:
        count = apply_op("max", count - correction, 0)
    return expression.make_reduction("add", centered * centered, axes) / count


def _reduce_l2_norm(x: Expr, axes: Sequence[int]) -> Expr:
    x = _cast_to_float(x)
    return apply_op("sqrt", expression.make_reduction("add", x * x, axes))


_REDUCTIONS: dict[tuple[Any, ...], Callable[..., Expr]] = {
    (np.sum,): lambda x, axes: expression.make_reduction("add", _widen_integer(x), axes),
    (np.prod,): lambda x, axes: expression.make_reduction("mul", _widen_integer(x), axes),
    (np.mean,): lambda x, axes: decompositions.make_mean(_cast_to_float(x), axes),
    (np.max, np.amax): functools.partial(_reduce_nonempty, "max"),
    (np.min, np.amin): functools.partial(_reduce_nonempty, "min"),
    (np.any,): lambda x, axes: _reduce_extremum("max", make_cast(x, "bool"), axes),
    (np.all,): lambda x, axes: _reduce_extremum("min", make_cast(x, "bool"), axes),
    (np.var,): _reduce_variance,
    (np.std,): lambda x, axes, ddof=0: apply_op("sqrt", _reduce_variance(x, axes, ddof)),
}
for _functions, _lowering in _REDUCTIONS.items():
    _register_for(*_functions)(_wrap_reduction(_lowering))


@_register_for(np.linalg.norm)
def _trace_norm(x: TracedArray, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and not (isinstance(axis, int) and ord == 2):
        raise UnsupportedOperationError("a norm other than the Euclidean")
    return _wrap_reduction(_reduce_l2_norm)(x, axis, keepdims=keepdims)


@_register_for(np.matmul)
def _trace_matmul(a: Any, b: Any) -> Any:
    a, b = as_traced(a), as_traced(b)
    left_rank, right_rank = len(a.value.shape), len(b.value.shape)
    if not left_rank or right_rank < 1 + b.loops:
        raise UnsupportedOperationError("np.matmul of a scalar, or over an axis of `...`")
    if right_rank == 1:
        products = a * b
        return products.sum(-1, dtype=products.dtype)
    if left_rank == 1:
        if a.loops and (b.loops or right_rank > 2):
            raise UnsupportedOperationError("np.matmul with rows along `...`, for batched matrices")
        return _trace_squeeze(_trace_matmul(a[..., None, :], b), -2)
    BRANCH_STATE.get().require_equal(a.value.shape[-1], b.value.shape[-2])
    products = a[..., None] * b[..., None, :, :]  # Also checks that the leading axes broadcast.
    if not products.value.is_float or ONE in (a.value.shape[-1], *b.value.shape[-2:]):
        return products.sum(-2, dtype=products.dtype)
    left, right = promote_operands([a.value, b.value])
    if left.shape[-2] is not ONE:
        return TracedArray(expression.make_matrix_product(left, right), products.loops)
    # An axis of size ONE has no index, so a typed literal stands for the single row.
    left = _resize_unit_axis(left, -2, expression.make_literal(1, "int64"))
    product = expression.make_matrix_product(left, right)
    return TracedArray(_resize_unit_axis(product, -2, ONE), products.loops)


def _resize_unit_axis(value: Expr, axis: int, size: Expr) -> Expr:
    """Broadcast index 0 of `axis` to `size`."""
    shape = list(value.shape)
    axis_maps: list[tuple[int | None, Expr, int]] = [(i, ZERO, 1) for i in range(len(shape))]
    shape[axis], axis_maps[axis] = size, (None, ZERO, 1)
    return expression.make_view(value, tuple(shape), axis_maps)


@_register_for(np.dot)
def _trace_dot(a: Any, b: Any) -> Any:
    if as_traced(b).loops or len(as_traced(b).value.shape) > 2:
        raise UnsupportedOperationError("np.dot with a batch of matrices; use `@`")
    return _trace_matmul(a, b)


@_register_for(np.reshape)
def _trace_reshape(x: TracedArray, shape: Any, *other_sizes: Any) -> TracedArray:
    is_sequence = isinstance(shape, tuple | list | tracer.TrailingShape)
    sizes = [*(shape if is_sequence else [shape]), *other_sizes]
    if x.loops and not (sizes and isinstance(sizes.pop(0), tracer.LoopSizes)):
        hint = "write x.reshape(*x.shape[:-1], a, b)"
        raise UnsupportedOperationError(f"a reshape of the signature's `...`; {hint}")
    values = [
        as_traced(int(size) if isinstance(size, np.integer) else size).value for size in sizes
    ]
    if any(value.dtype != "int" for value in values):
        raise UnsupportedOperationError("a reshape to a size that is not a Python integer")
    return TracedArray(apply_reshape(x.value, values), x.loops, x)


@_register_for(np.expand_dims)
def _trace_expand_dims(x: TracedArray, axis: Any) -> TracedArray:
    return x[(..., None, *[slice(None)] * (-1 - x.normalize_axis(axis, added=1)))]


@_register_for(np.squeeze)
def _trace_squeeze(x: TracedArray, axis: Any) -> TracedArray:
    BRANCH_STATE.get().require_equal(x.value.shape[x.normalize_axis(axis)], ONE)
    return TracedArray(expression.drop_axes(x.value, [x.normalize_axis(axis)]), x.loops, x)


@_register_for(np.swapaxes)
def _trace_swapaxes(x: TracedArray, axis1: Any, axis2: Any) -> TracedArray:
    order = list(range(len(x.value.shape)))
    first, second = x.normalize_axis(axis1), x.normalize_axis(axis2)
    order[first], order[second] = order[second], order[first]
    return _permute_axes(x, order)


IMPLEMENTATIONS[np.matrix_transpose] = lambda x: _trace_swapaxes(x, -1, -2)


@_register_for(np.transpose)
def _trace_transpose(x: TracedArray, axes: Any = None, *other_axes: Any) -> TracedArray:
    if x.loops:
        raise UnsupportedOperationError("a transpose of the signature's `...`; use .mT or swapaxes")
    if axes is None:
        return _permute_axes(x, list(reversed(range(x.ndim))))
    axes = axes if isinstance(axes, tuple | list) else (axes, *other_axes)
    order = [x.normalize_axis(axis) + x.ndim for axis in axes]
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"`transpose` got {axes}, which is not a permutation of {x.ndim} axes")
    return _permute_axes(x, order)


def _permute_axes(x: TracedArray, order: list[int]) -> TracedArray:
    shape = tuple(x.value.shape[axis] for axis in order)
    axis_maps = [(order.index(axis), ZERO, 1) for axis in range(len(order))]
    return TracedArray(expression.make_view(x.value, shape, axis_maps), x.loops, x)


@_register_for(np.split)
def _trace_split(x: TracedArray, parts: Any, axis: Any = 0) -> list[TracedArray]:
    axis = x.normalize_axis(axis)
    if isinstance(parts, int):
        size = tracer.make_python_number(x.value.shape[axis])
        BRANCH_STATE.get().require_equal((size % parts).value, ZERO)
        parts = [size // parts if i == 1 else size // parts * i for i in range(1, parts)]
    slices = map(slice, [None, *parts], [*parts, None])
    return [x[(..., section, *[slice(None)] * (-1 - axis))] for section in slices]


@_register_for(np.concatenate)
def _trace_concatenate(arrays: Sequence[Any], axis: Any = 0) -> TracedArray:
    parts = [as_traced(part) for part in arrays]
    if len({(part.loops, len(part.value.shape)) for part in parts}) > 1:
        raise UnsupportedOperationError("a concatenation of arrays with different axes")
    values, axis = promote_operands([part.value for part in parts]), parts[0].normalize_axis(axis)
    shape = list(values[0].shape)
    for other in range(-len(shape), 0):
        sizes = [part.shape[other] for part in values]
        if other != axis:
            BRANCH_STATE.get().require_equal(*sizes)
        elif all(size.op == "literal" for size in sizes):
            shape[axis] = expression.make_literal(sum(size.payload for size in sizes))
        else:
            shape[axis] = functools.reduce(Expr.__add__, sizes)
    joined = expression.make_expr("join", values, values[0].dtype, tuple(shape), axis)
    return TracedArray(joined, parts[0].loops)


@_register_for(np.stack)
def _trace_stack(arrays: Sequence[Any], axis: Any = 0) -> TracedArray:
    return _trace_concatenate([_trace_expand_dims(as_traced(x), axis) for x in arrays], axis)


def trace_arange(*bounds: Any, dtype: Any = "int64") -> TracedArray:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    are_integers = all(as_traced(bound).value.dtype == "int" for bound in (start, stop))
    if not isinstance(step, int) or step < 1 or not are_integers:
        raise UnsupportedOperationError("np.arange without integer bounds and a positive step")
    size = stop
    if len(bounds) > 1 or as_traced(stop).value not in BRANCH_STATE.get().sizes:
        size = np.maximum((as_traced(stop) - start + (step - 1)) // step, 0)
    index = TracedArray(expression.make_expr("index", [], "int64", (as_traced(size).value,)))
    return cast_array(index if len(bounds) == 1 else index * step + start, dtype)
