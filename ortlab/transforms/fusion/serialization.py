"""Serializes groups as calls of model-local functions."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ortlab.compiler import FUSED_DOMAIN
from ortlab.compiler.frontend.onnx import fused_function, onnx_lowering, operation_description
from ortlab.compiler.frontend.onnx.operation_description import OperationDescription, Status
from ortlab.compiler.frontend.onnx.template import Precision, Template, is_template, store_template
from ortlab.graph import LoadedModel, graph_index, read_model, traversal
from ortlab.graph.names import NameGenerator, create_name_generator
from ortlab.transforms.fusion.function_builder import PatternMatch
from ortlab.transforms.fusion.groups import Group
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex
from ortlab.transforms.node_attributes import find_signature
from ortlab.transforms.replace.replacement import Replacement
from ortlab.transforms.replace.rewrite import apply_replacements

_MIN_IR_VERSION = 8  # The first IR version that has model-local functions.
_MAX_OP_TYPES_IN_NAME = 4


@dataclass(frozen=True, eq=False)
class Fusion:
    """A group, its model-local function, and the node that calls that function."""

    graph_index: SymbolicShapeIndex
    indices: frozenset[int]  # The nodes that it replaces.
    function: onnx.FunctionProto
    node: onnx.NodeProto
    origin: Group | Template
    float_bits: int | None  # The width of the narrowest float that it computes with, if any.

    @property
    def old_nodes(self) -> list[onnx.NodeProto]:
        return [self.graph_index.nodes[index] for index in sorted(self.indices)]

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.old_nodes]


def create_fusion(group: Group, names: NameGenerator) -> Fusion:
    # Other floats are inputs, so that layers which differ only in them share a kernel.
    graph, nodes = group.graph_index, [context.node for context in group.contexts.values()]
    exponents = {node.input[1] for node in nodes if node.op_type == "Pow"}

    def is_embedded(name: str) -> bool:
        element = onnx_lowering.get_supported_element_type(graph.get_element_code(name))
        return is_number(graph, name) and (name in exponents or element.kind != "float")

    # An op must have an input.
    inputs = [name for name in group.inputs if not is_embedded(name)] or group.inputs
    function, description = build_function(group, inputs)
    function.name = fused_function.make_function_name(_make_label(nodes), description, function)
    function.doc_string = replace(description, id=function.name).to_json()
    name = names.make_unique_name(f"{group.names[-1]}/fused")
    node = helper.make_node(function.name, inputs, group.outputs, name, domain=FUSED_DOMAIN)
    contexts = group.contexts.values()
    elements = (item for context in contexts for item in (context.element, *context.elements))
    bits = [element.bits for element in elements if element and element.kind == "float"]
    return Fusion(graph, frozenset(group.contexts), function, node, group, min(bits, default=None))


def create_template_fusion(
    graph: SymbolicShapeIndex, match: PatternMatch, precision: Precision, names: NameGenerator
) -> Fusion:
    function = match.function
    precision = precision if match.template.has_reduced_precision else "float32"
    store_template(function, _make_label(function.node), match.template, precision)
    name = names.make_unique_name(f"{graph.nodes[max(match.indices)].name}/fused")
    node = helper.make_node(function.name, match.inputs, match.outputs, name, domain=FUSED_DOMAIN)
    bits = 16 if precision == "bfloat16" else 32
    return Fusion(graph, match.indices, function, node, match.template, bits)


def _make_label(nodes: Iterable[onnx.NodeProto]) -> str:
    op_types = dict.fromkeys(node.op_type for node in nodes if node.op_type != "Constant")
    return "".join(list(op_types)[:_MAX_OP_TYPES_IN_NAME])


def is_number(graph: graph_index.GraphIndex, name: str) -> bool:
    return graph.get_rank(name) == 0 and graph.get_constant_tensor(name) is not None


def _may_be_broadcast(graph: SymbolicShapeIndex, name: str, inputs: Sequence[str]) -> bool:
    """Whether only a hint says that no other input is larger than the input `name`.

    ONNX Runtime fails a run in which an output does not fit the buffer that it planned to reuse.
    """
    return any(
        graph.get_hinted_extents(name) & graph.get_hinted_extents(other)
        or (graph.get_rank(other) == 0 and graph.has_hinted_rank(other))
        for other in inputs
        if other != name
    )


def describe_group(group: Group, inputs: Sequence[str]) -> OperationDescription:
    graph, members = group.graph_index, frozenset(group.contexts)

    def describe_tensor(index: int, name: str) -> operation_description.TensorDescription:
        is_reusable = (
            name in graph.producer
            and not graph.get_constant_tensor(name)
            and not graph.is_consumed(name, members)
            and not _may_be_broadcast(graph, name, inputs)
        )
        input_status: Status = "ReadWrite" if is_reusable else "ReadOnly"
        status: Status = input_status if index < len(inputs) else "NotInit"
        element = onnx_lowering.get_supported_element_type(graph.get_element_code(name))
        dtype = operation_description.DTYPE_NAMES[element]
        return operation_description.TensorDescription(
            index, graph.get_extents(name), status, dtype
        )

    tensors = tuple(map(describe_tensor, itertools.count(), [*inputs, *group.outputs]))
    return OperationDescription(group.names[-1], tensors[: len(inputs)], tensors[len(inputs) :])


def build_function(
    group: Group, inputs: Sequence[str]
) -> tuple[onnx.FunctionProto, OperationDescription]:
    """Build the group's function, with canonical tensor names, and its relative description.

    Constants that are not in `inputs` are embedded in the function.
    """
    graph, nodes = group.graph_index, list[onnx.NodeProto]()
    renames = {"": "", **{name: f"x{index}" for index, name in enumerate(inputs)}}

    def add_constant(array: Any) -> str:
        name = f"t{len(nodes)}"
        value = onnx.numpy_helper.from_array(array)
        nodes.append(helper.make_node("Constant", [], [name], value=value))
        return name

    for context in group.contexts.values():
        operands = []
        typed_inputs = zip(context.node.input, context.elements, strict=True)
        for index, (name, element) in enumerate(typed_inputs):
            if element and context.node.op_type == "CastLike" and index == 1:
                operands.append(add_constant(np.zeros((), element.dtype)))
            elif name in renames and (index < len(context.data) or not name):
                operands.append(renames[name])
            else:
                operands.append(add_constant(graph.get_constant(name)))
        renames[context.node.output[0]] = f"t{len(nodes)}"
        nodes.append(helper.make_node(context.node.op_type, operands, [f"t{len(nodes)}"]))
        nodes[-1].attribute.extend(context.node.attribute)
    formal_inputs = [renames[name] for name in inputs]
    formal_outputs = [renames[name] for name in group.outputs]
    opsets = [helper.make_opsetid("", graph.opsets[""])]
    function = helper.make_function(FUSED_DOMAIN, "", formal_inputs, formal_outputs, nodes, opsets)
    return function, describe_group(group, inputs).to_relative()


def apply_fusions(source: LoadedModel, fusions: Sequence[Fusion]) -> LoadedModel:
    copy = read_model(source)
    if not fusions:
        return copy
    graphs = list(graph_index.GraphIndex(copy, copy.proto.graph, find_signature).walk_subgraphs())
    # Node names are unique here, so they identify the graphs of the copy.
    graph_of = {node.name: graph for graph in graphs for node in graph.nodes}
    replacements = [Replacement(graph_of[f.names[0]], f.indices, [f.node]) for f in fusions]
    if any(isinstance(fusion.origin, Template) for fusion in fusions):
        # Nodes that several groups bypass, such as those of a shared mask, may now be dead too.
        replacements += [
            Replacement(g, frozenset(range(len(g.nodes))), []) for g in graphs if g.nodes
        ]
    add_functions(copy.proto, fusions)
    apply_replacements(graphs, replacements, create_name_generator(copy.proto))
    return copy


def add_functions(model: onnx.ModelProto, fusions: Iterable[Fusion]) -> None:
    existing = {item.name for item in model.functions if item.domain == FUSED_DOMAIN}
    functions = {fusion.function.name: fusion.function for fusion in fusions}
    model.functions.extend(function for name, function in functions.items() if name not in existing)
    traversal.remove_items(model.opset_import, lambda opset: opset.domain == FUSED_DOMAIN)
    has_templates = any(
        is_template(item) for item in model.functions if item.domain == FUSED_DOMAIN
    )
    model.opset_import.add(domain=FUSED_DOMAIN, version=2 if has_templates else 1)
    # Before IR version 4 initializers must be inputs. From 4 on, feeds could override those.
    for graph in traversal.walk_graphs(model.graph) if model.ir_version < 4 else ():
        if isinstance(graph, onnx.GraphProto):
            weights = traversal.get_initializers(graph)
            traversal.remove_items(graph.input, lambda value: value.name in weights)  # noqa: B023
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
