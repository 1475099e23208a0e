"""The code that is inlined into a kernel: loops for tiny constant shapes, or else a call."""

from typing import Any

from llvmlite import ir

from ortlab.compiler.targets.cpu.gemm.arithmetic import ELEMENT_TYPES
from ortlab.compiler.targets.cpu.gemm.builder import BOOL, Builder, Scalar, get_byte_size
from ortlab.compiler.targets.matmul import PARAMETERS, ProductType

_MAX_INLINE_SIZE = 8
_MAX_INLINE_PRODUCTS = 128


def generate_call_site(product: ProductType, routine_symbol: str) -> str:
    """Return a module that defines `product.symbol`, and declares `routine_symbol`."""
    builder = Builder(ir.Module(), product.symbol, PARAMETERS, BOOL)
    args = builder.arguments
    if product.result == product.right and not product.is_packed:
        is_tiny = args.m * args.n * args.k <= _MAX_INLINE_PRODUCTS
        for size in args.m, args.n, args.k:
            is_tiny &= size <= _MAX_INLINE_SIZE
            is_tiny &= builder.call_external("llvm.is.constant.i64", BOOL, size)
        with builder.emit_if(is_tiny):
            _emit_loops(builder, product)
            builder.ret(BOOL(1))
    builder.ret(builder.call_external(routine_symbol, BOOL, *builder.function.args))
    return str(builder.module)


def emit_term(
    builder: Builder, element_type: Any, row: Scalar, column: Scalar, index: Scalar
) -> Any:
    """`a[row, index] * b[index, column]`, in a function of `PARAMETERS`."""
    args = builder.arguments
    a = args.a + row * args.a_row_stride + index * args.a_column_stride
    b = args.b + index * args.b_row_stride + column * args.b_column_stride
    return builder.fmul(*(builder.load_value(address, element_type) for address in (a, b)))


def _emit_loops(builder: Builder, product: ProductType) -> None:
    """LLVM unrolls these. The result is buffered, since `c` may overlap an operand."""
    args, element_type = builder.arguments, ELEMENT_TYPES[product.result]
    buffer = builder.allocate_stack(ir.ArrayType(element_type, _MAX_INLINE_SIZE**2))

    def get_total(row: Scalar, column: Scalar) -> Scalar:
        return buffer + (row * args.n + column) * get_byte_size(element_type)

    with builder.emit_range(args.m) as row:
        with builder.emit_range(args.n) as column:
            builder.store_value(get_total(row, column), element_type(0))
        with builder.emit_range(args.k) as index, builder.emit_range(args.n) as column:
            term = emit_term(builder, element_type, row, column, index)
            total = builder.load_value(get_total(row, column), element_type)
            builder.store_value(get_total(row, column), builder.fadd(total, term))
    with builder.emit_range(args.m) as row, builder.emit_range(args.n) as column:
        address = args.c + row * args.c_row_stride + column * args.c_column_stride
        total = builder.load_value(get_total(row, column), element_type)
        builder.update_memory([(address, total)], args.accumulate)
