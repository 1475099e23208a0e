"""The tensor view's requests. The size of a reply is independent of the tensor's size."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from ortlab.errors import OrtlabError
from ortlab.verify.comparator import compute_difference
from ortlab.verify.values import Array, format_element, is_text, to_numeric
from ortlab.widgets import rpc
from ortlab.widgets.tensor.downsampling import downsample_plane
from ortlab.widgets.tensor.summary import Summary, compute_histogram, summarize_tensor
from ortlab.widgets.tensor.window import Window, get_default_window

# At most one cell per canvas pixel, or the browser would drop cells when it draws them.
HEATMAP_CELLS = 256, 384
IMAGE_PIXELS = 288, 512
LINE_POINTS = 1024
GRID_CELLS = 64, 32
_MAX_CELL_TEXT, _MAX_PROBE_TEXT = 80, 2000
NAN_COLOR = (255, 0, 255)


@dataclasses.dataclass(eq=False)
class Tensor:
    """An array with cached statistics. A difference opens on the slice with the largest one."""

    array: Array
    is_difference: bool = False

    @functools.cached_property
    def summary(self) -> Summary:
        return summarize_tensor(self.array)

    @functools.cached_property
    def histogram(self) -> dict[str, Any] | None:
        return compute_histogram(self.array, self.summary)

    @functools.cached_property
    def default_window(self) -> Window:
        summary = self.summary
        focus = summary.indices.get("nan") or summary.indices.get("inf")
        if self.is_difference and not focus and (summary.low or summary.high):
            is_negative = -(summary.low or 0) > (summary.high or 0)
            focus = summary.indices["low" if is_negative else "high"]
        return get_default_window(self.array, summary, focus)

    @functools.cached_property
    def default_rendering(self) -> dict[str, Any]:
        return self.render_window(self.default_window)

    def render_window(self, window: Window) -> dict[str, Any]:
        renderers = {"heatmap": self.render_heatmap, "line": self.render_line}
        renderers |= {"image": self.render_image, "grid": self.render_grid}
        return {"mode": window.mode, **renderers[window.mode](window)}

    def render_heatmap(self, window: Window) -> dict[str, Any]:
        """One value for each block, and the magnitude at which the colormap saturates."""
        blocks = downsample_plane(window.slice_plane(self.array), *HEATMAP_CELLS)
        values = blocks.select_extremes()
        limit = self.histogram["bulk"] if self.histogram else 1.0
        finite = np.abs(values[np.isfinite(values)])
        if blocks.steps != (1, 1) and finite.size:  # Block extremes exceed typical values.
            limit = max(limit, float(np.quantile(finite, 0.99, method="lower")))
        return {"values": values, "size": values.shape, "steps": blocks.steps, "limit": limit}

    def render_line(self, window: Window) -> dict[str, Any]:
        """The range of values in each segment of the row that contains `cursor`."""
        row = dataclasses.replace(window, row=None).slice_plane(self.array)
        blocks = downsample_plane(row, 1, LINE_POINTS)
        low, high = blocks.low[0], blocks.high[0]
        return {"low": low, "high": high, "size": blocks.low.shape, "steps": blocks.steps}

    def render_image(self, window: Window) -> dict[str, Any]:
        """Red, green and blue bytes; gray unless there are three channels or more.

        A pixel is marked if any of its channels is not finite, including those after the third.
        """
        channel_count = 1 if window.channel is None else self.array.shape[window.channel]
        is_finite = not self.summary.nans and not self.summary.infinities
        channels = range(3 if is_finite else channel_count) if channel_count >= 3 else [None]
        planes = [window.slice_plane(self.array, channel) for channel in channels]
        step = np.ceil(np.divide(planes[0].shape, IMAGE_PIXELS)).max()  # Pixels stay square.
        rows, columns = (math.ceil(size / step) for size in planes[0].shape)
        blocks = [downsample_plane(plane, rows, columns) for plane in planes]
        values = np.stack([block.select_extremes() for block in blocks], axis=-1).astype(np.float64)
        low, high = self.summary.low or 0, self.summary.high or 0
        if self.array.dtype == np.uint8 and high > 1:
            low, high = 0, 255
        elif 0 <= low <= high <= 1:
            low, high = 0, 1
        non_finite = ~np.isfinite(values)
        values[non_finite] = low
        normalized = (values[..., :3] / 2 - low / 2) / (high / 2 - low / 2 or 1)
        colors = np.empty((*values.shape[:2], 3), np.uint8)
        colors[:] = np.rint(normalized * 255)
        colors[non_finite.any(axis=-1)] = NAN_COLOR
        return {"colors": colors, "size": colors.shape[:2], "steps": blocks[0].steps}

    def render_grid(self, window: Window) -> dict[str, Any]:
        """The exact values at the window's top left corner, as text."""
        corner = window.slice_plane(self.array)[: GRID_CELLS[0], : GRID_CELLS[1]]
        cells = [[_format_truncated(item, _MAX_CELL_TEXT) for item in row] for row in corner]
        limit = self.histogram["bulk"] if self.histogram else 1.0
        return {"cells": cells, "values": to_numeric(corner).astype(np.float64), "limit": limit}


class TensorService:
    """Named values, which the view shows as tabs. A sequence gets a tab for each tensor in it.

    `captions` precede the names, `first` is the initial tab, and `note` is shown above the tabs.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        captions: Mapping[str, str] | None = None,
        first: str | None = None,
        note: str | None = None,
    ) -> None:
        self.tensors = {name: Tensor(array) for name, array in _flatten_values(values)}
        self.first = first if first in self.tensors else next(iter(self.tensors), None)
        self._captions, self._note = captions or {}, note

    @classmethod
    def from_difference(
        cls,
        a: Array,
        b: Array,
        names: tuple[str, str],
        captions: Mapping[str, str] | None = None,
        note: str | None = None,
    ) -> Self:
        """Create tabs for `b - a`, `a` and `b`."""
        values = {f"{names[1]} - {names[0]}": compute_difference(a, b), names[0]: a, names[1]: b}
        service = cls(values, captions, note=note)
        next(iter(service.tensors.values())).is_difference = True
        return service

    @rpc.request
    def get_initial_state(self) -> dict[str, Any]:
        tabs = [{"name": name, "caption": self._captions.get(name)} for name in self.tensors]
        tensor = None if self.first is None else self.describe_tensor(self.first)
        return {"note": self._note, "tabs": tabs, "tensor": tensor}

    @rpc.request
    def describe_tensor(self, name: str) -> dict[str, Any]:
        tensor = self.tensors[name]
        window = dataclasses.asdict(tensor.default_window)
        if window["mode"] == "grid":  # The view requests another window when the cursor leaves it.
            for side, limit in zip(("rows", "columns"), GRID_CELLS, strict=True):
                window[side] = 0, min(window[side][1], limit)
        return {
            "name": name,
            "title": tensor.summary.title,
            "statistics": tensor.summary.statistics,
            "shape": tensor.array.shape,
            "text": is_text(tensor.array),
            "indices": tensor.summary.indices,
            "histogram": tensor.histogram,
            "window": window,
            "rendering": tensor.default_rendering if tensor.array.size else None,
        }

    @rpc.request
    def render_window(self, name: str, window: dict[str, Any]) -> dict[str, Any]:
        return self.tensors[name].render_window(Window(**window))

    @rpc.request
    def probe_element(self, name: str, window: dict[str, Any], shown: str | None) -> dict[str, Any]:
        """Return the index and value of a block's element that equals `shown`, or of its first."""
        array, block = self.tensors[name].array, Window(**window)
        plane = block.slice_plane(array)
        offset = 0
        if shown is not None:
            values, target = to_numeric(plane).astype(np.float64), float(shown)
            offset = int((np.isnan(values) if math.isnan(target) else values == target).argmax())
        index = block.to_tensor_index(*divmod(offset, plane.shape[1]))
        if block.mode == "image" and block.channel is not None:
            return _probe_pixel(array, block)
        return {"index": index, "text": _format_truncated(array[tuple(index)], _MAX_PROBE_TEXT)}


def _probe_pixel(array: Array, block: Window) -> dict[str, Any]:
    """Describe the first pixel of `block` that is not finite, or else its first pixel."""
    assert block.channel is not None
    channels = range(array.shape[block.channel])
    is_finite = np.array([np.isfinite(to_numeric(block.slice_plane(array, c))) for c in channels])
    channel, row, column = map(int, np.unravel_index(is_finite.argmin(), is_finite.shape))
    index = block.to_tensor_index(row, column)
    if channel >= 4:  # Only the first four channels are listed.
        index[block.channel] = channel
        return {"index": index, "text": format_element(array[tuple(index)])}
    pixel = [slice(4) if axis == block.channel else i for axis, i in enumerate(index)]
    return {"index": index, "text": ", ".join(map(format_element, array[tuple(pixel)]))}


def _flatten_values(values: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    for name, value in values.items():
        if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
            yield from ((f"{name}[{i}]", item) for i, item in enumerate(value))
        elif value is not None:
            yield str(name), as_array(value)


def as_array(value: Any) -> Array:
    """`value` as an array of numbers or text, without a copy if it is one already."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        type_name = type(value).__name__
        raise OrtlabError(f"Cannot show this {type_name} as a tensor: {error}") from error
    if array.dtype.names or array.dtype.kind in "mM":
        raise OrtlabError(f"Cannot show {array.dtype} as a tensor: it is not a number or text.")
    return array


def _format_truncated(item: object, limit: int) -> str:
    text = format_element(item)
    return text if len(text) <= limit else text[:limit] + "…"
