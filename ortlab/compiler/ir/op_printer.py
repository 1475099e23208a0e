"""Prints one operation, as scalar code for a kernel or as NumPy code on whole arrays."""

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ortlab.compiler.ir.expression import ROUNDING_OPS, WEAK_TYPES, Expr

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
    "bitand": "&", "bitor": "|", "bitxor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
# The rounding functions of `math` return integers, and numba lacks its `fmod` and `exp2`.
_NUMPY_ONLY_OPS = ROUNDING_OPS | {"fmod", "exp2"}

_COMMON_TEMPLATES = {op: f"{{0}} {symbol} {{1}}" for op, symbol in _OPERATORS.items()}
_COMMON_TEMPLATES |= {"neg": "-{0}", "invert": "~{0}", "abs": "abs({0})"}
_SCALAR_TEMPLATES = _COMMON_TEMPLATES | {
    **{op: op + "({0}, {1})" for op in ("max", "min", "quotient", "power")},
    "where": "{1} if {0} else {2}",
    "not": "not {0}",
}
_ARRAY_TEMPLATES = _COMMON_TEMPLATES | {
    "max": "np.maximum({0}, {1})",
    "min": "np.minimum({0}, {1})",
    "where": "np.where({0}, {1}, {2})",
    "not": "~{0}",
    "erf": "np.vectorize(math.erf, otypes=[{type}])({0})",
    "quotient": "({0} - np.fmod({0}, {1})) // {1}",
    "power": "np.where({1} < 0, (abs({0}) == 1) * {0} ** ({1} & 1), {0} ** abs({1}))",
}
# Kernels compute integers in 64 bits, so these must be truncated to their dtype.
_WRAPPING_OPS = frozenset(
    {"add", "sub", "mul", "neg", "abs", "invert", "lshift", "floordiv", "quotient", "power"}
)
_WIDE_OPS = frozenset({("int64", "add"), ("int64", "sub"), ("int64", "mul"), ("uint32", "mul")})

MAX_EXACT_INTEGER = 2**53

HELPERS = {
    "quotient": '''\
def quotient(a, b):
    """Integer division that rounds toward zero."""
    if b == 0:
        raise ZeroDivisionError("integer division by zero")
    if b < 0 and b + 1 == 0:
        return -a
    floor = a // b
    return floor + 1 if floor < 0 and a % b != 0 else floor
''',
    "power": '''\
def power(base, exponent):
    """An integer power that wraps around; a negative one rounds toward zero."""
    if exponent < 0 and abs(base) != 1:
        return 0
    result, factor, rest = np.uint64(1), np.uint64(base), np.uint64(abs(exponent))
    while rest:
        if rest & 1:
            result *= factor
        factor *= factor
        rest >>= 1
    return np.int64(result)
''',
}


def _format_number(value: Expr) -> str:
    number = value.payload
    if isinstance(number, float) and not math.isfinite(number):
        return "math.nan" if math.isnan(number) else f"{'-' * (number < 0)}math.inf"
    return repr(number)


def _is_large_uint64(value: Expr) -> bool:
    """Untyped, it would be signed, and a kernel compares signed with uint64 as floats."""
    return value.op == "literal" and value.dtype == "uint64" and value.payload >= MAX_EXACT_INTEGER


def strip_parentheses(source: str) -> str:
    """Remove redundant parentheses."""
    return ast.unparse(ast.parse(source, mode="eval"))


@dataclass(frozen=True)
class OpPrinter:
    on_arrays: bool = False
    # By dtype, the type variable to print instead; and the variables that may be integer types.
    type_variables: Mapping[str, str] = field(default_factory=dict)
    may_overflow: frozenset[str] = frozenset()

    def format_type(self, dtype: str) -> str:
        if dtype in WEAK_TYPES:
            return dtype
        return self.type_variables.get(dtype) or ("np.bool_" if dtype == "bool" else f"np.{dtype}")

    def format_typed(self, value: Expr, source: str) -> str:
        """Add the dtype to a literal, for contexts in which no other operand determines it."""
        # In array code a bool needs its dtype too: Python's `~True` is -2.
        implicit_types = WEAK_TYPES if self.on_arrays else (*WEAK_TYPES, "bool")
        needs_type = value.op == "literal" and value.dtype not in implicit_types
        return f"{self.format_type(value.dtype)}({source})" if needs_type else source

    def format_identity(self, reduction: Expr) -> str:
        """Return the initial value of the accumulator of `reduction`."""
        op = reduction.payload[0]
        if op in ("add", "mul"):
            return repr((float if reduction.is_float else int)(op == "mul"))
        if reduction.is_float:
            return "-math.inf" if op == "max" else "math.inf"
        return f"np.iinfo({self.format_type(reduction.dtype)}).{'min' if op == 'max' else 'max'}"

    def format_operation(self, value: Expr, sources: Sequence[str]) -> str:
        """Return the source of a leaf or an elementwise operation, given that of its operands."""
        if value.op in ("name", "literal"):
            return value.payload if value.op == "name" else _format_number(value)
        op, type_name, sources = value.op, self.format_type(value.dtype), list(sources)
        first = int(op == "where")
        operands = value.operands[first:]
        are_weak = all(x.op == "literal" or x.dtype in WEAK_TYPES for x in operands)
        if are_weak or any(map(_is_large_uint64, operands)):
            sources[first:] = map(self.format_typed, operands, sources[first:])
        sources = [f"({source})" for source in sources]
        if op == "cast":
            cast = "{0}.astype({type})" if self.on_arrays else "{type}({0})"
            return strip_parentheses(cast.format(*sources, type=type_name))
        # The compiler assumes that signed 64-bit arithmetic never overflows; unsigned may.
        is_wide = (value.dtype, op) in _WIDE_OPS and not self.on_arrays
        sources = [f"np.uint64{source}" for source in sources] if is_wide else sources
        on_arrays = self.on_arrays and (value.dtype not in WEAK_TYPES or op == "where")
        if template := (_ARRAY_TEMPLATES if on_arrays else _SCALAR_TEMPLATES).get(op):
            source = template.format(*sources, type=type_name)
        else:
            module = "np" if self.on_arrays or op in _NUMPY_ONLY_OPS else "math"
            source = f"{module}.{op}({', '.join(sources)})"
        is_narrow = "int" in value.dtype and value.dtype not in ("int", "int64")
        wraps = is_narrow or is_wide or type_name in self.may_overflow
        if wraps and op in _WRAPPING_OPS and not self.on_arrays:
            source = f"{type_name}({source})"
        return strip_parentheses(source)
