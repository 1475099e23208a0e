"""Converts the fields of RTen's attribute tables to ONNX attributes."""

from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper
from rten_convert import schema_generated as schema

from ortlab.errors import ModelError
from ortlab.graph.rten.container import Operator

# RTen's Int32 represents int64, int32 and bool. ONNX needs int64 for shapes.
ELEMENT_TYPES = {
    schema.DataType.Int32: TensorProto.INT64,
    schema.DataType.Float: TensorProto.FLOAT,
    schema.DataType.Int8: TensorProto.INT8,
    schema.DataType.UInt8: TensorProto.UINT8,
}

_ONNX_NAMES = {
    "allow_zero": "allowzero",
    "block_size": "blocksize",
    "box_order": "center_point_box",
    "coord_mode": "coordinate_transformation_mode",
    "groups": "group",
    "keep_dims": "keepdims",
    "kernel_size": "kernel_shape",
    "transpose_a": "transA",
    "transpose_b": "transB",
}

# ONNX's enum strings, in the order of RTen's values; keyed by field, or by operator and field.
_ENUMS: dict[str, dict[int, Any]] = {
    key: dict(enumerate(names.split()))
    for key, names in {
        "approximate": "none tanh",
        "auto_pad": "SAME_UPPER NOTSET",
        "coord_mode": "half_pixel asymmetric align_corners pytorch_half_pixel",
        "direction": "forward reverse bidirectional",
        "nearest_mode": "floor ceil round_prefer_floor round_prefer_ceil",
        "reduction": "none add mul min max",
        "DepthToSpace.mode": "DCR CRD",
        "Pad.mode": "constant reflect edge wrap",
        "Resize.mode": "nearest linear",
    }.items()
}
_ENUMS |= dict.fromkeys(("to", "dtype", "output_dtype"), ELEMENT_TYPES)
_ENUMS["box_order"] = {0: 0, 1: 1}

# The converter fills these in for two dimensions, whatever the operator's rank.
_IDENTITY_VALUES = {"strides": 1, "dilations": 1, "pads": 0}


def convert_attributes(operator: Operator) -> dict[str, Any]:
    """Convert every field of `operator`, since RTen's defaults differ from ONNX's."""
    attributes = {}
    for field, value in operator.fields.items():
        if value is None or (field in _IDENTITY_VALUES and set(value) <= {_IDENTITY_VALUES[field]}):
            continue
        if enum := _ENUMS.get(field) or _ENUMS.get(f"{operator.op_type}.{field}"):
            if value not in enum:
                raise ModelError(f"its {field} has the unknown value {value}")
            value = enum[value]
        attributes[_ONNX_NAMES.get(field, field)] = value

    if attributes.get("auto_pad") == "SAME_UPPER":
        attributes.pop("pads", None)
    if "value_type" in attributes:
        if "value" not in attributes:
            raise ModelError("its value is of an unknown type")
        dtype = np.int64 if attributes.pop("value_type") == schema.Scalar.IntScalar else np.float32
        attributes["value"] = numpy_helper.from_array(np.array([attributes["value"].value], dtype))
    return attributes
