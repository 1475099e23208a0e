"""Decodes and validates the header and FlatBuffer of an .rten file."""

import math
import re
import struct
from dataclasses import dataclass
from mmap import mmap
from typing import Any

import numpy as np
from flatbuffers.table import Table
from rten_convert import schema_generated as schema

from ortlab.errors import ModelError
from ortlab.graph import limits

_HEADER = struct.Struct("<4sIQQQ")
_NEWER_SCHEMA_HINT = (
    "so the file is damaged or is newer than rten-convert 0.22. Open the ONNX model instead"
)
_SEGMENT_TYPES = {
    schema.ConstantDataType.Int32: "<i4",
    schema.ConstantDataType.Float32: "<f4",
    schema.ConstantDataType.Int8: "i1",
    schema.ConstantDataType.UInt8: "u1",
}


def get_enum_names(enum: type) -> dict[int, str]:
    """Map the values of a generated enum to their names."""
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


_OPERATORS = get_enum_names(schema.OperatorType)
_TABLES = get_enum_names(schema.OperatorAttrs)


@dataclass
class Value:
    name: str
    dtype: int | None
    shape: list[int | str | None] | None


@dataclass
class Constant:
    name: str
    array: np.ndarray[Any, Any]  # A view of the file.
    offset: int | None  # The file offset, if the data is in the tensor segment.


@dataclass
class Operator:
    name: str
    op_type: str
    fields: dict[str, Any]  # The attribute table, with its field names in snake case.
    inputs: list[int | None]
    outputs: list[int | None]

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r}" if self.name else f"a {self.op_type} node"


@dataclass
class Graph:
    tensors: dict[int, Value | Constant]
    operators: list[Operator]
    inputs: list[int]
    outputs: list[int]


def decode_container(data: bytes | mmap) -> tuple[Graph, dict[str, str]]:
    """Return the main graph and the metadata."""
    try:
        return _Decoder(data).decode_model()
    except (struct.error, ArithmeticError, AttributeError, TypeError, ValueError) as error:
        # The generated accessors verify nothing, and fail in any of these ways.
        raise ModelError("it starts like an .rten model, but is truncated or damaged") from error


class _Decoder:
    def __init__(self, data: bytes | mmap) -> None:
        self._file = memoryview(data)
        self._buffer, self._segment = self._file, None
        # Tables can be shared or cyclic, so a small file could describe an unbounded model.
        self._budget = 4 * len(data)
        if data[:4] == b"RTEN":
            _, version, start, length, self._segment = _HEADER.unpack_from(data)
            if version != 2:
                raise ModelError(f"it is .rten version {version}; versions 1 and 2 are supported")
            if max(start + length, self._segment) > len(data):
                raise ModelError(f"it is a truncated .rten model ({len(data):,} bytes)")
            self._buffer = self._file[start : start + length]

    def decode_model(self) -> tuple[Graph, dict[str, str]]:
        model = schema.Model.GetRootAs(self._buffer, 0)
        if model.SchemaVersion() != 1:
            raise ModelError(f"its .rten schema version is not 1, {_NEWER_SCHEMA_HINT}")
        table = model.Metadata()
        fields = _get_fields(schema.MetadataT.InitFromObj(table)) if table else {}
        metadata = {key: self._decode_text(text) for key, text in fields.items() if text}
        return self._decode_graph(model.Graph(), 0), metadata

    def _consume_budget(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise ValueError("the model is larger than the file that holds it")

    def _decode_text(self, text: bytes | None) -> str:
        self._consume_budget(len(text or b""))
        return (text or b"").decode()

    def _decode_list(self, vector: Any) -> list[int]:
        """Convert `vector` to a list. The accessors return 0 for an absent vector."""
        values = vector.tolist() if isinstance(vector, np.ndarray) else []
        self._consume_budget(4 * len(values))
        return values

    def _decode_graph(self, table: Any, depth: int) -> Graph:
        if depth > limits.MAX_NESTING:
            raise ModelError(limits.TOO_DEEP)
        node_count = table.NodesLength()
        self._consume_budget(16 * node_count)
        if node_count > limits.MAX_NODES:
            raise ModelError(limits.TOO_MANY)
        inputs, outputs = map(self._decode_list, (table.InputsAsNumpy(), table.OutputsAsNumpy()))
        graph = Graph({}, [], inputs, outputs)
        for index in range(node_count):
            node = table.Nodes(index)
            name, kind, data = self._decode_text(node.Name()), node.DataType(), node.Data()
            if kind == schema.NodeKind.OperatorNode:
                graph.operators.append(self._decode_operator(name, data, depth))
            elif kind == schema.NodeKind.ConstantNode:
                graph.tensors[index] = self._decode_constant(name, data)
            elif kind == schema.NodeKind.ValueNode:
                graph.tensors[index] = self._decode_value(name, data)
            else:
                raise ModelError(f"node {name!r} is of an unknown kind, {_NEWER_SCHEMA_HINT}")

        users: list[tuple[object, list[Any]]] = [("a graph", graph.inputs + graph.outputs)]
        users += [(operator, operator.inputs + operator.outputs) for operator in graph.operators]
        for user, indices in users:
            if any(index is not None and index not in graph.tensors for index in indices):
                raise ModelError(f"it is damaged: {user} refers to a tensor that does not exist")
        return graph

    def _decode_value(self, name: str, table: Table) -> Value:
        value = _create_accessor(schema.ValueNode, table)
        if value.ShapeIsNone():
            return Value(name, value.Dtype(), None)
        self._consume_budget(4 * value.ShapeLength())
        dims = [value.Shape(axis) for axis in range(value.ShapeLength())]
        # An unknown size is stored as 0.
        shape = [self._decode_text(dim.Name()) or dim.Value() or None for dim in dims]
        return Value(name, value.Dtype(), shape)

    def _decode_constant(self, name: str, table: Table) -> Constant:
        constant = _create_accessor(schema.ConstantNode, table)
        shape = self._decode_list(constant.ShapeAsNumpy())
        if len(shape) > 64:
            raise ValueError("more dimensions than an array can have")
        offset, array = constant.DataOffset(), None
        if offset is None:
            inline = schema.ConstantDataCreator(constant.DataType(), constant.Data())
            array = inline and inline.data
        elif self._segment is None:
            raise ValueError("version 1 has no tensor segment")
        elif dtype := _SEGMENT_TYPES.get(constant.Dtype()):
            offset += self._segment
            if offset + math.prod(shape) * np.dtype(dtype).itemsize > len(self._file):
                raise ModelError(f"it is truncated: weight {name!r} lies past the end of the file")
            array = np.frombuffer(self._file, dtype, math.prod(shape), offset)
        if array is None:
            raise ModelError(f"weight {name!r} has an unknown element type, {_NEWER_SCHEMA_HINT}")
        if array.size != math.prod(shape):
            raise ModelError(f"it is damaged: weight {name!r} does not fill its shape {shape}")
        self._consume_budget(array.nbytes)
        return Constant(name, array.reshape(shape), offset)

    def _decode_operator(self, name: str, table: Table, depth: int) -> Operator:
        node = _create_accessor(schema.OperatorNode, table)
        if node.Type() not in _OPERATORS:
            raise ModelError(
                f"node {name!r} has the unknown operator {node.Type()}, {_NEWER_SCHEMA_HINT}"
            )
        inputs, outputs = (
            [index if index >= 0 else None for index in self._decode_list(vector)]
            for vector in (node.InputsAsNumpy(), node.OutputsAsNumpy())
        )
        operator = Operator(name, _OPERATORS[node.Type()], {}, inputs, outputs)
        kind, attributes = node.AttrsType(), node.Attrs()
        if kind == schema.OperatorAttrs.NONE:
            return operator
        if kind not in _TABLES or _has_unknown_fields(attributes, _TABLES[kind]):
            raise ModelError(f"{operator} has attributes that are not known, {_NEWER_SCHEMA_HINT}")

        if kind == schema.OperatorAttrs.IfAttrs:
            branches = _create_accessor(schema.IfAttrs, attributes)
            operator.fields["then_branch"] = self._decode_graph(branches.ThenBranch(), depth + 1)
            operator.fields["else_branch"] = self._decode_graph(branches.ElseBranch(), depth + 1)
        elif kind == schema.OperatorAttrs.LoopAttrs:
            body = _create_accessor(schema.LoopAttrs, attributes).Body()
            operator.fields["body"] = self._decode_graph(body, depth + 1)
        else:
            for field, value in _get_fields(schema.OperatorAttrsCreator(kind, attributes)).items():
                if isinstance(value, np.ndarray):
                    value = self._decode_list(value)
                elif isinstance(value, bytes):
                    value = self._decode_text(value)
                operator.fields[field] = value
        return operator


def _create_accessor(accessor: Any, table: Table) -> Any:
    view = accessor()
    view.Init(table.Bytes, table.Pos)
    return view


def _get_fields(unpacked: object) -> dict[str, Any]:
    return {re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in vars(unpacked).items()}


def _has_unknown_fields(table: Table, table_name: str) -> bool:
    """Whether `table` has fields of a newer schema, which the generated code would ignore."""
    field_count = len(vars(getattr(schema, table_name + "T")()))
    vtable = table.Pos - struct.unpack_from("<i", table.Bytes, table.Pos)[0]
    (size,) = struct.unpack_from("<H", table.Bytes, vtable)
    return any(table.Bytes[vtable + 4 + 2 * field_count : vtable + size])
