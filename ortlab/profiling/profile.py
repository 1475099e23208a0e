"""A model's execution time, by node and by ParallelFor batch."""

import functools
import operator
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortlab.binding.devices import CPU
from ortlab.engine import Runner
from ortlab.engine.binder import collect_op_keys, get_current_bindings
from ortlab.engine.snapshot import KernelSnapshot, copy_feeds
from ortlab.errors import OrtlabError
from ortlab.graph import walk_nodes
from ortlab.graph.message_formatting import format_count
from ortlab.profiling.chrome_trace import format_chrome_trace
from ortlab.profiling.load_balance import compute_balances
from ortlab.profiling.node_provenance import find_source_nodes
from ortlab.profiling.recorded_runner import Workload
from ortlab.profiling.recording import Recording, record_runs
from ortlab.profiling.roofline.estimates import Roofline
from ortlab.profiling.roofline.machine_limits import MachineLimits
from ortlab.profiling.roofline.node_costs import CostModel
from ortlab.profiling.sweep import SweepPoint, resolve_batch_counts, sweep_batch_counts
from ortlab.profiling.timing import Timing, format_duration

# Runs disagree widely if their interquartile range exceeds both of these.
_MAX_RELATIVE_SPREAD = 0.25
_MAX_SPREAD_SECONDS = 1e-4
# A node's cost is that of the shapes that this share of its calls have.
_TYPICAL_SHAPE_SHARE = 0.51


class NodeTime(NamedTuple):
    """One node of the graph as ONNX Runtime ran it.

    `seconds` is the median over runs of all its `calls` in a run, excluding its subgraphs' nodes,
    and `spread` is the interquartile range. `sources` names the nodes of the original model that
    it derives from, and `parent` the enclosing If, Loop or Scan.

    The fields from `batches` to `hint` describe the median call of an ortlab op, and are None for
    other nodes. `thread_use` is the fraction of thread time spent in batches, `imbalance` the
    busiest thread's work divided by an even share, and `outside_seconds` the time in which no
    batch ran.

    `flops` and `bytes` are the arithmetic and the memory traffic of one run, and the `per_second`
    fields their achieved and peak rates on this machine. `limit_seconds` is the time at the peak
    that `bound` names, "compute" or "memory", and `headroom_seconds` the excess over it. Where
    these are None, `cost_note` gives the reason.
    """

    name: str
    op_type: str
    seconds: float
    spread: float
    calls: int
    input_shapes: tuple[str, ...]
    output_shapes: tuple[str, ...]
    provider: str
    sources: tuple[str, ...]
    parent: str | None
    batches: int | None = None
    thread_use: float | None = None
    imbalance: float | None = None
    outside_seconds: float | None = None
    hint: str | None = None
    flops: int | None = None
    bytes: int | None = None
    gflops_per_second: float | None = None
    gigabytes_per_second: float | None = None
    peak_gflops_per_second: float | None = None
    peak_gigabytes_per_second: float | None = None
    limit_seconds: float | None = None
    bound: str | None = None
    headroom_seconds: float | None = None
    cost_note: str | None = None


class Span(NamedTuple):
    """One call of one node. Times are on the clock of `time.monotonic_ns`. Thread -1 is the GPU."""

    node: str
    run: int
    thread: int
    start_ns: int
    stop_ns: int


class Batch(NamedTuple):
    """The items from `begin` up to `end`, of `total`, in one call of an ortlab op.

    Thread 0 called `run`; `native_id` is the operating system's thread ID. `span` is the
    index of the call in `Profile.spans`, which uses the same clock.
    """

    node: str
    run: int
    thread: int
    begin: int
    end: int
    start_ns: int
    stop_ns: int
    total: int
    span: int
    native_id: int


class Change(NamedTuple):
    """A node's median seconds in two profiles. None where it is absent."""

    name: str
    op_type: str
    before: float | None
    after: float | None
    change: float


class Profile:
    """The result of `Session.profile`. `ortlab.show` draws it.

    `nodes`, `spans` and `batches` are lists of named tuples, which `pandas.DataFrame` accepts.

    Attributes:
        nodes: The timing of each node of the optimized graph, slowest first.
        seconds: The duration of the median run.
        runs: The number of timed runs.
        threads: The size of the session's thread pool.
        dropped: A sentence for each category of measurement that exceeded the storage limit.
        load_warning: A sentence if the machine was busy, so that the times are unreliable; or None.

    Example:
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 9, opset_import: ["": 18]>'
        ...     "g (float[8] x) => (float[8] y) { y = Exp(x) }"
        ... )
        >>> profile = ortlab.Session(model).profile({"x": np.ones(8, "f4")}, runs=3)
        >>> profile.nodes[0].op_type
        'Exp'
    """

    def __init__(
        self, runner: Runner, feeds: Workload, recording: Recording, requested_runs: int = 1
    ) -> None:
        self.runner, self.feeds = runner, feeds if callable(feeds) else copy_feeds(feeds)
        self.requested_runs = requested_runs
        buffer = recording.buffer
        self.runs, self.threads = buffer.run_count, recording.trace.thread_count
        self.seconds = float(np.median([sample.duration_ns for sample in buffer.samples])) / 1e9
        self.dropped = recording.describe_dropped()
        # The arrays behind `spans` and `batches`. Their "node" field indexes `node_names`.
        self.node_names, self.run_bounds = list(buffer.node_indices), buffer.run_bounds
        self.span_table, self.batch_table = buffer.calls, buffer.batches
        self.nodes = sorted(self._compute_node_times(recording), key=lambda node: -node.seconds)
        self.load_warning = self._describe_load(recording)
        self._description = _describe_profile(runner, self.runs)
        self.kernel_snapshot = KernelSnapshot(runner.source.proto)

    @functools.cached_property
    def spans(self) -> list[Span]:
        """Every call of every node, by start time."""
        rows = self.span_table[list(Span._fields)].tolist()
        return [Span(self.node_names[index], *fields) for index, *fields in rows]

    @functools.cached_property
    def batches(self) -> list[Batch]:
        """Every batch of every ortlab op, by start time."""
        rows = self.batch_table[list(Batch._fields)].tolist()
        return [Batch(self.node_names[index], *fields) for index, *fields in rows]

    @property
    def hints(self) -> dict[str, str]:
        """Advice for each node whose batches underuse the threads, by node name."""
        return {node.name: node.hint for node in self.nodes if node.hint}

    def node(self, name: str) -> NodeTime:
        """Look up the timing of a node.

        Args:
            name: The name of a node that ran, or of one of its sources.

        Returns:
            The record of that node, or of the fused node that replaced it.

        Raises:
            OrtlabError: No such node ran.
        """
        matches = [node for node in self.nodes if node.name == name]
        if matches := matches or [node for node in self.nodes if name in node.sources]:
            return matches[0]
        raise OrtlabError(f"No node called {name!r} ran. `profile.nodes` lists those that did.")

    def by_source(self) -> dict[str, float]:
        """Attribute times to the nodes of the original model.

        Returns:
            Seconds by node name. The sources of a fused node share its time equally.
        """
        seconds: dict[str, float] = {}
        for node in self.nodes:
            for source in node.sources:
                seconds[source] = seconds.get(source, 0.0) + node.seconds / len(node.sources)
        return seconds

    def diff(self, before: "Profile") -> list[Change]:
        """Compare each node's time with an earlier profile.

        Args:
            before: The earlier profile.

        Returns:
            A record for each node of either profile, the largest change first.
        """
        matches, removed = self.match_nodes(before)
        changes = []
        for name, op_type, seconds, *_ in self.nodes:
            previous = matches[name].seconds if name in matches else None
            changes.append(Change(name, op_type, previous, seconds, seconds - (previous or 0.0)))
        changes += [Change(n.name, n.op_type, n.seconds, None, -n.seconds) for n in removed]
        return sorted(changes, key=lambda record: -abs(record.change))

    def match_nodes(self, before: "Profile") -> tuple[dict[str, NodeTime], list[NodeTime]]:
        """Pair this profile's nodes with those of an earlier profile.

        Args:
            before: The earlier profile.

        Returns:
            The records of `before` by the name of their node here, and its unmatched records.
        """
        unmatched = {node.name: node for node in before.nodes}
        matches = {}
        # The optimizer numbers the names that it generates, so sources are the more stable key.
        for fields in (("name", "sources"), ("op_type", "sources"), ("name",)):
            get_key = operator.attrgetter(*fields)
            candidates = {get_key(node): node.name for node in unmatched.values()}
            for node in self.nodes:
                if node.name not in matches and get_key(node) in candidates:
                    matches[node.name] = unmatched.pop(candidates.pop(get_key(node)))
        return matches, list(unmatched.values())

    def sweep(self, node: str, counts: Iterable[int] | None = None) -> list[SweepPoint]:
        """Time a node of an ortlab op at several batch counts.

        Args:
            node: The node's name.
            counts: The batch counts. The default is powers of two up to the number of work items.

        Returns:
            A named tuple for each count, with `batches`, `seconds` and `spread`.

        Raises:
            OrtlabError: The node is not an ortlab op, or a count is not a positive integer.
        """
        timings = sweep_node(self, node, counts)
        return [SweepPoint(count, t.median, t.spread) for count, t in timings.items()]

    def to_chrome_trace(self) -> str:
        """Return the spans and batches as JSON in the Chrome trace format."""
        args = {n.name: {"op_type": n.op_type, "sources": n.sources} for n in self.nodes}
        tables = self.span_table, self.batch_table
        return format_chrome_trace(self.node_names, args, self.run_bounds, *tables)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the spans and batches in the Chrome trace format, which Perfetto opens.

        Args:
            path: The JSON file to write.

        Raises:
            OrtlabError: The file cannot be written.
        """
        try:
            Path(path).write_text(self.to_chrome_trace())
        except OSError as error:
            raise OrtlabError(f"Cannot write {os.fspath(path)!r}: {error.strerror}.") from error

    def __repr__(self) -> str:
        return self._description

    def _compute_node_times(self, recording: Recording) -> Iterable[NodeTime]:
        samples, trace = recording.buffer.samples, recording.trace
        seconds, calls = np.zeros((2, len(samples), len(self.node_names)))
        for index, sample in enumerate(samples):
            seconds[index, : len(sample.self_ns)] = sample.self_ns / 1e9
            calls[index, : len(sample.call_counts)] = sample.call_counts
        lower, median, upper = np.quantile(seconds, [0.25, 0.5, 0.75], axis=0).tolist()
        call_counts = np.quantile(calls, 0.5, axis=0, method="higher").astype(int).tolist()
        balances = compute_balances(self.span_table, self.batch_table, self.threads)
        original, optimized = self.runner.source.proto, self.runner.get_optimized_model()
        sources = find_source_nodes(original, optimized)
        call_types = {
            name: trace.get_typical_types(name, 1.0 if count > 1 else _TYPICAL_SHAPE_SHARE)
            for name, count in zip(self.node_names, call_counts, strict=True)
        }
        cost_model = CostModel(optimized, original.functions)
        self.roofline = Roofline(cost_model, call_types, MachineLimits(self.threads))
        for index, name in enumerate(self.node_names):
            is_on_cpu = trace.node_info[name].provider == CPU.execution_provider
            estimate = self.roofline.estimate_node(
                name, median[index], call_counts[index], is_on_cpu
            )
            yield NodeTime(
                name,
                seconds=median[index],
                spread=upper[index] - lower[index],
                calls=call_counts[index],
                sources=sources.get(name, ()),
                parent=trace.parents.get(name),
                **trace.node_info[name]._asdict(),
                **(balances[index]._asdict() if index in balances else {}),
                **estimate._asdict(),
            )

    def _describe_load(self, recording: Recording) -> str | None:
        durations = [sample.duration_ns / 1e9 for sample in recording.buffer.samples]
        lower, upper = np.quantile(durations, [0.25, 0.75]).tolist()
        max_spread = max(_MAX_RELATIVE_SPREAD * self.seconds, _MAX_SPREAD_SECONDS)
        # Under a steady load, runs take equally long, but different nodes are delayed in each.
        spread = max(upper - lower, sum(node.spread for node in self.nodes) / 2)
        if spread > max_spread and not callable(self.feeds):  # A function's steps differ by design.
            extent = f"{format_duration(min(durations))} to {format_duration(max(durations))}"
            return f"The machine was busy: node times vary widely, and runs took from {extent}."
        if self.roofline.limits.is_disturbed:
            return "The machine was busy when its limits were measured, so headroom may be too low."
        return None


def profile_model(runner: Runner, feeds: Workload, runs: int = 10) -> Profile:
    """Time `runs` runs of a model after warm-up, in a separate session."""
    if not isinstance(runs, int | np.integer) or runs < 1:
        raise OrtlabError(f"runs must be a whole number of 1 or more, not {runs!r}.")
    return Profile(runner, feeds, record_runs(runner, feeds, int(runs)), int(runs))


def sweep_node(profile: Profile, node: str, counts: Iterable[int] | None) -> dict[int, Timing]:
    """Return the timing of `node` by batch count."""
    record = profile.node(node)
    if record.batches is None:
        subject = f"The {record.op_type} node {node!r}"
        raise OrtlabError(f"{subject} has no batches to vary: only ortlab ops do.")
    mask = profile.batch_table["node"] == profile.node_names.index(record.name)
    counts = resolve_batch_counts(counts, int(profile.batch_table["total"][mask].max()))
    return sweep_batch_counts(profile.runner, profile.feeds, record.name, counts, record.seconds)


def _describe_profile(runner: Runner, run_count: int) -> str:
    """Omit what varies between machines: the optimized graph, and the result of tuning."""
    model, ops = runner.source.proto, []
    counts = Counter((node.domain, node.op_type) for node in walk_nodes(model))
    for (domain, name, _), binding in get_current_bindings(collect_op_keys(model)).items():
        if CPU in binding.current_kernels and binding.get_devices([runner.device]) == (CPU,):
            kernel = "tuned" if binding.tuning else f"kernel {binding.current_kernels[CPU].name}"
            ops.append(f"{name} ({format_count(counts[domain, name], 'node')}, {kernel})")
    runs, nodes = format_count(run_count, "run"), format_count(counts.total(), "node")
    suffix = "" if runner.device is CPU else ", on the GPU"
    text = f"Profile of {runs} of a model with {nodes}{suffix}"
    return f"{text}; batches of {', '.join(sorted(ops))}" if ops else text
