"""Diffs the optimized graphs with and without fusion, and attributes each change to a group."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ortlab.compiler.frontend.onnx.onnx_lowering import OPERATORS
from ortlab.engine import Runner
from ortlab.graph.traversal import walk_body_nodes, walk_nodes
from ortlab.profiling.node_provenance import find_source_nodes
from ortlab.transforms.fusion.serialization import Fusion

Times = dict[str, float]  # Seconds, by node name in the optimized graph.

_NCHWC_DOMAIN = "com.microsoft.nchwc"
# The optimizer moves these past other nodes, so they appear among those nodes' sources.
_REORDERED_OPS = frozenset({"Constant", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


@dataclass(frozen=True)
class OptimizedNode:
    """A node of ONNX Runtime's optimized graph, with the names of its source nodes."""

    name: str
    op_type: str
    sources: tuple[str, ...]
    is_blocked: bool  # Whether it reads tensors in the NCHWc layout.


def get_optimized_nodes(runner: Runner) -> list[OptimizedNode]:
    optimized = runner.get_optimized_model()
    sources, blocked, nodes = find_source_nodes(runner.source.proto, optimized), set[str](), []
    for node in walk_body_nodes(optimized.graph):
        is_blocked = not blocked.isdisjoint(node.input)
        if (is_blocked or node.domain == _NCHWC_DOMAIN) and node.op_type != "ReorderOutput":
            blocked.update(node.output)
        nodes.append(OptimizedNode(node.name, node.op_type, sources[node.name], is_blocked))
    return nodes


def find_runtime_optimized_nodes(runner: Runner, nodes: Iterable[OptimizedNode]) -> dict[str, str]:
    """Map each node that ONNX Runtime fuses, or runs in NCHWc layout, to a description of that."""
    op_types = {node.name: node.op_type for node in walk_nodes(runner.source.proto)}
    reasons: dict[str, str] = {}
    for node in nodes:
        fusable = [name for name in node.sources if op_types[name] in OPERATORS]
        other_types = {op_types[name] for name in node.sources if name not in fusable}
        if other_types - _REORDERED_OPS:
            reasons |= dict.fromkeys(fusable, f"ONNX Runtime folds it into {node.op_type}")
        elif node.is_blocked:
            reason = "ONNX Runtime runs it in a convolution's blocked layout"
            reasons |= dict.fromkeys(fusable, reason)
    return reasons


@dataclass
class CostDelta:
    """The optimized nodes removed and added by one group, each with that group's share."""

    before: dict[OptimizedNode, float] = field(default_factory=dict)
    after: dict[OptimizedNode, float] = field(default_factory=dict)

    def get_seconds(self, before: Times, after: Times) -> tuple[float, float]:
        old = sum(before.get(node.name, 0.0) * share for node, share in self.before.items())
        return old, sum(after.get(node.name, 0.0) * share for node, share in self.after.items())

    def get_added_op_types(self) -> list[str]:
        """Return the op types whose node count increased."""
        old, new = (Counter(node.op_type for node in nodes) for nodes in (self.before, self.after))
        return sorted(new - old)


def attribute_costs(
    fusions: Sequence[Fusion], before: Sequence[OptimizedNode], after: Sequence[OptimizedNode]
) -> dict[Fusion | None, CostDelta]:
    """A lost fusion or a layout conversion is attributed to adjacent groups, or else to None."""
    owners: dict[str, Fusion] = {}
    adjacent: dict[str, set[Fusion]] = defaultdict(set)
    for fusion in fusions:
        graph, inputs, outputs = fusion.graph_index, fusion.node.input, fusion.node.output
        owners |= dict.fromkeys((*fusion.names, fusion.node.name), fusion)
        neighbors = [graph.producer[name] for name in inputs if name in graph.producer]
        neighbors += [index for name in outputs for index in graph.consumers.get(name, ())]
        for index in neighbors:
            adjacent[graph.nodes[index].name].add(fusion)

    deltas: dict[Fusion | None, CostDelta] = {fusion: CostDelta() for fusion in (*fusions, None)}
    for nodes, other_nodes, is_new in ((before, after, False), (after, before, True)):
        unchanged = Counter((node.op_type, node.sources) for node in other_nodes)
        for node in nodes:
            unchanged[node.op_type, node.sources] -= 1
            if unchanged[node.op_type, node.sources] >= 0:
                continue
            causes: set[Fusion | None] = {owners[name] for name in node.sources if name in owners}
            causes = causes or {fusion for name in node.sources for fusion in adjacent[name]}
            for cause in causes or [None]:
                shares = deltas[cause].after if is_new else deltas[cause].before
                shares[node] = 1 / max(len(causes), 1)
    return deltas
