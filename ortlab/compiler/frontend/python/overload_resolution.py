"""Selects the function of `numpy_overloads` that implements a call."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numba.core import errors, types

from ortlab.compiler.frontend.python import matmul
from ortlab.compiler.frontend.python import numpy_overloads as overloads
from ortlab.compiler.frontend.python.array_view import REAL_TYPES, is_real_array
from ortlab.compiler.frontend.python.conversions import INTEGER_CONVERSIONS

# The key of a method is its name.
_SCALAR_OVERLOADS = {np.clip: overloads.clip_scalar, np.where: overloads.select_scalar}
_ARRAY_OVERLOADS: dict[Any, Any] = {
    **dict.fromkeys(("var", np.var), overloads.compute_variance),
    **dict.fromkeys(("std", np.std), overloads.compute_standard_deviation),
}
_SORT_OVERLOADS: dict[Any, Any] = dict.fromkeys(("argsort", np.argsort), overloads.compute_argsort)
_SORT_OVERLOADS[np.sort] = overloads.sort_vector
_VECTOR_OVERLOADS: dict[Any, Any] = {
    **_ARRAY_OVERLOADS,
    **_SORT_OVERLOADS,
    **dict.fromkeys(("argmax", np.argmax), overloads.compute_argmax),
    **dict.fromkeys(("argmin", np.argmin), overloads.compute_argmin),
    np.linalg.norm: overloads.compute_norm,
    sum: overloads.compute_sum,
    max: overloads.compute_max,
    min: overloads.compute_min,
}
_MATMUL_OVERLOADS: dict[Any, Any] = {  # By the ranks of the operands.
    (1, 2): overloads.multiply_vector_matrix,
    (2, 1): overloads.multiply_matrix_vector,
    (2, 2): overloads.multiply_matrices,
}


def get_callee_key(callee: Any) -> Any:
    """The Python function that `callee` is the type of, or the name of a method."""
    key = getattr(callee, "typing_key", callee)
    if isinstance(callee, types.BoundFunction):
        return key[-1] if isinstance(key, tuple) else str(key).rpartition(".")[2]
    return key


def get_receiver_types(callee: Any) -> list[Any]:
    """The type of `self` for a bound method; empty for any other callee."""
    return [callee.this] if isinstance(callee, types.BoundFunction) else []


def find_overload(callee: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The overload for these types, or None. It takes only `arguments`.

    For a method, `arguments` starts with the receiver.
    """
    key = get_callee_key(callee)
    if key in ("clip", np.clip) and _is_integer_array_with_floats([*arguments, *keywords.values()]):
        if keywords or len(arguments) != 3 or types.none in arguments:
            raise errors.TypingError(
                "to clip integers at a float, give both bounds by position, or use np.maximum"
            )
        return overloads.clip_integers
    # A stable sort is valid for every `kind`.
    if keywords and not (key in _SORT_OVERLOADS and set(keywords) <= {"kind", "stable"}):
        return None
    if overload := matmul.find_overload(key, arguments):
        return overload
    match arguments:
        case [_, _, _] if all(isinstance(argument, REAL_TYPES) for argument in arguments):
            return _SCALAR_OVERLOADS.get(key)
        case [left, right] if key in ("dot", np.dot, operator.matmul):
            return _find_matmul_overload(left, right)
        case [_, _] if key is np.fmod and all(_has_dtype(a, types.Integer) for a in arguments):
            return overloads.compute_integer_fmod
        case [types.Function(typing_key=convert), _] if key is map:
            return overloads.convert_items if convert in INTEGER_CONVERSIONS else None
        case [array] if is_real_array(array):
            return (_VECTOR_OVERLOADS if array.ndim == 1 else _ARRAY_OVERLOADS).get(key)
    return None


def _has_dtype(numba_type: Any, type_class: type) -> bool:
    return isinstance(getattr(numba_type, "dtype", numba_type), type_class)


def _is_integer_array_with_floats(arguments: Sequence[Any]) -> bool:
    """Whether the first argument is an integer array, and another has a float dtype."""
    is_float = [_has_dtype(argument, types.Float) for argument in arguments]
    return any(is_float) and is_real_array(arguments[0]) and not is_float[0]


def _find_matmul_overload(left: Any, right: Any) -> Any:
    if not all(map(is_real_array, (left, right))) or left.dtype == right.dtype == types.boolean:
        return None
    if left.ndim == right.ndim == 1:
        return overloads.compute_dot
    return _MATMUL_OVERLOADS.get((left.ndim, right.ndim)) if left.dtype == right.dtype else None
