"""The floating-point operations of one call of a node, by op type. A multiply-add counts as two."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx

from ortlab.schema.element_types import ElementType

_DOMAINS = "", "ai.onnx", "com.microsoft", "com.microsoft.nchwc"


class Tensor(NamedTuple):
    element: ElementType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_count(self) -> int:
        return (self.size * self.element.bits + 7) // 8


@dataclass(frozen=True)
class NodeCall:
    """A node with the tensors of one call. An absent or unknown tensor is None."""

    node: onnx.NodeProto
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor | None]

    def get_input(self, index: int) -> Tensor:
        return _require_tensor(self.inputs[index])

    @property
    def output(self) -> Tensor:
        return _require_tensor(next(filter(None, self.outputs), None))

    def get_attribute(self, name: str, default: Any = None) -> Any:
        matches = (entry for entry in self.node.attribute if entry.name == name)
        return next(map(onnx.helper.get_attribute_value, matches), default)


def _require_tensor(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise LookupError("a tensor has no known shape")
    return tensor


def _index_by_op_type(counts: dict[str, int]) -> dict[str, int]:
    return {op_type: count for op_types, count in counts.items() for op_type in op_types.split()}


# These read no element: they return a view of their input, or its metadata.
METADATA_OPS = frozenset(
    {"Constant", "Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}
)
# These read only as many elements of their first input as they write.
SELECTION_OPS = frozenset({"Gather", "GatherElements", "GatherND", "Slice"})

# A transcendental function counts as the polynomial that approximates it in float32.
_FLOPS_PER_OUTPUT = _index_by_op_type(
    {
        " ".join(METADATA_OPS | SELECTION_OPS): 0,
        "Cast CastLike Concat ConstantOfShape DepthToSpace Dropout Expand Pad Range ReorderInput "
        "ReorderOutput ScatterElements ScatterND SpaceToDepth Split Tile Transpose Trilu": 0,
        "Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil CumSum Equal Floor "
        "Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Mul Neg Not Or Relu Round Sign Sub "
        "ThresholdedRelu Where Xor": 1,
        "BatchNormalization Clip DequantizeLinear LeakyRelu PRelu": 2,
        "Div HardSigmoid QuantizeLinear Reciprocal RMSNormalization RotaryEmbedding "
        "SimplifiedLayerNormalization Sqrt": 4,
        "DynamicQuantizeLinear HardSwish Mod SkipSimplifiedLayerNormalization": 6,
        "GroupNormalization InstanceNormalization LayerNormalization": 8,
        "SkipLayerNormalization": 10,
        "Celu Cos Elu Exp Log Selu Sin": 20,
        "Erf LogSoftmax QuickGelu Sigmoid Softmax Swish Tanh": 24,
        "BiasGelu FastGelu Gelu": 30,
        "Mish Softplus": 44,
    }
)
_FLOPS_PER_INPUT = _index_by_op_type(
    {
        "ArgMax ArgMin GlobalAveragePool GlobalMaxPool ReduceLogSum ReduceMax ReduceMean ReduceMin "
        "ReduceProd ReduceSum": 1,
        "ReduceL1 ReduceL2 ReduceSumSquare": 2,
        "ReduceLogSumExp": 24,
    }
)
# The input whose element type selects the instructions of an integer product.
_QUANTIZED_OPERANDS = _index_by_op_type(
    {
        "ConvInteger DynamicQuantizeMatMul MatMulInteger MatMulIntegerToFloat": 1,
        "QGemm QLinearConv QLinearMatMul": 3,
    }
)


def _count_product(call: NodeCall) -> int:
    shape = call.get_input(0).shape
    if call.get_attribute("transBatchA"):
        shape = *shape[1:-1], shape[0], shape[-1]
    depth = shape[-2] if call.get_attribute("transA") and len(shape) > 1 else shape[-1]
    return 2 * depth * call.output.size


def _count_convolution(call: NodeCall) -> int:
    weight = call.get_input(_QUANTIZED_OPERANDS.get(call.node.op_type, 1))
    tensor = call.get_input(0) if call.node.op_type == "ConvTranspose" else call.output
    return 2 * math.prod(weight.shape[1:]) * tensor.size


def _count_einsum(call: NodeCall) -> int | None:
    """With more than two operands, the count depends on the order of contraction."""
    terms = call.get_attribute("equation").decode().replace(" ", "").split("->")[0].split(",")
    sizes: dict[str | int, int] = {}
    for index, term in enumerate(terms):
        shape, (before, _, after) = call.get_input(index).shape, term.partition("...")
        labels = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    return len(terms) * math.prod(sizes.values()) if len(terms) <= 2 else None


def _count_attention(call: NodeCall) -> int | None:
    """Both products and the softmax, for separate keys without a past. A mask saves nothing."""
    is_standard = call.node.domain != "com.microsoft"
    if (call.node.op_type == "Attention") != is_standard or any(
        call.inputs[4 + 2 * (not is_standard) :]
    ):
        return None
    query, key = call.get_input(0), call.get_input(1)
    if len(query.shape) == 4:
        row_count = math.prod(query.shape[:3])
    else:
        head_count = call.get_attribute("q_num_heads" if is_standard else "num_heads")
        row_count = math.prod(query.shape[:2]) * head_count
    flops_per_key = 2 * (query.size + call.output.size) + _FLOPS_PER_OUTPUT["Softmax"] * row_count
    return int(key.shape[-2] * flops_per_key) if len(key.shape) <= 4 else None


def _count_recurrent(call: NodeCall) -> int:
    step_count = math.prod(call.get_input(0).shape[:2])
    return 2 * step_count * (call.get_input(1).size + call.get_input(2).size)


def _count_pooling(call: NodeCall) -> int:
    return int(math.prod(call.get_attribute("kernel_shape"))) * call.output.size


def _count_variadic(call: NodeCall) -> int:
    return (len(call.inputs) - 1) * call.output.size


def _count_power(call: NodeCall) -> int:
    """A scalar exponent is nearly always a small integer or 0.5."""
    return (2 if call.get_input(1).size == 1 else 44) * call.output.size


def _count_resize(call: NodeCall) -> int:
    taps = {b"nearest": 0, b"linear": 2, b"cubic": 4}[call.get_attribute("mode", b"nearest")]
    axis_count = sum(map(int.__ne__, call.get_input(0).shape, call.output.shape))
    return 2 * taps * axis_count * call.output.size


_FORMULAS: dict[str, Callable[[NodeCall], int | None]] = {
    op_type: formula
    for op_types, formula in {
        "DynamicQuantizeMatMul FusedGemm FusedMatMul Gemm MatMul MatMulInteger "
        "MatMulIntegerToFloat MatMulNBits QGemm QLinearMatMul": _count_product,
        "Conv ConvInteger ConvTranspose FusedConv QLinearConv": _count_convolution,
        "Einsum": _count_einsum,
        "Attention MultiHeadAttention": _count_attention,
        "GRU LSTM RNN": _count_recurrent,
        "AveragePool MaxPool": _count_pooling,
        "Max Mean Min Sum": _count_variadic,
        "Pow": _count_power,
        "Resize Upsample": _count_resize,
    }.items()
    for op_type in op_types.split()
}


def is_builtin(node: onnx.NodeProto) -> bool:
    return node.domain in _DOMAINS


def count_flops(call: NodeCall) -> int | None:
    """Return None if the op has no formula, or a tensor that the formula needs is unknown."""
    op_type = call.node.op_type
    if not is_builtin(call.node):
        return None
    try:
        if op_type in _FLOPS_PER_OUTPUT:
            return _FLOPS_PER_OUTPUT[op_type] and _FLOPS_PER_OUTPUT[op_type] * call.output.size
        if op_type in _FLOPS_PER_INPUT:
            return _FLOPS_PER_INPUT[op_type] * call.get_input(0).size
        return _FORMULAS[op_type](call) if op_type in _FORMULAS else None
    except LookupError:
        return None


def get_arithmetic_type(call: NodeCall) -> str:
    """The NumPy name of the type whose peak rate applies: int8, float64, or else float32."""
    if call.node.op_type in _QUANTIZED_OPERANDS or call.node.op_type == "MatMulNBits":
        is_float = call.node.op_type == "MatMulNBits" and call.get_attribute("accuracy_level") != 4
        return "float32" if is_float else "int8"
    is_double = any(tensor and tensor.element.name == "Float64" for tensor in call.inputs[:1])
    return "float64" if is_double else "float32"
