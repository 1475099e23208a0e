"""Grouping the nodes of one body into the scopes that their names encode.

Every group is convex: no path leaves it and comes back. Collapsing thus creates no cycle, and a
scope that a model enters several times is drawn in as many parts.
"""

import heapq
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

import onnx

from ortlab.widgets.graph.collapsing import collapse_level, make_stack, order_depth_first
from ortlab.widgets.graph.tree import TreeNode, make_group

ScopePath = tuple[str, ...]
Paths = Mapping[TreeNode, ScopePath]
DeclaredPaths = Mapping[TreeNode, ScopePath | None]
Part = tuple[str | None, list[TreeNode]]

_MAX_DEPTH = 16
# A scope with at most this many nodes is not drawn: its name becomes their caption.
_MAX_CAPTION_NODES = 3
_MAX_TERMINALS = 8


def get_scope_path(node: onnx.NodeProto) -> ScopePath | None:
    """Return a node's enclosing scopes, outermost first, or None if it declares none."""
    name = node.name
    if isinstance(name, str) and "/" in name:
        return tuple(filter(None, name.rstrip("/").split("/")[:-1]))[:_MAX_DEPTH]
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # Such as ['', 'layers.0', 'layers.0.mlp', 'linear_3']: modules, then the node.
            modules = re.findall(r"'([^']*)'", str(entry.value))[:-1]
            steps = (b.removeprefix(f"{a}.") for a, b in itertools.pairwise(["", *modules]))
            return tuple(filter(None, steps))[:_MAX_DEPTH]
    return None


def sort_topologically(nodes: list[TreeNode]) -> list[TreeNode]:
    """Return `nodes` in topological order, and remove each edge that closes a cycle."""
    indices = {node: index for index, node in enumerate(nodes)}
    consumers: list[list[int]] = [[] for _ in nodes]
    for index, node in enumerate(nodes):
        for predecessor in node.predecessors:
            consumers[indices[predecessor]].append(index)
    # A depth-first search along the dataflow breaks each cycle at its back edge.
    ordered = [nodes[index] for index in order_depth_first(consumers, range(len(nodes)))[::-1]]
    indices = {node: index for index, node in enumerate(ordered)}
    for node in nodes:
        node.predecessors = [item for item in node.predecessors if indices[item] < indices[node]]
    return ordered


def build_top_level(nodes: list[TreeNode], paths: DeclaredPaths) -> list[TreeNode]:
    """Return the top level of the tree over `nodes`, which are in topological order."""
    return collapse_level(_build_level(nodes, _infer_missing_paths(nodes, paths), 0))


def group_terminals(terminals: list[TreeNode]) -> list[TreeNode]:
    """Stack graph inputs or outputs whose names differ only by a number, as in a KV cache."""
    if len(terminals) <= _MAX_TERMINALS:
        return terminals
    by_pattern = defaultdict(list)
    for terminal in terminals:
        by_pattern[re.sub(r"\d+", "*", terminal.name)].append(terminal)
    grouped = []
    for pattern, matches in by_pattern.items():
        grouped += [make_stack(matches, pattern)] if len(matches) > 2 else matches
    return grouped if len(grouped) <= 4 * _MAX_TERMINALS else [make_stack(grouped)]


def _infer_missing_paths(nodes: list[TreeNode], paths: DeclaredPaths) -> Paths:
    """Give each unscoped node the common prefix of its neighbors' paths."""
    inferred = {node: path or () for node, path in paths.items()}
    unscoped = [node for node in nodes if paths[node] is None]
    if len(unscoped) in (0, len(nodes)):
        return inferred
    upstream, downstream = dict(paths), dict(paths)
    for node in unscoped:
        known = [item for item in node.predecessors if upstream[item] is not None]
        upstream[node] = upstream[max(known, key=lambda item: item.position)] if known else None
    for node in reversed(nodes):
        for predecessor in node.predecessors:
            if paths[predecessor] is None and downstream[node] is not None:
                downstream[predecessor] = downstream[node]
    for node in unscoped:
        if (path := downstream[node]) is not None:
            pairs = zip(path if (other := upstream[node]) is None else other, path, strict=False)
            inferred[node] = tuple(a for a, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))
    return inferred


def _build_level(nodes: list[TreeNode], paths: Paths, depth: int) -> list[TreeNode]:
    keys = [path[depth] if depth < len(path := paths[node]) else None for node in nodes]
    items: list[TreeNode] = []
    groups: list[TreeNode] = []
    for key, part in _partition_nodes(nodes, keys):
        if key is None:
            items += part
            continue
        inner = _build_level(part, paths, depth + 1)
        visible = [item for item in inner if not item.is_shape_only]
        if len(visible) == 1 and visible[0].is_group:
            visible[0].name = f"{key}/{visible[0].name}"
            items += inner
        elif len(visible) <= _MAX_CAPTION_NODES and not any(item.is_group for item in visible):
            for node in inner:
                node.caption = f"{key}/{node.caption}".rstrip("/")
            items += inner
        else:
            groups.append(make_group("scope", key, collapse_level(inner)))
            items.append(groups[-1])
    totals, seen = Counter(scope.name for scope in groups), Counter[str]()
    for scope in groups:
        if totals[scope.name] > 1:
            seen[scope.name] += 1
            scope.note = f"part {seen[scope.name]} of {totals[scope.name]}"
    return items


def _partition_nodes(nodes: list[TreeNode], keys: list[str | None]) -> list[Part]:
    """Split `nodes` into convex runs of one key, in topological order."""
    runs = itertools.groupby(zip(keys, nodes, strict=True), lambda pair: pair[0])
    parts: list[Part] = [(key, [node for _, node in run]) for key, run in runs]
    named = [key for key, _ in parts if key is not None]
    return parts if len(named) == len(set(named)) else _schedule_partitions(nodes, keys)


def _schedule_partitions(nodes: list[TreeNode], keys: list[str | None]) -> list[Part]:
    """Schedule a complete scope if one is ready, or else the ready part of the earliest scope."""
    indices = {node: index for index, node in enumerate(nodes)}
    scope_ids = [index if key is None else key for index, key in enumerate(keys)]
    consumers: list[list[int]] = [[] for _ in nodes]
    in_degrees = [0] * len(nodes)
    external_in_degrees = Counter[int | str]()
    ready = defaultdict(list)
    for index, node in enumerate(nodes):
        for predecessor in node.predecessors:
            if (other := indices.get(predecessor)) is not None:
                consumers[other].append(index)
                in_degrees[index] += 1
                external_in_degrees[scope_ids[index]] += scope_ids[other] != scope_ids[index]
        if not in_degrees[index]:
            ready[scope_ids[index]].append(index)
    ready_scopes = [ready[scope_id][0] for scope_id in ready if not external_in_degrees[scope_id]]
    is_scheduled = [False] * len(nodes)
    parts: list[Part] = []

    def schedule_scope(first: int) -> None:
        scope_id, part = scope_ids[first], []
        while ready[scope_id]:
            index = heapq.heappop(ready[scope_id])
            is_scheduled[index] = True
            part.append(nodes[index])
            for consumer in consumers[index]:
                in_degrees[consumer] -= 1
                if not in_degrees[consumer]:
                    heapq.heappush(ready[scope_ids[consumer]], consumer)
                if scope_ids[consumer] != scope_id:
                    external_in_degrees[scope_ids[consumer]] -= 1
                    if not external_in_degrees[scope_ids[consumer]]:
                        heapq.heappush(ready_scopes, consumer)
        parts.append((keys[first], part))

    for earliest in range(len(nodes)):
        while not is_scheduled[earliest]:
            schedule_scope(heapq.heappop(ready_scopes) if ready_scopes else earliest)
    return parts
