"""The widget for the result of `ortlab.compare`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import traitlets

from ortlab.engine.snapshot import KernelSnapshot
from ortlab.profiling.display import PLAIN_TEXT_STYLE, replace_missing_glyphs
from ortlab.verify.compare import Comparison, repeat_comparison
from ortlab.widgets.base import View
from ortlab.widgets.graph import GraphView
from ortlab.widgets.group import ViewGroup
from ortlab.widgets.tensor.service import TensorService
from ortlab.widgets.tensor.view import TensorView

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SELECTION_HINT = "Choose a node to see both of its results."
# Errors are clipped to this range, so that zero and infinity fit on a logarithmic axis.
_MIN_ERROR, _MAX_ERROR = 1e-9, 10.0


class ErrorTable(View):
    """The summary and each tensor's error. `tensor` names the selected row."""

    kind = "comparison"
    selection = traitlets.List(traitlets.Unicode()).tag(sync=True)
    tensor = traitlets.Unicode().tag(sync=True)

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        super().__init__()

    def update_comparison(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self.send_initial_state()

    def get_initial_state(self) -> object:
        records = self._comparison.tensors
        fields = ("tensor", "node", "op_type", "differs")
        return {
            "summary": self.to_text(),
            "nan": self._comparison.first_nan,
            "tensors": [{name: getattr(record, name) for name in fields} for record in records],
            "absolute": np.array([record.absolute for record in records], np.float64),
            "relative": np.array([record.relative for record in records], np.float64),
        }

    def to_text(self) -> str:
        return repr(self._comparison)

    def draw_figure(self, figure: "Figure") -> None:
        records, axes = self._comparison.tensors, figure.subplots()
        figure.subplots_adjust(left=0.1, right=0.98, bottom=0.17)
        errors = np.clip([record.relative for record in records], _MIN_ERROR, _MAX_ERROR)
        colors = ["#cf222e" if record.differs else "#1769e0" for record in records]
        axes.scatter(range(len(records)), errors, s=8, c=colors)
        axes.set(yscale="log", xlabel="tensors, in order", ylabel="relative error")
        axes.locator_params("x", integer=True)
        axes.set_ylim(_MIN_ERROR / 2, _MAX_ERROR * 2)
        first = self._comparison.first
        title = f"First differs at {first}" if first else "No tensor differs"
        axes.set_title(replace_missing_glyphs(title), fontsize=9, **PLAIN_TEXT_STYLE)


class ComparisonView(ViewGroup):
    """The `errors`, the first model's `graph` colored by them, and the selected `tensors`."""

    def __init__(self, comparison: Comparison) -> None:
        self.errors = ErrorTable(comparison)
        self.graph = GraphView(comparison.models[0].runner)
        self.tensors = TensorView(TensorService({}, note=_SELECTION_HINT))
        self._set_comparison(comparison)
        a, b = self._names = [model.name for model in comparison.models]
        super().__init__(f"a is {a}; b is {b}.", self.graph, self.errors, self.tensors)
        self.observe(lambda _: self._follow_selection(), "selection")
        self.graph.observe(lambda _: self._follow_selection(), "_selected_ports")
        self.errors.observe(self._on_tensor_change, "tensor")
        if first := comparison.first or comparison.nans[0]:
            self.selection = [first]

    def _get_snapshots(self) -> Iterable[KernelSnapshot]:
        return self.comparison.kernel_snapshots

    def _repeat_run(self) -> None:
        self._set_comparison(repeat_comparison(self.comparison))
        self.errors.update_comparison(self.comparison)
        self._show_tensors()

    def _set_comparison(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self._records = {record.tensor: record for record in comparison.tensors}
        ranked = sorted(comparison.tensors, key=lambda record: record.relative)
        errors = {record.node: record.relative for record in ranked if record.differs}
        self.graph.color_by(errors or None, label="relative error", unit="", total=False)

    def _follow_selection(self) -> None:
        selected = set(self.selection)
        records = [record for record in self._records.values() if record.node in selected]
        if not records:
            ports = [] if selected else self.graph._selected_ports
            tensor = next((name for name in ports if name in self._records), "")
            if tensor == self.errors.tensor:
                self._show_tensors()
            self.errors.tensor = tensor
        elif self._records.get(self.errors.tensor) not in records:
            differing = (record for record in records if record.differs)
            self.errors.tensor = next(differing, records[-1]).tensor

    def _on_tensor_change(self, change: Any) -> None:
        record = self._records.get(change.new)
        is_port = not self.selection and change.new in self.graph._selected_ports
        if record and not is_port and record.node not in self.selection:
            self.selection = [record.node]
        self._show_tensors()

    def _show_tensors(self) -> None:
        self.tensors.load_tensors(self._collect_tensors)

    def _collect_tensors(self) -> TensorService:
        if self.errors.tensor in self._records:
            return self._recompute_tensors(lambda: self._load_tensor_pair(self.errors.tensor))
        if self.selection:
            return TensorService({}, note="The selection computes no tensor that was compared.")
        feeds = self.comparison.feeds
        selected = {name: feeds[name] for name in self.graph._selected_ports if name in feeds}
        return TensorService(selected, note=None if selected else _SELECTION_HINT)

    def _load_tensor_pair(self, tensor: str) -> TensorService:
        a, b = self.comparison.values(tensor)
        captions = dict(zip("ab", self._names, strict=True))
        if self._records[tensor].worst is None or not isinstance(a, np.ndarray):
            return TensorService({"a": a, "b": b}, captions, note=tensor)
        return TensorService.from_difference(a, b, ("a", "b"), captions, note=tensor)
