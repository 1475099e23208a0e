"""Running a model under ONNX Runtime's profiler and the batch recorder."""

import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from ortlab.binding.devices import CUDA
from ortlab.engine import BatchRecorder, Runner, SessionOverrides
from ortlab.errors import ModelError
from ortlab.graph import get_subgraphs, walk_nodes
from ortlab.profiling.gpu_timer import GpuTimer
from ortlab.profiling.recorded_runner import RecordedRunner, Workload
from ortlab.profiling.span_buffer import MAX_SPANS, RecordArray, SpanBuffer
from ortlab.profiling.trace import Trace

# The first run builds kernels, and the second fixes ONNX Runtime's memory pattern.
WARM_UP_RUNS = 2
# The profiler keeps every event until its session ends, so many runs need several sessions.
_SPANS_PER_SESSION = 50_000


@dataclass
class Recording:
    trace: Trace
    buffer: SpanBuffer = field(default_factory=SpanBuffer)
    dropped_batch_count: int = 0
    repetition_count: int = 0  # One repetition of a function may run the model many times.

    def describe_dropped(self) -> list[str]:
        """Return a sentence for each category of measurement that was discarded."""
        buffer, notes = self.buffer, []
        if buffer.dropped_span_count:
            notes.append(
                f"Only the first {len(buffer.run_bounds):,} of {buffer.run_count:,} runs are in "
                f"the timeline and the batches: {buffer.dropped_span_count:,} spans were dropped."
            )
        if (stride := buffer.stride) > 1:
            notes.append(f"Medians are over {len(buffer.samples)} runs: one in every {stride:,}.")
        if count := self.dropped_batch_count:
            notes.append(f"{count:,} batches were dropped: a run can record {MAX_SPANS:,}.")
        return notes


def record_runs(runner: Runner, workload: Workload, runs: int, batches: int = 0) -> Recording:
    """Time `runs` repetitions of `workload`. A nonzero `batches` overrides every batch count."""
    with tempfile.TemporaryDirectory(prefix="ortlab-") as directory:
        gpu_timer = GpuTimer(runner, Path(directory)) if runner.device is CUDA else None
        runner = gpu_timer.runner if gpu_timer else runner
        nodes = list(walk_nodes(runner.source.proto))
        # A subgraph's iteration count is known only after a run.
        has_subgraphs = any(any(get_subgraphs(node)) for node in nodes)
        is_dynamic = has_subgraphs or callable(workload)
        recording = Recording(Trace({node.name for node in nodes}, has_varying_shapes=is_dynamic))
        span_count = _SPANS_PER_SESSION if is_dynamic else len(nodes)
        while (remaining := runs - recording.repetition_count) > 0:
            run_count = min(remaining, max(1, _SPANS_PER_SESSION // (span_count + 2)))
            span_count = _record_session(recording, runner, gpu_timer, workload, run_count, batches)
    return recording


def _record_session(
    recording: Recording,
    runner: Runner,
    gpu_timer: GpuTimer | None,
    workload: Workload,
    max_repetitions: int,
    batch_count: int,
) -> int:
    """Add up to `max_repetitions` to `recording`, and return the span count of one."""
    recorder = BatchRecorder(MAX_SPANS)
    overrides = SessionOverrides(batch_count=batch_count, recorder=recorder)
    with tempfile.TemporaryDirectory(prefix="ortlab-") as directory:
        session = runner.load_session(
            overrides=overrides,
            enable_profiling=True,
            profile_file_prefix=str(Path(directory, "trace")),
            **(gpu_timer.session_options if gpu_timer else {}),
        )
        records: list[RecordArray] = []
        timestamps: list[list[int]] = []

        def collect_records() -> None:
            records.append(recorder.drain_records())
            timestamps.append(gpu_timer.read_timestamps(overrides.events) if gpu_timer else [])

        recorded_runner = RecordedRunner(runner, session, collect_records)
        try:
            while len(records) < WARM_UP_RUNS:
                recorded_runner.run_workload(workload)
            warm_up_count, dropped_in_warm_up = len(records), recorder.dropped
            records.clear()
            timestamps.clear()
            repetition_count = record_count = 0
            while repetition_count < max_repetitions and record_count < MAX_SPANS:
                previous_count = len(records)
                recorded_runner.run_workload(workload)
                repetition_count += 1
                record_count += sum(map(len, records[previous_count:]))
        finally:  # Otherwise the session's destructor writes the trace to a deleted directory.
            path = Path(session.inference.end_profiling())
        recording.dropped_batch_count += recorder.dropped - dropped_in_warm_up
        origin = session.inference.get_profiling_start_time_ns() - _measure_clock_offset()
        thread_indices: dict[int, int] = {}
        span_count = read_count = 0
        for index, run in enumerate(recording.trace.read_runs(path, origin), -warm_up_count):
            if index >= 0:
                span_count += len(run.calls) + len(records[index])
                read_count += 1
                if gpu_timer:
                    run = gpu_timer.apply_timestamps(run, timestamps[index], recording.trace)
                recording.buffer.add_run(run, records[index], thread_indices)
    # The profiler omits the last runs if it reaches its event limit.
    complete_count = repetition_count * read_count // len(records)
    if not complete_count:
        raise ModelError(
            "One run of this model calls too many nodes to profile: ONNX Runtime's profiler stops "
            f"at a million events, including {warm_up_count} warm-up runs. Use shorter `feeds`."
        )
    recording.repetition_count += complete_count
    return span_count // complete_count


def _measure_clock_offset() -> int:
    """Return the profiler's wall clock minus the recorder's monotonic clock, in nanoseconds."""
    readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(16)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2
