"""MatMul and Gemm with packed weights, and the chains that follow them."""

import json

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab.compiler.frontend.onnx import fused_function
from ortlab.compiler.targets import get_host_target
from ortlab.compiler.targets.cpu.target import CpuTarget
from ortlab.engine import fused_ops
from tests.fusion.support import (
    assert_close,
    fuse_templates,
    get_fused_op_types,
    make_model,
    random_normal,
    run_compiled,
    run_unmodified,
)
from tests.fusion.test_node_cases import as_array, call_template, load_cases

pytestmark = pytest.mark.slow

LAYER = "p = MatMul(x, w)  b = Add(p, bias)  g = Gelu(b)  y = Add(g, residual)"


def make_layer(k=24, n=40):
    inputs = {"x": f"float[b,s,{k}]", "residual": f"float[b,s,{n}]"}
    weights = {"w": random_normal(k, n) / max(k, 1) ** 0.5, "bias": random_normal(n)}
    return make_model(LAYER, inputs, weights)


def make_feeds(b, s, k=24, n=40):
    return {"x": random_normal(b, s, k), "residual": random_normal(b, s, n)}


@settings(max_examples=25)
@given(
    st.integers(1, 3),
    st.sampled_from([1, 5, 49, 300]),
    st.sampled_from([2, 24, 300]),
    st.sampled_from([2, 17, 64, 600]),
    st.sampled_from([1.0, 1e30, np.inf, np.nan]),
)
def test_a_layer_matches_for_random_sizes_and_extreme_values(b, s, k, n, value):
    model, feeds = make_layer(k, n), make_feeds(b, s, k, n)
    feeds["x"][-1, -1, 0] = value
    fused = fuse_templates(model)
    assert get_fused_op_types(fused) == [["MatMul", "Add", "Gelu", "Add"]]
    assert_close(run_compiled(fused, feeds), run_unmodified(model, feeds), 1e-4, 2e-5)


def test_the_epilogue_is_vectorized():
    fused = fuse_templates(make_layer())
    run_compiled(fused, make_feeds(1, 2))
    definition = ortlab.registry.find_definition("ortlab.fused", fused.functions[0].name)
    assert definition.kernels["fused"].vectorised


def test_a_fused_model_is_plain_onnx_of_format_2():
    model, feeds = make_layer(), make_feeds(2, 3)
    fused = fuse_templates(model)
    assert {opset.domain: opset.version for opset in fused.opset_import}["ortlab.fused"] == 2
    assert [tensor.name for tensor in fused.graph.initializer] == ["w", "bias"]
    assert_close(run_unmodified(fused, feeds), run_unmodified(model, feeds))


@pytest.mark.parametrize("shapes", [((0, 3), (0, 3)), ((2, 3), (1, 3)), ((1, 1), (2, 3))])
def test_empty_and_broadcast_inputs(shapes):
    model = make_layer()
    feeds = {"x": random_normal(*shapes[0], 24), "residual": random_normal(*shapes[1], 40)}
    actual = ortlab.Session(fuse_templates(model)).run(None, feeds)
    assert_close(actual, run_unmodified(model, feeds), atol=2e-5)


def test_operands_broadcast_along_any_axes():
    shapes = {"a": (2, 1, 1, 8), "b": (3, 1, 1), "c": (2, 1, 5, 1), "d": (), "e": (1,)}
    feeds = {name: random_normal(*shape) for name, shape in shapes.items()}
    feeds |= {"x": random_normal(2, 3, 5, 4), "mask": random_normal(5, 8) > 0}
    nodes = """p = MatMul(x, w)  q = Add(p, a)  r = Mul(q, b)  s = Sub(c, r)  t = Mul(s, d)
        y = Where(mask, t, e)"""
    model = make_model(nodes, feeds, {"w": random_normal(4, 8)})
    fused = fuse_templates(model)
    assert len(fused.graph.node) == 1
    assert_close(run_compiled(fused, feeds), run_unmodified(model, feeds))


def test_a_gate_and_a_chain_that_stops_at_a_shared_tensor():
    nodes = """g = MatMul(x, w)  s = Sigmoid(g)  a = Mul(g, s)  u = MatMul(x, v)  h = Mul(a, u)
        y = Add(h, x)  z = Softmax(h)"""
    feeds, weights = (
        {"x": random_normal(5, 8)},
        {"w": random_normal(8, 8), "v": np.eye(8, dtype="f4")},
    )
    model = make_model(nodes, feeds, weights, ["y", "z"])
    fused = fuse_templates(model)
    assert get_fused_op_types(fused) == [["MatMul"], ["MatMul", "Sigmoid", "Mul", "Mul"]]
    assert_close(run_compiled(fused, feeds), run_unmodified(model, feeds))


def test_transposes_before_and_after():
    nodes = """t = Transpose<perm=[0,2,1]>(x)  p = MatMul(t, w)  r = Relu(p)
        y = Transpose<perm=[0,2,1]>(r)"""
    model = make_model(nodes, {"x": "float[b,70,m]"}, {"w": random_normal(70, 300)})
    fused = fuse_templates(model)
    assert get_fused_op_types(fused) == [["Transpose", "MatMul", "Relu", "Transpose"]]
    for b, m in (1, 1), (3, 200), (40, 7):
        feeds = {"x": random_normal(b, 70, m)}
        assert_close(run_compiled(fused, feeds), run_unmodified(model, feeds), atol=2e-5)


@pytest.mark.parametrize("op_type", ["Gemm", "MatMul"])
def test_node_cases(op_type):
    cases = [case for case in load_cases() if case.model.graph.node[0].op_type == op_type]
    cases = [case for case in cases if as_array(case.data_sets[0][0][1]).ndim == 2]
    assert cases
    for case in cases:
        assert_close([call_template(case, [1])], [as_array(case.data_sets[0][1][0])])


def test_bfloat16_is_a_permission(monkeypatch, capsys):
    model, feeds = make_layer(64, 48), make_feeds(2, 9, 64, 48)
    (expected,), fused = run_unmodified(model, feeds), ortlab.fuse(model, precision="bfloat16")
    error = abs(run_compiled(fused, feeds)[0] - expected).max()
    assert (1e-4 < error < 5e-2) if get_host_target().has_bfloat16_products else error < 1e-5
    monkeypatch.setattr(CpuTarget, "has_bfloat16_products", False)
    weights = {"w": random_normal(64, 48)}
    model, feeds = (
        make_model("p = MatMul(x, w) y = Abs(p)", {"x": feeds["x"]}, weights),
        {"x": feeds["x"]},
    )
    actual = run_compiled(ortlab.fuse(model, precision="bfloat16"), feeds)
    assert_close(actual, run_unmodified(model, feeds), atol=2e-5)
    with pytest.raises(ortlab.OrtlabError, match=r"`precision` must be .* not 'float16'"):
        ortlab.fuse(model, precision="float16")


def test_an_exported_library_packs_the_weights(tmp_path):
    model, feeds = make_layer(), make_feeds(2, 70)
    fused, options = fuse_templates(model), onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(ortlab.export(fused, tmp_path / "lib.so").path))
    session = onnxruntime.InferenceSession(fused.SerializeToString(), options)
    assert_close(session.run(None, feeds), run_unmodified(model, feeds), atol=2e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"template": "os"},
        {"rank": "__import__('os')"},
        {"rank": 10**9},
        {"alpha": float("inf")},
        {"bias": {"full_axes": [True]}},
        {"unknown": 1},
        {"epilogue": {"source": "t0", "result": "import os", "operands": []}},
    ],
)
def test_a_crafted_description_is_rejected(change):
    (function,) = fuse_templates(make_layer()).functions
    function.doc_string = json.dumps(json.loads(function.doc_string) | change)
    with pytest.raises(ortlab.ModelError, match="changed since it was fused"):
        fused_ops.define_fused_op(function.SerializeToString())
    function.name = fused_function.hash_function("Crafted", 2, function.doc_string, function)
    with pytest.raises(ortlab.ModelError, match="do not fit its description"):
        fused_ops.define_fused_op(function.SerializeToString())
