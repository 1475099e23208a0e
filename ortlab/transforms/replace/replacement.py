"""A pending replacement of nodes, and the check of the op's signature against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from ortlab.errors import SignatureError
from ortlab.graph import LoadedModel, names, type_inference
from ortlab.graph.graph_index import GraphIndex
from ortlab.registry import OpDefinition
from ortlab.schema.element_types import BY_CODE
from ortlab.schema.signature import Signature, expand_variadic
from ortlab.transforms.node_attributes import find_signature


@dataclass(frozen=True)
class Replacement:
    """Nodes of one graph, and the new nodes that produce their outputs."""

    graph_index: GraphIndex
    old_indices: frozenset[int]
    new_nodes: list[onnx.NodeProto]

    @property
    def old_nodes(self) -> list[onnx.NodeProto]:
        return [self.graph_index.nodes[index] for index in self.old_indices]


class ReplaceContext:
    """The op and the attribute overrides of one `replace` call, and the model's graph indices."""

    def __init__(self, source: LoadedModel, op: OpDefinition, overrides: Mapping[str, Any]) -> None:
        self.definition, self.overrides = op, overrides
        self.graphs = list(GraphIndex(source, source.proto.graph, find_signature).walk_subgraphs())
        self.names = names.create_name_generator(source.proto)


def check_parameters(
    graph: GraphIndex,
    inputs: Sequence[str],
    outputs: Sequence[str],
    signature: Signature,
    attributes: Mapping[str, Any],
) -> None:
    """Raise `SignatureError` if the known types or ranks of `inputs` contradict `signature`.

    Also raise if an output would change its rank, which its consumers could silently broadcast.
    """
    coerced = {key: signature.get_attribute(key).coerce_value(v) for key, v in attributes.items()}
    ports = expand_variadic(signature.inputs, len(inputs))
    elements = [BY_CODE.get(graph.get_element_code(name)) for name in inputs]
    if all(element or not name for name, element in zip(inputs, elements, strict=True)):
        signature.infer_output_types(elements, signature.with_defaults(coerced))
    for port, name in zip(ports, inputs, strict=False):
        rank = graph.get_rank(name)
        if rank is None or port.has_unknown_rank:
            continue
        if rank < len(port.dims) or (rank > len(port.dims) and not port.type.loops):
            raise SignatureError(f"`{port.name}` is {port.type}, but {name!r} has rank {rank}")
    if all(name in graph.types for name in inputs if name):
        inferred = type_inference.infer_from_signature(signature, inputs, outputs, graph.types)
        for name, type_ in inferred.items():
            ranks = type_inference.get_rank(type_), graph.get_rank(name)
            if None not in ranks and ranks[0] != ranks[1]:
                raise SignatureError(f"{name!r} has rank {ranks[1]}, but the op gives {ranks[0]}")
