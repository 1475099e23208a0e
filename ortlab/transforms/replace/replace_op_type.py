"""Replaces every node of one op type, or raises if that would change a node's semantics."""

import difflib
from collections.abc import Iterator

from onnx import ModelProto, NodeProto
from onnx.helper import make_node

from ortlab.errors import ModelError, SignatureError
from ortlab.graph import describe_node, op_schemas, traversal
from ortlab.graph.function_inlining import OperatorKey
from ortlab.graph.graph_index import GraphIndex
from ortlab.registry import OpDefinition
from ortlab.transforms.node_attributes import get_attributes, get_default_attributes
from ortlab.transforms.replace.attributes import forward_node_attributes, is_last_axis
from ortlab.transforms.replace.replacement import ReplaceContext, Replacement, check_parameters


def resolve_op_type(model: ModelProto, target: str, definition: OpDefinition) -> OperatorKey:
    """Resolve `target`, such as "Gelu" or "com.microsoft::Gelu", to a domain and an op type."""
    operators = dict.fromkeys(map(op_schemas.get_operator, traversal.walk_nodes(model)))
    qualified_names = {key: f"{key[0] or 'ai.onnx'}::{key[1]}" for key in operators}
    matches = [
        key
        for key, qualified in qualified_names.items()
        if target in (key[1], qualified, qualified.replace("::", "."))
    ]
    if len(matches) > 1:
        # An op is often named after what it replaces, and may be in the model already.
        matches = [key for key in matches if key != (definition.domain, definition.name)]
    if len(matches) > 1:
        choices = " or ".join(repr(qualified_names[key]) for key in matches)
        raise ModelError(f"The model has {target} nodes of several domains. Name one: {choices}.")
    if matches:
        return matches[0]

    by_lowercase = {key[1].lower(): key for key in operators}
    if similar := difflib.get_close_matches(target.rpartition(":")[2].lower(), by_lowercase, n=1):
        key = by_lowercase[similar[0]]
        hint = f"The nearest is {qualified_names[key] if key[0] or ':' in target else key[1]}"
    else:
        hint = "It has " + (", ".join(sorted({op_type for _, op_type in operators})) or "no nodes")
    raise ModelError(f"The model has no {target} node. {hint}.")


def find_op_type_replacements(context: ReplaceContext, key: OperatorKey) -> Iterator[Replacement]:
    """Yield a replacement per node of type `key`. An override of None ignores the node's value."""
    for graph in context.graphs:
        for position, node in enumerate(graph.nodes):
            if op_schemas.get_operator(node) != key:
                continue
            try:
                new_nodes = _create_nodes(context, graph, node)
            except SignatureError as error:
                raise SignatureError(
                    f"{context.definition.name} cannot replace {describe_node(node)}: {error}."
                ) from None
            yield Replacement(graph, frozenset([position]), new_nodes)


def _create_nodes(context: ReplaceContext, graph: GraphIndex, node: NodeProto) -> list[NodeProto]:
    signature = context.definition.signature
    inputs, outputs = op_schemas.trim_absent(node.input), op_schemas.trim_absent(node.output)
    if not any(port.variadic for port in signature.outputs):
        while len(outputs) > len(signature.outputs) and not graph.is_consumed(outputs[-1]):
            outputs.pop()
    signature.check_arity([*map(bool, inputs)], [*map(bool, outputs)])

    defaults = get_default_attributes(graph.source, node)
    values = get_attributes(graph.source, node)
    rank = graph.get_rank(inputs[0]) if inputs else None
    prologue, epilogue = [], []
    if op_schemas.is_softmax(node) and graph.opsets.get("", 13) < 13:
        defaults["axis"] = -1  # The op is assumed to implement Softmax-13.
        if "axis" not in context.overrides and not is_last_axis(values["axis"], rank):
            # Before opset 13, the input is flattened to a matrix at `axis`.
            (x,), (y,) = inputs, outputs
            base_names = (f"{y}_rows", f"{y}_done", f"{y}_shape")
            matrix, result, shape = map(context.names.make_unique_name, base_names)
            prologue = [make_node("Flatten", [x], [matrix], axis=values["axis"])]
            reshape = make_node("Reshape", [result, shape], [y])
            epilogue = [make_node("Shape", [x], [shape]), reshape]
            inputs, outputs, values["axis"], rank = [matrix], [result], 1, 2

    attributes = forward_node_attributes(context, values, defaults, rank)
    check_parameters(graph, inputs, outputs, signature, attributes)
    new_node = context.definition.make_node(inputs, outputs, **attributes)
    new_node.name = node.name
    new_node.metadata_props.extend(node.metadata_props)
    return [*prologue, new_node, *epilogue]
