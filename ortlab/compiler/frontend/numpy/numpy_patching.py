"""Copies a function with patched globals, for the calls that NumPy does not dispatch to proxies."""

import builtins
import dis
import functools
import itertools
import math
import random
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ortlab.compiler.frontend.numpy import checks, tracer
from ortlab.compiler.frontend.numpy.numpy_functions import Function, cast_array, trace_arange
from ortlab.compiler.frontend.numpy.tracer import TracedArray, as_traced
from ortlab.compiler.ir import expression
from ortlab.compiler.ir.expression import Expr, apply_op, make_cast
from ortlab.errors import UnsupportedOperationError
from ortlab.graph.topological_sort import sort_topologically

_PROXY_TYPES = (TracedArray, tracer.TracedString, tracer.OpaqueAttribute)
_reject_type_test = tracer.make_unsupported("a test of the type of an array or an attribute")


class _PatchedFunction:
    """Calls `replacement` if any argument is a proxy, and `original` otherwise."""

    def __init__(self, original: Any, replacement: Function) -> None:
        self.__wrapped__, self._replacement = original, replacement

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_traced = any(isinstance(argument, _PROXY_TYPES) for argument in arguments)
        return (self._replacement if is_traced else self.__wrapped__)(*arguments, **keywords)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Lets NumPy accept a patched scalar type as a dtype."""
        return np.dtype(self.__wrapped__)


def _wrap_math_function(name: str) -> Function:
    def trace_call(*arguments: Any) -> TracedArray:
        operands = list(map(as_traced, arguments))
        values = [x.value if x.value.is_float else make_cast(x.value, "float") for x in operands]
        if name == "log" and values[1:]:
            numerator, denominator = map(trace_call, operands)
            checks.require_nonzero(denominator.value, ZeroDivisionError("division by zero"))
            return numerator / denominator
        value = apply_op(name, *values)
        if name in ("floor", "ceil", "trunc"):
            value = _convert_to_int(value) if operands[0].value.is_float else operands[0].value
        elif name == "sqrt":
            checks.require_nonnegative(operands[0].value, ValueError("math domain error in `sqrt`"))
        elif name not in _TOTAL_FUNCTIONS:
            checks.require_finite_result(value, values, name)
        if value.is_data_independent:
            return tracer.make_python_number(value)
        return tracer.wrap_elementwise(operands, value)

    return trace_call


def _convert_to_int(value: Expr) -> Expr:
    if value.is_float:
        is_in_range = (value >= -(2.0**63)) & (value < 2.0**63)
        error = ValueError("cannot convert NaN, infinity or a float beyond 64 bits to an integer")
        checks.raise_if_any(apply_op("not", is_in_range), error)
    return make_cast(value, "int")


def _wrap_number_type(type_name: str) -> Function:
    def convert_number(x: TracedArray) -> TracedArray:
        value = _convert_to_int(x.value) if type_name == "int" else make_cast(x.value, type_name)
        is_weak = x.value.dtype in expression.WEAK_TYPES
        return tracer.make_python_number(value) if is_weak else cast_array(x, type_name)

    return convert_number


def _wrap_min_max(builtin: Function, ufunc: Any, comparison: Any) -> Function:
    """Python's `max` and `min` keep the earlier argument if `comparison` is false, as for NaN."""

    def select_operand(earlier: Any, later: Any) -> Any:
        if not isinstance(earlier, TracedArray) and not isinstance(later, TracedArray):
            return builtin(earlier, later)
        operands = [as_traced(earlier), as_traced(later)]
        dtype = next((x.value.dtype for x in operands if x.value.dtype != "int"), "int")
        if any(operand.value.is_float for operand in operands):
            result = np.where(comparison(later, earlier), later, earlier)
        elif all(checks.is_in_range(operand.value, dtype) for operand in operands):
            result = ufunc(earlier, later)
        else:  # The result may be a Python integer that the other argument's type cannot hold.
            result = ufunc(*(TracedArray(operand.value, operand.loops) for operand in operands))
        result.is_python_number = all(map(tracer.is_python_number, operands))
        return result

    return lambda *values: functools.reduce(select_operand, values if values[1:] else values[0])


# These functions of `math` raise for no argument.
_TOTAL_FUNCTIONS = (
    "erf", "erfc", "tanh", "atan", "atan2", "asinh", "hypot", "copysign", "isnan", "isinf",
)  # fmt: skip
_MATH_NAMES = (expression.MATH_FUNCTIONS | {"pow"}) & vars(math).keys()
_NUMBER_TYPES = (np.float32, np.float64, np.int8, np.int16, np.int32, np.int64, np.uint8)
_REPLACEMENTS: dict[Any, Function] = {
    **{getattr(math, name): _wrap_math_function(name) for name in _MATH_NAMES},
    **{dtype: functools.partial(cast_array, dtype=dtype) for dtype in _NUMBER_TYPES},
    **dict.fromkeys((isinstance, type, np.isscalar), _reject_type_test),
    np.arange: trace_arange,
    np.array: cast_array,
    np.asarray: functools.partial(cast_array, copy=False),
    np.ascontiguousarray: functools.partial(cast_array, copy=False),
    float: _wrap_number_type("float"),
    int: _wrap_number_type("int"),
    len: lambda x: x.shape[0],
    max: _wrap_min_max(max, np.maximum, np.greater),
    min: _wrap_min_max(min, np.minimum, np.less),
}
_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState)


class _PatchedModule:
    def __init__(self, module: Any, patch_value: Function) -> None:
        self._module, self._patch_value = module, patch_value

    def __getattr__(self, name: str) -> Any:
        if self._module in (random, np.random) or isinstance(self._module, _GENERATOR_TYPES):
            raise UnsupportedOperationError("randomness")
        return self._patch_value(getattr(self._module, name))


def _has_except_clause(code: CodeType) -> bool:
    ops = [instruction.opname for instruction in dis.get_instructions(code)]
    return "CHECK_EXC_MATCH" in ops or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(ops)


def _get_nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def patch_function(reference: FunctionType) -> Function:
    """Return a patched copy of `reference`. The functions of its module are patched too."""
    copies: dict[FunctionType, FunctionType] = {}

    def patch_value(value: Any) -> Any:
        if isinstance(value, (ModuleType, *_GENERATOR_TYPES)):
            return _PatchedModule(value, patch_value)
        if value is np.vectorize:
            return lambda function, **_: function
        if isinstance(value, np.vectorize):
            return patch_value(value.pyfunc)
        for original, replacement in _REPLACEMENTS.items():  # `value` may be unhashable.
            if original is value:
                return _PatchedFunction(value, replacement)
        is_local = isinstance(value, FunctionType) and value.__module__ == reference.__module__
        return (copies.get(value) or copy_function(value)) if is_local else value

    def copy_function(function: FunctionType) -> FunctionType:
        cells = tuple(CellType() for _ in function.__closure__ or ())
        namespace: dict[str, Any] = {"__builtins__": vars(builtins)}
        clone = FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        copies[function] = clone
        clone.__kwdefaults__, clone.__dict__ = function.__kwdefaults__, vars(function)
        bindings = vars(builtins) | function.__globals__
        codes = sort_topologically([function.__code__], _get_nested_code)
        if any(map(_has_except_clause, codes)):  # It could swallow an UnsupportedOperationError.
            raise UnsupportedOperationError(f"the `except` in {function.__name__}")
        names = (name for code in codes for name in code.co_names if name in bindings)
        namespace.update({name: patch_value(bindings[name]) for name in names})
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = patch_value(original.cell_contents)
        return clone

    return copy_function(reference)
