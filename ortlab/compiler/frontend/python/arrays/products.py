"""Matrix products as lazy expressions, so that the microkernel can write into their destination."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core import cgutils, types

from ortlab.compiler.frontend.python import matmul
from ortlab.compiler.frontend.python.array_view import ArrayView, allocate_array
from ortlab.compiler.frontend.python.arrays import expressions, loops
from ortlab.compiler.frontend.python.arrays.expressions import ArrayOperand, Expression
from ortlab.compiler.frontend.python.emit import CallSite, TypedValue


def is_product(left_type: Any, right_type: Any) -> bool:
    """Whether the microkernel computes `left @ right`."""
    return isinstance(left_type, types.Array) and matmul.can_write_product(
        left_type, right_type, types.Array(left_type.dtype, left_type.ndim, "C")
    )


@dataclass(eq=False)
class Product(Expression):
    """`left @ right`. It owns a reference to both, and is never the operand of an expression."""

    left: TypedValue
    right: TypedValue
    location_id: int

    def release_arrays(self, site: CallSite) -> None:
        for operand in self.left, self.right:
            site.context.nrt.decref(site.builder, *operand)

    def can_write(self, target_type: Any) -> bool:
        return matmul.can_write_product(self.left[0], self.right[0], target_type)

    def materialize_result(self, site: CallSite) -> ArrayOperand:
        result = ArrayOperand(allocate_array(site, self.dtype, self.shape), self.unit_axes)
        self._call_microkernel(site, result.view, accumulate=False)
        self.release_arrays(site)
        return result

    def write_result(self, site: CallSite, target: ArrayOperand, *, accumulate: bool) -> None:
        """Assign or add it to `target`, whose shape it broadcasts to, and release the operands."""
        builder = site.builder
        pairs = zip(self.shape, target.shape, strict=True)
        is_equal = functools.reduce(builder.and_, (builder.icmp_signed("==", *p) for p in pairs))
        with builder.if_else(is_equal, likely=True) as (direct, broadcast):
            with direct:
                self._call_microkernel(site, target.view, accumulate=accumulate)
                self.release_arrays(site)
            with broadcast:
                result = self.materialize_result(site)
                source: Expression = result
                if accumulate:
                    source = expressions.make_ufunc_call(site, np.add, self.dtype, [target, result])
                nest = loops.LoopNest(site, target, is_contiguous=False, is_fallback=True)
                nest.store_elements(target, source)
                result.release_arrays(site)

    def _call_microkernel(self, site: CallSite, out: ArrayView, *, accumulate: bool) -> None:
        builder = site.builder
        location_id, builder.location_id = builder.location_id, self.location_id
        flag = types.boolean, cgutils.true_bit if accumulate else cgutils.false_bit
        argument_types, values = zip(
            self.left, self.right, (out.type, out.value), flag, strict=True
        )
        matmul.emit_product(CallSite(site.context, builder, types.none(*argument_types), values))
        builder.location_id = location_id


def make_product(site: CallSite, left: TypedValue, right: TypedValue) -> Product:
    """The product takes over one reference to each operand."""
    shape = matmul.check_product_shape(site, left, right)
    return Product(left[0].dtype, shape, frozenset(), "C", left, right, site.builder.location_id)
