"""Finds all matches of a region, and builds the node that replaces each."""

from collections.abc import Collection, Iterator

from ortlab.errors import ModelError, SignatureError
from ortlab.graph.graph_index import GraphIndex
from ortlab.graph.traversal import RANDOM_OPS
from ortlab.schema.element_types import BY_CODE
from ortlab.transforms.replace.attributes import AttributeForwarder
from ortlab.transforms.replace.matching import Match, Mismatch, SubgraphMatcher, is_same_constant
from ortlab.transforms.replace.pattern import Pattern, get_operator_key
from ortlab.transforms.replace.replacement import ReplaceContext, Replacement, check_parameters


def find_subgraph_replacements(
    context: ReplaceContext, pattern: Pattern
) -> tuple[list[Replacement], list[str], list[Mismatch]]:
    """Return the replacements, the constants promoted to inputs, and near misses, nearest first."""
    definition = context.definition
    forwarder = AttributeForwarder(pattern, context)
    promoted = _select_promoted_constants(context, pattern, forwarder.free_names)
    inputs = pattern.inputs + promoted
    with definition.prefix_errors(" cannot replace the region"):
        example_nodes = [step.node for step in pattern.steps]
        attributes = forwarder.get_attributes(pattern.graph_index, example_nodes, inputs)
    # Checked once, so that a misspelled attribute is not reported as a mismatch.
    definition.make_node(inputs, pattern.outputs, **attributes)

    replacements, mismatches, claimed, size = [], {}, _ClaimedNodes(), len(pattern.steps)
    for graph, anchor in _find_anchors(context.graphs, pattern):
        matcher = SubgraphMatcher(pattern, graph, anchor, promoted, forwarder.free_names)
        rejection = None
        for match in matcher.find_matches():
            op_inputs = [match.tensors[name] for name in inputs]
            op_outputs = [match.tensors[name] for name in pattern.outputs]
            try:
                _validate_match(pattern, match, inputs, op_inputs, op_outputs)
                attributes = forwarder.get_attributes(graph, match.nodes, op_inputs)
                check_parameters(graph, op_inputs, op_outputs, definition.signature, attributes)
                claimed.claim_match(match, op_outputs)
            except SignatureError as error:
                rejection = rejection or Mismatch(graph.nodes[anchor], size, str(error))
                continue
            # Keep the anchor's name scope, such as "/layer.0/norm/", for the graph view.
            prefix, slash, _ = graph.nodes[anchor].name.rpartition("/")
            node = definition.make_node(op_inputs, op_outputs, **attributes)
            node.name = context.names.make_unique_name(prefix + slash + definition.name)
            replacements.append(Replacement(graph, match.positions, [node]))
            break
        else:
            if mismatch := rejection or matcher.mismatch:
                # A candidate in which only constants or attributes differ gets the full score.
                relaxed = SubgraphMatcher(pattern, graph, anchor, pattern.constants, None)
                if not rejection and next(relaxed.find_matches(), None):
                    mismatch = Mismatch(mismatch.anchor, size, mismatch.reason)
                mismatches[graph, anchor] = mismatch

    unmatched = [mismatches[key] for key in mismatches if key not in claimed.nodes]
    unmatched.sort(key=lambda mismatch: -mismatch.matched_count)
    if not replacements:
        raise ModelError(f"{definition.name} fits nowhere. The nearest miss is {unmatched[0]}.")
    # A candidate that matches at most half of the pattern is not reported.
    return replacements, promoted, [miss for miss in unmatched if 2 * miss.matched_count > size]


def _find_anchors(graphs: list[GraphIndex], pattern: Pattern) -> Iterator[tuple[GraphIndex, int]]:
    """Yield the nodes that could produce a match's first output, the example's own first."""
    example_anchor = pattern.graph_index.producer[pattern.outputs[0]]
    yield pattern.graph_index, example_anchor
    for graph in graphs:
        for position, node in enumerate(graph.nodes):
            is_example = graph is pattern.graph_index and position == example_anchor
            if get_operator_key(node) == pattern.steps[0].canonical.operator_key and not is_example:
                yield graph, position


def _select_promoted_constants(
    context: ReplaceContext, pattern: Pattern, free_attributes: Collection[str]
) -> list[str]:
    """Select the constants that become the op's required inputs beyond the region's."""
    required = [port for port in context.definition.signature.inputs if port.is_required]
    missing_count = len(required) - len(pattern.inputs)
    if missing_count <= 0:
        return []
    if missing_count == len(pattern.constants):
        return pattern.constants
    differing: set[str] = set()
    for graph, anchor in _find_anchors(context.graphs, pattern):
        matcher = SubgraphMatcher(pattern, graph, anchor, pattern.constants, free_attributes)
        if match := next(matcher.find_matches(), None):
            for name in set(pattern.constants) - differing:
                if not is_same_constant(pattern.graph_index, name, graph, match.tensors[name]):
                    differing.add(name)
    promoted = [name for name in pattern.constants if name in differing]
    if len(promoted) != missing_count:
        raise SignatureError(
            f"{context.definition.name} needs {len(required)} inputs, and the region has "
            f"{len(pattern.inputs)}. Its constants are {pattern.constants}, of which "
            f"{promoted or 'none'} differ between places. Name those that the op takes among the "
            "region's inputs."
        )
    return promoted


def _validate_match(
    pattern: Pattern, match: Match, example_inputs: list[str], inputs: list[str], outputs: list[str]
) -> None:
    graph = match.graph_index
    for example_name, name in zip(example_inputs, inputs, strict=True):
        # The same nodes have other semantics on integers: Div truncates, for example.
        expected = BY_CODE.get(pattern.graph_index.get_element_code(example_name))
        actual = BY_CODE.get(graph.get_element_code(name))
        if expected and actual and expected.kind != actual.kind:
            message = f"{name!r} is {actual.dtype} where the example has {expected.dtype}"
            raise SignatureError(message)
    if len(set(outputs)) < len(outputs):
        raise SignatureError("one tensor would be two of the op's outputs")

    nodes = [graph.nodes[position] for position in match.positions]
    if random_count := sum(node.op_type in RANDOM_OPS for node in nodes):
        if random_count < sum(step.node.op_type in RANDOM_OPS for step in pattern.steps):
            raise SignatureError("it uses one random draw where the example has several")
        for name in (name for node in nodes for name in node.output if name not in outputs):
            if graph.is_consumed(name, ignoring=match.positions):
                raise SignatureError(f"{name!r} is read elsewhere, and would be drawn twice")

    first = min(graph.producer[name] for name in outputs)
    pending, visited = list(inputs), set()
    while pending:
        if (name := pending.pop()) in outputs:
            raise SignatureError(f"the op's inputs would depend on its own output {name!r}")
        position = graph.producer.get(name, -1)
        if position >= first and position not in visited:
            visited.add(position)
            pending += graph.consumed_names[position]


class _ClaimedNodes:
    """Matches may share interior nodes, but none may contain another's output node."""

    def __init__(self) -> None:
        self.nodes: set[tuple[GraphIndex, int]] = set()
        self._output_nodes: set[tuple[GraphIndex, int]] = set()

    def claim_match(self, match: Match, outputs: list[str]) -> None:
        nodes = {(match.graph_index, position) for position in match.positions}
        output_nodes = {(match.graph_index, match.graph_index.producer[name]) for name in outputs}
        if nodes & self._output_nodes or output_nodes & self.nodes:
            raise SignatureError("it overlaps a place that was replaced")
        self.nodes |= nodes
        self._output_nodes |= output_nodes
