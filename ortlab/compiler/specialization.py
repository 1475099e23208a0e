"""The types, ranks and constants on which one build of a compiled kernel is specialized."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ortlab.errors import SignatureError
from ortlab.schema.attributes import REQUIRED, Attribute
from ortlab.schema.element_types import BY_NAME, STRING, ElementType, get_element_type
from ortlab.schema.signature import Signature, TensorParameter, Types, expand_variadic

Array = np.ndarray[Any, Any]

_EXAMPLE_VALUES = {
    "int": 0,
    "bool": False,
    "float": 0.0,
    "str": "",
    "bytes": b"",
    "DType": np.dtype(np.float32),
    "list[str]": [""],
    "list[bytes]": [b""],
}
_LIST_DTYPES = {"list[int]": "int64", "list[bool]": "bool", "list[str]": "O", "list[bytes]": "O"}


@dataclass(frozen=True)
class ValueType:
    """The type of an attribute, or of what `setup` returned. A constant has its value too."""

    kind: Literal["none", "weak", "scalar", "array", "constant", "tuple"]
    element: ElementType | None = None
    rank: int = 0
    constant: Any = None  # For a tuple, its class.
    items: tuple["ValueType", ...] = ()


@dataclass(frozen=True)
class Operand:
    port: TensorParameter
    element: ElementType | None  # The compute type; None if the tensor is absent.
    rank: int | None = None  # None unless the build depends on it.


@dataclass(frozen=True)
class Specialization:
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attributes: tuple[ValueType, ...] = ()
    state: ValueType | None = None

    def __str__(self) -> str:
        return ", ".join(f"{operand.port.name}: {operand.element}" for operand in self.inputs)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    @property
    def float_type(self) -> ElementType:
        """The type of the float attributes: float64 if any operand is, and otherwise float32."""
        has_float64 = any(operand.element is BY_NAME["Float64"] for operand in self.operands)
        return BY_NAME["Float64" if has_float64 else "Float32"]

    def get_element_type(self, port: TensorParameter) -> ElementType:
        """The compute type of `port`, even if the node has no tensor for it."""
        variable = port.type.variable
        related = [o for o in self.operands if variable and o.port.type.variable == variable]
        candidates = [operand for _, operand in self.get_operands(port)] + related
        elements = (operand.element for operand in candidates if operand.element)
        return next(elements, port.type.elements[0].compute_type)

    def get_operands(self, port: TensorParameter) -> list[tuple[int, Operand]]:
        """The operands of `port`, each with its index in `operands`."""
        return [(i, operand) for i, operand in enumerate(self.operands) if operand.port == port]


@dataclass(frozen=True)
class CallSignature:
    """A node's types, ranks and attribute values, which determine a kernel's specialization."""

    input_types: Types
    output_types: Types
    input_ranks: list[int]
    output_ranks: list[int]
    attributes: Mapping[str, Any]

    @property
    def has_strings(self) -> bool:
        return STRING in (*self.input_types, *self.output_types)


def guess_call_signatures(signature: Signature) -> Iterator[CallSignature]:
    """Yield plausible call signatures for an op that has not run yet, the most likely first."""
    inputs, outputs = _expand_ports(signature.inputs), _expand_ports(signature.outputs)
    for kind, rank in itertools.product(("float", "int"), (1, 2, 3, 4, 0)):
        attributes = {a.name: _make_example_value(a, rank) for a in signature.attributes}
        yield CallSignature(
            [_guess_element_type(port, kind, attributes) for port in inputs],
            [_guess_element_type(port, kind, attributes) for port in outputs],
            [_guess_rank(port, rank) for port in inputs],
            [_guess_rank(port, rank) for port in outputs],
            attributes,
        )


def _expand_ports(ports: tuple[TensorParameter, ...]) -> Sequence[TensorParameter]:
    """Give a variadic parameter at least two tensors."""
    return ports and expand_variadic(ports, len(ports) - 1 + max(2, ports[-1].type.min_arity or 0))


def _guess_rank(port: TensorParameter, extra_rank: int) -> int:
    return len(port.dims) + extra_rank * (port.has_unknown_rank or port.type.loops)


def _make_example_value(attribute: Attribute, rank: int) -> Any:
    if attribute.default is not REQUIRED and attribute.default is not None:
        return attribute.default
    if attribute.kind == "np.ndarray":
        return np.zeros((1,) * rank, np.float32)
    return _EXAMPLE_VALUES.get(attribute.kind, [])


def _guess_element_type(
    port: TensorParameter, kind: str, attributes: Mapping[str, Any]
) -> ElementType | None:
    if port.type.type_attribute:
        return get_element_type(attributes[port.type.type_attribute])
    elements = port.type.elements
    return next((element for element in elements if element.kind == kind), elements[0])


def to_compute_array(value: Any) -> Array:
    array = np.asarray(value)
    element = get_element_type(array.dtype)
    if element is None:
        raise SignatureError(f"a compiled kernel cannot take {array.dtype} values")
    return np.asarray(array, element.compute_type.dtype, order="C")


def to_attribute_array(attribute: Attribute, value: Any, float_type: ElementType) -> Array | None:
    """Convert an attribute's value to the array that the call record points to."""
    if value is None:
        return None
    if attribute.kind == "DType":
        return np.array(getattr(get_element_type(value), "code", 0))
    if attribute.kind == "bytes":
        return np.frombuffer(value, np.uint8)
    dtypes: dict[str, Any] = {**_LIST_DTYPES, "list[float]": float_type.dtype}
    return to_compute_array(np.array(value, dtypes.get(attribute.kind)))


def get_attribute_type(attribute: Attribute, value: Any, float_type: ElementType) -> ValueType:
    if value is not None and attribute.kind in ("str", "list[str]", "list[bytes]", "DType"):
        return ValueType("constant", constant=tuple(value) if isinstance(value, list) else value)
    is_array = isinstance(value, list | bytes)
    return get_value_type(to_attribute_array(attribute, value, float_type) if is_array else value)


def get_value_type(value: Any) -> ValueType:
    if value is None:
        return ValueType("none")
    if isinstance(value, tuple):
        return ValueType("tuple", constant=type(value), items=tuple(map(get_value_type, value)))
    if type(value) is float:
        return ValueType("weak")
    array = to_compute_array(value) if isinstance(value, np.ndarray | np.generic | int) else None
    if array is None or (element := get_element_type(array.dtype)) is STRING:
        raise SignatureError(
            f"a compiled kernel takes numbers, numeric arrays and tuples of them, not {value!r:.60}"
        )
    return ValueType("array" if array.ndim else "scalar", element, array.ndim)


def flatten_state(value: Any) -> list[Array | None]:
    """Convert the result of `setup` to the arrays that the call record points to."""
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in flatten_state(item)]
    return [None if value is None else to_compute_array(value)]
