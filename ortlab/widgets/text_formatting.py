"""Formatting of lists and names in the views' text and static images."""

from collections import Counter
from os.path import commonprefix

from ortlab.profiling.display import replace_missing_glyphs

_MAX_LISTED = 6


def format_short_list(values: list[str]) -> str:
    omitted_count = len(values) - _MAX_LISTED
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(values[:_MAX_LISTED]) + suffix


def format_counts(counts: Counter[str]) -> list[str]:
    """Return entries such as "3 Add", the most frequent first."""
    names = sorted(counts, key=lambda name: (-counts[name], name))
    return [f"{counts[name]:,} {name}" for name in names]


def format_label(name: str, length: int) -> str:
    """Truncate `name` for a figure. Its end is kept, since related names share a prefix."""
    return replace_missing_glyphs(name if len(name) <= length else f"…{name[1 - length :]}")


def format_labels(names: list[str], length: int) -> list[str]:
    """Like `format_label`, but a label that would be ambiguous starts where its name differs."""
    labels = [format_label(name, length) for name in names]
    distinct = []
    for name, label in zip(names, labels, strict=True):
        peers = [other for other, text in zip(names, labels, strict=True) if text == label]
        if len(set(peers)) > 1 and len(name) > length:
            prefix = commonprefix(peers)  # noqa: RUF071 (these are not paths)
            start = prefix.rfind("/") + 1
            end = max(start + length // 2, len(prefix) + 2)
            head = name[max(start, end - length // 2) : end]
            label = replace_missing_glyphs(f"{head}…{name[len(head) + 1 - length :]}")
        distinct.append(label)
    return distinct
