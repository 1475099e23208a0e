"""`extract`: the cell runs, its kernels match the model, and its op replaces the region."""

import re

import numpy as np
import onnx
import pytest

import ortlab
from ortlab import Region
from tests.fusion.support import assert_close, parse_model, random_normal, run_unmodified
from tests.fusion.test_random_graphs import SIZES, GraphBuilder


def check_cell(model, region, feeds, kernels, **tolerances):
    cell = ortlab.extract(model, region)
    namespace = {"model": model}
    exec(re.sub(r"^# (region|model) =", r"\1 =", cell, flags=re.M), namespace)
    (op,) = (value for value in namespace.values() if isinstance(value, ortlab.Op))
    assert kernels is None or list(op.kernels) == kernels
    session = ortlab.Session(namespace["model"])
    for name in op.kernels:
        with op.use(name):
            assert_close(session.run(None, feeds), run_unmodified(model, feeds), **tolerances)
    return cell


def add_weights(model, **weights):
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    return model


def test_fusible_region_has_a_compiled_kernel():
    text = """g (float[m,16] x) => (float[m,16] y) <float eps = {1e-5}, float two = {2}> {
        a = Pow(x, two)  b = ReduceMean<axes=[1]>(a)  c = Add(b, eps)  d = Sqrt(c)
        e = Div(x, d)  y = Mul(e, w) }"""
    model = add_weights(parse_model(text, 17), w=random_normal(16))
    cell = check_cell(model, Region("x", "y"), {"x": random_normal(3, 16)}, ["numpy", "fused"])
    assert '(x0: Float32[..., "n"], x1: Float32[..., "n"]) -> Float32[..., "n"]:' in cell
    assert repr(cell) == cell


def test_unfusible_region_has_a_reference_and_a_reason():
    text = """g (float[m,4,n] x) => (float[?,?] y, int64[?,?,2] i)
        <int64[1] k = {2}, int64[2] flat = {-1, 3}, int64[1] first = {0}, float[1] s = {2}> {
        a = Conv<pads=[1,1]>(x, w)  b = Softmax<axis=1>(a)  v, i = TopK(b, k)
        t = Transpose<perm=[0,2,1]>(v)  c = Concat<axis=0>(t, t)  r = Reshape(c, flat)
        g = Gemm<transB=1, alpha=0.5>(r, u, s)  e = com.microsoft.Gelu(g)  p = MatMul(e, u)
        h = Cast<to=10>(p)  f = Cast<to=1>(h)  q = Unsqueeze(f, first)  y = Squeeze(q, first) }"""
    model = add_weights(parse_model(text), w=random_normal(3, 4, 3), u=random_normal(5, 3))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("e", 1, [None, None]))
    cell = check_cell(
        model, Region("x", ["y", "i"]), {"x": random_normal(2, 4, 7)}, ["numpy"], atol=2e-3
    )
    assert "There is no compiled kernel, since" in cell and " @ " in cell


def test_constant_listed_as_an_input_is_not_inlined():
    text = "g (float[m] x) => (float[m] y) <float k = {2}> { a = Pow(x, k)  y = Add(a, k) }"
    cell = check_cell(
        parse_model(text), Region(["x", "k"], "y"), {"x": random_normal(5)}, ["numpy", "fused"]
    )
    assert "x0 ** x1" in cell and "2.0" not in cell


def test_bool_constant_keeps_its_dtype():
    text = """g (float[m] x) => (float[m] y) <float zero = {0}, bool flag = {1}> {
        a = Less(x, zero)  b = Not(flag)  c = Or(a, b)  d = Cast<to=1>(c)
        e = Cast<to=1>(flag)  y = Add(d, e) }"""
    check_cell(parse_model(text), Region("x", "y"), {"x": random_normal(9)}, ["numpy", "fused"])


@pytest.mark.parametrize(
    ("seed", "dtype"), [*((seed, "f4") for seed in range(8)), (0, "i4"), (1, "u1")]
)
def test_random_regions(seed, dtype):
    builder = GraphBuilder(seed, dtype)
    model = builder.build_model()
    del model.graph.output[:-1]
    needed = {model.graph.output[0].name}
    for node in reversed(model.graph.node):
        if node.output[0] in needed:
            needed.update(node.input)
    region = Region([name for name in builder.inputs if name in needed], model.graph.output[0].name)
    check_cell(model, region, builder.generate_feeds(SIZES[0]), None, rtol=1e-4, atol=1e-4)


def test_model_strings_are_escaped():
    injection = "'\"\nraise SystemExit  # "
    model = parse_model('g (float[m,m] x) => (float[m,m] y) { y = Einsum<equation="ij->ji">(x) }')
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = graph.node[0].name = injection
    for dim in graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = injection
    check_cell(model, Region(injection, "y"), {injection: np.eye(3, k=1, dtype="f4")}, ["numpy"])


def test_invalid_region_raises():
    model = parse_model("g (float[m] x, float[m] z) => (float[m] y) { y = Add(x, z) }")
    with pytest.raises(ortlab.ModelError, match="takes a Region"):
        ortlab.extract(model, "Add")
    with pytest.raises(ortlab.ModelError, match="not closed"):
        ortlab.extract(model, Region("x", "y"))
