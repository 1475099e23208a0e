"""The types and shapes of a model's tensors, inferred without reading its weights."""

import functools

import numpy as np
import onnx
from onnx.numpy_helper import from_array

from ortlab.graph import Body, walk_graphs
from ortlab.graph.type_inference import copy_without_weights, infer_model_types
from ortlab.widgets.graph.tree import UNKNOWN, Dim, ValueType

# Until opset 13 these ops had an attribute where they now have a second input.
_MOVED_ATTRIBUTES = {"Squeeze": "axes", "Unsqueeze": "axes", "ReduceSum": "axes", "Split": "split"}
# The ops that broadcast, and the number of trailing axes that they exclude.
_CORE_RANKS = {**dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "Where"), 0), "MatMul": 2}


def infer_graph_types(model: onnx.ModelProto) -> onnx.GraphProto:
    """Return a copy of the main graph, with the same node indices and with inferred types."""
    try:
        skeleton = copy_without_weights(model, keep_defaults=True)
        _upgrade_opset(skeleton)
        return infer_model_types(skeleton, data_prop=True).graph
    except Exception:
        # An invalid model must still be viewable, with the types that it declares.
        return model.graph


def _upgrade_opset(model: onnx.ModelProto) -> None:
    """Move to opset 14, before which inference loses every shape at a computed Reshape."""
    opset = next((item for item in model.opset_import if item.domain == ""), None)
    if opset is None or not 11 <= opset.version < 14 or model.functions:
        return
    for graph in walk_graphs(model.graph) if opset.version < 13 else ():
        assert isinstance(graph, onnx.GraphProto)
        for node in graph.node:
            if not node.domain and (attribute_name := _MOVED_ATTRIBUTES.get(node.op_type)):
                for values in [item.ints for item in node.attribute if item.name == attribute_name]:
                    name = f"{node.output[0]} {attribute_name}"
                    graph.initializer.append(from_array(np.array(values, np.int64), name))
                    node.input.append(name)
    opset.version = 14


def get_declared_types(body: Body) -> dict[str, ValueType]:
    values = list(body.value_info)
    if isinstance(body, onnx.GraphProto):
        values = [*body.output, *values, *body.input]
    cache: dict[bytes, ValueType] = {}
    types = {}
    for value in values:
        key = value.type.SerializeToString()
        types[value.name] = cache.get(key) or cache.setdefault(key, convert_type(value.type))
    unresolved = {type for type in cache.values() if any(map(_is_generated, type.dims or ()))}
    if not unresolved:
        return types
    aliases = _find_dim_aliases(body, types, unresolved)
    resolved = {}
    for type in unresolved:
        dims = tuple(_hide_generated(aliases.get(dim, dim)) for dim in type.dims or ())
        resolved[type] = ValueType(type.element, dims)
    return {name: resolved.get(type, type) for name, type in types.items()}


def _find_dim_aliases(
    body: Body, types: dict[str, ValueType], unresolved: set[ValueType]
) -> dict[Dim, Dim]:
    """Recover the name of a size that inference loses when it broadcasts with an unknown one."""
    aliases: dict[Dim, Dim] = {}
    for node in body.node:
        if (core_rank := _CORE_RANKS.get(node.op_type)) is None or not node.output:
            continue
        if (result := types.get(node.output[0], UNKNOWN)) not in unresolved or not result.dims:
            continue
        operands = [types.get(name, UNKNOWN).dims for name in node.input]
        if core_rank and any(len(dims or ()) < core_rank for dims in operands):
            continue
        for axis in range(-len(result.dims), -core_rank):
            sizes = {dims[axis] for dims in operands if dims and len(dims) >= -axis} - {1}
            named = {aliases.get(size, size) for size in sizes}
            named = {size for size in named if not _is_generated(size)} or named
            if len(named) == 1 and _is_generated(result.dims[axis]):
                aliases.setdefault(result.dims[axis], named.pop())
    return aliases


def _is_generated(dim: Dim) -> bool:
    """Inference generates a name for each unknown size."""
    return isinstance(dim, str) and dim.startswith("unk__")


def _hide_generated(dim: Dim) -> Dim:
    return "?" if _is_generated(dim) else dim


def convert_type(proto: onnx.TypeProto) -> ValueType:
    kind = proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(proto, kind)
        dims = tuple(map(_convert_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
        return ValueType(get_element_name(tensor.elem_type), dims)
    if kind in ("sequence_type", "optional_type"):
        element, dims = convert_type(getattr(proto, kind).elem_type)
        inner = ValueType(element, dims and tuple(map(_hide_generated, dims)))
        return ValueType(f"{kind.removesuffix('_type')}<{inner}>")
    if kind == "map_type":
        key_name = get_element_name(proto.map_type.key_type)
        return ValueType(f"map<{key_name}, {convert_type(proto.map_type.value_type)}>")
    return UNKNOWN


def _convert_dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    return dim.dim_value if dim.HasField("dim_value") else str(dim.dim_param) or "?"


@functools.cache
def get_element_name(code: int) -> str:
    if code not in onnx.TensorProto.DataType.values():
        return f"type {code}"
    name = onnx.TensorProto.DataType.Name(code).lower()
    return {"float": "float32", "double": "float64", "undefined": ""}.get(name, name)
