"""Converts an `onnx_ir.Model`, whose external tensors each have their own base directory."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from ortlab.errors import ModelError


def convert_from_ir(model: ir.Model) -> tuple[onnx.ModelProto, Path | None]:
    """Return `model` as a `ModelProto`, and the directory of its external data."""
    directories = {
        Path(tensor.base_dir).resolve()
        for tensor in _walk_tensors(model)
        if isinstance(tensor, ir.ExternalTensor)
    }
    if len(directories) > 1:
        raise ModelError(
            "its external weights are in several directories. "
            "Load them with onnx_ir.external_data.load_to_model"
        )
    try:
        return ir.to_proto(model), next(iter(directories), None)
    except ir.serde.SerdeError as error:
        raise ModelError(f"onnx_ir cannot serialize it: {str(error)[:200]}") from error


def _walk_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol | None]:
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values())
    for node in model.graph.all_nodes():
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.TENSOR:
                yield attribute.value
