"""A node's attribute values, including the defaults of its schema, function or custom op."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import onnx

from ortlab import registry
from ortlab.graph import LoadedModel, op_schemas, read_weight
from ortlab.schema.attributes import REQUIRED
from ortlab.schema.signature import Signature


def find_signature(domain: str, op_type: str, opset: int) -> Signature | None:
    definition = registry.find_definition(domain, op_type, opset)
    return definition.signature if definition else None


def get_standard_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """Return onnx's schema, unless the op is a custom op, whose schema changes on redefinition."""
    is_custom = find_signature(domain, op_type, opset) is not None
    return None if is_custom else op_schemas.find_onnx_schema(domain, op_type, opset)


def get_explicit_attributes(source: LoadedModel, node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: _decode_value(source, attribute) for attribute in node.attribute}


def get_attributes(source: LoadedModel, node: onnx.NodeProto) -> dict[str, Any]:
    return get_default_attributes(source, node) | get_explicit_attributes(source, node)


def get_default_attributes(source: LoadedModel, node: onnx.NodeProto) -> dict[str, Any]:
    """Map each attribute of the node's operator to its default, or to None if it has none."""
    domain = op_schemas.get_node_domain(node)
    key = (domain, node.op_type, op_schemas.get_opsets(source.proto).get(domain, 1))
    callee = (node.domain, node.op_type, node.overload)
    for function in () if get_standard_schema(*key) else source.proto.functions:
        if (function.domain, function.name, function.overload) == callee:
            values = {item.name: _decode_value(source, item) for item in function.attribute_proto}
            return dict.fromkeys(function.attribute) | values
    if signature := find_signature(*key):
        return {a.name: None if a.default is REQUIRED else a.default for a in signature.attributes}
    return {name: _decode_value(source, a) for name, a in _get_builtin_defaults(*key).items()}


@cache
def _get_builtin_defaults(domain: str, op_type: str, opset: int) -> dict[str, onnx.AttributeProto]:
    if schema := get_standard_schema(domain, op_type, opset):
        return {name: attribute.default_value for name, attribute in schema.attributes.items()}
    # ONNX Runtime's contrib operators, such as those of com.microsoft.
    schemas = registry.get_builtin_schemas().get((domain, op_type), [])
    schemas = [version for version in schemas if version.since_version <= opset]
    attributes = schemas[-1].attributes.items() if schemas else ()
    return {name: onnx.AttributeProto.FromString(a._default_value) for name, a in attributes}


def _decode_value(source: LoadedModel, attribute: onnx.AttributeProto) -> Any:
    if attribute.type == onnx.AttributeProto.TENSOR:
        return read_weight(source, attribute.t)
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.FLOAT:
        return float(str(np.float32(value)))  # The shortest decimal that round-trips, such as 0.1.
    if attribute.type == onnx.AttributeProto.STRING:
        with suppress(UnicodeDecodeError):  # Binary data stays `bytes`.
            return value.decode()
    return value


def are_values_equal(left: Any, right: Any) -> bool:
    """Compare two attributes or constants bitwise, so NaN equals NaN and -0.0 differs from 0.0."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        if left.dtype == right.dtype and left.dtype != object:
            return left.shape == right.shape and left.tobytes() == right.tobytes()
        return np.array_equal(left, right)
    if isinstance(left, float) and isinstance(right, float):
        return left.hex() == right.hex()
    has_array = isinstance(left, np.ndarray) or isinstance(right, np.ndarray)
    return not has_array and bool(left == right)


def format_value(value: Any) -> str:
    """Abbreviate an attribute or a constant for a message."""
    if isinstance(value, np.ndarray):
        if value.size > 4:
            return f"{value.dtype}{list(value.shape)}"
        return np.array2string(value, separator=", ").replace("\n", "")
    return "a graph" if isinstance(value, onnx.GraphProto) else f"{value!r:.60}"
