"""Parses an .onnx file lazily: large initializers become external data in the same file."""

import mmap
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from ortlab.errors import ModelError
from ortlab.graph.external_data import set_external_location
from ortlab.graph.source import LoadedModel, read_model

MIN_SKIPPED_BYTES = 1 << 16  # Shape inference reads small initializers.

_GRAPH_FIELD = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER_FIELD = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA_FIELD = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_LENGTH_DELIMITED, _FIXED_BYTES = 2, {1: 8, 5: 4}


def load_without_weights(path: Path) -> LoadedModel | None:
    """Return None unless `path` is a valid binary model. `read_model` handles the other cases."""
    if path.is_symlink():  # External data must not be resolved through a symlink.
        return None
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            proto = onnx.ModelProto()
            for start, stop in _merge_except_field(proto, _GRAPH_FIELD, data, 0, len(data)):
                _merge_graph(proto.graph, data, start, stop, path.name)
        return read_model(LoadedModel(proto, path.parent.resolve()))
    except (OSError, ValueError, IndexError, DecodeError, ModelError):
        return None


def _merge_graph(graph: onnx.GraphProto, data: mmap.mmap, start: int, stop: int, name: str) -> None:
    for begin, end in _merge_except_field(graph, _INITIALIZER_FIELD, data, start, stop):
        tensor = graph.initializer.add()
        if end - begin < MIN_SKIPPED_BYTES:
            tensor.MergeFromString(data[begin:end])
        elif ranges := _merge_except_field(tensor, _RAW_DATA_FIELD, data, begin, end):
            set_external_location(tensor, name, ranges[-1][0], ranges[-1][1] - ranges[-1][0])


def _merge_except_field(
    message: Message, field_number: int, data: mmap.mmap, start: int, stop: int
) -> list[tuple[int, int]]:
    """Merge all fields except `field_number` into `message`. Return that field's byte ranges."""
    ranges, merged_end, offset = [], start, start
    while offset < stop:
        field_start = offset
        tag, offset = _read_varint(data, offset)
        if tag & 7 in _FIXED_BYTES:
            offset += _FIXED_BYTES[tag & 7]
        elif tag >> 3 and tag & 7 in (0, _LENGTH_DELIMITED):
            value, payload_start = _read_varint(data, offset)
            offset = payload_start + value * (tag & 7 == _LENGTH_DELIMITED)
        else:
            raise DecodeError
        if offset > stop:
            raise DecodeError
        if tag == field_number << 3 | _LENGTH_DELIMITED:
            message.MergeFromString(data[merged_end:field_start])
            ranges.append((payload_start, offset))
            merged_end = offset
    message.MergeFromString(data[merged_end:stop])
    return ranges


def _read_varint(data: mmap.mmap, offset: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[offset + index] & 0x7F) << 7 * index
        if data[offset + index] < 0x80:
            return value, offset + index + 1
    raise DecodeError
