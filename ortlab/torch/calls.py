"""An op as a PyTorch operator: its eager implementation, fake kernel and ONNX translation."""

import base64
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import guard_or_true
from torch.onnx._internal.exporter import _core as exporter
from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

from ortlab import registry
from ortlab.api.op import Op
from ortlab.binding import compute_output_shapes
from ortlab.engine import single_op
from ortlab.engine.torch_tensors import ELEMENTS, get_torch_dtype, to_array, to_tensor
from ortlab.errors import OrtlabError, SignatureError
from ortlab.registry import OpDefinition
from ortlab.registry.shape_inference import Shape, infer_shapes
from ortlab.schema.dims import OPERATIONS
from ortlab.schema.signature import expand_variadic
from ortlab.torch import torchscript


def function(op: Op) -> Callable[..., Any]:
    """Wrap an op as a function of PyTorch tensors.

    The function runs the op's current kernel, exports as the op's ONNX node, and has no gradient.

    Args:
        op: The op to wrap.

    Returns:
        A picklable function that takes the op's inputs as tensors and its attributes as keywords.

    Raises:
        OrtlabError: If `op` is not an `Op`.

    Example:
        >>> import torch, ortlab.torch
        >>> @ortlab.op
        ... def TorchDouble(x: Float[...]) -> Float[...]:
        ...     return 2 * x
        >>> ortlab.torch.function(TorchDouble)(torch.ones(2))
        tensor([2., 2.])
    """
    if not isinstance(op, Op):
        raise OrtlabError(f"`function` takes an op, not {op!r:.60}")
    call: Any = functools.partial(_call_op, op)  # Unlike a closure, it pickles with a model.
    call.__name__, call.__doc__ = op.__name__, op.__doc__
    return call


def _call_op(op: Op, /, *inputs: Any, **attributes: Any) -> Any:
    definition = op.definition
    signature, tensors = definition.signature, list(inputs)
    tensors += [attributes.pop(port.name, None) for port in signature.inputs[len(inputs) :]]
    while tensors and tensors[-1] is None:
        tensors.pop()
    with definition.prefix_errors():
        ports = expand_variadic(signature.inputs, len(tensors))
        for port, tensor in zip(ports, tensors, strict=False):
            if tensor is not None and getattr(tensor, "dtype", None) not in ELEMENTS:
                actual = getattr(tensor, "dtype", type(tensor).__name__)
                raise SignatureError(f"`{port.name}` must be a tensor of {port.type}, not {actual}")
            if tensor is not None and tensor.layout != torch.strided:
                raise SignatureError(f"`{port.name}` must be a dense tensor, not {tensor.layout}")
    with torchscript.suspend_tracing():
        serialized = _serialize_node(definition, tensors, attributes)
    if torch.jit.is_tracing():
        node = _deserialize_node(serialized)[1]
        results = torchscript.trace_node(
            node, definition.version, tensors, lambda values: _run_operator(values, serialized)
        )
    else:
        results = _run_operator(tensors, serialized)
    fixed_count = len(signature.outputs) - 1
    if signature.outputs[-1].variadic:
        results = [*results[:fixed_count], results[fixed_count:]]
    return tuple(results) if fixed_count else results[0]


def _serialize_node(
    definition: OpDefinition, tensors: Sequence[Any], attributes: Mapping[str, Any]
) -> str:
    """Serialize the node as a string, a type that a PyTorch operator's schema accepts."""
    signature, shape_function = definition.signature, definition.binding.descriptor.shape_function
    last_output = signature.outputs[-1]
    # Errors do not mention a node that has the name of its op.
    has_name_attribute = any(attribute.name == "name" for attribute in signature.attributes)
    node_name = {} if has_name_attribute else {"name": definition.name}
    output_count = len(signature.outputs) + (last_output.type.min_arity or 0) * last_output.variadic
    inputs = [None if tensor is None else "input" for tensor in tensors]
    keywords = node_name | {name: _convert_attribute(value) for name, value in attributes.items()}
    node = definition.make_node(inputs, ["output"] * output_count, **keywords)
    if last_output.variadic and shape_function:
        shapes = [None if tensor is None else tuple(tensor.shape) for tensor in tensors]
        values = signature.with_defaults(signature.read_attributes(node.attribute))
        output_shapes = compute_output_shapes(shape_function, signature, shapes, values)
        node.output[:] = ["output"] * len(output_shapes)
    return f"{definition.version} {base64.b64encode(node.SerializeToString()).decode()}"


def _convert_attribute(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return ELEMENTS[value].dtype if value in ELEMENTS else value
    return to_array(value) if isinstance(value, torch.Tensor) else value


def _deserialize_node(serialized: str) -> tuple[OpDefinition, onnx.NodeProto]:
    version, text = serialized.split()
    node = onnx.NodeProto.FromString(base64.b64decode(text))
    if definition := registry.find_definition(node.domain, node.op_type, int(version)):
        return definition, node
    raise OrtlabError(f"{node.domain}::{node.op_type} is not defined in this process")


def _get_device(tensors: Sequence[torch.Tensor | None]) -> torch.device | None:
    return next((tensor.device for tensor in tensors if tensor is not None), None)


@torch.library.custom_op(
    "ortlab::call", mutates_args=(), schema="(Tensor?[] inputs, str node) -> Tensor[]"
)
def _run_operator(inputs: list[torch.Tensor | None], serialized: str) -> list[torch.Tensor]:
    definition, node = _deserialize_node(serialized)
    signature = definition.signature
    arrays = [None if value is None else to_array(value) for value in inputs]
    result = single_op.call_op(definition, arrays, signature.read_attributes(node.attribute))
    results = list(result) if len(signature.outputs) > 1 else [result]
    if signature.outputs[-1].variadic:
        results[-1:] = results[-1]
    return [to_tensor(value, _get_device(inputs)) for value in results]


class _SymbolicSizes:
    """Size arithmetic on PyTorch's symbolic integers. Python's `min` would add a guard."""

    operations = OPERATIONS | {"min": torch.sym_min, "max": torch.sym_max}

    def broadcast_shapes(self, shapes: Sequence[Shape]) -> Shape:
        try:
            return torch.broadcast_shapes(*shapes)
        except RuntimeError:
            raise ValueError from None

    def may_be_equal(self, first: Any, second: Any) -> bool:
        return guard_or_true(first == second)

    def create_unknown_size(self) -> Any:
        return torch.library.get_ctx().new_dynamic_size()


@_run_operator.register_fake
def _create_fake_outputs(inputs: list[torch.Tensor | None], serialized: str) -> list[torch.Tensor]:
    definition, node = _deserialize_node(serialized)
    signature = definition.signature
    with definition.prefix_errors():
        attributes = signature.with_defaults(signature.read_attributes(node.attribute))
        types = [None if tensor is None else ELEMENTS[tensor.dtype] for tensor in inputs]
        elements = signature.infer_output_types(types, attributes)
        input_shapes = [None if tensor is None else tensor.shape for tensor in inputs]
        shapes = infer_shapes(definition.binding, input_shapes, attributes, _SymbolicSizes())
        shape_function = definition.binding.descriptor.shape_function
        has_unknown_count = signature.outputs[-1].variadic and not shape_function
        if has_unknown_count or any(shape is None for shape in shapes):
            raise SignatureError(
                "PyTorch must know how many outputs it has, and their ranks. Give them dimensions "
                f"in the signature, or a shape function with @{definition.name}.shape"
            )
        elements += elements[-1:] * len(shapes)
        outputs = zip(shapes, map(get_torch_dtype, elements), strict=False)
        device = _get_device(inputs)
        return [torch.empty(shape or (), dtype=dtype, device=device) for shape, dtype in outputs]


# The public API, `custom_translation_table`, would have to be passed to every export.
@onnx_impl(torch.ops.ortlab.call.default, no_compile=True)
def _translate_to_onnx(inputs: Sequence[ir.Value | None], serialized: str) -> Sequence[ir.Value]:
    definition, proto = _deserialize_node(serialized)
    attributes = map(ir.serde.deserialize_attribute, proto.attribute)
    node = ir.Node(proto.domain, proto.op_type, inputs, attributes, num_outputs=len(proto.output))
    node.version = definition.version
    assert exporter.current_tracer
    exporter.current_tracer.nodes.append(node)
    return node.outputs
