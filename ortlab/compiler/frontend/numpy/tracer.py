"""Proxies for arrays, sizes and attributes, which record NumPy operations as expressions."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NoReturn

import numpy as np

from ortlab.compiler.frontend.numpy import checks, ufuncs
from ortlab.compiler.frontend.numpy.branch_state import BRANCH_STATE
from ortlab.compiler.frontend.numpy.indexing import apply_indices
from ortlab.compiler.ir import expression
from ortlab.compiler.ir.expression import ONE, WEAK_TYPES, Expr, apply_op, make_cast, make_literal
from ortlab.errors import UnsupportedOperationError

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}  # `numpy_functions` registers these.


def make_unsupported(description: str) -> Callable[..., NoReturn]:
    def raise_unsupported(*_: object, **__: object) -> NoReturn:
        raise UnsupportedOperationError(description)

    return raise_unsupported


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """`loops` is whether the signature's `...` axes precede the axes of `value`."""

    # Whether the untraced value would be a Python number, and not a NumPy scalar or array.
    is_python_number = False

    def __init__(self, value: Expr, loops: bool = False, base: "TracedArray | None" = None) -> None:
        self.value, self.loops = value, loops
        self.is_shared = base is not None  # Whether an in-place update would be aliased.
        if base is not None:
            base.is_shared = True

    __setitem__ = make_unsupported("an assignment to part of an array")
    __array__ = make_unsupported("a function that needs the values of an array")
    __len__ = make_unsupported("`len` of a traced array; use .shape[-1]")
    __iter__ = make_unsupported("a Python loop over an array")
    __hash__ = make_unsupported("a lookup by a value, size or attribute")
    __index__ = make_unsupported("a value, size or attribute as a Python number")
    __float__ = __int__ = __index__

    def __repr__(self) -> str:
        return _format_placeholder(self.value)

    def __bool__(self) -> bool:
        if not self.value.is_data_independent:
            raise UnsupportedOperationError("a branch on a value; use np.where")
        return BRANCH_STATE.get().decide_branch(make_cast(self.value, "bool"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if (function := getattr(np, name, None)) not in IMPLEMENTATIONS:
            raise UnsupportedOperationError(f"the array's `.{name}`")
        return functools.partial(IMPLEMENTATIONS[function], self)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.value.dtype)

    @property
    def shape(self) -> Any:
        shape = self.value.shape
        sizes = tuple(x.payload if x.op == "literal" else make_python_number(x) for x in shape)
        return TrailingShape(sizes) if self.loops else sizes

    @property
    def ndim(self) -> int:
        return _reject_loop_sizes() if self.loops else len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> "TracedArray":
        return IMPLEMENTATIONS[np.transpose](self)

    @property
    def mT(self) -> "TracedArray":
        return IMPLEMENTATIONS[np.matrix_transpose](self)

    def normalize_axis(self, axis: Any, added: int = 0) -> int:
        """Return `axis` as a negative index, for a rank that is larger by `added`."""
        axis, rank = operator.index(axis), len(self.value.shape) + added
        if self.loops and not -rank <= axis < 0:
            raise UnsupportedOperationError(f"axis {axis}, which is one of the signature's `...`")
        return np.lib.array_utils.normalize_axis_index(axis, rank) - rank

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function not in IMPLEMENTATIONS:
            raise UnsupportedOperationError(f"np.{function.__name__}")
        return IMPLEMENTATIONS[function](*args, **keywords)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        (out,) = keywords.pop("out", [None])
        if method != "__call__" or keywords:
            feature = f"`{next(iter(keywords))}=`" if method == "__call__" else f"`.{method}`"
            raise UnsupportedOperationError(f"{feature} of np.{ufunc.__name__}")
        if ufunc in IMPLEMENTATIONS:
            result = IMPLEMENTATIONS[ufunc](*arguments)
        else:
            operands = expand_unit_slices(_widen_numpy_integers(arguments))
            values = [operand.value for operand in operands]
            if ufunc is np.power and all(value.dtype == "int" for value in values):
                ufuncs.require_nonnegative_exponent(*values)
            result = wrap_elementwise(operands, ufuncs.lower_ufunc(ufunc, values))
        if out is None:
            return result
        if not isinstance(out, TracedArray) or out.is_shared:
            raise UnsupportedOperationError("a change in place to an input or an aliased array")
        if not np.can_cast(result.dtype, out.dtype, "same_kind"):
            raise UnsupportedOperationError(f"a change in place from {out.dtype} to {result.dtype}")
        dtype = out.value.dtype
        out.value = result.value if dtype in WEAK_TYPES else make_cast(result.value, dtype)
        out.loops = result.loops
        return out

    def __getitem__(self, key: Any) -> "TracedArray":
        items = list(key) if isinstance(key, tuple) else [key]
        ellipses = [position for position, item in enumerate(items) if item is ...]
        if self.loops and ellipses != [0]:
            raise UnsupportedOperationError("an index into the signature's `...`; write x[..., i]")
        implicit_count = len(self.value.shape) - sum(x is not None and x is not ... for x in items)
        if implicit_count < 0:
            raise UnsupportedOperationError("more indices than the signature names axes")
        position = ellipses[0] if ellipses else len(items)
        items[position : position + 1] = [slice(None)] * implicit_count
        view = apply_indices(self.value, list(map(_convert_subscript, items)))
        return TracedArray(view, self.loops, self)


def _wrap_inplace_operator(in_place: Callable[..., Any]) -> Callable[..., Any]:
    """`+=` mutates an array, but rebinds a scalar to a result that may have another dtype."""

    def apply_augmented(x: TracedArray, other: Any) -> Any:
        may_be_a_view = x.is_shared and x.value.dtype not in WEAK_TYPES
        return in_place(x, other) if x.loops or x.value.shape or may_be_a_view else NotImplemented

    return apply_augmented


for _name in vars(np.lib.mixins.NDArrayOperatorsMixin):
    if _name.startswith("__i") and _name != "__invert__":
        setattr(TracedArray, _name, _wrap_inplace_operator(getattr(TracedArray, _name)))


def _wrap_python_operator(name: str, ufunc: Any, is_reflected: bool) -> Callable[..., Any]:
    """An operator on Python numbers gives a Python number, and raises where NumPy only warns."""
    array_method = getattr(TracedArray, name)

    def apply_operator(*arguments: Any) -> Any:
        if not all(map(is_python_number, arguments)):
            return array_method(*arguments)
        values = [as_traced(argument).value for argument in arguments][:: -1 if is_reflected else 1]
        if ufunc in (np.divide, np.floor_divide, np.remainder):
            checks.require_nonzero(values[1], ZeroDivisionError("division by zero"))
        if ufunc in (np.left_shift, np.right_shift):
            checks.require_nonnegative(values[1], ValueError("negative shift count"))
        result = ufuncs.lower_ufunc(ufunc, values)
        if ufunc is np.power and result.is_float:
            checks.require_finite_result(result, values, "**")
        return make_python_number(result)

    return apply_operator


_OPERATOR_UFUNCS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power,
    "lshift": np.left_shift, "rshift": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal,
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
for _operator, _ufunc in _OPERATOR_UFUNCS.items():
    for _name, _is_reflected in ((f"__{_operator}__", False), (f"__r{_operator}__", True)):
        if _name in vars(np.lib.mixins.NDArrayOperatorsMixin):
            setattr(TracedArray, _name, _wrap_python_operator(_name, _ufunc, _is_reflected))


def make_python_number(value: Expr) -> TracedArray:
    number = TracedArray(value)
    number.is_python_number = True
    return number


def is_python_number(argument: Any) -> bool:
    if isinstance(argument, TracedArray):
        return argument.is_python_number
    return type(argument) in (bool, int, float)


def _widen_numpy_integers(arguments: Sequence[Any]) -> list[TracedArray]:
    """An integer such as `np.abs(k)` is an int64, so it widens the other integer operand."""
    operands = list(map(as_traced, arguments))
    are_weak = all(operand.value.dtype in ("int", "bool") for operand in operands)
    if are_weak or any(operand.value.is_float for operand in operands):
        return operands
    for index, operand in enumerate(operands):
        if operand.value.dtype == "int" and not operand.is_python_number:
            operands[index] = TracedArray(make_cast(operand.value, "int64"), operand.loops)
    return operands


_reject_loop_sizes = make_unsupported("the sizes of the signature's `...`; use .shape[-1]")


class LoopSizes:
    """Stands for all the sizes of `...` in an unpacked shape. Only `reshape` accepts it."""

    __index__ = __float__ = __bool__ = __eq__ = __array__ = __repr__ = _reject_loop_sizes
    __add__ = __radd__ = __mul__ = __rmul__ = __lt__ = __gt__ = _reject_loop_sizes


class TrailingShape:
    """The shape of an array with loop dimensions. Only its trailing sizes are accessible."""

    def __init__(self, sizes: tuple[Any, ...]) -> None:
        self._sizes = sizes

    __bool__ = __eq__ = __array__ = _reject_loop_sizes

    def __iter__(self) -> Iterator[Any]:
        return iter((LoopSizes(), *self._sizes))

    def __add__(self, sizes: tuple[Any, ...]) -> "TrailingShape":
        return TrailingShape(self._sizes + sizes)

    def __getitem__(self, key: Any) -> Any:
        if key in [slice(stop) for stop in range(-len(self._sizes), 0)]:
            return TrailingShape(self._sizes[key])
        first = key.start if isinstance(key, slice) else key
        if first is None or not -len(self._sizes) <= first < 0:
            _reject_loop_sizes()
        return self._sizes[key]


class TracedString:
    """A string attribute, which can only be compared."""

    def __init__(self, name: str) -> None:
        self._value = expression.make_variable(name, "str")

    __hash__ = make_unsupported("a lookup by a string attribute; compare it with ==")

    def __repr__(self) -> str:
        return _format_placeholder(self._value)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedOperationError(f"`.{name}` of a string attribute")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str | TracedString):
            return False
        other_value = other._value if isinstance(other, TracedString) else make_literal(other)
        return BRANCH_STATE.get().decide_branch(apply_op("eq", self._value, other_value))

    def __bool__(self) -> bool:
        return self != ""


class OpaqueAttribute:
    """A proxy for an attribute that cannot be symbolic. Any use of it raises."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return _format_placeholder(expression.make_variable(self._name, "str"))

    def __getattr__(self, *_: object, **__: object) -> Any:
        raise UnsupportedOperationError(f"a use of the non-scalar attribute `{self._name}`")

    __iter__ = __len__ = __getitem__ = __bool__ = __eq__ = __array__ = __getattr__


def as_traced(argument: Any) -> TracedArray:
    if isinstance(argument, TracedArray):
        return argument
    if type(argument) in (bool, int, float):
        return make_python_number(make_literal(argument))
    array = np.asarray(argument)
    if array.ndim or array.dtype.kind not in "biuf":
        array_type = f"{array.dtype}{list(array.shape)}"
        raise UnsupportedOperationError(f"a constant of {array_type}; make it an input")
    return TracedArray(make_literal(array.astype("f4") if array.dtype == np.float16 else array))


def wrap_elementwise(operands: Sequence[TracedArray], value: Expr) -> TracedArray:
    """Wrap `value`, an elementwise result, and check that its `operands` broadcast."""
    shapes = [operand.value.shape for operand in operands]
    rank = max(map(len, shapes))
    if any(operand.loops and len(operand.value.shape) < rank for operand in operands):
        hint = "is keepdims=True missing?"
        raise UnsupportedOperationError(f"a broadcast of named axes against `...`; {hint}")
    for column in zip_longest(*map(reversed, shapes), fillvalue=ONE):
        BRANCH_STATE.get().require_equal(*[size for size in column if size is not ONE] or [ONE])
    return TracedArray(value, any(operand.loops for operand in operands))


def expand_unit_slices(arguments: Sequence[Any]) -> list[TracedArray]:
    """Broadcast each slice such as [:1] to the size of the other operands.

    Its size cannot be ONE, because the slice of an empty axis is empty.
    """
    operands, unit_sizes = list(map(as_traced, arguments)), BRANCH_STATE.get().unit_slices
    shapes = [operand.value.shape for operand in operands]
    full_shape = expression.broadcast_shapes(
        *(tuple(ONE if size in unit_sizes else size for size in shape) for shape in shapes)
    )
    for index, shape in enumerate(shapes):
        pairs = zip(shape, full_shape[len(full_shape) - len(shape) :], strict=True)
        target = tuple(new if old in unit_sizes and new is not ONE else old for old, new in pairs)
        if target != shape:
            axes = [axis if target[axis] is size else None for axis, size in enumerate(shape)]
            axis_maps = [(axis, expression.ZERO, 1) for axis in axes]
            value = expression.make_view(operands[index].value, target, axis_maps)
            operands[index] = TracedArray(value, operands[index].loops)
    return operands


def _convert_index(argument: Any) -> Expr:
    if isinstance(argument, int | np.integer) and not isinstance(argument, bool):
        return make_literal(int(argument))
    if isinstance(argument, TracedArray) and argument.value.dtype == "int":
        return argument.value
    raise UnsupportedOperationError("an index that is read from an array")


def _convert_subscript(item: Any) -> Expr | slice | None:
    if isinstance(item, slice):
        start, stop = (None if x is None else _convert_index(x) for x in (item.start, item.stop))
        return slice(start, stop, item.step)
    return None if item is None else _convert_index(item)


def _format_placeholder(value: Expr) -> str:
    """Return a placeholder that is valid in an error message, but must not affect a result."""
    if value.is_data_independent and (state := BRANCH_STATE.get(None)):
        state.has_formatted_symbol = True
    return "..."
