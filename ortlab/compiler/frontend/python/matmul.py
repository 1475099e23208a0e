"""`@`, `np.matmul` and `np.dot` of matrices, as calls to the functions of `targets.matmul`.

`arrays.products` emits most calls, so that `out[:] = a @ b` and `out += a @ b` need no temporary.
"""

import inspect
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types, typing

from ortlab.compiler.frontend.python import emit, intrinsics
from ortlab.compiler.frontend.python.array_view import ArrayView
from ortlab.compiler.frontend.python.diagnostics import READ_ONLY_MESSAGE
from ortlab.compiler.frontend.python.emit import INT64, POINTER, CallSite
from ortlab.compiler.frontend.python.intrinsics import FunctionCompiler, IntrinsicType
from ortlab.compiler.packed_matrix import SLICE_MESSAGE, PackedMatrix
from ortlab.compiler.targets.matmul import PANEL_COLUMNS, PRODUCT_TYPES, ProductType


def is_packed_matrix(numba_type: Any) -> bool:
    return getattr(numba_type, "instance_class", None) is PackedMatrix


def _find_product_type(left: Any, right: Any) -> ProductType | None:
    """The microkernel for a vector or matrix times a matrix, if there is one."""
    if not isinstance(left, types.Array) or left.ndim not in (1, 2):
        return None
    if is_packed := is_packed_matrix(right):
        name = "bfloat16" if right[0].dtype == types.uint32 else "float32"
    elif isinstance(right, types.Array) and right.ndim == 2:
        name = str(right.dtype)
    else:
        return None
    key = str(left.dtype), name, is_packed
    return next((p for p in PRODUCT_TYPES if (p.left, p.right, p.is_packed) == key), None)


def can_write_product(left: Any, right: Any, out: Any) -> bool:
    """Whether `emit_product` takes these types, and means `left @ right`."""
    product = _find_product_type(left, right)
    return bool(
        product
        and isinstance(out, types.Array)
        and out.mutable
        and (out.ndim, str(out.dtype)) == (left.ndim, product.result)
        and out.dtype == left.dtype
    )


def write_product(left: Any, right: Any, out: Any) -> Any:
    """`np.matmul(left, right, out)`. `out` has the product's shape, and may overlap an operand."""
    _call_microkernel(left, right, out, False)
    return out


def _compute_product(left: Any, right: Any, dtype: Any) -> Any:
    out = np.empty(left.shape[:-1] + (right.shape[1],), dtype)  # noqa: RUF005
    _call_microkernel(left, right, out, False)
    return out


def _multiply_bytes(left: Any, right: Any, out: Any, dtype: Any) -> Any:
    return _compute_product(left, right, np.int32)


def _multiply_into(left: Any, right: Any, out: Any, dtype: Any) -> Any:
    return write_product(left, right, out)


def _multiply_by_operator(left: Any, right: Any, out: Any, dtype: Any) -> Any:
    return left @ right


def _multiply_as_type(left: Any, right: Any, out: Any, dtype: Any) -> Any:
    return left.astype(dtype) @ right.astype(dtype)


def _multiply_and_copy(left: Any, right: Any, out: Any, dtype: Any) -> Any:
    product = np.matmul(left, right, dtype=dtype)
    if product.shape != out.shape:
        raise ValueError("`out` differs in shape from the matrix product")
    out[:] = product
    return out


def _multiply_operands(left: Any, right: Any) -> Any:
    return _compute_product(left, right, left.dtype)


def _slice_matrix(matrix: Any, index: Any) -> Any:
    start, stop, step = index[1].indices(matrix.shape[1])
    top, bottom, row_step = index[0].indices(matrix.shape[0])
    if step != 1 or row_step != 1 or top or (bottom % 2 and bottom < matrix.shape[0]):
        raise IndexError(SLICE_MESSAGE)
    shape = bottom, max(stop - start, 0)
    return PackedMatrix(matrix.panels, shape, matrix.first_column + start)


def find_overload(function: Any, arguments: Sequence[Any]) -> Any:
    """The function that implements an operator or `np.dot` for these types, or None."""
    if len(arguments) != 2:
        return None
    left, right = arguments
    if function is operator.getitem and is_packed_matrix(left):
        is_slice = [isinstance(item, types.SliceType) for item in emit.get_item_types(right)]
        if is_slice != [True, True]:
            raise errors.TypingError(SLICE_MESSAGE)
        return _slice_matrix
    if function not in ("dot", np.dot, operator.matmul):
        return None
    product = _find_product_type(left, right)
    if is_packed_matrix(left) or (is_packed_matrix(right) and not product):
        raise errors.TypingError("a packed matrix must follow a float32 vector or matrix and `@`")
    return _multiply_operands if product and product.result == product.left else None


class _MatmulType(IntrinsicType):
    """`np.matmul`, with its `out` and `dtype`."""

    _python_signature = inspect.signature(lambda x1, x2, /, out=None, *, dtype=None: None)

    def resolve_call(self, compiler: FunctionCompiler, arguments: Any, keywords: Any) -> Any:
        bound = intrinsics.bind_arguments(self._python_signature, arguments, keywords)
        state = compiler.infer_types(self._select_function(*bound), bound)
        return typing.signature(state.return_type, *bound).replace(pysig=self._python_signature)

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        function = self._select_function(*site.signature.args)
        return compiler.emit_call(site.builder, function, site.arguments)

    def _select_function(self, left: Any, right: Any, out: Any, dtype: Any) -> Any:
        product = _find_product_type(left, right)
        result = getattr(left if dtype == types.none else dtype, "dtype", None)
        has_microkernel = product is not None and product.result == str(result)
        if out != types.none:
            if not isinstance(out, types.Array):
                raise errors.TypingError("`out` of np.matmul must be an array")
            if not out.mutable:
                raise errors.TypingError(READ_ONLY_MESSAGE)
            if has_microkernel and (out.dtype, out.ndim) == (result, left.ndim):
                return _multiply_into
            _check_cast(result, out, "`out`")
            return _multiply_and_copy
        if has_microkernel and result == types.int32:
            return _multiply_bytes
        if has_microkernel or dtype == types.none:
            return _multiply_by_operator
        if is_packed_matrix(right):
            raise errors.TypingError("a product with a packed matrix has the `dtype` float32")
        for operand in left, right:
            _check_cast(getattr(operand, "dtype", None), dtype, "`dtype`")
        return _multiply_as_type


def _check_cast(source: Any, target: Any, parameter: str) -> None:
    if source and not np.can_cast(str(source), str(target.dtype), "same_kind"):
        raise errors.TypingError(
            f"np.matmul cannot cast {source} to {target.dtype} for {parameter}"
        )


class _MicrokernelType(IntrinsicType):
    """`(left, right, out, accumulate)`: checks the shapes, and calls the target's function."""

    def resolve_call(self, compiler: FunctionCompiler, arguments: Any, keywords: Any) -> Any:
        return typing.signature(types.none, *arguments[:3], types.boolean)

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        left, right, out, _ = site.arguments
        shape = check_product_shape(site, left, right)
        for sizes in zip(ArrayView(site, *out).shape, shape, strict=True):
            message = "the output differs in shape from the matrix product"
            site.raise_unless(site.builder.icmp_signed("==", *sizes), ValueError, message)
        emit_product(site)
        return site.context.get_dummy_value()


def check_product_shape(site: CallSite, left: emit.TypedValue, right: emit.TypedValue) -> list[Any]:
    """Emit the check of the inner dimensions, and return the shape of `left @ right`."""
    *rows, k = ArrayView(site, *left).shape
    describe = _describe_packed_matrix if is_packed_matrix(right[0]) else _describe_matrix
    right_k, n = describe(site, right)[0]
    message = "the inner dimensions of a matrix product differ"
    site.raise_unless(site.builder.icmp_signed("==", k, right_k), ValueError, message)
    return [*rows, n]


def emit_product(site: CallSite) -> None:
    """Call the microkernel on `(left, right, out, accumulate)`, whose shapes have been checked."""
    builder, product = site.builder, _find_product_type(*site.signature.args[:2])
    assert product
    (m, k), left = _describe_matrix(site, site.get_argument(0))
    (_, n), out = _describe_matrix(site, site.get_argument(2))
    if product.is_packed:
        _, right, first_column = _describe_packed_matrix(site, site.get_argument(1))
    else:
        (_, right), first_column = _describe_matrix(site, site.get_argument(1)), INT64(0)
    arguments = m, n, k, *left, *right, *out, builder.zext(site.values[3], INT64), first_column
    has_succeeded = emit.call_runtime(builder, product.symbol, ir.IntType(1), *arguments)
    site.raise_unless(has_succeeded, MemoryError, "no memory for a matrix product's buffers")


def _describe_matrix(site: CallSite, array: emit.TypedValue) -> tuple[list[Any], list[Any]]:
    """The shape, and then the address and strides. A vector is a matrix of one row."""
    view = ArrayView(site, *array)
    data = site.builder.bitcast(view.array.data, POINTER)
    return [INT64(1), *view.shape][-2:], [data, *[INT64(0), *view.strides][-2:]]


def _describe_packed_matrix(site: CallSite, matrix: emit.TypedValue) -> tuple[Any, list[Any], Any]:
    """As `_describe_matrix`, for the first panel, and then the first column within that panel."""
    builder = site.builder
    panels, (_, shape), (_, first_column) = emit.unpack_items(builder, *matrix)
    view = ArrayView(site, *panels)
    panel_stride, row_stride, _ = view.strides
    panel_offset = builder.mul(builder.udiv(first_column, INT64(PANEL_COLUMNS)), panel_stride)
    data = emit.offset_pointer(builder, view.array.data, panel_offset, ir.IntType(8))
    column = builder.urem(first_column, INT64(PANEL_COLUMNS))
    return cgutils.unpack_tuple(builder, shape, 2), [data, row_stride, panel_stride], column


_call_microkernel: Any = _MicrokernelType("matrix product")
MATMUL = _MatmulType("np.matmul")
