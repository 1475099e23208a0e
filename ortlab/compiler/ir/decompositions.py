"""Decompositions into elementary operations, shared by the ONNX and NumPy frontends."""

from collections.abc import Sequence

import numpy as np

from ortlab.compiler.ir import expression
from ortlab.compiler.ir.expression import Expr, Operand, apply_op, make_select


def make_sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + apply_op("exp", -x))


def make_softplus(x: Expr) -> Expr:
    return clamp_min(x, 0.0) + apply_op("log1p", apply_op("exp", -abs(x)))


def make_tanh(x: Expr) -> Expr:
    """tanh(softplus(x)), as in Mish, needs one `exp` instead of three transcendental calls."""
    inner = x.operands[0].operands[-1] if x.op == "add" and x.operands[0].op == "where" else None
    if inner is None or make_softplus(inner) is not x:
        return apply_op("tanh", x)
    power = apply_op("exp", clamp_max(inner, 20.0))  # Above 20 the float64 result is 1.
    square = power * (power + 2.0)
    return square / (square + 2.0)


def clamp_min(x: Expr, low: Operand) -> Expr:
    """Cheaper than `max`, but propagates NaN only from `x`."""
    return make_select(x < low, low, x)


def clamp_max(x: Expr, high: Operand) -> Expr:
    return make_select(x > high, high, x)


def make_sign(x: Expr) -> Expr:
    return make_select(x > 0, 1, x if x.dtype.startswith("uint") else make_select(x < 0, -1, x))


def make_remainder(a: Expr, b: Expr) -> Expr:
    """The remainder of an integer division that rounds toward zero."""
    return a - apply_op("quotient", a, b) * b


def make_shift(op: str, x: Expr, count: Expr) -> Expr:
    """A `count` of at least the bit width shifts out every bit; the CPU would mask `count`."""
    is_in_range = count < np.iinfo("int64" if x.dtype == "int" else x.dtype).bits
    is_signed = not x.dtype.startswith("uint")
    is_in_range = (count >= 0) & is_in_range if is_signed else is_in_range
    fill = make_select(x < 0, -1, 0) if is_signed and op == "rshift" else 0
    return make_select(is_in_range, apply_op(op, x, count), fill)


def make_mean(x: Expr, axes: Sequence[int]) -> Expr:
    return expression.make_reduction("add", x, axes) / expression.count_elements(x, axes)
