"""Collects the ops to export, and the node signatures to build each for."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortlab.binding import Node, SessionOverrides
from ortlab.binding.devices import CUDA, Device
from ortlab.binding.nodes import NODES
from ortlab.compiler.specialization import CallSignature, guess_call_signatures
from ortlab.engine import Runner
from ortlab.engine.missing_ops import infer_known_types
from ortlab.errors import ExportError, SignatureError
from ortlab.graph.traversal import walk_nodes
from ortlab.registry import OpDefinition
from ortlab.schema.element_types import STRING, ElementType
from ortlab.schema.signature import Signature, TensorParameter, Types, expand_variadic

EXTRA_RANKS = (1, 2, 3, 4, 0)  # Added to a port's declared rank; the likeliest first.
VARIADIC_COUNTS = (2, 1, 3, 4)


@dataclass(frozen=True)
class NodeSignature:
    """The types and attributes of an actual or a hypothetical node."""

    input_types: Types
    output_types: Types
    attributes: dict[str, Any]
    ranks: dict[int, int] = field(default_factory=dict)  # By input index, where known.


@dataclass
class ExportRequest:
    definition: OpDefinition
    nodes: list[NodeSignature] = field(default_factory=list)
    is_general: bool = False  # The op itself was passed, so it is built for any model.


def collect_export_requests(sources: Sequence[OpDefinition | Runner]) -> list[ExportRequest]:
    requests: dict[tuple[str, str], ExportRequest] = {}

    def get_request(definition: OpDefinition) -> ExportRequest:
        key = definition.domain, definition.name
        request = requests.setdefault(key, ExportRequest(definition))
        if request.definition is not definition:
            raise ExportError(
                f"Cannot export two versions of {definition} together: ONNX Runtime would always "
                "run the first. Export a library for each."
            )
        return request

    for source in sources:
        if isinstance(source, OpDefinition):
            get_request(source).is_general = True
            continue
        for definition, node in _collect_node_signatures(source):
            get_request(definition).nodes.append(node)
    if not requests:
        raise ExportError("Nothing to export: give ops, or a model that has some of ortlab's.")
    return list(requests.values())


def _collect_node_signatures(runner: Runner) -> list[tuple[OpDefinition, NodeSignature]]:
    """Load the model and read its nodes, since only ONNX Runtime can infer every type."""
    sentinel: dict[Any, Any] = {}
    session = runner.load_session(overrides=SessionOverrides(kernels=sentinel))
    nodes = [node for node in list(NODES.values()) if node.overrides.kernels is sentinel]
    types = infer_known_types(runner.source.proto)
    inputs = {node.name: node.input for node in walk_nodes(runner.source.proto)}
    definitions = {binding.descriptor: binding.definition for binding in session.bindings.values()}
    ranks = {name: len(t.shape.dim) for name, t in types.items() if t.HasField("shape")}

    def get_node_signature(node: Node) -> NodeSignature:
        names = inputs.get(node.name, ())
        input_ranks = {index: ranks[name] for index, name in enumerate(names) if name in ranks}
        return NodeSignature(node.input_types, node.output_types, node.attributes, input_ranks)

    return [(definitions[node.descriptor], get_node_signature(node)) for node in nodes]


def enumerate_node_signatures(signature: Signature, device: Device) -> Iterator[NodeSignature]:
    """Yield each combination of types, omitted tensors and variadic counts, likeliest first."""
    ports = signature.inputs + signature.outputs
    example = dict(next(guess_call_signatures(signature)).attributes)
    # Ports that share a type variable form a group; any other port is its own group.
    axes: dict[tuple[str, str], Sequence[Any]] = {}
    axes |= {("type", p.type.variable or p.name): _get_distinct_types(p, device) for p in ports}
    axes |= {("count", port.name): _get_tensor_counts(port) for port in ports}
    for attribute in signature.attributes:
        if attribute.default is None:
            axes["value", attribute.name] = [None, example[attribute.name]]
    # The product of the axes can be too large to sort, so it is generated in order.
    totals = range(sum(len(axis) - 1 for axis in axes.values()) + 1)
    products = (_enumerate_with_index_sum(list(axes.values()), total) for total in totals)
    for values in itertools.chain.from_iterable(products):
        choice = dict(zip(axes, values, strict=True))
        attributes = {name: choice.get(("value", name), value) for name, value in example.items()}
        types: list[list[ElementType | None]] = [[], []]
        for port in ports:
            element = choice["type", port.type.variable or port.name]
            elements = [element] * choice["count", port.name]
            types[port in signature.outputs] += elements if port.variadic else elements or [None]
            if port.type.type_attribute:
                attributes[port.type.type_attribute] = element.dtype
        try:
            signature.infer_output_types(types[0], attributes)
        except (SignatureError, KeyError):
            continue
        yield NodeSignature(types[0], types[1], attributes)


def _get_distinct_types(port: TensorParameter, device: Device) -> list[ElementType]:
    """Return one element type for each specialization that `port` can cause."""
    if device is CUDA:
        return [element for element in port.type.elements if element.is_supported_on_cuda]
    elements = [element for element in port.type.elements if element is not STRING] or [STRING]
    if port.type.type_attribute:
        return elements
    by_compute_type: dict[ElementType, ElementType] = {}
    for element in elements:
        by_compute_type.setdefault(element.compute_type, element)
    return list(by_compute_type.values())


def _get_tensor_counts(port: TensorParameter) -> Sequence[int]:
    if not port.variadic:
        return (1, 0) if port.type.optional else (1,)
    min_count = port.type.min_arity or 0
    return list(dict.fromkeys(max(count, min_count) for count in (*VARIADIC_COUNTS, 0)))


def _enumerate_with_index_sum(axes: list[Sequence[Any]], total: int) -> Iterator[tuple[Any, ...]]:
    """Yield the tuples in the product of `axes` whose indices sum to `total`."""
    if not axes:
        yield ()
        return
    axis, *rest = axes
    max_rest = sum(len(other) - 1 for other in rest)
    for index in range(max(0, total - max_rest), min(total + 1, len(axis))):
        yield from ((axis[index], *tail) for tail in _enumerate_with_index_sum(rest, total - index))


def enumerate_call_signatures(signature: Signature, node: NodeSignature) -> Iterator[CallSignature]:
    """Yield `node` with each likely assignment of its unknown ranks."""
    inputs = expand_variadic(signature.inputs, len(node.input_types))
    outputs = expand_variadic(signature.outputs, len(node.output_types))
    unranked = [p for i, p in enumerate(inputs) if node.input_types[i] and i not in node.ranks]
    unknown = dict.fromkeys(port for port in unranked if port.has_unknown_rank or port.type.loops)
    choices = [(rank,) * len(unknown) for rank in EXTRA_RANKS]
    if len(unknown) == 2:
        choices += itertools.permutations(EXTRA_RANKS, 2)
    for choice in dict.fromkeys(choices):
        extra = dict(zip(unknown, choice, strict=True))
        ranks = [node.ranks.get(i, len(p.dims) + extra.get(p, 0)) for i, p in enumerate(inputs)]
        loop_ranks = (ranks[i] - len(port.dims) for i, port in enumerate(inputs) if port.type.loops)
        loop_rank = max(loop_ranks, default=0)
        output_ranks = [len(port.dims) + loop_rank * port.type.loops for port in outputs]
        types = node.input_types, node.output_types
        yield CallSignature(*types, ranks, output_ranks, node.attributes)
