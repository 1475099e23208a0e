"""The text that `ortlab profile` prints."""

from collections.abc import Callable

from ortlab.console import print_output
from ortlab.profiling.profile import Profile
from ortlab.profiling.timing import format_duration
from ortlab.transforms.headroom import HeadroomRow, omit_duplicates, rank_headroom

_HEADROOM_LINE = "{:>9} {:>9} {:>9} {:<7} {:>9} {:>9} {:>8} {:>7}  {}"
_HEADROOM_TITLES = "headroom", "time", "limit", "bound", "FLOPs", "bytes", "GFLOP/s", "GB/s"


def print_profile(profile: Profile, top: int) -> None:
    print_output(f"{profile}\nA run takes {format_duration(profile.seconds)}.")
    print_output(f"{profile.load_warning}\n" if profile.load_warning else "")
    nodes = profile.nodes[:top]
    rows = [(n.seconds, f"{_escape_name(n.op_type):<24} {_escape_name(n.name)}") for n in nodes]
    if remaining := profile.nodes[top:]:
        rows.append((sum(node.seconds for node in remaining), f"{len(remaining)} more"))
    total = sum(seconds for seconds, _ in rows) or 1
    print_output(f"{'time':>10} {'share':>6}  {'op':<24} node")
    for seconds, label in rows:
        print_output(f"{format_duration(seconds):>10} {seconds / total:>6.1%}  {label}")
    print_output("\n" + _HEADROOM_LINE.format(*_HEADROOM_TITLES, "where"))
    for row in omit_duplicates(rank_headroom(profile))[:top]:
        print_output(_format_headroom_row(row))
    for name, hint in list(profile.hints.items())[:top]:
        print_output(f"\n{_escape_name(name)}: {hint}")


def _format_headroom_row(row: HeadroomRow) -> str:
    def format_values(formatter: Callable[[float], str], *values: float | None) -> list[str]:
        return ["-" if value is None else formatter(value) for value in values]

    estimate = row.estimate
    label = f"{row.kind} {_escape_name(row.label)}"
    label += f" x{row.instance_count}" if row.instance_count > 1 else ""
    label += f" ({estimate.cost_note})" if estimate.cost_note else ""
    times = estimate.headroom_seconds, row.seconds, estimate.limit_seconds
    return _HEADROOM_LINE.format(
        *format_values(format_duration, *times),
        estimate.bound or "-",
        *format_values("{:.3g}".format, estimate.flops, estimate.bytes),
        *format_values("{:.1f}".format, estimate.gflops_per_second, estimate.gigabytes_per_second),
        label,
    )


def _escape_name(name: str) -> str:
    """Escape control characters, so that a model cannot inject terminal sequences."""
    return name if name.isprintable() else repr(name)
