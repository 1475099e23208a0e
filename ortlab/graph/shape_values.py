"""Evaluates a graph's shape computations on symbolic sizes.

onnx infers nothing from the target of a Reshape or Expand that other nodes compute, as they do in
every model that was exported with dynamic shapes.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ortlab.graph import op_schemas
from ortlab.graph.symbolic_sizes import Extent, add_extents, divide_extents, multiply_extents

# A vector or scalar of dtype object. An item is an int, a symbolic size, or None if unknown.
Value = np.ndarray[Any, Any]
Item = Extent | None


def _is_size(item: Item) -> bool:
    return isinstance(item, str) or (item is not None and item >= 0)


def _apply_to_items(on_ints: Callable[..., Item], on_sizes: Callable[..., Item]) -> Any:
    def apply_operator(a: Item, b: Item) -> Item:
        if isinstance(a, int) and isinstance(b, int):
            return on_ints(a, b)
        return None if a is None or b is None else on_sizes(a, b)

    return np.frompyfunc(apply_operator, 2, 1)


def _compare_sizes(a: Extent, b: Extent) -> Item:
    return 1 if a == b else None if _is_size(a) and _is_size(b) else 0


_ELEMENTWISE_OPS = {
    "Add": _apply_to_items(
        operator.add, lambda *pair: add_extents(pair) if all(map(_is_size, pair)) else None
    ),
    "Sub": _apply_to_items(operator.sub, lambda a, b: None),
    "Mul": _apply_to_items(
        operator.mul, lambda *pair: multiply_extents(pair) if all(map(_is_size, pair)) else None
    ),
    "Div": _apply_to_items(lambda a, b: a // b if a >= 0 < b else None, divide_extents),
    "Equal": _apply_to_items(lambda a, b: int(a == b), _compare_sizes),
    "Where": np.frompyfunc(lambda flag, a, b: None if flag is None else a if flag else b, 3, 1),
}
_VIEW_OPS = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Cast")
OPERATORS = frozenset(
    {*_ELEMENTWISE_OPS, *_VIEW_OPS, "Concat", "Gather", "Slice", "ConstantOfShape"}
)


def evaluate_node(node: onnx.NodeProto, operands: Sequence[Value], shape: Sequence[int]) -> Value:
    """Return the output, whose `shape` is known, of a node in `OPERATORS`."""
    attributes, result = op_schemas.get_attributes(node), None
    try:
        if node.op_type in _ELEMENTWISE_OPS:
            result = _ELEMENTWISE_OPS[node.op_type](*operands)
        elif node.op_type in _VIEW_OPS:
            is_exact = attributes.get("to") in (None, onnx.TensorProto.INT64)
            result = operands[0] if is_exact else None
        elif node.op_type == "Concat":
            result = np.concatenate(operands)
        elif node.op_type == "Gather":
            result = operands[0][operands[1].astype(np.int64)]
        elif node.op_type == "ConstantOfShape" and "value" in attributes:
            result = np.full(shape, int(onnx.numpy_helper.to_array(attributes["value"]).item()))
        elif node.op_type == "Slice" and len(operands) > 2 and [*operands[4:5], 1][0] == 1:
            start, stop = (operator.index(operand.item()) for operand in operands[1:3])
            result = operands[0][start:stop]
        return np.array(result, object).reshape(shape)
    except (ValueError, TypeError, IndexError, OverflowError):  # An index is symbolic or invalid.
        return np.full(shape, None)


def infer_extents(
    node: onnx.NodeProto, extents: Sequence[Extent] | None, target: Sequence[Item]
) -> list[Item]:
    """Return the output's shape, given that of the data input and the value of the shape input."""
    if node.op_type == "Expand":
        if extents is None:
            return []
        rank = max(len(extents), len(target))
        pairs = zip(*([*[1] * (rank - len(x)), *x] for x in (extents, target)), strict=True)
        return [b if a in (1, b) else a if b == 1 or isinstance(a, int) else None for a, b in pairs]
    result = list(target)
    if not op_schemas.get_attributes(node).get("allowzero"):
        for axis in (axis for axis, size in enumerate(target) if size == 0):
            result[axis] = extents[axis] if extents and axis < len(extents) else None
    others = [size for size in result if size is not None and _is_size(size)]
    if -1 in result and extents is not None and len(others) == len(result) - 1:
        quotient = divide_extents(multiply_extents(extents), multiply_extents(others))
        result[result.index(-1)] = quotient
    return [size if _is_size(size) else None for size in result]
