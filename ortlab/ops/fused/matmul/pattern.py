"""Matches a MatMul or Gemm whose right operand is a constant."""

import math
from collections.abc import Container

import onnx

from ortlab.graph import op_schemas
from ortlab.ops.fused.matmul.template import OPERAND_ROLE, MatMulTemplate
from ortlab.transforms.fusion.chains import describe_operand, match_epilogue
from ortlab.transforms.fusion.function_builder import FunctionBuilder, PatternMatch
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex


def match_pattern(
    graph: SymbolicShapeIndex, index: int, claimed: Container[int]
) -> PatternMatch | None:
    node = graph.nodes[index]
    if not op_schemas.is_standard(node, "MatMul", "Gemm") or graph.opsets[""] < 7:
        return None
    (x, weight, *others), product = op_schemas.trim_absent(node.input), node.output[0]
    rank, attributes = graph.get_rank(x), op_schemas.get_attributes(node)
    alpha, beta = attributes.get("alpha", 1.0), attributes.get("beta", 1.0)
    is_float = graph.get_element_code(product) == onnx.TensorProto.FLOAT
    is_packable = (
        graph.get_rank(weight) == 2 and graph.is_foldable(weight) and x not in (weight, *others)
    )
    if not (is_float and is_packable and rank and math.isfinite(alpha + beta)):
        return None
    builder, bias = FunctionBuilder(graph), None
    before = graph.get_producer(x, "Transpose") if graph.get_sole_consumer(x) else None
    swaps_x = _is_matrix_transpose(graph, before, claimed) and not attributes.get("transA")
    builder.add_input("x", before.input[0] if before and swaps_x else x)
    if swaps_x:
        builder.copy_node(graph.producer[x])
    builder.add_input("weight", weight)
    if others:
        # With a `beta` of 0, ONNX Runtime ignores a NaN in the bias.
        if not (bias := describe_operand(graph, others[0], product)) or not beta:
            return None
        builder.add_input("bias", others[0])
    builder.copy_node(index)
    match = match_epilogue(graph, product, claimed)
    epilogue, result = builder.add_chain(match, OPERAND_ROLE), match.result
    after = graph.get_sole_consumer(result, "Transpose")
    if (swaps_out := _is_matrix_transpose(graph, after, claimed)) and after:
        builder.copy_node(graph.producer[result := after.output[0]])
    transposes = swaps_x or bool(attributes.get("transA")), bool(attributes.get("transB"))
    template = MatMulTemplate(rank, epilogue, *transposes, swaps_out, alpha, beta, bias)
    return builder.finish(template, [result])


def _is_matrix_transpose(
    graph: SymbolicShapeIndex, node: onnx.NodeProto | None, claimed: Container[int]
) -> bool:
    """Whether `node`, a Transpose, swaps only the last two axes."""
    if not node or graph.producer[node.output[0]] in claimed:
        return False
    rank = graph.get_rank(node.input[0]) or 0
    permutation = op_schemas.get_attributes(node).get("perm", range(rank)[::-1])
    return rank > 1 and [*permutation] == [*range(rank - 2), rank - 1, rank - 2]
