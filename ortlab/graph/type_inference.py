"""Type and shape inference, on top of onnx's rules for each operator.

`TypeInference` applies the rules node by node, for transforms. `infer_model_types` applies them
to a whole model in one native call, for display and diagnostics: that is faster and annotates
subgraphs, but does not distinguish annotations from inferred types, and before opset 14 loses
the rank at every Reshape to a computed shape.
"""

import copy
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TypeProto, helper

from ortlab.graph import external_data, op_schemas, shape_values, source, traversal, weights
from ortlab.graph.contrib_types import infer_contrib_outputs
from ortlab.graph.symbolic_sizes import Extent, add_extents
from ortlab.schema.signature import Signature, expand_variadic

# From domain, op type and opset version to the signature of a custom op.
SignatureLookup = Callable[[str, str, int], Signature | None]
TypeMap = Mapping[str, TypeProto]

# Inference reads constants such as shapes, axes and pads, never weights.
_MAX_CONSTANT_SIZE = 64
# Exporters write these names for unrelated dimensions.
_PLACEHOLDER_DIM_NAMES = ("", "?", "none", "-1", "*", "unk", "unknown")
_INFERENCE_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)

_unique_symbols = (f"?{number}" for number in itertools.count())


@dataclass(eq=False)
class TypeInference:
    """The tensor types of one graph, chained to those of `parent`.

    An annotation is used where inference gives no rank; `hinted_names` has the tensors that depend
    on one. With `is_symbolic`, annotations contribute only ranks, since their sizes may be stale,
    and each unknown size gets a unique symbol: equal symbols then imply equal sizes.
    """

    opsets: Mapping[str, int]
    get_constant_tensor: Callable[[str], onnx.TensorProto | None]
    find_signature: SignatureLookup
    is_symbolic: bool
    parent: "TypeInference | None"

    def __post_init__(self) -> None:
        parent = self.parent
        self.types: ChainMap[str, TypeProto] = parent.types.new_child() if parent else ChainMap()
        self.hinted_names: set[str] = parent.hinted_names if parent else set()
        self._values: dict[str, shape_values.Value] = {}  # Only with `is_symbolic`.

    def infer_graph(self, graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
        """Infer the types of `graph`, whose `nodes` are in topological order."""
        annotations = _get_annotations([*graph.value_info, *graph.output])
        for name, weight in traversal.get_initializers(graph).items():
            self.types[name] = weights.get_weight_type(weight)
        if not self.is_symbolic:
            self.types.update(annotations)
        for name, annotation in _get_annotations(graph.input).items():
            if not self.get_constant_tensor(name):
                # A loop-carried value may change its shape in each iteration.
                self._set_type(name, annotation, is_hint=self.parent is not None)
        for node in nodes:
            self._infer_node(node, annotations)

    def _set_type(self, name: str, type_: TypeProto, *, is_hint: bool = False) -> None:
        self.types[name] = _add_symbols(type_, rank_only=is_hint) if self.is_symbolic else type_
        if is_hint:
            self.hinted_names.add(name)

    def _infer_node(self, node: onnx.NodeProto, annotations: TypeMap) -> None:
        has_subgraphs = any(traversal.get_subgraphs(node))
        if has_subgraphs or not self.hinted_names.isdisjoint(node.input):
            self.hinted_names.update(filter(None, node.output))
        if self.is_symbolic and op_schemas.is_standard(node, "Conv", "ConvTranspose"):
            self._infer_convolution_input(node)
        inferred = self._infer_outputs(node)
        if self.is_symbolic and inferred and op_schemas.is_standard(node, "Reshape", "Expand"):
            self._apply_target_shape(node, inferred[node.output[0]])
        if self.is_symbolic and inferred and op_schemas.is_standard(node, "Concat"):
            self._add_concatenated_sizes(node, inferred[node.output[0]])
        for name in filter(None, node.output):
            is_informative = name not in inferred or get_rank(annotations.get(name)) is not None
            if name in annotations and is_informative and get_rank(inferred.get(name)) is None:
                self._set_type(name, annotations[name], is_hint=True)
            elif name in inferred:
                self._set_type(name, inferred[name], is_hint=has_subgraphs)
        if self.is_symbolic and op_schemas.is_standard(node, "Conv") and inferred:
            self._propagate_spatial_dims(node)
        if self.is_symbolic and inferred and not op_schemas.get_node_domain(node):
            self._evaluate_shape_node(node)

    def _get_value(self, name: str) -> shape_values.Value | None:
        """Return the items of a short integer vector or scalar, as far as they are known."""
        if name not in self._values and (shape := self._get_value_shape(name)) is not None:
            tensor = self.get_constant_tensor(name)
            is_readable = tensor and not external_data.is_external(tensor)
            array = weights.read_values(tensor) if tensor and is_readable else np.full(shape, None)
            self._values[name] = array.astype(object).reshape(shape)
        return self._values.get(name)

    def _get_value_shape(self, name: str) -> list[int] | None:
        type_ = self.types.get(name, TypeProto())
        if type_.tensor_type.elem_type not in (onnx.TensorProto.INT64, onnx.TensorProto.BOOL):
            return None
        match get_extents(type_):
            case ():
                return []
            case (int(size),) if size <= _MAX_CONSTANT_SIZE:
                return [size]
        return None

    def _evaluate_shape_node(self, node: onnx.NodeProto) -> None:
        if (shape := self._get_value_shape(output := node.output[0])) is None:
            return
        if node.op_type == "Shape" and node.input[0] not in self.hinted_names:
            attributes, extents = (
                op_schemas.get_attributes(node),
                get_extents(self.types[node.input[0]]),
            )
            items = (extents or ())[attributes.get("start") : attributes.get("end")]
            self._values[output] = np.array(
                items if [len(items)] == shape else np.full(shape, None), object
            )
        elif node.op_type in shape_values.OPERATORS:
            operands = [value for value in map(self._get_value, node.input) if value is not None]
            if len(operands) == len(node.input):
                self._values[output] = shape_values.evaluate_node(node, operands, shape)

    def _add_concatenated_sizes(self, node: onnx.NodeProto, result: TypeProto) -> None:
        axis, dims = op_schemas.get_attributes(node).get("axis", 1), result.tensor_type.shape.dim
        shapes = [get_extents(self.types.get(name)) or () for name in node.input]
        if -len(dims) <= axis < len(dims) and all(len(shape) == len(dims) for shape in shapes):
            size = add_extents(shape[axis] for shape in shapes)
            if isinstance(size, str):
                dims[axis].dim_param = size

    def _apply_target_shape(self, node: onnx.NodeProto, result: TypeProto) -> None:
        target = self._get_value(node.input[1]) if len(node.input) == 2 else None
        if target is None or target.ndim != 1:
            return
        sizes = shape_values.infer_extents(node, get_extents(self.types[node.input[0]]), [*target])
        dims = result.tensor_type.shape.dim
        if get_rank(result) is None and sizes:
            dims.extend(onnx.TensorShapeProto.Dimension() for _ in sizes)
        for dim, size in zip(dims, sizes if len(sizes) == len(dims) else (), strict=False):
            if isinstance(size, str) and not dim.HasField("dim_value"):
                dim.dim_param = size
            elif isinstance(size, int) and size < 2**63:
                dim.dim_value = size

    def _infer_outputs(self, node: onnx.NodeProto) -> dict[str, TypeProto]:
        names, types = traversal.get_consumed_names(node), self.types
        if not node.output:
            return {}
        output, domain = node.output[0], op_schemas.get_node_domain(node)
        opset = self.opsets.get(domain, 1)
        schema = op_schemas.find_onnx_schema(domain, node.op_type, opset)
        if schema is None and (contrib_types := infer_contrib_outputs(node, types)):
            return contrib_types
        if any(name not in types for name in names):
            return {}
        is_constant = op_schemas.is_standard(node, "Constant")
        if is_constant and (tensor := self.get_constant_tensor(output)):
            return {output: weights.get_weight_type(tensor)}
        # onnx also has a schema for each custom op, but a redefinition makes that stale.
        if signature := self.find_signature(domain, node.op_type, opset):
            return infer_from_signature(signature, node.input, node.output, types)
        if schema is None:
            return {}

        tensors = {name: self.get_constant_tensor(name) for name in node.input}
        constants = {name: t for name, t in tensors.items() if t and _is_small_constant(t)}
        for name in node.input:
            value = self._values.get(name)
            is_integer = (
                name in types and types[name].tensor_type.elem_type == onnx.TensorProto.INT64
            )
            if value is not None and is_integer and all(map(_is_int64, value.flat)):
                constants[name] = onnx.numpy_helper.from_array(value.astype(np.int64))
        input_types = {name: types[name] for name in names}
        imports = [helper.make_opsetid(*entry) for entry in self.opsets.items()]
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, node, input_types, constants, opset_imports=imports
            )
        except _INFERENCE_ERRORS:
            return {}
        if node.op_type == "Reshape" and len(names) == 2 and get_rank(types[names[1]]) == 1:
            rank = types[names[1]].tensor_type.shape.dim[0].dim_value
            if rank and get_rank(inferred.get(output)) is None:
                return {output: _make_ranked_type(types[names[0]], rank)}
        return inferred

    def _infer_convolution_input(self, node: onnx.NodeProto) -> None:
        """Give the input of a convolution the rank of its weights."""
        if len(node.input) > 1 and all(name in self.types for name in node.input[:2]):
            input_type, rank = self.types[node.input[0]], get_rank(self.types[node.input[1]])
            if get_rank(input_type) is None and rank:
                self._set_type(node.input[0], _make_ranked_type(input_type, rank))

    def _propagate_spatial_dims(self, node: onnx.NodeProto) -> None:
        """Keep the symbols of the axes with "same" padding. Residual additions depend on that."""
        input_dims, weight_dims, output_dims = (
            self.types.get(name, TypeProto()).tensor_type.shape.dim
            for name in (*node.input[:2], node.output[0])
        )
        if not len(input_dims) == len(weight_dims) == len(output_dims):
            return
        axis_count = len(input_dims) - 2
        attributes = op_schemas.get_attributes(node)
        pads = attributes.get("pads", [0] * 2 * axis_count)
        auto_pad = attributes.get("auto_pad", b"NOTSET")
        strides = attributes.get("strides", [1] * axis_count)
        dilations = attributes.get("dilations", [1] * axis_count)
        axes = zip(weight_dims[2:], strides, dilations, strict=False)
        for axis, (kernel_dim, stride, dilation) in enumerate(axes):
            same_padding = dilation * (kernel_dim.dim_value - 1)
            is_same = not kernel_dim.dim_param and sum(pads[axis::axis_count]) == same_padding
            if stride == 1 and (is_same if auto_pad == b"NOTSET" else auto_pad.startswith(b"SAME")):
                output_dims[2 + axis].CopyFrom(input_dims[2 + axis])


def get_rank(type_: TypeProto | None) -> int | None:
    if type_ is None or not type_.tensor_type.HasField("shape"):
        return None
    return len(type_.tensor_type.shape.dim)


def get_extents(type_: TypeProto | None) -> tuple[Extent, ...] | None:
    """Return the shape of a symbolic type, or None if its rank is unknown."""
    if type_ is None or get_rank(type_) is None:
        return None
    return tuple(dim.dim_param or dim.dim_value for dim in type_.tensor_type.shape.dim)


def _get_annotations(values: Iterable[onnx.ValueInfoProto]) -> dict[str, TypeProto]:
    return {value.name: value.type for value in values if value.type.WhichOneof("value")}


def _is_int64(item: object) -> bool:
    return isinstance(item, int) and -(2**63) <= item < 2**63


def _is_small_constant(tensor: traversal.Weight) -> bool:
    return math.prod(tensor.dims) <= _MAX_CONSTANT_SIZE and not external_data.is_external(tensor)


def _make_ranked_type(type_: TypeProto, rank: int) -> TypeProto:
    return helper.make_tensor_type_proto(type_.tensor_type.elem_type, [None] * rank)


def _add_symbols(type_: TypeProto, *, rank_only: bool) -> TypeProto:
    """Copy `type_` with a unique symbol for each unknown size, or with `rank_only` for all."""
    result = copy.deepcopy(type_)
    for dim in result.tensor_type.shape.dim if result.HasField("tensor_type") else ():
        is_symbol = dim.dim_param.lower() not in _PLACEHOLDER_DIM_NAMES
        if rank_only or not (is_symbol or (dim.HasField("dim_value") and dim.dim_value >= 0)):
            dim.dim_param = next(_unique_symbols)
    return result


def infer_from_signature(
    signature: Signature, inputs: Sequence[str], outputs: Sequence[str], types: TypeMap
) -> dict[str, TypeProto]:
    """Infer the element types and ranks of a custom op's `outputs`."""
    bound_codes: dict[str | None, int] = {}
    loop_ranks: list[int | None] = []
    for port, name in zip(expand_variadic(signature.inputs, len(inputs)), inputs, strict=False):
        if name and port.type.variable:
            bound_codes[port.type.variable] = types[name].tensor_type.elem_type
        if name and port.type.loops:
            rank = get_rank(types[name])
            loop_ranks.append(None if rank is None else rank - len(port.dims))

    inferred = {}
    for port, name in zip(expand_variadic(signature.outputs, len(outputs)), outputs, strict=False):
        allowed = port.type.elements
        code = allowed[0].code if len(allowed) == 1 else bound_codes.get(port.type.variable)
        shape = None
        if not port.has_unknown_rank and not (port.type.loops and None in loop_ranks):
            loop_rank = max(filter(None, loop_ranks), default=0) if port.type.loops else 0
            shape = [None] * (loop_rank + len(port.dims))
        if name and code:
            inferred[name] = helper.make_tensor_type_proto(code, shape)
    return inferred


def copy_without_weights(model: onnx.ModelProto, *, keep_defaults: bool) -> onnx.ModelProto:
    """Copy `model` for `infer_model_types`, with large initializers turned into graph inputs.

    With `keep_defaults`, a small initializer stays even if a feed can override it.
    """
    skeleton = source.create_empty_model(model)
    graph = skeleton.graph
    for field in ("node", "input", "output", "value_info"):
        getattr(graph, field).extend(getattr(model.graph, field))
    input_names = {value.name for value in graph.input}
    for name, tensor in traversal.get_initializers(model.graph).items():
        if _is_small_constant(tensor) and (keep_defaults or name not in input_names):
            graph.initializer.append(weights.densify_weight(source.LoadedModel(model), tensor))
        elif name not in input_names:
            graph.input.add(name=name, type=weights.get_weight_type(tensor))
    for body in traversal.walk_graphs(graph):
        assert isinstance(body, onnx.GraphProto)
        # Inference would give these a sparse type, which no standard op accepts.
        for sparse in body.sparse_initializer:
            stub = body.initializer.add(name=sparse.values.name, dims=sparse.dims)
            stub.data_type, stub.data_location = sparse.values.data_type, stub.EXTERNAL
        del body.sparse_initializer[:]
    return skeleton


def infer_model_types(skeleton: onnx.ModelProto, *, data_prop: bool = False) -> onnx.ModelProto:
    """Return an annotated copy of `skeleton`, or `skeleton` itself if inference fails."""
    try:
        return onnx.shape_inference.infer_shapes(skeleton, data_prop=data_prop)
    except (*_INFERENCE_ERRORS, ValueError):
        return skeleton
