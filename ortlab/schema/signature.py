"""An op's signature, with validation of arity, element types and attributes."""

import difflib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx
from onnx.numpy_helper import to_array

from ortlab.errors import SignatureError
from ortlab.schema.attributes import REQUIRED, Attribute
from ortlab.schema.dims import Dim, split_symbol
from ortlab.schema.element_types import ElementType, get_element_type
from ortlab.schema.tensors import TensorType

IndexPairs = tuple[tuple[int, int], ...]  # Pairs of an input's and an output's index.
Types = Sequence[ElementType | None]  # None where an optional tensor is absent.


@dataclass(frozen=True)
class TensorParameter:
    """One input or output of a signature. A variadic one matches several tensors."""

    name: str
    type: TensorType
    variadic: bool = False

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.type.dims or ()

    @property
    def has_unknown_rank(self) -> bool:
        return self.type.dims is None

    @property
    def has_dynamic_shape(self) -> bool:
        """Whether the rank is unknown or a dimension is data-dependent."""
        return self.has_unknown_rank or any(dim.is_data_dependent for dim in self.dims)

    @property
    def is_required(self) -> bool:
        return self.type.min_arity != 0 if self.variadic else not self.type.optional


def expand_variadic(ports: Sequence[TensorParameter], count: int) -> list[TensorParameter]:
    """Returns the port of each of a node's `count` tensors, and of omitted trailing ones."""
    fixed = [port for port in ports if not port.variadic]
    return fixed + [port for port in ports if port.variadic] * (count - len(fixed))


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorParameter, ...]
    outputs: tuple[TensorParameter, ...]
    attributes: tuple[Attribute, ...]
    inplace: IndexPairs = ()
    alias: IndexPairs = ()

    def __str__(self) -> str:
        parameters = [f"{'*' * port.variadic}{port.name}: {port.type}" for port in self.inputs]
        if self.attributes and not any(port.variadic for port in self.inputs):
            parameters.append("*")
        parameters += map(str, self.attributes)
        results = [f"list[{p.type}]" if p.variadic else str(p.type) for p in self.outputs]
        returned = results[0] if len(results) == 1 else f"tuple[{', '.join(results)}]"
        return f"({', '.join(parameters)}) -> {returned}"

    @cached_property
    def input_names(self) -> frozenset[str]:
        return frozenset(port.name for port in self.inputs)

    @cached_property
    def symbols(self) -> list[str]:
        """The symbols in all dimensions, in order of first use."""
        ports = self.inputs + self.outputs
        return list(dict.fromkeys(n for port in ports for dim in port.dims for n in dim.names))

    @cached_property
    def attribute_symbols(self) -> dict[str, tuple[str, int | None]]:
        """For each symbol that an attribute binds: its name and, in a list, the item's index."""
        names = {attribute.name for attribute in self.attributes}
        parts = {symbol: split_symbol(symbol) for symbol in self.symbols}
        return {symbol: (name, index) for symbol, (name, index) in parts.items() if name in names}

    def get_attribute_sizes(self, attributes: Mapping[str, Any]) -> dict[str, int]:
        """Returns the value of each symbol that one of `attributes` binds."""
        sizes = {}
        for symbol, (name, index) in self.attribute_symbols.items():
            if name not in attributes:
                continue
            try:
                sizes[symbol] = attributes[name] if index is None else attributes[name][index]
            except IndexError:
                raise SignatureError(
                    f"attribute `{name}` must be a list[int] with an item at index {index}"
                ) from None
        return sizes

    @cached_property
    def shape_attributes(self) -> list[Attribute]:
        """The attributes that determine a dimension or an element type."""
        names = {port.type.type_attribute for port in self.inputs + self.outputs}
        names |= {name for name, _ in self.attribute_symbols.values()}
        return [attribute for attribute in self.attributes if attribute.name in names]

    @cached_property
    def key(self) -> Hashable:
        """All that ONNX Runtime may have constant-folded. A session reloads if this changes."""
        return self, tuple(repr(attribute.default) for attribute in self.shape_attributes)

    def get_attribute(self, name: str) -> Attribute:
        declared = {attribute.name: attribute for attribute in self.attributes}
        if name in declared:
            return declared[name]
        matches = difflib.get_close_matches(name, declared, n=1)
        hint = f"did you mean `{matches[0]}`?" if matches else f"it has {_format_names(declared)}"
        raise SignatureError(f"the op has no attribute `{name}`; {hint}")

    def read_attributes(self, protos: Iterable[onnx.AttributeProto]) -> dict[str, Any]:
        """Validates a node's attributes, and converts them to the values that kernels receive."""
        values = {}
        for proto in protos:
            attribute = self.get_attribute(proto.name)
            value = onnx.helper.get_attribute_value(proto)
            attribute.check_onnx_type(proto.type)
            is_tensor = proto.type == proto.TENSOR
            values[proto.name] = attribute.from_node(to_array(value) if is_tensor else value)
        return values

    def with_defaults(self, explicit: Mapping[str, Any]) -> dict[str, Any]:
        values = {a.name: explicit.get(a.name, a.default) for a in self.attributes}
        if missing := [name for name, value in values.items() if value is REQUIRED]:
            names = _format_names(missing)
            raise SignatureError(f"attribute {names} has no default, and is not given")
        return values

    def check_arity(self, inputs: Sequence[bool], outputs: Sequence[bool]) -> None:
        """Validates a node's arity. Each item tells whether that input or output is present."""
        _check_arity("input", self.inputs, inputs)
        _check_arity("output", self.outputs, outputs)

    def infer_output_types(
        self, inputs: Types, attributes: Mapping[str, Any]
    ) -> list[ElementType | None]:
        """Validates the input types, and returns each output's type, or None if it is mixed."""
        bound: dict[str | None, tuple[ElementType, str]] = {}
        for port in self.inputs + self.outputs:
            if name := port.type.type_attribute:
                attribute_type = get_element_type(attributes[name])
                assert attribute_type
                _check_element(port, attribute_type)
                bound[port.type.variable] = attribute_type, f"attribute `{name}`"
        for port, element in zip(expand_variadic(self.inputs, len(inputs)), inputs, strict=False):
            if element is None:
                continue
            _check_element(port, element)
            if port.type.variable:
                first, origin = bound.setdefault(port.type.variable, (element, f"`{port.name}`"))
                if first is not element:
                    raise SignatureError(
                        f"`{port.name}` is {element.dtype} but {origin} is {first.dtype}; "
                        f"all uses of {port.type.spelling} in a signature are the same type"
                    )
        return [
            bound[t.variable][0] if t.variable else None if t.is_mixed else t.elements[0]
            for t in (port.type for port in self.outputs)
        ]


def _check_element(port: TensorParameter, element: ElementType) -> None:
    if element not in port.type.elements:
        raise SignatureError(f"`{port.name}` must be {port.type.spelling}, not {element.dtype}")


def _check_arity(role: str, ports: Sequence[TensorParameter], present: Sequence[bool]) -> None:
    expanded = expand_variadic(ports, len(present))
    if len(present) > len(expanded):
        names = _format_names(port.name for port in ports)
        raise SignatureError(f"{len(present)} {role}s are too many; the op has {names}")
    for index, port in enumerate(expanded):
        if not port.type.optional and not (index < len(present) and present[index]):
            raise SignatureError(f"{role} `{port.name}` is missing")
    for port in ports:
        if port.variadic and expanded.count(port) < (minimum := port.type.min_arity or 0):
            raise SignatureError(f"{role} `{port.name}` needs at least {minimum} tensors")


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names) or "none"
