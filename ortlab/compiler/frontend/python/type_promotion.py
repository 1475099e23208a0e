"""Type promotion under which float32 arithmetic stays float32.

numba promotes `0.5 * x`, `x / n`, and a sum that starts at `0.0` to float64. Here a Python float
is weak, as in NumPy 2, and so is an integer that is combined with a float. Integer arithmetic has
64 bits, and is never promoted to float for lack of a common integer type.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types, utils
from numba.core.datamodel import models, register_default
from numba.core.typeconv import Conversion


class WeakFloat(types.Float):
    """A float64 that is promoted to the type of any float operand."""

    def __init__(self) -> None:
        types.Number.__init__(self, "float")
        self.bitwidth = 64

    def unify(self, context: Any, other: Any) -> Any:
        return unify_types(self, other)

    def can_convert_to(self, context: Any, other: Any) -> Any:
        is_float = isinstance(other, types.Float)
        return Conversion.safe if is_float else context.can_convert(types.float64, other)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return context.can_convert(other, types.float64)

    def cast_python_value(self, value: Any) -> float:
        return float(value)


@register_default(WeakFloat)
class _WeakFloatModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.DoubleType())


WEAK_FLOAT = WeakFloat()

COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}
IN_PLACE_OPERATORS = set(utils.INPLACE_BINOPS_TO_OPERATORS.values())
_ARITHMETIC = set(utils.OPERATORS_TO_BUILTINS) - {operator.is_, operator.is_not, operator.contains}
_ARITHMETIC |= {abs, min, max, round, pow, divmod, float, np.where, np.clip}
_ARITHMETIC |= set(filter(callable, vars(math).values()))
# The low bits of their result depend only on the low bits of their operands.
_MODULAR_OPERATORS = {utils.INPLACE_BINOPS_TO_OPERATORS[f"{symbol}="] for symbol in "+-*&|^"}
_INTEGER_SECOND_ARGUMENT = {operator.pow, operator.ipow, pow, round, math.ldexp, np.ldexp}


def is_arithmetic(function: Any) -> bool:
    return isinstance(function, np.ufunc) or function in _ARITHMETIC


def _is_integer(numba_type: Any) -> bool:
    return isinstance(numba_type, types.Integer | types.Boolean)


def _map_leaf_types(transform: Callable[[Any], Any], numba_type: Any) -> Any:
    if isinstance(numba_type, types.BaseTuple) and numba_type.types:
        items = [_map_leaf_types(transform, item) for item in numba_type.types]
        if items != list(numba_type.types):
            return types.BaseTuple.from_types(items, getattr(numba_type, "instance_class", None))
    return transform(numba_type)


def to_concrete_type(numba_type: Any) -> Any:
    """The type to pass to numba's own functions, which do not accept `WEAK_FLOAT`."""
    return _map_leaf_types(lambda leaf: types.float64 if leaf == WEAK_FLOAT else leaf, numba_type)


def to_weak_type(numba_type: Any) -> Any:
    return _map_leaf_types(lambda leaf: WEAK_FLOAT if leaf == types.float64 else leaf, numba_type)


def weaken_constant_type(value: Any, numba_type: Any) -> Any:
    """`numba_type`, with `WEAK_FLOAT` for each Python float in `value`."""
    if isinstance(value, tuple) and isinstance(numba_type, types.BaseTuple) and value:
        items = list(map(weaken_constant_type, value, numba_type.types))
        return types.BaseTuple.from_types(items, type(value))
    return WEAK_FLOAT if type(value) is float else numba_type


def unify_types(first: Any, second: Any) -> Any:
    """The type of a variable that is assigned both; None to defer to numba's rules."""
    if type(first) in (types.Tuple, types.UniTuple) and isinstance(second, types.BaseTuple):
        items = [a if a == b else unify_types(a, b) for a, b in zip(first, second, strict=False)]
        if len(first) == len(second) and None not in items:
            return types.BaseTuple.from_types(items)
    for candidate, other in ((first, second), (second, first)):
        if isinstance(candidate, types.Float) and (other == WEAK_FLOAT or _is_integer(other)):
            return candidate
        if candidate == types.uint64 and _is_integer(other):
            return candidate
    return None


def to_homogeneous_tuple(numba_type: Any) -> Any:
    """Unify the item types of a tuple such as (1, 0.5): numba iterates only over a `UniTuple`."""
    if not isinstance(numba_type, types.Tuple) or not numba_type.types:
        return numba_type
    common_type, *other_types = map(types.unliteral, numba_type.types)
    for other in other_types:
        if other != common_type and not (common_type := unify_types(common_type, other)):
            return numba_type
    return types.UniTuple(common_type, len(numba_type))


def _can_narrow_operand(function: Any, target: Any, operand: Any) -> bool:
    """Whether an in-place operator gives the same result in the integer dtype of `target`."""
    match target, operand:
        case types.Array(dtype=types.Integer(maxval=maximum)), types.Integer():
            is_small = isinstance(operand, types.Literal) and 0 <= operand.literal_value <= maximum
            return is_small or function in _MODULAR_OPERATORS
    return False


def promote_arguments(function: Any, arguments: Sequence[Any]) -> tuple[list[Any], bool]:
    """The promoted argument types of an arithmetic function, and whether its result is weak."""
    if function in IN_PLACE_OPERATORS and _can_narrow_operand(function, *arguments):
        return [arguments[0], arguments[0].dtype], False
    dtypes = [a.dtype if isinstance(a, types.Array) else a for a in arguments]
    floats = [dtype for dtype in dtypes if isinstance(dtype, types.Float) and dtype != WEAK_FLOAT]
    float_type = max(floats, key=lambda dtype: dtype.bitwidth, default=types.float64)
    is_scalar = all(isinstance(argument, types.Number | types.Boolean) for argument in arguments)
    is_unsigned = types.uint64 in dtypes and function not in COMPARISONS
    has_list = any(isinstance(argument, types.List) for argument in arguments)
    exempt_index = 1 if function in _INTEGER_SECOND_ARGUMENT else 0 if function is np.where else -1

    def promote_argument(index: int, argument: Any) -> Any:
        if argument == WEAK_FLOAT:
            return float_type
        if index == exempt_index or has_list or not _is_integer(argument):
            return to_concrete_type(argument)
        if floats or WEAK_FLOAT in dtypes:
            return float_type
        if not is_scalar or argument == types.uint64 or isinstance(argument, types.Boolean):
            return argument
        return types.uint64 if is_unsigned else types.int64

    return [promote_argument(*pair) for pair in enumerate(arguments)], is_scalar and not floats
