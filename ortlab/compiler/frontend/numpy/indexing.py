"""NumPy's basic indexing and reshaping, on symbolic sizes."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from ortlab.compiler.frontend.numpy import checks
from ortlab.compiler.frontend.numpy.branch_state import BRANCH_STATE
from ortlab.compiler.ir import expression
from ortlab.compiler.ir.expression import ONE, ZERO, Expr, apply_op, make_literal, make_select
from ortlab.errors import UnsupportedOperationError


def apply_indices(value: Expr, items: Sequence[Expr | slice | None]) -> Expr:
    """`items` has a slice or an index for each axis. Slice bounds are expressions."""
    shape: list[Expr] = []
    axis_maps: list[tuple[int | None, Expr, int]] = []
    for item in items:
        if item is None:
            shape.append(ONE)
        elif isinstance(item, slice):
            start, size, step = _resolve_slice(item, value.shape[len(axis_maps)])
            axis_maps.append((len(shape), start, step))
            if _is_unit_slice(item):
                BRANCH_STATE.get().unit_slices.add(size)
            shape.append(size)
        else:
            axis_maps.append((None, _normalize_index(item, value, len(axis_maps)), 1))
    return expression.make_view(value, tuple(shape), axis_maps)


def apply_reshape(value: Expr, sizes: Sequence[Expr]) -> Expr:
    """A literal -1 in `sizes` is inferred. Equal leading and trailing sizes keep their axes."""
    shape, rank = list(sizes), min(len(sizes), len(value.shape))
    first = next((i for i in range(rank) if shape[i] is not value.shape[i]), rank)
    trailing = (i for i in range(rank - first) if shape[~i] is not value.shape[~i])
    axes = slice(first, -next(trailing, rank - first) or None)
    count, unknown = _multiply_sizes(value.shape[axes]), make_literal(-1)
    if shape.count(unknown) > 1:
        raise ValueError("`reshape` can infer only one size")
    known_sizes = [size for size in shape[axes] if size is not unknown]
    for size in known_sizes:
        checks.require_nonnegative(size, ValueError("`reshape` got a negative size"))
    if unknown in shape:
        divisor = _multiply_sizes(known_sizes)
        checks.require_nonzero(divisor, ValueError("`reshape` cannot infer a size next to size 0"))
        inferred = count if divisor is ONE else apply_op("floordiv", count, divisor)
        shape[shape.index(unknown)] = inferred
    if (new_count := _multiply_sizes(shape[axes])) is not count:
        error = ValueError("`reshape` cannot change the number of elements")
        checks.raise_if_any(apply_op("ne", count, new_count), error)
    if len(value.shape[axes]) > 1:
        merged_shape = list(shape)
        merged_shape[axes] = [new_count]
        value = expression.make_expr("merge", [value], value.dtype, tuple(merged_shape), axes)
    if value.shape == tuple(shape):
        return value
    return expression.make_expr("split", [value], value.dtype, tuple(shape), axes)


def _multiply_sizes(sizes: Sequence[Expr]) -> Expr:
    return functools.reduce(Expr.__mul__, [size for size in sizes if size is not ONE] or [ONE])


def _normalize_index(index: Expr, value: Expr, axis: int) -> Expr:
    size = value.shape[axis]
    if value.op == "name" and size is not ONE:  # The kernel itself wraps and checks this index.
        return index
    if index.op == size.op == "literal":
        return make_literal(range(size.payload)[index.payload])
    if index.op == "literal":
        is_out_of_bounds = size < max(index.payload + 1, -index.payload)
        normalized = index if index.payload >= 0 else size - -index.payload
    else:
        is_out_of_bounds = (index < -size) | (index >= size)
        normalized = make_select(index < 0, index + size, index)
    BRANCH_STATE.get().checks[is_out_of_bounds] = IndexError("an index is out of bounds")
    return normalized


def _is_unit_slice(item: slice) -> bool:
    def unwrap_literal(bound: Expr | None) -> Any:
        return bound.payload if bound and bound.op == "literal" else bound

    start, stop = unwrap_literal(item.start or ZERO), unwrap_literal(item.stop)
    if not isinstance(start, int) or item.step is not None:
        return False
    return stop is None if start == -1 else start >= 0 and stop == start + 1


def _resolve_slice(item: slice, size: Expr) -> tuple[Expr, Expr, int]:
    """Return the start, length and step of a slice."""
    step = operator.index(1 if item.step is None else item.step)
    if step <= 0:
        if (item.start, item.stop, step) != (None, None, -1):
            raise UnsupportedOperationError("a backward slice other than [::-1]")
        return size - 1, size, -1
    start = ZERO if item.start is None else _clamp_bound(item.start, size)
    stop = size if item.stop is None else _clamp_bound(item.stop, size)
    if start.op == stop.op == "literal":
        return start, make_literal(len(range(start.payload, stop.payload, step))), step
    length = stop if start is ZERO else stop - start
    if start is not ZERO and stop is not size:
        length = apply_op("max", length, 0)
    return start, length if step == 1 else apply_op("floordiv", length + (step - 1), step), step


def _clamp_bound(bound: Expr, size: Expr) -> Expr:
    """Clamp a slice bound to [0, size] as Python does, simplifying where possible."""
    if bound.op == "literal" and size.op == "literal":
        return make_literal(slice(bound.payload, None).indices(size.payload)[0])
    if bound.op == "literal" and bound is not ZERO:
        limit = bound.payload
        return apply_op("min", bound, size) if limit > 0 else apply_op("max", size - -limit, 0)
    divisor = bound.operands[1] if bound.op == "floordiv" and bound.operands[0] is size else None
    if bound in (ZERO, size) or (divisor and divisor.op == "literal" and divisor.payload > 0):
        return bound
    return make_select(bound < 0, apply_op("max", size + bound, 0), apply_op("min", bound, size))
