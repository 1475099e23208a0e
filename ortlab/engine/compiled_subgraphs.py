"""The graph that runs under a provider that compiles subgraphs, which ONNX Runtime cannot save."""

from collections.abc import Mapping

import onnx
from onnxruntime import InferenceSession

from ortlab.binding.devices import DEVICES
from ortlab.graph.dataflow_index import DataflowIndex
from ortlab.graph.topological_sort import sort_topologically
from ortlab.graph.traversal import Body, get_consumed_names, get_output_names, walk_graphs

OP_TYPE = "CompiledSubgraph"
SAVE_ERROR = "contains compiled nodes"
RECORD_ASSIGNMENT = {"session.record_ep_graph_assignment_info": "1"}
# These run each node with its own kernel.
KERNEL_PROVIDERS = frozenset(device.execution_provider for device in DEVICES)


def format_node_name(provider: str, index: int | str) -> str:
    """Unlike the name that the provider generates, this is the same in every session."""
    return f"{provider.removesuffix('ExecutionProvider')}_subgraph_{index}"


def get_compiled_subgraphs(session: InferenceSession) -> dict[str, set[str]]:
    """The node names of each compiled subgraph. `session` must have `RECORD_ASSIGNMENT`."""
    assignments = session.get_provider_graph_assignment_info()
    subgraphs = (subgraph for subgraph in assignments if subgraph.ep_name not in KERNEL_PROVIDERS)
    return {
        format_node_name(subgraph.ep_name, index): {node.name for node in subgraph.get_nodes()}
        for index, subgraph in enumerate(subgraphs)
    }


def collapse_subgraphs(proto: onnx.ModelProto, subgraphs: Mapping[str, set[str]]) -> None:
    """Replace the nodes of each of `subgraphs` with one node."""
    owners = {member: name for name, members in subgraphs.items() for member in members}
    for graph in reversed(list(walk_graphs(proto.graph))):  # A replaced node is a copy.
        _collapse_graph(graph, owners)


def _collapse_graph(graph: Body, owners: Mapping[str, str]) -> None:
    groups: dict[str | None, list[onnx.NodeProto]] = {}
    consumers: dict[str, set[str | None]] = {name: {None} for name in get_output_names(graph)}
    for node in graph.node:
        groups.setdefault(owners.get(node.name), []).append(node)
        for tensor in get_consumed_names(node):
            consumers.setdefault(tensor, set()).add(owners.get(node.name))
    nodes = groups.pop(None, [])
    for name, members in groups.items():
        produced = dict.fromkeys(tensor for node in members for tensor in node.output)
        consumed = dict.fromkeys(tensor for node in members for tensor in get_consumed_names(node))
        inputs = [tensor for tensor in consumed if tensor not in produced]
        outputs = [tensor for tensor in produced if consumers.get(tensor, set()) - {name}]
        nodes.append(onnx.helper.make_node(OP_TYPE, inputs, outputs, name))
    order = sort_topologically(range(len(nodes)), DataflowIndex(nodes).get_predecessors)
    ordered = onnx.GraphProto(node=[nodes[index] for index in order])
    graph.ClearField("node")
    graph.node.extend(ordered.node)
