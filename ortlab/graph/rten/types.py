"""Recovers the ONNX types that an .rten file merges or omits."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import onnx
from onnx import TensorProto, helper

from ortlab.errors import ModelError
from ortlab.graph.rten.attributes import ELEMENT_TYPES
from ortlab.graph.rten.container import Constant, Graph, Operator, Value

# The file specifies no opset. This one has all of RTen's operators, with RTen's semantics.
OPSET = 21
_INTEGERS = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
# ONNX allows these int64, but ONNX Runtime has no such kernel.
_INT32_ONLY = ("Relu", "Resize")


@dataclass(frozen=True)
class Type:
    """A tensor's element type, or that of the tensors in a sequence."""

    element: int
    sequence: bool = False

    @classmethod
    def from_proto(cls, proto: onnx.TypeProto) -> "Type":
        if proto.HasField("sequence_type"):
            return cls(proto.sequence_type.elem_type.tensor_type.elem_type, sequence=True)
        return cls(proto.tensor_type.elem_type)

    def to_proto(self, shape: list[int | str | None] | None = None) -> onnx.TypeProto:
        if self.sequence:
            return helper.make_sequence_type_proto(Type(self.element).to_proto())
        return helper.make_tensor_type_proto(self.element, shape)

    def widen(self) -> "Type":
        """Map integer and bool tensors to int64, the default for RTen's single integer type."""
        return INT64 if self.element in _INTEGERS and not self.sequence else self

    def __str__(self) -> str:
        tensor = f"tensor({TensorProto.DataType.Name(self.element).lower()})"
        return f"seq({tensor})" if self.sequence else tensor


BOOL, INT64, FLOAT = Type(TensorProto.BOOL), Type(TensorProto.INT64), Type(TensorProto.FLOAT)


@cache
def get_op_schema(op_type: str) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, OPSET)


def get_constant_type(constant: Constant) -> Type:
    return Type(helper.np_dtype_to_tensor_dtype(constant.array.dtype)).widen()


@cache
def _get_type_constraint(op_type: str, position: int) -> tuple[str, frozenset[str]]:
    """Return the type variable and the allowed types of the input at `position`."""
    formals = get_op_schema(op_type).inputs
    if not formals:
        return "", frozenset()
    formal = formals[min(position, len(formals) - 1)]
    return formal.type_str, frozenset(formal.types)


def get_required_type(op_type: str, position: int, actual: Type) -> Type:
    """Return the type to which an input of type `actual` must be cast."""
    if op_type == "OneHot" and position < 2:
        return INT64  # As the operator would cast them; ONNX Runtime lacks most other kernels.
    if op_type == "Cast" or actual.widen() != INT64:
        return actual
    _, allowed = _get_type_constraint(op_type, position)
    choices = map(Type, _INTEGERS[position == 0 and op_type in _INT32_ONLY :])
    return next((choice for choice in choices if str(choice) in allowed), actual)


# By tensor name: the graph, operator and input position of each use.
_Uses = dict[str, list[tuple[Graph, Operator, int]]]


def infer_input_types(graph: Graph) -> list[Type]:
    """Infer the main graph's input types. Older files store none, and sequences never do."""
    uses: _Uses = defaultdict(list)
    _collect_uses(graph, uses)
    inputs = [graph.tensors[index] for index in graph.inputs]
    return [_get_stored_type(tensor) or _infer_from_uses(tensor.name, uses) for tensor in inputs]


def _get_stored_type(tensor: Value | Constant) -> Type | None:
    if isinstance(tensor, Constant):
        return get_constant_type(tensor)
    if tensor.dtype is not None and tensor.dtype not in ELEMENT_TYPES:
        raise ModelError(f"{tensor.name!r} has the unknown element type {tensor.dtype}")
    return None if tensor.dtype is None else Type(ELEMENT_TYPES[tensor.dtype])


def _collect_uses(graph: Graph, uses: _Uses) -> None:
    for operator in graph.operators:
        for position, index in enumerate(operator.inputs):
            if index is not None:
                uses[graph.tensors[index].name].append((graph, operator, position))
        for field in operator.fields.values():
            if isinstance(field, Graph):
                _collect_uses(field, uses)


def _infer_from_uses(name: str, uses: _Uses) -> Type:
    """Follow `name` through type-preserving operators until a use constrains its type."""
    pending, visited = [name], set()
    while pending:
        if (name := pending.pop()) not in visited:
            visited.add(name)
            for graph, operator, position in uses[name]:
                if implied := _get_implied_type(graph, operator, position):
                    return implied
                pending += _get_same_type_tensors(graph, operator, position)
    return FLOAT


def _get_implied_type(graph: Graph, operator: Operator, position: int) -> Type | None:
    variable, allowed = _get_type_constraint(operator.op_type, position)
    peers = [
        (_get_type_constraint(operator.op_type, other)[0], stored)
        for other, index in enumerate(operator.inputs)
        if index is not None and (stored := _get_stored_type(graph.tensors[index]))
    ]
    if variable == "S":  # ONNX's name for a sequence, whose elements are a T.
        return Type(dict(peers).get("T", FLOAT).element, sequence=True)
    if str(FLOAT) not in allowed:
        candidates = [*map(Type, (*_INTEGERS, TensorProto.UINT8))]
        matches = (candidate for candidate in candidates if str(candidate) in allowed)
        return next(map(Type.widen, matches), None)
    # Loop-carried values share a type variable, but are heterogeneous.
    return None if operator.op_type == "Loop" else dict(peers).get(variable)


def _get_same_type_tensors(graph: Graph, operator: Operator, position: int) -> list[str]:
    """Return the tensors that have the same type as the input at `position`."""
    if body := operator.fields.get("body"):
        return [body.tensors[index].name for index in body.inputs[position : position + 1]]
    variable, _ = _get_type_constraint(operator.op_type, position)
    outputs = zip(get_op_schema(operator.op_type).outputs, operator.outputs, strict=False)
    return [
        graph.tensors[index].name
        for formal, index in outputs
        if formal.type_str == variable and index is not None
    ]
