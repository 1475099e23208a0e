"""Forwards attribute values from a node or a region to the op that replaces it."""

import difflib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ortlab.errors import SignatureError
from ortlab.graph import describe_node, op_schemas
from ortlab.graph.graph_index import GraphIndex
from ortlab.schema.attributes import REQUIRED, Attribute
from ortlab.schema.signature import TensorParameter
from ortlab.transforms.node_attributes import are_values_equal, format_value, get_standard_schema
from ortlab.transforms.replace.pattern import CanonicalNode, Pattern
from ortlab.transforms.replace.replacement import ReplaceContext

_Names = Sequence[str]

AXIS_NAMES = ("axis", "axes")
# The implied value per axis of these attributes. Their schemas have no default, as ranks vary.
_IDENTITY_VALUES = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}
# After one of these, an axis index no longer refers to that axis of the region's input.
_AXIS_CHANGING_OPS = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Einsum", "Shape")


@dataclass(frozen=True)
class _NodeValue:
    """One node's value of an attribute; None if it is omitted and has no fixed default."""

    node: onnx.NodeProto
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{describe_node(self.node)} has {self.name}={format_value(self.value)}"


class AttributeForwarder:
    """Computes the attributes for each match. An override of None keeps the op's default."""

    def __init__(self, pattern: Pattern, context: ReplaceContext) -> None:
        signature, overrides = context.definition.signature, context.overrides
        self._pattern, self._overrides = pattern, overrides
        self._declared_names = {attribute.name for attribute in signature.attributes}
        self._forwarded = [item for item in signature.attributes if item.name not in overrides]
        nodes = (step.node for step in pattern.steps)
        self._changes_axes = any(op_schemas.is_standard(n, *_AXIS_CHANGING_OPS) for n in nodes)
        # A match may differ in `free_names`. Others, such as axis, must fit the other nodes.
        is_single = len(pattern.steps) == 1
        self.free_names = {a.name for a in self._forwarded if a.kind == "float" or is_single}

    def get_attributes(
        self, graph: GraphIndex, nodes: Sequence[onnx.NodeProto], inputs: _Names
    ) -> dict[str, Any]:
        """`nodes` are in the order of the pattern's steps, and `inputs` are the op's."""
        attributes = {name: value for name, value in self._overrides.items() if value is not None}
        node_values = list(self._read_values(graph, nodes, inputs))
        for attribute in self._forwarded:
            candidates = [entry for entry in node_values if entry.name == attribute.name]
            if not candidates:
                self._reject_similar_names(attribute, node_values)
            elif (value := self._select_value(graph, attribute, candidates, inputs)) is not None:
                attributes[attribute.name] = value
        return attributes

    def _read_values(
        self, graph: GraphIndex, nodes: Sequence[onnx.NodeProto], inputs: _Names
    ) -> Iterator[_NodeValue]:
        for step, node in zip(self._pattern.steps, nodes, strict=True):
            canonical = CanonicalNode.from_node(graph, node, step.fold_axes)
            yield from (_NodeValue(node, *item) for item in canonical.attributes.items())
            # Later opsets turn attributes into inputs of the same name, such as `min` of Clip.
            domain, opset = op_schemas.get_node_domain(node), graph.opsets.get("", 1)
            schema = None if domain else get_standard_schema("", node.op_type, opset)
            parameters = schema.inputs[1:] if schema else []
            for parameter, tensor in zip(parameters, canonical.inputs[1:], strict=False):
                is_attribute = parameter.name in self._declared_names and tensor not in inputs
                if is_attribute and (value := graph.get_constant(tensor)) is not None:
                    yield _NodeValue(node, parameter.name, value)

    def _select_value(
        self, graph: GraphIndex, attribute: Attribute, candidates: list[_NodeValue], inputs: _Names
    ) -> Any:
        name, first = attribute.name, candidates[0]
        advice = f"Pass {name}= to replace, or {name}=None for the op's default"
        values = [_coerce_value(attribute, candidate) for candidate in candidates]
        comparable = values
        if name in AXIS_NAMES:
            rank = graph.get_rank(inputs[0]) if inputs else None
            comparable = [_normalize_axes(value, rank) for value in values]
            for candidate in candidates:
                if reason := self._get_ambiguity(graph, candidate, inputs):
                    raise SignatureError(f"{candidate}, {reason}. {advice}")
        for candidate, value in zip(candidates, comparable, strict=True):
            if not are_values_equal(value, comparable[0]):
                raise SignatureError(f"{first}, but {candidate}. {advice}")
        if values[0] is None:
            _check_omitted_attribute(attribute)
        return values[0]

    def _get_ambiguity(self, graph: GraphIndex, axis: _NodeValue, inputs: _Names) -> str | None:
        tensor = next(iter(axis.node.input), "")
        rank = graph.get_rank(tensor)
        is_old_softmax = op_schemas.is_softmax(axis.node) and graph.opsets.get("", 13) < 13
        if is_old_softmax and not is_last_axis(axis.value, rank):
            return "which before opset 13 spans all later axes too"
        if inputs and tensor != inputs[0] and len(self._pattern.steps) > 1:
            input_rank = graph.get_rank(inputs[0])
            if self._changes_axes or (None not in (rank, input_rank) and rank != input_rank):
                return f"which counts the axes of {tensor!r}, not of the op's input {inputs[0]!r}"
        return None

    def _reject_similar_names(self, attribute: Attribute, node_values: list[_NodeValue]) -> None:
        for node_value in node_values:
            is_handled = node_value.name in {*self._overrides, *self._declared_names}
            if is_handled or node_value.value is None or attribute.default is REQUIRED:
                continue
            is_default = attribute.kind != "np.ndarray" and any(
                are_values_equal(node_value.value, default)
                for default in (attribute.default, [attribute.default])
            )
            if not is_default and find_similar_name(node_value.name, [attribute.name]):
                raise SignatureError(
                    f"{node_value}, and the op has `{attribute.name}`. Give it the node's name, or "
                    f"pass {attribute.name}= to replace"
                )


def _coerce_value(attribute: Attribute, candidate: _NodeValue) -> Any:
    value = candidate.value
    if isinstance(value, np.ndarray) and attribute.kind != "np.ndarray":
        is_scalar = value.size == 1 and not attribute.kind.startswith("list")
        value = value.item() if is_scalar else value.ravel()
    return None if value is None else attribute.coerce_value(value)


def _normalize_axes(axes: Any, rank: int | None) -> Any:
    if isinstance(axes, list):
        return [_normalize_axes(axis, rank) for axis in axes]
    return axes - rank if rank and isinstance(axes, int) and axes >= 0 else axes


def _check_omitted_attribute(attribute: Attribute) -> None:
    """Raise `SignatureError` unless the op's default is equivalent to omitting `attribute`."""
    name = attribute.name
    if attribute.default is not None and not _is_identity_value(name, attribute.default):
        raise SignatureError(
            f"the node leaves `{name}` out, which need not mean what the op's "
            f"`{attribute}` does. Pass {name}= to replace, or make None its default"
        )


def is_last_axis(axis: Any, rank: int | None) -> bool:
    return isinstance(axis, int) and (axis == -1 or axis + 1 == rank)


def _is_identity_value(name: str, value: Any) -> bool:
    identity = _IDENTITY_VALUES.get(name)
    return isinstance(value, list | tuple) and all(item == identity for item in value)


def find_similar_name(name: str, candidates: Collection[str]) -> str | None:
    """Return the candidate that abbreviates or resembles `name`, as `eps` does `epsilon`."""
    prefixes = [prefix for prefix in candidates if len(prefix) >= 3 and name.startswith(prefix)]
    return next(iter(prefixes + difflib.get_close_matches(name, candidates, 1, 0.7)), None)


def forward_node_attributes(
    context: ReplaceContext, values: dict[str, Any], defaults: dict[str, Any], rank: int | None
) -> dict[str, Any]:
    """Compute the op's attributes from a node's `values`, in which None denotes an omitted one."""
    signature, overrides = context.definition.signature, context.overrides
    declared = {attribute.name: attribute for attribute in signature.attributes}
    attributes = {name: value for name, value in overrides.items() if value is not None}
    for name in overrides:
        if name not in values:
            signature.get_attribute(name)
    unassigned = [name for name in declared if name not in values and name not in overrides]

    for name, value in values.items():
        if name in overrides:
            continue
        if name in declared and value is not None:
            attributes[name] = value
        elif name in declared:
            _check_omitted_attribute(declared[name])
        elif value is not None:
            if similar_name := find_similar_name(name, unassigned):
                raise SignatureError(
                    f"the node has {name}={format_value(value)}, and the op has `{similar_name}`. "
                    f"Give it the node's name, or pass {similar_name}= and {name}=None to replace"
                )
            if not _is_implied_value(name, value, defaults.get(name), signature.inputs, rank):
                raise SignatureError(
                    f"the node has {name}={format_value(value)}, which the op does not "
                    f"declare. Declare it, or pass {name}=None to replace if the op is right "
                    "without it"
                )
    return attributes


def _is_implied_value(
    name: str, value: Any, default: Any, ports: tuple[TensorParameter, ...], rank: int | None
) -> bool:
    """Whether an op that does not declare `name` can be assumed to behave as with `value`."""
    if name in AXIS_NAMES:
        axis = value[0] if isinstance(value, list) and len(value) == 1 else value
        if ports and ports[0].type.loops and len(ports[0].dims) == 1:
            return is_last_axis(axis, rank)  # The signature's only core axis is the last.
        if default == -1 and is_last_axis(axis, rank):
            return True
    return are_values_equal(value, default) or _is_identity_value(name, value)
