"""Serializes a model for `InferenceSession`: bytes, and an external data directory."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from ortlab.errors import ModelError
from ortlab.graph import external_data, limits, traversal
from ortlab.graph.source import LoadedModel, copy_model
from ortlab.graph.weights import locate_external_weights, read_values

DATA_DIRECTORY_OPTION = "session.model_external_initializers_file_folder_path"

# Shape inference reads small tensors, such as a Reshape's target, and fails on external ones.
MIN_EXTERNAL_BYTES = 1024
# Leaves room for the graph under protobuf's limit.
_MAX_EMBEDDED_BYTES = limits.MAX_PROTO_BYTES - 2**28
_VALUE_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")

_Serialized = tuple[bytes, Path | None]


@contextmanager
def serialize_for_session(source: LoadedModel) -> Iterator[_Serialized]:
    """Yield the serialized model, and the value for `DATA_DIRECTORY_OPTION`, if any.

    Create the session inside the `with` block: a model too large for protobuf has its weights in
    a temporary file until then. External paths are validated, and `source` is not modified.
    """
    tensors = list(traversal.walk_tensors(source.proto))
    embedded = [tensor for tensor in tensors if not external_data.is_external(tensor)]
    if sum(map(external_data.get_byte_size, embedded)) > _MAX_EMBEDDED_BYTES:
        with tempfile.TemporaryDirectory(prefix="ortlab-") as directory:
            yield _relocate_and_serialize(source, Path(directory).resolve() / "weights")
    elif len(embedded) < len(tensors):
        yield _relocate_and_serialize(source, None)
    else:
        yield serialize_proto(source.proto), None


def _relocate_and_serialize(source: LoadedModel, spill_path: Path | None) -> _Serialized:
    proto = copy_model(source.proto)
    locations = locate_external_weights(LoadedModel(proto, source.directory))
    if spill_path is not None:
        locations += externalize_tensors(traversal.walk_tensors(proto), spill_path)

    # ONNX Runtime rejects symlinks that leave the directory, so it gets resolved paths.
    parents = {file_range.path.parent for _, file_range in locations}
    directory = Path(os.path.commonpath(parents)) if parents else None
    for tensor, file_range in locations:
        if file_range.length < MIN_EXTERNAL_BYTES:
            external_data.embed_tensor(tensor, file_range)
        else:
            location = os.path.relpath(file_range.path, directory)
            external_data.set_external_location(
                tensor, location, file_range.offset, file_range.length
            )
    return serialize_proto(proto), directory


def externalize_tensors(
    tensors: Iterable[onnx.TensorProto], path: Path
) -> list[tuple[onnx.TensorProto, external_data.FileRange]]:
    """Move the values of the large embedded `tensors` to a temporary file at `path`."""
    spilled = []
    try:
        with path.open("wb") as file:
            for tensor in tensors:
                if (
                    external_data.is_external(tensor)
                    or external_data.get_byte_size(tensor) < MIN_EXTERNAL_BYTES
                ):
                    continue
                data = tensor.raw_data or onnx.numpy_helper.from_array(read_values(tensor)).raw_data
                offset = external_data.seek_to_next_page(file)
                spilled.append((tensor, external_data.FileRange(path, offset, file.write(data))))
                external_data.set_external_location(tensor, path.name, offset, len(data))
                for field in _VALUE_FIELDS:
                    tensor.ClearField(field)
    except OSError as error:
        raise ModelError(
            f"The model's weights pass through a temporary file, and {path} cannot be written: "
            f"{error.strerror}. Set TMPDIR to a directory with free space."
        ) from error
    return spilled


def serialize_proto(proto: onnx.ModelProto) -> bytes:
    try:
        return proto.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise ModelError(
            "The model exceeds protobuf's limit of 2 GB even without its large weights."
        ) from error
