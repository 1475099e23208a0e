"""Generating the source of an op whose signature is inferred from a model's nodes.

Text from the model enters the source only as a validated identifier or as a `repr`.
"""

import re
from collections.abc import Sequence

import onnx

from ortlab.engine.stub_shapes import Column, infer_subscripts, is_valid_name
from ortlab.engine.stub_types import Types
from ortlab.registry import canonicalize_domain
from ortlab.schema.attributes import ONNX_TYPES
from ortlab.schema.element_types import BY_CODE
from ortlab.schema.tensors import Float, Int, Number, Tensor

_ANNOTATIONS = {onnx_type: annotation for annotation, onnx_type in reversed(ONNX_TYPES.items())}


def generate_stub(nodes: Sequence[onnx.NodeProto], types: Types, *, built_in: bool) -> str:
    name, domain = nodes[0].op_type, canonicalize_domain(nodes[0].domain)
    is_usable = is_valid_name(name) and name not in ("ortlab", "np")
    function = name if is_usable else f"Op_{re.sub(r'[^0-9A-Za-z]', '_', name)}"
    options = [f"domain={domain!r}"] * (not built_in) + [f"name={name!r}"] * (function != name)
    inputs = _collect_columns([node.input for node in nodes], types)
    outputs = _collect_columns([node.output for node in nodes], types) or [{0: None}]
    attributes, comments = _format_attributes(nodes)
    attribute_names = {attribute.name for node in nodes for attribute in node.attribute}
    used_prefixes = {name.rstrip("0123456789") for name in attribute_names if name[-1:].isdigit()}
    prefix = next(prefix for prefix in ("x", "x_", "x__") if prefix not in used_prefixes)
    input_names = [f"{prefix}{index}" for index in range(len(inputs))]
    output_names = ["out"] if len(outputs) == 1 else [f"out{i}" for i in range(len(outputs))]
    if not attribute_names.isdisjoint(output_names):
        output_names = [f"{prefix}out{index}" for index in range(len(outputs))]
        options.append(f"outputs={output_names!r}")

    input_types, output_types = _format_element_types(inputs, outputs, len(nodes))
    reserved = [*input_names, *output_names, *attribute_names]
    input_subscripts, output_subscripts = infer_subscripts(inputs, outputs, len(nodes), reserved)
    elements, subscripts = input_types + output_types, input_subscripts + output_subscripts
    annotations = [
        f"{element}{subscript}{' | None' * (len(column) < len(nodes))}"
        for element, subscript, column in zip(elements, subscripts, inputs + outputs, strict=True)
    ]
    parameters = list(map("{}: {}".format, input_names, annotations))
    results = annotations[len(inputs) :]
    parameters += ["*", *attributes] if attributes else []
    return_annotation = results[0] if len(results) == 1 else f"tuple[{', '.join(results)}]"
    lines = [
        "import ortlab",
        *["import numpy as np"] * any("np." in parameter for parameter in attributes),
        f"@ortlab.op({', '.join(options)})",
        f"def {function}({', '.join(parameters)}) -> {return_annotation}:",
        *(f"    # {comment}" for comment in comments),
        "    ...  # The NumPy body goes here.",
        *[f"# Then: model = ortlab.replace(model, {name!r}, {function})"] * built_in,
    ]
    return "\n".join(lines)


def _collect_columns(rows: Sequence[Sequence[str]], types: Types) -> list[Column]:
    return [
        {i: types.get(row[position]) for i, row in enumerate(rows) if any(row[position:][:1])}
        for position in range(max(map(len, rows)))
    ]


def _format_element_types(
    inputs: Sequence[Column], outputs: Sequence[Column], node_count: int
) -> tuple[list[str], list[str]]:
    """Columns whose types vary together from node to node share a type variable."""
    variables: dict[str, dict[int, int]] = {}  # Bound by a required input.

    def read_codes(column: Column) -> dict[int, int]:
        return {index: tensor.elem_type if tensor else 0 for index, tensor in column.items()}

    def find_type(codes: dict[int, int]) -> str | None:
        distinct = set(codes.values())
        if not distinct or not distinct <= BY_CODE.keys():
            return None
        shared = (text for text, other in variables.items() if codes.items() <= other.items())
        return next(shared, f"ortlab.{BY_CODE[min(distinct)]}" if len(distinct) == 1 else None)

    input_types = []
    for index, codes in enumerate(map(read_codes, inputs)):
        if not (text := find_type(codes)):
            elements = {BY_CODE.get(code) for code in codes.values()}
            family = next((f for f in (Float, Int, Number) if elements <= {*f.elements}), Tensor)
            text = f'ortlab.{family if elements else Tensor}.var("T{index}")'
            if len(codes) == node_count:
                variables[text] = codes
        input_types.append(text)
    fallback = input_types[0] if inputs and len(inputs[0]) == node_count else "ortlab.Float32"
    return input_types, [find_type(read_codes(column)) or fallback for column in outputs]


def _is_binary(content: bytes) -> bool:
    return b"\0" in content or content.decode(errors="ignore").encode() != content


def _format_attributes(nodes: Sequence[onnx.NodeProto]) -> tuple[list[str], list[str]]:
    """Return the parameter declarations, and a comment for each undeclarable attribute."""
    attributes = [attribute for node in nodes for attribute in node.attribute]
    onnx_types = {attribute.name: attribute.type for attribute in attributes}
    parameters, comments = [], []
    for name, onnx_type in onnx_types.items():
        if not is_valid_name(name) or onnx_type not in _ANNOTATIONS:
            comments.append(
                f"An op cannot declare the attribute {name!r}; rename it or take it off the nodes."
            )
            continue
        occurrences = [attribute for attribute in attributes if attribute.name == name]
        annotation = _ANNOTATIONS[onnx_type]
        if any(_is_binary(item) for proto in occurrences for item in (proto.s, *proto.strings)):
            annotation = annotation.replace("str", "bytes")
        default = " | None = None" * (len(occurrences) < len(nodes))
        parameters.append(f"{name}: {annotation}{default}")
    return parameters, comments
