"""The inputs and outputs of a fused group, modeled on Burn's operation descriptions."""

import json
from collections.abc import Hashable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from ortlab.errors import ModelError
from ortlab.graph.symbolic_sizes import Extent
from ortlab.schema.element_types import BY_NAME, ElementType

Status = Literal["ReadOnly", "ReadWrite", "NotInit"]

UNIT = 0  # In relative form, the extent of size 1, which broadcasts.
DTYPES: dict[str, ElementType] = {
    "Bool": BY_NAME["Bool"],
    "BF16": BY_NAME["BFloat16"],
    **{f"F{bits}": BY_NAME[f"Float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": BY_NAME[f"Int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": BY_NAME[f"UInt{bits}"] for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {element: name for name, element in DTYPES.items()}


@dataclass(frozen=True)
class TensorDescription:
    """`shape` is None if the rank is not known.

    An output is "NotInit". An input is "ReadWrite" if an output may overwrite it.
    """

    id: int
    shape: tuple[Extent, ...] | None
    status: Status
    dtype: str

    @property
    def element(self) -> ElementType:
        return DTYPES[self.dtype]


@dataclass(frozen=True)
class OperationDescription:
    id: str
    inputs: tuple[TensorDescription, ...]
    outputs: tuple[TensorDescription, ...]

    def to_relative(self) -> "OperationDescription":
        """Number tensors and extents by first use, so that repeated layers compare equal."""
        tensors: dict[int, int] = {}
        extents: dict[Hashable, int] = {1: UNIT}

        def renumber_tensor(tensor: TensorDescription) -> TensorDescription:
            sizes = tensor.shape
            shape = sizes and tuple(extents.setdefault(size, len(extents)) for size in sizes)
            return replace(tensor, id=tensors.setdefault(tensor.id, len(tensors)), shape=shape)

        inputs = tuple(map(renumber_tensor, self.inputs))
        return OperationDescription(self.id, inputs, tuple(map(renumber_tensor, self.outputs)))

    def to_json(self) -> str:
        fields = asdict(self)
        for tensor in (*fields["inputs"], *fields["outputs"]):
            tensor["id"] = {"value": tensor["id"]}
        return json.dumps(fields, separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> "OperationDescription":
        try:
            match json.loads(text):
                case {"id": str(name), "inputs": list(inputs), "outputs": list(outputs)}:
                    tensors = (tuple(map(_parse_tensor, entries)) for entries in (inputs, outputs))
                    return OperationDescription(name, *tensors)
        except (ValueError, RecursionError):
            pass
        raise ModelError(f"{text!r:.60} is not the JSON of an operation description")


def _parse_tensor(fields: Any) -> TensorDescription:
    match fields:
        case {
            "id": {"value": int(tensor_id)},
            "shape": list() | None as shape,
            "status": "ReadOnly" | "ReadWrite" | "NotInit" as status,
            "dtype": str(dtype),
        } if dtype in DTYPES and all(type(size) in (int, str) for size in shape or ()):
            sizes = None if shape is None else tuple(shape)
            return TensorDescription(tensor_id, sizes, status, dtype)
    raise ValueError
