"""Mapping the nodes of ONNX Runtime's optimized graph to those of the original model.

The optimizer records no mapping, so it is inferred. Most nodes keep their name, a fused node
produces the output of its last source, and many generated names contain an original name.
"""

import re
from collections.abc import Iterator

import onnx

from ortlab.graph import walk_graphs
from ortlab.graph.dataflow_index import DataflowIndex

COPY_OP_TYPES = ("MemcpyFromHost", "MemcpyToHost")
_CONVERSION_OP_TYPES = ("Reshape", "Transpose", "Cast", "ReorderOutput", *COPY_OP_TYPES)

_NODE_NAME_PATTERN = re.compile(r"(?:fused )?(.+?)(?:/\w+Fusion/?|_quant)?(?:_token_\d+)?")
_TENSOR_NAME_PATTERN = re.compile(r"(.+?)(?:_bn|_mul)?_nchwc(?:_token_\d+)?")


def find_source_nodes(
    original: onnx.ModelProto, optimized: onnx.ModelProto
) -> dict[str, tuple[str, ...]]:
    """By the name of each node of `optimized`, the nodes of `original` that it implements.

    A node that the optimizer added around another, such as a change of layout, gets the sources of
    that node. A copy between devices has none. Nodes folded to constants appear
    nowhere.
    """
    old, new = _FlatGraph(original.graph), _FlatGraph(optimized.graph)
    owners: dict[int, int] = {}
    for i, node in enumerate(new.nodes):
        for seed in _find_named_sources(node, old):
            owners.setdefault(seed, i)
    for i, node in enumerate(new.nodes):
        for name in node.output:
            if (source := old.producer.get(name)) is not None:
                owners.setdefault(source, _skip_conversion(i, source, old, new))
    _assign_fused_ancestors(owners, old, new)

    sources: list[list[int]] = [[] for _ in new.nodes]
    for source, i in sorted(owners.items()):
        sources[i].append(source)
    _inherit_sources(sources, old, new)
    return {
        node.name: tuple(old.nodes[i].name for i in indices if node.op_type not in COPY_OP_TYPES)
        for node, indices in zip(new.nodes, sources, strict=True)
    }


class _FlatGraph(DataflowIndex):
    """The nodes of a graph and of all its subgraphs, in one index."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        nodes = (node for body in walk_graphs(graph) for node in body.node)
        super().__init__(nodes, include_captures=False)
        self.by_name = {node.name: index for index, node in enumerate(self.nodes) if node.name}


def _find_named_sources(node: onnx.NodeProto, old: _FlatGraph) -> Iterator[int]:
    """Yield the indices of the original nodes that the name of `node` refers to."""
    if node.name in old.by_name:
        yield old.by_name[node.name]
    elif (match := _TENSOR_NAME_PATTERN.fullmatch(node.name)) and match[1] in old.producer:
        yield (last := old.producer[match[1]])
        # A blocked convolution keeps its first name when it fuses a sum, then an activation.
        activation = next((a.s.decode() for a in node.attribute if a.name == "activation"), None)
        for op_types in (("Add", "Sum") if len(node.input) == 4 else (), (activation,)):
            consumers = old.consumers.get(old.nodes[last].output[0], [])
            if len(consumers) == 1 and old.nodes[consumers[0]].op_type in op_types:
                yield (last := consumers[0])
    elif (match := _NODE_NAME_PATTERN.fullmatch(node.name)) and match[1] in old.by_name:
        yield old.by_name[match[1]]


def _skip_conversion(i: int, source: int, old: _FlatGraph, new: _FlatGraph) -> int:
    """Return the node that implements `source`: `i`, or its producer if `i` is a conversion."""
    node = new.nodes[i]
    is_added = node.op_type in _CONVERSION_OP_TYPES and node.op_type != old.nodes[source].op_type
    if is_added and node.input[0] not in old.producer:
        return new.producer.get(node.input[0], i)
    return i


def _assign_fused_ancestors(owners: dict[int, int], old: _FlatGraph, new: _FlatGraph) -> None:
    """Assign to each fused node the removed nodes between its inputs and its outputs."""
    for seed, i in sorted(owners.items()):
        source, node = old.nodes[seed], new.nodes[i]
        if (source.name, source.op_type) == (node.name, node.op_type):
            continue  # Not fused. Its removed predecessors were merged or eliminated.
        pending = [seed]
        while pending:
            for predecessor in old.get_predecessors(pending.pop()):
                candidate = old.nodes[predecessor]
                is_preserved = any(name in new.consumers for name in candidate.output)
                if not (predecessor in owners or is_preserved or candidate.op_type == "Constant"):
                    owners[predecessor] = i
                    pending.append(predecessor)


def _inherit_sources(sources: list[list[int]], old: _FlatGraph, new: _FlatGraph) -> None:
    """Give a node without sources those of its consumer, or else of its producer."""
    for i in reversed(range(len(new.nodes))):
        new_outputs = [name for name in new.nodes[i].output if name not in old.producer]
        inherited = (sources[j] for name in new_outputs for j in new.consumers.get(name, ()))
        sources[i] = sources[i] or next(filter(None, inherited), [])
    for i in range(len(new.nodes)):
        producers = (sources[producer] for producer in new.get_predecessors(i))
        sources[i] = sources[i] or next(filter(None, producers), [])
