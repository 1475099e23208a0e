"""Finds the elementwise nodes that a template can compute before or after its operator."""

import heapq
from collections.abc import Container, Iterable
from dataclasses import dataclass

import onnx

from ortlab.compiler.frontend.onnx.chain import Operand
from ortlab.compiler.frontend.onnx.onnx_lowering import NodeContext
from ortlab.errors import UnsupportedOperationError
from ortlab.transforms.fusion.groups import get_node_context
from ortlab.transforms.fusion.symbolic_shapes import Extents, SymbolicShapeIndex

_MAX_NODES = 24
_MAX_OPERANDS = 6
_FLOAT, _BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL


@dataclass(frozen=True)
class ChainMatch:
    """Nodes whose only use is to compute `result`. If there are none, it is `source`."""

    source: str
    result: str
    indices: tuple[int, ...]
    operands: dict[str, Operand]


def match_epilogue(graph: SymbolicShapeIndex, source: str, claimed: Container[int]) -> ChainMatch:
    """Return the longest chain that is the only consumer of `source`."""
    best, indices = ChainMatch(source, source, (), {}), list[int]()
    pending = sorted(graph.consumers.get(source, ()))
    while pending and len(indices) < _MAX_NODES:
        index = heapq.heappop(pending)
        if index in indices:
            continue
        if index in claimed or not _get_elementwise_context(graph, index):
            break
        indices.append(index)
        if not graph.is_consumed(source, frozenset(indices)):
            best = _create_chain(graph, source, indices) or best
        for successor in graph.get_successors(index):
            heapq.heappush(pending, successor)
    return best


def match_prologue(
    graph: SymbolicShapeIndex, result: str, claimed: Container[int], *, may_repeat: bool = False
) -> ChainMatch:
    """Return the longest chain that computes `result` from one tensor of the same shape.

    Its operands are smaller than that tensor. Unless `may_repeat`, `result` must have a single
    consumer.
    """
    best, indices, sources = ChainMatch(result, result, (), {}), list[int](), {result}
    if not (may_repeat or graph.get_sole_consumer(result)):
        return best
    shape = graph.get_extents(result)
    while len(indices) < _MAX_NODES and not sources.isdisjoint(graph.producer):
        index = max(graph.producer.get(name, -1) for name in sources)
        if index in claimed or not (context := _get_elementwise_context(graph, index)):
            break
        indices.insert(0, index)
        sources.remove(context.node.output[0])
        sources.update(name for name in context.data if _is_full_size(graph, name, shape))
        if len(sources) == 1:
            best = _create_chain(graph, min(sources), indices) or best
    return best


def _is_full_size(graph: SymbolicShapeIndex, name: str, shape: Extents | None) -> bool:
    extents = graph.get_extents(name)
    if not extents or not shape or len(extents) != len(shape) or graph.is_foldable(name):
        return False
    return all(size != 1 or other == 1 for size, other in zip(extents, shape, strict=True))


def _get_elementwise_context(graph: SymbolicShapeIndex, index: int) -> NodeContext | None:
    try:
        context = get_node_context(graph, index)
    except UnsupportedOperationError:
        return None
    # A reduction over no axes has none, but the chain's lowering does not know ranks.
    is_reduction = context.axes or context.node.op_type.startswith("Reduce")
    is_narrow = context.element.compute_type is not context.element
    return None if is_reduction or is_narrow else context


def _create_chain(
    graph: SymbolicShapeIndex, source: str, indices: Iterable[int]
) -> ChainMatch | None:
    members = frozenset(indices)
    nodes = [graph.nodes[index] for index in sorted(members)]
    *intermediates, result = (node.output[0] for node in nodes)
    if any(graph.get_element_code(name) != _FLOAT for name in (source, result)):
        return None
    is_exclusive = all(
        graph.consumers.get(name) and not graph.is_consumed(name, members) for name in intermediates
    )
    if not is_exclusive:
        return None
    operands: dict[str, Operand] = {}
    for node in nodes:
        for name in node.input[: 1 if node.op_type == "CastLike" else None]:
            is_literal = graph.get_rank(name) == 0 and graph.get_constant_tensor(name)
            if name and name != source and name not in intermediates and not is_literal:
                if not (operand := describe_operand(graph, name, source)):
                    return None
                operands[name] = operand
    if len(operands) > _MAX_OPERANDS:
        return None
    return ChainMatch(source, result, tuple(sorted(members)), operands)


def describe_operand(graph: SymbolicShapeIndex, name: str, target: str) -> Operand | None:
    """Describe how `name` broadcasts to `target`. None if it is known to enlarge `target`."""
    shape, target_shape = graph.get_extents(name), graph.get_extents(target)
    code = graph.get_element_code(name)
    if shape is None or target_shape is None or len(shape) > len(target_shape):
        return None
    pairs = list(zip(shape, target_shape[len(target_shape) - len(shape) :], strict=True))
    if code not in (_FLOAT, _BOOL) or any(other == 1 != size for size, other in pairs):
        return None
    # Where both sizes are 1, prefer the description that a larger batch would have.
    is_equal = len(shape) == len(target_shape) and all(b == 1 for a, b in pairs if a == 1)
    return Operand(tuple(is_equal or size != 1 for size in shape), code == _BOOL)
