"""Recognizes the calls that become array expressions, and types those that numba types slowly."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.core import errors, types
from numba.np.numpy_support import as_dtype, from_dtype

from ortlab.compiler.frontend.python.array_view import REAL_TYPES, is_real_array
from ortlab.compiler.frontend.python.emit import get_item_types
from ortlab.compiler.frontend.python.overload_resolution import get_callee_key
from ortlab.compiler.frontend.python.type_promotion import WEAK_FLOAT, promote_arguments

REDUCTION_NAMES = ("sum", "mean", "max", "min", "argmax", "argmin")
_REDUCTIONS: dict[Any, str] = {np.amax: "max", np.amin: "min"}
_REDUCTIONS |= {key: name for name in REDUCTION_NAMES for key in (name, getattr(np, name))}
_REDUCTION_SIGNATURE = inspect.signature(lambda a, axis=None, *, keepdims=None: None)


class ReductionCall(NamedTuple):
    name: str
    dtype: Any
    rank: int
    keepdims: bool

    @property
    def return_type(self) -> Any:
        return types.Array(self.dtype, self.rank, "C") if self.rank else self.dtype


def bind_call(
    signature: inspect.Signature, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """The given arguments by parameter name; empty if they do not match `signature`."""
    try:
        return signature.bind(*arguments, **keywords).arguments
    except TypeError:
        return {}


def bind_reduction(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    return bind_call(_REDUCTION_SIGNATURE, arguments, keywords)


def match_reduction(
    callee: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> ReductionCall | None:
    """`arguments` are types, and start with the receiver of a method."""
    name = _REDUCTIONS.get(get_callee_key(callee))
    bound = bind_reduction(arguments, keywords) if name else {}
    array, axis = bound.get("a"), bound.get("axis", types.none)
    if not name or array is None or not is_real_array(array) or not array.ndim:
        return None
    is_index = name.startswith("arg")
    if is_index and array.ndim == len(bound) == 1:  # `numpy_overloads` reads a vector only once.
        return None
    axes = [types.int64] * array.ndim if axis == types.none else get_item_types(axis)
    is_tuple = isinstance(axis, types.BaseTuple)
    if not all(isinstance(item, types.Integer) for item in axes) or (is_index and is_tuple):
        expected = "an integer" if is_index else "an integer or a tuple of integers"
        raise errors.TypingError(f"the `axis` of `{name}` must be {expected}, not {axis}")
    if not 0 < len(axes) <= array.ndim:
        raise errors.TypingError(f"`axis` has {len(axes)} items, for a {array.ndim}-d array")
    keepdims_type = bound.get("keepdims", types.literal(False))
    if not isinstance(keepdims_type, types.BooleanLiteral | types.IntegerLiteral):
        raise errors.TypingError("`keepdims` must be the constant True or False")
    keepdims = bool(keepdims_type.literal_value)
    rank = array.ndim if keepdims else array.ndim - len(axes)
    return ReductionCall(name, _infer_reduced_dtype(name, array.dtype, rank), rank, keepdims)


def _infer_reduced_dtype(name: str, dtype: Any, rank: int) -> Any:
    """An array has NumPy's dtype. A scalar follows `type_promotion`."""
    if name.startswith("arg"):
        return types.int64
    if isinstance(dtype, types.Float):
        return dtype
    if name == "mean":
        return types.float64 if rank else WEAK_FLOAT
    if name != "sum" and (rank or dtype == types.boolean):
        return dtype
    is_unsigned = isinstance(dtype, types.Integer) and not dtype.signed
    return types.uint64 if dtype == types.uint64 or (rank and is_unsigned) else types.int64


def are_elementwise_operands(arguments: Sequence[Any]) -> bool:
    """Whether all are real numbers or arrays of them, and one has an axis."""
    are_real = all(is_real_array(item) or isinstance(item, REAL_TYPES) for item in arguments)
    return are_real and any(getattr(item, "ndim", 0) for item in arguments)


def type_selection(callee: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The signature of `np.where` on arrays, or None for any other call."""
    is_selection = get_callee_key(callee) is np.where and len(arguments) == 3 and not keywords
    if not is_selection or not are_elementwise_operands(arguments):
        return None
    arguments, _ = promote_arguments(np.where, arguments)
    dtypes = (as_dtype(types.unliteral(getattr(item, "dtype", item))) for item in arguments[1:])
    rank = max(getattr(item, "ndim", 0) for item in arguments)
    return types.Array(from_dtype(np.result_type(*dtypes)), rank, "C")(*arguments)
