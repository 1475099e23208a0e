"""Running a model a few nodes at a time, holding only the tensors that are still needed."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_attribute

from ortlab.engine import Runner, SessionOverrides
from ortlab.engine.loaded_session import Feeds
from ortlab.graph import walk_nodes
from ortlab.graph.subgraph_extraction import SubgraphExtractor, make_type_proto
from ortlab.graph.traversal import RANDOM_OPS
from ortlab.verify.values import is_inexact_tensor, iterate_chunks, to_numeric

_STEP_BYTES = 64 << 20
_STEP_NODES = 48


class IncrementalRunner:
    """Computes the `requested` tensors once, on demand, and records the first NaN's producer."""

    def __init__(
        self, runner: Runner, overrides: SessionOverrides, feeds: Feeds, requested: Iterable[str]
    ) -> None:
        self._runner, self._overrides = runner, overrides
        self.extractor = SubgraphExtractor(runner.source, feeds)
        self.first_nan: str | None = None
        self._types = {value.name: value.type for value in runner.source.proto.graph.input}
        self._values = dict.fromkeys(self._types) | dict(feeds)  # Optionals may be omitted.
        self._nan_tensors = {name for name, value in feeds.items() if _has_nan(value)}
        self._visited: set[int] = set()
        self._use_counts = Counter(requested)
        for index in self.extractor.order:
            self._use_counts.update(self._get_live_inputs(index))
        self._max_tensor_bytes = max(map(_count_bytes, feeds.values()), default=0)

    @property
    def step_size(self) -> int:
        """The number of nodes to run at once, estimated from the last step's tensor sizes."""
        return max(1, min(_STEP_NODES, _STEP_BYTES // max(self._max_tensor_bytes, 1)))

    def fetch_values(self, names: list[str]) -> Iterator[Any]:
        """Yield the values of some requested tensors."""
        self._run_ancestors(self.extractor.producer[name] for name in names)
        for name in names:
            yield self._values[name]
            self._release_value(name)

    def get_producer(self, name: str) -> onnx.NodeProto:
        return self.extractor.nodes[self.extractor.producer[name]]

    def run_remaining(self) -> None:
        """Run the nodes that no requested tensor depends on."""
        self._run_ancestors(self.extractor.order)

    def _get_live_inputs(self, index: int) -> list[str]:
        names = self.extractor.consumed_names[index]
        return [name for name in names if name not in self.extractor.constants]

    def _release_value(self, name: str) -> None:
        self._use_counts[name] -= 1
        if self._use_counts[name] <= 0:
            del self._values[name]

    def _run_ancestors(self, targets: Iterable[int]) -> None:
        order = self.extractor.collect_ancestors(targets, self._visited)
        start = 0
        while indices := order[start : start + self.step_size]:
            self._run_nodes(indices)
            start += len(indices)

    def _run_nodes(self, indices: list[int]) -> None:
        feeds = {name: self._values[name] for name in self.extractor.get_input_names(indices)}
        types = {
            name: make_type_proto(value) if isinstance(value, np.ndarray) else self._types[name]
            for name, value in feeds.items()
        }
        submodel = self.extractor.extract_model(indices, types)
        seed_random_ops(submodel.proto)
        # Without the arena, each tensor's memory is freed as soon as it is released.
        runner = self._runner.with_model(submodel)
        session = runner.load_session(overrides=self._overrides, enable_cpu_mem_arena=False)
        outputs = session.inference.get_outputs()
        values = session.run([output.name for output in outputs], feeds)
        self._max_tensor_bytes = max(map(_count_bytes, values), default=0)
        for output, value in zip(outputs, values, strict=True):
            if _has_nan(value):
                self._nan_tensors.add(output.name)
            if self._use_counts[output.name]:
                self._values[output.name] = value
                if not isinstance(value, np.ndarray):
                    self._types[output.name] = _parse_type(output.type)
        for index in indices:
            node = self.extractor.nodes[index]
            produces_nan = self._nan_tensors.intersection(node.output)
            if produces_nan and self._nan_tensors.isdisjoint(self.extractor.consumed_names[index]):
                self.first_nan = self.first_nan or node.name
            for name in self._get_live_inputs(index):
                self._release_value(name)


def seed_random_ops(model: onnx.ModelProto) -> None:
    """Make random ops draw the same numbers in both models."""
    for node in walk_nodes(model):
        # A Dropout is random only with a `training_mode` input, and its seed is an integer.
        is_dropout = node.op_type == "Dropout"
        if node.op_type not in RANDOM_OPS or node.domain or (is_dropout and not node.input[2:]):
            continue
        if not any(attribute.name == "seed" for attribute in node.attribute):
            seed = zlib.crc32(node.output[0].encode()) >> 8
            node.attribute.append(make_attribute("seed", seed if is_dropout else float(seed)))


def _parse_type(text: str) -> onnx.TypeProto:
    """Parse ONNX Runtime's name for a type, such as "seq(tensor(float))", with any shape."""
    declared = re.sub(r"tensor\((\w+)\)", r"\1[]", text)
    return onnx.parser.parse_graph(f"g ({declared} x) => () {{}}").input[0].type


def _has_nan(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_nan, value))
    chunks = iterate_chunks(value) if is_inexact_tensor(value) else ()
    return any(np.isnan(to_numeric(chunk).max()) for _, chunk in chunks)


def _count_bytes(value: Any) -> int:
    return sum(map(_count_bytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
