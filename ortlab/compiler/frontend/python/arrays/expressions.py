"""Lazy array expressions. Their shapes are checked when they are built, and no element is read.

An axis is a negative index, so that it is the same for all operands of a broadcast.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numba.core import types
from numba.np import npyimpl

from ortlab.compiler.frontend.python.array_view import ArrayView
from ortlab.compiler.frontend.python.emit import INT64, CallSite, TypedValue


@dataclass(eq=False)
class Expression:
    """`unit_axes` are predicted to have size 1. A wrong prediction only selects a slower loop."""

    dtype: Any
    shape: list[Any]
    unit_axes: frozenset[int]
    layout: str

    @property
    def axes(self) -> range:
        return range(-len(self.shape), 0)

    @property
    def varying_axes(self) -> list[int]:
        return [axis for axis in self.axes if axis not in self.unit_axes]

    def iterate_arrays(self) -> Iterator["ArrayOperand"]:
        return iter(())

    def release_arrays(self, site: CallSite) -> None:
        """Drop the reference that each array operand owns."""
        for operand in dict.fromkeys(self.iterate_arrays()):
            site.context.nrt.decref(site.builder, operand.view.type, operand.view.value)


class ArrayOperand(Expression):
    """An array in memory."""

    def __init__(self, view: ArrayView, unit_axes: frozenset[int] = frozenset()) -> None:
        super().__init__(view.type.dtype, view.shape, unit_axes, view.type.layout)
        self.view = view

    def iterate_arrays(self) -> Iterator["ArrayOperand"]:
        yield self


@dataclass(eq=False)
class Operation(Expression):
    """`compute` emits an element from those of `operands`. Its errors have `location_id`."""

    operands: Sequence[Expression]
    compute: Callable[..., Any]
    location_id: int

    def iterate_arrays(self) -> Iterator[ArrayOperand]:
        for operand in self.operands:
            yield from operand.iterate_arrays()


@dataclass(eq=False)
class FlatIndex(Expression):
    """The row-major index of each element within `indexed_axes`."""

    indexed_axes: Sequence[int]


def make_scalar(site: CallSite, scalar: TypedValue) -> Operation:
    dtype, value = types.unliteral(scalar[0]), scalar[1]
    return Operation(dtype, [], frozenset(), "C", [], lambda: value, site.builder.location_id)


def make_operation(
    site: CallSite, dtype: Any, operands: Sequence[Expression], compute: Callable[..., Any]
) -> Operation:
    """Broadcast `operands`, and emit the check of their shapes."""
    builder, shape = site.builder, []
    for axis in range(-max(len(operand.shape) for operand in operands), 0):
        size, *others = (operand.shape[axis] for operand in operands if axis in operand.axes)
        for other in others:
            if other is size:
                continue
            size = builder.select(builder.icmp_signed("==", size, INT64(1)), other, size)
            is_valid = builder.or_(*(builder.icmp_signed("==", other, n) for n in (size, INT64(1))))
            site.raise_unless(is_valid, ValueError, "the operands' shapes do not broadcast")
        shape.append(size)
    varying_axes = {axis for operand in operands for axis in operand.varying_axes}
    unit_axes = frozenset(range(-len(shape), 0)) - varying_axes
    layouts = {operand.layout for operand in operands if len(operand.varying_axes) > 1}
    layout = "F" if layouts == {"F"} else "C"
    return Operation(dtype, shape, unit_axes, layout, operands, compute, builder.location_id)


def make_cast(site: CallSite, source: Expression, dtype: Any) -> Operation:
    return make_operation(
        site, dtype, [source], lambda value: site.cast_value((source.dtype, value), dtype)
    )


def make_ufunc_call(
    site: CallSite, ufunc: Any, dtype: Any, operands: Sequence[Expression]
) -> Operation:
    """The elements are computed by numba's loop for these dtypes, with its guard."""
    signature = dtype(*(operand.dtype for operand in operands))
    kernel = npyimpl._ufunc_db_function(ufunc)(site.context, site.builder, signature)
    return make_operation(site, dtype, operands, kernel.generate)


def make_selection(site: CallSite, dtype: Any, operands: Sequence[Expression]) -> Operation:
    """`np.where(*operands)`."""

    def emit_select(*values: Any) -> Any:
        triples = zip(operands, values, (types.boolean, dtype, dtype), strict=True)
        casts = (site.cast_value((operand.dtype, value), to) for operand, value, to in triples)
        return site.builder.select(*casts)

    return make_operation(site, dtype, operands, emit_select)
