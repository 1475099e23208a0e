"""Lowers the nodes of a function to expressions, including those that move elements."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from ortlab.compiler.frontend.onnx import fused_function, onnx_lowering
from ortlab.compiler.frontend.onnx.onnx_lowering import NodeContext
from ortlab.compiler.ir import expression
from ortlab.compiler.ir.expression import ONE, ZERO, Expr, Shape, make_literal
from ortlab.errors import UnsupportedOperationError
from ortlab.ops.fused.indexed import index_maps
from ortlab.schema.element_types import ElementType


class FunctionLowering:
    """`reshapes` has the result's shape for each node that reshapes, in order."""

    def __init__(self, opset: int, reshapes: Iterable[Shape]) -> None:
        self._opset, self._reshapes = opset, list(reshapes)
        self._constants: dict[str, Any] = {}
        self.values: dict[str, Expr] = {}
        self.elements: dict[str, ElementType] = {}

    def add_input(self, name: str, value: Expr, element: ElementType) -> None:
        self.values[name], self.elements[name] = value, element

    def add_node(self, node: onnx.NodeProto) -> None:
        name = node.output[0]
        if node.op_type == "Constant":
            tensor = node.attribute[0].t
            self._constants[name] = array = fused_function.decode_tensor(tensor)
            self.elements[name] = onnx_lowering.get_supported_element_type(tensor.data_type)
            if not array.ndim:
                self.values[name] = fused_function.make_constant(array)
        elif node.op_type in index_maps.INDEX_OPS:
            self.values |= zip(node.output, self._lower_index_map(node), strict=True)
            self.elements |= dict.fromkeys(node.output, self.elements[node.input[0]])
        else:
            onnx_lowering.check_supported(node, self._opset)
            elements = [self.elements[key] if key else None for key in node.input]
            rank = len(self.values[node.input[0]].shape)
            context = NodeContext(node, self._opset, elements, rank, self._constants.get)
            operands = [self.values[key] if key else None for key in context.data]
            self.values[name] = onnx_lowering.lower_node(context, operands)
            self.elements[name] = context.element

    def _lower_index_map(self, node: onnx.NodeProto) -> list[Expr]:
        operands = [self.values[name] for name in index_maps.get_data_inputs(node)]
        value, rank = operands[0], len(operands[0].shape)
        if node.op_type == "Transpose":
            order = index_maps.get_permutation(node, rank)
            shape = tuple(value.shape[axis] for axis in order)
            axis_maps = [(order.index(axis), ZERO, 1) for axis in range(rank)]
            return [expression.make_view(value, shape, axis_maps)]
        if node.op_type == "Concat":
            return [_concatenate(operands, index_maps.get_axis(node, rank))]
        if node.op_type in index_maps.RESHAPE_OPS:
            return [_reshape(value, self._reshapes.pop(0))]
        sizes = [size.payload if size.op == "literal" else None for size in value.shape]
        parts = index_maps.get_ranges(node, sizes, self._constants.get)
        return [_slice(value, ranges) for ranges in parts]


def _slice(value: Expr, ranges: Mapping[int, range]) -> Expr:
    shape, axis_maps = list(value.shape), [(axis, ZERO, 1) for axis in range(len(value.shape))]
    for axis, indices in ranges.items():
        shape[axis] = make_literal(len(indices))
        axis_maps[axis] = axis, make_literal(indices.start), indices.step
    return expression.make_view(value, tuple(shape), axis_maps)


def _concatenate(parts: Sequence[Expr], axis: int) -> Expr:
    shape = list(parts[0].shape)
    shape[axis] = make_literal(sum(_count_elements([part.shape[axis]]) for part in parts))
    if len({(*part.shape[:axis], None, *part.shape[axis + 1 :]) for part in parts}) > 1:
        raise UnsupportedOperationError("a Concat of shapes that may differ")
    return expression.make_expr("join", parts, parts[0].dtype, tuple(shape), axis - len(shape))


def _count_elements(shape: Sequence[Expr]) -> int:
    if any(size.op != "literal" for size in shape):
        raise UnsupportedOperationError("an index map on an axis of unknown size")
    return math.prod(size.payload for size in shape)


def _reshape(value: Expr, shape: Shape) -> Expr:
    """Axes of size 1 are dropped first and restored last, so that they never need a copy."""
    value = expression.drop_axes(value, [a for a, size in enumerate(value.shape) if size is ONE])
    kept_axes = [axis for axis, size in enumerate(shape) if size is not ONE]
    sizes = [shape[axis] for axis in kept_axes]
    axes = index_maps.find_reshaped_axes(value.shape, sizes)
    if (count := _count_elements(sizes[axes])) != _count_elements(value.shape[axes]):
        raise UnsupportedOperationError("a Reshape that changes the number of elements")
    if len(value.shape[axes]) > 1:
        merged = list(sizes)
        merged[axes] = [make_literal(count)]
        value = expression.make_expr("merge", [value], value.dtype, tuple(merged), axes)
    if value.shape != tuple(sizes):
        value = expression.make_expr("split", [value], value.dtype, tuple(sizes), axes)
    if value.shape == shape:
        return value
    return expression.make_view(value, shape, [(axis, ZERO, 1) for axis in kept_axes])
