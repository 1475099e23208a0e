"""Locates and validates the external data of tensors."""

import math
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import SparseTensorProto, TensorProto

from ortlab.errors import ModelError
from ortlab.graph.format_detection import LFS_POINTER_MAGIC, LFS_POINTER_MESSAGE

_PAGE_BYTES = 4096
_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4}
_PACKED_BITS |= {"FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


@dataclass(frozen=True)
class FileRange:
    """A byte range in a file."""

    path: Path
    offset: int
    length: int

    def read_bytes(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                return file.read(self.length)
        except OSError as error:
            raise ModelError(f"Cannot read weights from {self.path}: {error.strerror}.") from error


def is_external(tensor: TensorProto | SparseTensorProto) -> bool:
    """Whether `tensor` stores its values as external data."""
    if isinstance(tensor, SparseTensorProto):
        return is_external(tensor.values) or is_external(tensor.indices)
    return tensor.data_location == TensorProto.EXTERNAL


def get_byte_size(tensor: TensorProto) -> int:
    """Compute the packed size of `tensor` from its type and shape; 0 for strings."""
    if tensor.data_type == TensorProto.STRING:
        return 0
    try:
        name = TensorProto.DataType.Name(tensor.data_type)
        itemsize = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    except (KeyError, ValueError):
        message = f"Weight {tensor.name!r} has the unknown element type {tensor.data_type}."
        raise ModelError(message) from None
    return (math.prod(tensor.dims) * _PACKED_BITS.get(name, 8 * itemsize) + 7) // 8


def set_external_location(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Point `tensor` to `length` bytes at `offset` in the file `location`."""
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def seek_to_next_page(file: BinaryIO) -> int:
    """Advance `file` to an offset that can be memory-mapped, and return it."""
    return file.seek(-file.tell() % _PAGE_BYTES, os.SEEK_CUR)


def embed_tensor(tensor: TensorProto, file_range: FileRange) -> None:
    """Read `file_range` into the external `tensor`."""
    tensor.raw_data = file_range.read_bytes()
    tensor.ClearField("data_location")
    del tensor.external_data[:]


class ExternalDataLocator:
    """Resolves external data locations, and rejects those outside the model's `directory`."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory and directory.resolve()
        self._resolve_once = cache(self._resolve_location)

    def locate_tensor(self, tensor: TensorProto) -> FileRange:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            return _parse_file_range(*self._resolve_once(location), entries, get_byte_size(tensor))
        except ModelError as error:
            message = f"Cannot read weight {tensor.name!r} from {location!r}: {error}."
            raise ModelError(message) from None

    def _resolve_location(self, location: str) -> tuple[Path, int]:
        directory = self._directory
        if directory is None:
            raise ModelError(
                "the model was passed in memory, so its directory is unknown. "
                "Pass its path, or load it with ortlab.load"
            )
        if not isinstance(location, str) or "\0" in location:
            raise ModelError("that is not a file name")
        if os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] == ("..",):
            raise ModelError(f"the path leaves the model's directory, {directory}")
        path = Path(os.path.realpath(directory / location))
        if not any(map(path.is_relative_to, (directory, *_get_hub_blob_directories(directory)))):
            raise ModelError(
                f"it is a link that leaves the model's directory, {directory}. Copy the file there"
            )
        if not os.path.isfile(path):
            raise ModelError(f"there is no such file in {directory}. Copy it there")
        if FileRange(path, 0, len(LFS_POINTER_MAGIC)).read_bytes() == LFS_POINTER_MAGIC:
            raise ModelError(LFS_POINTER_MESSAGE)
        return path, path.stat().st_size


def _parse_file_range(
    path: Path, file_size: int, entries: dict[str, str], expected_length: int
) -> FileRange:
    try:
        offset = int(entries.get("offset") or 0)
        # ONNX Runtime treats a length of 0 as unspecified.
        length = int(entries.get("length") or 0) or expected_length
    except ValueError:
        raise ModelError("its offset or length is not an integer") from None
    if offset < 0 or length < 0:
        raise ModelError("its offset or length is negative")
    if length != expected_length:
        raise ModelError(f"its length is {length:,} bytes, but it requires {expected_length:,}")
    if offset + length > file_size:
        raise ModelError(
            f"the file is truncated: it has {file_size:,} bytes, "
            f"and the weight ends at {offset + length:,}"
        )
    return FileRange(path, offset, length)


def _get_hub_blob_directories(directory: Path) -> list[Path]:
    """Return the blob stores, if `directory` is in a snapshot of a Hugging Face cache.

    A snapshot has symlinks into its repository's blobs, which may link to the cache's shared blobs.
    """
    for snapshots in directory.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and "--" in repository.name:
            return [repository / "blobs", repository.parent / "blobs"]
    return []
