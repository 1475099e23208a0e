"""A node's domain, operator and schema."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import onnx

from ortlab.schema.domains import canonicalize_domain

# Before opset 13 these flatten their input at `axis`.
SOFTMAX_OPS = ("Softmax", "LogSoftmax", "Hardmax")


def get_node_domain(item: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return canonicalize_domain(item.domain)


def get_operator(node: onnx.NodeProto) -> tuple[str, str]:
    return get_node_domain(node), node.op_type


def get_opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {get_node_domain(opset): opset.version for opset in model.opset_import}


def is_standard(node: onnx.NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and not get_node_domain(node)


def is_softmax(node: onnx.NodeProto) -> bool:
    return is_standard(node, *SOFTMAX_OPS)


def trim_absent(names: Iterable[str]) -> list[str]:
    """Drop the trailing empty names, which denote omitted optional inputs or outputs."""
    result = list(names)
    while result and not result[-1]:
        result.pop()
    return result


def get_constant_tensor(node: onnx.NodeProto) -> onnx.TensorProto | onnx.SparseTensorProto | None:
    """Return the value of a Constant node, or None for `value_string` and `value_strings`."""
    for attribute in node.attribute:
        if attribute.name == "value":
            return attribute.t
        if attribute.name == "sparse_value":
            return attribute.sparse_tensor
        if attribute.name.startswith(("value_int", "value_float")):
            dtype = np.int64 if "int" in attribute.name else np.float32
            value = onnx.helper.get_attribute_value(attribute)
            return onnx.numpy_helper.from_array(np.array(value, dtype))
    return None


@cache
def find_onnx_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """The result is cached, so it is valid only for operators that are not redefined."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attributes that `node` sets, by name."""
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
