"""Multiplies all rows of `a` by one cache block of `b`, a register tile at a time.

A row of tiles normally spans the block. But a packed block may not be in the cache yet, so its
first rows are multiplied by one strip of columns after another, while the next is prefetched.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ortlab.compiler.targets.cpu.gemm import microkernel, packing
from ortlab.compiler.targets.cpu.gemm.arithmetic import BLOCK_WORDS, TILE_ROWS, Arithmetic
from ortlab.compiler.targets.cpu.gemm.builder import BOOL, Builder, Scalar
from ortlab.compiler.targets.cpu.gemm.microkernel import LINE_BYTES, PREFETCH_WORDS
from ortlab.compiler.targets.matmul import PANEL_COLUMNS

_STRIP_ROWS = PREFETCH_WORDS * TILE_ROWS  # The prefetch of a strip is spread over these rows.
_STRIP_WORDS = 64 * BLOCK_WORDS
_MAX_UNPREFETCHED_ROWS = 2 * TILE_ROWS  # For so few, the hardware prefetcher alone is faster.
MAX_CONVERTING_ROWS = 4  # For more rows, one conversion of an 8-bit `b` in memory is faster.

# A `b_line_stride` of 0 marks an 8-bit `b` that is not converted, and has only full tiles.
# `next_block_offset` is the distance from a packed `b` to the block that follows it, or 0.
_BLOCK_PARAMETERS = (
    *("m", "n", "k", "a", "a_row_stride", "a_column_stride", "scratch"),
    *("b", "b_row_stride", "b_line_stride", "b_tile_stride", "next_block_offset"),
    *("c", "c_row_stride", "accumulate"),
)
_ROW_PARAMETERS = (
    *("row_count", "column_count", "word_count", "a", "a_row_stride"),
    *("b", "b_row_stride", "b_line_stride", "b_tile_stride", "c", "c_row_stride", "accumulate"),
    *("next_a", "next_a_row_stride", "prefetch_offset", "prefetch_count"),
)


def get_scratch_bytes(arithmetic: Arithmetic, m: Scalar) -> Scalar:
    """The size of the block product's `scratch`, which holds converted rows of `a`."""
    group_rows = _STRIP_ROWS if arithmetic.product.is_packed else TILE_ROWS
    return m.minimum(group_rows + group_rows // 2) * packing.get_left_stride(arithmetic)


def needs_left_packing(builder: Builder, arithmetic: Arithmetic) -> Scalar:
    is_contiguous = builder.arguments.a_column_stride.equals(arithmetic.word_bytes)
    return ~is_contiguous | BOOL(arithmetic.converts_operands)


def define_block_product(module: Any, arithmetic: Arithmetic) -> Any:
    """Define a function of `_BLOCK_PARAMETERS`, for at most `BLOCK_WORDS` words of `k`."""
    multiply_rows = _define_row_product(module, arithmetic)
    pack_left = packing.define_left_packer(module, arithmetic)
    builder = Builder(module, f"{module.name}.multiply_block", _BLOCK_PARAMETERS)
    builder.function.attributes.add("alwaysinline")
    args, is_packed = builder.arguments, arithmetic.product.is_packed
    word_count = args.k.divide_up(arithmetic.group_size)
    packs_left, left = needs_left_packing(builder, arithmetic), args.scratch + LINE_BYTES
    a_stride = packs_left.select(packing.get_left_stride(arithmetic), args.a_row_stride)
    is_prefetched = (args.m > _MAX_UNPREFETCHED_ROWS) & BOOL(is_packed)
    strip_columns = Scalar(builder, _STRIP_WORDS) // word_count.maximum(1) // 64 * 64
    has_strips = is_prefetched & (strip_columns < args.n)
    row_tile_count = args.m.minimum(_STRIP_ROWS).divide_up(TILE_ROWS)
    prefetch_count = (row_tile_count + (PREFETCH_WORDS - 1)) // row_tile_count

    def select_prefetch(row: Scalar, b_offset: Scalar, is_last: Scalar) -> tuple[Scalar, Scalar]:
        """Each row of tiles prefetches its own share of the rows of the next strip."""
        strip_offset = strip_columns // PANEL_COLUMNS * args.b_line_stride
        offset = is_last.select(args.next_block_offset - b_offset, strip_offset)
        first = row.divide_up(TILE_ROWS) * prefetch_count * word_count.divide_up(PREFETCH_WORDS)
        is_idle = ~is_prefetched | (first >= word_count)
        is_idle |= is_last & args.next_block_offset.equals(0)
        return offset + first * args.b_row_stride, is_idle.select(0, prefetch_count)

    next_row = builder.create_variable(0)
    with builder.emit_while(lambda: next_row.load_scalar() < args.m):
        first_row = next_row.load_scalar()
        uses_strips, remaining = has_strips & first_row.equals(0), args.m - first_row
        size = uses_strips.select(_STRIP_ROWS, TILE_ROWS)
        group_rows = (remaining <= size + size // 2).select(remaining, size)
        next_row.store(first_row + group_rows)
        a = args.a + first_row * args.a_row_stride
        with builder.emit_if(packs_left):
            strides = args.a_row_stride, args.a_column_stride
            builder.call_function(pack_left, group_rows, args.k, a, *strides, left)
        # A group that is converted at once is prefetched during the previous block.
        is_converted = uses_strips & packs_left
        next_a = a + is_converted.select(
            args.k * args.a_column_stride, args.a_row_stride * TILE_ROWS
        )
        a, width = packs_left.select(left, a), uses_strips.select(strip_columns, args.n)
        with (
            builder.emit_range(args.n, width) as column,
            emit_row_loop(builder, group_rows, TILE_ROWS) as (row, row_count),
        ):
            b_offset = column // PANEL_COLUMNS * args.b_line_stride
            prefetch = select_prefetch(first_row + row, b_offset, column + width >= args.n)
            builder.call_function(
                multiply_rows,
                *(row_count, (args.n - column).minimum(width), word_count),
                *(a + row * a_stride, a_stride),
                *(args.b + b_offset, args.b_row_stride, args.b_line_stride, args.b_tile_stride),
                args.c + (first_row + row) * args.c_row_stride + column * arithmetic.word_bytes,
                *(args.c_row_stride, args.accumulate, next_a + row * args.a_row_stride),
                args.a_row_stride,
                *(prefetch if is_packed else (0, 0)),
            )
    builder.ret_void()
    return builder.function


@contextmanager
def emit_row_loop(builder: Builder, m: Scalar, max_rows: int) -> Iterator[tuple[Scalar, Scalar]]:
    """Yield the first row and the row count of each tile. The last two share their rows evenly."""
    next_row = builder.create_variable(0)
    with builder.emit_while(lambda: next_row.load_scalar() < m):
        row = next_row.load_scalar()
        remaining = m - row
        count = (remaining <= max_rows).select(remaining, remaining.divide_up(2).minimum(max_rows))
        next_row.store(row + count)
        yield row, count


def _define_row_product(module: Any, arithmetic: Arithmetic) -> Any:
    """Define a function that calls the microkernel for a row's full tiles, then for the rest."""
    tile_vectors, tile_columns = arithmetic.tile_vectors, arithmetic.tile_columns
    kernels = [
        microkernel.define_tile_kernel(module, arithmetic, rows + 1, vectors + 1)
        for rows in range(TILE_ROWS)
        for vectors in range(tile_vectors)
    ]
    builder = Builder(module, f"{module.name}.multiply_rows", _ROW_PARAMETERS)
    builder.function.attributes.add("alwaysinline")
    args, lane_count = builder.arguments, arithmetic.lane_count
    tile_count, remainder = args.column_count // tile_columns, args.column_count % tile_columns

    def call_kernel(first_tile: Scalar, count: Any, width: Scalar, indices: slice) -> None:
        index = (args.row_count - 1) * tile_vectors + (width - 1) // lane_count
        builder.call_by_index(
            kernels[indices],
            index // (indices.step or 1),
            *(count, (width - 1) % lane_count + 1, args.word_count, args.a, args.a_row_stride),
            microkernel.get_tile_address(arithmetic, args, first_tile),
            *(args.b_row_stride, args.b_line_stride, args.b_tile_stride),
            args.c + first_tile * (tile_columns * arithmetic.word_bytes),
            *(args.c_row_stride, args.accumulate, args.next_a, args.next_a_row_stride),
            *(args.prefetch_offset, args.prefetch_count),
        )

    if arithmetic.converts_operands and not arithmetic.product.is_packed:
        with builder.emit_if(args.b_line_stride.equals(0)):
            converting_kernels = [
                microkernel.define_tile_kernel(
                    module, arithmetic, rows + 1, tile_vectors, converts_right=True
                )
                for rows in range(MAX_CONVERTING_ROWS)
            ]
            tile_arguments = tile_count, lane_count, *builder.function.args[2:]
            builder.call_by_index(converting_kernels, args.row_count - 1, *tile_arguments)
            builder.ret_void()
    with builder.emit_if(tile_count > 0):
        widest = slice(tile_vectors - 1, None, tile_vectors)
        call_kernel(Scalar(builder, 0), tile_count, Scalar(builder, tile_columns), widest)
    with builder.emit_if(remainder > 0):
        call_kernel(tile_count, 1, remainder, slice(None))
    builder.ret_void()
    return builder.function
