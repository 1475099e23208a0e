"""Ranks a profile's nodes, op types and fusable chains by the time that could be saved."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ortlab.profiling.profile import NodeTime, Profile
from ortlab.profiling.roofline.estimates import Estimate, compute_giga_rate
from ortlab.transforms.fusion import cost_attribution
from ortlab.transforms.fusion.groups import find_candidates, find_groups
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex

_MAX_LABEL_OP_TYPES = 6


class HeadroomRow(NamedTuple):
    """`instance_count` is the number of nodes of an op type, or of repetitions of a chain.

    `nodes` are all the nodes that ran, and `sources` names the original nodes of one instance.
    """

    kind: Literal["node", "op type", "chain"]
    label: str
    instance_count: int
    nodes: tuple[NodeTime, ...]
    sources: tuple[str, ...]
    estimate: Estimate

    @property
    def seconds(self) -> float:
        return sum(node.seconds for node in self.nodes)


def rank_headroom(profile: Profile) -> list[HeadroomRow]:
    """The most headroom first, and then the rows that have no limit, slowest first."""
    node_rows = [
        HeadroomRow("node", node.name, 1, (node,), node.sources, _get_estimate(node))
        for node in profile.nodes
    ]
    op_types: dict[object, list[HeadroomRow]] = defaultdict(list)
    for row in node_rows:
        op_type = row.nodes[0].op_type
        op_types[op_type, row.estimate.cost_note].append(
            row._replace(kind="op type", label=op_type)
        )
    chains: dict[object, list[HeadroomRow]] = defaultdict(list)
    for row in _find_chains(profile):
        chains[tuple(node.op_type for node in row.nodes)].append(row)
    rows = [*map(_merge_rows, chains.values()), *node_rows, *map(_merge_rows, op_types.values())]
    return sorted(rows, key=_get_sort_key)


def omit_duplicates(rows: Iterable[HeadroomRow]) -> list[HeadroomRow]:
    """An op type with one node repeats that node's row."""
    return [row for row in rows if row.kind != "op type" or row.instance_count > 1]


def _get_sort_key(row: HeadroomRow) -> tuple[float, float]:
    headroom = row.estimate.headroom_seconds
    return math.inf if headroom is None else -headroom, -row.seconds


def _get_estimate(node: NodeTime) -> Estimate:
    return Estimate(*(getattr(node, field) for field in Estimate._fields))


def _find_chains(profile: Profile) -> Iterator[HeadroomRow]:
    """The groups that `fuse` would consider, if ONNX Runtime runs them as several nodes."""
    runner = profile.runner
    optimized_nodes = cost_attribution.get_optimized_nodes(runner)
    excluded = cost_attribution.find_runtime_optimized_nodes(runner, optimized_nodes)
    by_source: dict[str, list[NodeTime]] = defaultdict(list)
    for node in profile.nodes:
        for source in node.sources:
            by_source[source].append(node)
    for graph in SymbolicShapeIndex.from_model(runner.source):
        for group in find_groups(graph, find_candidates(graph, excluded)[0]):
            names = tuple(group.names)
            members = {node.name: node for name in names for node in by_source[name]}
            # ONNX Runtime may have fused a node of the group with one outside it.
            nodes = tuple(node for node in members.values() if {*node.sources} <= {*names})
            if len(nodes) > 1 and all(node.limit_seconds is not None for node in nodes):
                seconds, calls = sum(node.seconds for node in nodes), nodes[0].calls
                estimate = profile.roofline.estimate_fusion([n.name for n in nodes], seconds, calls)
                yield HeadroomRow("chain", _format_chain(nodes), 1, nodes, names, estimate)


def _format_chain(nodes: Sequence[NodeTime]) -> str:
    op_types = [node.op_type for node in nodes]
    if len(op_types) > _MAX_LABEL_OP_TYPES:
        omitted_count = len(op_types) - _MAX_LABEL_OP_TYPES + 1
        op_types[_MAX_LABEL_OP_TYPES - 2 : -1] = [f"{omitted_count} more"]
    return " + ".join(op_types)


def _merge_rows(rows: Sequence[HeadroomRow]) -> HeadroomRow:
    """Sum instances that have the same `cost_note`. The one with most headroom is the example."""
    example, nodes = min(rows, key=_get_sort_key), tuple(n for row in rows for n in row.nodes)
    seconds, totals = sum(node.seconds for node in nodes), dict[str, Any]()
    for field in ("flops", "bytes", "limit_seconds", "headroom_seconds"):
        values = [getattr(row.estimate, field) for row in rows]
        totals[field] = None if None in values else sum(values)
    slowest = max(rows, key=lambda row: row.estimate.limit_seconds or 0.0)
    estimate = slowest.estimate._replace(
        gflops_per_second=compute_giga_rate(totals["flops"], seconds),
        gigabytes_per_second=compute_giga_rate(totals["bytes"], seconds),
        **totals,
    )
    return example._replace(instance_count=len(rows), nodes=nodes, estimate=estimate)
