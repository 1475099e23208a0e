"""The ops of `ortlab.ops` that compute the same as the nodes of mmdeploy and mmcv."""

from collections.abc import Sequence

import onnx

# By domain and op type: an op with the same inputs, whose attributes have the same meanings.
_EQUIVALENTS = {
    ("mmcv", "MMCVDeformConv2d"): "DeformConv2d",
    ("mmcv", "MMCVModulatedDeformConv2d"): "ModulatedDeformConv2d",
    ("mmcv", "cummax"): "CumMax",
    ("mmcv", "cummin"): "CumMin",
    ("mmdeploy", "MMCVDeformConv2d"): "DeformConv2d",
    ("mmdeploy", "MMCVModulatedDeformConv2d"): "ModulatedDeformConv2d",
    ("mmdeploy", "MMCVMultiScaleDeformableAttention"): "DeformableAttention",
    ("mmdeploy", "NMSRotated"): "RotatedNms",
}
# Neither affects the result: mmcv requires `bias` to be false, and `im2col_step` is a batch size.
_IGNORED_ATTRIBUTES = "bias", "im2col_step"


def format_replace_call(domain: str, op_type: str, nodes: Sequence[onnx.NodeProto]) -> str:
    """Return the statement that replaces `nodes` with an op of the library, or "" if none fits."""
    if not (name := _EQUIVALENTS.get((domain, op_type))):
        return ""
    present = {attribute.name for node in nodes for attribute in node.attribute}
    dropped = "".join(f", {key}=None" for key in _IGNORED_ATTRIBUTES if key in present)
    return f'model = ortlab.replace(model, "{domain}::{op_type}", ortlab.ops.{name}{dropped})'
