"""The graph view's data model: a tree of items, and the tensors that connect its leaves."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx

from ortlab.graph import Body

Kind = Literal["node", "input", "output", "missing", "scope", "chunk", "stack", "body"]
Dim = int | str


class ValueType(NamedTuple):
    element: str
    dims: tuple[Dim, ...] | None = None

    def __str__(self) -> str:
        if self.dims is None:
            return self.element
        return f"{self.element}[{', '.join(map(str, self.dims))}]"


UNKNOWN = ValueType("")


@dataclass(slots=True, eq=False)
class Tensor:
    index: int
    name: str
    type: ValueType = UNKNOWN
    value: str | None = None
    """For a constant, its values as text, or "" if there are too many."""
    weight: onnx.TensorProto | onnx.SparseTensorProto | None = None
    is_shape_only: bool = False

    @property
    def element_count(self) -> int:
        """The number of values in a constant."""
        return math.prod(self.weight.dims) if self.weight is not None else 0


@dataclass(slots=True, eq=False)
class TreeNode:
    """An item of the tree. An ONNX node's children are its subgraphs or its function body."""

    kind: Kind
    name: str
    """A node's name, made unique; the tensor of an input or output; the label of a group."""
    children: Sequence["TreeNode"] = ()
    note: str = ""
    """A node's inline attributes, or a group's annotation."""
    size: int = 0
    """The number of nodes that it contains, excluding shape computations."""
    signature: int = 0
    """Equal for items that have the same ops and weight shapes."""
    repeats: int = 1

    inputs: Sequence[Tensor | None] = ()
    outputs: Sequence[Tensor | None] = ()
    op: int = -1
    caption: str = ""
    """The enclosing scopes that are too small to draw as groups."""
    is_shape_only: bool = False
    body: Body | None = field(default=None, repr=False)
    position: int = -1
    """With `body`, the node's location in the model."""
    predecessors: Sequence["TreeNode"] = field(default=(), repr=False)
    """The nodes of the same body whose outputs it consumes."""

    @property
    def proto(self) -> onnx.NodeProto:
        assert self.body is not None
        return self.body.node[self.position]

    @property
    def is_group(self) -> bool:
        return self.kind != "node" and bool(self.children)


def make_group(kind: Kind, label: str, children: Sequence[TreeNode]) -> TreeNode:
    size = sum(child.size for child in children)
    signature = sum(child.signature for child in children)
    is_shape_only = all(child.is_shape_only for child in children)
    return TreeNode(kind, label, children, "", size, signature, is_shape_only=is_shape_only)


def walk_tree(root: TreeNode) -> Iterator[tuple[TreeNode, int]]:
    """Yield the items in pre-order, each with its parent's index in that order."""
    pending, index = [(root, -1)], 0
    while pending:
        item, parent = pending.pop()
        yield item, parent
        if item.children:
            pending += [(child, index) for child in reversed(item.children)]
        index += 1


def get_leaf_nodes(item: TreeNode) -> list[TreeNode]:
    """Return the nodes that `item` groups, without entering their subgraphs."""
    if not item.is_group:
        return [item]
    return [node for child in item.children for node in get_leaf_nodes(child)]
