"""Parses the bytes of a model file into a `ModelProto`."""

import io
import os
import re
from mmap import mmap

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from ortlab.errors import ModelError
from ortlab.graph import format_detection, limits

_HEADER_BYTES = 4096
_ONNX_TEXT = rb"(\xef\xbb\xbf)?(\s|#[^\r\n]*[\r\n])*<\s*[a-z_]+\s*:"


def parse_model(data: bytes | mmap, file_name: str | None = None) -> onnx.ModelProto:
    """Parse any supported format. A `ModelError`'s message is a clause, for the caller to prefix.

    With `file_name`, the weights of an .rten model stay in that file, as external data.
    """
    header = data[:_HEADER_BYTES]
    # A binary model's header can contain any text, so it could match a magic number.
    if not _has_onnx_header(header) and (reason := format_detection.identify_non_model(header)):
        raise ModelError(reason)
    if is_rten(data):
        from ortlab.graph import rten  # Its schema is slow to import.

        return rten.parse_rten(data, file_name)

    suffix = os.path.splitext(file_name or "")[1]
    format_name = onnx.serialization.registry.get_format_from_file_extension(suffix.lower())
    if re.match(_ONNX_TEXT, header):
        format_name = "onnxtxt"
    try:
        if format_name in ("onnxtxt", "textproto", "json") and not _has_onnx_header(header):
            return _parse_text(data, format_name)
        return _parse_binary(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(limits.TOO_DEEP) from error
        if _has_onnx_header(header):
            raise ModelError(
                f"it starts like an ONNX model, but is truncated or damaged ({len(data):,} bytes)"
            ) from error
        raise ModelError("it is not an ONNX model, ONNX text or an .rten model") from error


def is_rten(data: bytes | mmap) -> bool:
    # Version 1 has no magic, only a small 32-bit offset, which no protobuf message starts with.
    return re.match(rb"RTEN|....RTEN|[^\0]\0\0\0", data[:8], re.DOTALL) is not None


def _has_onnx_header(header: bytes) -> bool:
    """Whether `header` starts with `ir_version` and then a later field of `ModelProto`."""
    # The zeros rule out the length that a safetensors file starts with.
    start = rb"\x08[\x01-\x7f]([\x12\x1a\x22\x28\x32\x3a\x42](?!\0{5})|$)"
    return re.match(start, header) is not None


def _parse_binary(data: bytes | mmap) -> onnx.ModelProto:
    if len(data) > limits.MAX_PROTO_BYTES:
        raise ModelError(
            f"it has {len(data):,} bytes, and an ONNX file holds at most 2 GB. "
            "Larger models keep their weights as external data"
        )
    proto = onnx.ModelProto()
    with memoryview(data) as view:
        proto.ParseFromString(view)
    return proto


def _parse_text(data: bytes | mmap, format_name: str) -> onnx.ModelProto:
    if len(data) > limits.MAX_TEXT_BYTES:
        raise ModelError(f"it has more than {limits.MAX_TEXT_BYTES >> 20} MB, the limit for text")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        if format_name == "json":
            return json_format.Parse(text, onnx.ModelProto())
        if format_name == "textproto":
            return text_format.Parse(text, onnx.ModelProto())
        return onnx.parser.parse_model(text)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(f"line {line} is not UTF-8 text. Save the file as UTF-8") from None
    except RecursionError:
        raise ModelError(limits.TOO_DEEP) from None
    except (json_format.ParseError, text_format.ParseError) as error:
        raise ModelError(f"it is not a model in {format_name} format: {str(error)[:200]}") from None
    except onnx.parser.ParseError as error:
        raise ModelError(_format_syntax_error(error, text)) from None
    except (RuntimeError, ValueError, IndexError) as error:  # Raised by older onnx parsers.
        raise ModelError(f"it is not valid ONNX text: {error}") from None


def _format_syntax_error(error: Exception, text: str) -> str:
    """Decode the parser's message, which is in bytes, and shorten the line that it quotes."""
    report = error.args[0]
    report = report.decode(errors="replace") if isinstance(report, bytes) else str(report)
    reason = report.rpartition("\n")[2][:200].rstrip(".")
    position = re.search(r"line: (\d+) column: (\d+)", report)
    if position is None:
        return f"it is not valid ONNX text: {reason}"
    line, column = map(int, position.groups())
    lines = text.split("\n", line)
    excerpt = lines[min(line, len(lines)) - 1][max(column - 40, 0) : column + 40].strip()
    location = f"near {excerpt!r}" if excerpt else "where the text ends"
    return f"ONNX text, line {line}, column {column}, {location}: {reason}"
