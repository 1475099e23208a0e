"""Lowers NumPy ufuncs to expressions, with NumPy's type promotion."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortlab.compiler.frontend.numpy import checks
from ortlab.compiler.frontend.numpy.branch_state import BRANCH_STATE
from ortlab.compiler.ir import decompositions, expression
from ortlab.compiler.ir.expression import WEAK_TYPES, Expr, apply_op, make_cast, make_select
from ortlab.compiler.ir.op_printer import MAX_EXACT_INTEGER
from ortlab.errors import UnsupportedOperationError

# For these ufuncs Python promotes bool to int, whereas NumPy does not.
_BOOL_TO_INT_UFUNCS = ("add", "subtract", "multiply", "negative", "power", "left_shift")


def lower_ufunc(ufunc: Any, operands: Sequence[Expr]) -> Expr:
    name = ufunc.__name__
    lowering = _UFUNCS.get(name, name.replace("arc", "a"))
    if name not in _UFUNCS and lowering not in expression.MATH_FUNCTIONS:
        raise UnsupportedOperationError(f"the function `{name}`")
    are_scalars = (x.dtype in (*WEAK_TYPES, "bool") and x.is_data_independent for x in operands)
    if name in _BOOL_TO_INT_UFUNCS and all(are_scalars):
        operands = [make_cast(x, "int") if x.dtype == "bool" else x for x in operands]
    are_weak = all(operand.dtype in WEAK_TYPES for operand in operands)
    weak_types = {} if are_weak else {"int": int, "float": float}
    input_types = [weak_types.get(x.dtype, np.dtype(x.dtype)) for x in operands]
    types = ufunc.resolve_dtypes((*input_types, None))
    values = _cast_operands(operands, types)
    if lowering not in expression.PREDICATE_OPS and not name.startswith("logical"):
        for value, dtype in zip(operands, types, strict=False):
            checks.require_python_integer_in_range(value, dtype.name)
    if name == "multiply" and all(map(_has_unbounded_integer, operands)):
        _require_int64_range(make_cast(operands[0], "float") * operands[1])
    if types[0].kind == "f" and all(x.dtype == "int" for x in values) and name != "divide":
        values[0] = make_cast(values[0], "float")
    if name.startswith("logical"):
        values = [make_cast(operand, "bool") for operand in operands]
    elif values[0].dtype == "bool":
        lowering = _BOOL_UFUNCS.get(name, lowering)
    if not values[0].is_float and name in expression.ROUNDING_OPS:
        lowering = _UFUNCS["positive"]
    if lowering in expression.PREDICATE_OPS and values[1:]:
        return _lower_comparison(lowering, *values)
    return apply_op(lowering, *values) if isinstance(lowering, str) else lowering(*values)


def _has_unbounded_integer(value: Expr) -> bool:
    return value.dtype == "int" and max(map(abs, checks.infer_bounds(value))) >= 2**62


def promote_operands(operands: Sequence[Expr]) -> list[Expr]:
    """Cast `operands` to their common NumPy result type."""
    examples = [{"int": 0, "float": 0.0}.get(x.dtype, np.dtype(x.dtype)) for x in operands]
    return _cast_operands(operands, [np.result_type(*examples)] * len(operands))


def _cast_operands(operands: Sequence[Expr], types: Sequence[np.dtype[Any]]) -> list[Expr]:
    values = []
    for value, dtype in zip(operands, types, strict=False):
        if dtype.kind not in "biuf":
            raise UnsupportedOperationError(f"arithmetic in {dtype}")
        name = "float32" if dtype == np.float16 else dtype.name
        values.append(value if value.dtype in WEAK_TYPES else make_cast(value, name))
    return values


def _lower_comparison(op: str, a: Expr, b: Expr) -> Expr:
    """A kernel would round a uint64 and a signed integer to floats before it compared them."""
    if [a.dtype, b.dtype].count("uint64") != 1 or a.is_float or b.is_float:
        return apply_op(op, a, b)
    signed, strict_op = (b, "gt") if a.dtype == "uint64" else (a, "lt")
    if signed.op == "literal" and signed.payload < MAX_EXACT_INTEGER:
        return apply_op(op, a, b)
    unsigned_result = apply_op(op, make_cast(a, "uint64"), make_cast(b, "uint64"))
    return make_select(signed < 0, op in ("ne", strict_op, f"{strict_op[0]}e"), unsigned_result)


def _lower_power(base: Expr, exponent: Expr) -> Expr:
    is_literal = exponent.op == "literal"
    if is_literal and exponent.payload == 2 and (base.is_float or not exponent.is_float):
        return base * base
    if base.dtype == exponent.dtype == "int":  # Python's int ** int may return a float.
        if exponent.payload < 0 if is_literal else BRANCH_STATE.get().decide_branch(exponent < 0):
            base = make_cast(base, "float")
        else:
            _require_int64_range(_lower_power(make_cast(base, "float"), exponent))
    elif not base.is_float and not exponent.is_float:
        require_nonnegative_exponent(base, exponent)
    if not base.is_float and not exponent.is_float:
        return apply_op("power", base, exponent)
    # For an array and a scalar exponent of 0.5 NumPy takes `sqrt`, which differs at -inf and -0.0.
    if exponent.is_float and exponent.is_data_independent and not base.is_data_independent:
        root = apply_op("sqrt", base if base.is_float else make_cast(base, "float64"))
        if not is_literal:
            return make_select(apply_op("eq", exponent, 0.5), root, apply_op("pow", base, exponent))
        if exponent.payload == 0.5:
            return root
    if exponent.dtype == "int":
        exponent = expression.make_literal(float(exponent.payload)) if is_literal else exponent
        exponent = make_cast(exponent, "float")
    return apply_op("pow", base, exponent)


def require_nonnegative_exponent(base: Expr, exponent: Expr) -> None:
    error = ValueError("integers to negative integer powers are not allowed")
    if checks.infer_bounds(exponent)[0] < 0:
        condition = exponent < 0
        if base.shape:  # NumPy raises for no exponent if the result is empty.
            condition &= expression.count_elements(base, range(len(base.shape))) > 0
        checks.raise_if_any(condition, error)


def _lower_left_shift(x: Expr, count: Expr) -> Expr:
    if x.dtype == count.dtype == "int":
        _require_int64_range(x * _lower_power(expression.make_literal(2.0), count))
    return decompositions.make_shift("lshift", x, count)


def _require_int64_range(estimate: Expr) -> None:
    """Python's integers grow without limit, and a kernel's would wrap around."""
    error = OverflowError("an integer made of sizes or attributes needs more than 64 bits")
    BRANCH_STATE.get().checks[abs(estimate) >= 2.0**63] = error


def _lower_fmod(a: Expr, b: Expr) -> Expr:
    if a.is_float or b.is_float:
        return apply_op("fmod", a, b)
    return decompositions.make_remainder(a, make_select(apply_op("eq", b, 0), 1, b))


def _lower_logaddexp(a: Expr, b: Expr) -> Expr:
    difference = make_select(apply_op("eq", a, b), 0.0, -abs(a - b))  # inf - inf would be NaN.
    return apply_op("max", a, b) + apply_op("log1p", apply_op("exp", difference))


def _select_non_nan(op: str) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: make_select(apply_op(op, a, b) | apply_op("ne", b, b), a, b)


_UFUNCS: dict[str, Any] = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "remainder": "mod",
    "floor_divide": "floordiv", "negative": "neg", "absolute": "abs", "fabs": "abs",
    "maximum": "max", "minimum": "min",
    "fmax": _select_non_nan("ge"), "fmin": _select_non_nan("le"),
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
    "equal": "eq", "not_equal": "ne", "invert": "invert", "logical_not": "not",
    "bitwise_and": "bitand", "bitwise_or": "bitor", "bitwise_xor": "bitxor",
    "logical_and": "bitand", "logical_or": "bitor", "logical_xor": "bitxor",
    "left_shift": _lower_left_shift,
    "right_shift": functools.partial(decompositions.make_shift, "rshift"),
    "power": _lower_power, "sign": decompositions.make_sign, "logaddexp": _lower_logaddexp,
    "expit": decompositions.make_sigmoid,
    "fmod": _lower_fmod, "positive": lambda x: x, "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x if x.is_float else apply_op("quotient", 1, x),
    "isfinite": lambda x: abs(x) < math.inf,
}  # fmt: skip
_BOOL_UFUNCS: dict[str, Any] = {
    "add": "bitor", "maximum": "bitor", "multiply": "bitand", "minimum": "bitand", "invert": "not",
    "absolute": _UFUNCS["positive"],
}  # fmt: skip
