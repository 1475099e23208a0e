"""An op's node in the TorchScript-based exporter, `torch.onnx.export(dynamo=False)`."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
import torch
from onnx import AttributeProto

from ortlab.engine.torch_tensors import to_tensor
from ortlab.errors import ExportError

Inputs = Sequence[torch.Tensor | None]

_ATTRIBUTE_SUFFIXES = {
    **dict.fromkeys((AttributeProto.INT, AttributeProto.INTS), "i"),
    **dict.fromkeys((AttributeProto.FLOAT, AttributeProto.FLOATS), "f"),
    **dict.fromkeys((AttributeProto.STRING, AttributeProto.STRINGS), "s"),
    AttributeProto.TENSOR: "t",
}


@contextlib.contextmanager
def suspend_tracing() -> Iterator[None]:
    """Within this context the tracer records nothing, and sizes are integers."""
    if not torch.jit.is_tracing():
        yield
        return
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


def trace_node(
    node: onnx.NodeProto,
    version: int,
    tensors: Inputs,
    compute_outputs: Callable[[Inputs], list[torch.Tensor]],
) -> list[torch.Tensor]:
    """Return `compute_outputs(tensors)`, traced as one call that exports as `node`."""
    output_types: list[Any] = []

    class OrtlabNode(torch.autograd.Function):
        @staticmethod
        def forward(_: Any, *inputs: torch.Tensor | None) -> Any:
            with suspend_tracing():
                results = compute_outputs(list(inputs))
                output_types[:] = map(_create_dynamic_type, results)
            return tuple(results)

        @staticmethod
        def symbolic(graph: Any, *inputs: Any) -> Any:
            _check_opset_version(node, version)
            values = [_create_absent_input(graph) if item is None else item for item in inputs]
            attributes = dict(map(_convert_attribute, node.attribute))
            name, count = f"{node.domain or 'onnx'}::{node.op_type}", len(output_types)
            result = graph.op(name, *values, outputs=count, **attributes)
            for value, value_type in zip(
                result if count > 1 else [result], output_types, strict=True
            ):
                value.setType(value_type)
            return result

    with torch.no_grad():  # The tracer rejects untraced outputs that require a gradient.
        return list(OrtlabNode.apply(*tensors))


def _create_dynamic_type(tensor: torch.Tensor) -> Any:
    """The example's sizes would be constant-folded into the model."""
    return torch._C.TensorType.create_from_tensor(tensor).with_sizes([None] * tensor.ndim)


def _create_absent_input(graph: Any) -> Any:
    return graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())


def _convert_attribute(attribute: AttributeProto) -> tuple[str, Any]:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        value = to_tensor(onnx.numpy_helper.to_array(value).copy(), None)
    return f"{attribute.name}_{_ATTRIBUTE_SUFFIXES[attribute.type]}", value


def _check_opset_version(node: onnx.NodeProto, version: int) -> None:
    """The exporter imports version 1 of a domain by default, which is another definition or none.

    It does not pass `custom_opsets` to a symbolic function, so this reads it from the call stack.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    scopes = (frame.f_locals for frame in frames if frame.f_code.co_name == "_export")
    opsets = next(scopes, {}).get("custom_opsets") or {}
    if node.domain and opsets.get(node.domain, 1) < version:
        raise ExportError(
            f"{node.op_type} has version {version}: with dynamo=False, pass "
            f"custom_opsets={{{node.domain!r}: {version}}} to torch.onnx.export."
        )
