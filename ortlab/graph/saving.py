"""Delivers an edited model: with its weights in memory, or as files."""

import os
import tempfile
from pathlib import Path
from typing import BinaryIO, TypeAlias

import onnx

from ortlab.errors import ModelError
from ortlab.graph import external_data, session_serialization, weights
from ortlab.graph.external_data import FileRange
from ortlab.graph.source import LoadedModel
from ortlab.graph.traversal import walk_tensors

OutputPath: TypeAlias = str | os.PathLike[str]

_CHUNK_BYTES = 1 << 24


def embed_or_save(source: LoadedModel, save_to: OutputPath | None) -> onnx.ModelProto | Path:
    """Make `source` independent of the files that it was read from. This modifies `source`."""
    if save_to is None:
        if source.directory is not None:
            weights.embed_weights(source)
        return source.proto
    if not isinstance(save_to, str | os.PathLike):
        raise ModelError(f"`save_to` must be a path, not {save_to!r:.80}.")
    path = Path(os.path.expanduser(save_to))
    try:
        _save_model(source, path)
    except OSError as error:
        raise ModelError(f"Cannot write `save_to`, {str(path)!r}: {error.strerror}.") from error
    return path


def _save_model(source: LoadedModel, path: Path) -> None:
    """Write `path`, and its large weights to `path`.data, without loading the external ones."""
    if path.is_dir():
        raise ModelError(f"`save_to` must name a file, but {str(path)!r} is a directory.")
    data_path = path.with_name(f"{path.name}.data")
    locations = weights.locate_external_weights(source)
    if used := {path.resolve(), data_path.resolve()} & {item.path for _, item in locations}:
        raise ModelError(
            f"`save_to` would overwrite {used.pop()}, which has the weights of the original "
            "model. Pass another path."
        )
    # Renamed into place: a session may have memory-mapped the previous data file.
    with tempfile.TemporaryDirectory(prefix=".ortlab-", dir=path.parent) as directory:
        staged_data_path = Path(directory, data_path.name)
        session_serialization.externalize_tensors(walk_tensors(source.proto), staged_data_path)
        with staged_data_path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            for tensor, file_range in locations:
                if file_range.length < session_serialization.MIN_EXTERNAL_BYTES:
                    external_data.embed_tensor(tensor, file_range)
                    continue
                offset = external_data.seek_to_next_page(file)
                _copy_range(file_range, file)
                external_data.set_external_location(
                    tensor, data_path.name, offset, file_range.length
                )
        Path(directory, path.name).write_bytes(session_serialization.serialize_proto(source.proto))
        if staged_data_path.stat().st_size:
            staged_data_path.replace(data_path)
        Path(directory, path.name).replace(path)


def _copy_range(file_range: FileRange, destination: BinaryIO) -> None:
    for start in range(0, file_range.length, _CHUNK_BYTES):
        length = min(_CHUNK_BYTES, file_range.length - start)
        chunk = FileRange(file_range.path, file_range.offset + start, length)
        destination.write(chunk.read_bytes())
