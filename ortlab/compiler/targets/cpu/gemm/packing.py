"""Copies blocks of the operands into the contiguous words that the microkernel reads."""

from typing import Any

from llvmlite import ir

from ortlab.compiler.targets.cpu.gemm.arithmetic import (
    BLOCK_WORDS,
    Arithmetic,
    extend_bytes,
)
from ortlab.compiler.targets.cpu.gemm.builder import (
    INT32,
    Builder,
    Scalar,
    get_byte_size,
    get_suffix,
)
from ortlab.compiler.targets.cpu.gemm.microkernel import LINE_BYTES
from ortlab.compiler.targets.cpu.gemm.transposition import transpose_vectors
from ortlab.compiler.targets.matmul import PACK_PARAMETERS, PANEL_COLUMNS

_PANEL_BLOCK_WORDS = 16  # Rows that are written to one panel before the next.


def get_left_stride(arithmetic: Arithmetic) -> int:
    """The bytes between packed rows of `a`, with room for a row's initial value before it."""
    return BLOCK_WORDS * arithmetic.step_count * arithmetic.word_bytes + LINE_BYTES


def get_tile_stride(arithmetic: Arithmetic, word_count: Scalar) -> Scalar:
    """The bytes between packed tiles of `b`."""
    return word_count * (arithmetic.tile_vectors * arithmetic.vector_bytes) + LINE_BYTES


def define_left_packer(module: Any, arithmetic: Arithmetic) -> Any:
    """Define a function that converts rows of `a` to words, with zeros after `column_count`."""
    builder = Builder(module, f"{module.name}.pack_left", PACK_PARAMETERS)
    args, lane_count = builder.arguments, arithmetic.lane_count
    input_type = ir.VectorType(arithmetic.input_type, lane_count * arithmetic.group_size)
    sums_type = ir.VectorType(INT32, input_type.count)
    is_contiguous = args.column_stride.equals(arithmetic.input_bytes)
    full_count = is_contiguous.select(args.column_count // input_type.count * input_type.count, 0)

    def store_words(target: Scalar, column: Scalar, elements: Any) -> None:
        words = arithmetic.convert_left(builder, elements)
        builder.store_value(target + column * get_byte_size(words.type.element), words)
        if arithmetic.row_sum_factor:
            terms = extend_bytes(builder, elements, arithmetic.product.left, INT32)
            sums.store(builder.add(sums.load(), terms))

    with builder.emit_range(args.row_count) as row:
        source = args.source + row * args.row_stride
        target = args.target + row * get_left_stride(arithmetic)
        sums = builder.create_variable(sums_type(None))
        with builder.emit_range(full_count, input_type.count) as column:
            address = source + column * arithmetic.input_bytes
            store_words(target, column, builder.load_value(address, input_type))
        with builder.emit_range(args.column_count, input_type.count, start=full_count) as column:
            address, count = source + column * args.column_stride, args.column_count - column
            elements = _load_strided(builder, address, args.column_stride, count, input_type)
            store_words(target, column, elements)
        if arithmetic.row_sum_factor:
            name = f"llvm.vector.reduce.add.{get_suffix(sums_type)}"
            row_sum = builder.call_external(name, INT32, sums.load())
            initial_value = builder.mul(row_sum, INT32(arithmetic.row_sum_factor))
            builder.store_value(target + -arithmetic.word_bytes, initial_value)
    builder.ret_void()
    return builder.function


def define_right_packer(module: Any, name: str, arithmetic: Arithmetic) -> Any:
    """Define a function that converts a block of `b` to [tile, word, `tile_columns`] words.

    For a packed product, the tiles are the panels of `targets.matmul`.
    """
    builder = Builder(module, name, PACK_PARAMETERS)
    args, lane_count, group_size = builder.arguments, arithmetic.lane_count, arithmetic.group_size
    tile_columns, word_bytes = arithmetic.tile_columns, arithmetic.word_bytes
    word_count = args.row_count.divide_up(group_size)
    tile_stride, block_words = get_tile_stride(arithmetic, word_count), 1
    if is_packed := arithmetic.product.is_packed:
        tile_columns, block_words = PANEL_COLUMNS, _PANEL_BLOCK_WORDS
        tile_stride = word_count * (PANEL_COLUMNS * word_bytes)

    def get_target(word: Scalar, column: Scalar) -> Scalar:
        offset = (word * tile_columns + column % tile_columns) * word_bytes
        return args.target + column // tile_columns * tile_stride + offset

    def transpose_block(word: Scalar, column: Scalar, count: Scalar | None) -> None:
        input_type = ir.VectorType(arithmetic.input_type, lane_count * group_size)
        source, vectors = args.source + word * group_size * arithmetic.input_bytes, []
        for lane in range(lane_count):
            address = source + (column + lane).minimum(args.column_count - 1) * args.column_stride
            elements = builder.load_value(address, input_type, count)
            words = arithmetic.convert_right(builder, elements)
            vectors.append(builder.bitcast(words, arithmetic.vector_type))
        target = get_target(word, column)
        lanes = builder.make_mask(arithmetic.vector_type, (args.column_count - column).minimum(64))
        # In reverse, so that the last store to a repeated address is the valid one.
        for index, vector in [*enumerate(transpose_vectors(builder, vectors))][::-1]:
            row = index if count is None else (word_count - word - 1).minimum(index)
            padded = builder.select(lanes, vector, vector.type(None)) if is_packed else vector
            builder.store_value(target + row * (tile_columns * word_bytes), padded)

    def copy_columns(word: Scalar, column: Scalar, width: int, count: Scalar | None) -> None:
        input_type, rows = ir.VectorType(arithmetic.input_type, width), []
        for index in range(group_size):
            row = word * group_size + index
            address = args.source + row.minimum(args.row_count - 1) * args.row_stride
            address += column * args.column_stride
            if count is None:
                elements = builder.load_value(address, input_type)
            else:
                elements = _load_strided(builder, address, args.column_stride, count, input_type)
            if is_packed and index:  # In an integer product, the zeros of `a` suffice.
                is_valid = (row < args.row_count).llvm_value
                elements = builder.select(is_valid, elements, input_type(None))
            rows.append(arithmetic.convert_right(builder, elements))
        builder.store_value(get_target(word, column), builder.interleave_vectors(rows))

    is_row_major = args.column_stride.equals(arithmetic.input_bytes)
    is_transposed = args.row_stride.equals(arithmetic.input_bytes) & ~is_row_major
    with builder.emit_if(is_transposed):
        with (
            builder.emit_range(args.column_count, lane_count) as column,
            builder.emit_range(word_count, lane_count) as word,
        ):
            count = args.row_count - word * group_size
            with builder.emit_if_else(count < lane_count * group_size) as (ragged, full):
                with ragged:
                    transpose_block(word, column, count)
                with full:
                    transpose_block(word, column, None)
        builder.ret_void()
    full_count = is_row_major.select(args.column_count // tile_columns * tile_columns, 0)
    with builder.emit_range(word_count, block_words) as first_word:
        stop = (first_word + block_words).minimum(word_count)
        with (
            builder.emit_range(full_count, tile_columns) as column,
            builder.emit_range(stop, start=first_word) as word,
        ):
            copy_columns(word, column, tile_columns, None)
        with (
            builder.emit_range(args.column_count, lane_count, start=full_count) as column,
            builder.emit_range(stop, start=first_word) as word,
        ):
            copy_columns(word, column, lane_count, args.column_count - column)
    builder.ret_void()
    return builder.function


def generate_matrix_packer(symbol: str, arithmetic: Arithmetic) -> str:
    """Return an unoptimized module that defines `symbol`, a function of `PACK_PARAMETERS`."""
    return str(define_right_packer(ir.Module(symbol), symbol, arithmetic).module)


def _load_strided(
    builder: Builder, address: Scalar, stride: Scalar, count: Scalar, vector_type: Any
) -> Any:
    """Load up to `count` elements that are `stride` bytes apart. The other lanes are zero."""
    element_bytes, slot = get_byte_size(vector_type.element), builder.allocate_stack(vector_type)
    result = builder.create_variable(vector_type(None))
    with builder.emit_if_else(stride.equals(element_bytes)) as (contiguous, strided):
        with contiguous, builder.emit_if_else(count < vector_type.count) as (ragged, full):
            with ragged:
                result.store(builder.load_value(address, vector_type, count))
            with full:
                result.store(builder.load_value(address, vector_type))
        with strided:
            builder.store_value(slot, vector_type(None))
            with builder.emit_range(count.minimum(vector_type.count)) as lane:
                element = builder.load_value(address + lane * stride, vector_type.element)
                builder.store_value(slot + lane * element_bytes, element)
            result.store(builder.load_value(slot, vector_type))
    return result.load()
