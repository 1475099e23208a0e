"""`replace` and `inline_functions`."""

from pathlib import Path
from typing import Any, overload

import onnx

from ortlab import registry
from ortlab.api.op import Op
from ortlab.compiler import FUSED_DOMAIN
from ortlab.console import print_output
from ortlab.errors import SignatureError
from ortlab.graph import ModelLike, function_inlining, read_model, weights
from ortlab.graph.saving import OutputPath, embed_or_save
from ortlab.transforms.region import Region


@overload
def replace(
    model: ModelLike, target: str | Region, op: Op, *, save_to: None = None, **attributes: Any
) -> onnx.ModelProto: ...
@overload
def replace(
    model: ModelLike, target: str | Region, op: Op, *, save_to: OutputPath, **attributes: Any
) -> Path: ...
def replace(
    model: ModelLike,
    target: str | Region,
    op: Op,
    *,
    save_to: OutputPath | None = None,
    **attributes: Any,
) -> onnx.ModelProto | Path:
    """Replace an op type or a subgraph with a custom op.

    Prints the number of replacements, and any ONNX Runtime fusion that they disable.

    Args:
        model: The model. It is not modified.
        target: An op type, such as "Softmax" or "com.microsoft::Gelu", or a `Region`. For an op
            type, each node's attributes, with the defaults of the model's opset, are passed to
            `op`. For a `Region`, every subgraph that computes the same function is replaced;
            its inputs and outputs are in the order of the op's, and additional inputs of `op`
            receive the constants that differ between matches. An attribute that `op` declares
            gets the value of the matched nodes.
        op: The replacement.
        save_to: A path to write the result to, with its large weights in `save_to` + ".data".
            External weights are then copied from file to file, and never loaded.
        **attributes: Values that override those of the replaced nodes. None drops an attribute
            that `op` does not declare.

    Returns:
        A new model with embedded weights, or the path `save_to`.

    Raises:
        ModelError: The model cannot be read or saved, or nothing matches `target`.
        SignatureError: `op` is not an op, or does not match the nodes to replace.

    Example:
        >>> @ortlab.op
        ... def MyRelu(x: Float[...]) -> Float[...]:
        ...     return np.maximum(x, 0)
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y)'
        ...     "{ y = Relu(x) }"
        ... )
        >>> edited = ortlab.replace(model, "Relu", MyRelu)
    """
    from ortlab.transforms.replace.replace import replace_with_op

    if not isinstance(op, Op):
        raise SignatureError(f"replace needs an op made by @ortlab.op, not {op!r:.80}")
    edited, report = replace_with_op(model, target, op.definition, attributes)
    result = embed_or_save(edited, save_to)
    print_output("\n".join(report))
    return result


def inline_functions(model: ModelLike) -> onnx.ModelProto:
    """Replace each call of a model-local function with the function's body.

    Fused groups stay functions, as does a function with the domain and name of a defined op.

    Args:
        model: The model. It is not modified.

    Returns:
        A new model with embedded weights.

    Raises:
        ModelError: The model cannot be read, or a function is recursive or cannot be converted
            to the model's opset.

    Example:
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
        ...     "g (float[n] x) => (float[n] y) { y = local.F(x) }"
        ...     '<domain: "local", opset_import: ["": 21]> F (a) => (b) { b = Neg(a) }'
        ... )
        >>> [node.op_type for node in ortlab.inline_functions(model).graph.node]
        ['Neg']
    """
    source = read_model(model)
    weights.embed_weights(source)
    function_inlining.inline_functions(
        source.proto, lambda key, _: key[0] != FUSED_DOMAIN and not registry.find_definition(*key)
    )
    return source.proto
