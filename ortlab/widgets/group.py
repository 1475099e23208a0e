"""Views of one run in resizable panes, with a shared selection and one rule for staleness."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import traitlets

from ortlab import registry
from ortlab.engine.snapshot import KernelSnapshot, describe_changed_ops
from ortlab.widgets import rpc
from ortlab.widgets.base import View, describe_error
from ortlab.widgets.graph import GraphView
from ortlab.widgets.tensor.service import TensorService

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOT_FETCHED = "These tensors were not fetched, because a kernel had changed. Choose Run again."


class ViewGroup(View):
    """Shows `graph`, `main` and optionally `detail`. Its text and static image are `main`'s.

    `selection` holds the names of the selected nodes, and is shared by every view that has one.
    """

    kind = "group"
    selection = traitlets.List(traitlets.Unicode())
    _run_error = traitlets.Unicode().tag(sync=True)

    def __init__(self, title: str, graph: GraphView, main: View, detail: View | None = None):
        self._title, self._main = title, main
        self._panes = {"graph": graph, "main": main} | ({"detail": detail} if detail else {})
        super().__init__()
        for view in self._panes.values():
            if view.has_trait("selection"):
                self._share_selection(view)
        registry.add_listener(self._update_stale)
        self._update_stale()

    @rpc.request
    def rerun(self) -> None:
        """Run again with the current kernels, and show the new result."""
        try:
            self._repeat_run()
        except Exception as error:
            self._run_error = describe_error(error)
            raise
        self._run_error = ""
        self._update_stale()
        # A notebook saves the image that was rendered on display, unless it is replaced.
        image = self._render_static_image()
        self.send({"id": "staticImage", "modelId": self.model_id, "image": image})

    def get_initial_state(self) -> object:
        panes = {role: f"anywidget:{view.model_id}" for role, view in self._panes.items()}
        return {"title": self._title, "panes": panes, "mainKind": self._main.kind}

    def to_text(self) -> str:
        return self._main.to_text()

    def draw_figure(self, figure: "Figure") -> None:
        self._main.draw_figure(figure)

    def close(self) -> None:
        # `__del__` also calls this, even if the constructor raised.
        for view in getattr(self, "_panes", {}).values():
            view.close()
        super().close()

    def _repeat_run(self) -> None:
        raise NotImplementedError

    def _get_snapshots(self) -> Iterable[KernelSnapshot]:
        """Return the kernels of the displayed run."""
        raise NotImplementedError

    def _update_stale(self) -> None:
        self.stale = describe_changed_ops(self._get_snapshots())

    def _recompute_tensors(self, compute: Callable[[], TensorService]) -> TensorService:
        """Return the result of `compute`, provided that it runs the displayed run's kernels."""
        registry.refresh_captures()
        self._update_stale()
        tensors = None if self.stale else compute()
        # Loading a session can also detect that a captured value has changed.
        return TensorService({}, note=_NOT_FETCHED) if self.stale or not tensors else tensors

    def _share_selection(self, view: View) -> None:
        # Not `traitlets.link`, which fails when a view discards an unknown name.
        def propagate_selection(target: Any, names: list[str]) -> None:
            if set(target.selection) != set(names):
                target.set_trait("selection", names)

        view.observe(lambda change: propagate_selection(self, change.new), "selection")
        self.observe(lambda change: propagate_selection(view, change.new), "selection")
