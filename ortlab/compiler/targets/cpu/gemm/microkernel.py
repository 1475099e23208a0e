"""The register-tiled inner loops."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ortlab.compiler.targets.cpu.gemm.arithmetic import TILE_ROWS, Arithmetic, add_adjacent_lanes
from ortlab.compiler.targets.cpu.gemm.builder import Builder, Scalar, Variable

LINE_BYTES = 64  # A row of a tile of `b` consists of lines, `b_line_stride` bytes apart.
DOT_COLUMNS = 4
PREFETCH_WORDS = 16  # The interval between prefetches in the inner loop.
_MIN_PREFETCH_DISTANCE = 64  # In words. A shorter loop does not repay the prefetch of `c`.

_TILE_PARAMETERS = (
    *("tile_count", "last_lane_count", "word_count", "a", "a_row_stride"),
    *("b", "b_row_stride", "b_line_stride", "b_tile_stride", "c", "c_row_stride", "accumulate"),
    *("next_a", "next_a_row_stride", "prefetch_offset", "prefetch_count"),
)
_DOT_PARAMETERS = (
    *("n", "k", "a", "a_row_stride", "b", "b_column_stride", "c", "c_row_stride", "accumulate"),
)


def get_tile_address(arithmetic: Arithmetic, args: Any, tile: Scalar) -> Scalar:
    """The address of a tile of `args.b`. A panel of a packed matrix can be wider than a tile."""
    if not arithmetic.product.is_packed:
        return args.b + tile * args.b_tile_stride
    offset = tile * (arithmetic.tile_vectors * arithmetic.vector_bytes)
    return args.b + offset // LINE_BYTES * args.b_line_stride + offset % LINE_BYTES


def define_tile_kernel(
    module: Any, arithmetic: Arithmetic, rows: int, vectors: int, *, converts_right: bool = False
) -> Any:
    """Define a function that computes `tile_count` adjacent tiles of `rows` by `vectors` registers.

    The rows of `a` are contiguous words, preceded by their initial value if `row_sum_factor` is not
    0. Whole vectors of `b` are read; `last_lane_count` lanes of a tile's last vector are written.
    Every `PREFETCH_WORDS` words, it prefetches as many of the unconverted rows at `next_a`, and
    `prefetch_count` rows of the tile that starts `prefetch_offset` bytes after its own. With
    `converts_right`, `b` is the operand itself, and a word comes from `group_size` of its rows.
    """
    name = f"{module.name}.{'converting_' * converts_right}tile_{rows}x{vectors}"
    builder = Builder(module, name, _TILE_PARAMETERS)
    args, vector_bytes = builder.arguments, arithmetic.vector_bytes
    lane_count, row_step = arithmetic.lane_count, arithmetic.group_size if converts_right else 1
    a_rows = [args.a + args.a_row_stride * row for row in range(rows)]

    def broadcast_word(address: Scalar) -> Any:
        word = builder.load_value(address, arithmetic.word_type)
        return builder.broadcast_value(word, arithmetic.lane_count)

    def load_rights(b: Scalar, step: int) -> list[Any]:
        if not converts_right:
            offsets = (divmod(vector * vector_bytes, LINE_BYTES) for vector in range(vectors))
            addresses = (b + args.b_line_stride * line + offset for line, offset in offsets)
            return [arithmetic.load_right(builder, address, step) for address in addresses]
        row_type = ir.VectorType(arithmetic.input_type, vectors * lane_count)
        b_rows = (builder.load_value(b + args.b_row_stride * i, row_type) for i in range(row_step))
        elements = builder.interleave_vectors(
            [arithmetic.convert_right(builder, x) for x in b_rows]
        )
        words = builder.bitcast(elements, ir.VectorType(arithmetic.word_type, row_type.count))
        starts = range(0, row_type.count, lane_count)
        return [builder.shuffle_lanes(words, words, range(i, i + lane_count)) for i in starts]

    def add_products(totals: list[list[Variable]], b: Scalar, word: Scalar) -> None:
        for step in range(arithmetic.step_count):
            rights = load_rights(b, step)
            a_offset = (word * arithmetic.step_count + step) * arithmetic.word_bytes
            for a_row, row_totals in zip(a_rows, totals, strict=True):
                left = broadcast_word(a_row + a_offset)
                for total, right in zip(row_totals, rights, strict=True):
                    total.store(arithmetic.multiply_add(builder, total.load(), left, right))

    @contextmanager
    def iterate_words(b_row: Variable) -> Iterator[Scalar]:
        """The loop over words, with the prefetches of `b_row` and of `next_a`."""
        if not (is_full_height or arithmetic.product.is_packed):
            with builder.emit_range(args.word_count) as word:
                yield word
            return
        with builder.emit_range(args.word_count, PREFETCH_WORDS) as first_word:
            with builder.emit_range(args.prefetch_count * arithmetic.product.is_packed):
                for line in lines:
                    builder.prefetch_line(b_row.load_scalar() + args.b_line_stride * line, 2)
                b_row.store(b_row.load_scalar() + args.b_row_stride)
            source_bytes = arithmetic.group_size * arithmetic.input_bytes  # Of one word.
            for row in range(rows * is_full_height):
                address = args.next_a + args.next_a_row_stride * row + first_word * source_bytes
                for offset in range(0, PREFETCH_WORDS * source_bytes, LINE_BYTES):
                    builder.prefetch_line(address + offset, 1 + arithmetic.converts_operands)
            stop = (first_word + PREFETCH_WORDS).minimum(args.word_count)
            with builder.emit_range(stop, start=first_word) as word:
                yield word

    lines, is_full_height = range(-(-vectors * vector_bytes // LINE_BYTES)), rows == TILE_ROWS
    with builder.emit_range(args.tile_count) as tile:
        totals = []
        for a_row in a_rows:
            initial = arithmetic.vector_type(None)
            if arithmetic.row_sum_factor:
                initial = broadcast_word(a_row + -arithmetic.word_bytes)
            totals.append([builder.create_variable(initial) for _ in range(vectors)])
        b_row = builder.create_variable(get_tile_address(arithmetic, args, tile))
        prefetched_row = builder.create_variable(b_row.load_scalar() + args.prefetch_offset)
        c = args.c + tile * (vectors * vector_bytes)
        with builder.emit_if(args.word_count >= _MIN_PREFETCH_DISTANCE):
            for row, line in itertools.product(range(rows * is_full_height), lines):
                builder.prefetch_line(c + args.c_row_stride * row + line * LINE_BYTES, 1)
        with iterate_words(prefetched_row) as word:
            add_products(totals, b_row.load_scalar(), word)
            b_row.store(b_row.load_scalar() + args.b_row_stride * row_step)

        updates = [
            (c + args.c_row_stride * row + vector * vector_bytes, totals[row][vector].load())
            for vector in range(vectors)
            for row in range(rows)
        ]
        builder.update_memory(updates[:-rows], args.accumulate)
        with builder.emit_if_else(args.last_lane_count < arithmetic.lane_count) as (ragged, full):
            with ragged:
                builder.update_memory(updates[-rows:], args.accumulate, args.last_lane_count)
            with full:
                builder.update_memory(updates[-rows:], args.accumulate)
    builder.ret_void()
    return builder.function


def define_dot_kernel(module: Any, arithmetic: Arithmetic, rows: int) -> Any:
    """Define a function for `rows` rows by `n` columns, with vectors along the inner dimension.

    It reads a transposed `b` in place, which is faster than packing it for a few rows.
    """
    builder = Builder(module, f"{module.name}.dot_{rows}", _DOT_PARAMETERS)
    args, vector_type, lane_count = builder.arguments, arithmetic.vector_type, arithmetic.lane_count
    a_rows = [args.a + args.a_row_stride * row for row in range(rows)]
    tail_count = args.k % lane_count
    with builder.emit_range(args.n, DOT_COLUMNS) as column:
        columns = [(column + index).minimum(args.n - 1) for index in range(DOT_COLUMNS)]
        b_columns = [args.b + args.b_column_stride * index for index in columns]
        totals = [[builder.create_variable(vector_type(None)) for _ in columns] for _ in a_rows]

        def add_products(index: Scalar, count: Scalar | None) -> None:
            offset = index * arithmetic.word_bytes
            lefts = [builder.load_value(a_row + offset, vector_type, count) for a_row in a_rows]
            for b_column, *column_totals in zip(b_columns, *totals, strict=True):
                right = builder.load_value(b_column + offset, vector_type, count)
                for total, left in zip(column_totals, lefts, strict=True):
                    total.store(arithmetic.multiply_add(builder, total.load(), left, right))

        with builder.emit_range(args.k - tail_count, lane_count) as index:
            add_products(index, None)
        with builder.emit_if(tail_count > 0):
            add_products(args.k - tail_count, tail_count)
        c = args.c + column * arithmetic.word_bytes
        sums = [_sum_each_vector(builder, [total.load() for total in row]) for row in totals]
        updates = [(c + args.c_row_stride * row, value) for row, value in enumerate(sums)]
        with builder.emit_if_else(args.n - column < DOT_COLUMNS) as (ragged, full):
            with ragged:
                builder.update_memory(updates, args.accumulate, args.n - column)
            with full:
                builder.update_memory(updates, args.accumulate)
    builder.ret_void()
    return builder.function


def _sum_each_vector(builder: Builder, vectors: list[Any]) -> Any:
    """A vector whose lane `i` is the sum of the lanes of `vectors[i]`."""
    result_count = len(vectors)
    while len(vectors) > 1:
        lanes = range(2 * vectors[0].type.count)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.shuffle_lanes(first, second, lanes) for first, second in pairs]
    (result,) = vectors
    while result.type.count > result_count:
        result = add_adjacent_lanes(builder, result)
    return result
