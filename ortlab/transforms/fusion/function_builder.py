"""Builds the function of a group that has a template, from the nodes that a pattern matched."""

import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ortlab.compiler import FUSED_DOMAIN
from ortlab.compiler.frontend.onnx.chain import Chain
from ortlab.compiler.frontend.onnx.fused_function import HASHED_ATTRIBUTE_TYPES
from ortlab.compiler.frontend.onnx.template import Template, TensorName
from ortlab.errors import UnsupportedOperationError
from ortlab.graph import op_schemas, weights
from ortlab.transforms.fusion.chains import ChainMatch
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex

_MAX_EMBEDDED_SIZE = 64


@dataclass(frozen=True)
class PatternMatch:
    template: Template
    function: onnx.FunctionProto  # Without its name and `doc_string`.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    indices: frozenset[int]  # The nodes that it makes dead.


# Takes a graph, a node's index, and the indices that other groups have claimed. It may raise
# `UnsupportedOperationError` instead of returning None, to give a reason for the report.
PatternMatcher = Callable[[SymbolicShapeIndex, int, Container[int]], PatternMatch | None]


class FunctionBuilder:
    """Inputs and nodes are added in the order of execution."""

    def __init__(self, graph: SymbolicShapeIndex) -> None:
        self._graph = graph
        self._inputs: dict[str, str] = {}  # From the function's names to the graph's.
        self._renames = {"": ""}  # From the graph's names to the function's.
        self._nodes: list[onnx.NodeProto] = []
        self._temporaries = (f"t{index}" for index in itertools.count())

    def add_input(self, name: str, tensor: str) -> TensorName:
        """Nodes that are copied later read `tensor` through the input `name`."""
        self._inputs[name], self._renames[tensor] = tensor, name
        return TensorName(name)

    def bind_tensor(self, tensor: str, name: str) -> None:
        """Declare that the function's tensor `name` equals the graph's `tensor`."""
        self._renames[tensor] = name

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> TensorName:
        """Add a node that the graph does not have. `inputs` are names in the function."""
        output = next(self._temporaries)
        self._nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return TensorName(output)

    def add_constant(self, array: Any) -> TensorName:
        return self.add_node("Constant", value=onnx.numpy_helper.from_array(np.asarray(array)))

    def copy_node(self, index: int) -> None:
        """Each input of the node must be known to this builder, or be a small constant."""
        node = self._graph.nodes[index]
        inputs = [self._get_operand(node, position) for position in range(len(node.input))]
        self._renames |= {name: next(self._temporaries) for name in node.output if name}
        outputs = [self._renames[name] for name in node.output]
        domain = op_schemas.get_node_domain(node)
        self._nodes.append(helper.make_node(node.op_type, inputs, outputs, domain=domain))
        for attribute in node.attribute:
            if attribute.type not in HASHED_ATTRIBUTE_TYPES or attribute.ref_attr_name:
                raise UnsupportedOperationError(f"{node.op_type} with `{attribute.name}`")
            if attribute.type == attribute.TENSOR:
                array = weights.read_weight(self._graph.source, attribute.t)
                attribute = helper.make_attribute(
                    attribute.name, onnx.numpy_helper.from_array(array)
                )
            self._nodes[-1].attribute.append(attribute)

    def _get_operand(self, node: onnx.NodeProto, position: int) -> str:
        name, graph = node.input[position], self._graph
        if node.op_type == "CastLike" and position == 1:
            dtype = helper.tensor_dtype_to_np_dtype(graph.get_element_code(name))
            return self.add_constant(np.zeros((), dtype))
        if name in self._renames:
            return self._renames[name]
        constant = graph.get_small_constant(name, _MAX_EMBEDDED_SIZE)
        if constant is None:
            raise UnsupportedOperationError(f"{node.op_type} with a computed parameter")
        return self.add_constant(constant)

    def add_chain(self, match: ChainMatch, role: str) -> Chain:
        """Copy a chain, whose source must be known. Its operands become inputs of their own."""
        source = TensorName(self._renames[match.source])
        for index, tensor in enumerate(match.operands):
            self.add_input(f"{role}{index}", tensor)
        for index in match.indices:
            self.copy_node(index)
        result = TensorName(self._renames[match.result])
        return Chain(source, result, tuple(match.operands.values()))

    def finish(self, template: Template, outputs: Sequence[str]) -> PatternMatch:
        """`outputs` are tensors of the graph, which copied nodes produce or that are bound."""
        graph, domains = self._graph, sorted({"", *(node.domain for node in self._nodes)})
        opsets = [helper.make_opsetid(domain, graph.opsets[domain]) for domain in domains]
        results = [self._renames[name] for name in outputs]
        function = helper.make_function(
            FUSED_DOMAIN, "", list(self._inputs), results, self._nodes, opsets
        )
        indices = _find_dead_nodes(graph, self._inputs, outputs)
        return PatternMatch(template, function, (*self._inputs.values(),), (*outputs,), indices)


def _find_dead_nodes(
    graph: SymbolicShapeIndex, inputs: Mapping[str, str], outputs: Sequence[str]
) -> frozenset[int]:
    """Return the nodes that are dead once another node computes `outputs` from `inputs`."""
    dead, live_names = frozenset(graph.producer[name] for name in outputs), set(inputs.values())
    pending = [other for index in dead for other in graph.get_predecessors(index)]
    while pending:
        index = pending.pop()
        names, is_consumed = graph.nodes[index].output, graph.is_consumed
        if index in dead or not live_names.isdisjoint(names):
            continue
        if not any(map(functools.partial(is_consumed, ignoring=dead), names)):
            dead |= {index}
            pending += graph.get_predecessors(index)
    return frozenset(index for index in dead if graph.nodes[index].op_type != "Constant")
