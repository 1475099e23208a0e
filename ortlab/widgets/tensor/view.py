"""The tensor widget."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import traitlets

from ortlab.errors import OrtlabError
from ortlab.widgets import rpc
from ortlab.widgets.base import View
from ortlab.widgets.tensor.service import TensorService
from ortlab.widgets.tensor.snapshot import ArraySnapshot

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LISTED = 12


class TensorView(View):
    """Summary, histogram and values of some arrays.

    If they are `shared` with the caller, the view copies them or else checks them for changes.
    """

    kind = "tensor"
    _busy = traitlets.Bool().tag(sync=True)

    def __init__(self, tensors: TensorService, shared: bool = False) -> None:
        self.tensors = tensors
        self._snapshot = ArraySnapshot(tensors.tensors.values() if shared else ())
        super().__init__()

    def load_tensors(self, fetch: Callable[[], TensorService]) -> None:
        """Show the result of `fetch`, or its error. The old arrays are dimmed while it runs."""
        self._busy = True
        try:
            self.tensors = fetch()
        except OrtlabError as error:  # An exception in an observer would only be logged.
            self.tensors = TensorService({}, note=str(error))
        finally:
            self.send_initial_state()
            self._busy = False

    def get_initial_state(self) -> object:
        return self.tensors.get_initial_state()

    def to_text(self) -> str:
        tensors = list(self.tensors.tensors.items())
        lines = [f"{name} {tensor.summary}".strip() for name, tensor in tensors[:_MAX_LISTED]]
        if len(tensors) > _MAX_LISTED:
            lines.append(f"and {len(tensors) - _MAX_LISTED:,} more")
        return "\n".join(lines) or "No tensors"

    def draw_figure(self, figure: "Figure") -> None:
        from ortlab.widgets.tensor.figure import draw_tensor

        if (name := self.tensors.first) is not None:
            draw_tensor(figure, name, self.tensors.tensors[name])

    def _handle_request(self, method: str, parameters: dict[str, Any]) -> list[bytes]:
        has_changed = self._snapshot.has_changed()
        self.stale = "an array has changed since it was shown." if has_changed else ""
        if has_changed and method != "get_initial_state":
            raise OrtlabError("Run the cell again to read the new values.")
        return rpc.dispatch_request(self.tensors, method, parameters)
