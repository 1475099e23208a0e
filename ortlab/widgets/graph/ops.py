"""An op type's category, schema and documentation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import onnx

from ortlab.engine.binder import collect_op_keys, get_current_bindings
from ortlab.registry import get_builtin_schemas
from ortlab.widgets.graph.markdown import render_markdown

Status = Literal["builtin", "function", "custom", "unimplemented"]

# An op is in the first category with a matching pattern: a substring, or `=` and a full name.
_CATEGORY_PATTERNS = {
    "copy": "=MemcpyFromHost =MemcpyToHost",
    "control": "=If =Loop =Scan =SequenceMap Search",
    "linear": "=Conv ConvT ConvI FusedConv LinearConv DeformConv MatMul Gemm Einsum LSTM GRU RNN "
    "Attention MoE DFT STFT",
    "quantize": "Quantize Dequantize Cast",
    "math": "RandomNormal",
    "normalize": "Norm LRN",
    "activation": "Relu Gelu Elu =Selu =Celu Sigmoid Tanh Softmax Softplus Softsign Swish Mish "
    "Hardmax =Clip =Erf",
    "reduce": "Pool Reduce ArgM TopK CumSum RoiAlign NonMaxSuppression",
    "move": "Shape =Size Reshape Transpose queeze Flatten Concat Split Slice Gather Scatter Expand "
    "Tile =Pad Resize Upsample Identity ToSpace ToDepth Reorder =Range Sequence Compress Trilu",
}


@dataclass(frozen=True)
class Op:
    domain: str
    type: str
    opset: int | None
    is_function: bool = False


def get_category(op_type: str) -> str:
    for name, patterns in _CATEGORY_PATTERNS.items():
        if any(pattern == f"={op_type}" or pattern in op_type for pattern in patterns.split()):
            return name
    return "math"


def get_model_categories(model: onnx.ModelProto, op_types: Iterable[str]) -> dict[str, str]:
    """Return the category of each of `op_types`, which may be ortlab ops of `model`."""
    custom = {name for _, name, _ in get_current_bindings(collect_op_keys(model))}
    return {name: "custom" if name in custom else get_category(name) for name in op_types}


def get_documentation(op: Op) -> dict[str, Any]:
    """Return the HTML of the op's description, and of those of its parameters."""
    if (schema := find_schema(op)) is None:
        return {}
    entries = [*schema.inputs, *schema.outputs, *schema.attributes.values()]
    descriptions = {e.name: render_markdown(e.description) for e in entries if e.description}
    return {"doc": render_markdown(schema.doc or ""), "entries": descriptions}


def find_schema(op: Op) -> Any:
    version = min(op.opset or onnx.defs.onnx_opset_version(), 2**31 - 1)
    try:
        return onnx.defs.get_schema(op.type, version, op.domain)
    except onnx.defs.SchemaError:
        return next(reversed(get_builtin_schemas().get((op.domain, op.type), [])), None)
