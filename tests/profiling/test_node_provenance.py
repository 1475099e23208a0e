import numpy as np
import onnx
import pytest

import ortlab


def profile_graph(graph, weights, shape):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "local": 1]> {graph}')
    rng = np.random.default_rng(0)
    for name, size in weights.items():
        values = rng.uniform(0.5, 1, size).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return ortlab.Session(model).profile({"x": np.ones(shape, "f4")}, runs=1)


def get_sources(profile, op_type):
    return sorted(node.sources for node in profile.nodes if op_type in node.op_type)


@pytest.mark.parametrize("shape", [(4, 8), (2, 4, 8)])
def test_a_gemm_has_its_product_and_its_bias(shape):
    dims = ", ".join(map(str, shape))
    graph = f"""g (float[{dims}] x) => (float[{dims}] y) {{
        ["product"] a = MatMul(x, w)
        ["bias"] b = Add(a, c)
        ["last"] y = Cos(b)
    }}"""
    profile = profile_graph(graph, {"w": (8, 8), "c": (8,)}, shape)
    assert get_sources(profile, "Gemm") == [("product", "bias")]
    assert get_sources(profile, "Cos") == [("last",)]
    assert all(node.sources for node in profile.nodes)


def test_each_convolution_of_a_residual_block_has_its_fused_sources():
    graph = """g (float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {
        ["conv0"] start = Conv<pads = [1, 1, 1, 1]>(x, w0)
        ["conv1"] a = Conv<pads = [1, 1, 1, 1]>(start, w1)
        ["norm"] b = BatchNormalization(a, scale, shift, mean, variance)
        ["relu1"] c = Relu(b)
        ["conv2"] d = Conv<pads = [1, 1, 1, 1]>(c, w2)
        ["skip"] e = Add(d, start)
        ["relu2"] f = Relu(e)
        ["conv3"] y = Conv<pads = [1, 1, 1, 1]>(f, w3)
    }"""
    weights = {f"w{i}": (16, 16, 3, 3) for i in range(4)}
    weights |= dict.fromkeys(["scale", "shift", "mean", "variance"], (16,))
    profile = profile_graph(graph, weights, (1, 16, 8, 8))
    first, second, third, fourth = get_sources(profile, "Conv")
    assert (first, second, fourth) == (("conv0",), ("conv1", "norm", "relu1"), ("conv3",))
    # Whether the sum is fused depends on the CPU.
    assert third == (("conv2",) if get_sources(profile, "Add") else ("conv2", "skip", "relu2"))


def test_folded_and_dropped_nodes_get_no_time():
    graph = """g (float[8] x) => (float[8] y) {
        ["folded"] k = Exp(w)
        ["dropped"] same = Identity(x)
        ["kept"] y = Mul(same, k)
    }"""
    assert list(profile_graph(graph, {"w": (8,)}, (8,)).by_source()) == ["kept"]


def test_the_nodes_of_a_local_function_belong_to_its_call():
    graph = """g (float[8] x) => (float[8] y) {
        ["first"] a = local.Wave(x)
        ["second"] y = local.Wave(a)
    }
    <domain: "local", opset_import: ["": 18]>
    Wave (t) => (v) { u = Sin(t) v = Cos(u) }"""
    profile = profile_graph(graph, {}, (8,))
    assert get_sources(profile, "Sin") == get_sources(profile, "Cos") == [("first",), ("second",)]
