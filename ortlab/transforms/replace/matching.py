"""Matches a pattern against the nodes around an anchor node."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from ortlab.graph import describe_node, op_schemas
from ortlab.graph.graph_index import GraphIndex
from ortlab.transforms.node_attributes import are_values_equal, format_value
from ortlab.transforms.replace.pattern import CanonicalNode, Pattern, PatternStep, get_operator_key

_COMMUTATIVE_OPS = (
    *("Add", "Mul", "Sum", "Mean", "Min", "Max", "Equal"),
    *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
# Their axes count the dimensions of the output, so the input's rank does not convert them.
_AXIS_INSERTING_OPS = ("Unsqueeze", "OneHot", "ConcatFromSequence")
_UNORDERED_AXES_OPS = ("Squeeze", "MeanVarianceNormalization")
# Each commutative node doubles the search space; real patterns need a few attempts per node.
_MAX_ATTEMPTS_PER_NODE = 200


@dataclass(frozen=True)
class Match:
    graph_index: GraphIndex
    tensors: dict[str, str]  # From the pattern's tensor names to the matched ones.
    positions: frozenset[int]
    nodes: list[onnx.NodeProto]  # In the order of the pattern's steps.


@dataclass(frozen=True)
class Mismatch:
    """Why the nodes around `anchor` do not match."""

    anchor: onnx.NodeProto
    matched_count: int  # The number of pattern nodes that matched before the failure.
    reason: str

    def __str__(self) -> str:
        return f"at {describe_node(self.anchor)}: {self.reason}"


@dataclass(eq=False)
class SubgraphMatcher:
    """A backtracking search over the operand permutations of commutative nodes.

    `free_constants` match any constant. `free_attributes` may have any value; None
    denotes all attributes.
    """

    pattern: Pattern
    graph: GraphIndex
    anchor: int
    free_constants: Collection[str]
    free_attributes: Collection[str] | None

    def __post_init__(self) -> None:
        self._example = self.pattern.graph_index
        self._tensors: dict[str, str] = {}
        self._positions: list[int] = []
        self._remaining_attempts = _MAX_ATTEMPTS_PER_NODE * len(self.pattern.steps)
        self._best_score = -1.0
        self.mismatch: Mismatch | None = None

    def find_matches(self) -> Iterator[Match]:
        steps = self.pattern.steps
        stack = [self._bind_step(steps[0], [self.anchor])]
        while stack:
            if not next(stack[-1], False):
                stack.pop()
            elif len(stack) < len(steps):
                step = steps[len(stack)]
                stack.append(self._bind_step(step, self._find_candidates(step)))
            else:
                nodes = [self.graph.nodes[position] for position in self._positions]
                yield Match(self.graph, dict(self._tensors), frozenset(self._positions), nodes)

    def _record_mismatch(self, reason: str, partial_score: float = 0) -> None:
        """Keep the mismatch with the best score. `partial_score` is for the current node."""
        matched_count = len(self._positions)
        if matched_count + partial_score > self._best_score:
            self._best_score = matched_count + partial_score
            self.mismatch = Mismatch(self.graph.nodes[self.anchor], matched_count, reason)

    def _find_candidates(self, step: PatternStep) -> list[int]:
        graph, name = self.graph, self._tensors[step.via_tensor]
        if step.is_producer:
            neighbors = [graph.producer[name]] if name in graph.producer else []
        else:
            neighbors = graph.consumers.get(name, [])
        key, op_type = step.canonical.operator_key, step.node.op_type
        candidates = [index for index in neighbors if get_operator_key(graph.nodes[index]) == key]
        if not candidates and step.is_producer:
            origin = describe_node(graph.nodes[neighbors[0]]) if neighbors else None
            origin = origin or f"the tensor {name!r}"
            self._record_mismatch(f"it has {origin} where the example has a {op_type} node")
        elif not candidates:
            self._record_mismatch(f"no {op_type} node reads {name!r}")
        return candidates

    def _bind_step(self, step: PatternStep, candidates: list[int]) -> Iterator[bool]:
        """Yield for each binding of `step` that is consistent so far, and undo it on resumption."""
        for position in candidates:
            node = self.graph.nodes[position]
            canonical = CanonicalNode.from_node(self.graph, node, step.fold_axes)
            if reason := self._describe_difference(step, node, canonical):
                self._record_mismatch(f"{describe_node(node)} {reason}", 0.5)
                continue
            for operands in self._permute_operands(step, canonical.inputs):
                self._remaining_attempts -= 1
                if self._remaining_attempts < 0:
                    self._record_mismatch("its operands have too many orders to try", float("inf"))
                    return
                pairs = [*zip(step.canonical.inputs, operands, strict=True)]
                outputs = itertools.zip_longest(step.node.output, node.output, fillvalue="")
                pairs += [pair for pair in outputs if self._is_output_used(pair[0])]
                bound_count = len(self._tensors)
                if all(self._bind_tensor(node, expected, actual) for expected, actual in pairs):
                    self._positions.append(position)
                    yield True
                    self._positions.pop()
                while len(self._tensors) > bound_count:
                    self._tensors.popitem()

    def _is_output_used(self, output: str) -> bool:
        if not output or output in self.pattern.inputs:
            return False
        consumers = self._example.consumers.get(output, ())
        return output in self.pattern.outputs or not self.pattern.positions.isdisjoint(consumers)

    def _permute_operands(self, step: PatternStep, operands: list[str]) -> Iterable[Sequence[str]]:
        if not op_schemas.is_standard(step.node, *_COMMUTATIVE_OPS):
            return [operands]
        # Start with the permutation whose constants are at the pattern's positions.
        expected = [self._example.get_constant_tensor(n) is None for n in step.canonical.inputs]
        actual = [self.graph.get_constant_tensor(name) is None for name in operands]
        is_swapped = actual != expected == actual[::-1]
        return itertools.permutations(operands[::-1] if is_swapped else operands)

    def _bind_tensor(self, node: onnx.NodeProto, expected: str, actual: str) -> bool:
        """Bind the pattern's tensor `expected` to `actual`. Return whether that is consistent."""
        example, graph, score = self._example, self.graph, 0.25
        if not expected or not actual:
            if expected == actual:
                return True
            reason = "has other optional operands than the example's"
        elif (bound := self._tensors.setdefault(expected, actual)) != actual:
            if is_same_constant(graph, bound, graph, actual):
                return True
            reason = f"has {actual!r} where the example would have {bound!r} again"
        elif expected not in self.pattern.constants:
            return True
        elif graph.get_constant_tensor(actual) is None:
            reason = f"has {actual!r} where the example has the constant {expected!r}"
        elif expected in self.free_constants or is_same_constant(example, expected, graph, actual):
            return True
        else:
            score = 0.75
            reason = (
                f"has the constant {_format_constant(graph, actual)} where the example has "
                f"{_format_constant(example, expected)}; give the op an input for it"
            )
        self._record_mismatch(f"{describe_node(node)} {reason}", score)
        return False

    def _describe_difference(
        self, step: PatternStep, node: onnx.NodeProto, canonical: CanonicalNode
    ) -> str | None:
        """Describe a mismatch in arity or attributes between `node` and `step`, if any."""
        if len(canonical.inputs) != (input_count := len(step.canonical.inputs)):
            return f"has {len(canonical.inputs)} inputs, and the example's has {input_count}"
        if op_schemas.is_standard(node, "Split") and len(node.output) != len(step.node.output):
            return f"makes {len(node.output)} parts, and the example's {len(step.node.output)}"
        if self.free_attributes is None:
            return None
        for name in dict.fromkeys([*step.canonical.attributes, *canonical.attributes]):
            if name in self.free_attributes:
                continue
            expected, actual = step.canonical.attributes.get(name), canonical.attributes.get(name)
            is_equal, ranks = are_values_equal(expected, actual), ""
            is_input_axis = name in ("axis", "axes") and node.op_type not in _AXIS_INSERTING_OPS
            if is_input_axis and canonical.inputs:
                expected_rank = self._example.get_rank(step.canonical.inputs[0])
                actual_rank = self.graph.get_rank(canonical.inputs[0])
                if None not in (expected, actual) and expected_rank and actual_rank:
                    is_equal = _are_axes_equal(node, expected, expected_rank, actual, actual_rank)
                    if actual_rank != expected_rank:
                        ranks = f" (ranks {actual_rank} and {expected_rank})"
                is_unverified = None in (expected_rank, actual_rank) and node is not step.node
                if is_equal and is_unverified and _has_nonnegative_axis(actual):
                    return (
                        f"has {name}={format_value(actual)}, counted from the front, and its "
                        "input is not known to have the example's rank"
                    )
            if not is_equal:
                texts = format_value(actual), format_value(expected)
                return f"has {name}={texts[0]} where the example has {texts[1]}{ranks}"
        return None


def is_same_constant(
    left_graph: GraphIndex, left: str, right_graph: GraphIndex, right: str
) -> bool:
    first, second = left_graph.get_constant_tensor(left), right_graph.get_constant_tensor(right)
    if first is None or second is None or first.dims != second.dims:
        return False
    return first is second or are_values_equal(
        left_graph.get_constant(left), right_graph.get_constant(right)
    )


def _format_constant(graph: GraphIndex, constant: str) -> str:
    return f"{constant!r} ({format_value(graph.get_constant(constant))})"


def _has_nonnegative_axis(axes: Any) -> bool:
    axes = axes if isinstance(axes, list) else [axes]
    return any(isinstance(axis, int) and axis >= 0 for axis in axes)


def _are_axes_equal(
    node: onnx.NodeProto, expected: Any, expected_rank: int, actual: Any, actual_rank: int
) -> bool:
    """Compare normalized axes. A nonnegative axis in the pattern also requires equal ranks."""
    expected, actual = ([axes] if isinstance(axes, int) else axes for axes in (expected, actual))
    if not all(isinstance(axis, int) for axis in (*expected, *actual)):
        return are_values_equal(expected, actual)
    if expected_rank != actual_rank and any(axis >= 0 for axis in expected):
        return False
    first, second = (
        [axis - rank if axis >= 0 else axis for axis in axes]
        for axes, rank in ((expected, expected_rank), (actual, actual_rank))
    )
    # In other ops, such as Slice or Resize, each axis pairs with an entry of another list.
    is_set = node.op_type.startswith("Reduce") or node.op_type in _UNORDERED_AXES_OPS
    return set(first) == set(second) if is_set else first == second
