"""Thread utilization of a node's ParallelFor batches, and hints for improving it."""

from typing import NamedTuple

import numpy as np

from ortlab.profiling.span_buffer import RecordArray

# A shorter call ends before other threads can contribute.
_MIN_PARALLEL_WORK_NS = 100_000
_MIN_BATCH_NS = 2_000
_MAX_SAMPLED_CALLS = 200


class Balance(NamedTuple):
    """Medians over the calls of one node. `NodeTime` documents the fields."""

    batches: int
    thread_use: float
    imbalance: float
    outside_seconds: float
    hint: str | None


class _CallStatistics(NamedTuple):
    duration_ns: int
    outside_ns: int
    batch_count: int
    work_ns: int
    max_thread_ns: int
    median_batch_ns: float
    max_batch_ns: int
    slowest_items: range


def compute_balances(calls: RecordArray, batches: RecordArray, threads: int) -> dict[int, Balance]:
    """Return the balance of each node that has batches, by node index."""
    batches = batches[np.argsort(batches["span"], kind="stable")]
    call_indices, starts = np.unique(batches["span"], return_index=True)
    stops = np.append(starts[1:], len(batches))
    balances = {}
    for node in np.unique(batches["node"]).tolist():
        indices = np.flatnonzero(batches["node"][starts] == node)
        indices = indices[:: -(-len(indices) // _MAX_SAMPLED_CALLS)]
        groups = [(calls[call_indices[i]], batches[starts[i] : stops[i]]) for i in indices]
        if complete := [_measure_call(call, rows) for call, rows in groups if _is_complete(rows)]:
            balances[node] = _summarize_calls(complete, threads)
    return balances


def _is_complete(batches: RecordArray) -> bool:
    """False if the recorder's buffer overflowed during the call."""
    return bool((batches["end"] - batches["begin"]).sum() >= batches["total"].max())


def _measure_call(call: RecordArray, batches: RecordArray) -> _CallStatistics:
    durations, covered_ns = batches["stop_ns"] - batches["start_ns"], _measure_coverage(batches)
    # The profiler truncates to microseconds, so a call can appear shorter than its batches.
    duration_ns = max(int(call["stop_ns"] - call["start_ns"]), covered_ns, 1)
    threads = batches["thread"]
    busy_ns = [_measure_coverage(batches[threads == thread]) for thread in np.unique(threads)]
    thread_times = max(sum(busy_ns), 1), max(*busy_ns, 1)
    batch_times = float(np.median(durations)), int(durations.max())
    slowest = range(*batches[["begin", "end"]][durations.argmax()].item())
    outside_ns, count = duration_ns - covered_ns, len(batches)
    return _CallStatistics(duration_ns, outside_ns, count, *thread_times, *batch_times, slowest)


def _measure_coverage(batches: RecordArray) -> int:
    """Return the length of the union of the batches' intervals, which are sorted by start."""
    starts, stops = batches["start_ns"], np.maximum.accumulate(batches["stop_ns"])
    return int(stops[-1] - starts[0] - np.maximum(starts[1:] - stops[:-1], 0).sum())


def _summarize_calls(calls: list[_CallStatistics], threads: int) -> Balance:
    count = int(np.median([call.batch_count for call in calls]))
    use = float(np.median([call.work_ns / (threads * call.duration_ns) for call in calls]))
    ratios = [call.max_thread_ns * min(threads, call.batch_count) / call.work_ns for call in calls]
    outside_seconds = float(np.median([call.outside_ns for call in calls])) / 1e9
    hint = _diagnose_dominant_batch(calls, threads) or _diagnose_batch_count(calls, threads)
    return Balance(count, use, float(np.median(ratios)), outside_seconds, hint)


def _diagnose_dominant_batch(calls: list[_CallStatistics], threads: int) -> str | None:
    """Preemption can slow any batch, so the same items must be slowest in most calls."""

    def is_skewed(call: _CallStatistics) -> bool:
        other_mean = (call.work_ns - call.max_batch_ns) / max(call.batch_count - 1, 1)
        is_parallel = call.batch_count > 1 and call.work_ns >= _MIN_PARALLEL_WORK_NS
        threshold = max(1.25 * call.work_ns / threads, 2 * other_mean)
        return is_parallel and call.max_batch_ns >= threshold

    skewed = sorted(filter(is_skewed, calls), key=lambda call: call.max_batch_ns / call.work_ns)
    # Batch boundaries can differ between calls, so match on an item and not on a range.
    starts = {call.slowest_items.start for call in skewed}
    groups = [[call for call in skewed if item in call.slowest_items] for item in starts]
    matching = max(groups, key=len, default=[])
    if 2 * len(matching) <= len(calls):
        return None
    call = matching[len(matching) // 2]
    items = call.slowest_items
    share = f"{call.max_batch_ns / call.work_ns:.0%} of the work, and the other threads wait"
    if len(items) == 1:
        return (
            f"One batch dominates: item {items[0]:,} alone is {share}. "
            "More batches cannot split one item: loop over a finer dimension with `over=`."
        )
    return (
        f"One batch dominates: items {items[0]:,} to {items[-1]:,} are {share}. "
        "Try more batches (`Op.tune` picks a count), or loop over a finer dimension with `over=`."
    )


def _diagnose_batch_count(calls: list[_CallStatistics], threads: int) -> str | None:
    median = sorted(calls, key=lambda call: call.work_ns)[(len(calls) - 1) // 2]
    batch_count = median.batch_count
    if batch_count > 2 * threads and median.median_batch_ns < _MIN_BATCH_NS:
        return (
            f"Its {batch_count:,} batches are too small: at {median.median_batch_ns / 1000:.2g} µs "
            "each, handing them out costs about as much as running them. `Op.tune` picks a count."
        )
    if threads == 1 or median.work_ns < _MIN_PARALLEL_WORK_NS:
        return None
    if batch_count == 1:
        return (
            f"It runs as one batch, which uses one of {threads} threads. "
            "A compiled kernel is spread over its loop dimensions, and `over=` adds more of those."
        )
    serial_count = sum(call.max_thread_ns == call.work_ns for call in calls)
    if 2 * serial_count > len(calls) and median.work_ns > 10 * _MIN_PARALLEL_WORK_NS:
        return (
            f"One thread ran all {batch_count:,} batches. The others got no core in time, "
            "so something else is probably using this machine."
        )
    return None
