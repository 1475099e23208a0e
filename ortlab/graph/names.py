"""Generates unique node and tensor names."""

import itertools
from collections import Counter
from collections.abc import Iterable

import onnx

from ortlab.graph.traversal import get_defined_names, walk_bodies, walk_nodes


class NameGenerator:
    """Never returns the same name twice, or one of `reserved_names`."""

    def __init__(self, reserved_names: Iterable[str] = ()) -> None:
        self._used_names = {"", *reserved_names}
        self._suffixes: Counter[str] = Counter()

    def make_unique_name(self, base_name: str) -> str:
        """Return `base_name`, with a numeric suffix if it is already in use."""
        name = base_name
        while name in self._used_names:
            self._suffixes[base_name] += 1
            name = f"{base_name}_{self._suffixes[base_name]}"
        self._used_names.add(name)
        return name


def create_name_generator(model: onnx.ModelProto) -> NameGenerator:
    """Create a generator that reserves all node and tensor names of `model`."""
    node_names = (node.name for node in walk_nodes(model))
    return NameGenerator(itertools.chain(node_names, *map(get_defined_names, walk_bodies(model))))
