"""Copies between a row-major and a column-major matrix, as calls to the target's transposition."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from ortlab.compiler.frontend.python.array_view import ArrayView
from ortlab.compiler.frontend.python.emit import INT64, POINTER, CallSite, call_runtime
from ortlab.compiler.targets.matmul import TRANSPOSE_SYMBOLS

_MIN_SIZE, _MIN_ELEMENTS = 4, 128  # For a smaller matrix, the kernel's own loops are faster.


def _get_element_bytes(view: ArrayView) -> int:
    return int(view.context.get_abi_sizeof(view.data.type.pointee))


def can_transpose(target: ArrayView, source: ArrayView) -> bool:
    """Whether the types allow `target[:] = source` to be a transposition."""
    return (
        target.type.ndim == source.type.ndim == 2
        and target.type.dtype == source.type.dtype
        and _get_element_bytes(target) in TRANSPOSE_SYMBOLS
        and {target.type.layout, source.type.layout} not in ({"C"}, {"F"})
    )


@contextmanager
def try_transposition(site: CallSite, target: ArrayView, source: ArrayView) -> Iterator[None]:
    """Emit the transposition, if the strides suit it. The `with` block emits the alternative."""
    builder, element_bytes = site.builder, _get_element_bytes(target)
    is_equal = functools.partial(builder.icmp_signed, "==")
    is_row_major = is_equal(target.strides[1], INT64(element_bytes))

    def order_axes(values: list[object]) -> list[object]:
        """The axis along which `target` is contiguous comes first."""
        return [builder.select(is_row_major, *pair) for pair in (values[::-1], values)]

    shape, source_strides, target_strides = map(
        order_axes, (target.shape, source.strides, target.strides)
    )
    conditions = [
        *(is_equal(step, INT64(element_bytes)) for step in (source_strides[1], target_strides[0])),
        *map(is_equal, target.shape, source.shape),
        *(builder.icmp_signed(">=", size, INT64(_MIN_SIZE)) for size in target.shape),
        builder.icmp_signed(">=", builder.mul(*target.shape), INT64(_MIN_ELEMENTS)),
        target.is_disjoint_from(source),
    ]
    with builder.if_else(functools.reduce(builder.and_, conditions)) as (transposed, otherwise):
        with transposed:
            arguments = [
                *shape,
                *(builder.bitcast(source.data, POINTER), source_strides[0]),
                *(builder.bitcast(target.data, POINTER), target_strides[1]),
            ]
            call_runtime(builder, TRANSPOSE_SYMBOLS[element_bytes], None, *arguments)
        with otherwise:
            yield
