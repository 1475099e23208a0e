"""Feeding and fetching element types that `InferenceSession.run` does not support."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnxruntime import InferenceSession, OrtValue, RunOptions, SessionOptions

from ortlab.binding.arrays import Array, create_flat_view
from ortlab.errors import ModelError
from ortlab.graph.external_data import get_byte_size
from ortlab.registry.builtin import format_tensor_type
from ortlab.schema.element_types import BY_CODE, STRING, ElementType, get_element_type

OutputNames = Sequence[str] | None  # None selects the model's outputs.

_BY_ORT_NAME = {format_tensor_type(element.code): element for element in BY_CODE.values()}
# Every ONNX element type, including those that custom ops do not support.
_DTYPES = {
    code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in onnx.helper.get_all_tensor_dtypes()
}
_DTYPES_BY_ORT_NAME = {format_tensor_type(code): dtype for code, dtype in _DTYPES.items()}
_EXTENSION_CODES = {dtype: code for code, dtype in _DTYPES.items() if dtype.isbuiltin != 1}
_EXTENSION_ORT_NAMES = frozenset(map(format_tensor_type, _EXTENSION_CODES.values()))
_BYTE = np.dtype(np.uint8)


def parse_ort_type(ort_type: str) -> ElementType | None:
    """Parse a session's type string, such as "tensor(float)"."""
    return _BY_ORT_NAME.get(ort_type)


def build_single_node_model(
    node: onnx.NodeProto, outputs: Sequence[onnx.ValueInfoProto], version: int = 23
) -> onnx.ModelProto:
    """Return a model, without inputs, that imports `version` of the node's domain."""
    opsets = {"": 23, node.domain: version}
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    graph = onnx.helper.make_graph([node], "op", [], outputs)
    return onnx.helper.make_model(graph, ir_version=11, opset_imports=imports)


def get_run_function(session: InferenceSession) -> Callable[..., list[Any]]:
    """Return `session.run`, or a replacement if the model has a type that it does not support."""
    inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
    if not any(_is_extension_type(arg.type) for arg in (*inputs, *session.get_outputs())):
        return session.run
    input_types = {arg.name: _strip_optional(arg.type) for arg in inputs}
    return partial(_run_with_conversion, session, input_types)


def has_native_outputs(session: InferenceSession, names: OutputNames) -> bool:
    """Whether NumPy, without ml_dtypes, has the element types of the outputs in `names`."""
    outputs = (arg for arg in session.get_outputs() if not names or arg.name in names)
    return not any(_is_extension_type(arg.type) for arg in outputs)


def convert_feeds(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each ml_dtypes array with an OrtValue, which ONNX Runtime accepts."""
    return {
        name: _to_ort_value(feed) if getattr(feed, "dtype", None) in _EXTENSION_CODES else feed
        for name, feed in feeds.items()
    }


def _strip_optional(ort_type: str) -> str:
    return re.sub(r"^optional\((.*)\)$", r"\1", ort_type)


@cache
def _is_extension_type(ort_type: str) -> bool:
    return _strip_optional(ort_type) in _EXTENSION_ORT_NAMES


def _run_with_conversion(
    session: InferenceSession,
    input_types: Mapping[str, str],
    names: OutputNames,
    feeds: Mapping[str, Any],
    options: RunOptions | None,
) -> list[Any]:
    feeds = {name: _parse_list(feed, input_types.get(name, "")) for name, feed in feeds.items()}
    if has_native_outputs(session, names):
        return list(session.run(names, convert_feeds(feeds), options))
    values = {
        name: _create_sequence_value(feed, input_types[name])
        if isinstance(feed, list)
        else _to_ort_value(feed)
        for name, feed in feeds.items()
        if feed is not None
    }
    return list(map(convert_result, session.run_with_ort_values(names, values, options)))


def _parse_list(feed: Any, ort_type: str) -> Any:
    """Convert a list that is fed to a tensor input to an array of that input's type."""
    if isinstance(feed, list) and not ort_type.startswith("seq"):
        return np.array(feed, _DTYPES_BY_ORT_NAME.get(ort_type))
    return feed


class DeviceResidentRun:
    """A run whose feeds are copied to the GPU once, and whose results stay there."""

    def __init__(self, session: InferenceSession, feeds: Mapping[str, Array]) -> None:
        self._session, self._binding = session, session.io_binding()
        # A feed that its node reads on the host is not copied, so it must be kept alive.
        self._feeds = {name: np.asarray(feed, order="C") for name, feed in feeds.items()}
        for name, array in self._feeds.items():
            self._binding.bind_ortvalue_input(name, _to_ort_value(array))
        for output in session.get_outputs():
            self._binding.bind_output(output.name, "cuda")

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding)


def _to_ort_value(feed: Array | OrtValue) -> OrtValue:
    if isinstance(feed, OrtValue):
        return feed
    array = np.asarray(feed, order="C")
    if get_element_type(array.dtype) is STRING:
        return _create_string_value(array)
    if (code := _EXTENSION_CODES.get(array.dtype)) is None:
        return OrtValue.ortvalue_from_numpy(array)
    if not _is_packed(code):
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), code)
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, code)
    packed = np.frombuffer(onnx.numpy_helper.from_array(array).raw_data, _BYTE)
    create_flat_view(value.data_ptr(), packed.size, _BYTE, writable=True)[:] = packed
    return value


@cache
def _is_packed(code: int) -> bool:
    """Whether ONNX stores an element in less than the one byte that NumPy uses."""
    return get_byte_size(onnx.TensorProto(data_type=code, dims=[8])) < 8


def _create_string_value(array: Array) -> OrtValue:
    """Python can get a string OrtValue only as the output of a model."""
    tensor = onnx.numpy_helper.from_array(array.astype(object))
    return _evaluate_node(onnx.helper.make_node("Constant", [], ["value"], value=tensor), [])


def _create_sequence_value(arrays: list[Array], ort_type: str) -> OrtValue:
    tensors = [onnx.numpy_helper.from_array(array, f"x{i}") for i, array in enumerate(arrays)]
    if tensors:
        node = onnx.helper.make_node("SequenceConstruct", [t.name for t in tensors], ["value"])
    else:
        dtype = _DTYPES_BY_ORT_NAME[ort_type.removeprefix("seq(").removesuffix(")")]
        code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        node = onnx.helper.make_node("SequenceEmpty", [], ["value"], dtype=code)
    return _evaluate_node(node, tensors)


def _evaluate_node(node: onnx.NodeProto, initializers: list[onnx.TensorProto]) -> OrtValue:
    model = build_single_node_model(node, [onnx.ValueInfoProto(name=node.output[0])])
    model.graph.initializer.extend(initializers)
    return _load_conversion_model(model).run_with_ort_values(None, {})[0]


def _load_conversion_model(model: onnx.ModelProto) -> InferenceSession:
    options = SessionOptions()
    options.intra_op_num_threads = 1
    return InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@cache
def _get_passthrough_session(ort_type: str) -> InferenceSession:
    """Python can read a sequence or a map OrtValue only as the output of `run`."""
    declaration = re.sub(r"tensor\((\w+)\)", r"\1[]", ort_type) + " value"
    text = f'<ir_version: 10, opset_import: ["": 21]> g ({declaration}) => ({declaration}) {{}}'
    return _load_conversion_model(onnx.parser.parse_model(text))


def convert_result(value: OrtValue) -> Any:
    """Return what `InferenceSession.run` would for `value`, or an ml_dtypes array."""
    if not value.has_value():
        return None
    if not value.is_tensor():
        return _get_passthrough_session(value.data_type()).run(None, {"value": value})[0]
    code, shape = value.element_type(), value.shape()
    if _DTYPES[code] not in _EXTENSION_CODES:
        return value.numpy()
    if value.device_name() != "cpu":
        raise ModelError(f"cannot copy a {_DTYPES[code]} output from {value.device_name()}")
    tensor = onnx.TensorProto(data_type=code, dims=shape)
    data = create_flat_view(value.data_ptr(), get_byte_size(tensor), _BYTE)
    if not _is_packed(code):
        return data.view(_DTYPES[code]).reshape(shape).copy()
    tensor.raw_data = data.tobytes()
    return onnx.numpy_helper.to_array(tensor).copy()
