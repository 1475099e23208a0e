"""Parses the stored form of a fused group into a signature and expressions.

docs/formats.md defines the format, and every later release must read it. Kernel identifiers are
generated and numbers are parsed and reprinted, so no text from a model reaches the source.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_

import onnx
from onnx import AttributeProto, FunctionProto, TensorProto, helper

from ortlab.compiler.frontend.onnx import onnx_lowering
from ortlab.compiler.frontend.onnx.onnx_lowering import Array, NodeContext
from ortlab.compiler.frontend.onnx.operation_description import UNIT, OperationDescription
from ortlab.compiler.ir.expression import ONE, Expr, Shape, make_literal, make_variable
from ortlab.compiler.ir.loop_printer import LoopPrinter, format_function
from ortlab.compiler.ir.op_printer import OpPrinter
from ortlab.compiler.schedule.scheduler import Outputs, schedule_kernel
from ortlab.errors import ModelError, UnsupportedOperationError
from ortlab.schema import tensors
from ortlab.schema.element_types import ElementType
from ortlab.schema.signature import Signature, TensorParameter

# The formats that a model's opset import of `FUSED_DOMAIN` may name. Format 2 adds templates.
VERSIONS = (1, 2)
PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, AssertionError)
HASHED_ATTRIBUTE_TYPES = (
    *(AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT),
    *(AttributeProto.STRING, AttributeProto.TENSOR),
)
MAX_NODES = 256
MAX_INPUTS = 64  # The width of a mask in `FusedComputation.shape_sources`.
# Their other inputs are parameters, which never enlarge the result.
_SHAPED_BY_FIRST_INPUT = frozenset({"Clip", "LayerNormalization", "RMSNormalization"})


def make_function_name(
    label: str, description: OperationDescription, function: FunctionProto
) -> str:
    return hash_function(label, 1, replace(description, id="").to_json(), function)


def hash_function(label: str, version: int, description: str, function: FunctionProto) -> str:
    """Return a content-hashed name, so that all models with this computation share one op."""
    nodes = list(map(_encode_node, function.node))
    opsets = sorted([opset.domain, opset.version] for opset in function.opset_import)
    content = [description, [*function.input], [*function.output]]
    text = json.dumps([version, *content, opsets, nodes], separators=(",", ":"))
    return f"{label}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def check_name(function: FunctionProto, make_name: Callable[[str, FunctionProto], str]) -> None:
    label = function.name.rpartition("_")[0]
    is_valid_label = label.isascii() and label.isidentifier() and not function.overload
    if not is_valid_label or function.name != make_name(label, function):
        raise ModelError("it has been changed since it was fused")


def _encode_node(node: onnx.NodeProto) -> list[object]:
    attributes = sorted(map(_encode_attribute, node.attribute))
    return [node.domain, node.op_type, [*node.input], [*node.output], attributes]


def _encode_attribute(attribute: AttributeProto) -> list[object]:
    tensor = attribute.t
    return [
        attribute.name, attribute.type, attribute.i, attribute.f.hex(), attribute.s.hex(),
        [*attribute.ints], tensor.data_type, [*tensor.dims], tensor.raw_data.hex(),
    ]  # fmt: skip


@dataclass(frozen=True)
class FusedComputation:
    """The outputs of a group as expressions, each with the shape of its slice.

    Beyond `signature`, the expressions assume that the inputs have `assumed_ranks`, and that the
    inputs in each output's bit mask of `shape_sources` broadcast to the whole loop shape. Each is
    empty if it restricts nothing.
    """

    signature: Signature
    outputs: Outputs
    assumed_ranks: tuple[int, ...]
    shape_sources: tuple[int, ...]

    @cached_property
    def parameters(self) -> list[str]:
        array_outputs = [name for name, (_, shape) in self.outputs.items() if shape]
        sizes = ["*", *self.signature.symbols] if self.signature.symbols else []
        return [*(parameter.name for parameter in self.signature.inputs), *array_outputs, *sizes]

    def generate_source(self, decorator: str = "") -> str:
        statements = schedule_kernel(self.outputs, {}, self.parameters)
        lines = LoopPrinter(self.parameters, OpPrinter()).format_statements(statements)
        return format_function("fused", self.parameters, lines, decorator)


def parse_fused_function(function: FunctionProto) -> FusedComputation:
    """Raises `UnsupportedOperationError` or `ModelError` unless `fuse` could have written it."""
    description = OperationDescription.from_json(function.doc_string)
    check_name(function, lambda label, _: make_function_name(label, description, function))
    try:
        return build_computation(function, description)
    except PARSE_ERRORS as error:
        raise ModelError("its nodes do not fit its description") from error


def build_computation(
    function: FunctionProto, description: OperationDescription, names: Sequence[str] = ()
) -> FusedComputation:
    """`description` is in relative form. `names` replaces the input names x0, x1, ..."""
    constants, contexts = _parse_nodes(function, description)
    axis_count = max((len(context.axes) for context in contexts), default=0)
    if any(context.axes not in ((), tuple(range(-axis_count, 0))) for context in contexts):
        raise UnsupportedOperationError("reductions that are not all over the same last axes")
    size_names = ["n"] if axis_count == 1 else [f"n{axis}" for axis in range(axis_count)]
    sizes = [make_variable(name, "int") for name in size_names]
    # If every input is a scalar, each is treated as a slice of the loop.
    all_scalars = all(tensor.shape == () for tensor in description.inputs)

    values = {name: make_constant(array) for name, array in constants.items() if not array.ndim}
    inputs = []
    names = names or [f"x{index}" for index in range(len(function.input))]
    for name, alias, tensor in zip(function.input, names, description.inputs, strict=True):
        extents = (tensor.shape or ())[-axis_count:] if axis_count else ()
        pairs = zip(extents, sizes[axis_count - len(extents) :], strict=True)
        shape = tuple(ONE if extent == UNIT else size for extent, size in pairs)
        loops = all_scalars or tensor.shape is None or len(tensor.shape) >= max(axis_count, 1)
        inputs.append(_make_parameter(alias, tensor.element, shape, loops=loops))
        values[name] = make_variable(alias, tensor.element.compute_type.dtype.name, shape)
    terminal_names: set[str] = set()
    for context in contexts:
        if terminal_names.intersection(context.data):
            reason = "a result that is used after it lost an axis or was rounded"
            raise UnsupportedOperationError(reason)
        operands = [values[name] if name else None for name in context.data]
        values[context.node.output[0]] = onnx_lowering.lower_node(context, operands)
        if context.is_terminal:
            terminal_names.add(context.node.output[0])

    outputs, results = [], {}
    for index, (name, tensor) in enumerate(zip(function.output, description.outputs, strict=True)):
        alias, value = "out" if len(function.output) == 1 else f"out{index}", values[name]
        outputs.append(_make_parameter(alias, tensor.element, value.shape, loops=True))
        results[alias] = value, value.shape
    signature = Signature(tuple(inputs), tuple(outputs), (), _find_inplace_pairs(description))
    shape_sources = _find_shape_sources(function, contexts, inputs)
    # An axis that counts from the front is one of the last axes only at the described rank.
    depends_on_rank = any(c.axes != replace(c, rank=(c.rank or 0) + 1).axes for c in contexts)
    ranks = tuple(len(tensor.shape or ()) for tensor in description.inputs)
    return FusedComputation(signature, results, ranks if depends_on_rank else (), shape_sources)


def _find_shape_sources(
    function: FunctionProto, contexts: Sequence[NodeContext], inputs: Sequence[TensorParameter]
) -> tuple[int, ...]:
    if len(inputs) > MAX_INPUTS:
        raise UnsupportedOperationError(f"more than {MAX_INPUTS} inputs")
    masks = {name: inputs[index].type.loops << index for index, name in enumerate(function.input)}
    full_mask = sum(masks.values())
    for context in contexts:
        sources = context.data[: 1 if context.node.op_type in _SHAPED_BY_FIRST_INPUT else None]
        masks[context.node.output[0]] = reduce(or_, (masks.get(name, 0) for name in sources))
    output_masks = tuple(masks.get(name, 0) for name in function.output)
    return () if set(output_masks) == {full_mask} else output_masks


def build_fallback_model(function: FunctionProto, signature: Signature) -> onnx.ModelProto:
    """Return a validated fused function as a model that accepts inputs of any shape."""
    codes = [port.type.elements[0].code for port in signature.inputs + signature.outputs]
    operands = [helper.make_tensor_value_info(f"operand{i}", c, None) for i, c in enumerate(codes)]
    inputs, outputs = operands[: len(function.input)], operands[len(function.input) :]
    names = {"": ""} | {old: new.name for old, new in zip(function.input, inputs, strict=True)}
    nodes = []
    try:
        for node in function.node:
            arguments = [names[name] for name in node.input]
            results = [names.setdefault(name, f"t{len(names)}") for name in node.output]
            nodes.append(helper.make_node(node.op_type, arguments, results, domain=node.domain))
            nodes[-1].attribute.extend(map(_copy_hashed_fields, node.attribute))
        for name, output in zip(function.output, outputs, strict=True):
            nodes.append(helper.make_node("Identity", [names[name]], [output.name]))
    except PARSE_ERRORS as error:
        raise ModelError("its nodes do not fit its description") from error
    graph = helper.make_graph(nodes, "fallback", inputs, outputs)
    return helper.make_model(graph, ir_version=10, opset_imports=function.opset_import)


def _copy_hashed_fields(attribute: AttributeProto) -> AttributeProto:
    if attribute.type not in HASHED_ATTRIBUTE_TYPES:
        raise TypeError(f"the attribute {attribute.name!r} has an unsupported type")
    if attribute.type != AttributeProto.TENSOR:
        return attribute
    value = onnx.numpy_helper.from_array(decode_tensor(attribute.t))
    return helper.make_attribute(attribute.name, value)


def get_default_opset(function: FunctionProto) -> int:
    (opset,) = (entry.version for entry in function.opset_import if not entry.domain)
    return opset


def make_constant(array: Array) -> Expr:
    element = onnx_lowering.get_supported_element_type(helper.np_dtype_to_tensor_dtype(array.dtype))
    return make_literal(array.astype(element.compute_type.dtype))


def _parse_nodes(
    function: FunctionProto, description: OperationDescription
) -> tuple[dict[str, Array], list[NodeContext]]:
    if len(function.node) > MAX_NODES:
        raise UnsupportedOperationError(f"more than {MAX_NODES} nodes")
    opset = get_default_opset(function)
    inputs = dict(zip(function.input, description.inputs, strict=True))
    elements = {name: tensor.element for name, tensor in inputs.items()}
    ranks = {name: None if t.shape is None else len(t.shape) for name, t in inputs.items()}
    constants: dict[str, Array] = {}
    contexts = []
    for node in function.node:
        name = node.output[0]
        if (node.domain, node.op_type) == ("", "Constant"):
            tensor = node.attribute[0].t
            elements[name] = onnx_lowering.get_supported_element_type(tensor.data_type)
            constants[name], ranks[name] = decode_tensor(tensor), len(tensor.dims)
            continue
        onnx_lowering.check_supported(node, opset)
        input_types = [elements[operand] if operand else None for operand in node.input]
        context = NodeContext(node, opset, input_types, ranks[node.input[0]], constants.get)
        contexts.append(context)
        input_ranks = [ranks[operand] for operand in context.data if operand]
        rank = None if None in input_ranks else max(rank or 0 for rank in input_ranks)
        elements[name] = context.element
        ranks[name] = rank and rank - context.drops_axes * len(context.axes)
    return constants, contexts


def decode_tensor(tensor: TensorProto) -> Array:
    """Decode only `raw_data`, the field that the function name's hash covers."""
    stripped = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=tensor.raw_data)
    return onnx.numpy_helper.to_array(stripped)


def _make_parameter(name: str, element: ElementType, shape: Shape, loops: bool) -> TensorParameter:
    dims = [...] * loops + [size.payload for size in shape]
    return TensorParameter(name, getattr(tensors, element.name)[tuple(dims)])


def _find_inplace_pairs(description: OperationDescription) -> tuple[tuple[int, int], ...]:
    """Pair each output with an unpaired "ReadWrite" input of equal shape and dtype."""
    pairs: dict[int, int] = {}
    for output_index, output in enumerate(description.outputs):
        for input_index, tensor in enumerate(description.inputs):
            is_available = tensor.status == "ReadWrite" and input_index not in pairs
            is_compatible = (tensor.shape, tensor.dtype) == (output.shape, output.dtype)
            if output.shape and is_available and is_compatible:
                pairs[input_index] = output_index
                break
    return tuple(pairs.items())
