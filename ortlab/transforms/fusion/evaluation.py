"""Validates and times fused groups on real feeds."""

import logging
import math
import operator
import statistics
import tempfile
from collections import Counter
from collections.abc import Container, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from ortlab.engine import BatchRecorder, Runner, SessionOverrides
from ortlab.engine.loaded_session import Feeds, LoadedSession
from ortlab.engine.progress import ProgressCallback
from ortlab.errors import CompileError, KernelError, ModelError, SignatureError
from ortlab.graph.names import create_name_generator
from ortlab.graph.source import LoadedModel, copy_model
from ortlab.graph.traversal import walk_nodes
from ortlab.profiling import timing, trace
from ortlab.transforms.fusion.channels_last import assign_layouts, create_isolated_call
from ortlab.transforms.fusion.cost_attribution import Times
from ortlab.transforms.fusion.serialization import Fusion, add_functions
from ortlab.verify.comparator import Distance, compute_distance
from ortlab.verify.incremental_runner import IncrementalRunner, seed_random_ops
from ortlab.verify.values import is_inexact_tensor

logger = logging.getLogger(__name__)

# By the bits of the narrowest float that a group touches; see `Distance.relative`.
TOLERANCES = {64: 1e-6, 32: 1e-3, 16: 5e-2, None: 0.0}
_MIN_ROUNDS, _MAX_ROUNDS = 4, 40
_BUDGET_SECONDS = 4.0
_MAX_EVENTS = 100_000
_MIN_UNCHANGED_NODES = 20
_MIN_UNCHANGED_SHARE = 0.3  # Of the time. A few short nodes say little about the rest.
_MAX_ATTEMPTS = 3
# Otherwise the idle session's threads spin, and slow down the other session.
_NO_SPINNING = {"session.force_spinning_stop": "1"}


def find_incorrect_groups(
    runner: Runner, fusions: Sequence[Fusion], feeds: Feeds, progress: ProgressCallback
) -> dict[Fusion, str]:
    """Compare each group with its unfused nodes, on inputs from the unfused model.

    Errors cannot propagate between groups, where an ill-conditioned model would amplify them.
    """
    proto = copy_model(runner.source.proto)
    names, fused_outputs = create_name_generator(proto), {}
    stored_fusions = assign_layouts(fusions)
    add_functions(proto, stored_fusions)
    for fusion, stored in zip(fusions, stored_fusions, strict=True):
        fused_outputs[fusion] = [*map(names.make_unique_name, fusion.node.output)]
        proto.graph.node.extend(create_isolated_call(fusion, stored, fused_outputs[fusion], names))
    requested = [name for key in fusions for name in (*key.node.output, *fused_outputs[key])]
    recorder = BatchRecorder(1)  # A record shows that a kernel ran, and not its fallback.
    combined = runner.with_model(LoadedModel(proto, runner.source.directory))
    incremental = IncrementalRunner(combined, SessionOverrides(recorder=recorder), feeds, requested)
    rejections = {}
    for index, fusion in enumerate(fusions):
        progress(index, len(fusions), "checking")
        expected = list(incremental.fetch_values(list(fusion.node.output)))
        recorder.drain_records()
        try:
            actual = list(incremental.fetch_values(fused_outputs[fusion]))
        except (CompileError, KernelError, SignatureError) as error:
            logger.info("The group %s fails: %s", fusion.names, error)
            rejections[fusion] = "it fails on these feeds"
            continue
        if compute_distance(expected, actual).relative > TOLERANCES[fusion.float_bits]:
            rejections[fusion] = "its result differs from ONNX Runtime's"
        elif not len(recorder.drain_records()) and all(output.size for output in actual):
            rejections[fusion] = "these feeds contradict the shapes that the model declares"
    return rejections


def measure_output_errors(original: Runner, fused: Runner, feeds: Feeds) -> dict[str, Distance]:
    """Return the distance of each output of the fused model from the original's."""
    outputs = []
    for runner in (original, fused):
        proto = copy_model(runner.source.proto)
        seed_random_ops(proto)
        seeded = runner.with_model(LoadedModel(proto, runner.source.directory))
        outputs.append(seeded.load_session().run(None, feeds))
    names = [output.name for output in original.source.proto.graph.output]
    return dict(zip(names, map(compute_distance, *outputs), strict=True))


def has_new_nonfinite_output(original: Runner, fused: Runner, feeds: Feeds) -> bool:
    """An ill-conditioned model can turn the rounding of a correct group into 0 / 0."""

    def find_finite_outputs(runner: Runner) -> list[bool]:
        outputs = runner.load_session().run(None, feeds)
        return [not is_inexact_tensor(x) or bool(np.isfinite(x).all()) for x in outputs]

    is_finite = find_finite_outputs(fused)
    return not all(is_finite) and any(map(operator.gt, find_finite_outputs(original), is_finite))


def measure_node_times(
    runners: list[Runner], feeds: Feeds, progress: ProgressCallback, *, single_round: bool = False
) -> list[Times]:
    """Measure each node's minimum time over interleaved runs of each model.

    A burst of system load then affects only the nodes that it overlaps in one run.
    """
    node_count = max(sum(1 for _ in walk_nodes(runner.source.proto)) for runner in runners)
    max_rounds = max(_MIN_ROUNDS, min(_MAX_ROUNDS, _MAX_EVENTS // node_count))
    with tempfile.TemporaryDirectory(prefix="ortlab-") as directory, ExitStack() as stack:
        sessions = []
        for index, runner in enumerate(runners):
            prefix = str(Path(directory, str(index)))
            session = runner.load_session(
                config=_NO_SPINNING, enable_profiling=True, profile_file_prefix=prefix
            )
            # Otherwise a session writes its trace on destruction, after the directory is deleted.
            stack.callback(session.inference.end_profiling)
            sessions.append(session)
        _time_sessions(sessions, feeds, 1 if single_round else max_rounds, progress)
        paths = [Path(session.inference.end_profiling()) for session in sessions]
        return [*map(_read_min_times, (runner.source.proto for runner in runners), paths)]


def measure_wall_time(
    before: Runner, after: Runner, feeds: Feeds, progress: ProgressCallback
) -> tuple[float, float] | None:
    """Return both models' unprofiled run times, or None unless `after` wins most rounds.

    Node times include profiler overhead, and exclude the time between nodes.
    """
    rounds: list[tuple[float, ...]] = []
    for _ in range(_MAX_ATTEMPTS):  # With new sessions, since one can be consistently slow.
        sessions = [runner.load_session(config=_NO_SPINNING) for runner in (before, after)]
        samples = _time_sessions(sessions, feeds, _MAX_ROUNDS, progress)
        rounds += list(zip(*samples, strict=True))[1:]
        del sessions
        if (ratio := statistics.median(new / old for old, new in rounds)) < 1:
            baseline = statistics.median(old for old, _ in rounds)
            return baseline, baseline * ratio
    return None


def _time_sessions(
    sessions: Sequence[LoadedSession], feeds: Feeds, max_rounds: int, progress: ProgressCallback
) -> list[list[float]]:
    """Return the wall time of each session in each interleaved round."""
    return timing.sample_interleaved(
        [partial(_sample_run, session, feeds) for session in sessions],
        max_rounds,
        min_rounds=_MIN_ROUNDS,
        budget_seconds=_BUDGET_SECONDS,
        on_round=lambda index: progress(index, max(index + 1, _MIN_ROUNDS), "timing"),
    )


def _sample_run(session: LoadedSession, feeds: Feeds) -> list[float]:
    return [timing.time_call(lambda: session.run(None, feeds))]


def normalize_times(times: Times, reference: Times, changed: Container[str]) -> Times:
    """Scale `times` to `reference` by the weighted median ratio of the nodes not in `changed`.

    On a loaded machine one session may be uniformly slower, for reasons unrelated to fusion.
    """
    unchanged = [name for name in times if name not in changed and reference.get(name)]
    pairs = [(times[name] / reference[name], reference[name]) for name in unchanged if times[name]]
    share = sum(weight for _, weight in pairs) / (sum(reference.values()) or 1)
    if len(pairs) < _MIN_UNCHANGED_NODES or share < _MIN_UNCHANGED_SHARE:
        return times
    ratios, weights = zip(*pairs, strict=True)
    slowdown = float(np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf"))
    return {name: seconds / slowdown for name, seconds in times.items()}


def _read_min_times(model: onnx.ModelProto, path: Path) -> Times:
    min_times: Times = {}
    for run in trace.Trace({node.name for node in walk_nodes(model)}).read_runs(path, 0):
        totals = Counter[str]()
        for event in run.calls:
            totals[event.name] += event.self_ns
        for name, nanoseconds in totals.items():
            min_times[name] = min(nanoseconds / 1e9, min_times.get(name, math.inf))
    if not min_times:
        raise ModelError("`feeds` execute too many nodes to profile. Pass shorter inputs.")
    return min_times
