"""The graph widget."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import traitlets

from ortlab import registry
from ortlab.engine import Runner
from ortlab.errors import OrtlabError
from ortlab.graph import LoadedModel, ModelLike, read_model, walk_graphs, walk_nodes
from ortlab.profiling.node_provenance import COPY_OP_TYPES, find_source_nodes
from ortlab.profiling.profile import Profile
from ortlab.transforms.region import Region
from ortlab.widgets import cells, rpc
from ortlab.widgets.base import View
from ortlab.widgets.graph.placement_overlay import PlacementOverlay
from ortlab.widgets.graph.view_model import GraphViewModel
from ortlab.widgets.html_export import render_page
from ortlab.widgets.placement import Placement

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class GraphView(View):
    """The graph of a model or a session.

    Attributes:
        selection: The selected nodes' names. Set it to select and reveal nodes. An unnamed node
            has a name such as `Relu#12`. Names are those of the original model, even if
            `optimized` is true.
        height: The height in pixels.

    Example:
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 9, opset_import: ["": 18]>'
        ...     'g (float[8] x) => (float[8] y) { ["exp"] y = Exp(x) }'
        ... )
        >>> view = ortlab.show(model)
        >>> view.selection = ["exp"]
        >>> view.region
        Region(inputs=['x'], outputs=['y'])
    """

    kind = "graph"
    selection = traitlets.List(traitlets.Unicode()).tag(sync=True)
    height = traitlets.Int(560, min=200).tag(sync=True)
    # The names of the selected inputs and outputs of the graph, which are not nodes.
    _selected_ports = traitlets.List(traitlets.Unicode()).tag(sync=True)
    _colors: Any = traitlets.Dict(None, allow_none=True).tag(sync=True)
    _placement_overlay: Any = traitlets.Dict(None, allow_none=True).tag(sync=True)

    def __init__(
        self, model: ModelLike | Runner, height: int = 560, title: str | None = None
    ) -> None:
        self._runner = model if isinstance(model, Runner) else None
        source = model.source if isinstance(model, Runner) else read_model(model)
        if isinstance(model, str | os.PathLike):
            title = title or Path(model).name
        title = title or str(source.proto.graph.name) or "a model"
        self._original = self._displayed = GraphViewModel(source, title, self._runner)
        self._values: dict[str, float] = {}
        self._scale: dict[str, Any] = {}
        self._node_times: dict[str, float] | None = None
        self._profiled_model: onnx.ModelProto | None = None
        self._placement: Placement | None = None
        # Traits and the initial state are sent separately, so each carries this revision.
        self._revision = 0
        super().__init__(height=height)
        registry.add_listener(self._on_registry_change)

    @property
    def region(self) -> Region:
        """The selected nodes as a `Region`, for `ortlab.replace`."""
        return self._get_region(self.selection)

    @property
    def optimized(self) -> bool:
        """Whether the view shows the model as ONNX Runtime optimized it."""
        return self._displayed is not self._original

    @optimized.setter
    def optimized(self, optimized: bool) -> None:
        self.set_optimized(optimized)

    def color_by(
        self,
        values: Mapping[str, float] | None,
        label: str = "value",
        unit: str = "",
        total: bool = True,
    ) -> None:
        """Color the nodes by a number.

        Args:
            values: A number for each node name. None restores the default colors.
            label: The legend's title.
            unit: The unit of the numbers.
            total: Whether a collapsed scope shows the sum of its nodes, or else the most extreme.

        Raises:
            OrtlabError: A value is not a number, or no key names a node.
        """
        try:
            floats = {} if values is None else {k: float(v) for k, v in values.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise OrtlabError(f"color_by takes a number for each node's name: {error}") from None
        self._set_values(floats, label=label, unit=unit, total=total)
        self._node_times = None
        self._send_colors()

    def show_profile(self, profile: Profile) -> None:
        """Color the nodes by time and, unless all ran on the CPU, mark providers and copies.

        Args:
            profile: A profile of the same model.
        """
        self._set_values(profile.by_source(), label="time", unit="s", total=True)
        self._node_times = {node.name: node.seconds for node in profile.nodes}
        self._placement = Placement.from_profile(profile)
        before, self._profiled_model = self._profiled_model, profile.runner.get_optimized_model()
        if self.optimized and self._profiled_model != before:
            self._display_model(self._optimize_model())
        else:
            self._send_overlays()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the view to a file.

        For an image of the graph as it is currently expanded, use the view's Export menu.

        Args:
            path: An `.html` file gets the interactive view, which works offline and has no
                weights. An `.svg` or `.png` file gets the static overview.

        Raises:
            OrtlabError: `path` has another suffix.
        """
        path = Path(path).expanduser()
        if path.suffix.lower() in (".html", ".htm"):
            path.write_text(self.export_html(), encoding="utf-8")
        elif path.suffix.lower() in (".svg", ".png"):
            self.to_figure().savefig(path, dpi=160)
        else:
            raise OrtlabError(f"Cannot save {path.name!r}: name it .html, .svg or .png.")

    def get_initial_state(self) -> object:
        return {**self._displayed.get_initial_state(), "revision": self._revision}

    def to_text(self) -> str:
        lines = self._placement.format_lines() if self._placement else []
        return "\n".join([self._original.to_text(), *lines])

    def draw_figure(self, figure: "Figure") -> None:
        from ortlab.widgets.graph.static_figure import draw_graph

        overlay = PlacementOverlay(self._placement, self._original) if self._placement else None
        draw_graph(figure, self._original, overlay)

    @rpc.request
    def export_html(self) -> str:
        """Return the view as the text of an HTML file."""
        state: dict[str, object] = {"selection": self.selection}
        for name in ("_colors", "_placement_overlay"):
            state[name] = _convert_bytes_to_arrays(getattr(self, name))
        title, replies = self._displayed.title, self._displayed.collect_replies()
        message = {"kind": self.kind, "initialState": self.get_initial_state(), "state": state}
        return render_page(title, **message, replies=replies)

    @rpc.request
    def set_optimized(self, optimized: bool) -> None:
        """Show the optimized or the original model."""
        if optimized != self.optimized:
            self._display_model(self._optimize_model() if optimized else self._original)

    @rpc.request
    def format_region(self, names: list[str]) -> str:
        """Return Python source for the `Region` of the named nodes."""
        region = self._get_region(names)
        return f"ortlab.Region(\n    {list(region.inputs)},\n    {list(region.outputs)},\n)"

    @rpc.request
    def generate_op_cell(self, names: list[str]) -> str:
        """Return the source of a cell that defines the named nodes as an op."""
        from ortlab.transforms.extract.cell import generate_cell

        return generate_cell(self._original.source, self._get_region(names))

    @rpc.request
    def generate_kernel_cell(self, op_type: str) -> str:
        """Return the source of a cell with the kernel of a fused op."""
        return cells.generate_kernel_cell(self._original.source, op_type)

    def _handle_request(self, method: str, parameters: dict[str, Any]) -> list[bytes]:
        service = self if rpc.has_request(self, method) else self._displayed
        return rpc.dispatch_request(service, method, parameters)

    def _get_region(self, names: list[str]) -> Region:
        copies = {copy.name for copy in self._placement.copies} if self._placement else set()
        return self._original.get_region(name for name in names if name not in copies)

    def _set_values(self, floats: dict[str, float], **scale: object) -> None:
        hierarchy = self._original.hierarchy
        if floats and floats.keys().isdisjoint([*hierarchy.nodes, *hierarchy.constant_nodes]):
            raise OrtlabError(f"None of these names a node of the model: {list(floats)[:3]}")
        self._values, self._scale = floats, scale

    def _display_model(self, view_model: GraphViewModel) -> None:
        self._displayed = view_model
        self._revision += 1
        self._send_overlays()
        self.send_initial_state()

    def _optimize_model(self) -> GraphViewModel:
        original = self._original
        runner = self._runner or Runner(original.source)
        model = self._profiled_model or runner.get_optimized_model()
        # The runner and the view generate different names for unnamed nodes.
        graphs = original.source.proto.graph, runner.source.proto.graph
        view_names = {
            node.name: item.name
            for body, named_body in zip(*map(walk_graphs, graphs), strict=True)
            for position, node in enumerate(named_body.node)
            if (item := original.get_node_at(body, position))
        }
        sources = {
            name: list(filter(None, map(view_names.get, source_names)))
            for name, source_names in find_source_nodes(runner.source.proto, model).items()
        }
        copies = [node for node in walk_nodes(model) if node.op_type in COPY_OP_TYPES]
        sources |= {node.name: [node.name] for node in copies}
        view_model = GraphViewModel(LoadedModel(model), original.title, self._runner, sources)
        # Inference stops at ONNX Runtime's own ops, but most tensors have kept their names.
        types = {tensor.name: tensor.type for tensor in original.hierarchy.tensors}
        for copy_tensors in ([*node.input, *node.output] for node in copies):
            if known := [types[name] for name in copy_tensors if name in types]:
                types |= dict.fromkeys(copy_tensors, known[-1])
        for tensor in view_model.hierarchy.tensors:
            if tensor.value is None and types.get(tensor.name, tensor.type).dims is not None:
                tensor.type = types.get(tensor.name, tensor.type)
        return view_model

    def _send_colors(self) -> None:
        nodes, indices = self._displayed.hierarchy.nodes, self._displayed.indices
        values = (self._node_times or self._combine_values()) if self.optimized else self._values
        names = [name for name in values if name in nodes]
        items = np.array([indices[nodes[name]] for name in names], "<i4").tobytes()
        numbers = np.array([values[name] for name in names], "<f8").tobytes()
        colors = {**self._scale, "revision": self._revision, "items": items, "values": numbers}
        self._colors = colors if names else None

    def _send_overlays(self) -> None:
        self._send_colors()
        overlay = self._placement and PlacementOverlay(self._placement, self._displayed)
        self._placement_overlay = overlay and {**overlay.to_message(), "revision": self._revision}

    def _combine_values(self) -> dict[str, float]:
        """Combine the values of each optimized node's sources, preserving the sum of a total."""
        sources, values = self._displayed.sources or {}, {}
        use_counts = Counter(source for names in sources.values() for source in names)
        for name, source_names in sources.items():
            matches = [source for source in source_names if source in self._values]
            if matches and self._scale["total"]:
                values[name] = sum(self._values[source] / use_counts[source] for source in matches)
            elif matches:
                values[name] = max((self._values[source] for source in matches), key=_get_magnitude)
        return values

    def _on_registry_change(self) -> None:
        """Redraw when an op of the model has just been defined."""
        old = self._original
        if self.comm is not None and old.get_op_statuses() != old.statuses:
            self._original = GraphViewModel(old.source, old.title, self._runner)
            self._display_model(self._original)


def _convert_bytes_to_arrays(trait: dict[str, Any] | None) -> dict[str, Any] | None:
    """A trait carries its binary data as bytes, and `rpc` as arrays."""
    return trait and {
        key: np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
        for key, value in trait.items()
    }


def _get_magnitude(value: float) -> float:
    return math.inf if math.isnan(value) else abs(value)
