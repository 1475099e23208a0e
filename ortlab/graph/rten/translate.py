"""Translates a decoded .rten graph to ONNX, with casts where ONNX's integer types differ."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortlab.errors import ModelError
from ortlab.graph.external_data import set_external_location
from ortlab.graph.names import NameGenerator
from ortlab.graph.rten import types
from ortlab.graph.rten.attributes import convert_attributes
from ortlab.graph.rten.container import Constant, Graph, Operator, Value
from ortlab.graph.rten.types import BOOL, FLOAT, INT64, Type

_IR_VERSION = 10
_OPSETS = [helper.make_opsetid("", types.OPSET)]


def translate_graph(graph: Graph, metadata: dict[str, str], file_name: str | None) -> ModelProto:
    model = ModelProto(ir_version=_IR_VERSION, opset_import=_OPSETS, producer_name="ortlab")
    model.doc_string = metadata.pop("description", "")
    helper.set_model_props(model, metadata)
    model.graph.name = "main"
    writer = _GraphWriter(graph, model.graph, file_name)
    writer.write_graph(types.infer_input_types(graph))
    for index in graph.outputs:
        tensor = writer.find_tensor(index)
        writer.declare_value(model.graph.output, index, writer.cast_tensor(tensor, tensor.type))
    return model


# A weight and its graph. It becomes an initializer once a consumer requires a type.
_Weight = tuple[Constant, "_GraphWriter"]


@dataclass(frozen=True)
class _Tensor:
    name: str
    type: Type
    constant: _Weight | None = None


_Inputs = Sequence[_Tensor | None]  # None denotes an omitted optional input.


class _GraphWriter:
    """Fills in one `GraphProto`."""

    def __init__(
        self, graph: Graph, proto: onnx.GraphProto, file_name: str | None, outer: Self | None = None
    ) -> None:
        self._graph, self._proto, self._file_name = graph, proto, file_name
        self._names: NameGenerator = outer._names if outer else NameGenerator()
        self._by_name: ChainMap[str, _Tensor] = outer._by_name.new_child() if outer else ChainMap()
        self._by_index: dict[int, _Tensor] = {}
        self._casts: dict[tuple[str, Type], _Tensor] = {}
        # Named before any subgraph is, so that a collision renames the inner tensor.
        defined = {*graph.inputs, *(index for op in graph.operators for index in op.outputs)}
        self._new_names = {
            index: self._names.make_unique_name(tensor.name or f"tensor_{index}")
            for index, tensor in graph.tensors.items()
            if index in defined or isinstance(tensor, Constant)
        }

    def write_graph(self, input_types: Sequence[Type]) -> None:
        if len(input_types) != len(self._graph.inputs):
            raise ModelError(f"a body has {len(self._graph.inputs)} inputs for {len(input_types)}")
        for index, tensor in self._graph.tensors.items():
            if isinstance(tensor, Constant):
                self._define_tensor(index, types.get_constant_type(tensor), (tensor, self))
        for index, input_type in zip(self._graph.inputs, input_types, strict=True):
            # Older exporters list every weight as an input too.
            if index not in self._by_index:
                self.declare_value(self._proto.input, index, self._define_tensor(index, input_type))
        for operator in self._graph.operators:
            try:
                self._write_operator(operator)
            except ModelError as error:
                raise ModelError(f"{operator} has no ONNX form: {error}") from error.__cause__

    def find_tensor(self, index: int) -> _Tensor:
        """Resolve `index`, which is local to this graph. Captured tensors are resolved by name."""
        name = self._graph.tensors[index].name
        if tensor := self._by_index.get(index) or self._by_name.get(name):
            return tensor
        raise ModelError(f"{name!r} is read before anything produces it")

    def declare_value(self, values: Any, index: int, tensor: _Tensor) -> None:
        stored = self._graph.tensors[index]
        shape = stored.shape if isinstance(stored, Value) else list(stored.array.shape)
        values.add(name=tensor.name, type=tensor.type.to_proto(shape))

    def cast_tensor(self, tensor: _Tensor, to: Type) -> _Tensor:
        if tensor.constant is None and tensor.type == to:
            return tensor
        writer = tensor.constant[1] if tensor.constant else self
        key = (tensor.name, to)
        if key not in writer._casts:
            suffix = TensorProto.DataType.Name(to.element).lower()
            name = tensor.name if tensor.type == to else self._derive_name(tensor, suffix)
            if tensor.constant:
                writer._add_initializer(name, tensor.constant[0], to)
            else:
                node = helper.make_node("Cast", [tensor.name], [name], to=to.element)
                self._proto.node.append(node)
            writer._casts[key] = _Tensor(name, to)
        return writer._casts[key]

    def _derive_name(self, tensor: _Tensor, suffix: str) -> str:
        return self._names.make_unique_name(f"{tensor.name}_{suffix}")

    def _define_tensor(self, index: int, type_: Type, constant: _Weight | None = None) -> _Tensor:
        tensor = _Tensor(self._new_names[index], type_, constant)
        self._by_index[index] = self._by_name[self._graph.tensors[index].name] = tensor
        return tensor

    def _add_initializer(self, name: str, constant: Constant, to: Type) -> None:
        array = constant.array.astype(helper.tensor_dtype_to_np_dtype(to.element), copy=False)
        tensor = self._proto.initializer.add(name=name, data_type=to.element, dims=array.shape)
        if self._file_name and constant.offset is not None and array is constant.array:
            set_external_location(tensor, self._file_name, constant.offset, array.nbytes)
        else:
            tensor.raw_data = array.tobytes()

    def _add_literal(self, name: str, array: np.ndarray[Any, Any]) -> _Tensor:
        tensor = numpy_helper.from_array(array, self._names.make_unique_name(name))
        self._proto.initializer.append(tensor)
        return _Tensor(tensor.name, Type(tensor.data_type))

    def _write_operator(self, operator: Operator) -> None:
        op_type, attributes = operator.op_type, convert_attributes(operator)
        operands = [None if index is None else self.find_tensor(index) for index in operator.inputs]
        inputs = [
            tensor and self.cast_tensor(tensor, types.get_required_type(op_type, i, tensor.type))
            for i, tensor in enumerate(operands)
        ]
        outputs = ["" if index is None else self._new_names[index] for index in operator.outputs]
        first, second = [*inputs, None, None][:2]

        if op_type.startswith("Reduce") and (axes := attributes.pop("axes", None)) and not second:
            inputs[1:] = [self._add_literal(f"{operator.name}_axes", np.array(axes, np.int64))]
        elif op_type == "Split":
            attributes.pop("num_outputs", None)
            attributes |= {} if second else {"num_outputs": len(outputs)}

        if op_type in ("If", "Loop"):
            results = self._emit_control_flow(operator, inputs, outputs)
        elif op_type == "Mod" and first and second and first.type == FLOAT and outputs:
            results = self._emit_float_mod(operator, first, second, outputs[0])
        else:
            results = self._emit_node(op_type, inputs, outputs, operator.name, **attributes)
        if len(results) != len(outputs):
            raise ModelError(f"it has {len(outputs)} outputs, and makes {len(results)}")
        for index, tensor in zip(operator.outputs, results, strict=True):
            if index is not None:
                self._define_tensor(index, tensor.type)

    def _emit_node(
        self, op_type: str, inputs: _Inputs, outputs: list[str], name: str = "", **attributes: Any
    ) -> list[_Tensor]:
        """Append a node, which ONNX's inference validates, and return its typed outputs."""
        schema = types.get_op_schema(op_type)
        node = self._add_node(op_type, inputs, outputs, name)
        for key, value in attributes.items():
            if key not in schema.attributes:
                raise ModelError(f"it has the attribute {key!r} of another operator")
            expected: Any = schema.attributes[key].type
            try:
                node.attribute.append(helper.make_attribute(key, value, attr_type=expected.value))
            except TypeError as error:
                raise ModelError(f"its attribute {key!r} is of the wrong type") from error
        input_types = {tensor.name: tensor.type.to_proto() for tensor in inputs if tensor}
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, node, input_types, opset_imports=_OPSETS, ir_version=_IR_VERSION
            )
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(str(error).partition("\n")[0].rstrip(".")) from error
        output_types = {out: Type.from_proto(proto) for out, proto in inferred.items()}
        return [_Tensor(out, output_types.get(out, FLOAT)) for out in outputs]

    def _add_node(self, op_type: str, inputs: _Inputs, outputs: list[str], name: str) -> NodeProto:
        names = [tensor.name if tensor else "" for tensor in inputs]
        return self._proto.node.add(op_type=op_type, name=name, input=names, output=outputs)

    def _emit_float_mod(self, mod: Operator, x: _Tensor, y: _Tensor, out: str) -> list[_Tensor]:
        """Emit RTen's floored float Mod, as in Python. This opset has only the truncated one."""
        if mod.fields.get("fmod"):
            return self._emit_node("Mod", [x, y], [out], mod.name, fmod=1)

        def emit_op(op_type: str, *inputs: _Tensor, **attributes: Any) -> _Tensor:
            output = self._derive_name(x, op_type.lower())
            return self._emit_node(op_type, inputs, [output], **attributes)[0]

        remainder = emit_op("Mod", x, y, fmod=1)
        zero = self._add_literal("zero", np.zeros((), np.float32))
        signs_differ = emit_op("Less", emit_op("Mul", remainder, emit_op("Sign", y)), zero)
        operands = [signs_differ, emit_op("Add", remainder, y), remainder]
        return self._emit_node("Where", operands, [out], mod.name)

    def _emit_control_flow(
        self, op: Operator, inputs: _Inputs, outputs: list[str]
    ) -> list[_Tensor]:
        is_loop = op.op_type == "Loop"
        if set(op.fields) != ({"body"} if is_loop else {"then_branch", "else_branch"}):
            raise ModelError("it lacks a body")
        node = self._add_node(op.op_type, inputs, outputs, op.name)
        carried_types = [tensor.type for tensor in inputs[2:] if tensor]
        for key, graph in op.fields.items():
            proto = node.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g
            proto.name = key
            body = _GraphWriter(graph, proto, self._file_name, self)
            body.write_graph([INT64, BOOL, *carried_types] if is_loop else [])
            # The first output of a Loop body is its condition.
            results = [
                body._declare_output(index, is_loop and not position)
                for position, index in enumerate(graph.outputs)
            ]
        return results[is_loop:]

    def _declare_output(self, index: int, is_condition: bool) -> _Tensor:
        """Declare a subgraph output, in a type that is the same for all branches or iterations."""
        original = self.find_tensor(index)
        tensor = self.cast_tensor(original, BOOL if is_condition else original.type.widen())
        is_computed = any(index in operator.outputs for operator in self._graph.operators)
        if not is_computed or any(tensor.name == value.name for value in self._proto.output):
            (tensor,) = self._emit_node("Identity", [tensor], [self._derive_name(tensor, "result")])
        self.declare_value(self._proto.output, index, tensor)
        return tensor
