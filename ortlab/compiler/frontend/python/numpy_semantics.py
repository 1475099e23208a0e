"""Guards around numba's implementations, where their results would differ from NumPy's."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from ortlab.compiler.frontend.python import conversions
from ortlab.compiler.frontend.python.array_view import ArrayView, allocate_array, is_mask
from ortlab.compiler.frontend.python.emit import INT64, CallSite, get_item_types, unpack_items
from ortlab.compiler.frontend.python.type_promotion import IN_PLACE_OPERATORS

# Emits numba's implementation for a list of argument values, and returns its result.
Builtin = Callable[[Sequence[Any]], Any]
Indices = Sequence[int]  # Into the arguments of a call.
Guard = Callable[[CallSite, Builtin], Any]

_LEFT_SHIFTS = (operator.lshift, operator.ilshift, np.left_shift)
_RIGHT_SHIFTS = (operator.rshift, operator.irshift, np.right_shift)
_FLOOR_DIVISIONS = (operator.floordiv, operator.ifloordiv, np.floor_divide)
_POWERS = (operator.pow, operator.ipow, pow, np.power)
# The number of arguments before `out`, for functions that behave like ufuncs.
_INPUT_COUNTS: dict[Any, int] = {np.clip: 3, (types.Array, "clip"): 3, np.round: 2, np.around: 2}


def find_array_guard(function: Any, argument_types: Sequence[Any]) -> Guard | None:
    """The guard that the array arguments of a call require, if any."""
    if function in (operator.getitem, operator.setitem):
        if isinstance(argument_types[0], types.NumpyFlatType):
            return _guard_flat_index
        is_fancy = _has_array(get_item_types(argument_types[1]))
        return _guard_fancy_index if is_fancy and _has_array(argument_types[:1]) else None
    if function == (types.Array, "fill"):
        return _guard_fill
    if function == "array.reshape" and argument_types[0].layout == "C":
        return _reshape_contiguous
    if function in ("array.transpose", np.transpose) and _has_axes(argument_types):
        return _permute_axes
    if function is np.lib.stride_tricks.as_strided:
        return _guard_strided_view
    if function in IN_PLACE_OPERATORS and _has_array(argument_types[:1]):
        return functools.partial(_guard_outputs, [1], [0])
    count = len(argument_types)
    arity = function.nin if isinstance(function, np.ufunc) else _INPUT_COUNTS.get(function, count)
    if _has_array(argument_types[arity:]):
        return functools.partial(_guard_outputs, range(arity), range(arity, count))
    return None


def find_scalar_guard(function: Any, argument_types: Sequence[Any]) -> Guard | None:
    """The guard for an operator on scalars, or for one iteration of a ufunc's loop, if any."""
    match argument_types:
        case [types.Float()] if function in conversions.INTEGER_CONVERSIONS:
            return _guard_conversion
        case [types.Integer(), types.Integer()] if function in _LEFT_SHIFTS + _RIGHT_SHIFTS:
            return functools.partial(_guard_shift, function in _RIGHT_SHIFTS)
        case [left, types.Integer(signed=True) as right] if function in _FLOOR_DIVISIONS:
            return _guard_floor_division if left == right else None
        case [types.Integer() | types.Float(), types.Integer(signed=True)] if function in _POWERS:
            return _guard_power
    return None


def _has_array(numba_types: Iterable[Any]) -> bool:
    return any(isinstance(numba_type, types.Array) for numba_type in numba_types)


def collect_views(site: CallSite, arguments: Iterable[Any]) -> Iterator[ArrayView]:
    """The arrays among `arguments`, which are typed values, including those in tuples."""
    for numba_type, value in arguments:
        if isinstance(numba_type, types.Array):
            yield ArrayView(site, numba_type, value)
        elif isinstance(numba_type, types.BaseTuple):
            yield from collect_views(site, unpack_items(site.builder, numba_type, value))


def copy_value(site: CallSite, numba_type: Any, value: Any) -> Any:
    """A new reference to an equal value, whose arrays share no memory with those of `value`."""
    if isinstance(numba_type, types.BaseTuple):
        items = [copy_value(site, *item) for item in unpack_items(site.builder, numba_type, value)]
        return site.context.make_tuple(site.builder, numba_type, items)
    if not isinstance(numba_type, types.Array):
        site.context.nrt.incref(site.builder, numba_type, value)
        return value
    source = ArrayView(site, numba_type, value)
    layout = "F" if numba_type.layout == "F" else "C"
    copy = allocate_array(site, numba_type.dtype, source.shape, layout)
    copy.copy_from(source)
    return copy.value


def _copy_unless(conditions: list[Any], inputs: Indices, site: CallSite, builtin: Builtin) -> Any:
    """Call `builtin`, on copies of the arguments at `inputs` unless all conditions hold."""
    context, builder, signature, values = site
    if not conditions:
        return builtin(values)
    result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))

    def store_result(arguments: Sequence[Any]) -> None:
        if (value := builtin(arguments)) is not None:
            builder.store(value, result)

    is_safe = functools.reduce(builder.and_, conditions)
    with builder.if_else(is_safe, likely=True) as (direct, buffered):
        with direct:
            store_result(values)
        with buffered:
            copies = {i: copy_value(site, *site.get_argument(i)) for i in inputs}
            store_result([copies.get(i, value) for i, value in enumerate(values)])
            for i, copy in copies.items():
                context.nrt.decref(builder, signature.args[i], copy)
    return builder.load(result)


def _guard_outputs(inputs: Indices, outputs: Indices, site: CallSite, builtin: Builtin) -> Any:
    """`a += b`, or a ufunc with `out`: numba checks neither shapes nor overlap."""
    conditions, message = [], "an operand does not broadcast to the shape of the output"
    for target in collect_views(site, map(site.get_argument, outputs)):
        for source in collect_views(site, map(site.get_argument, inputs)):
            site.raise_unless(target.is_compatible(source.shape), ValueError, message)
            conditions.append(target.is_safe_to_write(source))
    return _copy_unless(conditions, inputs, site, builtin)


def _guard_fancy_index(site: CallSite, builtin: Builtin) -> Any:
    """An array as an index: numba accepts a mask of any length, and misses some overlap."""
    array = ArrayView(site, *site.get_argument(0))
    indices = unpack_items(site.builder, *site.get_argument(1))
    index_types = [index_type for index_type, _ in indices]
    consumes_axis = [index_type not in (types.none, types.ellipsis) for index_type in index_types]
    for i, index in enumerate(indices):
        if is_mask(index_types[i]) and site.context.enable_boundscheck:
            is_from_end = types.ellipsis in index_types[:i]
            size = array.shape[-sum(consumes_axis[i:]) if is_from_end else sum(consumes_axis[:i])]
            is_equal = site.builder.icmp_signed("==", ArrayView(site, *index).shape[0], size)
            site.raise_unless(is_equal, IndexError, "the mask has the wrong length")
    inputs = [1, 2] if len(site.values) == 3 else []
    sources = collect_views(site, map(site.get_argument, inputs))
    conditions = list(map(array.is_disjoint_from, sources))
    return _copy_unless(conditions, inputs, site, builtin)


def _guard_flat_index(site: CallSite, builtin: Builtin) -> Any:
    """`a.flat[i]`: numba neither checks the index nor wraps a negative one."""
    context, builder, signature, values = site
    flat_type, index_type = signature.args[:2]
    size = context.get_function(len, types.intp(flat_type))(builder, values[:1])
    index = site.cast_value(site.get_argument(1))
    if index_type.signed:
        offset = builder.select(cgutils.is_neg_int(builder, index), size, INT64(0))
        index = builder.add(index, offset)
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, index, size)
    return builtin([values[0], site.cast_value((types.int64, index), index_type), *values[2:]])


def _guard_strided_view(site: CallSite, builtin: Builtin) -> Any:
    """`as_strided`, whose result could have valid indices for memory outside its argument."""
    result = builtin(site.values)
    if site.context.enable_boundscheck:
        base = ArrayView(site, *site.get_argument(0))
        is_inside = ArrayView(site, site.signature.return_type, result).is_inside(base)
        message = "the `shape` and `strides` of as_strided reach outside the array"
        site.raise_unless(is_inside, IndexError, message)
    return result


def _has_axes(argument_types: Sequence[Any]) -> bool:
    """Whether these are an array and an integer for each of its axes, perhaps in a tuple."""
    array, axes = (
        argument_types[0],
        [t for item in argument_types[1:] for t in get_item_types(item)],
    )
    is_complete = isinstance(array, types.Array) and len(axes) == array.ndim > 0
    return is_complete and all(isinstance(axis, types.Integer) for axis in axes)


def _permute_axes(site: CallSite, builtin: Builtin) -> Any:
    """numba's `transpose` takes seconds to compile, and hides constant strides from LLVM."""
    builder, array = site.builder, ArrayView(site, *site.get_argument(0))
    items = [item for pair in site.arguments[1:] for item in unpack_items(builder, *pair)]
    rank, shape, strides, seen_bits = array.type.ndim, [], [], INT64(0)
    for axis in map(site.cast_value, items):
        size, stride, bit = INT64(0), INT64(0), INT64(0)
        for index in range(rank):
            matches = (builder.icmp_signed("==", axis, INT64(x)) for x in (index, index - rank))
            is_match = builder.or_(*matches)
            size = builder.select(is_match, array.shape[index], size)
            stride = builder.select(is_match, array.strides[index], stride)
            bit = builder.select(is_match, INT64(1 << index), bit)
        shape.append(size)
        strides.append(stride)
        seen_bits = builder.or_(seen_bits, bit)
    is_permutation = builder.icmp_signed("==", seen_bits, INT64((1 << rank) - 1))
    site.raise_unless(is_permutation, ValueError, "the axes of `transpose` are not a permutation")
    result = array.make_alias(shape, strides, site.signature.return_type.layout)
    site.context.nrt.incref(builder, result.type, result.value)
    return result.value


def _reshape_contiguous(site: CallSite, builtin: Builtin) -> Any:
    """numba computes the strides in a C function, which is slow and hides them from LLVM."""
    builder, array = site.builder, ArrayView(site, *site.get_argument(0))
    items = (item for argument in site.arguments[1:] for item in unpack_items(builder, *argument))
    shape = list(map(site.cast_value, items))
    known_size, unknown_count, has_overflow = INT64(1), INT64(0), cgutils.false_bit
    is_unknown = [cgutils.is_neg_int(builder, size) for size in shape]
    for size, flag in zip(shape, is_unknown, strict=True):
        product = builder.smul_with_overflow(known_size, builder.select(flag, INT64(1), size))
        known_size = builder.extract_value(product, 0)
        has_overflow = builder.or_(has_overflow, builder.extract_value(product, 1))
        unknown_count = builder.add(unknown_count, builder.zext(flag, INT64))
    is_valid = builder.icmp_signed("<=", unknown_count, INT64(1))
    site.raise_unless(is_valid, ValueError, "multiple negative shape values")
    is_inferred = builder.icmp_signed("!=", unknown_count, INT64(0))
    is_inferred = builder.and_(is_inferred, cgutils.is_not_null(builder, known_size))
    divisor = builder.select(is_inferred, known_size, INT64(1))
    inferred = builder.select(is_inferred, builder.udiv(array.array.nitems, divisor), INT64(1))
    is_valid = builder.icmp_signed("==", builder.mul(known_size, inferred), array.array.nitems)
    is_valid = builder.and_(is_valid, builder.not_(has_overflow))
    site.raise_unless(is_valid, ValueError, "total size of new array must be unchanged")
    inferred = builder.select(is_inferred, inferred, INT64(0))
    pairs = zip(is_unknown, shape, strict=True)
    shape = [builder.select(flag, inferred, size) for flag, size in pairs]
    strides = [array.array.itemsize] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = builder.mul(strides[axis + 1], shape[axis + 1])
    view = array.make_alias(shape, strides, "C")
    site.context.nrt.incref(builder, view.type, view.value)
    return view.value


def _guard_fill(site: CallSite, builtin: Builtin) -> Any:
    conversions.check_store(site, site.signature.args[0], *site.get_argument(1))
    return builtin(site.values)


def _guard_conversion(site: CallSite, builtin: Builtin) -> Any:
    return builtin([conversions.check_conversion(site, site.values[0], types.int64)])


def _guard_shift(is_right_shift: bool, site: CallSite, builtin: Builtin) -> Any:
    """In LLVM, a shift by the bit width or more is poison."""
    result, (operand, count), builder = builtin(site.values), site.values, site.builder
    saturated = result.type(0)
    if is_right_shift and site.signature.args[0].signed:
        saturated = builder.sext(cgutils.is_neg_int(builder, operand), result.type)
    is_in_range = builder.icmp_unsigned("<", count, count.type(result.type.width))
    return builder.select(is_in_range, result, saturated)


def _guard_floor_division(site: CallSite, builtin: Builtin) -> Any:
    """numba returns 0 for the minimum integer divided by -1; NumPy wraps."""
    result, (dividend, divisor) = builtin(site.values), site.values
    is_negation = site.builder.icmp_signed("==", divisor, divisor.type(-1))
    return site.builder.select(is_negation, site.builder.neg(dividend), result)


def _guard_power(site: CallSite, builtin: Builtin) -> Any:
    """With a negative exponent, numba returns 0 for an integer base, and raises for 0.0."""
    (base, exponent), builder = site.values, site.builder
    if not isinstance(base, ir.Value) or not isinstance(exponent, ir.Value):
        # numba tries its implementation for constants first, and falls back to the general one.
        if isinstance(exponent, int) and exponent >= 0:
            return builtin(site.values)
        raise NotImplementedError
    is_negative = cgutils.is_neg_int(builder, exponent)
    if isinstance(site.signature.args[0], types.Integer):
        message = "an integer has a negative power; make it a float, as in 2.0 ** -n"
        site.raise_unless(builder.not_(is_negative), ValueError, message)
        return builtin(site.values)
    result = builtin([base, builder.select(is_negative, builder.neg(exponent), exponent)])
    return builder.select(is_negative, builder.fdiv(result.type(1), result), result)
