"""Finds the groups that can be fused, whether or not that is profitable."""

import logging
from collections import Counter
from collections.abc import Collection

from ortlab.compiler.frontend.onnx.template import Precision
from ortlab.errors import UnsupportedOperationError
from ortlab.graph import message_formatting
from ortlab.graph.names import create_name_generator
from ortlab.graph.source import LoadedModel
from ortlab.registry.library import load_pattern_matchers
from ortlab.transforms.fusion import serialization
from ortlab.transforms.fusion.function_builder import PatternMatcher
from ortlab.transforms.fusion.groups import find_candidates, find_groups
from ortlab.transforms.fusion.serialization import Fusion
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex

logger = logging.getLogger(__name__)


class CandidateFinder:
    """`rejections` counts the nodes that no group can contain, by reason."""

    def __init__(self, source: LoadedModel) -> None:
        self._graphs = SymbolicShapeIndex.from_model(source)
        self._names = create_name_generator(source.proto)
        self.rejections = Counter[str]()

    def find_template_groups(self, precision: Precision) -> list[Fusion]:
        graphs = (graph for graph in self._graphs if "" in graph.opsets)
        return [fusion for graph in graphs for fusion in self._match_patterns(graph, precision)]

    def _match_patterns(self, graph: SymbolicShapeIndex, precision: Precision) -> list[Fusion]:
        fusions, claimed = [], set[int]()
        matchers: list[PatternMatcher] = load_pattern_matchers()
        for match_pattern in matchers:
            for index, node in enumerate(graph.nodes):
                is_live = any(map(graph.is_consumed, node.output))
                if index in claimed or any(map(graph.is_foldable, node.output)) or not is_live:
                    continue
                try:
                    match = match_pattern(graph, index, claimed)
                except UnsupportedOperationError as error:
                    description = message_formatting.describe_node(node)
                    logger.debug("No kernel for %s: %s", description, error)
                    self.rejections[f"no kernel for {error}"] += 1
                    continue
                if match and claimed.isdisjoint(match.indices):
                    claimed |= match.indices
                    fusions.append(
                        serialization.create_template_fusion(graph, match, precision, self._names)
                    )
        return sorted(fusions, key=lambda fusion: max(fusion.indices))

    def find_loop_groups(self, excluded_names: Collection[str]) -> list[Fusion]:
        fusions = []
        for graph in self._graphs:
            contexts, reasons = find_candidates(graph, excluded_names)
            self.rejections.update(f"no loop for {reason}" for reason in reasons.elements())
            groups = find_groups(graph, contexts)
            fusions += [serialization.create_fusion(group, self._names) for group in groups]
        return fusions
