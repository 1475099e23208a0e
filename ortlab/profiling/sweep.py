"""Timing one node at several batch counts."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from ortlab.engine import Runner
from ortlab.engine.loaded_session import Feeds
from ortlab.errors import OrtlabError
from ortlab.graph.subgraph_extraction import SubgraphExtractor, make_type_proto
from ortlab.profiling.recorded_runner import Workload
from ortlab.profiling.recording import record_runs
from ortlab.profiling.timing import Timing, sample_interleaved

_SECONDS_PER_COUNT = 0.1
_MAX_DEFAULT_BATCHES = 1024


class SweepPoint(NamedTuple):
    """A node's median time per run, and its interquartile range, at one batch count."""

    batches: int
    seconds: float
    spread: float


def resolve_batch_counts(counts: Iterable[int] | None, item_count: int) -> list[int]:
    """Validate `counts` and clamp them to `item_count`. The default is powers of two."""
    item_count = max(item_count, 1)
    if counts is None:
        limit = min(item_count, _MAX_DEFAULT_BATCHES)
        counts = [1 << power for power in range((limit - 1).bit_length())] + [limit]
    counts = list(counts)
    if not all(isinstance(count, int | np.integer) and count >= 1 for count in counts):
        raise OrtlabError(f"Batch counts must be whole numbers of 1 or more, not {counts!r}.")
    return list(dict.fromkeys(min(int(count), item_count) for count in counts))


def sweep_batch_counts(
    runner: Runner, feeds: Workload, node_name: str, counts: list[int], estimated_seconds: float
) -> dict[int, Timing]:
    """Time a node at each of the batch `counts`."""
    run_count, round_count = 5, 1  # Each round loads a session, which is slow for a full model.
    if not callable(feeds) and (isolated := _isolate_node(runner, feeds, node_name)):
        (runner, feeds), round_count = isolated, 2
        run_count = int(np.clip(_SECONDS_PER_COUNT / max(estimated_seconds, 1e-6), 5, 50))

    def sample_node(batch_count: int) -> list[float]:
        buffer = record_runs(runner, feeds, math.ceil(run_count / round_count), batch_count).buffer
        return [sample.self_ns[buffer.node_indices[node_name]] / 1e9 for sample in buffer.samples]

    samples = sample_interleaved([partial(sample_node, count) for count in counts], round_count)
    return dict(zip(counts, map(Timing.from_samples, samples), strict=True))


def _isolate_node(runner: Runner, feeds: Feeds, node_name: str) -> tuple[Runner, Feeds] | None:
    """Return a runner for the node alone and its feeds, or None if it is in a subgraph."""
    extractor = SubgraphExtractor(runner.source, feeds)
    indices = [index for index, node in enumerate(extractor.nodes) if node.name == node_name]
    if not indices:
        return None
    names = extractor.get_input_names(indices)
    values = {name: feeds[name] for name in names if name in feeds}
    if computed := [name for name in names if name not in feeds]:
        outputs = runner.load_session(computed).run(computed, feeds)
        values.update(zip(computed, outputs, strict=True))
    types = {name: make_type_proto(value) for name, value in values.items()}
    return runner.with_model(extractor.extract_model(indices, types)), values
