"""Symbolic tensor shapes, from which fusion proves that sizes are equal.

Annotated ranks and dimension names are hints, which a fused op validates on each call.
"""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np
import onnx

from ortlab.graph import op_schemas, traversal, type_inference
from ortlab.graph.graph_index import GraphIndex
from ortlab.graph.source import LoadedModel
from ortlab.graph.symbolic_sizes import Extent, get_factors
from ortlab.transforms.node_attributes import find_signature

Array = np.ndarray[Any, Any]
Extents = tuple[Extent, ...]


class SymbolicShapeIndex(GraphIndex):
    is_symbolic = True
    _variable_names: frozenset[str] = frozenset()

    @classmethod
    def from_model(cls, source: LoadedModel) -> list[Self]:
        """Index the main graph and its nested subgraphs, in preorder."""
        return list(cls(source, source.proto.graph, find_signature).walk_subgraphs())

    @cached_property
    def _extents(self) -> dict[str, Extents | None]:
        return {}

    def with_variable_tensors(self, names: Iterable[str]) -> Self:
        """Return a copy of this index in which `names` are not constants."""
        self.types  # noqa: B018  Fills the cache, which the copy then shares.
        result = copy.copy(self)
        result._variable_names = frozenset(names)
        return result

    def get_constant_tensor(self, name: str) -> onnx.TensorProto | None:
        return None if name in self._variable_names else super().get_constant_tensor(name)

    def get_extents(self, name: str) -> Extents | None:
        """Return the symbolic shape of `name`, or None if its rank is unknown."""
        if name not in self._extents:
            self._extents[name] = type_inference.get_extents(self.types.get(name))
        return self._extents[name]

    def get_small_constant(self, name: str, max_size: int = 64) -> Array | None:
        tensor = self.get_constant_tensor(name)
        return self.get_constant(name) if tensor and math.prod(tensor.dims) <= max_size else None

    def is_foldable(self, name: str) -> bool:
        """Whether `name` is a constant once ONNX Runtime has folded constants."""
        return name in self._folded_names or self.get_constant_tensor(name) is not None

    @cached_property
    def _folded_names(self) -> set[str]:
        names: set[str] = set()
        for node, inputs in zip(self.nodes, self.consumed_names, strict=True):
            variables = (name for name in inputs if name not in names)
            # ONNX Runtime keeps these, so that quantized operators can absorb them.
            is_kept = node.op_type == "DequantizeLinear" or not traversal.is_foldable(node)
            if not is_kept and all(map(self.get_constant_tensor, variables)):
                names.update(node.output)
        return names

    def get_producer(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        """Return the node that produces `name`, if it is a standard one of `op_types`."""
        node = self.nodes[self.producer[name]] if name in self.producer else None
        return node if node and op_schemas.is_standard(node, *op_types) else None

    def get_sole_consumer(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        """Return the only user of `name`. With `op_types`, it must be a standard one of them."""
        indices = self.consumers.get(name, ())
        if not indices or self.is_consumed(name, frozenset(indices[:1])):
            return None
        node = self.nodes[indices[0]]
        return node if not op_types or op_schemas.is_standard(node, *op_types) else None

    def get_hinted_extents(self, name: str) -> set[Extent]:
        """Return the symbols of `name` that several input axes declare, and so may differ."""
        factors = (get_factors(extent)[1] for extent in self.get_extents(name) or ())
        return self._repeated_dim_names.intersection(itertools.chain(*factors))

    @cached_property
    def _repeated_dim_names(self) -> set[Extent]:
        shapes = (value.type.tensor_type.shape for value in self.source.proto.graph.input)
        counts = Counter(dim.dim_param for shape in shapes for dim in shape.dim)
        return {name for name, count in counts.items() if count > 1}
