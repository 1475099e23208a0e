"""Applies an op's shape function, at run time and during shape inference."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ortlab.binding.arrays import get_shape
from ortlab.binding.attributes import read_in_inference
from ortlab.binding.ffi import lib
from ortlab.binding.nodes import BoundOpDescriptor, Node, PendingCall, ShapeFunction
from ortlab.errors import SignatureError
from ortlab.schema.element_types import BY_CODE
from ortlab.schema.signature import Signature, expand_variadic


class UnknownSize:
    """A size that is unknown during inference. Arithmetic propagates it; comparisons raise."""

    def __init__(self, code: int = lib.ORTLAB_UNKNOWN) -> None:
        self.code = code

    def _propagate_unknown(self, *_: object) -> "UnknownSize":
        return UnknownSize()

    def _raise_unknown(self, *_: object) -> NoReturn:
        raise TypeError("the size is not known yet")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _propagate_unknown
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _propagate_unknown
    __eq__ = __ne__ = __bool__ = __hash__ = _raise_unknown


def _decode_size(code: int) -> int | UnknownSize:
    return code if code >= 0 else UnknownSize(code)


def _encode_size(size: Any) -> int:
    return size.code if isinstance(size, UnknownSize) else operator.index(size)


def compute_output_shapes(
    function: ShapeFunction, signature: Signature, shapes: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """One shape for each of a node's outputs."""
    absent = [None] * (len(expand_variadic(signature.inputs, len(shapes))) - len(shapes))
    result = function(*shapes, *absent, **kwargs)
    results = [result] if len(signature.outputs) == 1 else list(result)
    if signature.outputs[-1].variadic:
        results[-1:] = results[-1]
    return results


def allocate_outputs(node: Node, call: Any) -> None:
    function, signature = node.descriptor.shape_function, node.descriptor.binding.signature
    assert function
    shapes = compute_output_shapes(function, signature, PendingCall(call).shapes, node.attributes)
    if len(shapes) != len(node.outputs):
        raise SignatureError(
            f"the shape function returned {len(shapes)} shapes for {len(node.outputs)} outputs"
        )
    for index, shape in enumerate(shapes):
        if node.output_types[index]:
            try:
                dims = list(map(operator.index, shape))
            except TypeError:
                message = f"the shape function returned {shape!r}, which is not a shape"
                raise SignatureError(message) from None
            if not lib.ortlab_allocate_output(call, index, len(dims), dims):
                raise SignatureError("the shape function's result does not match the signature")


def infer_outputs(descriptor: BoundOpDescriptor, context: Any, inference: Any) -> None:
    signature, attributes, is_complete = descriptor.binding.signature, {}, True
    for attribute in signature.attributes:
        if not descriptor.shape_function and not attribute.kind.startswith("list"):
            continue
        try:
            if (value := read_in_inference(descriptor.op.id, context, attribute)) is not None:
                attributes[attribute.name] = value
        except Exception:
            is_complete = False
    inputs = list(inference.inputs[0 : inference.input_count])
    has_ranks = not any(tensor.type and tensor.rank < 0 for tensor in inputs)
    if not (descriptor.shape_function and is_complete and has_ranks):
        return
    shapes = [tuple(map(_decode_size, get_shape(t))) if t.type else None for t in inputs]
    # A shape function that needs unknown sizes is applied at run time instead.
    with contextlib.suppress(Exception):
        attributes = signature.with_defaults(attributes)
        elements = signature.infer_output_types([BY_CODE.get(t.type) for t in inputs], attributes)
        results = compute_output_shapes(descriptor.shape_function, signature, shapes, attributes)
        outputs = zip(signature.outputs, elements, results, strict=False)
        for index, (port, element, shape) in enumerate(outputs):
            if port.has_dynamic_shape and port.is_required and element:
                dims = list(map(_encode_size, shape))
                lib.ortlab_declare_output(inference, index, element.code, len(dims), dims)
