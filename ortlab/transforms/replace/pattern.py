"""The pattern that a `Region` defines, with a search order for its nodes."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import onnx

from ortlab.errors import ModelError
from ortlab.graph import op_schemas, traversal
from ortlab.graph.graph_index import GraphIndex
from ortlab.graph.message_formatting import describe_node, format_suggestion
from ortlab.transforms.node_attributes import get_attributes
from ortlab.transforms.region import Region

_MIRRORED_OPS = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual"}


@dataclass(frozen=True)
class CanonicalNode:
    """A normalized node: `a > b` becomes `b < a`, and constant axes become an attribute."""

    operator_key: tuple[str, str, str]
    inputs: list[str]
    attributes: dict[str, Any]

    @classmethod
    def from_node(cls, graph: GraphIndex, node: onnx.NodeProto, fold_axes: bool) -> "CanonicalNode":
        inputs = op_schemas.trim_absent(node.input)
        attributes = get_attributes(graph.source, node)
        if op_schemas.is_standard(node, *_MIRRORED_OPS):
            inputs.reverse()
        has_axes = fold_axes and _has_axes_input(node)
        if has_axes and (axes := graph.get_constant(inputs[1])) is not None:
            inputs, attributes["axes"] = inputs[:1], axes.ravel().tolist()
        return cls(get_operator_key(node), inputs, attributes)


def get_operator_key(node: onnx.NodeProto) -> tuple[str, str, str]:
    domain = op_schemas.get_node_domain(node)
    op_type = node.op_type if domain else _MIRRORED_OPS.get(node.op_type, node.op_type)
    return domain, op_type, node.overload


def _has_axes_input(node: onnx.NodeProto) -> bool:
    is_reduction = node.op_type.startswith("Reduce") and not op_schemas.get_node_domain(node)
    return is_reduction and len(op_schemas.trim_absent(node.input)) == 2


@dataclass(frozen=True)
class PatternStep:
    """A pattern node, and the tensor of an earlier step that it produces or consumes."""

    node: onnx.NodeProto
    canonical: CanonicalNode
    fold_axes: bool
    via_tensor: str
    is_producer: bool


class Pattern:
    """The nodes between a region's inputs and outputs."""

    def __init__(self, graphs: list[GraphIndex], region: Region) -> None:
        self.inputs, self.outputs = list(region.inputs), list(region.outputs)
        if not self.outputs:
            raise ModelError("The region has no outputs.")
        for names in (self.inputs, self.outputs):
            if len(set(names)) < len(names):
                raise ModelError(f"The region names a tensor twice in {names}.")
        self.graph_index = graph = _find_producing_graph(graphs, self.outputs[0])
        for name in self.outputs:
            if name not in graph.producer or name in self.inputs:
                raise ModelError(f"The region's output {name!r} is not produced by a node in it.")
        for name in self.inputs:
            if not graph.has_tensor(name):
                declared = traversal.get_inputs_and_initializers(graph.graph)
                hint = format_suggestion(name, [*declared, *graph.producer])
                raise ModelError(f"The model has no tensor {name!r} for the region to read.{hint}")

        self._nodes = self._collect_nodes()
        consumed = [name for _, node in sorted(self._nodes.items()) for name in node.inputs if name]
        self.positions = frozenset(self._nodes)
        produced = {name for position in self._nodes for name in graph.nodes[position].output}
        variables = produced.union(self.inputs)
        self.constants = [name for name in dict.fromkeys(consumed) if name not in variables]
        for name in self.inputs:
            if name not in consumed:
                raise ModelError(f"The region's outputs do not depend on its input {name!r}.")
        self.steps = self._plan_search()

    def _should_fold_axes(self, node: onnx.NodeProto) -> bool:
        if not _has_axes_input(node) or node.input[1] in self.inputs:
            return False
        return self.graph_index.get_constant_tensor(node.input[1]) is not None

    def _collect_nodes(self) -> dict[int, CanonicalNode]:
        graph, nodes = self.graph_index, {}
        pending = [graph.producer[name] for name in self.outputs]
        while pending:
            if (position := pending.pop()) in nodes:
                continue
            node = graph.nodes[position]
            if any(traversal.get_subgraphs(node)):
                raise ModelError(f"A region cannot contain control flow: {describe_node(node)}.")
            nodes[position] = CanonicalNode.from_node(graph, node, self._should_fold_axes(node))
            for name in nodes[position].inputs:
                if not name or name in self.inputs or graph.get_constant_tensor(name) is not None:
                    continue
                if name not in graph.producer:
                    raise ModelError(
                        f"The region is not closed: from its outputs, {name!r} is reached without "
                        f"passing one of its inputs, {self.inputs}. Add the input that is missing."
                    )
                pending.append(graph.producer[name])
        return nodes

    def _plan_search(self) -> list[PatternStep]:
        """Order the nodes with producers first: a tensor has one producer, but many consumers."""
        graph, constants = self.graph_index, set(self.constants)
        steps: dict[int, PatternStep] = {}
        pending = deque([(graph.producer[self.outputs[0]], self.outputs[0], True)])
        visited: set[str] = set()
        while pending:
            position, via_tensor, is_producer = pending.popleft()
            if position in steps or position not in self._nodes:
                continue
            node, canonical = graph.nodes[position], self._nodes[position]
            fold_axes = self._should_fold_axes(node)
            steps[position] = PatternStep(node, canonical, fold_axes, via_tensor, is_producer)
            for name in (*canonical.inputs, *node.output):
                if name and name not in constants and name not in visited:
                    visited.add(name)
                    if name in graph.producer and name not in self.inputs:
                        pending.appendleft((graph.producer[name], name, True))
                    pending += [(index, name, False) for index in graph.consumers.get(name, ())]
        if len(steps) < len(self._nodes):
            raise ModelError("The region is not connected. Replace each component separately.")
        return list(steps.values())


def _find_producing_graph(graphs: list[GraphIndex], output: str) -> GraphIndex:
    for graph in graphs:
        if output in graph.producer:
            return graph
    message = f"No node of the model makes {output!r}, the region's output."
    if any(node.name == output for graph in graphs for node in graph.nodes):
        message += " That is the name of a node; a region is given by tensors."
    else:
        message += format_suggestion(output, (name for graph in graphs for name in graph.producer))
    raise ModelError(message)
