"""Finds the axes that a group's tensors share, and those along which it can run in parallel."""

from collections.abc import Iterable, Sequence

import onnx

from ortlab.errors import UnsupportedOperationError
from ortlab.ops.fused.indexed import index_maps
from ortlab.transforms.fusion.groups import get_node_context
from ortlab.transforms.fusion.symbolic_shapes import Extents, SymbolicShapeIndex

Axis = tuple[str, int]  # A tensor's name, and the index of one of its axes.


class AxisClasses:
    """A union-find structure. Two axes are in one class if their indices correspond.

    A class is bound if a node indexes or reduces it. Axes of size 1 are in no class.
    """

    def __init__(self, graph: SymbolicShapeIndex, indices: Iterable[int]) -> None:
        self._graph = graph
        self._parents: dict[Axis, Axis] = {}
        self._bound_axes: list[Axis] = []
        self._tensors: dict[str, None] = {}
        for index in indices:
            self._add_node(index)
        self._bound = set(map(self.find_class, self._bound_axes))
        for name in list(self._tensors):
            classes = [self.find_class(axis) for axis in self._list_axes(name)]
            self._bound.update(item for item in classes if classes.count(item) > 1)
        self._numbers: dict[Axis, int] = {}

    def get_shape(self, name: str) -> Extents:
        shape = self._graph.get_extents(name)
        if shape is None or 0 in shape:
            raise UnsupportedOperationError("an index map on a tensor of unknown rank or no size")
        self._tensors[name] = None
        return shape

    def find_class(self, axis: Axis) -> Axis:
        while axis in self._parents:
            axis = self._parents[axis]
        return axis

    def is_free(self, name: str, axis: int) -> bool:
        return self.get_shape(name)[axis] != 1 and self.find_class((name, axis)) not in self._bound

    def get_dims(self, name: str) -> tuple[int, ...]:
        """Return each constant size of a bound axis, and a negative number for each other class."""
        dims = []
        for axis, size in enumerate(self.get_shape(name)):
            root = self.find_class((name, axis))
            size = size if size == 1 else self.get_shape(root[0])[root[1]]
            is_constant = isinstance(size, int) and not self.is_free(name, axis)
            dims.append(
                int(size)
                if is_constant
                else -self._numbers.setdefault(root, len(self._numbers) + 1)
            )
        return tuple(dims)

    def _list_axes(self, name: str) -> list[Axis]:
        return [(name, axis) for axis, size in enumerate(self.get_shape(name)) if size != 1]

    def _merge(self, first: Axis, second: Axis) -> None:
        sizes = [self.get_shape(name)[axis] for name, axis in (first, second)]
        first, second = self.find_class(first), self.find_class(second)
        if 1 not in sizes and first != second:
            if isinstance(self.get_shape(first[0])[first[1]], int):
                first, second = second, first  # A root has a constant size if any member has.
            self._parents[first] = second

    def _merge_axes(self, source: str, target: str, axes: Sequence[int | None]) -> None:
        """`axes` has the axis of `target` for each axis of `source`, or None if it is bound."""
        for axis, other in enumerate(axes):
            if other is None:
                self._bound_axes.append((source, axis))
            else:
                self._merge((source, axis), (target, other))

    def _add_node(self, index: int) -> None:
        node = self._graph.nodes[index]
        if node.op_type in index_maps.INDEX_OPS:
            self._add_index_map(node)
            return
        context, output = get_node_context(self._graph, index), node.output[0]
        rank = len(self.get_shape(context.data[0] if context.drops_axes else output))
        reduced = [axis + rank for axis in context.axes]
        kept = [axis for axis in range(rank) if axis not in reduced or not context.drops_axes]
        for name in filter(None, context.data):
            aligned = range(rank - len(self.get_shape(name)), rank)
            self._merge_axes(name, output, [kept.index(a) if a in kept else None for a in aligned])
            self._bound_axes += [(name, i) for i, axis in enumerate(aligned) if axis in reduced]

    def _add_index_map(self, node: onnx.NodeProto) -> None:
        source, target = node.input[0], node.output[0]
        shape = self.get_shape(source)
        rank = len(shape)
        if node.op_type == "Transpose":
            order = index_maps.get_permutation(node, rank)
            self._merge_axes(source, target, [order.index(axis) for axis in range(rank)])
        elif node.op_type in index_maps.RESHAPE_OPS:
            old, new = self._list_axes(source), self._list_axes(target)
            sizes = ([self.get_shape(name)[axis] for name, axis in axes] for axes in (old, new))
            changed = index_maps.find_reshaped_axes(*sizes)
            self._bound_axes += old[changed] + new[changed]
            del old[changed], new[changed]
            for pair in zip(old, new, strict=True):
                self._merge(*pair)
        else:
            if node.op_type == "Concat":
                indexed = {index_maps.get_axis(node, rank)}
            else:
                known = [size if isinstance(size, int) else None for size in shape]
                indexed = set(index_maps.get_ranges(node, known, self._graph.get_small_constant)[0])
            for name in index_maps.get_data_inputs(node):
                for output in node.output:
                    self._merge_axes(
                        name, output, [None if a in indexed else a for a in range(rank)]
                    )
                    self._bound_axes += [(output, axis) for axis in indexed]
