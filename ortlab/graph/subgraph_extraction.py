"""Extracts nodes of a model as a runnable model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TypeProto, ValueInfoProto

from ortlab.graph.dataflow_index import DataflowIndex
from ortlab.graph.source import LoadedModel, create_empty_model
from ortlab.graph.traversal import is_foldable


class SubgraphExtractor(DataflowIndex):
    """Extracts nodes, given by index, from the main graph of `source`.

    An extracted model includes its initializers and the constant-foldable nodes that it depends
    on, so constants stay constant. Initializers in `feed_names` count as inputs.
    """

    def __init__(self, source: LoadedModel, feed_names: Iterable[str] = ()) -> None:
        graph = source.proto.graph
        super().__init__(graph.node)
        self.source = source
        self._dense = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self._annotations = {value.name: value for value in (*graph.value_info, *graph.output)}
        self.constants = {*self._dense, *self._sparse}.difference(feed_names)
        self.order = self.collect_ancestors(range(len(self.nodes)))
        for index in self.order:
            node = self.nodes[index]
            if is_foldable(node) and self.constants.issuperset(self.consumed_names[index]):
                self.constants.update(filter(None, node.output))

    def _get_consumed_names(self, indices: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(name for index in indices for name in self.consumed_names[index]))

    def get_input_names(self, indices: Sequence[int]) -> list[str]:
        """Return the tensors that a model of the nodes at `indices` needs as feeds."""
        outputs = {name for index in indices for name in self.nodes[index].output}
        consumed = self._get_consumed_names(indices)
        return [name for name in consumed if name not in outputs and name not in self.constants]

    def extract_model(self, indices: Sequence[int], inputs: Mapping[str, TypeProto]) -> LoadedModel:
        """Build a model that takes `inputs` and returns all outputs of the nodes at `indices`."""
        constant_nodes = self.collect_ancestors(
            self.producer[name]
            for name in self._get_consumed_names(indices)
            if name in self.constants and name in self.producer
        )
        selected = list(dict.fromkeys([*constant_nodes, *indices]))
        names = [name for name in self._get_consumed_names(selected) if name not in inputs]
        model = create_empty_model(self.source.proto)
        graph = model.graph
        graph.name = self.source.proto.graph.name
        graph.node.extend(self.nodes[index] for index in selected)
        graph.initializer.extend(self._dense[name] for name in names if name in self._dense)
        graph.sparse_initializer.extend(self._sparse[n] for n in names if n in self._sparse)
        graph.input.extend(ValueInfoProto(name=name, type=inputs[name]) for name in inputs)
        # The output type of some custom ops is known only from the model's annotations.
        for name in (name for index in indices for name in self.nodes[index].output if name):
            graph.output.append(self._annotations.get(name) or ValueInfoProto(name=name))
        return LoadedModel(model, self.source.directory)


def make_type_proto(value: Any) -> TypeProto:
    """Return the element type and shape of the array `value`."""
    array = np.asarray(value)
    dtype = np.dtype(object) if array.dtype.kind in "SUT" else array.dtype.newbyteorder("=")
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return onnx.helper.make_tensor_type_proto(code, array.shape)
