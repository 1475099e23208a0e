"""Transposes matrices, a square block of registers at a time."""

from typing import Any

from llvmlite import ir

from ortlab.compiler.targets.cpu.gemm.arithmetic import InstructionSet
from ortlab.compiler.targets.cpu.gemm.builder import Builder, Scalar
from ortlab.compiler.targets.matmul import TRANSPOSE_PARAMETERS

_STRIP_ROWS = 128  # Of `source`. One cache line of each stays in the L1 cache.


def generate_transposition(symbol: str, element_bytes: int, instructions: InstructionSet) -> str:
    """Return an unoptimized module that defines `symbol`, a function of `TRANSPOSE_PARAMETERS`."""
    builder = Builder(ir.Module(symbol), symbol, TRANSPOSE_PARAMETERS)
    args, lane_count = builder.arguments, instructions.vector_bytes // element_bytes
    vector_type = ir.VectorType(ir.IntType(8 * element_bytes), lane_count)

    def transpose_block(row: Scalar, column: Scalar, *, is_ragged: bool) -> None:
        source = args.source + row * args.source_stride + column * element_bytes
        target = args.target + column * args.target_stride + row * element_bytes
        height = width = None
        rows = columns = [Scalar(builder, lane) for lane in range(lane_count)]
        if is_ragged:
            height, width = (
                args.row_count.minimum(lane_count),
                args.column_count.minimum(lane_count),
            )
            rows, columns = ([lane.minimum(size - 1) for lane in rows] for size in (height, width))
        vectors = [
            builder.load_value(source + index * args.source_stride, vector_type, width)
            for index in rows
        ]
        # In reverse, so that the last store to a repeated address is the valid one.
        for index, vector in [*zip(columns, transpose_vectors(builder, vectors), strict=True)][
            ::-1
        ]:
            builder.store_value(target + index * args.target_stride, vector, height)

    def shift_block(start: Scalar, size: Scalar) -> Scalar:
        """The last block overlaps the one before it, so that it needs no mask."""
        return start.minimum(size - lane_count).maximum(0)

    is_narrow = args.row_count.minimum(args.column_count) < lane_count
    for condition, is_ragged in (is_narrow, True), (~is_narrow, False):
        with (
            builder.emit_if(condition),
            builder.emit_range(args.row_count, _STRIP_ROWS) as first_row,
            builder.emit_range(args.column_count, lane_count) as column,
            builder.emit_range(
                (first_row + _STRIP_ROWS).minimum(args.row_count), lane_count, start=first_row
            ) as row,
        ):
            corner = shift_block(row, args.row_count), shift_block(column, args.column_count)
            transpose_block(*corner, is_ragged=is_ragged)
    builder.ret_void()
    return str(builder.module)


def transpose_vectors(builder: Builder, vectors: list[Any]) -> list[Any]:
    """Each stage exchanges one bit of the vector index with that bit of the lane index."""
    count = len(vectors)
    for bit in (1 << stage for stage in range(count.bit_length() - 1)):
        low = [count + lane - bit if lane & bit else lane for lane in range(count)]
        high = [lane + bit for lane in low]
        vectors = [
            builder.shuffle_lanes(vectors[i & ~bit], vectors[i | bit], high if i & bit else low)
            for i in range(count)
        ]
    return vectors
