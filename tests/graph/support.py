"""Builds, converts and runs test models."""

import contextlib
import io

import onnx
import onnxruntime
from rten_convert import converter
from rten_convert.tensor_data import TensorDataBuilder
from rten_convert.util import round_up

from ortlab.graph.session_serialization import DATA_DIRECTORY_OPTION, serialize_for_session
from ortlab.graph.source import LoadedModel, read_model


def parse_model(graph, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {graph}')


def create_session(model):
    """Create a plain `InferenceSession`, serialized as ortlab's engine does it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model if isinstance(model, LoadedModel) else read_model(model)
    with serialize_for_session(source) as (data, directory):
        if directory:
            options.add_session_config_entry(DATA_DIRECTORY_OPTION, str(directory))
        return onnxruntime.InferenceSession(data, options)


def run_model(model, **feeds):
    return create_session(model).run(None, feeds)


def convert_to_rten_graph(model):
    with contextlib.redirect_stderr(io.StringIO()):
        return converter.graph_from_onnx_graph(model.graph)


def convert_to_rten_bytes(model, version=2, **metadata):
    """Serialize a model, or an edited rten-convert graph, with rten-convert."""
    graph = convert_to_rten_graph(model) if isinstance(model, onnx.ModelProto) else model
    segment = TensorDataBuilder() if version == 2 else None
    flatbuffer = bytes(converter.serialize_model(graph, converter.Metadata(**metadata), segment))
    if segment is None:
        return flatbuffer
    file = io.BytesIO()
    start = round_up(32 + len(flatbuffer), 64)
    converter.write_header(file, 32, len(flatbuffer), start)
    file.write(flatbuffer.ljust(start - 32, b"\0"))
    segment.write(file)
    return file.getvalue()
