"""Reads the constant parameters of the operators that only move elements."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx

from ortlab.errors import UnsupportedOperationError
from ortlab.graph import op_schemas

RESHAPE_OPS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
INDEX_OPS = ("Transpose", "Slice", "Split", "Concat", *RESHAPE_OPS)

_Size = TypeVar("_Size")
ConstantLookup = Callable[[str], Any]  # Returns an array, or None if the tensor is not a constant.


def get_data_inputs(node: onnx.NodeProto) -> list[str]:
    return list(node.input if node.op_type == "Concat" else node.input[:1])


def get_permutation(node: onnx.NodeProto, rank: int) -> list[int]:
    order = list(op_schemas.get_attributes(node).get("perm", range(rank)[::-1]))
    if sorted(order) != list(range(rank)):
        raise UnsupportedOperationError("an invalid permutation")
    return order


def get_axis(node: onnx.NodeProto, rank: int) -> int:
    """Return the axis of a Concat or a Split, as a nonnegative index."""
    axis = op_schemas.get_attributes(node).get("axis", 0)
    if not -rank <= axis < rank:
        raise UnsupportedOperationError("an axis that the tensor does not have")
    return axis % rank


def _read_integers(node: onnx.NodeProto, position: int, name: str, lookup: ConstantLookup) -> Any:
    """Return an input, or the attribute `name` that older opsets have. None if it is absent."""
    if len(node.input) <= position or not node.input[position]:
        return op_schemas.get_attributes(node).get(name)
    if (constant := lookup(node.input[position])) is None:
        raise UnsupportedOperationError(f"{node.op_type} with computed bounds")
    return constant.ravel().tolist()


def get_ranges(
    node: onnx.NodeProto, sizes: Sequence[int | None], lookup: ConstantLookup
) -> list[dict[int, range]]:
    """For each output of a Slice or a Split, return the indices that it takes, by axis."""

    def get_size(axis: int) -> int:
        if not -len(sizes) <= axis < len(sizes) or (size := sizes[axis]) is None:
            raise UnsupportedOperationError(f"{node.op_type} of an axis of unknown size")
        return size

    if node.op_type == "Split":
        size = get_size(axis := get_axis(node, len(sizes)))
        lengths = _read_integers(node, 1, "split", lookup)
        lengths = lengths or [-(-size // len(node.output))] * len(node.output)
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [{axis: range(size)[start:stop]} for start, stop in bounds]
    names = "starts", "ends", "axes", "steps"
    starts, ends, axes, steps = (_read_integers(node, i + 1, names[i], lookup) for i in range(4))
    axes, steps, ranges = axes or range(len(starts)), steps or [1] * len(starts), {}
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = get_size(axis)
        # Unlike Python, ONNX clamps a backward start to 0, and ONNX Runtime has an "infinite" end.
        if not step or (step < 0 and (start < -size or end >= 2**31 - 1)):
            raise UnsupportedOperationError("a backward Slice with bounds outside its axis")
        ranges[axis % len(sizes)] = range(size)[start:end:step]
    return [ranges]


def find_reshaped_axes(old: Sequence[_Size], new: Sequence[_Size]) -> slice:
    """Return the axes of both shapes that lie between their equal leading and trailing sizes."""
    rank = min(len(old), len(new))
    first = next((axis for axis in range(rank) if old[axis] != new[axis]), rank)
    trailing = next((i for i in range(rank - first) if old[~i] != new[~i]), rank - first)
    return slice(first, -trailing or None)
