"""Selects the kernel for a product's shape and strides, and blocks its loops for the caches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ortlab.compiler.targets.cpu.gemm import microkernel, packing, tiling
from ortlab.compiler.targets.cpu.gemm.arithmetic import BLOCK_WORDS, Arithmetic
from ortlab.compiler.targets.cpu.gemm.builder import BOOL, INT8, POINTER, VOID, Builder, Scalar
from ortlab.compiler.targets.cpu.gemm.microkernel import LINE_BYTES
from ortlab.compiler.targets.matmul import PANEL_COLUMNS, PARAMETERS

_POLL_INTERRUPT = "ortlab_poll_interrupt"
_STACK_BYTES = 44 << 10  # Scratch memory beyond this comes from the kernels' heap.
_L1_BYTES = 32 << 10
_FEW_ROWS = 8  # Up to this many rows of `a` do not amortize the packing of `b`.
_STREAM_COUNT = 8  # Rows of an unpacked `b` that are read at a time, for the hardware prefetcher.
_DOT_BLOCK_COLUMNS = 16


@contextmanager
def allocate_scratch(builder: Builder, byte_count: Scalar, stack_bytes: int) -> Iterator[Scalar]:
    """Yield memory that is aligned to a cache line. The function returns false if there is none."""
    address = builder.create_variable(builder.allocate_stack(ir.ArrayType(INT8, stack_bytes)))
    with builder.emit_if(byte_count > stack_bytes):
        address.store(builder.call_external("NRT_Allocate", POINTER, byte_count))
        with builder.emit_if(address.load_scalar().equals(POINTER(None))):
            builder.ret(BOOL(0))
    yield address.load_scalar()
    with builder.emit_if(byte_count > stack_bytes):
        builder.call_external("NRT_Free", VOID, address.load())


def define_blocked_product(module: Any, arithmetic: Arithmetic) -> Any:
    """Define a function of `PARAMETERS`, for a `c` with contiguous rows and no overlap."""
    builder = Builder(module, f"{module.name}.multiply_blocks", PARAMETERS, BOOL)
    args, lane_count, group_size = builder.arguments, arithmetic.lane_count, arithmetic.group_size
    word_bytes, tile_columns = arithmetic.word_bytes, arithmetic.tile_columns
    tile_row_bytes, is_packed = tile_columns * word_bytes, arithmetic.product.is_packed
    # A block of `b` stays in the L2 cache, which is larger on CPUs with AVX-512.
    block_columns = (2048 if arithmetic.vector_bytes == 64 else 768) // word_bytes
    block_depth = Scalar(builder, BLOCK_WORDS * group_size)
    is_direct = Scalar(builder, BOOL(is_packed))  # Whether `b` is read in place.
    if not is_packed and not arithmetic.converts_operands:
        is_small = args.k * args.b_row_stride.maximum(args.b_row_stride * -1) <= _L1_BYTES
        is_direct = (args.m <= _FEW_ROWS) | (is_small & (args.n % lane_count).equals(0))
        is_direct &= args.b_column_stride.equals(word_bytes) & (args.n >= lane_count)
        if not arithmetic.exact:  # These change the order of the additions.
            _emit_dot_product(builder, arithmetic)
            block_depth = (is_direct & ~is_small).select(_STREAM_COUNT, block_depth)
    packed_depth = Scalar(builder, BLOCK_WORDS * group_size)
    # The strides of a line and of a tile of `b`, and the multiple of columns, if it is in place.
    line_stride, direct_tile_stride, direct_multiple = LINE_BYTES, tile_row_bytes, lane_count
    if not is_packed and arithmetic.converts_operands:
        # For a few rows, a converted block stays in the L1 cache, or in registers.
        is_streamed = (args.m <= _FEW_ROWS) & args.b_column_stride.equals(arithmetic.input_bytes)
        packed_depth = is_streamed.select(_STREAM_COUNT * group_size, packed_depth)
        is_direct = is_streamed & (args.m <= tiling.MAX_CONVERTING_ROWS)
        is_direct &= (args.k % group_size).equals(0)
        block_depth = Scalar(builder, 2 * _STREAM_COUNT)
        line_stride, direct_tile_stride, direct_multiple = 0, tile_columns, tile_columns
    direct_columns = is_direct.select(args.n if is_packed else args.n - args.n % direct_multiple, 0)
    # While `b` is streamed, the rows of `c` stay in the L1 cache.
    stream_tiles = Scalar(builder, _L1_BYTES // 2 // tile_row_bytes) // args.m.minimum(4)
    max_width = (block_depth < BLOCK_WORDS).select(stream_tiles * tile_columns, block_columns)

    multiply_block = tiling.define_block_product(module, arithmetic)
    left_bytes = tiling.get_scratch_bytes(arithmetic, args.m)
    left_bytes = tiling.needs_left_packing(builder, arithmetic).select(left_bytes, 0)
    max_words = args.k.divide_up(group_size).minimum(BLOCK_WORDS)
    max_tiles = (args.n - direct_columns).minimum(block_columns).divide_up(tile_columns)
    right_bytes = max_tiles * packing.get_tile_stride(arithmetic, max_words)
    next_column = builder.create_variable(0)
    with (
        allocate_scratch(builder, right_bytes + left_bytes, _STACK_BYTES) as scratch,
        builder.emit_while(lambda: next_column.load_scalar() < args.n),
    ):
        column = next_column.load_scalar()
        is_in_place = column < direct_columns
        width = is_in_place.select(
            (direct_columns - column).minimum(max_width), (args.n - column).minimum(block_columns)
        )
        next_column.store(column + width)
        step = is_in_place.select(block_depth, packed_depth)
        with builder.emit_range(args.k.maximum(1), step) as start:
            builder.call_external(_POLL_INTERRUPT, VOID)
            depth = (args.k - start).minimum(step)
            word_count = depth.divide_up(group_size)
            if is_packed:
                b = args.b + column // PANEL_COLUMNS * args.b_column_stride
                row_offset = start // group_size * args.b_row_stride
                column_step = width // PANEL_COLUMNS * args.b_column_stride - row_offset
                next_offset = (start + step < args.k).select(
                    word_count * args.b_row_stride, (column + width < args.n).select(column_step, 0)
                )
                right = [b + row_offset, args.b_row_stride, args.b_column_stride, 0, next_offset]
            else:
                b = args.b + column * args.b_column_stride + start * args.b_row_stride
                with builder.emit_if(~is_in_place):
                    name = f"{module.name}.pack_right"
                    pack_right = packing.define_right_packer(module, name, arithmetic)
                    strides = args.b_row_stride, args.b_column_stride
                    builder.call_function(pack_right, depth, width, b, *strides, scratch)
                tile_stride = packing.get_tile_stride(arithmetic, word_count)
                right = [
                    is_in_place.select(b, scratch),
                    is_in_place.select(args.b_row_stride, tile_row_bytes),
                    is_in_place.select(line_stride, LINE_BYTES),
                    *(is_in_place.select(direct_tile_stride, tile_stride), 0),
                ]
            builder.call_function(
                multiply_block,
                *(args.m, width, depth, args.a + start * args.a_column_stride),
                *(args.a_row_stride, args.a_column_stride, scratch + right_bytes, *right),
                *(args.c + column * word_bytes, args.c_row_stride, args.accumulate | start),
            )
    builder.ret(BOOL(1))
    return builder.function


def _emit_dot_product(builder: Builder, arithmetic: Arithmetic) -> None:
    """Compute the product and return, if it is `a @ b.T` with few rows or columns."""
    args, word_bytes = builder.arguments, arithmetic.word_bytes
    max_rows = 4 if arithmetic.instructions.register_count == 32 else 3
    is_narrow = (args.m <= _FEW_ROWS) | (args.n <= arithmetic.lane_count // 2)
    is_contiguous = args.a_column_stride.equals(word_bytes) & args.b_row_stride.equals(word_bytes)
    with builder.emit_if(is_narrow & is_contiguous & (args.k >= arithmetic.lane_count)):
        kernels = [
            microkernel.define_dot_kernel(builder.module, arithmetic, rows + 1)
            for rows in range(max_rows)
        ]
        builder.call_external(_POLL_INTERRUPT, VOID)
        step = (args.m <= max_rows).select(args.n, _DOT_BLOCK_COLUMNS)
        with (
            builder.emit_range(args.n, step) as column,
            tiling.emit_row_loop(builder, args.m, max_rows) as (row, row_count),
        ):
            builder.call_by_index(
                kernels,
                row_count - 1,
                *((args.n - column).minimum(step), args.k),
                *(args.a + row * args.a_row_stride, args.a_row_stride),
                *(args.b + column * args.b_column_stride, args.b_column_stride),
                args.c + row * args.c_row_stride + column * word_bytes,
                *(args.c_row_stride, args.accumulate),
            )
        builder.ret(BOOL(1))
