"""Formats nodes, counts and lists for messages."""

import difflib
from collections.abc import Iterable, Sequence

import onnx


def describe_node(node: onnx.NodeProto) -> str:
    """Identify `node` by its name, or else by its first output."""
    if node.name:
        return f"{node.op_type} node {node.name!r}"
    output = next(filter(None, node.output), None)
    return f"the {node.op_type} node that makes {output!r}" if output else f"a {node.op_type} node"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_list(items: Sequence[str], max_count: int, separator: str = ", ") -> str:
    remainder = [f"and {len(items) - max_count:,} more"] * (len(items) > max_count)
    return separator.join([*items[:max_count], *remainder])


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a "Did you mean" sentence if one of `candidates` is similar to `name`."""
    matches = difflib.get_close_matches(name, candidates, n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
