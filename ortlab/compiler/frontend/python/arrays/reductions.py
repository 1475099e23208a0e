"""Emits reductions of an array expression along any of its axes."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numba.core import cgutils, types

from ortlab.compiler.frontend.python.array_view import ArrayView, allocate_array
from ortlab.compiler.frontend.python.arrays import expressions, loops
from ortlab.compiler.frontend.python.arrays.expressions import ArrayOperand, Expression, FlatIndex
from ortlab.compiler.frontend.python.emit import INT64, CallSite, call_intrinsic
from ortlab.compiler.targets.base import LIBRARY_SUM_FLAG

_EXTREMUM_NAMES = {"max": "maximum", "min": "minimum"}


@dataclass
class Reduction:
    """`name` is that of the NumPy method, and `dtype` that of its result."""

    site: CallSite
    name: str
    dtype: Any
    keepdims: bool

    def reduce_axes(self, source: Expression, axes: Sequence[int]) -> Expression:
        """The result, which has rank 0 if it is a scalar. `source` is not released."""
        site, builder = self.site, self.site.builder
        if self.name in ("argmax", "argmin"):
            return self._find_extremum_index(source, axes)
        count = functools.reduce(builder.mul, (source.shape[axis] for axis in axes), INT64(1))
        if self.name in _EXTREMUM_NAMES:
            message = f"an empty array has no {_EXTREMUM_NAMES[self.name]}"
            site.raise_unless(cgutils.is_not_null(builder, count), ValueError, message)
        if loops.get_loop_order(source)[-1] in axes:
            total = self._reduce_in_register(source, axes)
        else:
            total = self._reduce_in_memory(source, axes)
        result: Expression = total
        if self.name == "mean":
            divisor = site.cast_value((types.int64, count), total.dtype)
            divide = functools.partial(builder.fdiv, rhs=divisor)
            result = expressions.make_operation(site, total.dtype, [total], divide)
        is_final = result.dtype == self.dtype
        return result if is_final else expressions.make_cast(site, result, self.dtype)

    def reduce_runtime_axes(self, source: Expression, axes: Sequence[Any]) -> Expression:
        """As `reduce_axes` for `axes` that are LLVM values: each possible set gets its loops."""
        site, builder, rank = self.site, self.site.builder, len(source.shape)
        mask = INT64(0)
        for axis in axes:
            index = builder.add(axis, INT64(rank))
            is_valid = builder.icmp_unsigned("<", index, INT64(2 * rank))
            site.raise_unless(is_valid, ValueError, f"`axis` is out of range for a {rank}-d array")
            bit = builder.shl(INT64(1), builder.urem(index, INT64(rank)))
            is_new = cgutils.is_null(builder, builder.and_(mask, bit))
            site.raise_unless(is_new, ValueError, "`axis` has a duplicate")
            mask = builder.or_(mask, bit)
        result_type = types.Array(self.dtype, rank if self.keepdims else rank - len(axes), "C")
        slot_type = result_type if result_type.ndim else self.dtype
        slot = cgutils.alloca_once(builder, site.context.get_value_type(slot_type))
        for candidate in itertools.combinations(source.axes, len(axes)):
            candidate_mask = INT64(sum(1 << (axis + rank) for axis in candidate))
            with builder.if_then(builder.icmp_unsigned("==", mask, candidate_mask)):
                builder.store(evaluate_result(site, self.reduce_axes(source, candidate)), slot)
        if result_type.ndim:
            return ArrayOperand(ArrayView(site, result_type, builder.load(slot)))
        return expressions.make_scalar(site, (self.dtype, builder.load(slot)))

    def _allocate_totals(
        self, source: Expression, axes: Sequence[int], dtype: Any
    ) -> tuple[ArrayOperand, ArrayOperand]:
        """The result array, and a borrowed view of it that has the rank of `source`."""
        site, context, builder = self.site, self.site.context, self.site.builder
        full_shape = [INT64(1) if axis in axes else source.shape[axis] for axis in source.axes]
        unit_axes = source.unit_axes.union(axes)
        kept_axes = [axis for axis in source.axes if self.keepdims or axis not in axes]
        if kept_axes:
            view = allocate_array(site, dtype, [full_shape[axis] for axis in kept_axes])
        else:
            scalar_type = types.Array(dtype, 0, "C")
            data = cgutils.alloca_once(builder, context.get_data_type(dtype))
            view = ArrayView(site, scalar_type, context.make_view(builder, scalar_type, data, []))
        full_type = types.Array(dtype, len(full_shape), "C")
        full = ArrayView(
            site, full_type, context.make_view(builder, full_type, view.data, full_shape)
        )
        full.shape = full_shape  # Identical values need no comparison at run time.
        kept_units = (i for i, axis in enumerate(kept_axes, -len(kept_axes)) if axis in unit_axes)
        return ArrayOperand(view, frozenset(kept_units)), ArrayOperand(full, unit_axes)

    def _get_identity(self, dtype: Any) -> Any:
        identity: Any = 0
        if self.name in _EXTREMUM_NAMES:
            limits = (0, 1) if dtype == types.boolean else (-math.inf, math.inf)
            limits = (dtype.minval, dtype.maxval) if isinstance(dtype, types.Integer) else limits
            identity = limits[self.name == "min"]
        return self.site.context.get_value_type(dtype)(identity)

    def _emit_combination(self, dtype: Any, total: Any, term: Any) -> Any:
        builder, is_float = self.site.builder, isinstance(dtype, types.Float)
        if self.name not in _EXTREMUM_NAMES:
            add_floats = functools.partial(builder.fadd, flags=[LIBRARY_SUM_FLAG])
            return (add_floats if is_float else builder.add)(total, term)
        prefix = "s" if getattr(dtype, "signed", False) else "u"
        intrinsic = _EXTREMUM_NAMES[self.name] if is_float else prefix + self.name
        return call_intrinsic(builder, f"llvm.{intrinsic}", total, term)

    def _reduce_in_register(self, source: Expression, axes: Sequence[int]) -> ArrayOperand:
        """The innermost axis is reduced. The `summation` pass keeps a float32 sum accurate."""
        site, builder = self.site, self.site.builder
        dtype = source.dtype if self.name in _EXTREMUM_NAMES else self.dtype
        result, totals = self._allocate_totals(source, axes, dtype)
        terms = expressions.make_cast(site, source, dtype)

        def emit_loops(nest: loops.LoopNest) -> None:
            with nest.iterate_axes([axis for axis in nest.order if axis not in axes]):
                total = cgutils.alloca_once_value(builder, self._get_identity(dtype))
                with nest.iterate_axes([axis for axis in nest.order if axis in axes]):
                    term = nest.emit_element(terms)
                    builder.store(self._emit_combination(dtype, builder.load(total), term), total)
                nest.store_element(totals, (dtype, builder.load(total)), skipped_axes=axes)

        loops.emit_versions(site, source, list(source.iterate_arrays()), emit_loops)
        return result

    def _reduce_in_memory(self, source: Expression, axes: Sequence[int]) -> ArrayOperand:
        """The innermost axis is kept, so each row is combined with a row of totals."""
        site = self.site
        dtype = source.dtype if self.name in _EXTREMUM_NAMES else self.dtype
        if self.name not in _EXTREMUM_NAMES and dtype == types.float32:
            dtype = types.float64  # `summation` cannot widen a sum that is in memory.
        result, totals = self._allocate_totals(source, axes, dtype)
        identity = expressions.make_scalar(site, (dtype, self._get_identity(dtype)))
        loops.store_expression(site, result, result, identity)
        operands = [totals, expressions.make_cast(site, source, dtype)]
        combine = functools.partial(self._emit_combination, dtype)
        update = expressions.make_operation(site, dtype, operands, combine)
        loops.store_expression(site, source, totals, update)
        return result

    def _find_extremum_index(self, source: Expression, axes: Sequence[int]) -> Expression:
        """The least index of the extremum or a NaN: a loop that tracks both does not vectorize."""
        site, builder = self.site, self.site.builder
        extremum_reduction = Reduction(site, self.name.removeprefix("arg"), source.dtype, True)
        extremum = extremum_reduction.reduce_axes(source, axes)

        def emit_candidate(element: Any, best: Any, index: Any) -> Any:
            if isinstance(source.dtype, types.Float):
                is_nan = builder.fcmp_unordered("uno", element, element)
                is_match = builder.or_(builder.fcmp_ordered("==", element, best), is_nan)
            else:
                is_match = builder.icmp_unsigned("==", element, best)
            return builder.select(is_match, index, INT64(types.int64.maxval))

        indices = FlatIndex(types.int64, source.shape, source.unit_axes, source.layout, axes)
        operands = [source, extremum, indices]
        candidates = expressions.make_operation(site, types.int64, operands, emit_candidate)
        result = Reduction(site, "min", types.int64, self.keepdims).reduce_axes(candidates, axes)
        extremum.release_arrays(site)
        return result


def evaluate_result(site: CallSite, result: Expression, layout: str = "C") -> Any:
    """The LLVM value of `result`: a new array, or a scalar if it has rank 0."""
    if result.shape:
        return loops.materialize_expression(site, result, layout).view.value
    return loops.LoopNest(site, result, is_contiguous=False).emit_element(result)
