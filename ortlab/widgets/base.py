"""The base class of views: messaging with the browser, and text and image fallbacks."""

import hashlib
from typing import TYPE_CHECKING, Any, ClassVar

import anywidget
import traitlets

from ortlab.errors import OrtlabError
from ortlab.profiling.display import encode_png
from ortlab.widgets import rpc
from ortlab.widgets.assets import read_asset

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _read_bundle() -> list[bytes]:
    return [read_asset("views.js"), read_asset("views.css")]


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, OrtlabError) else f"{type(error).__name__}: {error}"


class View(anywidget.AnyWidget):
    """A widget that is rendered by the view named `kind` in `extension/src/views.ts`.

    Traits are saved with the notebook, so they hold only small state such as a selection. Data is
    sent by `get_initial_state` and the other `rpc.request` methods. This constructor calls
    `get_initial_state`, so a subclass must initialize itself first.

    A view is a snapshot. `stale` says what has changed since it was taken, or is "".
    """

    kind: ClassVar[str]
    _bundle_is_sent: ClassVar[bool] = False

    _esm = traitlets.Unicode().tag(sync=True)
    _kind = traitlets.Unicode().tag(sync=True)
    _bundle = traitlets.Unicode().tag(sync=True)
    _static_image = traitlets.Unicode().tag(sync=True)
    _update_id = traitlets.Unicode().tag(sync=True)
    stale = traitlets.Unicode().tag(sync=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # anywidget gives each instance its own class, which would hide the docstring.
        cls.__doc__ = cls.__doc__ or cls.__mro__[1].__doc__

    def __init__(self, **traits: Any) -> None:
        loader = read_asset("loader.js").decode()
        digest = hashlib.sha256(b"".join(_read_bundle())).hexdigest()[:16]
        super().__init__(_esm=loader, _kind=self.kind, _bundle=digest, **traits)
        self.on_msg(self._handle_message)
        # Both are pushed, since a request would queue behind every cell of a Run All.
        if not View._bundle_is_sent:
            View._bundle_is_sent = True
            self.send({"id": "bundle"}, _read_bundle())
        self.send_initial_state()

    @rpc.request
    def get_initial_state(self) -> object:
        """Return the data that the browser needs for its first render."""
        raise NotImplementedError

    def to_text(self) -> str:
        """Return a deterministic description, without timings or addresses."""
        raise NotImplementedError

    def draw_figure(self, figure: "Figure") -> None:
        """Draw the static image on `figure`."""
        raise NotImplementedError

    def to_figure(self) -> "Figure":
        """Return the static image as a matplotlib figure."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 3), dpi=80)
        self.draw_figure(figure)
        return figure

    def send_initial_state(self) -> None:
        """Make the browser render the view again."""
        self.send({"id": "initialState"}, rpc.encode_message(self.get_initial_state()))

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """Acknowledge a change from the browser once all its observers have run."""
        try:
            super().set_state(sync_data)
        finally:
            if update_id := sync_data.get("_update_id"):
                self.send({"id": update_id})

    def _render_static_image(self) -> str:
        image = encode_png(self.to_figure())
        self._static_image = f"data:image/png;base64,{image}"
        return image

    def _handle_request(self, method: str, parameters: dict[str, Any]) -> list[bytes]:
        return rpc.dispatch_request(self, method, parameters)

    def _handle_message(self, _: object, message: dict[str, Any], _buffers: object) -> None:
        method, reply = message["method"], {"id": message["id"]}
        try:
            if method == "bundle":
                buffers = _read_bundle()
            else:
                buffers = self._handle_request(method, message["parameters"])
        except Exception as error:
            # An exception raised here would only be logged, and the request would never resolve.
            self.send({**reply, "error": describe_error(error)})
        else:
            self.send(reply, buffers)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return {**data, "image/png": self._render_static_image()}, metadata
