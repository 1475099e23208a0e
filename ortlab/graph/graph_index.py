"""One graph of a model, with its producers, consumers, constants and tensor types."""

from collections import ChainMap
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
import onnx

from ortlab.graph import dataflow_index, op_schemas, traversal, type_inference, weights
from ortlab.graph.source import LoadedModel
from ortlab.graph.type_inference import SignatureLookup, TypeInference


class GraphIndex(dataflow_index.DataflowIndex):
    """The main graph or a subgraph. `nodes` is in topological order."""

    is_symbolic = False  # See `TypeInference`.

    def __init__(
        self,
        source: LoadedModel,
        graph: onnx.GraphProto,
        find_signature: SignatureLookup,
        parent: "GraphIndex | None" = None,
    ) -> None:
        super().__init__(dataflow_index.sort_nodes(graph.node))
        self.source, self.graph, self.parent = source, graph, parent
        self.opsets = op_schemas.get_opsets(source.proto)
        self._find_signature = find_signature
        self._declared_names = set(traversal.get_inputs_and_initializers(graph))
        self._initializers = traversal.get_constant_initializers(graph, source.proto.ir_version)
        self._densified: dict[str, onnx.TensorProto] = {}

    def walk_subgraphs(self) -> Iterator[Self]:
        """Yield this index and those of all nested subgraphs, in preorder."""
        yield self
        for node in self.nodes:
            for graph in traversal.get_subgraphs(node):
                child = type(self)(self.source, graph, self._find_signature, self)
                yield from child.walk_subgraphs()

    def is_consumed(self, name: str, ignoring: frozenset[int] = frozenset()) -> bool:
        """Whether `name` is a graph output, or has a consumer that is not in `ignoring`."""
        has_consumer = not ignoring.issuperset(self.consumers.get(name, ()))
        return has_consumer or name in traversal.get_output_names(self.graph)

    def has_tensor(self, name: str) -> bool:
        is_local = name in self.producer or name in self._declared_names
        return is_local or (self.parent is not None and self.parent.has_tensor(name))

    def get_constant_tensor(self, name: str) -> onnx.TensorProto | None:
        """Resolve `name` through Identity nodes to an initializer or a Constant node's value."""
        while name in self.producer:
            node = self.nodes[self.producer[name]]
            if op_schemas.is_standard(node, "Constant"):
                return self._densify_once(name, op_schemas.get_constant_tensor(node))
            if not op_schemas.is_standard(node, "Identity") or not node.input:
                return None
            name = node.input[0]
        if name in self._declared_names or self.parent is None:
            return self._densify_once(name, self._initializers.get(name))
        return self.parent.get_constant_tensor(name)

    def _densify_once(self, name: str, tensor: traversal.Weight | None) -> onnx.TensorProto | None:
        if not isinstance(tensor, onnx.SparseTensorProto):
            return tensor
        if name not in self._densified:
            self._densified[name] = weights.densify_weight(self.source, tensor)
        return self._densified[name]

    def get_constant(self, name: str) -> np.ndarray[Any, Any] | None:
        tensor = self.get_constant_tensor(name)
        return None if tensor is None else weights.read_weight(self.source, tensor)

    @cached_property
    def _inference(self) -> TypeInference:
        parent = self.parent._inference if self.parent else None
        inference = TypeInference(
            self.opsets, self.get_constant_tensor, self._find_signature, self.is_symbolic, parent
        )
        inference.infer_graph(self.graph, self.nodes)
        return inference

    @cached_property
    def types(self) -> ChainMap[str, onnx.TypeProto]:
        return self._inference.types

    def has_hinted_rank(self, name: str) -> bool:
        """Whether the rank of `name` may derive from an annotation that nothing validates."""
        return name in self.types and name in self._inference.hinted_names

    def get_rank(self, name: str) -> int | None:
        return type_inference.get_rank(self.types.get(name))

    def get_element_code(self, name: str) -> int:
        """Return the `TensorProto.DataType` of `name`, or 0 if it is unknown."""
        return self.types[name].tensor_type.elem_type if name in self.types else 0
