"""Runs onnx's node test cases through the compiler, for every supported operator."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from ortlab.compiler.frontend.onnx.onnx_lowering import OPERATORS
from ortlab.engine import fused_ops, single_op
from ortlab.errors import UnsupportedOperationError
from ortlab.graph.names import NameGenerator
from ortlab.graph.source import read_model
from ortlab.transforms.fusion import serialization
from ortlab.transforms.fusion.candidates import CandidateFinder
from ortlab.transforms.fusion.groups import create_group, get_node_context
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex
from ortlab.transforms.node_attributes import find_signature

# The accepted reasons for not lowering a test case.
UNSUPPORTED_REASONS = ("a tensor of", "reductions that are not", "an integer to a", "of integers")


@functools.cache
def load_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        all_cases = load_model_tests(kind="node")
    return [case for case in all_cases if case.model and len(case.model.graph.node) == 1]


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def run_case(case):
    """Call the fused op directly, since ONNX Runtime may not support the case's opset."""
    source = read_model(case.model)
    graph, (node,) = source.proto.graph, source.proto.graph.node
    if not all(value.type.HasField("tensor_type") for value in graph.input):
        raise UnsupportedOperationError("a tensor of another kind")
    ((inputs, outputs),) = case.data_sets
    feeds = {value.name: as_array(data) for value, data in zip(graph.input, inputs, strict=True)}
    if node.op_type.startswith("Reduce") and node.input[1:]:
        graph.initializer.append(onnx.numpy_helper.from_array(feeds[node.input[1]], node.input[1]))
        del graph.input[1]
    del node.output[1:], graph.output[1:]  # The statistics of a layer norm.
    graph_index = SymbolicShapeIndex(source, graph, find_signature)
    fusion = serialization.create_fusion(
        create_group(graph_index, {0: get_node_context(graph_index, 0)}), NameGenerator()
    )
    definition = fused_ops.define_fused_op(fusion.function.SerializeToString())
    assert [kernel.language for kernel in definition.kernels.values()] == ["python"]
    actual = single_op.call_op(definition, [feeds[name] for name in fusion.node.input], {})
    return actual, as_array(outputs[0])


def call_template(case, constant_indices):
    """Call the case's node as a template group, with some of its inputs as constants."""
    source, ((inputs, _),) = read_model(case.model), case.data_sets
    graph = source.proto.graph
    feeds = {value.name: as_array(data) for value, data in zip(graph.input, inputs, strict=True)}
    for index in sorted(set(constant_indices) & set(range(len(feeds))), reverse=True):
        name = graph.input.pop(index).name
        graph.initializer.append(onnx.numpy_helper.from_array(feeds[name], name))
    (fusion,) = CandidateFinder(source).find_template_groups("float32")
    definition = fused_ops.define_fused_op(fusion.function.SerializeToString())
    return single_op.call_op(definition, [feeds[name] for name in fusion.node.input], {})


@pytest.mark.parametrize("op_type", sorted(OPERATORS))
def test_node_cases(op_type):
    op_cases = [case for case in load_cases() if case.model.graph.node[0].op_type == op_type]
    if not onnx.defs.has(op_type):
        pytest.skip("this onnx does not have the operator")
    passed_count = 0
    for case in op_cases:
        try:
            actual, expected = run_case(case)
        except UnsupportedOperationError as error:
            assert any(reason in str(error) for reason in UNSUPPORTED_REASONS), case.name
            continue
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case.name
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected, err_msg=case.name)
        else:
            rtol = max(case.rtol, 2**-7 * (expected.dtype.name == "bfloat16"))
            np.testing.assert_allclose(
                actual.astype("f8"), expected.astype("f8"), rtol, case.atol, err_msg=case.name
            )
        passed_count += 1
    assert passed_count
