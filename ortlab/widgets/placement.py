"""Which execution provider ran each node of a profile, and the tensors copied between them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx

from ortlab.graph.dataflow_index import DataflowIndex
from ortlab.graph.traversal import walk_nodes
from ortlab.profiling.node_provenance import COPY_OP_TYPES
from ortlab.profiling.profile import NodeTime, Profile
from ortlab.widgets.text_formatting import format_counts, format_short_list

HOST = "CPU"

# As in `extension/src/base/providers.ts`.
COPY_COLOR = "#7c3aed"
_HOST_COLOR = "#2160c4"
_DEVICE_COLORS = "#27803b", "#a85b00", "#0b7285"


class Copy(NamedTuple):
    """A Memcpy node. `producers` and `consumers` name nodes of the original model."""

    name: str
    tensor: str
    type: str
    source: str
    target: str
    seconds: float
    producers: tuple[str, ...]
    consumers: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join(filter(None, (self.tensor, self.type, "to", self.target)))


class Placement:
    """`optimized` and `original` map each executed node's name in that model to its provider.

    `providers` are their short names, devices first, and `copies` are in the order of the graph.
    """

    def __init__(self, nodes: Sequence[NodeTime], optimized: onnx.ModelProto) -> None:
        compute_nodes = [node for node in nodes if node.op_type not in COPY_OP_TYPES]
        self.optimized = {node.name: get_short_name(node.provider) for node in compute_nodes}
        # A node shares its sources with adjacent conversion nodes, which may use another provider.
        ranked = sorted(compute_nodes, key=lambda node: (node.name in node.sources, node.seconds))
        self.original = {name: self.optimized[n.name] for n in ranked for name in n.sources}
        used = {get_short_name(node.provider) for node in nodes}
        self.providers = [*sorted(used - {HOST}), HOST]
        self.copies = list(_find_copies(nodes, optimized))
        self._op_counts = {provider: Counter[str]() for provider in self.providers}
        for node in compute_nodes:
            self._op_counts[self.optimized[node.name]][node.op_type] += 1

    @staticmethod
    def from_profile(profile: Profile) -> "Placement | None":
        """Return None if every node ran on the CPU."""
        if all(get_short_name(node.provider) == HOST for node in profile.nodes):
            return None
        return Placement(profile.nodes, profile.runner.get_optimized_model())

    def get_color(self, provider: str) -> str:
        if provider == HOST:
            return _HOST_COLOR
        return _DEVICE_COLORS[self.providers.index(provider) % len(_DEVICE_COLORS)]

    def format_lines(self) -> list[str]:
        """Return an indented description, without timings."""
        counts = {name: format_counts(ops) for name, ops in self._op_counts.items() if ops}
        lines = [f"  on {name}: {format_short_list(ops)}" for name, ops in counts.items()]
        return [*lines, f"  copies: {format_short_list(list(map(str, self.copies))) or 'none'}"]


def get_short_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider")


def _find_copies(nodes: Sequence[NodeTime], optimized: onnx.ModelProto) -> Iterable[Copy]:
    records = {node.name: node for node in nodes}
    executed = [node for node in walk_nodes(optimized) if node.name in records]
    dataflow = DataflowIndex(node for node in executed if node.op_type not in COPY_OP_TYPES)
    sources = [records[node.name].sources for node in dataflow.nodes]
    for node in executed:
        if node.op_type in COPY_OP_TYPES:
            record, (input_name,), (output_name,) = records[node.name], node.input, node.output
            device = get_short_name(record.provider)
            is_to_host = node.op_type == "MemcpyToHost"
            source, target = (device, HOST) if is_to_host else (HOST, device)
            tensor = output_name if is_to_host else input_name  # The host side keeps the name.
            producer = dataflow.producer.get(input_name)
            producers = () if producer is None else sources[producer]
            indices = dataflow.consumers.get(output_name, ())
            consumers = tuple(dict.fromkeys(name for index in indices for name in sources[index]))
            shape, seconds = next(iter(record.input_shapes), ""), record.seconds
            yield Copy(node.name, tensor, shape, source, target, seconds, producers, consumers)
