"""Constants and attributes as text."""

import functools
import math
from typing import Any

import numpy as np
import onnx

from ortlab.errors import ModelError
from ortlab.graph import LoadedModel, is_external, read_weight
from ortlab.graph.traversal import Weight
from ortlab.widgets.graph.shapes import convert_type, get_element_name
from ortlab.widgets.graph.tree import ValueType

_MAX_INLINE_ELEMENTS = 8
_MAX_TEXT_LENGTH = 2000
# The attributes that are displayed inside a node, each with the default value that hides it.
INLINE_ATTRIBUTES: dict[str, object] = {
    **dict.fromkeys(("axis", "axes", "perm", "to", "mode", "equation", "kernel_shape", "split")),
    **dict.fromkeys(("activation", "hidden_size", "num_heads")),
    **{"strides": 1, "dilations": 1, "group": 1, "transA": 0, "transB": 0, "alpha": 1},
    "direction": b"forward",
}
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
# The values that Slice uses for an unbounded range.
_SLICE_SENTINELS = {2**63 - 1: "max", 1 - 2**63: "min", -(2**63): "min"}


def _get_weight_type(tensor: Weight) -> ValueType:
    values = tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor
    return ValueType(get_element_name(values.data_type), tuple(tensor.dims))


def describe_constant(tensor: Weight) -> tuple[ValueType, str]:
    """Return the type and the inline text. Small constants often repeat, so they are cached."""
    is_unnamed = isinstance(tensor, onnx.TensorProto) and not tensor.name
    if is_unnamed and math.prod(tensor.dims) <= _MAX_INLINE_ELEMENTS:
        return _describe_serialized(tensor.SerializeToString())
    return _get_weight_type(tensor), format_small_tensor(tensor)


@functools.lru_cache(256)
def _describe_serialized(serialized: bytes) -> tuple[ValueType, str]:
    tensor = onnx.TensorProto.FromString(serialized)
    return _get_weight_type(tensor), format_small_tensor(tensor)


def format_small_tensor(tensor: Weight) -> str:
    """Return the values of a small tensor without external data, or else ""."""
    if is_external(tensor) or math.prod(tensor.dims) > _MAX_INLINE_ELEMENTS:
        return ""
    try:
        array = read_weight(LoadedModel(onnx.ModelProto()), tensor)
    except ModelError:
        return ""  # The side panel reports the error.
    return _format_value(array.tolist(), digits=4) if array.size else "[]"


def get_constant_tensor(attribute: onnx.AttributeProto) -> Weight | None:
    """Return the output of a Constant node that has this attribute."""
    if attribute.ref_attr_name or not attribute.type:
        return None
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return value
    type_name = str(attribute.name).removeprefix("value_").removesuffix("s")
    dtype = {"float": np.float32, "int": np.int64, "string": object}.get(type_name)
    try:
        return onnx.numpy_helper.from_array(np.array(value, dtype)) if dtype else None
    except (NotImplementedError, TypeError, ValueError):
        return None


def format_attribute(attribute: onnx.AttributeProto, digits: int = 7) -> str:
    if attribute.ref_attr_name:
        return f"the caller's {attribute.ref_attr_name}"
    if attribute.name in _DTYPE_ATTRIBUTES and attribute.type == attribute.INT:
        return get_element_name(attribute.i)
    value = onnx.helper.get_attribute_value(attribute) if attribute.type else None
    text = _format_value(value[:_MAX_TEXT_LENGTH] if isinstance(value, list) else value, digits)
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…"


def format_inline_attribute(attribute: onnx.AttributeProto) -> str:
    """Return `name value` for one of `INLINE_ATTRIBUTES`, or "" if it has its default value."""
    name = attribute.name
    if not attribute.type or attribute.ref_attr_name:
        return ""
    value = onnx.helper.get_attribute_value(attribute)
    values = value if isinstance(value, list) else [value]
    if all(item == INLINE_ATTRIBUTES[name] for item in values):
        return ""
    return f"{name.removesuffix('_shape')} {format_attribute(attribute, 4).replace(', ', ',')}"


def _format_value(value: Any, digits: int) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_format_value(item, digits) for item in value)}]"
    if isinstance(value, float):
        # Rounded to 65500, 65504 would look exact. An exponent starts at 1e8.
        integer_digits = len(f"{abs(value):.0f}") if abs(value) < 1e8 else 0
        return f"{float(f'{value:.{max(digits, integer_digits)}g}'):.8g}"
    if isinstance(value, int) and digits < 7 and value in _SLICE_SENTINELS:
        return _SLICE_SENTINELS[value]
    if isinstance(value, bytes):
        value = value[: _MAX_TEXT_LENGTH + 1].decode(errors="replace")
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return f"{_get_weight_type(value)} {format_small_tensor(value)}".strip()
    if isinstance(value, onnx.GraphProto):
        return f"a graph of {len(value.node):,} nodes"
    if isinstance(value, onnx.TypeProto):
        return str(convert_type(value))
    return str(value)[: _MAX_TEXT_LENGTH + 1]
