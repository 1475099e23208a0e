"""Reads weights, individually on demand or all at once."""

import os
from collections.abc import Container
from typing import Any

import numpy as np
import onnx

from ortlab.errors import ModelError
from ortlab.graph.external_data import ExternalDataLocator, FileRange, embed_tensor, is_external
from ortlab.graph.source import LoadedModel, read_model
from ortlab.graph.traversal import Weight, walk_tensors


def load(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Read a model file with all its weights.

    External data is read into the model, which may then exceed 2 GB. `ortlab.Session` runs such a
    model; to save it, use `onnx.save(..., save_as_external_data=True)`.

    Args:
        path: An `.onnx`, `.onnxtxt` or `.rten` file.

    Returns:
        The model, with no reference to external data.

    Raises:
        ModelError: The file or its external data is missing, damaged or in another format.

    Example:
        >>> import tempfile
        >>> model = onnx.parser.parse_model("g (float[n] x) => (float[n] y) { y = Relu(x) }")
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     onnx.save(model, f"{directory}/relu.onnx")
        ...     loaded = ortlab.load(f"{directory}/relu.onnx")
        >>> loaded.graph.node[0].op_type
        'Relu'
    """
    source = read_model(path)
    embed_weights(source)
    return source.proto


def read_weight(source: LoadedModel, tensor: Weight) -> np.ndarray[Any, Any]:
    """Read one tensor of `source`. Of external data, only that tensor's byte range is read."""
    if isinstance(tensor, onnx.SparseTensorProto):
        return _scatter_values(source, tensor)
    if is_external(tensor):
        data = ExternalDataLocator(source.directory).locate_tensor(tensor).read_bytes()
        tensor = onnx.TensorProto(
            name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data
        )
    return read_values(tensor)


def _scatter_values(source: LoadedModel, tensor: onnx.SparseTensorProto) -> np.ndarray[Any, Any]:
    nonzeros, shape = read_weight(source, tensor.values), tuple(tensor.dims)
    try:
        dense = np.full(shape, "" if nonzeros.dtype == object else 0, nonzeros.dtype)
        if nonzeros.size:
            indices = read_weight(source, tensor.indices)
            # Either linear indices, or a row of coordinates for each value.
            coordinates = indices.T if indices.ndim == 2 else np.unravel_index(indices, shape or 1)
            dense.reshape(-1)[np.ravel_multi_index(tuple(coordinates), shape or 1)] = nonzeros
    except (MemoryError, TypeError, ValueError) as error:
        raise ModelError(f"Cannot read sparse weight {tensor.values.name!r}: {error}.") from error
    return dense


def densify_weight(source: LoadedModel, tensor: Weight) -> onnx.TensorProto:
    """Convert a sparse `tensor` to a dense one. A dense one is returned without a copy."""
    if isinstance(tensor, onnx.TensorProto):
        return tensor
    return onnx.numpy_helper.from_array(read_weight(source, tensor), tensor.values.name)


def densify_initializers(source: LoadedModel, names: Container[str]) -> None:
    """Replace the main graph's sparse initializers in `names` with dense ones, in place."""
    graph = source.proto.graph
    for index in reversed(range(len(graph.sparse_initializer))):
        if graph.sparse_initializer[index].values.name in names:
            graph.initializer.append(densify_weight(source, graph.sparse_initializer[index]))
            del graph.sparse_initializer[index]


def get_weight_type(tensor: Weight) -> onnx.TypeProto:
    """Return the type of `tensor` as a node input, which is dense even if `tensor` is sparse."""
    values = tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor
    return onnx.helper.make_tensor_type_proto(values.data_type, tensor.dims)


def read_values(tensor: onnx.TensorProto) -> np.ndarray[Any, Any]:
    """Convert an embedded `tensor` to an array."""
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"Weight {tensor.name!r} is damaged: {error}.") from error


def locate_external_weights(source: LoadedModel) -> list[tuple[onnx.TensorProto, FileRange]]:
    """Pair each external tensor with its byte range, without reading it.

    Raises `ModelError` if a file is missing, truncated or outside the model's directory.
    """
    locator = ExternalDataLocator(source.directory)
    external = filter(is_external, walk_tensors(source.proto))
    return [(tensor, locator.locate_tensor(tensor)) for tensor in external]


def embed_weights(source: LoadedModel) -> None:
    """Read all external data into `source.proto`."""
    locations = locate_external_weights(source)
    try:
        for tensor, file_range in locations:
            embed_tensor(tensor, file_range)
    except MemoryError:
        byte_count = sum(file_range.length for _, file_range in locations)
        raise ModelError(
            f"The model's {byte_count:,} bytes of external weights do not fit in memory. "
            "Pass the model's path to Session, and `save_to` to replace or fuse."
        ) from None
