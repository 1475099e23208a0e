"""Tensor expressions over one slice of an op's tensors.

A shape has only the axes that a kernel sees. Sizes are expressions too, so they stay symbolic.
Expressions are hash-consed: identity detects common subexpressions and equal sizes.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from ortlab.graph.topological_sort import sort_topologically

WEAK_TYPES = ("float", "int")  # Python numbers, which adopt the dtype of the other operand.
PREDICATE_OPS = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf", "not"})
EXPENSIVE_OPS = frozenset({
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "erf", "erfc", "fmod", "hypot",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2",
    "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
})  # fmt: skip
ROUNDING_OPS = frozenset({"floor", "ceil", "trunc", "rint"})
MATH_FUNCTIONS = (EXPENSIVE_OPS | ROUNDING_OPS | {"sqrt", "isnan", "isinf", "copysign"}) - {"pow"}


def _make_operator(op: str) -> Callable[..., "Expr"]:
    return lambda *operands: apply_op(op, *operands)


def _make_reflected_operator(op: str) -> Callable[..., "Expr"]:
    return lambda right, left: apply_op(op, left, right)


@dataclass(frozen=True, eq=False)
class Expr:
    """`op` is an elementwise operation, or one of these, with this `payload`:

    name: a kernel parameter's name. literal: a number. index: none; it counts along its one axis.
    reduce: the combining op and the axes, which are kept with size 1. join: the concatenation axis.
    view: per axis of the first operand, the result axis that indexes it (or None) and the step;
    the remaining operands are the start indices. matmul: none; leading axes broadcast.
    split, merge: the slice of the shape that is reshaped, in the operand and in the result. A split
    has at most one such axis in its operand, and a merge has exactly one in its result.
    """

    op: str
    operands: tuple["Expr", ...]
    dtype: str
    shape: tuple["Expr", ...]
    payload: Any

    @property
    def is_uniform(self) -> bool:
        """Whether it is a single number for the whole slice."""
        return all(size is ONE for size in self.shape)

    @property
    def is_data_independent(self) -> bool:
        """Whether it is a scalar that depends only on sizes and attributes."""
        return not self.shape and not any(
            value.op == "index" or (value.op == "name" and value.dtype not in (*WEAK_TYPES, "str"))
            for value in sort_expressions([self])
        )

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    __add__ = _make_operator("add")
    __sub__ = _make_operator("sub")
    __mul__ = _make_operator("mul")
    __truediv__ = _make_operator("div")
    __and__ = _make_operator("bitand")
    __or__ = _make_operator("bitor")
    __abs__ = _make_operator("abs")
    __neg__ = _make_operator("neg")
    __lt__ = _make_operator("lt")
    __gt__ = _make_operator("gt")
    __ge__ = _make_operator("ge")
    __radd__ = _make_reflected_operator("add")
    __rmul__ = _make_reflected_operator("mul")
    __rtruediv__ = _make_reflected_operator("div")


Operand = Expr | float
Shape = tuple[Expr, ...]

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


def sort_expressions(roots: Iterable[Expr]) -> list[Expr]:
    """Return `roots` and all their subexpressions, operands first."""
    return sort_topologically(roots, lambda value: value.operands)


def make_expr(
    op: str, operands: Sequence[Expr], dtype: str, shape: Shape, payload: Any = None
) -> Expr:
    key = op, tuple(operands), dtype, shape, repr(payload)  # repr separates 0.0 from -0.0.
    return _interned.setdefault(key, Expr(op, tuple(operands), dtype, shape, payload))


def make_variable(name: str, dtype: str, shape: Shape = ()) -> Expr:
    return make_expr("name", (), dtype, shape, name)


def make_literal(number: Any, dtype: str | None = None) -> Expr:
    """Without a `dtype`, a Python number is weak and a NumPy one keeps its own."""
    if isinstance(number, np.generic | np.ndarray):
        dtype, number = dtype or number.dtype.name, number.item()
    if dtype == "float32":
        number = float(str(np.float32(number)))  # The shortest decimal form of this float32.
    return make_expr("literal", (), dtype or type(number).__name__, (), number)


ZERO, ONE = make_literal(0), make_literal(1)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The caller must ensure that aligned sizes other than ONE are equal."""
    columns = list(zip_longest(*map(reversed, shapes), fillvalue=ONE))[::-1]
    return tuple(next((size for size in column if size is not ONE), ONE) for column in columns)


def apply_op(op: str, *arguments: Operand) -> Expr:
    """Apply an elementwise operation to arguments that share one dtype or are weakly typed."""
    operands = [x if isinstance(x, Expr) else make_literal(x) for x in arguments]
    first, last = operands[0], operands[-1]
    if op == "add" and first.dtype == "int" and first.op == "sub" and first.operands[1] is last:
        return first.operands[0]  # (a - b) + b is a, so the slices of an axis sum to its size.
    dtypes = [operand.dtype for operand in operands[op == "where" :]]
    weak_type = "float" if "float" in dtypes or op == "div" else "int"
    dtype = next((dtype for dtype in dtypes if dtype not in WEAK_TYPES), weak_type)
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return make_expr(op, operands, "bool" if op in PREDICATE_OPS else dtype, shape)


def make_select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    return apply_op("where", condition, if_true, if_false)


def make_cast(value: Expr, dtype: str) -> Expr:
    if value.dtype == dtype:
        return value
    if dtype == "bool":
        return apply_op("ne", value, 0)
    if value.is_float and dtype in ("int8", "int16", "uint8", "uint16", "uint32"):
        # Out of range, a direct conversion is undefined; this wraps, as NumPy does.
        value = make_cast(value, "int64" if dtype == "uint32" else "int32")
    return make_expr("cast", [value], dtype, value.shape)


def make_reduction(op: str, value: Expr, axes: Iterable[int]) -> Expr:
    """`op` is add, mul, max or min, and `axes` are negative."""
    axes = tuple(sorted(axis for axis in set(axes) if value.shape[axis] is not ONE))
    shape = list(value.shape)
    for axis in axes:
        shape[axis] = ONE
    return make_expr("reduce", [value], value.dtype, tuple(shape), (op, axes)) if axes else value


def count_elements(value: Expr, axes: Iterable[int]) -> Expr:
    """Return the product of the sizes of `axes`."""
    total = ONE
    for size in (value.shape[axis] for axis in axes):
        total = size if total is ONE else total if size is ONE else total * size
    return total


def make_view(value: Expr, shape: Shape, axis_maps: Sequence[tuple[int | None, Expr, int]]) -> Expr:
    """`axis_maps` has, for each axis of `value`, an axis of `shape` or None, a start and a step."""
    payload = tuple((axis, step) for axis, _, step in axis_maps)
    starts = [start for _, start, _ in axis_maps]
    return make_expr("view", [value, *starts], value.dtype, shape, payload)


def make_matrix_product(left: Expr, right: Expr) -> Expr:
    """Both operands have one float dtype, and neither has ONE among its last two sizes."""
    batch_shape = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch_shape, left.shape[-2], right.shape[-1])
    return make_expr("matmul", [left, right], left.dtype, shape)


def drop_axes(value: Expr, axes: Iterable[int]) -> Expr:
    """Remove `axes`, which have size 1."""
    dropped = {axis % len(value.shape) for axis in axes}
    kept = [axis for axis in range(len(value.shape)) if axis not in dropped]
    axis_maps = [(kept.index(a) if a in kept else None, ZERO, 1) for a in range(len(value.shape))]
    return make_view(value, tuple(value.shape[axis] for axis in kept), axis_maps)
