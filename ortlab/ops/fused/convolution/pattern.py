"""Matches a Conv or ConvTranspose whose weight is a constant, with the nodes around it."""

import math
from collections.abc import Container
from typing import Any

import onnx

from ortlab.errors import UnsupportedOperationError
from ortlab.graph import op_schemas
from ortlab.ops.fused.convolution import geometry
from ortlab.ops.fused.convolution.template import (
    INPUT_ROLE,
    NORMALIZATION_INPUTS,
    OUTPUT_ROLE,
    ConvolutionTemplate,
    get_full_axes,
    is_image,
)
from ortlab.transforms.fusion.chains import ChainMatch, match_epilogue, match_prologue
from ortlab.transforms.fusion.channels_last import get_permutations
from ortlab.transforms.fusion.function_builder import FunctionBuilder, PatternMatch
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex

_AUTO_PADS = {"SAME_UPPER": geometry.SAME_UPPER, "SAME_LOWER": geometry.SAME_LOWER}
_MAX_PROLOGUE_NODES = 3  # A block's input may be loaded several times.


def match_pattern(
    graph: SymbolicShapeIndex, index: int, claimed: Container[int]
) -> PatternMatch | None:
    node = graph.nodes[index]
    if not op_schemas.is_standard(node, "Conv", "ConvTranspose") or graph.opsets[""] < 7:
        return None
    (x, weight, *bias), result = op_schemas.trim_absent(node.input), node.output[0]
    shape: Any = graph.get_extents(weight) or ()
    is_static = len(shape) in (3, 4) and all(isinstance(size, int) and size for size in shape)
    is_float = graph.get_element_code(weight) == onnx.TensorProto.FLOAT
    if not (is_static and is_float and graph.is_foldable(weight)) or x == weight:
        return None
    rank, is_transposed = len(shape), node.op_type == "ConvTranspose"
    attributes = op_schemas.get_attributes(node)
    axes, group_count = (
        _parse_axes(attributes, shape[2:], is_transposed),
        attributes.get("group", 1),
    )
    if group_count < 1 or shape[0] % group_count or graph.get_rank(x) not in (None, rank):
        return None

    builder, (to_last, to_first) = FunctionBuilder(graph), get_permutations(rank)
    siblings = (
        i for i in graph.consumers[x] if op_schemas.is_standard(graph.nodes[i], node.op_type)
    )
    before = match_prologue(
        graph, x, claimed, may_repeat=not graph.is_consumed(x, frozenset(siblings))
    )
    if len(before.indices) > _MAX_PROLOGUE_NODES or not _has_flat_operands(before, rank):
        before = ChainMatch(x, x, (), {})
    transpose = graph.get_producer(before.source, "Transpose")
    is_input_last = _can_absorb(transpose, to_first, before, rank)
    builder.add_input("x", transpose.input[0] if transpose and is_input_last else before.source)
    if is_input_last:
        builder.copy_node(graph.producer[before.source])
    prologue = builder.add_chain(before, INPUT_ROLE)
    for name, tensor in zip(("weight", "bias"), (weight, *bias), strict=False):
        builder.add_input(name, tensor)
    builder.copy_node(index)

    epsilon = None
    if normalization := _match_normalization(graph, result, claimed):
        for name, tensor in zip(NORMALIZATION_INPUTS, normalization.input[1:], strict=True):
            builder.add_input(name, tensor)
        result = normalization.output[0]
        builder.copy_node(graph.producer[result])
        epsilon = op_schemas.get_attributes(normalization).get("epsilon", 1e-5)
    after = match_epilogue(graph, result, claimed)
    if not _has_flat_operands(after, rank):
        after = ChainMatch(result, result, (), {})
    epilogue, result = builder.add_chain(after, OUTPUT_ROLE), after.result
    transpose = graph.get_sole_consumer(result, "Transpose")
    is_output_last = _can_absorb(transpose, to_last, after, rank)
    is_output_last = is_output_last and graph.consumers[result][0] not in claimed
    if transpose and is_output_last:
        builder.copy_node(graph.consumers[result][0])
        result = transpose.output[0]

    extents = (graph.get_extents(x) or (0,) * rank)[2:]
    sizes = tuple(size if isinstance(size, int) else 0 for size in extents)
    inputs, outputs = (shape[0] // group_count, shape[1])[:: 1 if is_transposed else -1]
    template = ConvolutionTemplate(
        *(prologue, epilogue, axes, sizes, group_count, inputs, outputs, is_transposed),
        *(bool(bias), epsilon, is_input_last, is_output_last),
    )
    return builder.finish(template, [result])


def _parse_axes(attributes: dict[str, Any], kernel: tuple[int, ...], is_transposed: bool) -> Any:
    count, mode = len(kernel), attributes.get("auto_pad", b"NOTSET").decode(errors="replace")
    strides, dilations = (attributes.get(name, [1] * count) for name in ("strides", "dilations"))
    pads, extras = (
        attributes.get("pads", [0] * 2 * count),
        attributes.get("output_padding", [0] * count),
    )
    if "output_shape" in attributes:
        raise UnsupportedOperationError("ConvTranspose with `output_shape`")
    if (
        tuple(attributes.get("kernel_shape", kernel)) != kernel
        or {len(strides), len(dilations), len(extras), len(pads) / 2} != {count}
        or min(*strides, *dilations) < 1
        or min(*pads, *extras) < 0
        or (mode != "NOTSET" and (any(pads) or mode not in ("VALID", *_AUTO_PADS)))
    ):
        raise UnsupportedOperationError("a convolution with invalid attributes")
    axes = []
    for size, stride, dilation, begin, end, extra in zip(
        kernel, strides, dilations, pads[:count], pads[count:], extras, strict=True
    ):
        auto_pad = _AUTO_PADS.get(mode, geometry.EXPLICIT)
        # Runtimes and their versions disagree on these.
        if auto_pad and (size < stride or dilation > 1 or extra):
            raise UnsupportedOperationError("`auto_pad` with gaps between the taps")
        if auto_pad and is_transposed:
            begin = (size - stride + (auto_pad == geometry.SAME_LOWER)) // 2
            end, auto_pad = size - stride - begin, geometry.EXPLICIT
        axes.append((size, stride, dilation, begin, end - extra, auto_pad))
    return tuple(axes)


def _has_flat_operands(chain: ChainMatch, rank: int) -> bool:
    """Whether each operand has all of the spatial axes or none, so that one index covers them."""
    return all(len({*get_full_axes(item, rank)[2:]}) == 1 for item in chain.operands.values())


def _can_absorb(
    transpose: onnx.NodeProto | None, permutation: list[int], chain: ChainMatch, rank: int
) -> bool:
    if not transpose or any(is_image(operand, rank) for operand in chain.operands.values()):
        return False
    return bool(op_schemas.get_attributes(transpose).get("perm") == permutation)


def _match_normalization(
    graph: SymbolicShapeIndex, source: str, claimed: Container[int]
) -> onnx.NodeProto | None:
    node = graph.get_sole_consumer(source, "BatchNormalization")
    if not node or len(node.output) != 1 or graph.producer[node.output[0]] in claimed:
        return None
    attributes = op_schemas.get_attributes(node)
    is_inference = not attributes.get("training_mode") and attributes.get("spatial", 1)
    is_constant = all(
        graph.is_foldable(name) and graph.get_element_code(name) == onnx.TensorProto.FLOAT
        for name in node.input[1:]
    )
    is_finite = math.isfinite(attributes.get("epsilon", 0))
    return node if is_inference and is_constant and is_finite else None
