"""Finds the structural errors that prevent a model from loading."""

import graphlib
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import onnx

from ortlab.errors import ModelError
from ortlab.graph import dataflow_index, traversal
from ortlab.graph.message_formatting import describe_node, format_list

IssueKind = Literal["cycle", "dangling", "duplicate tensor", "duplicate node", "opset"]
Item = TypeVar("Item", bound=Hashable)

_MAX_LISTED = 6


@dataclass(frozen=True)
class ValidationIssue:
    """One structural error in a model."""

    kind: IssueKind
    message: str
    body: traversal.Body = field(repr=False, compare=False)
    nodes: tuple[int, ...] = ()
    """The indices in `body.node` of the nodes involved."""
    tensor: str | None = None

    def __str__(self) -> str:
        return self.message


def find_validation_issues(model: onnx.ModelProto) -> list[ValidationIssue]:
    """Find cycles (at most one per graph), dangling inputs and duplicate names in `model`."""
    issues = [*_find_recursion(model)]
    if not model.opset_import:
        message = "The model imports no opset: it is truncated, or was written without a header."
        issues.append(ValidationIssue("opset", message, model.graph))
    for body in (model.graph, *model.functions):
        issues += _validate_body(body, ChainMap())
    return issues


def validate_structure(model: onnx.ModelProto, action: str) -> None:
    """Raise `ModelError`, naming `action`, for any issue except duplicate node names."""
    for issue in find_validation_issues(model):
        if issue.kind != "duplicate node":
            raise ModelError(f"Cannot {action} the model. {issue}")


def _validate_body(body: traversal.Body, outer: ChainMap[str, None]) -> Iterator[ValidationIssue]:
    dataflow = dataflow_index.DataflowIndex(body.node, include_captures=False)
    nodes, producers = dataflow.nodes, dataflow.all_producers
    declared = dict.fromkeys(traversal.get_inputs_and_initializers(body))
    visible_names = outer.new_child(declared | dict.fromkeys(producers))
    yield from _find_duplicate_declarations(body)

    for name in visible_names.maps[0]:
        indices = producers.get(name, [])
        if len(indices) + (name in declared) > 1:
            definitions = [describe_node(nodes[index]) for index in indices]
            definitions += ["an input or initializer"] * (name in declared)
            listed = format_list(definitions, _MAX_LISTED)
            message = f"Tensor {name!r} is defined more than once: by {listed}."
            yield ValidationIssue("duplicate tensor", message, body, tuple(indices), name)

    for name, indices in dataflow_index.group_indices([node.name] for node in nodes).items():
        if name and len(indices) > 1:
            message = f"{len(indices)} nodes share the name {name!r}."
            yield ValidationIssue("duplicate node", message, body, tuple(indices))

    for node in nodes:
        for graph in traversal.get_subgraphs(node):
            yield from _validate_body(graph, visible_names)
    for name, indices in dataflow.consumers.items():
        if name not in producers and name not in visible_names:
            message = f"Nothing produces {name!r}, an input of {describe_node(nodes[indices[0]])}."
            yield ValidationIssue("dangling", message, body, tuple(indices), name)
    for name in traversal.get_output_names(body):
        if name not in visible_names:
            message = f"Nothing produces {name!r}, an output of {body.name!r}."
            yield ValidationIssue("dangling", message, body, (), name)

    # Only the first definition of a name constrains the order.
    first = {name: indices[0] for name, indices in producers.items() if name not in declared}
    consumed = enumerate(map(traversal.get_consumed_names, nodes))
    predecessors = {index: [first[n] for n in names if n in first] for index, names in consumed}
    is_sorted = all(other < index for index, others in predecessors.items() for other in others)
    if not is_sorted and (cycle := _find_cycle(predecessors)):
        members = format_list([describe_node(nodes[index]) for index in cycle], _MAX_LISTED)
        message = f"The graph has a cycle through {members}."
        yield ValidationIssue("cycle", message, body, tuple(cycle))


def _find_duplicate_declarations(body: traversal.Body) -> Iterator[ValidationIssue]:
    if isinstance(body, onnx.FunctionProto):
        return
    weights = [*body.initializer, *(tensor.values for tensor in body.sparse_initializer)]
    for role, values in (("inputs", body.input), ("initializers", weights)):
        for name, indices in dataflow_index.group_indices([value.name] for value in values).items():
            if len(indices) > 1:
                message = f"{len(indices)} {role} share the name {name!r}."
                yield ValidationIssue("duplicate tensor", message, body, (), name)


def _find_recursion(model: onnx.ModelProto) -> Iterator[ValidationIssue]:
    functions = {(item.domain, item.name, item.overload): item for item in model.functions}
    calls = {
        key: [(n.domain, n.op_type, n.overload) for n in traversal.walk_body_nodes(body)]
        for key, body in functions.items()
    }
    if cycle := _find_cycle(calls):
        members = format_list([repr(name) for _, name, _ in cycle], _MAX_LISTED)
        message = f"Functions call themselves: {members}."
        yield ValidationIssue("cycle", message, functions[cycle[0]])


def _find_cycle(predecessors: Mapping[Item, list[Item]]) -> list[Item]:
    try:
        graphlib.TopologicalSorter(predecessors).prepare()
    except graphlib.CycleError as error:
        return error.args[1][:-1]
    return []
