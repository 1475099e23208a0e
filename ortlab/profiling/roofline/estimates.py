"""Compares measured times with the limits that costs and the machine imply."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ortlab.profiling.roofline.machine_limits import MachineLimits
from ortlab.profiling.roofline.node_costs import Cost, CostModel
from ortlab.profiling.trace import CallTypes

NO_COST_MODEL = "no cost model"
VARYING_SHAPES = "its shapes vary between calls"
NOT_ON_CPU = "no limit for this provider"


class Estimate(NamedTuple):
    """The totals of one run. `NodeTime` documents the fields."""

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


class Roofline:
    """`call_types` has the typical call of each node by name, or None if there is none."""

    def __init__(
        self, model: CostModel, call_types: Mapping[str, CallTypes | None], limits: MachineLimits
    ) -> None:
        self.limits, self._call_types = limits, call_types
        self._weight_names, self._graph_outputs = set(model.weights), model.graph_outputs
        self._costs = {
            name: types and model.compute_cost(name, types) for name, types in call_types.items()
        }
        self._consumer_counts = Counter(n for node in model.nodes.values() for n in set(node.input))
        reads = (item for cost in self._costs.values() if cost for item in cost.reads.items())
        self._weight_bytes = sum(size for name, size in set(reads) if name in self._weight_names)

    def estimate_node(self, name: str, seconds: float, calls: int, is_on_cpu: bool) -> Estimate:
        if (cost := self._costs[name]) is None:
            return Estimate(cost_note=NO_COST_MODEL if self._call_types[name] else VARYING_SHAPES)
        if cost.flops is None or not is_on_cpu:
            note = NO_COST_MODEL if cost.flops is None else NOT_ON_CPU
            return _compute_rates(cost, seconds, calls)._replace(cost_note=note)
        return self._estimate_cost(cost, seconds, calls)

    def estimate_fusion(self, names: Collection[str], seconds: float, calls: int) -> Estimate:
        """Estimate these nodes as one, whose intermediate tensors never reach memory."""
        costs = list(filter(None, map(self._costs.get, names)))
        writes = {name: size for cost in costs for name, size in cost.writes.items()}
        reads = {n: size for cost in costs for n, size in cost.reads.items() if n not in writes}
        inner_counts = Counter(name for cost in costs for name in cost.reads)
        for name in inner_counts.keys() - self._graph_outputs:
            if inner_counts[name] == self._consumer_counts[name]:
                writes.pop(name, None)
        arithmetic_type = max(costs, key=lambda cost: cost.flops or 0).arithmetic_type
        flops = sum(cost.flops or 0 for cost in costs)
        return self._estimate_cost(Cost(flops, arithmetic_type, reads, writes), seconds, calls)

    def _estimate_cost(self, cost: Cost, seconds: float, calls: int) -> Estimate:
        limits = self.limits
        peak_rate = limits.get_peak_rate(cost.arithmetic_type)
        compute = (cost.flops or 0) / peak_rate
        memory = limits.get_transfer_seconds(cost.byte_count)
        # Between two runs, all other weights pass through the cache.
        if own_bytes := sum(size for n, size in cost.reads.items() if n in self._weight_names):
            share = own_bytes / self._weight_bytes
            memory = max(memory, share * limits.get_transfer_seconds(self._weight_bytes))
        limit = calls * max(compute, memory)
        return _compute_rates(cost, seconds, calls)._replace(
            peak_gflops_per_second=peak_rate / 1e9,
            peak_gigabytes_per_second=compute_giga_rate(cost.byte_count, memory),
            limit_seconds=limit,
            bound="compute" if compute > memory else "memory",
            headroom_seconds=max(seconds - limit, 0.0),
        )


def compute_giga_rate(count: int | None, seconds: float) -> float | None:
    return count / seconds / 1e9 if count is not None and seconds else None


def _compute_rates(cost: Cost, seconds: float, calls: int) -> Estimate:
    flops, byte_count = cost.flops and cost.flops * calls, cost.byte_count * calls
    rates = compute_giga_rate(flops, seconds), compute_giga_rate(byte_count, seconds)
    return Estimate(flops, byte_count, *rates)
