"""The static image of a profile."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ortlab.profiling.display import PLAIN_TEXT_STYLE
from ortlab.profiling.profile import Profile
from ortlab.profiling.span_buffer import RecordArray
from ortlab.widgets.op_colors import CATEGORY_COLORS
from ortlab.widgets.placement import COPY_COLOR, Placement
from ortlab.widgets.profile.lanes import build_timeline, find_median_run
from ortlab.widgets.text_formatting import format_label, format_labels

_MAX_LISTED_NODES = 6
_MAX_NAME_LENGTH = 28
_MAX_SPANS_PER_LANE = 2000
_SLOW_BATCH_COLOR = "#ffc233"


def draw_profile(
    figure: Figure, profile: Profile, placement: Placement | None, categories: dict[str, str]
) -> None:
    """Draw the slowest nodes above the timeline of the median run in the same colors.

    The colors are those of the op types' `categories` or, with a `placement`, of the providers.
    """
    bar_axes, timeline_axes = figure.subplots(2)
    figure.subplots_adjust(left=0.28, right=0.98, top=0.97, bottom=0.16, hspace=0.3)
    slowest = profile.nodes[:_MAX_LISTED_NODES]
    rows = range(len(slowest))
    names = {node.name: node.name for node in slowest}
    palette = np.array([CATEGORY_COLORS[categories[node.op_type]] for node in profile.nodes], str)
    if placement:
        names |= {copy.name: f"{copy.tensor} to {copy.target}" for copy in placement.copies}
        palette = _color_by_provider(figure, profile, placement)
    bar_axes.barh(rows, [1000 * node.seconds for node in slowest], color=palette[: len(slowest)])
    labels = format_labels([names[node.name] for node in slowest], _MAX_NAME_LENGTH)
    bar_axes.set_yticks(rows, labels, **PLAIN_TEXT_STYLE)

    lanes = build_timeline(profile, find_median_run(profile))["lanes"]
    for row, lane in enumerate(lanes):
        longest = np.argsort(lane["length"])[-_MAX_SPANS_PER_LANE:]
        colors = palette[lane["node"]]
        if "batches" in lane:
            colors = np.where(lane["batches"]["slow"], _SLOW_BATCH_COLOR, colors)
        spans = np.stack([lane["start"], lane["length"]], axis=1)[longest] / 1000
        style = {"facecolors": colors[longest], "edgecolors": "white", "linewidths": 0.3}
        timeline_axes.broken_barh(spans.tolist(), (row - 0.45, 0.9), **style)
    timeline_axes.set_yticks(range(len(lanes)), [lane["label"] for lane in lanes])
    timeline_axes.set_xlabel("milliseconds", fontsize=8)
    # Zoom to the slowest node that has batches, which would otherwise be too narrow to see.
    rank = next((i for i, node in enumerate(profile.nodes) if node.batches), len(profile.nodes))
    if lane := next((lane for lane in lanes if rank in lane["node"]), None):
        first = np.flatnonzero(lane["node"] == rank)[0]
        start, length = lane["start"][first] / 1000, max(lane["length"][first], 1) / 1000
        timeline_axes.set_xlim(max(0, start - length / 4), start + 1.25 * length)
        name = format_label(profile.nodes[rank].name, 2 * _MAX_NAME_LENGTH)
        timeline_axes.set_xlabel(f"milliseconds, around {name}", fontsize=8, **PLAIN_TEXT_STYLE)
    for axes in (bar_axes, timeline_axes):
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)


def _color_by_provider(figure: Figure, profile: Profile, placement: Placement) -> RecordArray:
    """Return each node's color, and add a legend with each color's total time to `figure`."""
    colors = {name: placement.get_color(name) for name in placement.providers}
    colors["copies"] = COPY_COLOR
    groups = np.array([placement.optimized.get(node.name, "copies") for node in profile.nodes])
    seconds = np.array([node.seconds for node in profile.nodes])
    totals = {name: 1000 * seconds[groups == name].sum() for name in colors if name in groups}
    handles = [Patch(color=colors[key], label=f"{key}, {ms:.3g} ms") for key, ms in totals.items()]
    figure.legend(handles=handles, fontsize=8, loc="lower left", frameon=False)
    return np.array([colors[category] for category in groups])
