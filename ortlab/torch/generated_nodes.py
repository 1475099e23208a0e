"""Translates a call of a PyTorch operator to a generated node, or to a cell that replaces it."""

import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.onnx._internal.exporter import _core
from torch.utils._pytree import tree_leaves

from ortlab.engine import stubs
from ortlab.engine.torch_allowlist import GENERATED_DOMAIN, GENERATED_VERSION, is_third_party
from ortlab.engine.torch_operators import PLACEMENT_PARAMETERS, to_real_array
from ortlab.engine.torch_tensors import ELEMENTS


def get_named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """Return the call's arguments in schema order, with defaults."""
    arguments = {}
    for index, argument in enumerate(node.target._schema.arguments):
        default = node.kwargs.get(argument.name, argument.default_value)
        arguments[argument.name] = node.args[index] if index < len(node.args) else default
    return {key: value for key, value in arguments.items() if key not in PLACEMENT_PARAMETERS}


def create_nodes(node: torch.fx.Node, values: dict[str, Any]) -> list[ir.Node]:
    """Return the ONNX nodes for `node`. `values` has the ONNX value of each FX node by name."""
    # A third party's operator may be random without the tag.
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags or is_third_party(
        str(node.target)
    )
    if not node.all_input_nodes and not is_random:
        results = tree_leaves(node.target(*node.args, **node.kwargs))
        return [_create_constant(to_real_array(result)) for result in results]
    inputs: list[ir.Value] = []

    def encode_value(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if not isinstance(value, torch.fx.Node):
            raise TypeError(f"cannot store the argument {value!r} of {node.target} in a node")
        inputs.append(_core._convert_fx_arg_to_onnx_arg(value, values, {}))
        example = value.meta["val"]
        if not isinstance(example, torch.Tensor):
            return {"scalar": len(inputs) - 1}
        return {"complex" if example.is_complex() else "tensor": len(inputs) - 1}

    names = [argument.name for argument in node.target._schema.arguments]
    arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
    arguments = {key: value for key, value in arguments.items() if key not in PLACEMENT_PARAMETERS}
    attributes = [ir.AttrString("arguments", json.dumps(arguments, default=encode_value))]
    attributes += [ir.AttrString("instance", node.name)] * is_random
    outputs = tree_leaves(node.meta["val"])
    # The tensors of a list, which can only be the last result, have one type.
    for index, output in enumerate(outputs[: len(node.target._schema.returns)]):
        attributes.append(ir.AttrInt64(f"dtype{index}", _get_type_code(output)))
    # ONNX Runtime requires at least one input.
    constants = [] if inputs else [_create_constant([0])]
    inputs += [constant.outputs[0] for constant in constants]
    generated = ir.Node(
        GENERATED_DOMAIN, str(node.target), inputs, attributes, num_outputs=len(outputs)
    )
    generated.version = GENERATED_VERSION
    return [*constants, generated]


def _create_constant(value: Any) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(value)})


def _get_type_code(tensor: torch.Tensor) -> int:
    return int(_core.torch_dtype_to_onnx_dtype(tensor.dtype.to_real()))


def generate_cell(calls: Sequence[torch.fx.Node]) -> str:
    """Return the source of an op that can replace these calls of one operator."""
    operator = calls[0].target
    name = re.sub(r"[\W_]", "", operator.overloadpacket.__name__.title())
    types: dict[str, onnx.TypeProto.Tensor] = {}

    def declare_tensor(tensor: torch.Tensor) -> str:
        shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
        proto = onnx.helper.make_tensor_type_proto(_get_type_code(tensor), shape)
        types[key := f"value{len(types)}"] = proto.tensor_type
        return key

    nodes = []
    for call in calls:
        inputs, attributes = [], {}
        for key, value in get_named_arguments(call).items():
            examples = [
                item.meta["val"] for item in tree_leaves(value) if isinstance(item, torch.fx.Node)
            ]
            inputs += [declare_tensor(item) for item in examples if isinstance(item, torch.Tensor)]
            if not examples and value is not None and value != []:
                attributes[key] = _convert_attribute(value)
        results = tree_leaves(call.meta.get("val"))
        outputs = [declare_tensor(item) for item in results if isinstance(item, torch.Tensor)]
        node = onnx.helper.make_node(name, inputs, outputs, domain="com.acme")
        node.attribute.extend(map(onnx.helper.make_attribute, attributes, attributes.values()))
        nodes.append(node)
    usage = f"""
        # {operator._schema}
        replacements = {{torch.ops.{operator}: {name}}}
        # Then export again, within `with ortlab.torch.replacing(replacements):`"""
    stub = stubs.generate_stub(nodes, types, built_in=False)
    return f"import torch\n{stub}\n{textwrap.dedent(usage)}"


def _convert_attribute(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in ELEMENTS:
        return int(_core.torch_dtype_to_onnx_dtype(value))
    return value if isinstance(value, int | float | list | tuple) else str(value)
