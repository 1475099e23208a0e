"""Generates the op of a group with index maps, through the loop generator."""

from dataclasses import dataclass

import onnx

from ortlab.compiler.frontend.onnx import fused_function
from ortlab.compiler.frontend.onnx.onnx_lowering import get_supported_element_type
from ortlab.compiler.frontend.onnx.template import GeneratedOp, Precision, Template
from ortlab.compiler.ir import expression, loop_nest
from ortlab.compiler.ir.expression import ONE, ZERO, Expr, Shape, make_literal, make_variable
from ortlab.compiler.ir.loop_printer import LoopPrinter, format_function
from ortlab.compiler.ir.op_printer import OpPrinter
from ortlab.compiler.schedule.scheduler import schedule_kernel
from ortlab.errors import UnsupportedOperationError
from ortlab.ops.fused.indexed.lowering import FunctionLowering
from ortlab.schema import tensors
from ortlab.schema.element_types import ElementType
from ortlab.schema.tensors import TensorType

TILE_SIZE = 64

Dims = tuple[int, ...]  # A positive item is a size, and a negative one the number of a named size.


@dataclass(frozen=True)
class IndexedTemplate(Template):
    """Nodes from the inputs `x0`, `x1`, ... to one output.

    No node indexes or reduces the named sizes `over` and `tile`, so threads can share them.
    """

    kind = "indexed"
    has_reduced_precision = False

    inputs: tuple[tuple[int, Dims], ...]  # With ONNX's code of each one's element type.
    reshapes: tuple[Dims, ...]  # The result of each node that reshapes, in order.
    output: Dims
    over: Dims
    tile: int | None

    def is_profitable(self, precision: Precision) -> bool:
        return False  # ONNX Runtime may remove or merge the nodes that move elements.

    def generate_op(self, function: onnx.FunctionProto, precision: Precision) -> GeneratedOp:
        opset, inputs = fused_function.get_default_opset(function), {}
        lowering = FunctionLowering(opset, map(self._lower_dims, self.reshapes))
        for index, (code, dims) in enumerate(self.inputs):
            element = get_supported_element_type(code)
            inputs[f"x{index}"] = _get_type(element, dims)
            lowering.add_input(f"x{index}", self._lower_input(f"x{index}", element, dims), element)
        for node in function.node:
            lowering.add_node(node)
        (name,) = function.output
        value = lowering.values[name]
        if value.shape != self._lower_dims(self.output):
            raise UnsupportedOperationError("a group whose shapes are inconsistent")
        value = expression.drop_axes(value, map(self.output.index, self.over))
        sizes = sorted({f"n{-dim}" for _, dims in self.inputs for dim in dims if dim < 0})
        parameters, tile = [*inputs, "out", *["*"] * bool(sizes), *sizes], None
        if self.tile is not None:
            (size,) = self._lower_dims((self.tile,))
            tile = loop_nest.Tile(size, "out", value.shape.index(size))
        statements = schedule_kernel({"out": (value, value.shape)}, {}, parameters, tile)
        lines = LoopPrinter(parameters, OpPrinter()).format_statements(statements)
        return GeneratedOp(
            inputs,
            {"out": _get_type(lowering.elements[name], self.output)},
            format_function("fused", parameters, lines),
            over=tuple(f"n{-dim}" for dim in self.over),
            tile={f"n{-self.tile}": (TILE_SIZE,)} if self.tile else {},
        )

    def _lower_dims(self, dims: Dims) -> Shape:
        """A kernel gets one index of each `over` size."""
        return tuple(
            ONE
            if dim in self.over
            else make_literal(dim)
            if dim > 0
            else make_variable(f"n{-dim}", "int")
            for dim in dims
        )

    def _lower_input(self, name: str, element: ElementType, dims: Dims) -> Expr:
        shape = self._lower_dims(dims)
        axes = [axis for axis, dim in enumerate(dims) if dim not in self.over]
        dtype = element.compute_type.dtype.name
        value = make_variable(name, dtype, tuple(shape[axis] for axis in axes))
        if len(axes) == len(dims):
            return value
        return expression.make_view(value, shape, [(axis, ZERO, 1) for axis in axes])


def _get_type(element: ElementType, dims: Dims) -> TensorType:
    return getattr(tensors, element.name)[tuple(dim if dim > 0 else f"n{-dim}" for dim in dims)]


TEMPLATE_CLASS = IndexedTemplate
