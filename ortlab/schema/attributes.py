"""Attribute types, and conversion of values between Python, ONNX nodes and kernels."""

import numbers
import typing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from ortlab.errors import SignatureError
from ortlab.schema.element_types import BY_CODE, ElementType, get_element_type
from ortlab.schema.tensors import TensorType


class DType:
    """Annotates an attribute that names an element type. Kernels receive it as a NumPy dtype."""


class _RequiredSentinel:
    def __repr__(self) -> str:
        return "REQUIRED"


REQUIRED: Any = _RequiredSentinel()

ONNX_TYPES: dict[str, AttributeProto.AttributeType] = {
    **dict.fromkeys(("int", "bool", "DType"), AttributeProto.INT),
    "float": AttributeProto.FLOAT,
    **dict.fromkeys(("str", "bytes"), AttributeProto.STRING),
    **dict.fromkeys(("list[int]", "list[bool]"), AttributeProto.INTS),
    "list[float]": AttributeProto.FLOATS,
    **dict.fromkeys(("list[str]", "list[bytes]"), AttributeProto.STRINGS),
    "np.ndarray": AttributeProto.TENSOR,
}
_SCALARS = {int: "int", float: "float", bool: "bool", str: "str", bytes: "bytes", DType: "DType"}


def get_attribute_kind(annotation: Any) -> str | None:
    """Returns the `ONNX_TYPES` key for `annotation`, or None if it is not an attribute type."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if np.ndarray in (annotation, origin):
        return "np.ndarray"
    if isinstance(origin, type) and arguments and issubclass(list, origin):
        kind = f"list[{_SCALARS.get(arguments[0])}]"
        return kind if kind in ONNX_TYPES else None
    return _SCALARS.get(annotation) if isinstance(annotation, type) else None


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: str
    default: Any = field(default=REQUIRED, compare=False)

    def __str__(self) -> str:
        if self.default is REQUIRED:
            return f"{self.name}: {self.kind}"
        if self.default is None:
            return f"{self.name}: {self.kind} | None = None"
        default_text = f"np.{self.default}" if self.kind == "DType" else repr(self.default)
        return f"{self.name}: {self.kind} = {default_text}"

    @property
    def onnx_type(self) -> AttributeProto.AttributeType:
        return ONNX_TYPES[self.kind]

    def coerce_value(self, value: Any) -> Any:
        """Converts `value` to the type that kernels receive, or raises `SignatureError`."""
        try:
            return _coerce_value(self.kind, value)
        except (TypeError, ValueError, KeyError):
            message = f"attribute `{self.name}` must be {self.kind}, not {value!r:.80}"
            raise SignatureError(message) from None

    def from_node(self, value: Any) -> Any:
        """Converts a node's value. A float32 becomes its shortest decimal, so 0.1 round-trips."""
        if self.onnx_type == AttributeProto.FLOAT:
            return float(str(np.float32(value)))
        if self.onnx_type == AttributeProto.FLOATS:
            return [float(str(item)) for item in np.array(value, np.float32)]
        return self.coerce_value(value)

    def to_proto(self, value: Any) -> AttributeProto:
        value = self.coerce_value(value)
        if self.kind == "np.ndarray":
            value = onnx.numpy_helper.from_array(value)
        elif self.kind == "DType":
            value = _resolve_element_type(value).code
        elif self.onnx_type == AttributeProto.INTS:
            value = [int(item) for item in value]
        elif self.onnx_type in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            self._check_float32_range(np.atleast_1d(value))
        return onnx.helper.make_attribute(self.name, value, attr_type=self.onnx_type)

    def _check_float32_range(self, values: np.ndarray[Any, Any]) -> None:
        with np.errstate(over="ignore", under="ignore"):
            stored = values.astype(np.float32)
        is_lost = (np.isinf(stored) | (stored == 0)) & (stored != values)
        if is_lost.any():
            raise SignatureError(
                f"attribute `{self.name}` is stored as float32, in which {values[is_lost][0]} "
                f"becomes {stored[is_lost][0]}; declare it as `np.ndarray` to keep float64"
            )

    def check_onnx_type(self, actual_type: int) -> None:
        if actual_type != self.onnx_type:
            name = AttributeProto.AttributeType.Name
            raise SignatureError(
                f"attribute `{self.name}` must be {self.kind} ({name(self.onnx_type)}), "
                f"but the node has {name(actual_type)}"
            )


def _coerce_value(kind: str, value: Any) -> Any:
    if kind == "np.ndarray":
        array = np.array(value, order="C")
        array = array.astype(_resolve_element_type(array.dtype).dtype, copy=False)
        array.flags.writeable = False
        return array
    # `np.bytes_.tolist` would strip trailing NULs.
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, bytes):
        value = value.tolist()
    match kind, value:
        case "int", numbers.Integral() if -(2**63) <= int(value) < 2**63:
            return int(value)
        case "bool", numbers.Integral() if value in (0, 1):
            return bool(value)
        case "float", numbers.Real():
            return float(value)
        case "str", str() | bytes():
            return value.decode() if isinstance(value, bytes) else value
        case "bytes", str() | bytes() | bytearray():
            return value.encode() if isinstance(value, str) else bytes(memoryview(value))
        case "DType", _ if value is not None:
            return _resolve_element_type(value).dtype
        case _, list() | tuple() | range() if kind.startswith("list"):
            return [_coerce_value(kind[5:-1], item) for item in value]
    raise TypeError


def _resolve_element_type(value: Any) -> ElementType:
    """Resolves an ONNX type code, a concrete `TensorType` or a NumPy dtype-like."""
    if isinstance(value, int):
        return BY_CODE[value]
    if isinstance(value, TensorType):
        (only_element,) = value.elements
        return only_element
    if element := get_element_type(np.dtype(value)):
        return element
    raise TypeError
