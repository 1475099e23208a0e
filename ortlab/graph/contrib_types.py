"""The output types of ONNX Runtime's own operators, for which onnx has no rule."""

import copy
from collections.abc import Mapping

import onnx

from ortlab.graph import op_schemas

_CONTRIB = "com.microsoft"
# The outputs that have the type and the shape of the first input.
_SHAPE_PRESERVING_OUTPUTS = {
    ("", "SimplifiedLayerNormalization"): (0,),
    ("", "LayerNormalization"): (0,),  # Before opset 17.
    (_CONTRIB, "SkipLayerNormalization"): (0, 3),
    (_CONTRIB, "SkipSimplifiedLayerNormalization"): (0, 3),
    **{
        (_CONTRIB, name): (0,)
        for name in (
            *("BiasAdd", "BiasGelu", "BiasSoftmax", "FastGelu", "Gelu", "GroupNorm"),
            *("QuickGelu", "RotaryEmbedding", "SkipGroupNorm"),
        )
    },
}
# The first output differs from the first input in its last axis, which an attribute may give.
_LAST_AXIS_ATTRIBUTES = {
    "Attention": None,
    "BiasSplitGelu": None,
    "DynamicQuantizeMatMul": None,
    "GroupQueryAttention": None,
    "MatMulBnb4": "N",
    "MatMulNBits": "N",
    "MultiHeadAttention": None,
}


def infer_contrib_outputs(
    node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto]
) -> dict[str, onnx.TypeProto]:
    """Return the types of those outputs of `node` for which there is a rule."""
    if not node.input or node.input[0] not in types:
        return {}
    key, result = op_schemas.get_operator(node), copy.deepcopy(types[node.input[0]])
    if indices := _SHAPE_PRESERVING_OUTPUTS.get(key):
        return {name: result for index, name in enumerate(node.output) if index in indices}
    if key[0] != _CONTRIB or node.op_type not in _LAST_AXIS_ATTRIBUTES:
        return {}
    dims, attribute = result.tensor_type.shape.dim, _LAST_AXIS_ATTRIBUTES[node.op_type]
    if len(dims) not in (2, 3):  # Packed inputs have more axes than the output.
        result.tensor_type.ClearField("shape")
        return {node.output[0]: result}
    dims[-1].Clear()
    if isinstance(size := op_schemas.get_attributes(node).get(attribute or ""), int):
        dims[-1].dim_value = size
    return {node.output[0]: result}
