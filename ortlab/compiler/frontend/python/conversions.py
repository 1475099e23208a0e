"""Conversions from floats to integers, which LLVM leaves undefined outside the integer's range."""

import math
from typing import Any

from llvmlite import ir
from numba.core import types

from ortlab.compiler.frontend.python.emit import CallSite, call_intrinsic

INTEGER_CONVERSIONS = (int, round, math.floor, math.ceil, math.trunc)


def check_conversion(site: CallSite, value: Any, integer_type: Any) -> Any:
    """Raise as Python does unless `value` is in the range of `integer_type`; return one that is."""
    builder = site.builder
    # A float near the limits of int64 has no fraction.
    is_int64 = integer_type == types.int64
    truncated = value if is_int64 else call_intrinsic(builder, "llvm.trunc", value)
    is_in_range = _is_in_range(builder, truncated, integer_type.minval, integer_type.maxval + 1)
    is_nan = builder.fcmp_unordered("uno", value, value)
    site.emit_deferrable_check(is_nan, ValueError, "cannot convert float NaN to integer")
    message = f"cannot convert a float that is infinite or out of range to {integer_type}"
    site.emit_deferrable_check(builder.not_(is_in_range), OverflowError, message)
    return builder.select(is_in_range, value, value.type(0))


def check_store(site: CallSite, target_type: Any, value_type: Any, value: Any) -> None:
    """Check `value` if it is a float that is stored in an integer array, as NumPy does."""
    dtype = getattr(target_type, "dtype", None)
    if isinstance(value_type, types.Float) and isinstance(dtype, types.Integer):
        check_conversion(site, value, dtype)


def cast_float(builder: Any, value: Any, integer_type: Any) -> Any:
    """As NumPy's `astype` on x86-64: convert to 32 or 64 signed bits, and then wrap.

    A `value` outside those bits gives their minimum. LLVM's poison would disable index checks.
    """
    width = 32 if integer_type.maxval < 1 << 31 else 64
    signed_type, limit = ir.IntType(width), 1 << (width - 1)
    is_in_range = _is_in_range(builder, value, -limit, limit)
    result = builder.select(is_in_range, builder.fptosi(value, signed_type), signed_type(-limit))
    if integer_type == types.uint64:
        is_large = _is_in_range(builder, value, limit, 2 * limit)
        return builder.select(is_large, builder.fptoui(value, signed_type), result)
    return builder.trunc(result, ir.IntType(integer_type.bitwidth))


def _is_in_range(builder: Any, value: Any, start: int, stop: int) -> Any:
    is_above = builder.fcmp_ordered(">=", value, value.type(float(start)))
    return builder.and_(is_above, builder.fcmp_ordered("<", value, value.type(float(stop))))
