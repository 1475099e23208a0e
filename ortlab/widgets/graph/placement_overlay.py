"""A `Placement` in terms of one view model's items and tensors."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ortlab.widgets.graph.tree import Tensor, TreeNode
from ortlab.widgets.graph.view_model import GraphViewModel
from ortlab.widgets.placement import Copy, Placement


class CopyMarker(NamedTuple):
    """A copy is labeled on `item`, and colors the edges from each tensor to its consumers."""

    memcpy: Copy
    item: TreeNode
    edges: Mapping[Tensor, list[TreeNode]]


class PlacementOverlay:
    def __init__(self, placement: Placement, view_model: GraphViewModel) -> None:
        self.placement, self._view_model = placement, view_model
        nodes = view_model.hierarchy.nodes
        by_name = placement.optimized if view_model.is_optimized else placement.original
        self.providers = {nodes[name]: by_name[name] for name in by_name if name in nodes}
        self._producers = defaultdict[str, list[tuple[TreeNode, Tensor]]](list)
        self._consumers = defaultdict[Tensor, list[TreeNode]](list)
        for item in view_model.indices:
            for tensor in filter(None, item.outputs):
                self._producers[tensor.name].append((item, tensor))
            for tensor in filter(None, item.inputs):
                self._consumers[tensor].append(item)
        locate = self._locate_node if view_model.is_optimized else self._locate_producer
        self.markers = list(filter(None, map(locate, placement.copies)))

    def to_message(self) -> dict[str, Any]:
        """Return the overlay in the format of `extension/src/graph/placement.ts`."""
        indices, names = self._view_model.indices, self.placement.providers
        providers = bytearray(len(indices))
        for item, name in self.providers.items():
            providers[indices[item]] = 1 + names.index(name)
        copies = [
            {
                **{key: getattr(copy, key) for key in ("name", "tensor", "type", "seconds")},
                "direction": [copy.source, copy.target],
                "item": indices[item],
                "edges": [(tensor.index, [*map(indices.get, edges[tensor])]) for tensor in edges],
            }
            for copy, item, edges in self.markers
        ]
        return {"names": names, "providers": bytes(providers), "copies": copies}

    def _locate_node(self, copy: Copy) -> CopyMarker | None:
        if (item := self._view_model.hierarchy.nodes.get(copy.name)) is None:
            return None
        edges = {tensor: [item] for tensor in item.inputs if tensor}
        return CopyMarker(copy, item, edges | {t: self._consumers[t] for t in item.outputs if t})

    def _locate_producer(self, copy: Copy) -> CopyMarker | None:
        # Subgraphs may reuse a tensor name.
        candidates = self._producers[copy.tensor]
        if not candidates:  # The optimizer created this tensor, so mark an adjacent node.
            nodes = self._view_model.hierarchy.nodes
            neighbors = filter(None, map(nodes.get, (*copy.producers[::-1], *copy.consumers)))
            return next((CopyMarker(copy, item, {}) for item in neighbors), None)
        item, tensor = max(candidates, key=lambda pair: pair[0].name in copy.producers)
        consumers = [node for node in self._consumers[tensor] if node.name in copy.consumers]
        return CopyMarker(copy, item, {tensor: consumers})
