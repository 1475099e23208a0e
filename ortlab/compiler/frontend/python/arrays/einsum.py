"""`np.einsum` of two operands: a matrix product if it is one, and otherwise a fused reduction."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.core import errors, types
from numba.np.numpy_support import as_dtype, from_dtype

from ortlab.compiler.frontend.python.array_view import ArrayView, is_real_array
from ortlab.compiler.frontend.python.arrays import expressions, products
from ortlab.compiler.frontend.python.arrays.expressions import ArrayOperand, Expression
from ortlab.compiler.frontend.python.arrays.reductions import Reduction
from ortlab.compiler.frontend.python.emit import INT64, CallSite


class Einsum(NamedTuple):
    """`inputs` and `output` have one letter for each axis."""

    inputs: tuple[str, str]
    output: str
    dtype: Any

    @property
    def return_type(self) -> Any:
        return types.Array(self.dtype, len(self.output), "C") if self.output else self.dtype


def parse_einsum(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Einsum:
    """Check the argument types of a call."""
    text = getattr(arguments[0], "literal_value", None) if arguments else None
    pattern = r"([a-zA-Z]+),([a-zA-Z]+)(?:->([a-zA-Z]*))?"
    match = re.fullmatch(pattern, text.replace(" ", "")) if isinstance(text, str) else None
    if not match or keywords or len(arguments) != 3 or not all(map(is_real_array, arguments[1:])):
        example = 'np.einsum("ij,kj->ik", a, b)'
        raise errors.TypingError(
            f"np.einsum takes constant letters and two arrays, as in {example}"
        )
    left, right, output = match.groups()
    labels = left + right
    if output is None:
        output = "".join(sorted(label for label in labels if labels.count(label) == 1))
    if len(set(output) & set(labels)) != len(output):
        raise errors.TypingError(f"each letter of `{output}` must be unique, and in an operand")
    for subscripts, array in zip((left, right), arguments[1:], strict=True):
        if len(subscripts) != array.ndim:
            raise errors.TypingError(f"`{subscripts}` does not index a {array.ndim}-d array")
    dtype = from_dtype(np.result_type(*(as_dtype(array.dtype) for array in arguments[1:])))
    return Einsum((left, right), output, dtype)


def _align_axes(site: CallSite, view: ArrayView, subscripts: str, labels: str) -> ArrayOperand:
    """A view with one axis for each of `labels`. A repeated subscript selects a diagonal."""
    builder, shape, strides = site.builder, [], []
    for label in labels:
        axes = [axis for axis, subscript in enumerate(subscripts) if subscript == label]
        size, *others = [view.shape[axis] for axis in axes] or [INT64(1)]
        for other in others:
            message = f"the axes `{label}` of one operand of np.einsum differ in size"
            site.raise_unless(builder.icmp_signed("==", size, other), ValueError, message)
        shape.append(size)
        strides.append(functools.reduce(builder.add, (view.strides[a] for a in axes), INT64(0)))
    absent = (axis for axis, label in enumerate(labels, -len(labels)) if label not in subscripts)
    return ArrayOperand(view.make_alias(shape, strides), frozenset(absent))


def build_einsum(site: CallSite, einsum: Einsum, views: Sequence[ArrayView]) -> Expression:
    """The result takes over the reference to each of `views`."""
    operands, output = list(zip(views, einsum.inputs, strict=True)), einsum.output
    summed = "".join(
        label for label in dict.fromkeys("".join(einsum.inputs)) if label not in output
    )
    if len(output) == 2 and len(summed) == 1:
        orders = output[0] + summed, summed + output[1]
        for ordered in operands, operands[::-1]:
            is_product = [sorted(pair[1]) for pair in ordered] == list(map(sorted, orders))
            if is_product and products.is_product(*(view.type for view, _ in ordered)):
                return _build_product(site, ordered, orders)
    # The innermost loop runs along the last axis of the operand of higher rank.
    inner_label = max(reversed(einsum.inputs), key=len)[-1]
    if inner_label in summed:
        labels = output + summed.replace(inner_label, "") + inner_label
    else:
        labels = output[:-1] + summed + output[-1]
    aligned = [_align_axes(site, *operand, labels) for operand in operands]
    terms = expressions.make_ufunc_call(site, np.multiply, einsum.dtype, aligned)
    if not summed:
        return terms
    total_dtype = einsum.dtype if isinstance(einsum.dtype, types.Float) else types.int64
    axes = [labels.index(label) - len(labels) for label in summed]
    totals = Reduction(site, "sum", total_dtype, keepdims=False).reduce_axes(terms, axes)
    terms.release_arrays(site)
    is_final = totals.dtype == einsum.dtype
    return totals if is_final else expressions.make_cast(site, totals, einsum.dtype)


def _build_product(
    site: CallSite, operands: Sequence[tuple[ArrayView, str]], orders: Sequence[str]
) -> Expression:
    pairs = zip(operands, orders, strict=True)
    left, right = (_align_axes(site, *operand, order) for operand, order in pairs)
    builder = site.builder
    # Unlike `@`, np.einsum broadcasts a summed axis of size 1.
    is_unit = [builder.icmp_signed("==", n, INT64(1)) for n in (left.shape[1], right.shape[0])]
    row_length = builder.select(is_unit[0], right.shape[0], left.shape[1])
    column_length = builder.select(is_unit[1], left.shape[1], right.shape[0])
    left_step = builder.select(is_unit[0], INT64(0), left.view.strides[1])
    right_step = builder.select(is_unit[1], INT64(0), right.view.strides[0])
    a = left.view.make_alias([left.shape[0], row_length], [left.view.strides[0], left_step])
    b = right.view.make_alias([column_length, right.shape[1]], [right_step, right.view.strides[1]])
    return products.make_product(site, (a.type, a.value), (b.type, b.value))
