"""Run-time checks that make a kernel raise where its NumPy reference does."""

import math

import numpy as np

from ortlab.compiler.frontend.numpy.branch_state import BRANCH_STATE
from ortlab.compiler.ir import expression
from ortlab.compiler.ir.expression import Expr, apply_op, make_cast, make_literal, sort_expressions

Bounds = tuple[float, float]

_MAX_SIZE = 2**48  # No tensor dimension exceeds the address space.


def raise_if_any(condition: Expr, error: Exception) -> None:
    """Make the kernel raise `error` if any element of `condition` is true."""
    if condition.shape:
        axes = range(-len(condition.shape), 0)
        maximum = expression.make_reduction("max", make_cast(condition, "uint8"), axes)
        condition = make_cast(expression.drop_axes(maximum, axes), "bool")
    elif not any(value.op == "name" for value in sort_expressions([condition])):
        # numba would prune the code after a constant test, and with it the kernel's return type.
        condition = expression.make_expr("cast", [condition], "bool", ())
    BRANCH_STATE.get().checks.setdefault(condition, error)


def get_limits(dtype: str) -> tuple[int, int]:
    if dtype == "bool":
        return 0, 1
    limits = np.iinfo("int64" if dtype == "int" else dtype)
    return limits.min, limits.max


def infer_bounds(root: Expr) -> Bounds:
    """Inclusive bounds of the elements of `root`, by interval arithmetic on its integers."""
    bounds: dict[Expr, Bounds] = {}
    for value in sort_expressions([root]):
        if value.is_float or value.dtype == "str":
            bounds[value] = -math.inf, math.inf
            continue
        low, high = _infer_unwrapped_bounds(value, [bounds[operand] for operand in value.operands])
        limits = get_limits(value.dtype)
        bounds[value] = (low, high) if limits[0] <= low and high <= limits[1] else limits
    return bounds[root]


def _infer_unwrapped_bounds(value: Expr, operands: list[Bounds]) -> Bounds:
    lows, highs = [low for low, _ in operands], [high for _, high in operands]
    match value.op:
        case "literal":
            return value.payload, value.payload
        case "name" | "index" if value.op == "index" or value in BRANCH_STATE.get().sizes:
            return 0, _MAX_SIZE
        case "cast" | "view":
            return operands[0]
        case "max" | "min":
            select = max if value.op == "max" else min
            return select(lows), select(highs)
        case "where":
            return min(lows[1:]), max(highs[1:])
        case "join":
            return min(lows), max(highs)
        case "add":
            return sum(lows), sum(highs)
        case "sub":
            return lows[0] - highs[1], highs[0] - lows[1]
        case "mul":
            products = [left * right for left in operands[0] for right in operands[1]]
            return min(products), max(products)
        case "floordiv" | "rshift" if min(lows) >= 0:
            return 0, highs[0]
        case "mod" if lows[1] > 0:
            return 0, highs[1] - 1
        case "bitand" if max(lows) >= 0:
            return 0, min(high for low, high in operands if low >= 0)
    return -math.inf, math.inf


def is_in_range(value: Expr, dtype: str) -> bool:
    """Whether the integer `value` provably fits in `dtype`."""
    low, high = (value.payload,) * 2 if value.op == "literal" else infer_bounds(value)
    minimum, maximum = get_limits(dtype)
    return minimum <= low and high <= maximum


def require_in_range(value: Expr, dtype: str, error: Exception) -> None:
    """Make the kernel raise `error` for an element of the integer `value` outside `dtype`."""
    if is_in_range(value, dtype):
        return
    if value.op == "literal":
        raise_if_any(make_literal(True), error)
        return
    (low, high), (minimum, maximum) = infer_bounds(value), get_limits(dtype)
    is_outside = value < minimum
    if high > maximum:
        is_above = value > make_literal(maximum, "uint64" if value.dtype == "uint64" else None)
        is_outside = is_outside | is_above if low < minimum else is_above
    raise_if_any(is_outside, error)


def require_python_integer_in_range(value: Expr, dtype: str) -> None:
    """NumPy rejects a Python integer that `dtype` cannot hold."""
    if value.dtype == "int" and np.dtype(dtype).kind in "iu":
        error = OverflowError(f"Python integer out of bounds for {dtype}")
        require_in_range(value, dtype, error)


def require_nonnegative(value: Expr, error: Exception) -> None:
    if infer_bounds(value)[0] < 0:
        raise_if_any(value < 0, error)


def require_nonzero(value: Expr, error: Exception) -> None:
    low, high = (value.payload,) * 2 if value.op == "literal" else infer_bounds(value)
    if low <= 0 <= high:
        raise_if_any(apply_op("eq", value, 0), error)


def require_finite_result(result: Expr, operands: list[Expr], name: str) -> None:
    """Python's `math` raises where C gives NaN for numbers, or infinity for finite numbers."""
    is_nan, is_infinite = apply_op("isnan", result), apply_op("isinf", result)
    for operand in operands:
        if operand.is_float and operand.op != "literal":
            is_nan &= apply_op("eq", operand, operand)
            is_infinite &= abs(operand) < math.inf
        elif operand.is_float and not math.isfinite(operand.payload):
            return
    error = ValueError(f"math domain or range error in `{name}`")
    raise_if_any(is_nan | is_infinite, error)
