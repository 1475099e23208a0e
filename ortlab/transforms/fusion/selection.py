"""Selects the candidate groups that are correct and make a model faster."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from ortlab.compiler.frontend.onnx.template import Precision, Template
from ortlab.engine import Runner, fused_ops
from ortlab.engine.loaded_session import Feeds
from ortlab.engine.progress import ProgressCallback
from ortlab.errors import OrtlabError
from ortlab.transforms.fusion import cost_attribution, evaluation, serialization, symbolic_shapes
from ortlab.transforms.fusion.channels_last import (
    ImageTemplate,
    assign_layouts,
    find_layout_regions,
)
from ortlab.transforms.fusion.cost_attribution import CostDelta, OptimizedNode
from ortlab.transforms.fusion.evaluation import find_incorrect_groups, measure_wall_time
from ortlab.transforms.fusion.serialization import Fusion

logger = logging.getLogger(__name__)

# With feeds:
_MIN_TIME_FRACTION = 1e-4  # A group with less of the model's time is not compiled.
_MIN_IMAGE_TIME_FRACTION = 3e-3  # For a layout region and its repetitions, whose builds are slow.
_MAX_TIME_RATIO = 0.95  # The limit on fused time divided by unfused time.
_MAX_TEMPLATE_TIME_RATIO = 0.99  # Their times are long, and so are measured more precisely.
# Without feeds:
_MIN_ELEMENT_COUNT = 1024
_MIN_ROW_LENGTH = 16
_SCALAR_OPS = frozenset(
    {"Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Mod", "Sinh", "Tan"}
)


class GroupSelector:
    """Filters the candidate `fusions`, and records why it rejects each."""

    def __init__(
        self, original: Runner, accepted: Sequence[Fusion], on_progress: ProgressCallback
    ) -> None:
        """The baseline is the `original` model with the `accepted` fusions."""
        self._original, self._accepted, self._progress = original, list(accepted), on_progress
        self.fusions: list[Fusion] = []
        self.runner = self._create_fused_runner() if accepted else original
        self.seconds: dict[Fusion, tuple[float, float]] = {}
        self.wall_seconds: tuple[float, float] | None = None
        self.rejections: dict[str, str] = {}  # Reasons, by the name of a node.
        self.baseline_nodes = cost_attribution.get_optimized_nodes(self.runner)
        self._replaced: dict[Fusion, set[OptimizedNode]] = defaultdict(set)

    def select_groups(
        self, candidates: list[Fusion], feeds: Feeds | None, precision: Precision
    ) -> None:
        self.fusions = candidates
        owners = {name: fusion for fusion in candidates for name in fusion.names}
        for node in self.baseline_nodes:
            for name in owners.keys() & node.sources:
                self._replaced[owners[name]].add(node)
        if feeds is None:
            self._select_by_heuristics(precision)
        elif candidates:
            self._select_by_timing(feeds)

    def _reject_groups(self, get_reason: Callable[[Fusion], str | None]) -> bool:
        """Remove each group for which `get_reason` returns text. Return whether there was one."""
        reasons = {fusion: get_reason(fusion) for fusion in self.fusions}
        for fusion, reason in reasons.items():
            if reason:
                logger.info("Rejected the group %s: %s", fusion.names, reason)
                self.rejections |= dict.fromkeys(fusion.names, reason)
        self.fusions = [fusion for fusion, reason in reasons.items() if not reason]
        return any(reasons.values())

    def _compile_groups(self) -> None:
        functions = {fusion.function.name: fusion.function for fusion in self.fusions}
        failures = {}
        for index, (name, function) in enumerate(functions.items()):
            self._progress(index, len(functions), "compiling")
            try:
                fused_ops.define_fused_op(function.SerializeToString())
            except OrtlabError as error:
                failures[name] = f"it does not compile: {error}"
        self._reject_groups(lambda fusion: failures.get(fusion.function.name))

    def _create_fused_runner(self) -> Runner:
        source, fusions = self._original.source, assign_layouts(self._accepted + self.fusions)
        return self._original.with_model(serialization.apply_fusions(source, fusions))

    def _compute_cost_deltas(self) -> tuple[Runner, dict[Fusion | None, CostDelta]]:
        runner = self._create_fused_runner()
        nodes = cost_attribution.get_optimized_nodes(runner)
        return runner, cost_attribution.attribute_costs(self.fusions, self.baseline_nodes, nodes)

    def _reject_suspects(self, reason: str) -> None:
        """Reject the groups with an op that a larger built-in fusion may need, or else all."""
        nodes = ((fusion, node) for fusion in self.fusions for node in self._replaced[fusion])
        suspects = {key for key, node in nodes if len(node.sources) > 1 or "Norm" in node.op_type}
        self._reject_groups(lambda fusion: reason if fusion in suspects or not suspects else None)

    def _select_by_heuristics(self, precision: Precision) -> None:
        self._reject_groups(lambda key: _get_rejection_reason(key, self._replaced[key], precision))
        self._compile_groups()
        while self.fusions:
            _, deltas = self._compute_cost_deltas()
            reasons = {key: _describe_added_ops(key, deltas[key]) for key in self.fusions}
            if self._reject_groups(reasons.get):
                continue
            if not deltas[None].get_added_op_types():
                return
            self._reject_suspects("it may cost ONNX Runtime a fusion elsewhere")

    def _select_by_timing(self, feeds: Feeds) -> None:
        (times,) = evaluation.measure_node_times(
            [self.runner], feeds, self._progress, single_round=True
        )
        total, regions = sum(times.values()), find_layout_regions(self.fusions)
        function_seconds = defaultdict[str, float](float)
        for fusion, nodes in self._replaced.items():
            function_seconds[fusion.function.name] += sum(times.get(x.name, 0.0) for x in nodes)

        def get_reason(fusion: Fusion) -> str | None:
            if fusion.graph_index.parent:
                return "feeds cannot check it inside an If, Loop or Scan"
            seconds = sum(times.get(node.name, 0.0) for node in self._replaced[fusion])
            fraction = _MIN_TIME_FRACTION
            if isinstance(fusion.origin, ImageTemplate):
                names = {member.function.name for member in regions[fusion]}
                seconds = sum(function_seconds[name] for name in names)
                fraction = _MIN_IMAGE_TIME_FRACTION
            return "it takes too little time to matter" if seconds <= fraction * total else None

        self._reject_groups(get_reason)
        self._compile_groups()
        failures = find_incorrect_groups(self._original, self.fusions, feeds, self._progress)
        self._reject_groups(failures.get)
        while self.fusions and not self._measure_speedup(feeds):
            self._reject_suspects("the whole model is no faster with it")
        if self.fusions and evaluation.has_new_nonfinite_output(
            self.runner, self._create_fused_runner(), feeds
        ):
            self._reject_groups(lambda _: "the model's output is no longer finite with it")
            self.wall_seconds = None

    def _measure_speedup(self, feeds: Feeds) -> bool:
        """Reject the groups that are slower. Return whether the rest speed up the model."""
        runner, deltas = self._compute_cost_deltas()
        before, after = evaluation.measure_node_times([self.runner, runner], feeds, self._progress)
        changed = {node.name for delta in deltas.values() for node in (*delta.before, *delta.after)}
        after = evaluation.normalize_times(after, before, changed)
        self.seconds = {key: deltas[key].get_seconds(before, after) for key in self.fusions}
        peers = _find_peers(self.fusions)

        def get_reason(fusion: Fusion) -> str | None:
            old, new = (sum(self.seconds[key][i] for key in peers[fusion]) for i in (0, 1))
            is_template = isinstance(fusion.origin, Template)
            if new < (_MAX_TEMPLATE_TIME_RATIO if is_template else _MAX_TIME_RATIO) * old:
                return None
            return _describe_added_ops(fusion, deltas[fusion]) or "it is no faster"

        if self._reject_groups(get_reason):
            runner = self._create_fused_runner()
        if self.fusions:
            self.wall_seconds = measure_wall_time(self.runner, runner, feeds, self._progress)
        return self.wall_seconds is not None


def _find_peers(fusions: Sequence[Fusion]) -> dict[Fusion, list[Fusion]]:
    """Return, for each group, the groups that are kept or rejected together with it.

    Without one of its groups, a channels-last region would need layout conversions. The times of
    repeated layers are added, since a small gain is within the noise of one node.
    """
    peers: dict[Hashable, list[Fusion]] = defaultdict(list)
    for fusion, region in find_layout_regions(fusions).items():
        key: Hashable = region[0]
        if len(region) == 1 and isinstance(fusion.origin, Template):
            shapes = (fusion.graph_index.get_extents(name) or () for name in fusion.node.input)
            sizes = tuple(size for shape in shapes for size in shape if isinstance(size, int))
            key = fusion.function.name, sizes
        peers[key].append(fusion)
    return {fusion: members for members in peers.values() for fusion in members}


def _describe_added_ops(fusion: Fusion, delta: CostDelta) -> str | None:
    label = fusion.node.op_type.rpartition("_")[0] + "_"  # The rest of the name varies by layout.
    added = [op_type for op_type in delta.get_added_op_types() if not op_type.startswith(label)]
    return f"it costs a fusion or a change of layout: {', '.join(added)}" if added else None


def _get_rejection_reason(
    fusion: Fusion, replaced: set[OptimizedNode], precision: Precision
) -> str | None:
    """Return why `fusion` may not be faster. The heuristic counts passes over memory."""
    if isinstance(group := fusion.origin, Template):
        return None if group.is_profitable(precision) else "it is not known to be faster"
    contexts = group.contexts.values()
    if len(replaced) <= len(group.outputs):
        return "it saves no pass over memory"
    elements = (element for context in contexts for element in context.elements if element)
    if not any(element.kind == "float" for element in elements):
        return "it has no floats, so may only work on shapes"
    shapes = map(group.graph_index.get_extents, group.inputs)
    if max(map(_get_max_element_count, shapes)) < _MIN_ELEMENT_COUNT:
        return "its tensors are small"
    if group.row and _get_max_element_count(group.row) < _MIN_ROW_LENGTH:
        return "its rows are short"
    if scalar_ops := sorted(_SCALAR_OPS.intersection(context.node.op_type for context in contexts)):
        return f"{scalar_ops[0]} is not vectorised"
    return None


def _get_max_element_count(extents: symbolic_shapes.Extents | None) -> float:
    """Return an upper bound on the size of a tensor of shape `extents`."""
    if extents is None:
        return math.inf
    sizes = [size if isinstance(size, int) else math.inf for size in extents]
    return 0 if 0 in sizes else math.prod(sizes)
