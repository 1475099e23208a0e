"""Proves that a sequence of layout nodes only permutes a tensor's axes, or repeats its heads."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import onnx

from ortlab.graph import op_schemas
from ortlab.graph.symbolic_sizes import Extent, multiply_extents
from ortlab.transforms.fusion.symbolic_shapes import Extents, SymbolicShapeIndex

LAYOUT_OPS = ("Transpose", "Reshape", "Unsqueeze", "Squeeze", "Expand", "Identity")


@dataclass(frozen=True)
class _Factor:
    """A factor of an axis: a whole axis of the source, or a repetition if `axis` is None."""

    size: Extent
    axis: int | None


@dataclass(frozen=True)
class Layout:
    """`source.transpose(permutation)`, with each index of axis -3 repeated `repeat_count` times."""

    permutation: tuple[int, ...]
    repeat_count: int = 1


def find_layout(
    graph: SymbolicShapeIndex, source: str, nodes: Sequence[onnx.NodeProto]
) -> Layout | None:
    """Describe the result of applying `nodes` to `source`, if it has the same rank."""
    if (shape := graph.get_extents(source)) is None:
        return None
    # Only transposes keep track of an axis of size 1.
    has_reshape = any(node.op_type not in ("Transpose", "Identity") for node in nodes)
    axes: list[list[_Factor]] | None = [
        [] if size == 1 and has_reshape else [_Factor(size, axis)]
        for axis, size in enumerate(shape)
    ]
    for node in nodes:
        extents = graph.get_extents(node.output[0])
        axes = None if axes is None or extents is None else _apply_node(node, axes, extents)
    if axes is None or len(axes) != len(shape):
        return None
    repeat_count: Extent = 1
    if len(axes) > 2 and axes[-3] and axes[-3][-1].axis is None:
        repeat_count = axes[-3].pop().size
    sources = [[factor.axis for factor in axis] for axis in axes]
    if not isinstance(repeat_count, int) or any(len(x) > 1 or None in x for x in sources):
        return None
    unit_axes = (axis for axis in range(len(shape)) if [axis] not in sources)
    permutation = tuple((x[0] or 0) if x else next(unit_axes) for x in sources)
    return Layout(permutation, repeat_count) if repeat_count else None


def _apply_node(
    node: onnx.NodeProto, axes: list[list[_Factor]], extents: Extents
) -> list[list[_Factor]] | None:
    if node.op_type == "Identity":
        return axes
    if node.op_type == "Transpose":
        order = op_schemas.get_attributes(node).get("perm", range(len(axes))[::-1])
        return [axes[axis] for axis in order] if sorted(order) == [*range(len(axes))] else None
    if node.op_type == "Expand":
        if len(extents) != len(axes):
            return None
        pairs = zip(axes, extents, strict=True)
        axes = [axis if axis or size == 1 else [_Factor(size, None)] for axis, size in pairs]
    factors, result = [factor for axis in axes for factor in axis], []
    for size in extents:
        axis: list[_Factor] = []
        while multiply_extents(factor.size for factor in axis) != size:
            if not factors:
                return None
            axis.append(factors.pop(0))
        result.append(axis)
    return None if factors else result


def trace_result(
    graph: SymbolicShapeIndex, name: str, claimed: Container[int]
) -> tuple[str, tuple[int, ...]]:
    """Return the last tensor that is only a transpose of `name`, and its permutation."""
    best, nodes, last = (name, tuple(range(graph.get_rank(name) or 0))), [], name
    while (node := graph.get_sole_consumer(last)) and op_schemas.is_standard(node, *LAYOUT_OPS):
        if node.input[0] != last or graph.producer[node.output[0]] in claimed:
            break
        nodes.append(node)
        last = node.output[0]
        if (layout := find_layout(graph, name, nodes)) and layout.repeat_count == 1:
            best = last, layout.permutation
    return best
