"""The function that kernels call. It buffers a result that the blocked loops cannot write."""

from typing import Any

from llvmlite import ir

from ortlab.compiler.targets.cpu.gemm.arithmetic import BLOCK_WORDS, Arithmetic
from ortlab.compiler.targets.cpu.gemm.blocking import allocate_scratch, define_blocked_product
from ortlab.compiler.targets.cpu.gemm.builder import BOOL, DOUBLE, FLOAT, INT64, Builder, Scalar
from ortlab.compiler.targets.cpu.gemm.call_site import emit_term
from ortlab.compiler.targets.cpu.gemm.partitioning import define_partitioned_product
from ortlab.compiler.targets.matmul import PANEL_COLUMNS, PARAMETERS

# A longer float32 sum is split into chunks, whose results are added in float64.
_MAX_FLOAT32_TERMS, _CHUNK_TERMS = 4096, 2048
_MAX_SCALAR_PRODUCTS = 64  # Up to this many take less time than selecting a microkernel.
_STACK_BYTES = 4096
_MAX_BUFFER_ELEMENTS = 1 << 56


def generate_routine(symbol: str, arithmetic: Arithmetic) -> str:
    """Return an unoptimized module that defines `symbol`, a function of `PARAMETERS`."""
    module = ir.Module(symbol)
    serial = define_blocked_product(module, arithmetic)
    blocked = define_partitioned_product(module, arithmetic, serial)
    buffered = _define_buffered_product(module, arithmetic, blocked)
    for function in module.functions:
        if function.blocks:
            function.linkage = "internal"
    builder = Builder(module, symbol, PARAMETERS, BOOL)
    args, word_bytes = builder.arguments, arithmetic.word_bytes
    with builder.emit_if(args.m.equals(0) | args.n.equals(0)):
        builder.ret(BOOL(1))
    b_shape = args.k, args.n
    if arithmetic.product.is_packed:  # The extra row covers the columns of the last panel.
        b_shape = args.k.divide_up(arithmetic.group_size) + 1, args.n.divide_up(PANEL_COLUMNS)
    c_low, c_high = _compute_extent(builder, "c", (args.m, args.n), word_bytes)
    is_direct = args.c_column_stride.equals(word_bytes) | args.n.equals(1)
    for name, shape in ("a", (args.m, args.k)), ("b", b_shape):
        low, high = _compute_extent(builder, name, shape, arithmetic.input_bytes)
        is_direct &= (high <= c_low) | (c_high <= low)
    is_direct &= args.k <= _get_chunk_size(arithmetic, args.k)
    is_direct &= args.b_first_column.equals(0)
    if not arithmetic.product.is_packed and not arithmetic.converts_operands:
        with builder.emit_if(is_direct & (args.m * args.n * args.k <= _MAX_SCALAR_PRODUCTS)):
            _emit_scalar_product(builder, arithmetic.word_type)
            builder.ret(BOOL(1))
    for condition, callee in (is_direct, blocked), (~is_direct, buffered):
        with builder.emit_if(condition):
            builder.ret(builder.call(callee, builder.function.args))
    builder.unreachable()
    for function in module.functions:
        if function.blocks and "alwaysinline" not in function.attributes:
            function.attributes.add("noinline")
    return str(module)


def _emit_scalar_product(builder: Builder, element_type: Any) -> None:
    args = builder.arguments
    with builder.emit_range(args.m) as row, builder.emit_range(args.n) as column:
        total = builder.create_variable(element_type(0))
        with builder.emit_range(args.k) as index:
            total.store(
                builder.fadd(total.load(), emit_term(builder, element_type, row, column, index))
            )
        address = args.c + row * args.c_row_stride + column * args.c_column_stride
        builder.update_memory([(address, total.load())], args.accumulate)


def _get_chunk_size(arithmetic: Arithmetic, k: Scalar) -> Scalar:
    if arithmetic.exact:
        return Scalar(k.builder, BLOCK_WORDS)
    is_long = (k > _MAX_FLOAT32_TERMS) & BOOL(arithmetic.word_type == FLOAT)
    return is_long.select(_CHUNK_TERMS, k.maximum(1))


def _compute_extent(
    builder: Builder, name: str, shape: tuple[Scalar, Scalar], element_bytes: int
) -> tuple[Scalar, Scalar]:
    """The half-open range of addresses that contains the matrix parameter `name`."""
    arguments = vars(builder.arguments)
    low = Scalar(builder, builder.ptrtoint(arguments[name].llvm_value, INT64))
    high = low + element_bytes
    for size, axis in zip(shape, ("row", "column"), strict=True):
        span = (size - 1) * arguments[f"{name}_{axis}_stride"]
        low, high = low + span.minimum(0), high + span.maximum(0)
    return low, high


def _define_buffered_product(module: Any, arithmetic: Arithmetic, blocked: Any) -> Any:
    builder = Builder(module, f"{module.name}.multiply_buffered", PARAMETERS, BOOL)
    args, word_type, word_bytes = builder.arguments, arithmetic.word_type, arithmetic.word_bytes
    total_type = DOUBLE if word_type == FLOAT else word_type
    width = args.b_first_column + args.n
    element_count, chunk_size = args.m * width, _get_chunk_size(arithmetic, args.k)
    byte_count = element_count.minimum(_MAX_BUFFER_ELEMENTS) * (8 + word_bytes)
    has_succeeded = builder.create_variable(BOOL(1))
    with allocate_scratch(builder, byte_count, _STACK_BYTES) as totals:
        chunk = totals + element_count * 8
        with builder.emit_range(args.k.maximum(1), chunk_size) as start:
            b_row = start // arithmetic.group_size if arithmetic.product.is_packed else start
            status = builder.call_function(
                blocked,
                *(args.m, width, (args.k - start).minimum(chunk_size)),
                *(args.a + start * args.a_column_stride, args.a_row_stride, args.a_column_stride),
                *(args.b + b_row * args.b_row_stride, args.b_row_stride, args.b_column_stride),
                *(chunk, width * word_bytes, word_bytes, 0, 0),
            )
            has_succeeded.store(has_succeeded.load_scalar() & status)
            with builder.emit_range(element_count) as index:
                value = builder.load_value(chunk + index * word_bytes, word_type)
                update = totals + index * 8, builder.fpext(value, total_type)
                builder.update_memory([update], start)
        with builder.emit_range(args.m) as row, builder.emit_range(args.n) as column:
            index = row * width + args.b_first_column + column
            total = builder.load_value(totals + index * 8, total_type)
            address = args.c + row * args.c_row_stride + column * args.c_column_stride
            builder.update_memory([(address, builder.fptrunc(total, word_type))], args.accumulate)
    builder.ret(has_succeeded.load())
    return builder.function
