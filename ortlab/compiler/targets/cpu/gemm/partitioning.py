"""Splits a large product over the thread pool, if the kernel that calls it leaves the pool idle.

The result does not depend on the split: each part is large enough that `blocking` selects the same
order of additions for it as for the whole.
"""

from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from ortlab.compiler.targets.cpu.gemm.arithmetic import TILE_ROWS, Arithmetic
from ortlab.compiler.targets.cpu.gemm.builder import BOOL, INT64, VOID, Builder, Scalar
from ortlab.compiler.targets.matmul import PANEL_COLUMNS, PARAMETERS

_ROW_UNIT, _COLUMN_UNIT = 2 * TILE_ROWS, 2 * PANEL_COLUMNS  # A part starts at a multiple of these.
_VECTORS_PER_NS = 6  # Multiply-add instructions.
# Reading or packing an element of `b` takes as long as this many more rows; likewise for `a`.
_RIGHT_COST_ROWS, _LEFT_COST_COLUMNS = 4, 2
_MIN_SPLIT_NS = 4000  # Below this, the runtime is not asked.
_MIN_STREAM_BYTES = 2048  # A few rows read `b` in place, and need long runs of each of its rows.
_CLOSURE_FIELDS = (*PARAMETERS, "row_parts", "column_parts", "has_succeeded")
_FIELD_BYTES = 8


def _count_units(args: Any) -> tuple[Scalar, Scalar]:
    """The most parts along each axis. The last part has the remainder."""
    column_units = (args.n + PANEL_COLUMNS) // _COLUMN_UNIT
    return (args.m // _ROW_UNIT).maximum(1), column_units.maximum(1)


def _get_field(closure: Scalar, name: str) -> Scalar:
    return closure + _CLOSURE_FIELDS.index(name) * _FIELD_BYTES


def define_partitioned_product(module: Any, arithmetic: Arithmetic, blocked: Any) -> Any:
    """Define a function with the parameters and the result of `blocked`."""
    task = _define_task(module, arithmetic, blocked)
    builder = Builder(module, f"{module.name}.multiply_parts", PARAMETERS, BOOL)
    builder.function.attributes.add("alwaysinline")
    args = builder.arguments
    rate = _VECTORS_PER_NS * arithmetic.lane_count * arithmetic.group_size // arithmetic.step_count
    ns = (args.m + _RIGHT_COST_ROWS) * args.n * args.k // rate
    with builder.emit_if(ns > _MIN_SPLIT_NS):
        task_count = Scalar(builder, builder.call_external("ortlab_count_routine_tasks", INT64, ns))
        if not arithmetic.product.is_packed:
            is_row_major = args.b_column_stride.equals(arithmetic.input_bytes)
            max_count = (args.n * arithmetic.input_bytes // _MIN_STREAM_BYTES).maximum(2)
            is_streamed = is_row_major & (args.m < _ROW_UNIT)
            task_count = is_streamed.select(task_count.minimum(max_count), task_count)
        with builder.emit_if(task_count > 1):
            row_parts, column_parts = _select_grid(builder, task_count)
            closure = builder.allocate_stack(ir.ArrayType(INT64, len(_CLOSURE_FIELDS)))
            values = *vars(args).values(), row_parts, column_parts, Scalar(builder, 1)
            for name, value in zip(_CLOSURE_FIELDS, values, strict=True):
                builder.store_value(_get_field(closure, name), value.llvm_value)
            part_count = row_parts * column_parts
            builder.call_external("ortlab_run_routine_tasks", VOID, task, part_count, closure)
            status = builder.load_value(_get_field(closure, "has_succeeded"), INT64)
            builder.ret(builder.trunc(status, BOOL))
    builder.ret(builder.call(blocked, builder.function.args))
    return builder.function


def _select_grid(builder: Builder, task_count: Scalar) -> tuple[Scalar, Scalar]:
    """The numbers of parts along each axis for which one part takes the least time."""
    args = builder.arguments
    row_units, column_units = _count_units(args)
    best_rows, best_cost = builder.create_variable(1), builder.create_variable((1 << 63) - 1)
    with builder.emit_range(task_count.minimum(row_units) + 1, start=1) as rows:
        columns = (task_count // rows).minimum(column_units)
        height = (row_units + rows - 1) // rows * args.m // row_units
        width = (column_units + columns - 1) // columns * args.n // column_units
        cost = (height + _RIGHT_COST_ROWS) * (width + _LEFT_COST_COLUMNS)
        with builder.emit_if(cost < best_cost.load_scalar()):
            best_rows.store(rows)
            best_cost.store(cost)
    rows = best_rows.load_scalar()
    return rows, (task_count // rows).minimum(column_units)


def _define_task(module: Any, arithmetic: Arithmetic, blocked: Any) -> Any:
    builder = Builder(module, f"{module.name}.multiply_part", ("index", "closure"))
    index, closure, args = builder.arguments.index, builder.arguments.closure, SimpleNamespace()
    field_types = *blocked.function_type.args, INT64, INT64
    for name, field_type in zip(_CLOSURE_FIELDS, field_types, strict=False):
        value = builder.load_value(_get_field(closure, name), field_type)
        setattr(args, name, Scalar(builder, value))

    def locate_part(part: Scalar, count: Scalar, units: Scalar, unit: int, size: Scalar) -> Any:
        start, stop = (boundary * units // count * unit for boundary in (part, part + 1))
        return start, (part + 1 < count).select(stop, size) - start

    row_units, column_units = _count_units(args)
    row, m = locate_part(index % args.row_parts, args.row_parts, row_units, _ROW_UNIT, args.m)
    column, n = locate_part(
        index // args.row_parts, args.column_parts, column_units, _COLUMN_UNIT, args.n
    )
    args.m, args.n = m, n
    args.a += row * args.a_row_stride
    b_column = column // PANEL_COLUMNS if arithmetic.product.is_packed else column
    args.b += b_column * args.b_column_stride
    args.c += row * args.c_row_stride + column * arithmetic.word_bytes
    status = builder.call_function(blocked, *(getattr(args, name) for name in PARAMETERS))
    with builder.emit_if(~Scalar(builder, status)):
        builder.store_value(_get_field(closure, "has_succeeded"), INT64(0))
    builder.ret_void()
    return builder.function
