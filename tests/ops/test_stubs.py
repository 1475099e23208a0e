"""A stub with a correct body loads, passes `check` and exports."""

import runpy

import numpy as np
import onnx
import onnxruntime
import pytest

import ortlab
from tests.ops.support import random_floats
from tests.ops.test_first_op import CASES


@pytest.fixture
def parse_model(domain):
    def parse_with_domain(text):
        header = '<ir_version: 10, opset_import: ["": 21, "acme": 1, "local": 1]>'
        return set_domain(onnx.parser.parse_model(header + text), domain)

    return parse_with_domain


@pytest.fixture
def fill_stub(tmp_path):
    def define_from_stub(model, body):
        (missing,) = ortlab.missing(model)
        path = tmp_path / "cell.py"
        source = missing.stub.replace("...  # The NumPy body goes here.", f"return {body}")
        path.write_text(f"import numpy as np\n{source}")
        return runpy.run_path(str(path))[missing.op_type]

    return define_from_stub


def set_domain(model, domain):
    imports = [entry for importer in (model, *model.functions) for entry in importer.opset_import]
    for item in (*ortlab.graph.walk_nodes(model), *imports):
        if item.domain.endswith("acme"):
            item.domain = domain
    return model


def get_signature(model, index=0):
    line = next(line for line in ortlab.missing(model)[index].stub.splitlines() if "def " in line)
    return line[line.index("(") : -1].replace("ortlab.", "")


def run_exported(model, feeds, tmp_path):
    ortlab.export(model, tmp_path / "libstub.so")
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(tmp_path / "libstub.so"))
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def load_case(name, domain):
    arrays = np.load(CASES / f"{name}.npz")
    feeds = {key[3:]: arrays[key] for key in arrays if key.startswith("in_")}
    (expected,) = (arrays[key] for key in arrays if key.startswith("out_"))
    return set_domain(onnx.load(CASES / f"{name}.onnx"), domain), feeds, expected


def test_the_silu_stub_checks_and_exports(domain, fill_stub, tmp_path):
    model, feeds, _ = load_case("silu_f32", domain)
    silu = fill_stub(model, "alpha * x0 / (1 + np.exp(-x0)) + (0 if x1 is None else x1)")
    silu.check(alpha=1.5, dims=[1])
    (expected,) = ortlab.Session(model).run(None, feeds)
    np.testing.assert_allclose(run_exported(model, feeds, tmp_path)[0], expected, atol=1e-5)


def test_the_searchsorted_stub_checks_and_exports_with_a_kernel(domain, fill_stub, tmp_path):
    model, feeds, expected = load_case("searchsorted", domain)
    search = fill_stub(model, "np.searchsorted(x0, x1, side)")
    search.check(side="right")
    search.native("""KERNEL {
        for (int i = 0; i < 24; i++) for (out[i] = 0; out[i] < 16 && x0[out[i]] <= x1[i]; out[i]++);
    }""")
    np.testing.assert_array_equal(run_exported(model, feeds, tmp_path)[0], expected)


SHAPES = {
    "static": (
        "g (float[3,2] a, float[3,2] b) => (float[3,2] y) { y = acme.F(a, b) }",
        "(x0: Float32[3, 2], x1: Float32[3, 2]) -> Float32[3, 2]",
        "x0 + x1",
    ),
    "reduction": (
        "g (float[b,8] a) => (float[b] y) { t = acme.F(a) y = Relu(t) }",
        '(x0: Float32["b", 8]) -> Float32["b"]',
        "x0.sum(1)",
    ),
    "scalar and reserved names": (
        "g (float[out,x0] a, float b) => (float[out,x0] y) { y = acme.F(a, b) }",
        '(x0: Float32["out_1", "x0_1"], x1: Float32[()]) -> Float32["out_1", "x0_1"]',
        "x0 * x1",
    ),
    "sizes and types differ by node": (
        """g (float[2] a, float[4] b, double[3] c, double[6] d) => (float[4] y, double[6] z) {
            y = acme.F(b, a) z = acme.F(d, c) }""",
        '(x0: Float.var("T0")["2 * n"], x1: Float.var("T0")["n"]) -> Float.var("T0")["2 * n"]',
        "x0 + np.concatenate([x1, x1])",
    ),
    "ranks differ by node": (
        """g (float[8] a, float[b,8] c) => (float[8] y, float[b,8] z) {
            y = acme.F(a, a) z = acme.F(c, a) }""",
        "(x0: Float32[..., 8], x1: Float32[8]) -> Float32[..., 8]",
        "x0 * x1",
    ),
    "expression": (
        'g (float[n] a) => (float["2*n"] y) { y = acme.F(a) }',
        '(x0: Float32["n"]) -> Float32["2 * n"]',
        "np.concatenate([x0, x0])",
    ),
    "after a Reshape": (
        """g (float[6] a) => (float[2,3] y) <int64[2] s = {2, 3}> {
            t = Reshape(a, s) y = acme.F(t) }""",
        "(x0: Float32[2, 3]) -> Float32[2, 3]",
        "x0 - x0.max(-1, keepdims=True)",
    ),
    "chain": (
        "g (int32[n] a) => (int32[n] y) { t = acme.F(a) y = acme.F(t) }",
        "(x0: Int32) -> Int32",
        "x0 & 1",
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_subscripts_follow_the_model(parse_model, fill_stub, name):
    graph, signature, body = SHAPES[name]
    model = parse_model(graph)
    assert get_signature(model) == signature
    fill_stub(model, body).check()
    ortlab.Session(model)


@pytest.mark.parametrize("spelling", ["?", "", -1, 0, "-1", "unk__3", "None", "unknown", None])
def test_an_unknown_dimension_equals_no_other(parse_model, fill_stub, spelling):
    model = parse_model("g (float[n] a, float[n] b) => (float[n] y) { y = acme.F(a, b) }")
    for value in (*model.graph.input, *model.graph.output):
        dim = value.type.tensor_type.shape.dim[0]
        dim.Clear()
        if spelling is not None:
            setattr(dim, "dim_value" if isinstance(spelling, int) else "dim_param", spelling)
    assert get_signature(model) == '(x0: Float32["n"], x1: Float32["n_1"]) -> Float32["?n_2"]'
    fill_stub(model, "np.concatenate([x0, x1])").check()
    if spelling != 0:
        feeds = {"a": random_floats(2), "b": random_floats(3)}
        assert ortlab.Session(model).run(None, feeds)[0].shape == (5,)


CONSUMERS = {
    "Identity": ("int64[n]", "y = Identity(t)", "Int64"),
    "Gather indices": ("float[k]", "u = Abs(t) y = Gather(a, u)", "Int64"),
    "Where condition": ("float[n]", "y = Where(t, a, a)", "Bool"),
    "other operand": ("bool[n]", "c = Cast<to=6>(a) y = Less(t, c)", "Int32"),
    "Reshape shape": ("float[p,q]", "y = Reshape(a, t)", "Int64"),
    "unconstrained": ("int64[k]", "y = Shape(t)", "Float32"),
    "subgraph": (
        "uint8[n]",
        """c = Constant<value = bool {1}>()
        y = If(c) <then_branch = p () => (u) { u = Identity(t) },
                   else_branch = q () => (v) { v = Identity(t) }>""",
        "UInt8",
    ),
}


@pytest.mark.parametrize("name", CONSUMERS)
def test_the_output_type_follows_the_consumers(parse_model, name):
    output, nodes, element = CONSUMERS[name]
    model = parse_model(f"g (float[n] a) => ({output} y) {{ t = acme.F(a) {nodes} }}")
    assert get_signature(model).split(" -> ")[1].split("[")[0] == element
    exec(repr(ortlab.missing(model)), {})
    ortlab.Session(model)


def test_one_stubs_output_type_is_the_next_ones_input_type(parse_model):
    model = parse_model("""g (string[n] a) => (float[k] y) <float[2] table = {1, 2}> {
        t = acme.F(a) u = acme.G(t) v = Gather(table, t) y = Add(u, v) }""")
    assert get_signature(model, 1) == "(x0: Int64) -> Float32"
    exec(repr(ortlab.missing(model)), {})
    ortlab.Session(model)


def test_indices_are_generated_in_range_without_given_inputs(parse_model, fill_stub, capsys):
    model = parse_model("g (float[3] a, int64[99] i) => (float[99] y) { y = acme.F(a, i) }")
    fill_stub(model, "x0[x1]").check()
    assert capsys.readouterr().out == "F: numpy keeps to the signature\n"


def test_a_node_in_a_local_function_has_the_types_of_the_call(parse_model, fill_stub):
    model = parse_model("""
        g (float[2] x, int32[n] a) => (int32[n] y) { y = local.Outer<step = 2>(a) }
        <domain: "local", opset_import: ["": 21, "acme": 1]>
        Outer <step> (x) => (z) { z = acme.F<k: int = @step>(x) }""")
    assert get_signature(model) == '(x0: Int32["n"], *, k: int) -> Int32["n"]'
    fill_stub(model, "x0 + k")
    feeds = {"x": random_floats(2), "a": np.int32([1])}
    assert ortlab.Session(model).run(None, feeds)[0].tolist() == [3]
