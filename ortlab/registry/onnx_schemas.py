"""Registering op schemas with `onnx`, whose checker and shape inference other tools use."""

import atexit
import importlib
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx
from onnx import TypeProto, helper
from onnx.defs import OpSchema

from ortlab.binding.shape_functions import UnknownSize
from ortlab.errors import SignatureError
from ortlab.registry import builtin, shape_inference
from ortlab.registry.definition import OpDefinition
from ortlab.schema.attributes import REQUIRED, Attribute
from ortlab.schema.dims import OPERATIONS
from ortlab.schema.element_types import BY_CODE
from ortlab.schema.signature import TensorParameter, expand_variadic

_registered_keys: set[tuple[str, int, str]] = set()


def register_schema(definition: OpDefinition) -> None:
    """Register the op's current signature. A schema registered by other code is not replaced."""
    key = definition.name, definition.version, definition.domain
    if key in _registered_keys:
        onnx.defs.deregister_schema(*key)
    elif onnx.defs.has(*key) and onnx.defs.get_schema(*key).since_version == definition.version:
        return
    elif any(onnx.defs.has(definition.name, domain) for domain in onnx.defs.C.schema_version_map()):
        # Importing onnx.reference fails once two domains have an op of the same name, and the
        # quantizer and PyTorch's exporter depend on it.
        importlib.import_module("onnx.reference")
    onnx.defs.register_schema(_build_schema(definition))
    _registered_keys.add(key)


@atexit.register
def _deregister_schemas() -> None:
    """Otherwise onnx releases the inference callbacks after the interpreter has finalized."""
    while _registered_keys:
        onnx.defs.deregister_schema(*_registered_keys.pop())


def _build_schema(definition: OpDefinition) -> OpSchema:
    signature = definition.signature
    constraints = {
        _get_type_variable(port): [
            builtin.format_tensor_type(element.code) for element in port.type.elements
        ]
        for port in signature.inputs + signature.outputs
    }
    schema = OpSchema(
        definition.name,
        definition.domain,
        definition.version,
        str(signature),
        inputs=list(map(_build_parameter, signature.inputs)),
        outputs=list(map(_build_parameter, signature.outputs)),
        type_constraints=[(name, types, "") for name, types in constraints.items()],
        attributes=list(map(_build_attribute, signature.attributes)),
    )
    schema.set_type_and_shape_inference_function(partial(_run_inference, definition))
    return schema


def _build_attribute(attribute: Attribute) -> OpSchema.Attribute:
    attribute_type = OpSchema.AttrType(attribute.onnx_type)  # type: ignore[call-arg]
    is_required = attribute.default is REQUIRED
    return OpSchema.Attribute(attribute.name, attribute_type, required=is_required)


def _get_type_variable(port: TensorParameter) -> str:
    return port.type.variable or f"type of {port.name}"


def _build_parameter(port: TensorParameter) -> OpSchema.FormalParameter:
    options = OpSchema.FormalParameterOption
    single = options.Optional if port.type.optional else options.Single
    return OpSchema.FormalParameter(
        port.name,
        _get_type_variable(port),
        str(port.type),
        param_option=options.Variadic if port.variadic else single,
        is_homogeneous=not port.type.is_mixed,
        min_arity=(port.type.min_arity or 0) if port.variadic else 1,
    )


class _SymbolicSize(UnknownSize):
    def __init__(self, name: str = "") -> None:
        super().__init__()
        self.name = name

    def __repr__(self) -> str:
        return self.name or "?"


def _read_dimension(dim: onnx.TensorShapeProto.Dimension) -> int | _SymbolicSize:
    is_number = dim.HasField("dim_value") and dim.dim_value >= 0
    return dim.dim_value if is_number else _SymbolicSize(dim.dim_param)


def _to_dimension_value(size: Any) -> int | str | None:
    if isinstance(size, UnknownSize):
        return getattr(size, "name", "") or None
    return int(size) if size >= 0 else None


def _apply_if_known(operation: Callable[[int, int], int], left: Any, right: Any) -> Any:
    try:
        is_known = isinstance(left, int) and isinstance(right, int)
        return operation(left, right) if is_known else _SymbolicSize()
    except ZeroDivisionError:
        return _SymbolicSize()


class _OnnxSizeAlgebra:
    """Sizes are integers, symbolic names or unknown."""

    def __init__(self) -> None:
        self.operations = {name: partial(_apply_if_known, op) for name, op in OPERATIONS.items()}

    def broadcast_shapes(self, shapes: Sequence[shape_inference.Shape]) -> shape_inference.Shape:
        result = []
        for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            constants = {size for size in sizes if isinstance(size, int)} - {1}
            names = {size.name for size in sizes if isinstance(size, _SymbolicSize)}
            if len(constants) > 1:
                raise ValueError
            # With two different names, either could be 1.
            fallback = _SymbolicSize(names.pop() if len(names) == 1 else "") if names else 1
            result.append(constants.pop() if constants else fallback)
        return result[::-1]

    def may_be_equal(self, first: Any, second: Any) -> bool:
        return not isinstance(first, int) or not isinstance(second, int) or first == second

    def create_unknown_size(self) -> Any:
        return _SymbolicSize()


def _run_inference(definition: OpDefinition, context: Any) -> None:
    try:
        with definition.prefix_errors():
            _declare_outputs(definition, context)
    except SignatureError as error:
        raise onnx.shape_inference.InferenceError(str(error)) from None


def _declare_outputs(definition: OpDefinition, context: Any) -> None:
    signature = definition.signature
    inputs = [
        (context.get_input_type(i) or TypeProto()).tensor_type if context.has_input(i) else None
        for i in range(context.get_num_inputs())
    ]
    node_attributes = (context.get_attribute(attribute.name) for attribute in signature.attributes)
    attributes = signature.with_defaults(signature.read_attributes(filter(None, node_attributes)))
    input_types = [tensor and BY_CODE.get(tensor.elem_type) for tensor in inputs]
    try:
        elements = signature.infer_output_types(input_types, attributes)
    except KeyError:
        return  # The inputs' types are not known.
    output_count = context.get_num_outputs()
    outputs = expand_variadic(signature.outputs, output_count)[:output_count]
    shapes = _infer_output_shapes(definition, inputs, attributes)
    for index, port in enumerate(outputs):
        if element := elements[signature.outputs.index(port)]:
            shape = shapes[min(index, len(shapes) - 1)] if shapes else None
            dims = None if shape is None else list(map(_to_dimension_value, shape))
            context.set_output_type(index, helper.make_tensor_type_proto(element.code, dims))


def _infer_output_shapes(
    definition: OpDefinition, inputs: list[TypeProto.Tensor | None], attributes: dict[str, Any]
) -> list[shape_inference.Shape | None]:
    binding = definition.binding
    ports = zip(expand_variadic(binding.signature.inputs, len(inputs)), inputs, strict=False)
    for port, tensor in ports:
        # An input with no type looks like an absent one.
        is_unranked = not tensor.HasField("shape") if tensor else port.is_required
        if is_unranked and (port.type.loops or binding.descriptor.shape_function):
            return []
    shapes = [
        list(map(_read_dimension, t.shape.dim)) if t and t.HasField("shape") else None
        for t in inputs
    ]
    try:
        return shape_inference.infer_shapes(binding, shapes, attributes, _OnnxSizeAlgebra())
    except SignatureError:
        raise
    except Exception:  # A shape function that needs concrete sizes is evaluated at run time.
        return []
