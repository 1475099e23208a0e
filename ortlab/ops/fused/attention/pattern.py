"""Matches `softmax(q @ k) @ v`, with its scales, masks and layout changes.

The group's function has equivalent nodes, not the original ones: those depend on computed shapes.
"""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx

from ortlab.graph import op_schemas
from ortlab.ops.fused.attention.layouts import LAYOUT_OPS, Layout, find_layout, trace_result
from ortlab.ops.fused.attention.template import OPERAND_ROLE, AttentionTemplate, Scale
from ortlab.transforms.fusion.chains import match_epilogue
from ortlab.transforms.fusion.function_builder import FunctionBuilder, PatternMatch
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex

_FLOAT = onnx.TensorProto.FLOAT
_MAX_TRACED_NODES = 16

Scales = list[tuple[str, Scale]]


@dataclass(frozen=True)
class _Operand:
    """An operand of a product, as a layout of `source` times `scales`."""

    source: str
    layout: Layout
    scales: Scales


def match_pattern(
    graph: SymbolicShapeIndex, index: int, claimed: Container[int]
) -> PatternMatch | None:
    first = graph.nodes[index]
    if not op_schemas.is_standard(first, "MatMul") or graph.opsets[""] < 7:
        return None
    rank, scores, scales = graph.get_rank(first.output[0]) or 0, first.output[0], Scales()
    while (node := graph.get_sole_consumer(scores)) and (step := _match_scale(graph, node, rank)):
        if step[0] != scores:
            break
        scores, scales = node.output[0], [*scales, step[1]]
    chain = match_epilogue(graph, scores, claimed)
    softmax = graph.get_sole_consumer(chain.result, "Softmax")
    if not softmax or not 2 <= rank <= 4 or graph.get_element_code(scores) != _FLOAT:
        return None
    default_axis = -1 if graph.opsets[""] >= 13 else 1
    weights, zeroes_nan = _skip_guards(graph, softmax.output[0])
    second = graph.get_sole_consumer(weights, "MatMul")
    is_last_axis = op_schemas.get_attributes(softmax).get("axis", default_axis) in (-1, rank - 1)
    if not second or not is_last_axis or second.input[1] == weights:
        return None
    if any(graph.get_rank(name) != rank for name in (*first.input, second.input[1])):
        return None
    q = _trace_operand(graph, first.input[0], claimed, takes_scales=True)[1]
    keys = _trace_operand(graph, first.input[1], claimed, takes_scales=True)
    values = _trace_operand(graph, second.input[1], claimed, takes_scales=False)
    group_size = max(keys.keys() & values.keys())
    k, v = keys[group_size], values[group_size]
    result, result_order = trace_result(graph, second.output[0], claimed)
    scales = [*q.scales, *k.scales, *scales]

    builder = FunctionBuilder(graph)
    queries, columns, rows = (
        _add_operand(builder, *pair) for pair in zip("qkv", (q, k, v), strict=True)
    )
    for position, (name, scale) in enumerate(scales):
        factor = builder.add_input(f"scale{position}", name)
        queries = builder.add_node("Div" if scale.is_divisor else "Mul", queries, factor)
    builder.bind_tensor(scores, builder.add_node("MatMul", queries, columns))
    adjustment = builder.add_chain(chain, OPERAND_ROLE)
    value: str = builder.add_node("Softmax", adjustment.result, axis=rank - 1)
    if zeroes_nan:
        zero = builder.add_constant(np.float32(0))
        value = builder.add_node("Where", builder.add_node("IsNaN", value), zero, value)
    value = _add_transpose(builder, builder.add_node("MatMul", value, rows), result_order)
    builder.bind_tensor(result, value)

    *batch, channel, token = k.layout.permutation
    inverse = tuple(map(result_order.index, range(rank)))
    permutations = q.layout.permutation, (*batch, token, channel), v.layout.permutation, inverse
    adds_mask = [graph.nodes[i].op_type for i in chain.indices] == ["Add"] and any(
        any(operand.full_axes[-1:]) for operand in chain.operands.values()
    )
    scale_types = tuple(scale for _, scale in scales)
    template = AttentionTemplate(
        permutations, group_size, scale_types, adjustment, adds_mask, zeroes_nan
    )
    return builder.finish(template, [result])


def _match_scale(
    graph: SymbolicShapeIndex, node: onnx.NodeProto, rank: int
) -> tuple[str, tuple[str, Scale]] | None:
    """Return the other input and the scale, if `node` multiplies or divides by one number."""
    if not op_schemas.is_standard(node, "Mul", "Div"):
        return None
    is_divisor, (left, right) = node.op_type == "Div", node.input
    for other, name in [(left, right), (right, left)][: 2 - is_divisor]:
        shape = graph.get_extents(name)
        is_number = shape is not None and set(shape) <= {1}
        if is_number and len(shape or ()) <= min(rank, graph.get_rank(other) or 0):
            return other, (name, Scale(len(shape or ()), is_divisor))
    return None


def _is_copy(graph: SymbolicShapeIndex, node: onnx.NodeProto) -> bool:
    if op_schemas.is_standard(node, "Cast"):
        return {*map(graph.get_element_code, (*node.input, *node.output))} == {_FLOAT}
    return op_schemas.is_standard(node, "Identity")


def _skip_guards(graph: SymbolicShapeIndex, name: str) -> tuple[str, bool]:
    """Skip copies and `Where(IsNaN(x), 0, x)`. Also return whether there was such a guard."""
    has_guard = False
    while True:
        if (node := graph.get_sole_consumer(name)) and _is_copy(graph, node):
            name = node.output[0]
            continue
        indices = graph.consumers.get(name, [])
        if len(indices) != 2 or graph.is_consumed(name, frozenset(indices)):
            return name, has_guard
        test, where = (graph.nodes[index] for index in indices)
        if not (op_schemas.is_standard(test, "IsNaN") and op_schemas.is_standard(where, "Where")):
            return name, has_guard
        zero = graph.get_small_constant(where.input[1], 1)
        is_zero = zero is not None and zero.size == 1 and zero.ndim < 3 and not zero.any()
        if not is_zero or [*where.input[::2]] != [test.output[0], name]:
            return name, has_guard
        name, has_guard = where.output[0], True


def _trace_operand(
    graph: SymbolicShapeIndex, name: str, claimed: Container[int], *, takes_scales: bool
) -> dict[int, _Operand]:
    """For each repeat count, return the earliest tensor of which `name` is a scaled layout."""
    rank = graph.get_rank(name) or 0
    best = {1: _Operand(name, Layout(tuple(range(rank))), [])}
    nodes, scales = list[onnx.NodeProto](), Scales()
    for _ in range(_MAX_TRACED_NODES):
        if name not in graph.producer or graph.producer[name] in claimed:
            break
        node = graph.nodes[graph.producer[name]]
        if op_schemas.is_standard(node, *LAYOUT_OPS):
            name, nodes = node.input[0], [node, *nodes]
        elif takes_scales and (step := _match_scale(graph, node, rank)):
            name, scales = step[0], [step[1], *scales]
        else:
            break
        if layout := find_layout(graph, name, nodes):
            best[layout.repeat_count] = _Operand(name, layout, scales)
    return best


def _add_operand(builder: FunctionBuilder, name: str, operand: _Operand) -> str:
    order, count = operand.layout.permutation, operand.layout.repeat_count
    value = _add_transpose(builder, builder.add_input(name, operand.source), order)
    if count == 1:
        return value
    # Each head is repeated along axis -2, which is then split between the copies.
    axis = len(order) - 3
    shape = builder.add_node("Shape", value)
    factors = builder.add_constant(np.array([1] * axis + [count, 1, 1]))
    repeats = builder.add_constant(np.array([1] * axis + [1, count, 1]))
    tiled = builder.add_node("Tile", value, repeats)
    return builder.add_node("Reshape", tiled, builder.add_node("Mul", shape, factors))


def _add_transpose(builder: FunctionBuilder, name: str, order: tuple[int, ...]) -> str:
    return name if [*order] == sorted(order) else builder.add_node("Transpose", name, perm=order)
