"""The producer and consumer index of a node list."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import onnx

from ortlab.graph import topological_sort, traversal


class DataflowIndex:
    """Maps tensor names to indices in `nodes`, which may be unsorted or structurally invalid.

    With `include_captures`, a node also consumes the outer-scope tensors that its subgraphs read.
    """

    def __init__(self, nodes: Iterable[onnx.NodeProto], *, include_captures: bool = True) -> None:
        self.nodes = list(nodes)
        self._include_captures = include_captures

    @cached_property
    def all_producers(self) -> dict[str, list[int]]:
        """The producers of each tensor. A valid graph has one per tensor."""
        return group_indices(filter(None, node.output) for node in self.nodes)

    @cached_property
    def producer(self) -> dict[str, int]:
        """The last producer of each tensor."""
        return {name: indices[-1] for name, indices in self.all_producers.items()}

    @cached_property
    def consumed_names(self) -> list[list[str]]:
        """The distinct tensors that each node reads."""
        if self._include_captures:
            return [list(dict.fromkeys(traversal.get_consumed_names(node))) for node in self.nodes]
        return [list(dict.fromkeys(filter(None, node.input))) for node in self.nodes]

    @cached_property
    def consumers(self) -> dict[str, list[int]]:
        """The consumers of each tensor that has any."""
        return group_indices(self.consumed_names)

    def get_predecessors(self, index: int) -> list[int]:
        return [self.producer[name] for name in self.consumed_names[index] if name in self.producer]

    def get_successors(self, index: int) -> list[int]:
        outputs = self.nodes[index].output
        return [consumer for name in outputs for consumer in self.consumers.get(name, ())]

    def collect_ancestors(self, roots: Iterable[int], visited: set[int] | None = None) -> list[int]:
        """Topologically sort `roots` and their ancestors. Skips and updates `visited`."""
        return topological_sort.sort_topologically(roots, self.get_predecessors, visited)


def sort_nodes(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Sort acyclic `nodes` topologically, and otherwise preserve their order."""
    dataflow = DataflowIndex(nodes)
    order = dataflow.collect_ancestors(range(len(dataflow.nodes)))
    return [dataflow.nodes[index] for index in order]


def group_indices(name_lists: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    """Map each name to the indices of the lists that contain it."""
    indices = defaultdict(list)
    for index, names in enumerate(name_lists):
        for name in names:
            indices[name].append(index)
    return dict(indices)
