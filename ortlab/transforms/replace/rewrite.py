"""Inserts replacement nodes, and eliminates the code that they make dead."""

from collections import defaultdict

import onnx

from ortlab.graph import dataflow_index, op_schemas, traversal
from ortlab.graph.graph_index import GraphIndex
from ortlab.graph.names import NameGenerator
from ortlab.transforms.replace.replacement import Replacement


def apply_replacements(
    graph_indices: list[GraphIndex], replacements: list[Replacement], names: NameGenerator
) -> list[onnx.NodeProto]:
    """Edit the model in place. Return the replaced nodes that still have consumers."""
    by_graph = defaultdict(list)
    for replacement in replacements:
        by_graph[replacement.graph_index].append(replacement)
    orphans: set[str] = set()
    retained = []
    # Innermost first: rewriting a graph copies its subgraphs.
    for graph_index in reversed(graph_indices):
        retained += _rewrite_graph(graph_index, by_graph[graph_index], names, orphans)
    return retained


def _rewrite_graph(
    graph_index: GraphIndex, edits: list[Replacement], names: NameGenerator, orphans: set[str]
) -> list[onnx.NodeProto]:
    """Rewrite one graph. `orphans` accumulates tensors that lost a consumer, in subgraphs too."""
    graph = graph_index.graph
    replaced = {id(node) for replacement in edits for node in replacement.old_nodes}
    insertions: dict[int, list[onnx.NodeProto]] = defaultdict(list)
    for replacement in edits:
        insertions[max(replacement.old_indices)] += replacement.new_nodes
    new_outputs = {name for nodes in insertions.values() for node in nodes for name in node.output}

    nodes = []
    for position, node in enumerate(graph_index.nodes):
        for index, name in enumerate(node.output):
            if name and name in new_outputs:
                # The node stays live if another of its outputs has a consumer.
                node.output[index] = names.make_unique_name(f"{name}_unused")
        nodes += [node, *insertions.get(position, ())]

    live_names = set(traversal.get_output_names(graph))
    live_nodes, removed_names = [], set()
    for node in reversed(dataflow_index.sort_nodes(nodes)):
        is_constant = op_schemas.is_standard(node, "Constant", "Identity")
        is_removable = id(node) in replaced or (is_constant and not orphans.isdisjoint(node.output))
        if is_removable and live_names.isdisjoint(node.output):
            orphans.update(traversal.get_consumed_names(node))
            removed_names.update(node.output)
        else:
            live_names.update(traversal.get_consumed_names(node))
            live_nodes.append(node)

    if edits or removed_names:
        del graph.node[:]
        graph.node.extend(reversed(live_nodes))
    unused = orphans - live_names - {value.name for value in graph.input}
    removed_names |= unused.intersection(traversal.get_initializers(graph))
    traversal.remove_items(graph.initializer, lambda tensor: tensor.name in removed_names)
    traversal.remove_items(
        graph.sparse_initializer, lambda tensor: tensor.values.name in removed_names
    )
    traversal.remove_items(graph.value_info, lambda value: value.name in removed_names)
    return [node for node in reversed(live_nodes) if id(node) in replaced]
