"""Reads RTen's `.rten` format: `container` decodes the file, `translate` writes ONNX."""

from mmap import mmap

import onnx

from ortlab.graph.rten.container import decode_container
from ortlab.graph.rten.translate import translate_graph


def parse_rten(data: bytes | mmap, file_name: str | None) -> onnx.ModelProto:
    """With `file_name`, weights in the tensor segment become external data in that file."""
    return translate_graph(*decode_container(data), file_name)
