"""Partitions a graph into groups of nodes that one loop nest can compute.

A group grows from its last node toward its inputs while it is legal for all annotated shapes.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ortlab.compiler.frontend.onnx import onnx_lowering
from ortlab.compiler.frontend.onnx.onnx_lowering import NodeContext
from ortlab.compiler.ir.expression import Expr, make_literal, make_variable
from ortlab.errors import UnsupportedOperationError
from ortlab.graph import message_formatting
from ortlab.transforms.fusion.symbolic_shapes import Extents, SymbolicShapeIndex

logger = logging.getLogger(__name__)

MAX_NODES = 64
MAX_TENSORS = 32


@dataclass(frozen=True, eq=False)
class Group:
    graph_index: SymbolicShapeIndex
    contexts: Mapping[int, NodeContext] = field(repr=False)  # By node index, in order.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    row: Extents  # The trailing axes that the group reduces over.

    @property
    def last_index(self) -> int:
        return max(self.contexts)

    @property
    def names(self) -> list[str]:
        return [context.node.name for context in self.contexts.values()]


def get_node_context(graph: SymbolicShapeIndex, position: int) -> NodeContext:
    """Raises `UnsupportedOperationError` if the node cannot be lowered, whatever its axes."""
    node, opset = graph.nodes[position], graph.opsets.get("", 0)
    onnx_lowering.check_supported(node, opset)
    elements = [
        onnx_lowering.get_supported_element_type(graph.get_element_code(name)) if name else None
        for name in node.input
    ]
    if not elements or graph.get_element_code(node.output[0]) == 0:
        raise UnsupportedOperationError("a node whose inputs do not fit it")
    context = NodeContext(node, opset, elements, graph.get_rank(node.input[0]), graph.get_constant)
    onnx_lowering.lower_node(context, create_placeholders(graph, context, context.data))
    return context


def create_placeholders(
    graph: SymbolicShapeIndex, context: NodeContext, names: Iterable[str]
) -> list[Expr | None]:
    """Create an expression for each data input of one node, with variables called `names`."""
    values: list[Expr | None] = []
    for tensor, name, element in zip(context.data, names, context.elements, strict=False):
        if element is None:
            values.append(None)
        elif graph.get_rank(tensor) == 0 and (constant := graph.get_constant(tensor)) is not None:
            values.append(make_literal(constant.astype(element.compute_type.dtype)))
        else:
            axes = range(-(graph.get_rank(tensor) or 0), 0)
            shape = tuple(make_variable(f"{name}.shape[{axis}]", "int") for axis in axes)
            values.append(make_variable(name, element.compute_type.dtype.name, shape))
    return values


def find_candidates(
    graph: SymbolicShapeIndex, excluded: Collection[str]
) -> tuple[dict[int, NodeContext], Counter[str]]:
    """Return the fusable nodes by index, and the count of unsupported nodes by reason."""
    contexts, reasons = {}, Counter[str]()
    for position, node in enumerate(graph.nodes):
        is_excluded = node.name in excluded or any(map(graph.is_foldable, node.output))
        if node.op_type in onnx_lowering.OPERATORS and not is_excluded:
            try:
                context = get_node_context(graph, position)
                if context.axes != tuple(range(-len(context.axes), 0)):
                    raise UnsupportedOperationError("a reduction over axes other than the last")
                if graph.is_consumed(node.output[0]):
                    contexts[position] = context
            except UnsupportedOperationError as error:
                logger.debug("No loop for %s: %s", message_formatting.describe_node(node), error)
                reasons[str(error)] += 1
    return contexts, reasons


def find_groups(graph: SymbolicShapeIndex, contexts: Mapping[int, NodeContext]) -> list[Group]:
    # A per-row value is fused into a loop only if it derives from a reduction in that loop.
    row_values: set[str] = set()
    for context in contexts.values():
        shape = graph.get_extents(context.node.output[0])
        if context.axes or (shape and shape[-1] == 1 and not row_values.isdisjoint(context.data)):
            row_values.add(context.node.output[0])

    groups: dict[int, Group] = {}
    for position in sorted(contexts, reverse=True):
        output = contexts[position].node.output[0]
        consumers = [consumer for consumer in graph.consumers.get(output, ()) if consumer in groups]
        if output not in row_values:
            consumers = [i for i in consumers if not _is_broadcast(graph, output, contexts[i])]
        neighbors = sorted({groups[index] for index in consumers}, key=lambda g: g.last_index)
        # Try to merge with all consumer groups, then with the first, then with none.
        for count in sorted({len(neighbors), min(len(neighbors), 1), 0}, reverse=True):
            merged = (member for other in neighbors[:count] for member in other.contexts)
            members = sorted([position, *merged])
            try:
                group = create_group(graph, {member: contexts[member] for member in members})
            except UnsupportedOperationError as error:
                logger.debug("Cannot merge the producer of %r into a group: %s", output, error)
                continue
            if _is_schedulable(group, groups):
                groups.update(dict.fromkeys(members, group))
                break
    return sorted(set(groups.values()), key=lambda group: group.last_index)


def _is_broadcast(graph: SymbolicShapeIndex, output: str, consumer: NodeContext) -> bool:
    """Whether `consumer` broadcasts `output`, which a fused loop would then recompute."""
    operand_shape, result_shape = map(graph.get_extents, (output, consumer.node.output[0]))
    if operand_shape is None or result_shape is None:
        return False
    padded = (1,) * (len(result_shape) - len(operand_shape)) + operand_shape
    pairs = zip(padded, result_shape, strict=False)
    return any(size == 1 != result_size for size, result_size in pairs)


def _is_schedulable(group: Group, groups: Mapping[int, Group]) -> bool:
    """Whether all consumers run after the group's last node, which also rules out cycles."""
    successors = {i for index in group.contexts for i in group.graph_index.get_successors(index)}
    external, last = successors.difference(group.contexts), group.last_index
    return all((groups[i].last_index if i in groups else i) > last for i in external)


def create_group(
    graph: SymbolicShapeIndex, contexts: Mapping[int, NodeContext], outputs: Sequence[str] = ()
) -> Group:
    """Group `contexts`. Raises `UnsupportedOperationError` unless one loop can compute them."""
    producers = {context.node.output[0]: context for context in contexts.values()}
    sources: dict[str, set[str]] = {}  # The group inputs that each tensor depends on.
    inputs: dict[str, None] = {}
    for name, context in producers.items():
        data = list(filter(None, context.data))
        if any(operand in producers and producers[operand].is_terminal for operand in data):
            raise UnsupportedOperationError(
                "a result that is used after it lost an axis or was rounded"
            )
        inputs.update(dict.fromkeys(operand for operand in data if operand not in producers))
        sources[name] = set().union(*(sources.get(operand, {operand}) for operand in data))
    members = frozenset(contexts)
    live_outputs = (name for name in producers if graph.is_consumed(name, members))
    output_names = tuple(outputs or live_outputs)
    if len(contexts) > MAX_NODES or len(inputs) + len(output_names) > MAX_TENSORS:
        raise UnsupportedOperationError(f"more than {MAX_NODES} nodes or {MAX_TENSORS} tensors")

    row = _get_reduced_extents(graph, contexts.values(), inputs)
    for name in output_names:
        shape = graph.get_extents(producers[name].data[0] if producers[name].drops_axes else name)
        if row and (shape is None or len(shape) < len(row)):
            raise UnsupportedOperationError("a result with fewer axes than are reduced")
        for other in inputs.keys() - sources[name]:
            if not _is_broadcast_noop(shape, graph.get_extents(other), len(row)):
                raise UnsupportedOperationError("results that may differ in shape")
    return Group(graph, contexts, tuple(inputs), output_names, row)


def _get_reduced_extents(
    graph: SymbolicShapeIndex, contexts: Iterable[NodeContext], inputs: Iterable[str]
) -> Extents:
    axis_sets = {context.axes for context in contexts} - {()}
    if not axis_sets:
        return ()
    if axis_sets != {tuple(range(-len(min(axis_sets)), 0))}:
        raise UnsupportedOperationError("reductions that are not all over the same last axes")
    shapes = [graph.get_extents(name) for name in inputs]
    if None in shapes:
        raise UnsupportedOperationError("a reduction beside a tensor of unknown rank")
    row = []
    for axis in min(axis_sets):
        sizes = {shape[axis] for shape in shapes if shape and len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            raise UnsupportedOperationError(
                "a reduction over sizes that may differ, and so broadcast"
            )
        row.append(sizes.pop() if sizes else 1)
    return tuple(row)


def _is_broadcast_noop(result: Extents | None, operand: Extents | None, reduced_rank: int) -> bool:
    """Whether broadcasting with `operand` preserves the outer axes of `result`."""
    if operand == ():
        return True
    if result is None or operand is None or len(operand) > len(result):
        return False
    pairs = list(zip(result[::-1], operand[::-1], strict=False))[reduced_rank:]
    return all(other_size in (1, size) for size, other_size in pairs)
