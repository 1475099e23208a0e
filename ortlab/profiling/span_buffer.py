"""Storage for profiled runs, whose size is bounded for any number of runs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ortlab.profiling.trace import GPU_THREAD, Run

RecordArray: TypeAlias = NDArray[Any]

MAX_SPANS = 250_000
MAX_SAMPLES = 512

_ID_FIELDS = [("node", "i4"), ("run", "i4"), ("thread", "i4"), ("native_id", "i8")]
_RANGE_FIELDS = [("span", "i8"), ("begin", "i8"), ("end", "i8"), ("total", "i8")]
_TIME_FIELDS = [("start_ns", "i8"), ("stop_ns", "i8")]
CALL_DTYPE = np.dtype(_ID_FIELDS + _TIME_FIELDS)
BATCH_DTYPE = np.dtype(_ID_FIELDS + _RANGE_FIELDS + _TIME_FIELDS)


class RunSample(NamedTuple):
    """One run's duration, and its self time and call count by node index."""

    duration_ns: int
    self_ns: NDArray[Any]
    call_counts: NDArray[Any]


@dataclass
class SpanBuffer:
    """The spans of the first runs, and per-node totals of every `stride`-th run.

    Nodes are indexed in order of first appearance. A batch's `span` is an index into `calls`.
    """

    node_indices: dict[str, int] = field(default_factory=dict)
    samples: list[RunSample] = field(default_factory=list)
    run_bounds: list[tuple[int, int]] = field(default_factory=list)
    run_count: int = 0
    stride: int = 1
    dropped_span_count: int = 0
    _calls: list[RecordArray] = field(default_factory=list)
    _batches: list[RecordArray] = field(default_factory=list)
    _call_count: int = 0
    _span_count: int = 0

    @property
    def calls(self) -> RecordArray:
        return np.concatenate([np.empty(0, CALL_DTYPE), *self._calls])

    @property
    def batches(self) -> RecordArray:
        return np.concatenate([np.empty(0, BATCH_DTYPE), *self._batches])

    def add_run(self, run: Run, records: RecordArray, thread_indices: dict[int, int]) -> None:
        """Add `run` and the recorder's `records`. New native thread IDs go in `thread_indices`."""
        rows = [
            (self._intern_node(name), self.run_count, 0, thread, start, stop)
            for name, thread, start, stop, _ in run.calls
        ]
        calls = np.array(rows, CALL_DTYPE)
        if self.run_count % self.stride == 0:
            self_ns = np.bincount(calls["node"], [call.self_ns for call in run.calls])
            call_counts = np.bincount(calls["node"])
            self.samples.append(RunSample(run.stop_ns - run.start_ns, self_ns, call_counts))
            if len(self.samples) > MAX_SAMPLES:
                self.samples, self.stride = self.samples[::2], 2 * self.stride
        span_count = len(calls) + len(records)
        is_full = self.dropped_span_count or self._span_count + span_count > MAX_SPANS
        # The first run is always stored: the profiler and the recorder already limit its size.
        if self.run_count and is_full:
            self.dropped_span_count += span_count
        else:
            self._store_spans(run, np.sort(calls, order="start_ns"), records, thread_indices)
        self.run_count += 1

    def _intern_node(self, name: str) -> int:
        return self.node_indices.setdefault(name, len(self.node_indices))

    def _store_spans(
        self, run: Run, calls: RecordArray, records: RecordArray, thread_indices: dict[int, int]
    ) -> None:
        batches = np.zeros(len(records), BATCH_DTYPE)
        for name in ("begin", "end", "total", "start_ns", "stop_ns"):
            batches[name] = records[name]
        batches["node"] = [self._intern_node(name) for name in records["node"]]
        batches["native_id"], batches["run"] = records["thread"], self.run_count
        batches.sort(order="start_ns")
        batches["span"] = self._call_count + _find_enclosing_calls(batches, calls)
        thread_indices.setdefault(run.thread, 0)
        for spans in (calls, batches):
            spans["thread"] = GPU_THREAD
            for native_id in np.setdiff1d(spans["native_id"], GPU_THREAD).tolist():
                index = thread_indices.setdefault(native_id, len(thread_indices))
                spans["thread"][spans["native_id"] == native_id] = index
        self._calls.append(calls)
        self._batches.append(batches)
        self.run_bounds.append((run.start_ns, run.stop_ns))
        self._call_count += len(calls)
        self._span_count += len(calls) + len(batches)


def _find_enclosing_calls(batches: RecordArray, calls: RecordArray) -> NDArray[np.int64]:
    """For each batch, return the index of the last call of its node that starts before it."""
    indices = np.zeros(len(batches), np.int64)
    for node in np.unique(batches["node"]):
        candidates, mask = np.flatnonzero(calls["node"] == node), batches["node"] == node
        call_starts = calls["start_ns"][candidates]
        following = np.searchsorted(call_starts, batches["start_ns"][mask], "right")
        indices[mask] = candidates[np.maximum(following - 1, 0)]
    return indices
