"""Emits the loop nests that evaluate array expressions.

Each nest has two versions. In the contiguous one, every array is either contiguous or constant
along the innermost axis. The strided one accepts any strides and any broadcast.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from ortlab.compiler.frontend.python.array_view import ArrayView, allocate_array
from ortlab.compiler.frontend.python.arrays import transposition
from ortlab.compiler.frontend.python.arrays.expressions import (
    ArrayOperand,
    Expression,
    FlatIndex,
    Operation,
)
from ortlab.compiler.frontend.python.emit import INT64, CallSite, offset_pointer


class _DistinctMetadata(ir.MDValue):
    """LLVM identifies a loop or an access group by a `distinct` node, which llvmlite lacks."""

    def __init__(self, module: Any, operands: Sequence[Any] = ()) -> None:
        super().__init__(module, operands, name=str(len(module.metadata)))

    def descr(self, buffer: list[str]) -> None:
        buffer.append("distinct ")
        super().descr(buffer)


def get_loop_order(expression: Expression) -> list[int]:
    """The axes from the outermost loop to the innermost, which has the smallest stride."""
    axes = reversed(expression.axes) if expression.layout == "F" else expression.axes
    return sorted(axes, key=lambda axis: axis not in expression.unit_axes)


class LoopNest:
    """One version of the loops over the shape of `domain`."""

    def __init__(
        self, site: CallSite, domain: Expression, *, is_contiguous: bool, is_fallback: bool = False
    ) -> None:
        """A fallback is unlikely to run, so it stays scalar, which shortens the compile time."""
        self.site, self.builder, self.shape = site, site.builder, domain.shape
        self.order = get_loop_order(domain)
        self._is_contiguous, self._is_fallback = is_contiguous, is_fallback
        self._indices: dict[int, Any] = {}
        self._access_group: Any = None

    @contextmanager
    def iterate_axes(self, axes: Sequence[int]) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                loop = stack.enter_context(cgutils.for_range(self.builder, self.shape[axis]))
                self._indices[axis] = loop.index
            counter = self._indices[axes[-1]] if self.order[-1] in axes else None
            yield
        if counter is not None:
            _, latch = counter.incomings[-1]
            self._annotate_loop(latch.terminator)

    def _annotate_loop(self, branch: Any) -> None:
        module, properties = self.builder.module, []
        if self._is_fallback:
            properties.append(module.add_metadata(["llvm.loop.unroll.disable"]))
            disable = ["llvm.loop.vectorize.enable", cgutils.false_bit]
            properties.append(module.add_metadata(disable))
        elif self._access_group is not None:
            # Otherwise LLVM tests for overlap in each row, and `a[:] = a * b` runs as scalar code.
            name = ir.MetaDataString(module, "llvm.loop.parallel_accesses")
            properties.append(_DistinctMetadata(module, [name, self._access_group]))
        if properties:
            loop_id = _DistinctMetadata(module)
            loop_id.operands = (loop_id, *properties)
            branch.set_metadata("llvm.loop", loop_id)

    def store_elements(self, target: ArrayOperand, source: Expression) -> None:
        """Emit all loops. The iterations of the innermost one must be independent."""
        self._access_group = _DistinctMetadata(self.builder.module)
        with self.iterate_axes(self.order):
            self.store_element(target, (source.dtype, self.emit_element(source)))

    def emit_element(self, expression: Expression) -> Any:
        builder = self.builder
        if isinstance(expression, ArrayOperand):
            load = builder.load(self._emit_pointer(expression))
            self._annotate_access(load, expression)
            return self.site.context.data_model_manager[expression.dtype].from_data(builder, load)
        if isinstance(expression, FlatIndex):
            index = INT64(0)
            for axis in expression.indexed_axes:
                size = expression.shape[axis]
                offset = builder.mul(self._indices[axis], self._emit_step(size, INT64(1)))
                index = builder.add(builder.mul(index, size), offset)
            return index
        assert isinstance(expression, Operation)
        values = [self.emit_element(operand) for operand in expression.operands]
        location_id, builder.location_id = builder.location_id, expression.location_id
        result = expression.compute(*values)
        builder.location_id = location_id
        return result

    def store_element(
        self, target: ArrayOperand, element: Any, skipped_axes: Sequence[int] = ()
    ) -> None:
        """`target` has size 1 on `skipped_axes`, whose loops have ended."""
        self._indices |= dict.fromkeys(skipped_axes, INT64(0))
        value = self.site.cast_value(element, target.dtype)
        data = self.site.context.get_value_as_data(self.builder, target.dtype, value)
        self._annotate_access(self.builder.store(data, self._emit_pointer(target)), target)

    def _annotate_access(self, instruction: Any, operand: ArrayOperand) -> None:
        instruction.align = None if operand.view.type.aligned else 1
        if self._access_group is not None:
            instruction.set_metadata("llvm.access.group", self._access_group)

    def _emit_step(self, size: Any, stride: Any) -> Any:
        """An axis of size 1 is broadcast."""
        return self.builder.select(self.builder.icmp_signed("==", size, INT64(1)), INT64(0), stride)

    def _emit_pointer(self, operand: ArrayOperand) -> Any:
        builder, view, offset = self.builder, operand.view, INT64(0)
        inner_axis = self.order[-1] if self._is_contiguous else None
        for axis in operand.axes:
            if axis != inner_axis:
                step = self._emit_step(view.shape[axis], view.strides[axis])
                offset = builder.add(offset, builder.mul(self._indices[axis], step))
        pointer = offset_pointer(builder, view.data, offset, view.data.type.pointee)
        if inner_axis in operand.varying_axes:
            return builder.gep(pointer, [self._indices[inner_axis]], inbounds=True)
        return pointer


def _has_contiguous_layout(operand: ArrayOperand, axis: int) -> bool:
    return (operand.layout, axis) in (("C", -1), ("F", operand.axes[0]))


def _is_likely_strided(operand: ArrayOperand, axis: int) -> bool:
    """True for a column, a slice with a step or a transpose, and false for a block of a matrix."""
    if axis not in operand.varying_axes or _has_contiguous_layout(operand, axis):
        return False
    is_last = axis == operand.varying_axes[-1]
    return len(operand.shape) == 1 or operand.layout == "F" or not is_last


def _emit_contiguity_test(
    site: CallSite, domain: Expression, arrays: Sequence[ArrayOperand]
) -> Any:
    builder, axis, pairs = site.builder, get_loop_order(domain)[-1], []
    for operand in arrays:
        view = operand.view
        if axis in operand.varying_axes:
            pairs.append((view.shape[axis], domain.shape[axis]))
            if not _has_contiguous_layout(operand, axis):
                itemsize = site.context.get_abi_sizeof(view.data.type.pointee)
                pairs.append((view.strides[axis], INT64(itemsize)))
        elif axis in operand.axes:
            pairs.append((view.shape[axis], INT64(1)))
    conditions = (builder.icmp_signed("==", *pair) for pair in pairs if pair[0] is not pair[1])
    return functools.reduce(builder.and_, conditions, cgutils.true_bit)


def emit_versions(
    site: CallSite,
    domain: Expression,
    arrays: Sequence[ArrayOperand],
    emit_contiguous: Callable[[LoopNest], None],
    emit_strided: Callable[[LoopNest], None] | None = None,
    precondition: Any = cgutils.true_bit,
) -> None:
    """Emit the loops over `domain` that access `arrays`. By default both versions have one body."""
    condition = _emit_contiguity_test(site, domain, arrays)
    if condition is precondition:  # Both are the constant true.
        emit_contiguous(LoopNest(site, domain, is_contiguous=True))
        return
    with site.builder.if_else(site.builder.and_(condition, precondition)) as (contiguous, strided):
        with contiguous:
            emit_contiguous(LoopNest(site, domain, is_contiguous=True))
        with strided:
            axis = get_loop_order(domain)[-1]
            is_fallback = not any(_is_likely_strided(operand, axis) for operand in arrays)
            nest = LoopNest(site, domain, is_contiguous=False, is_fallback=is_fallback)
            (emit_strided or emit_contiguous)(nest)


def store_expression(
    site: CallSite, domain: Expression, target: ArrayOperand, source: Expression
) -> None:
    """Store each element of `source`, without a check of shapes or overlap."""
    arrays = [target, *source.iterate_arrays()]
    emit_versions(site, domain, arrays, lambda nest: nest.store_elements(target, source))


def materialize_expression(site: CallSite, source: Expression, layout: str) -> ArrayOperand:
    """Evaluate `source` into a new array, and release its operands."""
    if isinstance(source, ArrayOperand) and source.layout == layout:
        return source
    target = ArrayOperand(
        allocate_array(site, source.dtype, source.shape, layout), source.unit_axes
    )
    store_expression(site, target, target, source)
    source.release_arrays(site)
    return target


def assign_expression(site: CallSite, target: ArrayOperand, source: Expression) -> None:
    """`target[...] = source`, for compatible shapes. Only an overlap needs a temporary."""
    builder, view = site.builder, target.view
    arrays = [operand for operand in source.iterate_arrays() if operand is not target]
    conditions = (view.is_safe_to_write(operand.view) for operand in arrays)
    is_safe = functools.reduce(builder.and_, conditions, cgutils.true_bit)

    def store_directly(nest: LoopNest) -> None:
        nest.store_elements(target, source)

    def store_through_buffer(nest: LoopNest) -> None:
        slot = cgutils.alloca_once_value(builder, view.value)
        with builder.if_then(builder.not_(is_safe), likely=False):
            builder.store(allocate_array(site, target.dtype, target.shape).value, slot)
        buffer_type = types.Array(target.dtype, view.type.ndim, "A", aligned=view.type.aligned)
        buffer = ArrayOperand(ArrayView(site, buffer_type, builder.load(slot)))
        nest.store_elements(buffer, source)
        with builder.if_then(builder.not_(is_safe), likely=False):
            nest.store_elements(target, buffer)
            buffer.release_arrays(site)

    emit_strided = store_through_buffer if arrays else store_directly
    with ExitStack() as stack:
        if isinstance(source, ArrayOperand):  # `a[i] += b` ends with a store of `a[i]` to itself.
            stack.enter_context(builder.if_then(builder.not_(view.is_identical_to(source.view))))
            if transposition.can_transpose(target.view, source.view):
                stack.enter_context(transposition.try_transposition(site, target.view, source.view))
        emit_versions(site, target, [target, *arrays], store_directly, emit_strided, is_safe)
