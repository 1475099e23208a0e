"""`extract`: generates the source of a notebook cell from a region of a model.

Every identifier is generated. Text from the model appears only in string literals.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from ortlab.compiler.frontend.onnx.fused_function import FusedComputation, build_computation
from ortlab.compiler.frontend.onnx.onnx_lowering import OPERATORS
from ortlab.compiler.ir.loop_printer import indent_lines
from ortlab.errors import ModelError, UnsupportedOperationError
from ortlab.graph import LoadedModel, validate_structure
from ortlab.graph.symbolic_sizes import Extent
from ortlab.schema import element_types, tensors
from ortlab.schema.signature import Signature, TensorParameter
from ortlab.transforms.extract import numpy_codegen
from ortlab.transforms.fusion import serialization
from ortlab.transforms.fusion.groups import create_group, get_node_context
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex
from ortlab.transforms.region import Region
from ortlab.transforms.replace.pattern import Pattern

_MAX_LITERAL_SIZE = 8  # Shapes and axes up to this length are literals; weights are inputs.
_MAX_LINE_LENGTH = 100
_IMPORTS = {"math": "math", "ml_dtypes": "ml_dtypes", "np": "numpy as np", "onnx": "onnx"}


class CellSource(str):
    """A string whose repr is unquoted, so that a notebook displays it as source."""

    __repr__ = str.__str__


def generate_cell(source: LoadedModel, region: Region) -> CellSource:
    validate_structure(source.proto, "extract from")
    graphs = SymbolicShapeIndex.from_model(source)
    if not isinstance(region, Region):
        raise ModelError(f"`extract` takes a Region, not {region!r:.80}.")
    pattern = Pattern(list(graphs), region)
    graph = next(candidate for candidate in graphs if candidate is pattern.graph_index)
    weights = [name for name in pattern.constants if not _is_printed_inline(graph, name)]
    region = Region([*region.inputs, *weights], region.outputs)
    graph = graph.with_variable_tensors(region.inputs)
    names = ["x"] if len(region.inputs) == 1 else [f"x{i}" for i in range(len(region.inputs))]
    node_indices = sorted(pattern.positions)
    op_types = dict.fromkeys(graph.nodes[node_index].op_type for node_index in node_indices)
    op_name = "".join(re.findall("[A-Za-z]+", "".join(list(op_types)[:4])))[:40] + "Op"
    try:
        computation = _lower_region(graph, node_indices, region, names)
        signature = replace(computation.signature, inplace=())
        kernel = computation.generate_source(f"@{op_name}.kernel\n")
    except UnsupportedOperationError as error:
        signature = _infer_signature(graph, region, names)
        kernel = f"# There is no compiled kernel, since the region has {error}.\n"
    body = indent_lines(_format_reference(graph, node_indices, region, names))
    parts = ["\n".join(["@ortlab.op", *_format_header(op_name, signature), *body, ""]), kernel]
    parts[:0] = [numpy_codegen.RUN_NODE] * ("run_node(" in parts[0])
    usage = f"# region = ortlab.{region!r}\n# model = ortlab.replace(model, region, {op_name})\n"
    code = "\n\n".join([*parts, usage])
    imports = [f"import {_IMPORTS[name]}" for name in _IMPORTS if re.search(rf"\b{name}\.", code)]
    types = sorted({port.type.spelling for port in signature.inputs + signature.outputs})
    imports += ["import ortlab", f"from ortlab import {', '.join(types)}"]
    return CellSource("\n".join([*imports, "", "", code]))


def _is_printed_inline(graph: SymbolicShapeIndex, name: str) -> bool:
    tensor = graph.get_constant_tensor(name)
    assert tensor
    is_integer = getattr(element_types.BY_CODE.get(tensor.data_type), "kind", None) == "int"
    op_types = {graph.nodes[consumer].op_type for consumer in graph.consumers.get(name, ())}
    is_arithmetic = any(not op.startswith("Reduce") for op in op_types & OPERATORS.keys())
    size = math.prod(tensor.dims)
    is_shape = is_integer and size <= _MAX_LITERAL_SIZE and not is_arithmetic
    return not tensor.dims or not size or is_shape


def _lower_region(
    graph: SymbolicShapeIndex, node_indices: Sequence[int], region: Region, names: Sequence[str]
) -> FusedComputation:
    contexts = {node_index: get_node_context(graph, node_index) for node_index in node_indices}
    group = create_group(graph, contexts, region.outputs)
    tensor_inputs = {name for name in group.inputs if not serialization.is_number(graph, name)}
    if not tensor_inputs or tensor_inputs != set(region.inputs):
        reason = "an input that gives only axes or a type, or no input at all"
        raise UnsupportedOperationError(reason)
    computation = build_computation(*serialization.build_function(group, region.inputs), names)
    # A cell has no fallback, so its signature must reject whatever its kernel cannot compute.
    has_hinted_ranks = any(map(graph.has_hinted_rank, region.inputs))
    if computation.assumed_ranks and has_hinted_ranks:
        reason = "an axis that counts from the front of a tensor of unverified rank"
        raise UnsupportedOperationError(reason)
    if computation.shape_sources and (
        has_hinted_ranks or _has_hinted_loop_shape(graph, computation, region.inputs)
    ):
        reason = "results whose shapes are equal only if the model's annotations hold"
        raise UnsupportedOperationError(reason)
    return computation


def _has_hinted_loop_shape(
    graph: SymbolicShapeIndex, computation: FusedComputation, inputs: Sequence[str]
) -> bool:
    """Whether an output has the loop's shape only if equal dimension names are equal sizes."""
    for index, (name, port) in enumerate(zip(inputs, computation.signature.inputs, strict=True)):
        extents = graph.get_extents(name) or ()
        loop_extents = extents[: len(extents) - len(port.dims)]
        is_always_source = all(mask >> index & 1 for mask in computation.shape_sources)
        if not is_always_source and graph.get_hinted_extents(name).intersection(loop_extents):
            return True
    return False


def _infer_signature(graph: SymbolicShapeIndex, region: Region, names: Sequence[str]) -> Signature:
    sizes: dict[Extent, str] = {}

    def make_parameter(name: str, tensor: str, prefix: str = "") -> TensorParameter:
        if not (element := element_types.BY_CODE.get(graph.get_element_code(tensor))):
            raise ModelError(f"The type of {tensor!r} is not known, or is not supported by ops.")
        tensor_type, extents = getattr(tensors, element.name), graph.get_extents(tensor)
        if extents is None:
            return TensorParameter(name, tensor_type)
        dims = (
            size if isinstance(size, int) else sizes.setdefault(size, f"{prefix}d{len(sizes)}")
            for size in extents
        )
        return TensorParameter(name, tensor_type[tuple(dims)])

    inputs = list(map(make_parameter, names, region.inputs))
    outputs = [make_parameter("out", tensor, "?") for tensor in region.outputs]
    return Signature(tuple(inputs), tuple(outputs), ())


def _format_header(op_name: str, signature: Signature) -> list[str]:
    if len(line := f"def {op_name}{signature}:") <= _MAX_LINE_LENGTH:
        return [line]
    parameters = indent_lines(f"{port.name}: {port.type}," for port in signature.inputs)
    return [f"def {op_name}(", *parameters, f") -> {str(signature).rpartition(' -> ')[2]}:"]


def _format_reference(
    graph: SymbolicShapeIndex, node_indices: Sequence[int], region: Region, names: Sequence[str]
) -> list[str]:
    sources, lines = {"": "None", **dict(zip(region.inputs, names, strict=True))}, list[str]()

    def assign_temporary(text: str) -> str:
        lines.append(f"t{len(lines)} = {text}")
        return f"t{len(lines) - 1}"

    def format_operand(name: str) -> str:
        if name not in sources:
            value = graph.get_constant(name)
            assert value is not None
            element = element_types.get_element_type(value.dtype)
            value = value.astype(element.compute_type.dtype) if element else value
            sources[name] = numpy_codegen.format_literal(value)
        return sources[name]

    for node_index in node_indices:
        node = graph.nodes[node_index]
        operands = list(map(format_operand, node.input))
        text = numpy_codegen.format_node(graph, node_index, operands, assign_temporary)
        temporary = assign_temporary(text)
        is_tuple = text.startswith("run_node") and len(node.output) > 1
        for index, name in enumerate(node.output):
            if name and name not in region.inputs:
                sources[name] = f"{temporary}[{index}]" if is_tuple else temporary
    return [*lines, f"return {', '.join(sources[name] for name in region.outputs)}"]
