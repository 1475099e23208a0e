"""Graph, timings and tensors of one model, with a shared selection."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx

from ortlab.engine import Runner
from ortlab.engine.snapshot import KernelSnapshot
from ortlab.graph import get_consumed_names, get_initializers, get_output_names, read_weight
from ortlab.profiling.profile import Profile, profile_model
from ortlab.widgets.graph import GraphView
from ortlab.widgets.group import ViewGroup
from ortlab.widgets.profile.view import ProfileView
from ortlab.widgets.tensor.service import TensorService
from ortlab.widgets.tensor.view import TensorView

_MAX_TENSORS = 16


class TimedView(ViewGroup):
    """A profile's table and timeline (`timings`), beside the `graph` colored by time."""

    def __init__(
        self, profile: Profile, before: Profile | None = None, detail: TensorView | None = None
    ) -> None:
        self.timings = ProfileView(profile, before)
        self.graph = GraphView(profile.runner)
        self.graph.show_profile(profile)
        title = "Choose a node in the graph, the timeline or the table"
        title += " to see its tensors." if detail else "."
        super().__init__(title, self.graph, self.timings, detail)

    @property
    def profile(self) -> Profile:
        """The timings of the latest run."""
        return self.timings.profile

    def _get_snapshots(self) -> Iterable[KernelSnapshot]:
        return [self.profile.kernel_snapshot]

    def _repeat_run(self) -> None:
        profile = self.profile
        self._show_profile(profile_model(profile.runner, profile.feeds, profile.requested_runs))

    def _show_profile(self, profile: Profile) -> None:
        self.timings.update_profile(profile)
        self.graph.show_profile(profile)


class LinkedView(TimedView):
    """The `graph`, `timings` and `tensors` of a session on some feeds.

    When a kernel of the model changes, `stale` reports it until `rerun` is called.

    Attributes:
        selection: The names of the selected nodes. It can be set.
        stale: The change since the last run, or "" if there is none.

    Example:
        >>> @ortlab.op
        ... def Halve(x: Float[...]) -> Float[...]:
        ...     return x / 2
        >>> view = ortlab.show(Halve, [np.ones(8, "f4")])
        >>> view.rerun()
        >>> view.profile.seconds
    """

    def __init__(self, runner: Runner, feeds: Mapping[str, Any]) -> None:
        self._runner, self._feeds = runner, dict(feeds)
        profile = profile_model(runner, self._feeds)  # First, so invalid feeds create no widget.
        self.tensors = TensorView(TensorService({}))
        super().__init__(profile, detail=self.tensors)
        self._show_tensors()
        self.observe(lambda _: self._show_tensors(), "selection")
        self.graph.observe(self._on_ports_change, "_selected_ports")

    def to_text(self) -> str:
        return f"Graph, timings and tensors. {self.timings.format_summary()}"

    def _repeat_run(self) -> None:
        self._show_profile(profile_model(self._runner, self._feeds))
        self._show_tensors()

    def _on_ports_change(self, _change: object) -> None:
        if not self.selection:
            self._show_tensors()

    def _show_tensors(self) -> None:
        self.tensors.load_tensors(lambda: self._recompute_tensors(self._collect_tensors))

    def _collect_tensors(self) -> TensorService:
        """Return the inputs and outputs of the selected nodes, or else of the model."""
        graph, note = self._runner.source.proto.graph, None
        inputs, outputs = list(self._feeds), get_output_names(graph)
        if self.selection:
            inputs, outputs = self._find_selected_tensors()
            if not inputs and not outputs:
                return TensorService({}, note="Only tensors of the main graph can be fetched.")
            if (tensor_count := len(inputs) + len(outputs)) > _MAX_TENSORS:
                # Most inputs of a scope are its weights.
                constants = {node.output[0] for node in graph.node if node.op_type == "Constant"}
                constants.update(get_initializers(graph).keys() - self._feeds.keys())
                inputs = [name for name in inputs if name not in constants]
                outputs = outputs[: max(_MAX_TENSORS - len(inputs), _MAX_TENSORS // 2)]
                inputs = inputs[: _MAX_TENSORS - len(outputs)]
                shown = f"{len(inputs) + len(outputs)} of {tensor_count:,} tensors"
                note = f"{shown}. Choose fewer nodes to see the weights and the rest."
        ports = [] if self.selection else self.graph._selected_ports
        captions = dict.fromkeys(inputs, "in") | dict.fromkeys(outputs, "out")
        first = next((name for name in (*ports, *outputs) if name in captions), None)
        return TensorService(self._fetch_values(inputs + outputs), captions, first, note)

    def _find_selected_tensors(self) -> tuple[list[str], list[str]]:
        graph, selected = self._runner.source.proto.graph, set(self.selection)
        inputs, outputs = _find_boundary_tensors(graph, selected)
        if (placement := self.timings.placement) and not inputs and not outputs:
            copied = {copy.tensor for copy in placement.copies if copy.name in selected}
            produced = (name for node in graph.node for name in node.output)
            outputs = [name for name in (*self._feeds, *produced) if name in copied]
        return inputs, outputs

    def _fetch_values(self, names: list[str]) -> dict[str, Any]:
        source, feeds = self._runner.source, self.profile.feeds  # The run's copy of the feeds.
        assert isinstance(feeds, dict)
        initializers = get_initializers(source.proto.graph)
        values = {n: read_weight(source, initializers[n]) for n in initializers.keys() & names}
        values |= feeds
        if computed := [name for name in names if name not in values]:
            has_intermediates = not set(computed) <= set(get_output_names(source.proto.graph))
            # `Runner.run` would print a notice for each fusion that the fetch disables.
            session = self._runner.load_session(computed) if has_intermediates else self._runner
            values.update(zip(computed, session.run(computed, feeds), strict=True))
        return {name: values[name] for name in names}


def _find_boundary_tensors(graph: onnx.GraphProto, selected: set[str]) -> tuple[list[str], ...]:
    """Return the input and output tensors of the `selected` nodes of `graph`."""
    nodes = [node for node in graph.node if node.name in selected]
    produced = dict.fromkeys(name for node in nodes for name in node.output if name)
    consumed = dict.fromkeys(name for node in nodes for name in get_consumed_names(node))
    others = (node for node in graph.node if node.name not in selected)
    consumed_outside = {name for node in others for name in get_consumed_names(node)}
    consumed_outside.update(get_output_names(graph))
    outputs = [name for name in produced if name in consumed_outside or name not in consumed]
    return [name for name in consumed if name not in produced], outputs
