"""Lowers ONNX operators to expressions, with the semantics of each opset."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from ortlab.compiler.ir import decompositions, expression
from ortlab.compiler.ir.decompositions import clamp_max, clamp_min, make_mean, make_sigmoid
from ortlab.compiler.ir.expression import Expr, apply_op, make_cast, make_literal, make_select
from ortlab.errors import UnsupportedOperationError
from ortlab.schema.element_types import BY_CODE, ElementType

Array = np.ndarray[Any, Any]

FIRST_OPSET = 7  # Operator versions superseded by this opset use legacy broadcasting.
LAST_OPSET = 29  # Operator versions introduced after this opset are not lowered.


def get_supported_element_type(code: int) -> ElementType:
    element = BY_CODE.get(code)
    if not element or element.kind == "string" or element.bits < 8 + 8 * (element.kind == "float"):
        is_known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if code and is_known else "an unknown"
        raise UnsupportedOperationError(f"a tensor of {name} type")
    return element


@dataclass(frozen=True)
class NodeContext:
    """A node with its input types and rank. `get_constant` looks up a tensor by name."""

    node: onnx.NodeProto
    opset: int
    elements: Sequence[ElementType | None]  # None for an absent input.
    rank: int | None  # The rank of the first input.
    get_constant: Callable[[str], Array | None]

    @functools.cached_property
    def attributes(self) -> Mapping[str, Any]:
        schema = onnx.defs.get_schema(self.node.op_type, self.opset)
        protos = {name: spec.default_value for name, spec in schema.attributes.items()}
        for proto in self.node.attribute:
            if proto.ref_attr_name or proto.name not in protos:
                raise UnsupportedOperationError(f"an attribute that {schema.name} does not have")
            protos[proto.name] = proto
        get_value = onnx.helper.get_attribute_value
        return {name: get_value(proto) for name, proto in protos.items() if proto.type}

    def get_literal(self, name: str, operand: Expr) -> Expr:
        return make_literal(float(self.attributes[name]), operand.dtype)

    @property
    def data(self) -> list[str]:
        """The inputs whose elements are read, excluding those that supply only axes or a type."""
        is_unary = self.node.op_type.startswith("Reduce") or self.node.op_type == "CastLike"
        return list(self.node.input[:1] if is_unary else self.node.input)

    @functools.cached_property
    def axes(self) -> tuple[int, ...]:
        """The reduced axes, as negative indices."""
        op_type, rank = self.node.op_type, self.rank
        if op_type not in _REDUCTIONS:
            return ()
        if rank is None:
            raise UnsupportedOperationError("a reduction of a tensor of unknown rank")
        if op_type.startswith("Reduce"):
            axes = self._get_explicit_axes()
            if not axes and not self.attributes.get("noop_with_empty_axes"):
                axes = list(range(rank))
        else:
            axes = [self.attributes["axis"]]
        if not all(-rank <= axis < rank for axis in axes):
            raise UnsupportedOperationError("an axis that the tensor does not have")
        axes = sorted({axis % rank - rank for axis in axes})
        has_trailing_axes = "Normalization" in op_type or ("Softmax" in op_type and self.opset < 13)
        return tuple(range(axes[0], 0) if has_trailing_axes else axes)

    def _get_explicit_axes(self) -> list[int]:
        if len(self.node.input) < 2 or not self.node.input[1]:
            return list(self.attributes.get("axes", ()))
        if (axes := self.get_constant(self.node.input[1])) is None:
            raise UnsupportedOperationError("a reduction over axes that are not constant")
        return [int(axis) for axis in axes.flat]

    @property
    def drops_axes(self) -> bool:
        return bool(self.axes) and not self.attributes.get("keepdims", 1)

    @property
    def element(self) -> ElementType:
        """The element type of the output."""
        op_type = self.node.op_type
        if op_type == "Cast" or op_type in _PREDICATES:
            return get_supported_element_type(self.attributes.get("to", onnx.TensorProto.BOOL))
        element = self.elements[op_type in ("Where", "CastLike", "RMSNormalization")]
        assert element
        return element

    @property
    def is_terminal(self) -> bool:
        """Whether no fused node may consume the output: it drops axes or rounds to 16 bits."""
        element = self.element
        rounds = self.node.op_type.startswith("Cast") and element.compute_type is not element
        return self.drops_axes or (rounds and element is not self.elements[0])


def check_supported(node: onnx.NodeProto, opset: int) -> None:
    if node.domain not in ("", "ai.onnx") or node.op_type not in OPERATORS:
        raise UnsupportedOperationError("an operator that is neither elementwise nor a reduction")
    if not _is_supported_version(node.op_type, opset):
        raise UnsupportedOperationError(f"{node.op_type} of opset {opset}")
    if not node.output or not node.output[0] or any(node.output[1:]):
        raise UnsupportedOperationError(f"{node.op_type} with other outputs than its result")


@functools.cache
def _is_supported_version(op_type: str, opset: int) -> bool:
    if not 1 <= opset <= onnx.defs.onnx_opset_version() or not onnx.defs.has(op_type, opset):
        return False
    version = onnx.defs.get_schema(op_type, opset).since_version
    modern_version = onnx.defs.get_schema(op_type, max(opset, FIRST_OPSET)).since_version
    return version == modern_version <= LAST_OPSET


def lower_node(context: NodeContext, operands: Sequence[Expr | None]) -> Expr:
    """Return the node's output, given an operand for each name in `context.data`."""
    value = OPERATORS[context.node.op_type](context, *operands)
    if context.drops_axes:
        value = expression.drop_axes(value, context.axes)
    return make_cast(value, context.element.compute_type.dtype.name)


def _fold_op(op: str) -> Callable[..., Expr]:
    return lambda context, *operands: functools.reduce(functools.partial(apply_op, op), operands)


def _map_op(op: str) -> Callable[..., Expr]:
    return lambda context, *operands: apply_op(op, *operands)


def _require_floats(lowering: Callable[..., Expr]) -> Callable[..., Expr]:
    """Reject integer inputs, for which ONNX does not specify the rounding."""

    def lower_floats(context: NodeContext, x: Expr, *others: Expr) -> Expr:
        if not x.is_float:
            raise UnsupportedOperationError(f"{context.node.op_type} of integers")
        return lowering(context, x, *others)

    return lower_floats


def _lower_mod(context: NodeContext, a: Expr, b: Expr) -> Expr:
    if a.is_float:
        return apply_op("fmod" if context.attributes["fmod"] else "mod", a, b)
    remainder = decompositions.make_remainder(a, b)
    if context.attributes["fmod"] or a.dtype.startswith("uint"):
        return remainder
    has_wrong_sign = apply_op("ne", remainder, 0) & apply_op("ne", remainder < 0, b < 0)
    return make_select(has_wrong_sign, remainder + b, remainder)


def _lower_pow(context: NodeContext, base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "literal" and exponent.payload in (2, 3):
        square = base * base
        return square if exponent.payload == 2 else square * base
    if base.dtype == exponent.dtype and base.is_float:
        return apply_op("pow", base, exponent)
    if base.is_float:
        return apply_op("pow", make_cast(base, "float64"), make_cast(exponent, "float64"))
    if exponent.is_float or exponent.dtype == "uint64":
        raise UnsupportedOperationError(f"an integer to a {exponent.dtype} power")
    return apply_op("power", make_cast(base, "int64"), make_cast(exponent, "int64"))


def _lower_clip(
    context: NodeContext, x: Expr, low: Expr | None = None, high: Expr | None = None
) -> Expr:
    if context.opset < 11:
        low, high = context.get_literal("min", x), context.get_literal("max", x)
    elif x.is_float:  # An absent bound is the largest finite number, so it clips infinity.
        largest = float(ml_dtypes.finfo(context.element.dtype).max)
        low, high = low or make_literal(-largest, x.dtype), high or make_literal(largest, x.dtype)
    x = clamp_min(x, low) if low else x
    return clamp_max(x, high) if high else x


def _lower_gelu(context: NodeContext, x: Expr) -> Expr:
    if context.attributes["approximate"] == b"tanh":
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
        return 0.5 * x * (1.0 + apply_op("tanh", inner))
    return 0.5 * x * (1.0 + apply_op("erf", x * math.sqrt(0.5)))


def _clamp_unit(x: Expr) -> Expr:
    return clamp_max(clamp_min(x, 0.0), 1.0)


def _lower_elu(context: NodeContext, x: Expr) -> Expr:
    alpha = context.get_literal("alpha", x)
    exponent = x / alpha if context.node.op_type == "Celu" else x
    return make_select(x < 0.0, alpha * apply_op("expm1", exponent), x)


def _lower_shrink(context: NodeContext, x: Expr) -> Expr:
    limit, bias = context.get_literal("lambd", x), context.get_literal("bias", x)
    return make_select(x < -limit, x + bias, make_select(x > limit, x - bias, 0.0))


def _lower_isinf(context: NodeContext, x: Expr) -> Expr:
    infinities = {"detect_negative": -math.inf, "detect_positive": math.inf}
    tests = [apply_op("eq", x, inf) for key, inf in infinities.items() if context.attributes[key]]
    return functools.reduce(operator.or_, tests) if tests else x > math.inf


def _reduce_axes(op: str, context: NodeContext, x: Expr) -> Expr:
    operand = make_cast(x, "uint8") if x.dtype == "bool" and op in ("max", "min") else x
    return expression.make_reduction(op, operand, context.axes)


_reduce_sum = functools.partial(_reduce_axes, "add")


def _reduce_mean(context: NodeContext, x: Expr) -> Expr:
    """The mean of an empty axis is undefined; ONNX Runtime returns zero."""
    return _reduce_sum(context, x) / apply_op("max", expression.count_elements(x, context.axes), 1)


def _reduce_log_sum_exp(context: NodeContext, x: Expr) -> Expr:
    maximum = _reduce_axes("max", context, x)
    maximum = make_select(apply_op("isinf", maximum), 0.0, maximum)
    return apply_op("log", _reduce_sum(context, apply_op("exp", x - maximum))) + maximum


def _lower_softmax(context: NodeContext, x: Expr) -> Expr:
    shifted = x - _reduce_axes("max", context, x)
    powers = apply_op("exp", shifted)
    if context.node.op_type == "Softmax":
        return powers * (1.0 / _reduce_sum(context, powers))
    # The largest term is 1; adding it first would absorb the small terms.
    is_largest = apply_op("eq", shifted, 0.0)
    others = _reduce_sum(context, make_select(is_largest, 0.0, powers))
    ties = _reduce_sum(context, make_cast(is_largest, x.dtype))
    return shifted - apply_op("log1p", others + (ties - 1.0))


def _lower_normalization(
    context: NodeContext, x: Expr, scale: Expr, bias: Expr | None = None
) -> Expr:
    if context.node.op_type == "LayerNormalization":
        x = x - make_mean(x, context.axes)
    variance = make_mean(x * x, context.axes) + context.get_literal("epsilon", x)
    x = make_cast(x * (1.0 / apply_op("sqrt", variance)), scale.dtype) * scale
    return x + bias if bias else x


_PREDICATES: dict[str, Callable[..., Expr]] = {
    "Equal": _map_op("eq"),
    "Greater": _map_op("gt"),
    "GreaterOrEqual": _map_op("ge"),
    "IsInf": _lower_isinf,
    "IsNaN": _map_op("isnan"),
    "Less": _map_op("lt"),
    "LessOrEqual": _map_op("le"),
}
_REDUCTIONS: dict[str, Callable[..., Expr]] = {
    "LayerNormalization": _lower_normalization,
    "LogSoftmax": _lower_softmax,
    "RMSNormalization": _lower_normalization,
    "ReduceL1": lambda context, x: _reduce_sum(context, abs(x)),
    "ReduceL2": _require_floats(lambda context, x: apply_op("sqrt", _reduce_sum(context, x * x))),
    "ReduceLogSum": _require_floats(lambda context, x: apply_op("log", _reduce_sum(context, x))),
    "ReduceLogSumExp": _require_floats(_reduce_log_sum_exp),
    "ReduceMax": functools.partial(_reduce_axes, "max"),
    "ReduceMean": _require_floats(_reduce_mean),
    "ReduceMin": functools.partial(_reduce_axes, "min"),
    "ReduceProd": functools.partial(_reduce_axes, "mul"),
    "ReduceSum": _reduce_sum,
    "ReduceSumSquare": lambda context, x: _reduce_sum(context, x * x),
    "Softmax": _lower_softmax,
}
_SAME_NAME = (
    "Abs", "Acos", "Acosh", "Add", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp",
    "Floor", "Log", "Mul", "Neg", "Not", "Sin", "Sinh", "Sqrt", "Sub", "Tan",
)  # fmt: skip
OPERATORS: dict[str, Callable[..., Expr]] = {
    **{name: _map_op(name.lower()) for name in _SAME_NAME},
    **{name: _map_op(f"bit{name.lower()}") for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": _map_op(f"bit{name.lower()}") for name in ("And", "Or", "Xor")},
    **dict.fromkeys(("Cast", "CastLike", "Identity"), lambda context, x: x),
    **_PREDICATES,
    **_REDUCTIONS,
    "BitShift": lambda context, x, count: decompositions.make_shift(
        "lshift" if context.attributes["direction"] == b"LEFT" else "rshift", x, count
    ),
    "BitwiseNot": _map_op("invert"),
    "Celu": _lower_elu,
    "Clip": _lower_clip,
    "Div": lambda context, a, b: apply_op("div" if a.is_float else "quotient", a, b),
    "Elu": _lower_elu,
    "Erf": _require_floats(_map_op("erf")),
    "Gelu": _lower_gelu,
    "HardSigmoid": lambda context, x: _clamp_unit(
        context.get_literal("alpha", x) * x + context.get_literal("beta", x)
    ),
    "HardSwish": lambda context, x: x * _clamp_unit(x * (1 / 6) + 0.5),
    "LeakyRelu": lambda context, x: make_select(x < 0.0, context.get_literal("alpha", x) * x, x),
    "Max": _fold_op("max"),
    "Mean": lambda context, *operands: _fold_op("add")(context, *operands) / float(len(operands)),
    "Min": _fold_op("min"),
    "Mish": lambda context, x: x * decompositions.make_tanh(decompositions.make_softplus(x)),
    "Mod": _lower_mod,
    "PRelu": lambda context, x, slope: make_select(x < 0, slope * x, x),
    "Pow": _lower_pow,
    "Reciprocal": lambda context, x: 1.0 / x,
    "Relu": lambda context, x: clamp_min(x, 0),
    "Round": _map_op("rint"),
    "Selu": lambda context, x: context.get_literal("gamma", x) * _lower_elu(context, x),
    "Shrink": _require_floats(_lower_shrink),
    "Sigmoid": lambda context, x: make_sigmoid(x),
    "Sign": lambda context, x: decompositions.make_sign(x),
    "Softplus": lambda context, x: decompositions.make_softplus(x),
    "Softsign": lambda context, x: x / (1.0 + abs(x)),
    "Sum": _fold_op("add"),
    "Swish": lambda context, x: x * make_sigmoid(context.get_literal("alpha", x) * x),
    "Tanh": lambda context, x: decompositions.make_tanh(x),
    "ThresholdedRelu": lambda context, x: make_select(x > context.get_literal("alpha", x), x, 0.0),
    "Where": _map_op("where"),
}
