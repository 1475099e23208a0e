"""Stores a tensor with its channels last, where only groups that accept that layout use it.

The groups' functions get Transpose nodes, so the model stays correct in any runtime.
"""

import json
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import onnx
from onnx import helper

from ortlab.compiler.frontend.onnx.template import Template, store_template
from ortlab.graph.names import NameGenerator, create_name_generator
from ortlab.transforms.fusion.serialization import Fusion
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex


class ImageTemplate(Template):
    """A template whose tensors may have either layout. Its one output is named "out"."""

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @abstractmethod
    def get_layout_sets(self) -> dict[str, list[str]]:
        """Return the sets of tensors that can become channels-last together, by one member."""

    @abstractmethod
    def with_channels_last(self, name: str) -> Self:
        """Return the template in which the set `name` is channels-last."""


class _Side(NamedTuple):
    """Tensors of one group that must have the same layout."""

    fusion: Fusion
    key: str
    tensors: dict[str, str]  # The graph's names, by the template's.


def get_permutations(rank: int) -> tuple[list[int], list[int]]:
    """Return the permutation that moves the channels last, and its inverse."""
    return [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]


def _find_components(links: Iterable[Sequence[Hashable]]) -> dict[Any, Any]:
    """Map each item to a representative of the items that `links` connect it with."""
    parents: dict[Hashable, Hashable] = {}

    def find_root(item: Hashable) -> Hashable:
        while parents.setdefault(item, item) != item:
            item = parents[item]
        return item

    for items in links:
        for item in items:
            parents[find_root(item)] = find_root(items[0])
    return {item: find_root(item) for item in list(parents)}


def _get_tensors(fusion: Fusion) -> dict[str, str]:
    inputs = dict(zip(fusion.function.input, fusion.node.input, strict=True))
    return inputs | {"out": fusion.node.output[0]}


def _find_dead_nodes(graph: SymbolicShapeIndex, fusions: Sequence[Fusion]) -> frozenset[int]:
    """Return the nodes that the groups replace, and those that only such nodes use."""
    dead = frozenset(i for item in fusions if item.graph_index is graph for i in item.indices)
    inputs = {name for fusion in fusions for name in fusion.node.input}
    for index, node in reversed(list(enumerate(graph.nodes))):
        if index not in dead and not any(
            x in inputs or graph.is_consumed(x, dead) for x in node.output
        ):
            dead |= {index}
    return dead


def _find_channels_last_sides(fusions: Sequence[Fusion]) -> list[_Side]:
    sides = [
        _Side(fusion, key, {name: _get_tensors(fusion)[name] for name in names})
        for fusion in fusions
        if isinstance(fusion.origin, ImageTemplate) and not fusion.graph_index.parent
        for key, names in fusion.origin.get_layout_sets().items()
    ]
    if not sides:
        return []
    flexible = {(side.fusion, name) for side in sides for name in side.tensors}
    produced = {side.tensors["out"] for side in sides if "out" in side.tensors}
    uses = ((fusion, *item) for fusion in fusions for item in _get_tensors(fusion).items())
    fixed = {tensor for fusion, name, tensor in uses if (fusion, name) not in flexible}
    dead_indices = _find_dead_nodes(sides[0].fusion.graph_index, fusions)
    roots = _find_components([*side.tensors.values()] for side in sides)
    fixed_roots = {
        roots[tensor]
        for side in sides
        for tensor in side.tensors.values()
        if tensor in fixed
        or tensor not in produced
        or side.fusion.graph_index.is_consumed(tensor, dead_indices)
    }
    return [side for side in sides if roots[side.tensors[side.key]] not in fixed_roots]


def find_layout_regions(fusions: Sequence[Fusion]) -> dict[Fusion, list[Fusion]]:
    """Map each group to those that channels-last tensors connect it with, and itself."""
    links = [[side.fusion, *side.tensors.values()] for side in _find_channels_last_sides(fusions)]
    roots, regions = _find_components(links), defaultdict(list)
    for fusion in fusions:
        regions[roots.get(fusion, fusion)].append(fusion)
    return {fusion: region for region in regions.values() for fusion in region}


def assign_layouts(fusions: Sequence[Fusion]) -> list[Fusion]:
    """Return `fusions` with the functions and nodes that use channels-last tensors."""
    if not (sides := _find_channels_last_sides(fusions)):
        return list(fusions)
    names = create_name_generator(fusions[0].graph_index.source.proto)
    results, renames = {fusion: fusion for fusion in fusions}, dict[str, str]()
    for side in sides:
        old = results[side.fusion]
        assert isinstance(old.origin, ImageTemplate)
        function, node = onnx.FunctionProto(), onnx.NodeProto()
        function.CopyFrom(old.function)
        node.CopyFrom(old.node)
        for name, tensor in side.tensors.items():
            if tensor not in renames:
                renames[tensor] = names.make_unique_name(f"{tensor}/channels_last")
            _insert_transpose(function, name, old.origin.rank)
            if name == "out":
                node.output[0] = renames[tensor]
            else:
                node.input[list(function.input).index(name)] = renames[tensor]
        template = old.origin.with_channels_last(side.key)
        label, precision = (
            function.name.rpartition("_")[0],
            json.loads(function.doc_string)["precision"],
        )
        store_template(function, label, template, precision)
        node.op_type = function.name
        results[side.fusion] = replace(old, function=function, node=node, origin=template)
    return list(results.values())


def create_isolated_call(
    fusion: Fusion, stored: Fusion, outputs: Sequence[str], names: NameGenerator
) -> list[onnx.NodeProto]:
    """Return nodes that compute `outputs` from `fusion`'s inputs, with the function of `stored`."""
    node = onnx.NodeProto()
    node.CopyFrom(stored.node)
    node.output[:], nodes = outputs, [node]
    if stored is fusion:
        return nodes
    assert isinstance(fusion.origin, ImageTemplate)
    to_last, to_first = get_permutations(fusion.origin.rank)
    for index, name in enumerate(fusion.node.input):
        if name != node.input[index]:
            node.input[index] = permuted = names.make_unique_name(name)
            nodes.insert(
                0, helper.make_node("Transpose", [name], [permuted], permuted, perm=to_last)
            )
    if stored.node.output != fusion.node.output:
        node.output[0] = permuted = names.make_unique_name(outputs[0])
        nodes.append(helper.make_node("Transpose", [permuted], outputs, permuted, perm=to_first))
    return nodes


def _insert_transpose(function: onnx.FunctionProto, name: str, rank: int) -> None:
    (to_last, to_first), permuted = get_permutations(rank), f"{name}_permuted"
    if name == "out":
        function.node.append(
            helper.make_node("Transpose", function.output, [permuted], perm=to_last)
        )
        function.output[0] = permuted
        return
    for node in function.node:
        node.input[:] = [permuted if item == name else item for item in node.input]
    function.node.insert(0, helper.make_node("Transpose", [name], [permuted], perm=to_first))
