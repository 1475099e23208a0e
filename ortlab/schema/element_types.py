"""The element types that ONNX Runtime supports in custom ops."""

import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

Kind = Literal["float", "int", "bool", "string"]
NUMBER_KINDS = ("bool", "int", "float")  # In order of promotion.


@dataclass(frozen=True, eq=False, repr=False)
class ElementType:
    name: str
    code: int
    dtype: np.dtype[Any]
    kind: Kind
    bits: int

    def __repr__(self) -> str:
        return self.name

    @property
    def compute_type(self) -> "ElementType":
        """The type in which a compiled kernel computes values of this type."""
        if self.kind == "float" and self.bits < 32:
            return BY_NAME["Float32"]
        return BY_NAME[self.name.replace("4", "8")] if self.bits == 4 else self

    @property
    def is_supported_on_cuda(self) -> bool:
        """Whether CUDA kernels support this type."""
        return self.bits >= (16 if self.kind == "float" else 8)

    @property
    def is_native(self) -> bool:
        """Whether NumPy has this type without ml_dtypes."""
        return self.dtype.isbuiltin == 1


def _make_element_type(name: str) -> ElementType:
    code = getattr(TensorProto, {"Float32": "FLOAT", "Float64": "DOUBLE"}.get(name, name.upper()))
    kind = next(kind for kind in get_args(Kind) if kind in name.lower())
    width = re.search(r"\d+", name)
    bits = int(width[0]) if width else 8 if kind == "bool" else 0
    return ElementType(name, code, tensor_dtype_to_np_dtype(code), kind, bits)


# Within a family the first type is the one that a new kernel is built for.
_NAMES = (
    "Float32", "Float64", "Float16", "BFloat16",
    "Int64", "Int32", "Int16", "Int8", "UInt64", "UInt32", "UInt16", "UInt8", "Bool", "String",
    "Float8E4M3FN", "Float8E4M3FNUZ", "Float8E5M2", "Float8E5M2FNUZ", "Float4E2M1", "Int4", "UInt4",
)  # fmt: skip
ELEMENT_TYPES = tuple(map(_make_element_type, _NAMES))
BY_NAME = {element.name: element for element in ELEMENT_TYPES}
BY_CODE = {element.code: element for element in ELEMENT_TYPES}
_BY_DTYPE = {element.dtype: element for element in ELEMENT_TYPES}
STRING = BY_NAME["String"]


def get_element_type(dtype: np.dtype[Any]) -> ElementType | None:
    """Returns the element type for `dtype`, or None if it is unsupported."""
    if dtype.kind in "UST":
        return STRING
    return _BY_DTYPE.get(dtype if dtype.isnative else dtype.newbyteorder("="))
