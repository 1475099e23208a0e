"""Finding where two models, or two kernels in one model, first produce different tensors."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import onnx

from ortlab.engine import Runner, SessionOverrides
from ortlab.engine.loaded_session import Feeds
from ortlab.engine.snapshot import KernelSnapshot, copy_feeds
from ortlab.errors import ModelError, OrtlabError
from ortlab.graph import get_initializers, get_output_names, validate_structure
from ortlab.graph.message_formatting import format_count
from ortlab.verify.comparator import compute_distance
from ortlab.verify.incremental_runner import IncrementalRunner, seed_random_ops
from ortlab.verify.values import Array, is_inexact_tensor

# Rounding error accumulates over layers, so these are far above one ULP.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
_NARROW_FLOAT_TOLERANCE = 0.25


class TensorError(NamedTuple):
    """The error of one tensor between two models.

    `node` is its producer in the first model, and `other_node` in the second. `relative` divides
    each error by the element's magnitude plus the tensor's mean magnitude, and is infinite if the
    shapes differ or only one side is finite. `worst` is the index of the largest relative error.
    """

    tensor: str
    node: str
    op_type: str
    other_node: str
    absolute: float
    relative: float
    worst: tuple[int, ...] | None
    differs: bool


@dataclass(frozen=True)
class ModelUnderTest:
    """A model, and the kernels that it runs with. `name` identifies both in a view."""

    runner: Runner
    overrides: SessionOverrides
    name: str

    @property
    def graph(self) -> onnx.GraphProto:
        return self.runner.source.proto.graph

    @property
    def input_names(self) -> set[str]:
        return {value.name for value in self.graph.input}

    @property
    def output_names(self) -> list[str]:
        return get_output_names(self.graph)

    def create_runner(self, feeds: Feeds, names: Iterable[str]) -> IncrementalRunner:
        return IncrementalRunner(self.runner, self.overrides, feeds, names)

    def run_whole_model(self, feeds: Feeds, output_names: list[str]) -> list[Any]:
        """Outputs from a single run, in which ONNX Runtime applies its fusions."""
        seeded = self.runner.with_model(self.runner.source)  # It holds a copy of the model.
        seed_random_ops(seeded.source.proto)
        session = seeded.load_session(overrides=self.overrides, enable_cpu_mem_arena=False)
        return session.run(output_names, {n: feeds[n] for n in self.input_names & feeds.keys()})

    def validate_feeds(self, feeds: Feeds) -> None:
        """Reject `feeds` as the full model would, since its submodels accept any input type."""
        constants = set(get_initializers(self.graph)).difference(feeds)
        inputs = [value for value in self.graph.input if value.name not in constants]
        output = onnx.ValueInfoProto(name="_".join(["output", *self.input_names]))  # Unique.
        node = onnx.helper.make_node("Constant", [], [output.name], value_int=1)
        graph = onnx.helper.make_graph([node], "inputs", inputs, [output])
        imports = [onnx.helper.make_opsetid("", 21)]
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=imports)
        Runner(model).load_session().run(None, feeds)


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `ortlab.compare`. `ortlab.show` draws it on the graph.

    Attributes:
        tensors: A named tuple for each tensor that both models compute, in the first's order.
        nans: For each model, the first node that produces a NaN from inputs without one.
        pairs: Each compared tensor's name in the second model, by its name in the first.
        differs_only_when_fused: Whether the models agree node by node, but their outputs differ
            after ONNX Runtime's optimizations.

    Example:
        >>> text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) '
        >>> a = onnx.parser.parse_model(text + '{ ["last"] y = Abs(x) }')
        >>> b = onnx.parser.parse_model(text + '{ ["last"] y = Neg(x) }')
        >>> ortlab.compare(a, b, {"x": np.ones(2, "f4")}).first
        'last'
    """

    tensors: list[TensorError]
    nans: tuple[str | None, str | None]
    pairs: dict[str, str]
    models: tuple[ModelUnderTest, ModelUnderTest]
    feeds: dict[str, Any]
    tolerance: float | None
    kernel_snapshots: list[KernelSnapshot]
    differs_only_when_fused: bool = False

    @property
    def first(self) -> str | None:
        """The name of the first node where the models diverge, or None if they agree."""
        return next((record.node for record in self.tensors if record.differs), None)

    @property
    def first_nan(self) -> str | None:
        """The name of the first node that produces a NaN in either model, or None."""
        return self.nans[0] or self.nans[1]

    def values(self, tensor: str) -> tuple[Any, Any]:
        """Recompute one tensor in both models.

        Args:
            tensor: Its name in the first model.

        Returns:
            Its value in the first model and in the second.

        Raises:
            ModelError: The tensor was not compared.
        """
        if tensor not in self.pairs:
            raise ModelError(f"The models do not both compute a tensor called {tensor!r}.")
        if self.differs_only_when_fused:
            outputs = _run_both_models(*self.models, self.pairs, self.feeds)
            if tensor in outputs:
                return outputs[tensor]
        a, b = (
            next(model.create_runner(self.feeds, [name]).fetch_values([name]))
            for model, name in zip(self.models, (tensor, self.pairs[tensor]), strict=True)
        )
        return a, b

    def __repr__(self) -> str:
        # Errors and the number of differing tensors are omitted, since they depend on the CPU.
        count = format_count(len(self.tensors), "tensor")
        lines = [f"The models agree on the {count} that they share."]
        if first := next((record for record in self.tensors if record.differs), None):
            alias = f" ({first.other_node!r} in the second)" * (first.other_node != first.node)
            location = f"{first.op_type} node {first.node!r}{alias}, in tensor {first.tensor!r}"
            lines = [f"The models first part at {location}; {count} compared."]
        if self.differs_only_when_fused:
            lines.append("They agree node by node, and differ after ONNX Runtime's optimizations.")
        ordinals, compared = ("first", "second"), (set(self.pairs), set(self.pairs.values()))
        if self.nans[0] and self.nans[0] == self.nans[1]:
            lines.append(f"In both, node {self.nans[0]!r} makes the first NaN.")
        else:
            for ordinal, node in zip(ordinals, self.nans, strict=True):
                lines += [f"In the {ordinal}, node {node!r} makes the first NaN."] if node else []
        for ordinal, model, names in zip(ordinals, self.models, compared, strict=True):
            if unpaired := ", ".join(name for name in model.output_names if name not in names):
                lines.append(f"Outputs of the {ordinal} that were not compared: {unpaired}.")
        return "\n".join(lines)


def compare_models(
    a: ModelUnderTest, b: ModelUnderTest, feeds: Feeds, tolerance: float | None
) -> Comparison:
    """Run both models in lockstep, and compare each pair of corresponding tensors."""
    if not (pairs := _pair_tensors(a, b)):
        cause = "no tensor of the same name, and their outputs do not pair up"
        raise ModelError(f"The models have {cause}.")
    for model, other in ((a, b), (b, a)):
        validate_structure(model.runner.source.proto, "compare")
        unused = other.input_names - model.input_names
        model.validate_feeds({name: feed for name, feed in feeds.items() if name not in unused})
    left, right = a.create_runner(feeds, pairs.keys()), b.create_runner(feeds, pairs.values())
    nodes = (left.extractor.nodes[index] for index in left.extractor.order)
    pending = (name for node in nodes for name in node.output if name in pairs)
    records, tolerances = {}, {}
    # A tensor is no more accurate than the narrowest type that precedes it.
    max_tolerance = max(map(_get_tolerance, feeds.values()), default=0.0)
    while names := list(itertools.islice(pending, min(left.step_size, right.step_size))):
        right_values = right.fetch_values([pairs[name] for name in names])
        for name, x, y in zip(names, left.fetch_values(names), right_values, strict=True):
            max_tolerance = max(max_tolerance, _get_tolerance(x), _get_tolerance(y))
            limit = _get_tolerance(x) and (max_tolerance if tolerance is None else tolerance)
            tolerances[name], distance = limit, compute_distance(x, y)
            node, peer = left.get_producer(name), right.get_producer(pairs[name]).name
            differs = distance.relative > limit
            records[name] = TensorError(name, node.name, node.op_type, peer, *distance, differs)
    left.run_remaining()
    right.run_remaining()
    differs_when_fused = False
    # Fetching every tensor disables all fusions. One runner would apply the same ones twice.
    if a.runner is not b.runner and not any(record.differs for record in records.values()):
        for name, (x, y) in _run_both_models(a, b, pairs, feeds).items():
            if (distance := compute_distance(x, y)).relative > tolerances[name]:
                records[name] = records[name]._replace(**distance._asdict(), differs=True)
                differs_when_fused = True
    nans = left.first_nan, right.first_nan
    snapshots = [KernelSnapshot(m.runner.source.proto, m.overrides.kernels) for m in (a, b)]
    arguments = (a, b), copy_feeds(feeds), tolerance
    return Comparison([*records.values()], nans, pairs, *arguments, snapshots, differs_when_fused)


def repeat_comparison(comparison: Comparison) -> Comparison:
    """Compare again. A kernel that was selected by name is looked up again."""

    def find_kernel(definition: Any, pinned: Any) -> Any:
        if pinned.name not in definition.kernels:
            raise OrtlabError(f"{definition.name} no longer has a kernel called {pinned.name!r}.")
        return definition.kernels[pinned.name]

    def refresh_kernels(model: ModelUnderTest) -> ModelUnderTest:
        kernels = {op: find_kernel(op, pinned) for op, pinned in model.overrides.kernels.items()}
        return replace(model, overrides=SessionOverrides(kernels))

    a, b = map(refresh_kernels, comparison.models)
    return compare_models(a, b, comparison.feeds, comparison.tolerance)


def _run_both_models(
    a: ModelUnderTest, b: ModelUnderTest, pairs: Mapping[str, str], feeds: Feeds
) -> dict[str, tuple[Any, Any]]:
    """Return each paired output from a full run of both models, by its name in `a`."""
    if not (names := [name for name in a.output_names if pairs.get(name) in b.output_names]):
        return {}
    left = a.run_whole_model(feeds, names)
    right = b.run_whole_model(feeds, [pairs[name] for name in names])
    return dict(zip(names, zip(left, right, strict=True), strict=True))


def _pair_tensors(a: ModelUnderTest, b: ModelUnderTest) -> dict[str, str]:
    """Match computed tensors by name, and renamed outputs by position."""
    left, right = ({name for n in m.graph.node for name in n.output if name} for m in (a, b))
    pairs = {name: name for name in left & right}
    if len(a.output_names) == len(b.output_names):
        for name, other in zip(a.output_names, b.output_names, strict=True):
            is_renamed = name not in b.output_names and other not in a.output_names
            if is_renamed and name in left and other in right:
                pairs[name] = other
    return pairs


def _get_tolerance(value: Array | list[Any] | None) -> float:
    if isinstance(value, list):
        return max(map(_get_tolerance, value), default=0.0)
    if not is_inexact_tensor(value):
        return 0.0
    return _TOLERANCES.get(value.dtype.name, _NARROW_FLOAT_TOLERANCE)
