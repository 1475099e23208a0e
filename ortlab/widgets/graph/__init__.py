"""The graph view.

`hierarchy` converts a model to a tree, whose groups come from `scopes` and `collapsing`. A
`GraphViewModel` serves the browser's requests about one tree, and `GraphView` is its widget.
"""

from ortlab.widgets.graph.view import GraphView

__all__ = ["GraphView"]
