"""The op of a generated node, whose reference calls one PyTorch operator.

The attribute `arguments` is a JSON object with the operator's arguments by name. In it,
`{"tensor": i}`, `{"complex": i}` and `{"scalar": i}` stand for the node's input `i`, and
`{"dtype": name}` for a type. A complex tensor has a last axis for its two parts, as in the
exporter. The attribute `dtypeN` is the type of output N.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

import onnx
import torch
from torch.utils._pytree import tree_map

from ortlab import registry
from ortlab.engine.torch_allowlist import (
    ALLOWED_OVERLOADS,
    CONSENTED_OVERLOADS,
    GENERATED_DOMAIN,
    GENERATED_VERSION,
    is_third_party,
    validate_operator_name,
)
from ortlab.engine.torch_preconditions import validate_call
from ortlab.engine.torch_tensors import ELEMENTS, to_array, to_tensor
from ortlab.errors import ModelError, OrtlabError
from ortlab.schema.attributes import DType
from ortlab.schema.parse import parse_signature
from ortlab.schema.tensors import Tensor

# A node always computes dense tensors on the CPU, so a file cannot set these.
PLACEMENT_PARAMETERS = frozenset(("device", "layout", "pin_memory", "memory_format"))

_DTYPES_BY_NAME = {str(dtype): dtype for dtype in (*ELEMENTS, torch.complex64, torch.complex128)}
_INPUT_DECODERS = {
    "tensor": lambda tensor: tensor,
    "complex": torch.view_as_complex,
    "scalar": torch.Tensor.item,
}
_TENSOR_LIST = "List[Tensor]"

_defined_result_types: dict[str, tuple[str, ...]] = {}


def get_operator(name: str) -> Any:
    validate_operator_name(name)
    try:
        return functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        raise ModelError(f"PyTorch {torch.__version__} has no operator {name}.") from None


def find_unsupported_feature(operator: Any) -> str | None:
    """Return why no generated node can call the overload `operator`, or None if one can."""
    schema = operator._schema
    if not is_third_party(str(operator)):
        return None if str(operator) in ALLOWED_OVERLOADS else "it is not on the allowlist"
    if schema.is_mutable:
        return "it modifies an argument"
    types = [str(item.type) for item in schema.returns]
    if not types or set(types[:-1]) - {"Tensor"} or types[-1] not in ("Tensor", _TENSOR_LIST):
        return "it must return tensors, of which only the last may be a list"
    return None


def allow_operator(operator: Any) -> None:
    if reason := find_unsupported_feature(operator):
        raise OrtlabError(f"A model file cannot call {operator}: {reason}.")
    if is_third_party(str(operator)):
        CONSENTED_OVERLOADS.add(str(operator))


def define_operator(name: str) -> None:
    result_types = tuple(str(item.type) for item in get_operator(name)._schema.returns)
    # A notebook may register an operator again, with other results.
    if _defined_result_types.get(name) != result_types:
        _define_op(name, result_types)
        _defined_result_types[name] = result_types


def _define_op(name: str, result_types: tuple[str, ...]) -> registry.OpDefinition:
    type_names = [f"dtype{index}" for index in range(len(result_types))]

    def call_operator(*inputs: Any, arguments: str, **_: Any) -> Any:
        operator = get_operator(name)
        encoded = _parse_arguments(operator, arguments, len(inputs))
        tensors = [to_tensor(array, None) for array in inputs]
        values = {key: _decode_value(value, tensors) for key, value in encoded.items()}
        return tree_map(to_real_array, call_validated(operator, values))

    # `instance` keeps equal nodes of a random operator from being merged.
    attributes = {"arguments": str, "instance": str} | dict.fromkeys(type_names, DType)
    parameters = [Parameter("inputs", Parameter.VAR_POSITIONAL, annotation=Tensor.mixed())]
    for key, annotation in attributes.items():
        default = "" if key == "instance" else Parameter.empty
        parameters.append(
            Parameter(key, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    outputs: list[Any] = list(map(Tensor.of, type_names))
    if result_types[-1] == _TENSOR_LIST:
        outputs[-1] = list.__class_getitem__(outputs[-1])
    returned = tuple.__class_getitem__(tuple(outputs)) if len(outputs) > 1 else outputs[0]
    vars(call_operator)["__signature__"] = Signature(parameters, return_annotation=returned)
    signature = parse_signature(call_operator)
    return registry.define_op(call_operator, signature, GENERATED_DOMAIN, name, GENERATED_VERSION)


def call_validated(operator: Any, arguments: Mapping[str, Any]) -> Any:
    if operator.namespace == "aten":
        validate_call(operator, arguments)
    return operator(**arguments)


def to_real_array(tensor: torch.Tensor) -> Any:
    return to_array(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


def validate_node(node: onnx.NodeProto) -> None:
    for attribute in node.attribute:
        if attribute.name == "arguments":
            try:
                _parse_arguments(get_operator(node.op_type), attribute.s, len(node.input))
            except (ValueError, RecursionError) as error:
                raise ModelError(
                    f"Node {node.name!r:.80} has invalid `arguments`: {error}"
                ) from None


def _parse_arguments(operator: Any, text: str | bytes, input_count: int) -> Mapping[str, Any]:
    values = json.loads(text)
    if not isinstance(values, dict):
        raise ValueError("expected a JSON object")
    types = {argument.name: str(argument.real_type) for argument in operator._schema.arguments}
    for key, value in values.items():
        if key not in types or key in PLACEMENT_PARAMETERS:
            raise ValueError(f"{operator} takes no argument {key!r:.40}")
        for item in value if isinstance(value, list) else [value]:
            if not _is_valid_value(item, "ScalarType" in types[key], input_count):
                raise ValueError(f"`{key}` cannot be {item!r:.40}")
    return values


def _is_valid_value(value: Any, is_dtype: bool, input_count: int) -> bool:
    if is_dtype:  # PyTorch would take any integer as the code of a type.
        return value is None or value in [{"dtype": name} for name in _DTYPES_BY_NAME]
    if isinstance(value, dict) and len(value) == 1:
        [(kind, index)] = value.items()
        return kind in _INPUT_DECODERS and type(index) is int and 0 <= index < input_count
    return not isinstance(value, dict | list)


def _decode_value(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode_value(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, key)] = value.items()
    return _DTYPES_BY_NAME[key] if kind == "dtype" else _INPUT_DECODERS[kind](tensors[key])
