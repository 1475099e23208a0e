"""Templates: fused groups whose kernel is written by hand around one costly operator.

A template is a frozen dataclass, stored as JSON in its function's `doc_string`. Its fields are
decoded by their annotations, so the source that it generates gets only numbers from a model.
"""

import dataclasses
import json
import math
import types
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NewType

from onnx import FunctionProto

from ortlab.compiler.frontend.onnx import fused_function
from ortlab.errors import ModelError, SignatureError
from ortlab.schema.attributes import Attribute
from ortlab.schema.signature import Signature, TensorParameter
from ortlab.schema.tensors import TensorType

Precision = Literal["float32", "bfloat16"]
# The name of a tensor in a function's body. It is a key for lookups, and never enters source.
TensorName = NewType("TensorName", str)

_DOC_STRING_PREFIX = '{"template":'


@dataclass(frozen=True)
class GeneratedOp:
    """`source` defines `setup` if the kernel takes `state`, and the kernel as its last function.

    The defaults in `attributes` are not part of a build's key. Ops that differ only in them
    therefore share a build, so they are the way to pass sizes such as strides.
    """

    inputs: Mapping[str, TensorType]  # In any order, by their names in the function.
    outputs: Mapping[str, TensorType]
    source: str
    attributes: Mapping[str, int | float] = field(default_factory=dict)
    # Named sizes that must be 1 or equal another, or else the call runs the original nodes.
    broadcasts: Mapping[str, str] = field(default_factory=dict)
    over: tuple[str, ...] = ()
    tile: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def get_broadcast_targets(self, signature: Signature) -> tuple[int, ...]:
        symbols = signature.symbols if self.broadcasts else []
        return tuple(symbols.index(self.broadcasts.get(name, name)) for name in symbols)

    def get_signature(self, function: FunctionProto) -> Signature:
        if sorted(self.inputs) != sorted(function.input):
            raise ValueError("the function has other inputs than its template")
        if len(self.outputs) != len(function.output):
            raise ValueError("the function has other outputs than its template")
        return Signature(
            tuple(TensorParameter(name, self.inputs[name]) for name in function.input),
            tuple(TensorParameter(*item) for item in self.outputs.items()),
            tuple(Attribute(name, type(v).__name__, v) for name, v in self.attributes.items()),
        )


@dataclass(frozen=True)
class Template(ABC):
    """A field is a bool, int, float, `TensorName`, None, dataclass, or a tuple of one of these.

    The fields are part of the stored format: give a new one a default, and never change one.
    """

    kind: ClassVar[str]  # A key of the loader's table.
    has_reduced_precision: ClassVar[bool] = True  # Whether it has a use for "bfloat16".

    @abstractmethod
    def generate_op(self, function: FunctionProto, precision: Precision) -> GeneratedOp: ...

    def is_profitable(self, precision: Precision) -> bool:
        """Whether `fuse` keeps the group when it has no feeds to time it with."""
        return True


def is_template(function: FunctionProto) -> bool:
    return function.doc_string.startswith(_DOC_STRING_PREFIX)


def store_template(
    function: FunctionProto, label: str, template: Template, precision: Precision
) -> None:
    """Set the `doc_string` and the name of `function`."""
    content = {"template": template.kind, "precision": precision} | dataclasses.asdict(template)
    function.doc_string = json.dumps(content, separators=(",", ":"))
    function.name = _make_name(label, function)


def _make_name(label: str, function: FunctionProto) -> str:
    return fused_function.hash_function(label, 2, function.doc_string, function)


def parse_template_function(
    function: FunctionProto, find_class: Callable[[str], type[Template]], *, has_bfloat16: bool
) -> tuple[GeneratedOp, Signature]:
    """Raises `ModelError` unless `fuse` could have written `function`."""
    fused_function.check_name(function, _make_name)
    try:
        fields = json.loads(function.doc_string)
        template_class, permitted = find_class(fields.pop("template")), fields.pop("precision")
        precision: Precision = "bfloat16" if permitted == "bfloat16" and has_bfloat16 else "float32"
        op = _decode_value(template_class, fields).generate_op(function, precision)
        return op, op.get_signature(function)
    except (*fused_function.PARSE_ERRORS, RecursionError, SignatureError) as error:
        raise ModelError("its nodes do not fit its description") from error


def _decode_value(annotation: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):  # `X | None`
        return None if value is None else _decode_value(arguments[0], value)
    if origin is tuple and isinstance(value, list):
        item_types = [arguments[0]] * len(value) if ... in arguments else arguments
        return tuple(_decode_value(*pair) for pair in zip(item_types, value, strict=True))
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        hints = typing.get_type_hints(annotation)
        return annotation(**{key: _decode_value(hints[key], item) for key, item in value.items()})
    is_valid = type(value) is (str if annotation is TensorName else annotation)
    if not is_valid or annotation is str or (annotation is float and not math.isfinite(value)):
        raise TypeError(f"expected {annotation}, not {value!r:.40}")
    return value
