"""Chooses the values to materialize.

By default a value is inlined into its consumers. Only concatenations, merged axes, matrix products
and their operands, and reductions and expensive operations that inlining would recompute, get a
loop nest of their own.
"""

from collections import defaultdict
from collections.abc import Collection

from ortlab.compiler.ir.expression import EXPENSIVE_OPS, ONE, Expr, Shape, sort_expressions


def find_stages(outputs: Collection[tuple[Expr, Shape]]) -> list[list[Expr]]:
    """Return the values to materialize, in stages that depend only on earlier stages."""
    order = sort_expressions(value for value, _ in outputs)
    consumer_loops: dict[Expr, set[Expr | Shape]] = defaultdict(set)
    for value, shape in outputs:
        consumer_loops[value].add(shape)
    stored, broadcast = set(), set()
    matrices = [operand for value in order if value.op == "matmul" for operand in value.operands]
    matrix_bases = {base for base in map(_find_matrix_base, matrices) if base.op != "name"}
    for value in reversed(order):
        is_shared = len(consumer_loops[value]) > 1
        if value.op in ("join", "merge", "matmul") or value in matrix_bases:
            is_stored = True
        elif value.op == "reduce":
            is_reused = is_shared or value.is_uniform or value in broadcast
            is_stored = is_reused or is_column_reduction(value)
        else:
            is_stored = is_shared and (_is_expensive(value) or _is_masked_product(value))
        if is_stored:
            stored.add(value)
        has_own_loop = is_stored or value.op == "reduce"
        for operand in value.operands:
            consumer_loops[operand] |= {value} if has_own_loop else consumer_loops[value]
            if _count_axes(operand) < _count_axes(value) or (value in broadcast and not is_stored):
                broadcast.add(operand)
    depths: dict[Expr, int] = {}
    stages = defaultdict(list)
    for value in order:
        depths[value] = max(map(depths.__getitem__, value.operands), default=0) + (value in stored)
        if value in stored:
            stages[depths[value]].append(value)
    return [stages[depth] for depth in sorted(stages)]


def is_column_reduction(value: Expr) -> bool:
    """Whether a reduction of floats keeps an axis after those that it reduces.

    Its innermost loop then runs along that axis, where the elements are adjacent.
    """
    last_axis = max(value.payload[1])
    return value.is_float and any(size is not ONE for size in value.shape[last_axis:])


def _find_matrix_base(matrix: Expr) -> Expr:
    """Return the innermost value of which the last two axes of `matrix` are slices of step 1."""
    axes = list(range(len(matrix.shape)))[-2:]
    while matrix.op in ("view", "split"):
        source, source_axes = matrix.operands[0], _map_unit_step_axes(matrix)
        if any(axis not in source_axes or source.shape[source_axes[axis]] is ONE for axis in axes):
            break
        matrix, axes = source, [source_axes[axis] for axis in axes]
    return matrix


def _map_unit_step_axes(value: Expr) -> dict[int, int]:
    """Map each axis of a view or a split to the axis of the operand that it indexes with step 1."""
    if value.op == "view":
        items = enumerate(value.payload)
        return {axis: source for source, (axis, step) in items if axis is not None and step == 1}
    source_axes, axes = list(range(len(value.operands[0].shape))), list(range(len(value.shape)))
    if not axes[value.payload] or not source_axes[value.payload]:
        return {}
    axes[value.payload] = axes[value.payload][-1:]
    return dict(zip(axes, source_axes, strict=True))


def _is_masked_product(value: Expr) -> bool:
    """Inlined into a maximum, a causal mask becomes a second loop exit, which stays scalar."""
    return value.op == "where" and any(x.op == "matmul" for x in sort_expressions([value]))


def _is_expensive(value: Expr) -> bool:
    is_constant_power = value.op == "pow" and value.operands[1].op == "literal"
    return value.op in EXPENSIVE_OPS and not is_constant_power and not value.is_uniform


def _count_axes(value: Expr) -> int:
    return sum(size is not ONE for size in value.shape)
