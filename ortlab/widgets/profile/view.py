"""The profile widget."""

from typing import TYPE_CHECKING, Any

import numpy as np
import traitlets

from ortlab.engine.snapshot import describe_changed_ops
from ortlab.errors import OrtlabError
from ortlab.profiling.profile import Profile, sweep_node
from ortlab.widgets import cells, rpc
from ortlab.widgets.base import View
from ortlab.widgets.graph.ops import get_model_categories
from ortlab.widgets.placement import Placement, get_short_name
from ortlab.widgets.profile.lanes import build_timeline, find_median_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ProfileView(View):
    """The table and timeline of a profile, and its change since `before` if that is given.

    `selection` holds the names of the selected nodes in the original model. It can be set.
    """

    kind = "profile"
    selection = traitlets.List(traitlets.Unicode()).tag(sync=True)

    def __init__(self, profile: Profile, before: Profile | None = None) -> None:
        self.profile, self.before = profile, before
        self.placement = Placement.from_profile(profile)
        super().__init__()

    def update_profile(self, profile: Profile) -> None:
        """Show a newer profile, compared with the current one."""
        self.profile, self.before = profile, self.profile
        self.placement = Placement.from_profile(profile)
        self.send_initial_state()

    def get_initial_state(self) -> object:
        profile, median_run = self.profile, find_median_run(self.profile)
        return {
            "seconds": profile.seconds,
            "before": self.before and self.before.seconds,
            "runs": profile.runs,
            "threads": profile.threads,
            "dropped": profile.dropped,
            "loadWarning": profile.load_warning,
            "providers": self.placement.providers if self.placement else [],
            "categories": self._get_categories(),
            "nodes": self._build_node_rows(),
            "recordedRuns": len(profile.run_bounds),
            "medianRun": median_run,
            "spans": self.get_spans(median_run),
        }

    @rpc.request
    def get_spans(self, run: int | None) -> object:
        return build_timeline(self.profile, run)

    @rpc.request
    def run_sweep(self, node: str, counts: list[int] | None) -> object:
        if change := describe_changed_ops([self.profile.kernel_snapshot]):
            raise OrtlabError(f"Choose Run again first: {change}")
        timings = sweep_node(self.profile, node, counts)
        return [{"batches": count, **timing._asdict()} for count, timing in timings.items()]

    @rpc.request
    def get_headroom(self) -> object:
        from ortlab.transforms.headroom import rank_headroom

        indices = {node.name: index for index, node in enumerate(self.profile.nodes)}
        extractable = cells.find_extractable_nodes(self.profile.runner.source)
        return [
            {
                **row.estimate._asdict(),
                "kind": row.kind,
                "label": row.label,
                "instance_count": row.instance_count,
                "members": [indices[node.name] for node in row.nodes],
                "sources": row.sources,
                "seconds": row.seconds,
                "has_cell": bool(row.sources) and extractable.issuperset(row.sources),
            }
            for row in rank_headroom(self.profile)
        ]

    @rpc.request
    def generate_cell(self, names: list[str]) -> str:
        return cells.generate_node_cell(self.profile.runner.source, names)

    @rpc.request
    def export_trace(self) -> object:
        return np.frombuffer(self.profile.to_chrome_trace().encode(), np.uint8)

    def to_text(self) -> str:
        return self.format_summary() + (f"\nagainst: {self.before}" if self.before else "")

    def format_summary(self) -> str:
        """Describe the newer profile."""
        lines = self.placement.format_lines() if self.placement else []
        return "\n".join([str(self.profile), *lines])

    def draw_figure(self, figure: "Figure") -> None:
        from ortlab.widgets.profile.figure import draw_profile

        draw_profile(figure, self.profile, self.placement, self._get_categories())

    def _get_categories(self) -> dict[str, str]:
        op_types = {node.op_type for node in self.profile.nodes}
        return get_model_categories(self.profile.runner.get_optimized_model(), op_types)

    def _build_node_rows(self) -> list[dict[str, Any]]:
        copies = {copy.name: copy for copy in self.placement.copies} if self.placement else {}
        matches, removed = self.profile.match_nodes(self.before) if self.before else ({}, [])
        rows = [node._asdict() for node in self.profile.nodes]
        for row in rows:
            row["provider"] = get_short_name(row["provider"])
            if copy := copies.get(row["name"]):
                row.update(sources=[], copy={"tensor": copy.tensor, "target": copy.target})
            if row["name"] in matches:
                row["before"] = matches[row["name"]].seconds
        return rows + [
            {"name": name, "op_type": op_type, "sources": [], "seconds": None, "before": seconds}
            for name, op_type, seconds, *_ in removed
        ]
