"""Binding a model's nodes to the currently defined ops."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from onnx import AttributeProto, ModelProto, NodeProto

from ortlab import registry
from ortlab.binding import PRIVATE_SEPARATOR, Domain, get_domain
from ortlab.binding.attributes import declare_string_lists
from ortlab.binding.devices import Device
from ortlab.binding.op_descriptor import TypeAssignment
from ortlab.graph.function_inlining import inline_functions
from ortlab.graph.traversal import walk_body_nodes, walk_nodes
from ortlab.registry import OpDefinition, SignatureBinding, canonicalize_domain
from ortlab.registry.builtin import STANDARD_DOMAINS, get_builtin_names
from ortlab.registry.index import MAX_VERSION
from ortlab.schema.element_types import get_element_type

OpKey = tuple[str, str, int | None]  # Domain, op type, and the imported opset version.


@dataclass
class BoundModel:
    proto: ModelProto
    domains: list[Domain] = field(default_factory=list)
    string_lists: dict[str, dict[str, list[bytes]]] = field(default_factory=dict)


def get_opset_imports(proto: ModelProto) -> dict[str, int]:
    entries = [entry for importer in (*proto.functions, proto) for entry in importer.opset_import]
    return {canonicalize_domain(entry.domain): entry.version for entry in entries}


def collect_op_keys(proto: ModelProto) -> set[OpKey]:
    opsets = get_opset_imports(proto)
    op_types = {(node.domain, node.op_type) for node in walk_nodes(proto)}
    return {(domain, name, opsets.get(canonicalize_domain(domain))) for domain, name in op_types}


def get_current_bindings(keys: set[OpKey]) -> dict[OpKey, SignatureBinding]:
    return {key: op.binding for key in keys if (op := registry.find_definition(*key))}


def assign_node_names(proto: ModelProto) -> None:
    """Give each node a unique name, by which errors, profiles and views identify it."""
    nodes = list(walk_nodes(proto))
    used_names, seen = {node.name for node in nodes}, {""}
    for index, node in enumerate(nodes):
        if node.name in seen:
            name = f"{node.name or node.op_type}_{index}"
            while name in used_names:
                name += "_"
            node.name = name
            used_names.add(name)
        seen.add(node.name)


def copy_proto(proto: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(proto)
    return copy


def bind_ops(
    proto: ModelProto,
    bindings: dict[OpKey, SignatureBinding],
    devices: dict[SignatureBinding, tuple[Device, ...]],
    *,
    shared: bool,
) -> BoundModel:
    """Return the model to load instead of `proto`, which is not modified.

    `devices` has the devices on which each op may run. Nodes move to a private domain if the
    options are `shared` and may already have theirs, if ONNX Runtime would merge equal nodes, if an
    attribute determines a type, or if the optimizer would mistake the op for a built-in one.
    """
    if not bindings:
        return BoundModel(proto)
    by_op_type = {key[:2]: binding for key, binding in bindings.items()}
    bound = BoundModel(_inline_callers(proto, by_op_type))
    groups: dict[tuple[str, TypeAssignment], list[int]] = defaultdict(list)
    nodes = list(walk_body_nodes(bound.proto.graph))
    for index, node in enumerate(nodes):
        if binding := by_op_type.get((node.domain, node.op_type)):
            binding.definition.check_node(node)
            groups[node.domain, _get_fixed_types(binding.definition, node)].append(index)
            lists = [item for item in node.attribute if item.type == AttributeProto.STRINGS]
            bound.string_lists[node.name] = {item.name: list(item.strings) for item in lists}
    declare_string_lists(bound, (nodes[index] for group in groups.values() for index in group))
    relocations = []
    for (name, fixed), indices in groups.items():
        used_bindings = {by_op_type[name, nodes[index].op_type] for index in indices}
        name = canonicalize_domain(name)
        has_builtin_name = any(b.descriptor.name in get_builtin_names() for b in used_bindings)
        is_private = shared or bool(fixed) or name in STANDARD_DOMAINS or has_builtin_name
        members = frozenset((binding.descriptor, devices[binding]) for binding in used_bindings)
        bound.domains.append(get_domain(name, members, fixed, is_private))
        relocations += [(bound.domains[-1].name, indices)] * is_private
    if relocations and bound.proto is proto:
        bound.proto = copy_proto(proto)
        nodes = list(walk_body_nodes(bound.proto.graph))
    for name, indices in relocations:
        bound.proto.opset_import.add(domain=name, version=MAX_VERSION)
        for index in indices:
            nodes[index].domain = name
            nodes[index].op_type += PRIVATE_SEPARATOR
    return bound


def _inline_callers(proto: ModelProto, op_types: Collection[tuple[str, str]]) -> ModelProto:
    """ONNX Runtime cannot infer the type of a call to a function that contains a custom op."""
    keys = {(canonicalize_domain(domain), name) for domain, name in op_types}
    function_nodes = (node for function in proto.functions for node in walk_body_nodes(function))
    if not any((node.domain, node.op_type) in op_types for node in function_nodes):
        return proto
    inlined = copy_proto(proto)
    # A function with the name of a defined op is only that op's fallback.
    inline_functions(inlined, lambda key, reached: key not in keys and bool(keys & reached))
    assign_node_names(inlined)
    return inlined


def validate_nodes(proto: ModelProto) -> list[NodeProto]:
    """Validate each node of a defined op against its signature, and return those nodes."""
    current = get_current_bindings(collect_op_keys(proto))
    bindings = {key[:2]: binding for key, binding in current.items()}
    graph = _inline_callers(proto, bindings).graph
    nodes = [node for node in walk_body_nodes(graph) if (node.domain, node.op_type) in bindings]
    for node in nodes:
        bindings[node.domain, node.op_type].definition.check_node(node)
    return nodes


def _get_fixed_types(definition: OpDefinition, node: NodeProto) -> TypeAssignment:
    signature, values = definition.signature, {proto.name: proto.i for proto in node.attribute}
    fixed = {}
    with definition.prefix_errors(f" in node '{node.name}'"):
        for tensor in (port.type for port in signature.outputs if port.type.type_attribute):
            attribute = signature.get_attribute(tensor.type_attribute or "")
            value = attribute.coerce_value(values.get(attribute.name, attribute.default))
            if tensor.variable and (element := get_element_type(value)):
                fixed[tensor.variable] = element
    return tuple(fixed.items())
