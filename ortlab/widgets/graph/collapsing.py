"""Limiting the length of each tree level: repeated layers are stacked, long runs are chunked.

Items are always in topological order, so any contiguous run of them is convex.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ortlab.widgets.graph.tree import TreeNode, get_leaf_nodes, make_group

# A longer level is chunked. A shape computation counts as a fifth of an item.
_MAX_LEVEL_LENGTH = 120
_CHUNK_SIZE = 32
# In a level with scopes, a longer run of ungrouped nodes becomes a chunk.
_MAX_UNGROUPED_RUN = 12
# So does a shorter run that is at most this fraction of the level.
_MIN_MINOR_RUN = 4
_MINOR_RUN_FRACTION = 0.02
_MIN_LAYER_SIZE = 8
_MIN_REPEATS = 3
_MAX_FLAT_LENGTH = 60
_MIN_SHARED_CONSUMERS = 5
_ELLIPSIS = " … "


def collapse_level(items: list[TreeNode]) -> list[TreeNode]:
    if sum(item.is_group for item in items) < 2 and _get_weighted_length(items) <= _MAX_FLAT_LENGTH:
        return items
    items = _stack_repeats(_sort_by_locality(items), itertools.count(1))
    if sum(item.is_group for item in items) > 1:
        items = _group_ungrouped_runs(items)
    return _split_long_level(items)


def make_stack(items: Sequence[TreeNode], label: str = "") -> TreeNode:
    """Group structurally equal items."""
    while len(items) > _CHUNK_SIZE:
        starts = range(0, len(items), _CHUNK_SIZE)
        items = [make_stack(items[start : start + _CHUNK_SIZE]) for start in starts]
    if len(items) == 1:
        return items[0]
    stacked = make_group("stack", label or _format_range_label(items), items)
    stacked.repeats = sum(item.repeats for item in items)
    return stacked


def order_depth_first(predecessors: Sequence[Sequence[int]], starts: Iterable[int]) -> list[int]:
    """Return `starts` and their ancestors in post-order, visiting `predecessors` in order."""
    order = []
    is_visited = [False] * len(predecessors)
    pending = [~start for start in starts][::-1]
    while pending:
        index = pending.pop()
        if index >= 0:
            order.append(index)
        elif not is_visited[index := ~index]:
            is_visited[index] = True
            pending.append(index)
            pending += [~predecessor for predecessor in reversed(predecessors[index])]
    return order


def _get_predecessor_indices(items: Sequence[TreeNode]) -> list[list[int]]:
    contents = [get_leaf_nodes(item) for item in items]
    owners = {node: index for index, nodes in enumerate(contents) for node in nodes}
    sources = ([other for node in nodes for other in node.predecessors] for nodes in contents)
    return [
        [owners[node] for node in nodes if owners.get(node, index) != index]
        for index, nodes in enumerate(sources)
    ]


def _sort_by_locality(items: list[TreeNode]) -> list[TreeNode]:
    """Move each side branch directly before its consumer, whatever the order in the file."""
    predecessors = _get_predecessor_indices(items)
    heights: list[int] = []
    consumers = [0.0] * len(items)
    for item, sources in zip(items, predecessors, strict=True):
        sources.sort(key=heights.__getitem__, reverse=True)
        heights.append((heights[sources[0]] if sources else 0) + item.size)
        for predecessor in set(sources):
            consumers[predecessor] += 1 if item.size else 0.01
    # Items that every layer consumes go first, or they would become part of the first layer.
    shared = [index for index, count in enumerate(consumers) if count >= _MIN_SHARED_CONSUMERS]
    ends = [index for index, count in enumerate(consumers) if not count]
    return [items[index] for index in order_depth_first(predecessors, shared + ends)]


def _count_cut_edges(items: Sequence[TreeNode]) -> list[int]:
    """For the gap before each item, count the earlier items that are consumed after it."""
    predecessors = _get_predecessor_indices(items)
    last_consumers = {source: i for i, sources in enumerate(predecessors) for source in sources}
    changes = [0] * (len(items) + 1)
    for predecessor, index in last_consumers.items():
        changes[predecessor + 1] += 1
        changes[index + 1] -= 1
    return list(itertools.accumulate(changes))


def _stack_repeats(items: list[TreeNode], numbers: Iterator[int]) -> list[TreeNode]:
    """Keep the first layer of each run of equal layers expanded, and stack the others."""
    # Shape computations join the next item, since layers share them unevenly.
    visible = [index for index, item in enumerate(items) if not item.is_shape_only]
    if len(visible) <= _MAX_UNGROUPED_RUN and sum(item.is_group for item in items) < _MIN_REPEATS:
        return items
    period, runs = _find_repeats([items[index] for index in visible])
    if not runs:
        return items
    gaps = [0, *(index + 1 for index in visible)]
    cut_sizes = _count_cut_edges(items) if period > 1 else []
    result: list[TreeNode] = []
    consumed = 0
    for start, stop in runs:
        start = max(start, consumed)
        count, remainder = divmod(stop - start, period)
        if count < _MIN_REPEATS:
            continue
        if remainder:
            phases = range(start + remainder, start - 1, -1)
            start = min(phases, key=lambda phase: cut_sizes[gaps[phase + period]])
        result += _stack_repeats(items[gaps[consumed] : gaps[start]], numbers)
        consumed = start + count * period
        layers = [items[a:b] for a, b in itertools.pairwise(gaps[start : consumed + 1 : period])]
        is_one_scope = sum(item.is_group for item in layers[0]) == 1 and period <= _MIN_REPEATS
        expanded = layers if count == _MIN_REPEATS else layers[:1]
        for layer in expanded:
            result += layer if is_one_scope else [_make_layer(layer, numbers)]
        if others := [_make_layer(layer, numbers) for layer in layers[len(expanded) :]]:
            example = next(item for item in reversed(result) if item.is_group)
            result.append(make_stack(others))
            result[-1].note = f"each like {example.name}"
    return result + _stack_repeats(items[gaps[consumed] :], numbers)


def _find_repeats(items: Sequence[TreeNode]) -> tuple[int, list[tuple[int, int]]]:
    """Return the period whose repeats cover the most nodes, and its ranges in `items`."""
    totals = [0, *itertools.accumulate(item.size for item in items)]
    if totals[-1] < _MIN_REPEATS * _MIN_LAYER_SIZE:
        return 0, []
    numbers: dict[int, int] = {}
    sequence = [numbers.setdefault(item.signature, len(numbers)) for item in items]
    array = np.array(sequence)
    best: tuple[int, int, list[tuple[int, int]]] = (0, 0, [])
    for period in _list_candidate_periods(sequence):
        edges = np.flatnonzero(np.diff(array[period:] == array[:-period], prepend=0, append=0))
        runs = [
            (start, stop + period)
            for start, stop in edges.reshape(-1, 2).tolist()
            if stop - start >= (_MIN_REPEATS - 1) * period
            and totals[start + period] - totals[start] >= _MIN_LAYER_SIZE
        ]
        covered = sum(totals[b - (b - a) % period] - totals[a] for a, b in runs)
        if covered > best[0]:
            best = covered, period, runs
    return best[1:]


def _list_candidate_periods(sequence: list[int]) -> list[int]:
    """Return the most frequent distances between equal items, and between equal 8-grams."""
    periods: set[int] = set()
    for length in (1, 8):
        last: dict[tuple[int, ...], int] = {}
        distances = []
        shifted = (sequence[shift:] for shift in range(length))
        for index, ngram in enumerate(zip(*shifted, strict=False)):
            distances.append(index - last.get(ngram, index))
            last[ngram] = index
        periods.update(period for period, _ in Counter(filter(None, distances)).most_common(4))
    return sorted(periods)


def _make_layer(items: list[TreeNode], numbers: Iterator[int]) -> TreeNode:
    last = items[-1]
    if last.is_group and all(item.is_shape_only for item in items[:-1]):
        last.children = _split_long_level([*items[:-1], *last.children])
        return last
    has_scopes = any(item.is_group for item in items)
    label = _format_range_label(items) if has_scopes else f"block {next(numbers)}"
    return make_group("scope", label, collapse_level(items))


def _group_ungrouped_runs(items: list[TreeNode]) -> list[TreeNode]:
    result = []
    total = sum(item.size for item in items)
    for is_group, grouped in itertools.groupby(items, lambda item: item.is_group):
        run = list(grouped)
        visible = 0 if is_group else sum(not item.is_shape_only for item in run)
        is_minor = _MIN_MINOR_RUN <= visible <= _MINOR_RUN_FRACTION * total
        should_group = visible > _MAX_UNGROUPED_RUN or is_minor
        result += [_make_chunk(_split_long_level(run))] if should_group else run
    return result


def _split_long_level(items: list[TreeNode]) -> list[TreeNode]:
    """Split a long level into chunks, at the gaps that the fewest tensors cross."""
    while _get_weighted_length(items) > _MAX_LEVEL_LENGTH:
        cut_sizes = _count_cut_edges(items)
        step = int(_CHUNK_SIZE * len(items) / _get_weighted_length(items))
        cuts = [0]
        while len(items) - cuts[-1] > 2 * step:
            window = range(cuts[-1] + step, min(cuts[-1] + 2 * step, len(items) - step // 2))
            cuts.append(min(reversed(window), key=cut_sizes.__getitem__))
        items = [_make_chunk(items[a:b]) for a, b in itertools.pairwise([*cuts, len(items)])]
    return items


def _make_chunk(items: list[TreeNode]) -> TreeNode:
    return make_group("chunk", _format_range_label(items), items)


def _get_weighted_length(items: Sequence[TreeNode]) -> float:
    return len(items) - 0.8 * sum(item.is_shape_only for item in items)


def _format_range_label(items: Sequence[TreeNode]) -> str:
    """A label from the first and the last of the scopes among `items`, or else of the nodes."""
    labeled = [item for item in items if item.is_group]
    labeled = labeled or [item for item in items if not item.is_shape_only] or list(items)
    ends = labeled[0], labeled[-1]
    first, last = (str(item.proto.op_type) if item.kind == "node" else item.name for item in ends)
    label = first.split(_ELLIPSIS)[0] + _ELLIPSIS + last.split(_ELLIPSIS)[-1]
    return first if len(labeled) == 1 else label
