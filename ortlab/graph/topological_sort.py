"""Iterative depth-first topological sort."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def sort_topologically(
    roots: Iterable[Item],
    get_dependencies: Callable[[Item], Iterable[Item]],
    visited: set[Item] | None = None,
) -> list[Item]:
    """Return `roots` and their transitive dependencies in postorder, without recursion.

    Items in `visited` are skipped, and the returned items are added to it.
    """
    order: list[Item] = []
    visited = set() if visited is None else visited
    pending = [(root, False) for root in roots][::-1]
    while pending:
        item, is_ready = pending.pop()
        if is_ready:
            order.append(item)
        elif item not in visited:
            visited.add(item)
            pending.append((item, True))
            pending += [(dependency, False) for dependency in get_dependencies(item)][::-1]
    return order
