"""The report of `fuse`: the fused groups, and why other nodes were rejected."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnx

from ortlab.graph.message_formatting import format_count
from ortlab.profiling import display, timing
from ortlab.verify.comparator import Distance

_MAX_ROWS = 12
_MAX_CHAIN_LENGTH = 8


@dataclass(frozen=True)
class FusedGroupReport:
    """A group that was replaced by the node `name` of type `op_type`."""

    name: str
    op_type: str
    nodes: tuple[str, ...]  # The op types of the replaced nodes.
    seconds: tuple[float, float] | None  # Before and after.


@dataclass(frozen=True, repr=False)
class FusionReport:
    model: onnx.ModelProto | Path
    kept: list[FusedGroupReport]
    rejections: Counter[str]  # The number of unfused nodes, by reason.
    seconds: tuple[float, float] | None  # Of a whole run, before and after.
    is_measured: bool
    output_errors: dict[str, Distance]  # Measured only for a reduced precision.

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Render as an image: the report depends on timings, and text output must be stable."""
        from matplotlib.figure import Figure

        text = repr(self)
        figure = Figure(figsize=(8.4, 0.2 * (text.count("\n") + 2)), dpi=96)
        font = {"family": "monospace", "size": 9, "linespacing": 1.45}
        figure.text(0.01, 0.98, text, font, va="top", **display.PLAIN_TEXT_STYLE)
        # ONNX Runtime's own fusions, and so the candidates, also depend on the CPU.
        return {"text/plain": "Report of fuse", "image/png": display.encode_png(figure)}

    def __repr__(self) -> str:
        lines = [self._format_headline(), *_format_table(self._format_rows())]
        for name, error in self.output_errors.items():
            lines.append(
                f"Error of the output {name!r}: at most {error.absolute:.2g}, "
                f"or {error.relative:.2g} of its magnitude."
            )
        if self.rejections:
            lines.append("Nodes left alone:")
            reasons = sorted(self.rejections.items(), key=lambda item: (-item[1], item[0]))
            lines += [f"  {count:5,}  {reason}" for reason, count in reasons]
        return "\n".join(lines)

    def _format_headline(self) -> str:
        if not self.kept:
            return "Fused nothing."
        nodes = format_count(sum(len(group.nodes) for group in self.kept), "node")
        kernels = format_count(len({group.op_type for group in self.kept}), "kernel")
        text = f"Fused {nodes} into {format_count(len(self.kept), 'group')} ({kernels})."
        if self.seconds:
            before, after = self.seconds
            text += f" On these feeds: {_format_change(before, after)}, {before / after:.2f}x."
        return text

    def _format_rows(self) -> list[list[str]]:
        """Format one row per sequence of op types, by descending gain."""
        times = defaultdict(list)
        for group in self.kept:
            times[group.nodes].append(group.seconds or (len(group.nodes), 0))
        totals = {nodes: [*map(sum, zip(*times[nodes], strict=True))] for nodes in times}
        rows = []
        for nodes in sorted(totals, key=lambda nodes: totals[nodes][1] - totals[nodes][0]):
            chain = (*nodes[:3], "...", *nodes[-4:]) if len(nodes) > _MAX_CHAIN_LENGTH else nodes
            row = [f"{len(times[nodes]):5,} x", " ".join(chain)]
            if self.is_measured:
                before, after = totals[nodes]
                row += [_format_change(before, after), f"{before / after:.1f}x" if after else ""]
            rows.append(row)
        return rows


def _format_change(before: float, after: float) -> str:
    return f"{timing.format_duration(before)} -> {timing.format_duration(after)}"


def _format_table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows[:_MAX_ROWS], strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows[:_MAX_ROWS]]
    if len(rows) > _MAX_ROWS:
        lines.append(f"         and {format_count(len(rows) - _MAX_ROWS, 'more kind')}")
    return lines
