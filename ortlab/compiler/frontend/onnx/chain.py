"""Elementwise nodes before or after the operator of a template, as one scalar function."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import FunctionProto

from ortlab.compiler.frontend.onnx import fused_function, onnx_lowering
from ortlab.compiler.frontend.onnx.onnx_lowering import NodeContext
from ortlab.compiler.frontend.onnx.template import TensorName
from ortlab.compiler.ir.expression import make_variable
from ortlab.compiler.ir.loop_printer import LoopPrinter, format_function
from ortlab.compiler.ir.op_printer import OpPrinter
from ortlab.compiler.schedule.scheduler import schedule_kernel
from ortlab.graph.dataflow_index import DataflowIndex
from ortlab.graph.topological_sort import sort_topologically
from ortlab.schema import tensors
from ortlab.schema.element_types import BY_NAME
from ortlab.schema.tensors import TensorType


@dataclass(frozen=True)
class Operand:
    """A tensor that is broadcast to a chain's shape."""

    full_axes: tuple[bool, ...]  # For each of its axes, False if the size is 1.
    is_bool: bool = False  # Otherwise it is float32.

    def get_type(self, dims: Sequence[str | int]) -> TensorType:
        """Return its type in a signature where the chain's shape is `dims`."""
        pairs = zip(dims[len(dims) - len(self.full_axes) :], self.full_axes, strict=True)
        element = tensors.Bool if self.is_bool else tensors.Float32
        return element[tuple(dim if is_full else 1 for dim, is_full in pairs)]


@dataclass(frozen=True)
class Chain:
    """Computes the float32 tensor `result` from `source`, which has the same shape and type.

    Operand `i` is the function's input `f"{role}{i}"`, for a role such as "operand".
    """

    source: TensorName
    result: TensorName
    operands: tuple[Operand, ...]

    def get_operands(self, role: str) -> dict[str, Operand]:
        return {f"{role}{index}": operand for index, operand in enumerate(self.operands)}

    def generate_function(self, name: str, role: str, function: FunctionProto) -> str:
        """Return the source of `name(value, *operands)`, a function of single elements."""
        operands, opset = self.get_operands(role), fused_function.get_default_opset(function)
        elements = {key: BY_NAME["Bool" if o.is_bool else "Float32"] for key, o in operands.items()}
        values = {key: make_variable(key, element.dtype.name) for key, element in elements.items()}
        elements[self.source] = BY_NAME["Float32"]
        values[self.source] = make_variable("value", "float32")
        graph = DataflowIndex(function.node)

        def get_inputs(tensor: str) -> list[str]:
            return [] if tensor in values else graph.consumed_names[graph.producer[tensor]]

        for tensor in sort_topologically([str(self.result)], get_inputs):
            if tensor in values:
                continue
            node = graph.nodes[graph.producer[tensor]]
            if node.op_type == "Constant":
                constant = node.attribute[0].t
                elements[tensor] = onnx_lowering.get_supported_element_type(constant.data_type)
                values[tensor] = fused_function.make_constant(
                    fused_function.decode_tensor(constant).reshape(())
                )
                continue
            onnx_lowering.check_supported(node, opset)
            input_types = [elements[key] if key else None for key in node.input]
            context = NodeContext(node, opset, input_types, None, lambda _: None)
            arguments = [values[key] if key else None for key in context.data]
            values[tensor] = onnx_lowering.lower_node(context, arguments)
            elements[tensor] = context.element
        parameters = ["value", *operands]
        statements = schedule_kernel({"out": (values[self.result], ())}, {}, parameters)
        lines = LoopPrinter(parameters, OpPrinter()).format_statements(statements)
        return format_function(name, parameters, lines)
