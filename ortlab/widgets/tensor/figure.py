"""The static image of a tensor."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from ortlab.profiling.display import PLAIN_TEXT_STYLE
from ortlab.widgets.tensor.downsampling import downsample_plane
from ortlab.widgets.tensor.service import NAN_COLOR, Tensor
from ortlab.widgets.tensor.summary import format_significant
from ortlab.widgets.text_formatting import format_label

# Low resolution, because the image is saved in the notebook.
_MAX_CELLS = 48, 96
_MAX_PIXELS = 96, 96
_MAX_NAME_LENGTH = 90
_NAN_COLOR = "#ff00ff"
# As in `extension/src/tensor/colors.ts`.
_VALUE_COLORS = ["#080a3c", "#2166ac", "#fafafa", "#c46a08", "#3c1e00"]


def draw_tensor(figure: Figure, name: str, tensor: Tensor) -> None:
    title = f"{format_label(name, _MAX_NAME_LENGTH)}\n{tensor.summary}".strip()
    figure.suptitle(title, fontsize=8, **PLAIN_TEXT_STYLE)
    if not tensor.array.size:
        return
    value_axes, histogram_axes = figure.subplots(1, 2, width_ratios=(3, 1))
    figure.subplots_adjust(left=0.08, right=0.96, top=0.85, wspace=0.12)
    _draw_values(value_axes, tensor)
    histogram_axes.set_yticks([])
    if histogram := tensor.histogram:
        histogram_axes.stairs(np.log1p(histogram["counts"]), fill=True)
        low, high = histogram["low"], histogram["high"]
        labels = [format_significant(end, high / 2 - low / 2) for end in (low, high)]
        histogram_axes.set_xticks([0, len(histogram["counts"])], labels)


def _draw_values(axes: Axes, tensor: Tensor) -> None:
    window = tensor.default_window
    # Reusing the view's rendering avoids a second pass over a large tensor.
    rendering = tensor.render_heatmap(window) if window.mode == "grid" else tensor.default_rendering
    extent = (-0.5, window.columns[1] - 0.5, window.rows[1] - 0.5, -0.5)
    style: dict[str, Any] = {"extent": extent, "interpolation": "nearest"}
    if window.mode == "image":
        channels = np.moveaxis(rendering["colors"], -1, 0)
        colors = [downsample_plane(channel, *_MAX_PIXELS).select_extremes() for channel in channels]
        pixels = np.dstack(colors).astype(np.uint8)
        is_marked = (rendering["colors"] == NAN_COLOR).all(axis=-1)
        pixels[downsample_plane(is_marked, *_MAX_PIXELS).high > 0] = NAN_COLOR
        axes.imshow(pixels, **style)
    elif window.mode == "line":
        positions = np.repeat(np.arange(len(rendering["low"])) * rendering["steps"][1], 2)
        values = np.stack([rendering["low"], rendering["high"]], axis=1).reshape(-1)
        axes.plot(positions, np.clip(values.astype(np.float64), -1e300, 1e300), linewidth=0.8)
        non_finite = positions[~np.isfinite(values)]
        axes.vlines(non_finite, 0, 1, color=_NAN_COLOR, transform=axes.get_xaxis_transform())
    else:
        values = downsample_plane(rendering["values"], *_MAX_CELLS).select_extremes()
        with np.errstate(over="ignore"):
            normalized = np.clip(values.astype(np.float64) / rendering["limit"], -2, 2)
        normalized[~np.isfinite(values)] = np.nan
        gradient = LinearSegmentedColormap.from_list("values", _VALUE_COLORS, 31)
        colormap = gradient.with_extremes(bad=_NAN_COLOR)
        axes.imshow(normalized, colormap, vmin=-2, vmax=2, aspect="auto", **style)
        axes.locator_params(integer=True)
