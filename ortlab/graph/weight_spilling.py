"""Reads a large `ModelProto` with its weights in a temporary file, not in a second copy."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from ortlab.graph import external_data
from ortlab.graph.source import LoadedModel, ModelLike, copy_model, read_model
from ortlab.graph.temporary_directory import LockedTemporaryDirectory
from ortlab.graph.traversal import walk_tensors
from ortlab.graph.weights import embed_weights

_MIN_MODEL_BYTES = 1 << 28
_MIN_TENSOR_BYTES = 1 << 16  # Shape inference reads small initializers.

_logger = logging.getLogger(__name__)


def read_model_with_spilling(model: ModelLike) -> LoadedModel:
    """Like `read_model`. Copies of the result and its sessions share a large model's weights."""
    is_proto = isinstance(model, onnx.ModelProto)
    return read_model((spill_weights(model, _MIN_MODEL_BYTES) if is_proto else None) or model)


def spill_weights(model: Any, min_byte_count: int) -> LoadedModel | None:
    """Return None if the `ModelProto` is smaller, has external data, or cannot be written."""
    byte_count = sum(map(external_data.get_byte_size, model.graph.initializer))
    if byte_count < min_byte_count or any(map(external_data.is_external, walk_tensors(model))):
        return None
    try:
        directory = LockedTemporaryDirectory()
        proto = _spill_initializers(model, directory.path / "weights")
    except OSError as error:
        _logger.info("Keeping the weights in memory: %s", error)
        return None
    return LoadedModel(proto, directory.path, directory)


def embed_spilled_weights(source: LoadedModel) -> LoadedModel:
    """Return a model equal to `source` that does not depend on a temporary file."""
    if source.temporary_directory is None:
        return source
    copy = replace(source, proto=copy_model(source.proto))
    embed_weights(copy)
    return LoadedModel(copy.proto)


def _spill_initializers(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Copy `model`, with the raw data of its large initializers as external data in `path`."""
    copy = onnx.ModelProto(**_get_fields(model, excluded="graph"))
    copy.graph.CopyFrom(onnx.GraphProto(**_get_fields(model.graph, excluded="initializer")))
    with path.open("wb") as file:
        for tensor in model.graph.initializer:
            byte_count = external_data.get_byte_size(tensor)
            fields = _get_fields(tensor)
            if byte_count >= _MIN_TENSOR_BYTES and len(fields.get("raw_data", "")) == byte_count:
                offset = external_data.seek_to_next_page(file)
                file.write(fields.pop("raw_data"))
                spilled = copy.graph.initializer.add(**fields)
                external_data.set_external_location(spilled, path.name, offset, byte_count)
            else:
                copy.graph.initializer.append(tensor)
    return copy


def _get_fields(message: Any, excluded: str = "") -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != excluded}
