"""Reading the trace that ONNX Runtime's profiler writes."""

import contextlib
import json
import mmap
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ortlab.binding import PRIVATE_SEPARATOR
from ortlab.engine import compiled_subgraphs

# Not read as JSON: ONNX Runtime 1.24 does not escape names, and parsing every event is slow.
_EVENT_PATTERN = re.compile(
    rb'{"cat" : "(?P<cat>\w+)","pid" :\d+,"tid" :(?P<tid>\d+),"dur" :(?P<dur>\d+),'
    rb'"ts" :(?P<ts>\d+),"ph" : "X","name" :"(?P<name>(?s:.*?))","args" : (?P<args>{.*})}'
)
_TYPES_PATTERN = re.compile(rb'"(?:in|out)put_type_shape" : (?:\[\]|\[.*?}\])')
_MAX_DISTINCT_TYPES = 16  # For one node. A growing cache has new shapes in every call.
GPU_THREAD = -1  # The thread ID that represents the CUDA stream.

_NODE_EVENT_SUFFIX = b"_kernel_time"
_TYPE_NAMES = {"float": "float32", "double": "float64"}


class NodeEvent(NamedTuple):
    """One execution of one node. `self_ns` excludes the nodes of its subgraphs."""

    name: str
    thread: int
    start_ns: int
    stop_ns: int
    self_ns: int


class NodeInfo(NamedTuple):
    """A node's metadata in the trace."""

    op_type: str
    provider: str
    input_shapes: tuple[str, ...]
    output_shapes: tuple[str, ...]


class CallTypes(NamedTuple):
    """The tensor types of one call, such as "float32[1, 16]"."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Run(NamedTuple):
    start_ns: int
    stop_ns: int
    thread: int
    calls: list[NodeEvent]


@dataclass
class Trace:
    """Parses the traces of a model that has `node_names`, and collects each node's metadata."""

    node_names: Container[str]
    has_varying_shapes: bool = False  # Whether to read the shapes of every call.
    node_info: dict[str, NodeInfo] = field(default_factory=dict)
    parents: dict[str, str] = field(default_factory=dict)
    thread_count: int = 1
    _decoded_names: dict[bytes, str] = field(default_factory=dict)
    _type_counts: dict[str, Counter[bytes]] = field(default_factory=lambda: defaultdict(Counter))

    def read_runs(self, path: Path, origin_ns: int) -> Iterator[Run]:
        """Yield the complete runs in `path`, whose timestamps are relative to `origin_ns`."""
        calls: list[NodeEvent] = []
        # Events are written when they end, so a subgraph's nodes precede their parent node.
        pending_by_thread: dict[int, list[NodeEvent]] = {}
        exiting_threads: set[int] = set()  # Threads whose last event ended a subgraph.
        with path.open("rb") as file:
            text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for event in _EVENT_PATTERN.finditer(text):
            thread, start = int(event["tid"]), origin_ns + 1000 * int(event["ts"])
            stop = start + 1000 * int(event["dur"])
            if event["cat"] == b"Session" and event["name"] == b"model_run":
                yield Run(start, stop, thread, calls)
                calls, pending_by_thread, exiting_threads = [], {}, set()
            elif event["cat"] == b"Session" and event["name"] == b"SequentialExecutor::Execute":
                exiting_threads.add(thread)
            elif event["cat"] == b"Node" and event["name"].endswith(_NODE_EVENT_SUFFIX):
                name = self._decoded_names.get(event["name"]) or self._register_node(event)
                if self.has_varying_shapes:
                    self._count_types(name, event["args"])
                pending = pending_by_thread.setdefault(thread, [])
                self_ns = stop - start
                while thread in exiting_threads and pending and pending[-1].start_ns >= start:
                    child = pending.pop()
                    self_ns -= child.stop_ns - child.start_ns
                    self.parents[child.name] = name
                exiting_threads.discard(thread)
                calls.append(NodeEvent(name, thread, start, stop, max(self_ns, 0)))
                pending.append(calls[-1])

    def get_typical_types(self, name: str, min_share: float) -> CallTypes | None:
        """The types that at least `min_share` of the node's calls have, or else None."""
        if not (counts := self._type_counts.get(name)):
            return CallTypes(self.node_info[name].input_shapes, self.node_info[name].output_shapes)
        ((text, count),) = counts.most_common(1)
        is_typical = text and count >= min_share * counts.total()
        return _parse_call_types(json.loads(b"{%s}" % text)) if is_typical else None

    def _count_types(self, name: str, args: bytes) -> None:
        counts, text = self._type_counts[name], b",".join(sorted(_TYPES_PATTERN.findall(args)))
        counts[text if text in counts or len(counts) < _MAX_DISTINCT_TYPES else b""] += 1

    def _register_node(self, event: re.Match[bytes]) -> str:
        name = event["name"].removesuffix(_NODE_EVENT_SUFFIX).decode()
        if name not in self.node_names:
            with contextlib.suppress(json.JSONDecodeError):
                name = json.loads(f'"{name}"')
        args = json.loads(event["args"])
        op_type = args["op_name"].removesuffix(PRIVATE_SEPARATOR)
        prefix, _, index = name.rpartition("_")
        if prefix == f"{args['provider']}_{op_type}":
            name = compiled_subgraphs.format_node_name(args["provider"], index)
            op_type = compiled_subgraphs.OP_TYPE
        self._decoded_names[event["name"]] = name
        self.node_info[name] = NodeInfo(op_type, args["provider"], *_parse_call_types(args))
        # Counted in the text, because workers that have yet to start share one key.
        self.thread_count = max(self.thread_count, 1 + event["args"].count(b'"num_run"'))
        return name


def _parse_call_types(args: dict[str, Any]) -> CallTypes:
    return CallTypes(
        *(_format_tensor_types(args[f"{side}put_type_shape"]) for side in ("in", "out"))
    )


def _format_tensor_types(tensors: list[dict[str, list[int]]]) -> tuple[str, ...]:
    items = (item for tensor in tensors for item in tensor.items())
    return tuple(f"{_TYPE_NAMES.get(dtype, dtype)}{shape}" for dtype, shape in items)
