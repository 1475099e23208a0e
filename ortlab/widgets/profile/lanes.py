"""A profile's spans, laid out in the lanes of a timeline."""

from typing import Any

import numpy as np

from ortlab.profiling.profile import Profile
from ortlab.profiling.span_buffer import RecordArray


def find_median_run(profile: Profile) -> int:
    """Return the index of the run of median duration, among those that have spans."""
    lengths = [stop - start for start, stop in profile.run_bounds]
    return int(np.argsort(lengths)[(len(lengths) - 1) // 2])


def build_timeline(profile: Profile, run: int | None) -> dict[str, Any]:
    """Return the lanes of one run, or of all runs concatenated, in microseconds.

    Nodes come first, the GPU's before the CPU's, with a lane for each subgraph depth. Each
    thread's batches follow. A span's `node` is an index into `profile.nodes`.
    """
    starts, stops = np.transpose(profile.run_bounds)
    lengths = np.where(run is None or np.arange(len(starts)) == run, stops - starts, 0)
    origins = starts - (np.cumsum(lengths) - lengths)
    rank = {node.name: i for i, node in enumerate(profile.nodes)}
    ranks = np.array([rank[name] for name in profile.node_names], np.uint32)

    def make_lane(label: str, spans: RecordArray) -> dict[str, Any]:
        return {
            "label": label,
            "start": (spans["start_ns"] - origins[spans["run"]]) / 1000,
            "length": ((spans["stop_ns"] - spans["start_ns"]) / 1000).astype(np.float32),
            "node": ranks[spans["node"]],
            "run": spans["run"].astype(np.uint32),
        }

    tables = profile.span_table, profile.batch_table
    spans, batches = (rows if run is None else rows[rows["run"] == run] for rows in tables)
    lanes = []
    # Nodes run on several threads only in ONNX Runtime's parallel execution mode.
    depths = _get_subgraph_depths(profile)[ranks[spans["node"]]]
    lane_keys = np.stack([spans["thread"], depths], axis=1)
    host = "CPU" if (spans["thread"] < 0).any() else "nodes"
    for thread, depth in np.unique(lane_keys, axis=0).tolist():
        label = "GPU bodies" if depth else "GPU"
        if thread >= 0:
            label = ("bodies" if depth else host) + (f" {thread}" if thread else "")
        lanes.append(make_lane(label, spans[(lane_keys == (thread, depth)).all(axis=1)]))
    if len(batches):
        has_hint = np.array([node.hint is not None for node in profile.nodes])
        is_slow = _find_dominant_batches(batches) & has_hint[ranks[batches["node"]]]
        for thread in range(max(profile.threads, batches["thread"].max() + 1)):
            mask = batches["thread"] == thread
            ranges = {end: batches[end][mask].astype(np.float64) for end in ("begin", "end")}
            batch_fields = {**ranges, "slow": is_slow[mask].astype(np.uint8)}
            lanes.append({**make_lane(f"thread {thread}", batches[mask]), "batches": batch_fields})
    return {"length": lengths.sum() / 1000, "lanes": lanes}


def _get_subgraph_depths(profile: Profile) -> RecordArray:
    parents = {node.name: node.parent for node in profile.nodes}

    def get_depth(name: str) -> int:
        return 0 if (parent := parents[name]) is None else 1 + get_depth(parent)

    return np.array([get_depth(name) for name in parents], np.int32)


def _find_dominant_batches(batches: RecordArray) -> RecordArray:
    """Whether each batch is the longest of its call, and twice the mean of the others."""
    lengths, call = batches["stop_ns"] - batches["start_ns"], batches["span"]
    counts, totals = np.bincount(call)[call], np.bincount(call, lengths)[call]
    longest = np.zeros(call.max() + 1, np.int64)
    np.maximum.at(longest, call, lengths)
    return (lengths == longest[call]) & (lengths * (counts - 1) > 2 * (totals - lengths))
