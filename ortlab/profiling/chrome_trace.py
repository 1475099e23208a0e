"""Writing a profile in the Chrome trace format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortlab.profiling.span_buffer import RecordArray
from ortlab.profiling.trace import GPU_THREAD

# Nodes are timed in whole microseconds and batches in nanoseconds, so on one track they could
# fail to nest, and Perfetto drops slices that do not.
_RUN_PID, _NODE_PID, _BATCH_PID = 1, 2, 3


def format_chrome_trace(
    names: Sequence[str],
    details: Mapping[str, dict[str, Any]],
    run_bounds: Sequence[tuple[int, int]],
    spans: RecordArray,
    batches: RecordArray,
) -> str:
    origin_ns = run_bounds[0][0]

    def make_event(phase: str, name: str, pid: int, thread: int, args: Any) -> dict[str, Any]:
        return {"ph": phase, "name": name, "pid": pid, "tid": 10_000 * pid + thread, "args": args}

    def make_slice(name: str, pid: int, thread: int, times: Sequence[int], args: Any) -> Any:
        start, duration = (times[0] - origin_ns) / 1000, (times[1] - times[0]) / 1000
        return make_event("X", name, pid, thread, args) | {"ts": start, "dur": duration}

    events = [make_event("M", "process_name", _RUN_PID, 0, {"name": "Runs"})]
    events += [make_slice(f"run {i}", _RUN_PID, 0, times, {}) for i, times in enumerate(run_bounds)]
    for pid, title, records in ((_NODE_PID, "Nodes", spans), (_BATCH_PID, "Batches", batches)):
        events.append(make_event("M", "process_name", pid, 0, {"name": title}))
        for thread in np.unique(records["thread"]).tolist():
            name = "GPU" if thread == GPU_THREAD else f"thread {thread}"
            events.append(make_event("M", "thread_name", pid, thread, {"name": name}))
    for node, thread, *times in spans[["node", "thread", "start_ns", "stop_ns"]].tolist():
        events.append(make_slice(names[node], _NODE_PID, thread, times, details[names[node]]))
    columns = ["node", "thread", "begin", "end", "start_ns", "stop_ns"]
    for node, thread, begin, end, *times in batches[columns].tolist():
        args = {"begin": begin, "end": end}
        events.append(make_slice(names[node], _BATCH_PID, thread, times, args))
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})
