"""Matches an index map or a reduction over inner axes, with the computation around it."""

import heapq
import math
from collections.abc import Container, Iterator

from ortlab.compiler.frontend.onnx.onnx_lowering import get_supported_element_type
from ortlab.errors import UnsupportedOperationError
from ortlab.graph import op_schemas
from ortlab.ops.fused.indexed import index_maps
from ortlab.ops.fused.indexed.axes import AxisClasses
from ortlab.ops.fused.indexed.template import TILE_SIZE, IndexedTemplate
from ortlab.transforms.fusion.function_builder import FunctionBuilder, PatternMatch
from ortlab.transforms.fusion.groups import get_node_context
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex

_MAX_NODES = 24
_MIN_TASK_COUNT = 2
_LARGE_SIZE, _MAX_GROWTH = 1024, 16
_MIN_ELEMENT_COUNT = 64  # Smaller tensors are usually shapes.


def match_pattern(
    graph: SymbolicShapeIndex, index: int, claimed: Container[int]
) -> PatternMatch | None:
    node = graph.nodes[index]
    is_seed = node.op_type in index_maps.INDEX_OPS and node.op_type not in index_maps.RESHAPE_OPS
    if not _is_supported(graph, index) or not (is_seed or _has_inner_reduction(graph, index)):
        return None
    for members in reversed(list(_grow_forward(graph, index, claimed))):
        if is_seed and _is_broadcast(graph, node.output[0], graph.nodes[max(members)].output[0]):
            continue  # A chain is faster, and can read this small tensor as an input.
        for indices in (_grow_backward(graph, members, claimed), members):
            try:
                return _create_match(graph, sorted(indices))
            except UnsupportedOperationError:
                continue
    return None


def _is_broadcast(graph: SymbolicShapeIndex, name: str, result: str) -> bool:
    """Whether `name` is much smaller than `result`. A symbolic size is taken as large."""
    small, large = (
        math.prod(x if isinstance(x, int) else _LARGE_SIZE for x in graph.get_extents(key) or ())
        for key in (name, result)
    )
    return large > _MAX_GROWTH * small


def _is_supported(graph: SymbolicShapeIndex, index: int) -> bool:
    node = graph.nodes[index]
    try:
        if not op_schemas.is_standard(node, *index_maps.INDEX_OPS):
            return not get_node_context(graph, index).is_terminal or _drops_axes(graph, index)
        get_supported_element_type(graph.get_element_code(node.output[0]))
    except UnsupportedOperationError:
        return False
    return all(node.output) and bool(node.input)


def _drops_axes(graph: SymbolicShapeIndex, index: int) -> bool:
    return get_node_context(graph, index).drops_axes


def _has_inner_reduction(graph: SymbolicShapeIndex, index: int) -> bool:
    if graph.nodes[index].op_type in index_maps.INDEX_OPS:
        return False
    axes = get_node_context(graph, index).axes
    return axes != tuple(range(-len(axes), 0))


def _is_exclusive(graph: SymbolicShapeIndex, index: int, members: frozenset[int]) -> bool:
    return not any(graph.is_consumed(name, members) for name in graph.nodes[index].output)


def _grow_forward(
    graph: SymbolicShapeIndex, seed: int, claimed: Container[int]
) -> Iterator[frozenset[int]]:
    """Yield growing sets of descendants of `seed`, in which only the last has other consumers."""
    members, pending = frozenset[int](), [seed]
    while pending and len(members) < _MAX_NODES:
        if (index := heapq.heappop(pending)) in members:
            continue
        if index in claimed or not _is_supported(graph, index):
            return
        members |= {index}
        node = graph.nodes[index]
        is_root = len(node.output) == 1 and node.op_type not in index_maps.RESHAPE_OPS
        if is_root and all(_is_exclusive(graph, other, members) for other in members - {index}):
            yield members
        for successor in graph.get_successors(index):
            heapq.heappush(pending, successor)


def _grow_backward(
    graph: SymbolicShapeIndex, members: frozenset[int], claimed: Container[int]
) -> frozenset[int]:
    """Add the producers that only `members` use, except for reshapes of the group's inputs."""
    pending = [-other for index in members for other in _get_data_producers(graph, index)]
    heapq.heapify(pending)
    original = members
    while pending and len(members) < _MAX_NODES:
        index = -heapq.heappop(pending)
        is_constant = graph.is_foldable(graph.nodes[index].output[0])
        if index in members or index in claimed or is_constant:
            continue
        if _is_supported(graph, index) and _is_exclusive(graph, index, members):
            members |= {index}
            for other in _get_data_producers(graph, index):
                heapq.heappush(pending, -other)
    for index in sorted(members - original):
        is_reshape = graph.nodes[index].op_type in index_maps.RESHAPE_OPS
        if is_reshape and members.isdisjoint(_get_data_producers(graph, index)):
            members -= {index}
    return members


def _get_data_inputs(graph: SymbolicShapeIndex, index: int) -> list[str]:
    if graph.nodes[index].op_type in index_maps.INDEX_OPS:
        return index_maps.get_data_inputs(graph.nodes[index])
    return list(filter(None, get_node_context(graph, index).data))


def _get_data_producers(graph: SymbolicShapeIndex, index: int) -> list[int]:
    return [graph.producer[x] for x in _get_data_inputs(graph, index) if x in graph.producer]


def _create_match(graph: SymbolicShapeIndex, indices: list[int]) -> PatternMatch:
    nodes = [graph.nodes[index] for index in indices]
    if all(node.op_type in index_maps.INDEX_OPS for node in nodes):
        raise UnsupportedOperationError("a group that only moves elements")
    produced, output = {name for node in nodes for name in node.output}, nodes[-1].output[0]
    names = dict.fromkeys(name for index in indices for name in _get_data_inputs(graph, index))
    inputs = [
        name
        for name in names
        if name not in produced
        and not (graph.get_rank(name) == 0 and graph.get_constant_tensor(name))
    ]
    classes, builder = AxisClasses(graph, indices), FunctionBuilder(graph)
    shapes = [classes.get_shape(name) for name in (*inputs, output)]
    sizes = [math.prod(x if isinstance(x, int) else math.inf for x in shape) for shape in shapes]
    if max(sizes) < _MIN_ELEMENT_COUNT or not shapes[-1]:
        raise UnsupportedOperationError("a group of small tensors")
    input_types = tuple((graph.get_element_code(name), classes.get_dims(name)) for name in inputs)
    reshaped = (node.output[0] for node in nodes if node.op_type in index_maps.RESHAPE_OPS)
    reshapes, dims = tuple(map(classes.get_dims, reshaped)), classes.get_dims(output)
    over, tile = _select_parallel_dims(classes, output, [x for _, x in input_types])
    for position, name in enumerate(inputs):
        builder.add_input(f"x{position}", name)
    for index in indices:
        builder.copy_node(index)
    match = builder.finish(IndexedTemplate(input_types, reshapes, dims, over, tile), [output])
    match.template.generate_op(match.function, "float32")  # Raises unless it can be lowered.
    return match


def _select_parallel_dims(
    classes: AxisClasses, output: str, input_dims: list[tuple[int, ...]]
) -> tuple[tuple[int, ...], int | None]:
    """Loop over free axes, but keep each tensor's last axis, along which loops vectorize."""
    dims, shape = classes.get_dims(output), classes.get_shape(output)
    last_dims = {dim for x in (dims, *input_dims) for dim in [d for d in x if d != 1][-1:]}
    free_axes = [axis for axis in range(len(dims)) if classes.is_free(output, axis)]
    over = [axis for axis in free_axes if dims[axis] not in last_dims]
    # An unknown size is taken as large, except for the batch.
    counts = [
        size if isinstance(size, int) else math.inf if axis else 1
        for axis, size in enumerate(shape)
    ]
    task_count, tile = math.prod(counts[axis] for axis in over), None
    candidates = [axis for axis in free_axes if axis not in over and counts[axis] > TILE_SIZE]
    if candidates and task_count < TILE_SIZE:
        tile = max(candidates, key=counts.__getitem__)
        task_count *= counts[tile] / TILE_SIZE
    if task_count < _MIN_TASK_COUNT:
        raise UnsupportedOperationError("a group that would run on one thread")
    return tuple(dims[axis] for axis in over), None if tile is None else dims[tile]
