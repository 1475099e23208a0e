"""Parses an annotated function into a `Signature`."""

import contextlib
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ortlab.errors import SignatureError
from ortlab.schema.attributes import ONNX_TYPES, REQUIRED, Attribute, get_attribute_kind
from ortlab.schema.dims import split_symbol
from ortlab.schema.signature import IndexPairs, Signature, TensorParameter
from ortlab.schema.tensors import TensorType

MAX_SYMBOLS = 64
RESERVED = ("ctx", "state")

# An input that is paired with the first output, or a map from inputs to outputs, by name or index.
Pairs = str | int | Mapping[str | int, str | int] | None
Ports = tuple[TensorParameter, ...]


def parse_signature(
    function: Callable[..., Any],
    *,
    outputs: str | Sequence[str] | None = None,
    inplace: Pairs = None,
    alias: Pairs = None,
    scope: Mapping[str, Any] | None = None,
) -> Signature:
    """Parses and validates the signature. String annotations may use the names in `scope`."""
    try:
        declared = inspect.signature(function, eval_str=True, locals=scope)
    except (NameError, SyntaxError, TypeError, AttributeError) as error:
        raise SignatureError(f"cannot read the annotations: {error}") from None
    parameters = declared.parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise SignatureError("declare each attribute by name; `**` is not allowed")
    inputs = tuple(_parse_input(p) for p in parameters if p.kind is not p.KEYWORD_ONLY)
    keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "ctx"]
    attributes = tuple(map(_parse_attribute, keywords))
    results = _parse_outputs(declared.return_annotation, outputs)
    inplace_pairs = _parse_index_pairs("inplace", inplace, inputs, results)
    alias_pairs = _parse_index_pairs("alias", alias, inputs, results)
    signature = _infer_min_arity(Signature(inputs, results, attributes, inplace_pairs, alias_pairs))
    _check_names(signature)
    _check_types(signature)
    _check_bindings(signature)
    return signature


def _unwrap_optional(annotation: Any) -> tuple[Any, bool]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        members = [member for member in typing.get_args(annotation) if member is not type(None)]
        if len(members) == 1:
            return members[0], True
    return annotation, False


def _parse_tensor_type(name: str, annotation: Any) -> TensorType:
    annotation, optional = _unwrap_optional(annotation)
    if unsupported := _describe_unsupported_type(annotation):
        raise SignatureError(f"`{name}`: ONNX Runtime does not pass {unsupported}")
    if not isinstance(annotation, TensorType):
        is_scalar_or_list = get_attribute_kind(annotation) not in (None, "np.ndarray")
        hint = "; an attribute goes after `*`" if is_scalar_or_list else ""
        raise SignatureError(f'`{name}` needs a tensor type, such as Float[..., "n"]{hint}')
    return annotation | None if optional else annotation


def _describe_unsupported_type(annotation: Any) -> str | None:
    origin = typing.get_origin(annotation) or annotation
    if isinstance(annotation, TensorType):
        if annotation.elements:
            return None
        origin = complex if annotation.spelling.startswith("Complex") else "sparse"
    if origin == "sparse" or "sparse" in getattr(origin, "__module__", ""):
        return "sparse tensors to custom ops; pass values and indices as dense ones"
    if not isinstance(origin, type):
        return None
    if issubclass(origin, complex | np.complexfloating):
        return "complex tensors to custom ops; use a last dimension of 2, as Float[..., 2]"
    if issubclass(origin, Mapping):
        return "maps to custom ops; pass keys and values as two tensors"
    if issubclass(origin, Sequence) and origin is not str and not get_attribute_kind(annotation):
        return "sequences to custom ops; take `*xs` for any number of tensors"
    return None


def _parse_input(parameter: inspect.Parameter) -> TensorParameter:
    tensor = _parse_tensor_type(parameter.name, parameter.annotation)
    if parameter.default is None:
        tensor = tensor | None
    elif parameter.default is not parameter.empty:
        raise SignatureError(f"the only default that the input `{parameter.name}` can have is None")
    return TensorParameter(parameter.name, tensor, parameter.kind is parameter.VAR_POSITIONAL)


def _parse_attribute(parameter: inspect.Parameter) -> Attribute:
    annotation, _ = _unwrap_optional(parameter.annotation)
    if annotation is parameter.empty:
        annotation = type(parameter.default)
    if not (kind := get_attribute_kind(annotation)):
        kinds = ", ".join(ONNX_TYPES)
        raise SignatureError(f"attribute `{parameter.name}` must be annotated as one of {kinds}")
    attribute = Attribute(parameter.name, kind)
    if parameter.default is parameter.empty:
        return attribute
    default = None if parameter.default is None else attribute.coerce_value(parameter.default)
    return replace(attribute, default=default)


def _parse_outputs(annotation: Any, names: str | Sequence[str] | None) -> Ports:
    if annotation in (inspect.Signature.empty, None):
        raise SignatureError("say what the op returns, as in `-> Float[...]`")
    if isinstance(annotation, tuple | list):
        raise SignatureError("write several outputs as tuple[X, Y], and any number as list[X]")
    items = typing.get_args(annotation) if typing.get_origin(annotation) is tuple else (annotation,)
    if not items or ... in items:
        raise SignatureError("list each output in the tuple, or write list[X] for any number")
    if names is None:
        names = ["out"] if len(items) == 1 else [f"out{index}" for index in range(len(items))]
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != len(items) or not all(str(name).isidentifier() for name in names):
        raise SignatureError(f"`outputs=` must be {len(items)} identifiers, not {names}")
    ports = []
    for name, item in zip(names, items, strict=True):
        variadic = typing.get_origin(item) is list
        tensor = _parse_tensor_type(name, typing.get_args(item)[0] if variadic else item)
        ports.append(TensorParameter(name, tensor, variadic))
    if any(port.variadic for port in ports[:-1]):
        raise SignatureError("only the last output can be a list")
    return tuple(ports)


def _parse_index_pairs(option: str, value: Pairs, inputs: Ports, outputs: Ports) -> IndexPairs:
    def find_index(key: str | int, ports: Ports) -> int:
        for position, port in enumerate(ports):
            if key in (port.name, position) and port.is_required and not port.variadic:
                return position
        names = ", ".join(p.name for p in ports if p.is_required and not p.variadic)
        raise SignatureError(f"`{option}=` has {key!r} where it needs one of: {names}")

    if value is None or value is False:
        return ()
    pairs = value if isinstance(value, Mapping) else {0 if value is True else value: 0}
    index_pairs = tuple((find_index(i, inputs), find_index(o, outputs)) for i, o in pairs.items())
    for left, right in index_pairs:
        source, target = inputs[left].type, outputs[right].type
        if (source.variable, source.elements) != (target.variable, target.elements):
            raise SignatureError(f"`{option}=` needs one element type, not {source} and {target}")
    return index_pairs


def _infer_min_arity(signature: Signature) -> Signature:
    """By default a variadic input may be empty only if other inputs bind its sizes and type."""

    def set_arity(port: TensorParameter, count: int) -> TensorParameter:
        needs_default = port.variadic and port.type.min_arity is None
        return replace(port, type=replace(port.type, min_arity=count)) if needs_default else port

    signature = replace(signature, outputs=tuple(set_arity(port, 1) for port in signature.outputs))
    lenient = replace(signature, inputs=tuple(set_arity(port, 0) for port in signature.inputs))
    with contextlib.suppress(SignatureError):
        _check_bindings(lenient)
        if any(port.is_required for port in lenient.inputs):
            return lenient
    return replace(signature, inputs=tuple(set_arity(port, 1) for port in signature.inputs))


def _check_names(signature: Signature) -> None:
    attributes = {attribute.name: attribute for attribute in signature.attributes}
    names = [port.name for port in signature.inputs + signature.outputs] + list(attributes)
    names += [symbol for symbol in signature.symbols if symbol not in attributes]
    for name in names:
        if name in RESERVED:
            raise SignatureError(f"`{name}` is reserved for a kernel's own keyword-only parameter")
        if names.count(name) > 1:
            raise SignatureError(
                f"`{name}` names two things among the inputs, outputs, attributes and sizes; "
                "rename one (outputs are named with `outputs=`)"
            )
    if len(signature.symbols) > MAX_SYMBOLS:
        raise SignatureError(f"a signature may name at most {MAX_SYMBOLS} sizes")
    _check_shape_attributes(signature)


def _check_shape_attributes(signature: Signature) -> None:
    attributes = {attribute.name: attribute for attribute in signature.attributes}
    kinds = [(port.type.type_attribute, "DType") for port in signature.inputs + signature.outputs]
    for symbol in signature.symbols:
        name, index = split_symbol(symbol)
        if index is not None and name not in attributes:
            raise SignatureError(f'the size "{symbol}" needs a list[int] attribute named `{name}`')
        kinds.append((name, "int" if index is None else "list[int]"))
    for attribute, kind in ((attributes[key], kind) for key, kind in kinds if key in attributes):
        if attribute.kind != kind or attribute.default is None:
            raise SignatureError(f"`{attribute.name}` decides a size or type, so must be {kind}")
    defaults = {name: a.default for name, a in attributes.items() if a.default is not REQUIRED}
    signature.get_attribute_sizes(defaults)


def _check_types(signature: Signature) -> None:
    families: dict[str, TensorType] = {}
    for port in signature.inputs + signature.outputs:
        tensor = port.type
        if port.variadic and tensor.optional:
            raise SignatureError(f"ONNX Runtime allows no absent tensor in the list `{port.name}`")
        if not port.variadic and (tensor.is_mixed or tensor.min_arity is not None):
            raise SignatureError(f"`{port.name}`: {tensor} is for `*inputs` and list[outputs]")
        first = families.setdefault(tensor.variable, tensor) if tensor.variable else tensor
        if first.elements != tensor.elements:
            raise SignatureError(f"{tensor} and {first} share a name")
    shared = [output for _, output in signature.inplace + signature.alias]
    if len(set(shared)) < len(shared):
        raise SignatureError("an output can share the memory of only one input")


def _check_bindings(signature: Signature) -> None:
    """Checks that a required input or an attribute binds every size and type variable."""
    required = [port for port in signature.inputs if port.is_required]
    sizes = {dim.symbol for port in required for dim in port.dims}
    sizes |= signature.attribute_symbols.keys()
    for port in signature.inputs:
        if any(dim.is_data_dependent for dim in port.dims):
            raise SignatureError(f"`{port.name}`: only an output can have a `?` size")
        _check_sizes(port, sizes | {dim.symbol for dim in port.dims})
    variables = {None, *(port.type.variable for port in required)}
    for port in signature.inputs + signature.outputs:
        if name := port.type.type_attribute:
            variables.add(port.type.variable)
            signature.get_attribute(name)
    for port in signature.outputs:
        _check_sizes(port, sizes)
        if port.type.variable not in variables:
            raise SignatureError(
                f"no required input says which {port.type.spelling} `{port.name}` is; "
                'give it a concrete type, or Tensor.of("to") with a DType attribute'
            )
        if port.type.loops and not any(other.type.loops for other in signature.inputs):
            raise SignatureError(f"`{port.name}` has `...`, but no input does")


def _check_sizes(port: TensorParameter, known: set[str | None]) -> None:
    for dim in port.dims:
        for name in dim.names:
            if name not in known and not dim.is_data_dependent:
                raise SignatureError(
                    f'nothing binds the size "{name}" of `{port.name}`: it must be a dimension of '
                    f'a required input, or an int attribute; if it depends on the data, "?{name}"'
                )
