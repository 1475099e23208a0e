"""The static image: the largest items in a column, with arcs for the tensors between them."""

from collections import Counter
from collections.abc import Iterator

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from ortlab.profiling.display import PLAIN_TEXT_STYLE, replace_missing_glyphs
from ortlab.widgets.graph import ops
from ortlab.widgets.graph.placement_overlay import PlacementOverlay
from ortlab.widgets.graph.tree import TreeNode, walk_tree
from ortlab.widgets.graph.view_model import GraphViewModel
from ortlab.widgets.op_colors import SOLID_COLORS
from ortlab.widgets.placement import COPY_COLOR
from ortlab.widgets.text_formatting import format_label

# Matplotlib renders text slowly, and the interactive view waits for this image.
_MAX_ROWS = 12
_ROW_INCHES = 0.27
_MARKER_X = 0.13
_COLUMN_WIDTH = 0.1
_DEFAULT_COLOR = "#7b8594"


def draw_graph(figure: Figure, model: GraphViewModel, overlay: PlacementOverlay | None) -> None:
    rows = _select_rows(model.hierarchy.root)
    omitted = rows[_MAX_ROWS - 1 : -1] if len(rows) > _MAX_ROWS else []
    rows = [*rows[: _MAX_ROWS - 1], rows[-1]] if omitted else rows
    line_count = len(rows) + 2 + bool(omitted)
    # X coordinates are in units of the default width. Providers and copies extend beyond 1.
    width = 1.06 + _COLUMN_WIDTH * len(overlay.placement.providers) if overlay else 1
    figure.set_size_inches(8 * width, line_count * _ROW_INCHES)
    heights = [1 - (row + 2) / line_count for row in range(len(rows))]

    def draw_text(x: float, y: float, text: str, color: str = "black") -> None:
        text = replace_missing_glyphs(text)
        figure.text(x / width, y, text, color=color, size=9, va="center", **PLAIN_TEXT_STYLE)

    draw_text(0.02, 1 - 0.8 / line_count, model.to_text().partition("\n")[0][:110])
    if omitted:
        draw_text(_MARKER_X + 0.02, heights[-1], f"… {len(omitted):,} more …", _DEFAULT_COLOR)
        heights[-1] -= 1 / line_count
    contents = [[item for item, _ in walk_tree(row)] for _, row in rows]
    producers = {t: i for i, items in enumerate(contents) for item in items for t in item.outputs}
    control_points = []
    for index, ((label, row), items) in enumerate(zip(rows, contents, strict=True)):
        y = heights[index]
        color, summary = _describe_row(model, row, items)
        marker = "s" if row.size or row.kind == "node" else "o"
        figure.add_artist(Line2D([_MARKER_X / width], [y], marker=marker, color=color, ms=8))
        draw_text(_MARKER_X + 0.02, y, format_label(label, 39))
        draw_text(0.52, y, summary[: 36 if overlay else 58], _DEFAULT_COLOR)
        if overlay:
            for x, text, text_color in _iterate_placement_labels(overlay, items):
                draw_text(x, y, text, text_color)
        inputs = (t for item in items for t in item.inputs if t and not t.is_shape_only)
        for source in sorted({producers.get(tensor, index) for tensor in inputs} - {index}):
            arc_x = _MARKER_X - min(0.16, 0.03 * (abs(index - source) - 1))
            control_points += [(_MARKER_X, heights[source]), (arc_x, heights[source])]
            control_points += [(arc_x, y), (_MARKER_X, y)]
    if control_points:
        codes = [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4] * (len(control_points) // 4)
        path = Path([(x / width, y) for x, y in control_points], codes)
        figure.add_artist(PathPatch(path, fill=False, color=_DEFAULT_COLOR))


def _iterate_placement_labels(
    overlay: PlacementOverlay, items: list[TreeNode]
) -> Iterator[tuple[float, str, str]]:
    """Yield the x coordinate, text and color of each provider of a row, and of its copies."""
    compute_items = (item for item in items if not item.is_shape_only)
    counts = Counter(overlay.providers[item] for item in compute_items if item in overlay.providers)
    for column, name in enumerate(overlay.placement.providers):
        if counts[name]:
            text = name if len(items) == 1 else f"{name} {counts[name]:,}"
            yield 0.84 + _COLUMN_WIDTH * column, text, overlay.placement.get_color(name)
    item_set = set(items)
    if copies := [marker.memcpy for marker in overlay.markers if marker.item in item_set]:
        description = f"{len(copies):,} copies" if copies[1:] else f"copy to {copies[0].target}"
        text = f"{description}, {1000 * sum(copy.seconds for copy in copies):.3g} ms"
        yield 0.84 + _COLUMN_WIDTH * len(overlay.placement.providers), text, COPY_COLOR


def _select_rows(root: TreeNode) -> list[tuple[str, TreeNode]]:
    """Return labeled items, expanding the largest groups while the rows fit in `_MAX_ROWS`."""

    def get_child_rows(prefix: str, item: TreeNode) -> list[tuple[str, TreeNode]]:
        visible = [child for child in item.children if not child.is_shape_only]
        return [(prefix + child.name, child) for child in (visible if item.size else item.children)]

    rows = get_child_rows("", root)
    while True:
        expandable = [
            index
            for index, (_, item) in enumerate(rows)
            if item.kind in ("scope", "chunk")
            and len(rows) + len(get_child_rows("", item)) <= _MAX_ROWS + 1
        ]
        if not expandable:
            return rows
        index = max(expandable, key=lambda index: rows[index][1].size)
        label, item = rows[index]
        children = get_child_rows(f"{label}/" if item.kind == "scope" else "", item)
        rows[index : index + 1] = [(c.name if c.kind == "node" else n, c) for n, c in children]


def _describe_row(model: GraphViewModel, row: TreeNode, items: list[TreeNode]) -> tuple[str, str]:
    """Return the color of the row's highest-priority op, and a short summary."""
    counts = Counter(item.op for item in items if item.kind == "node")
    if not counts:
        return _DEFAULT_COLOR, items[-1].kind

    def get_priority(op: int) -> int:
        kinds = (model.statuses[op], ops.get_category(model.ops[op].type))
        indices = (index for index, kind in enumerate(SOLID_COLORS) if kind in kinds)
        return next(indices, len(SOLID_COLORS))

    main_ops = sorted(counts, key=lambda op: (get_priority(op), -counts[op]))[:2]
    color = [*SOLID_COLORS.values(), _DEFAULT_COLOR][get_priority(main_ops[0])]
    if row.kind == "node":
        return color, model.ops[row.op].type
    repeats = f"{row.repeats:,} layers, " if row.repeats > 1 else ""
    op_types = ", ".join(model.ops[op].type for op in main_ops)
    return color, f"{repeats}{counts.total():,} nodes: {op_types}"
