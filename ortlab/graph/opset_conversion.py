"""Converts a node from the opset version of its function to that of its model."""

from collections.abc import Mapping
from typing import Any

import onnx
import onnx.version_converter
from onnx.helper import make_graph, make_model, make_node, make_opsetid

from ortlab.errors import ModelError
from ortlab.graph.names import NameGenerator
from ortlab.graph.op_schemas import SOFTMAX_OPS
from ortlab.graph.traversal import get_subgraphs


def normalize_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def convert_node(
    node: onnx.NodeProto, source_version: int, target_version: int, names: NameGenerator
) -> list[onnx.NodeProto]:
    """Return nodes for `target_version` that are equivalent to `node` in `source_version`."""
    if source_version == target_version:
        return [node]
    source, target = (_find_schema(node, version) for version in (source_version, target_version))
    if source is None or (target and source.since_version == target.since_version):
        return [node]
    if target and not normalize_domain(node.domain):
        if _get_interface(source) == _get_interface(target):  # Only element types were added.
            return [node]
        if node.op_type in SOFTMAX_OPS:  # onnx's converter can lose the flattening at `axis`.
            if converted := _convert_softmax(node, source_version, names):
                return converted
        elif converted := _run_version_converter(node, source_version, target_version, names):
            return converted
    raise ModelError(
        f"it imports opset {source_version}, and {node.op_type} is another operator in the "
        f"model's, {target_version}."
    )


def _find_schema(node: onnx.NodeProto, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(node.op_type, version, normalize_domain(node.domain))
    except onnx.defs.SchemaError:
        return None


def _get_interface(schema: onnx.defs.OpSchema) -> tuple[Any, ...]:
    attributes = {name: (a.type, a.default_value) for name, a in schema.attributes.items()}
    return [parameter.name for parameter in schema.inputs], len(schema.outputs), attributes


def _convert_softmax(
    node: onnx.NodeProto, source_version: int, names: NameGenerator
) -> list[onnx.NodeProto] | None:
    is_flattening = source_version < 13
    axis = next((a.i for a in node.attribute if a.name == "axis"), 1 if is_flattening else -1)
    if axis == -1:
        return [make_node(node.op_type, node.input, node.output, node.name, axis=-1)]
    if not is_flattening:
        return None
    shape, matrix, result = map(names.make_unique_name, ("shape", "matrix", "result"))
    return [
        make_node("Shape", node.input, [shape]),
        make_node("Flatten", node.input, [matrix], axis=axis),
        make_node(node.op_type, [matrix], [result], node.name, axis=-1),
        make_node("Reshape", [result, shape], node.output),
    ]


def _run_version_converter(
    node: onnx.NodeProto, source_version: int, target_version: int, names: NameGenerator
) -> list[onnx.NodeProto] | None:
    # The adapters below opset 9 need input shapes, which a function does not have.
    if any(get_subgraphs(node)) or min(source_version, target_version) < 9:
        return None
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(tensor_names) if name]
        for tensor_names in (node.input, node.output)
    )
    opsets = [make_opsetid("", source_version)]
    model = make_model(make_graph([node], "node", inputs, outputs), opset_imports=opsets)
    try:
        graph = onnx.version_converter.convert_version(model, target_version).graph
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return None
    constants = [make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
    nodes = [*constants, *graph.node]
    produced = (name for new_node in nodes for name in new_node.output if name)
    renames = {name: names.make_unique_name(name) for name in produced if name not in node.output}
    for new_node in nodes:
        rename_tensors(new_node, renames)
    return nodes


def rename_tensors(node: onnx.NodeProto, renames: Mapping[str, str]) -> None:
    for names in (node.input, node.output):
        names[:] = [renames.get(name, name) for name in names]
