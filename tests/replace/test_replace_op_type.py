import numpy as np
import onnx
import pytest

import ortlab
from ortlab import Float, OrtlabError
from tests.graph.support import convert_to_rten_bytes
from tests.graph.test_rten import CONVNET
from tests.graph.test_weights import X, save_external_model
from tests.replace.support import assert_same_outputs, count_op_types, parse_model, random_normal
from tests.support import download_minilm

op = ortlab.op(domain="test.by_type")


def compute_softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


@op
def RowSoftmax(x: Float[..., "n"]) -> Float[..., "n"]:
    return compute_softmax(x, -1)


@op
def AxisSoftmax(x: Float[...], *, axis: int = 0) -> Float[...]:
    return compute_softmax(x, axis)


@op
def Leaky(x: Float[...], *, alpha: float = 0.7) -> Float[...]:
    return np.where(x > 0, x, alpha * x)


@op
def FixedLeaky(x: Float[...]) -> Float[...]:
    return np.where(x > 0, x, 0.01 * x)


@op
def Norm(x: Float[..., "n"], scale: Float["n"], *, eps: float = 1.0) -> Float[..., "n"]:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * scale


def make_unary_model(nodes, opset=18, functions=""):
    return parse_model(
        f"g (float[2, 3, 4] x) => (float[A, B, C] y) {{ {nodes} }} {functions}", opset
    )


X3 = random_normal(2, 3, 4)


def test_each_node_forwards_its_attributes_or_opset_defaults(capsys):
    model = make_unary_model("[first] t = LeakyRelu<alpha = 0.3>(x) y = LeakyRelu(t)")
    before = model.SerializeToString()
    edited = ortlab.replace(model, "LeakyRelu", Leaky)
    assert_same_outputs(model, edited, x=X3)
    assert capsys.readouterr().out == "Replaced 2 LeakyRelu nodes with Leaky.\n"
    assert [(n.name, n.op_type) for n in edited.graph.node] == [("first", "Leaky"), ("", "Leaky")]
    assert model.SerializeToString() == before


def test_keywords_override_and_none_leaves_the_ops_default():
    model = make_unary_model("y = LeakyRelu<alpha = 0.3>(x)")
    for override, expected_alpha in ((0.5, 0.5), (None, 0.7)):
        edited = ortlab.replace(model, "LeakyRelu", Leaky, alpha=override)
        assert_same_outputs(
            make_unary_model(f"y = LeakyRelu<alpha = {expected_alpha}>(x)"), edited, x=X3
        )


def test_an_undeclared_attribute_is_an_error_unless_it_is_the_default():
    default_model, explicit_model = (
        make_unary_model("y = LeakyRelu(x)"),
        make_unary_model("[act] y = LeakyRelu<alpha = 0.3>(x)"),
    )
    assert_same_outputs(default_model, ortlab.replace(default_model, "LeakyRelu", FixedLeaky), x=X3)
    with pytest.raises(OrtlabError, match=r"node 'act'.*alpha=0.3.*alpha=None"):
        ortlab.replace(explicit_model, "LeakyRelu", FixedLeaky)
    assert_same_outputs(
        default_model, ortlab.replace(explicit_model, "LeakyRelu", FixedLeaky, alpha=None), x=X3
    )
    with pytest.raises(OrtlabError, match="did you mean `alpha`"):
        ortlab.replace(explicit_model, "LeakyRelu", Leaky, alpah=None)


@pytest.mark.parametrize("replacement", [RowSoftmax, AxisSoftmax])
@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = 1>", "<axis = 2>", "<axis = -1>"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_keeps_the_semantics_of_its_opset(replacement, axis, opset):
    model = make_unary_model(f"y = Softmax{axis}(x)", opset)
    if opset == 13 and replacement is RowSoftmax and axis in ("<axis = 0>", "<axis = 1>"):
        with pytest.raises(OrtlabError, match="which the op does not declare"):
            ortlab.replace(model, "Softmax", replacement)
    else:
        assert_same_outputs(model, ortlab.replace(model, "Softmax", replacement), x=X3)


def test_a_similarly_named_attribute_raises():
    model = parse_model("""g (float[2, 3, 4] x, float[4] w) => (float[2, 3, 4] y) {
        y, unread = LayerNormalization(x, w)
    }""")
    with pytest.raises(OrtlabError, match="epsilon=1e-05, and the op has `eps`"):
        ortlab.replace(model, "LayerNormalization", Norm)
    edited = ortlab.replace(model, "LayerNormalization", Norm, eps=1e-5, epsilon=None)
    assert_same_outputs(model, edited, x=X3, w=random_normal(4))


def test_an_omitted_attribute_does_not_take_the_ops_own_default():
    @op
    def Mean(x: Float, *, axes: list[int] = (-1,)) -> Float:
        return x.mean(tuple(axes), keepdims=True)

    with pytest.raises(OrtlabError, match="leaves `axes` out"):
        ortlab.replace(make_unary_model("y = ReduceMean(x)", 13), "ReduceMean", Mean)


def test_defaults_of_contrib_operators():
    @op
    def Quick(x: Float[...], *, alpha: float = 1.0) -> Float[...]:
        return x / (1 + np.exp(-alpha * x))

    model = make_unary_model("y = com.microsoft.QuickGelu(x)")
    assert_same_outputs(model, ortlab.replace(model, "QuickGelu", Quick), x=X3)


def test_nodes_in_subgraphs_and_functions_are_replaced():
    model = make_unary_model(
        """c = Constant<value = bool {1}>()  t = local.Outer(x)  u = local.Act<slope = 0.5>(t)
        y = If(c) <then_branch = a () => (float[2, 3, 4] p) { p = LeakyRelu(u) },
                   else_branch = b () => (float[2, 3, 4] q) { q = local.Other(u) }>""",
        functions="""
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer (a) => (b) { b = local.Act(a) }
        <domain: "local", opset_import: ["": 18]> Other (a) => (b) { b = Neg(a) }
        <domain: "local", opset_import: ["": 18]>
        Act <slope: float = 0.3> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
    )
    expected = make_unary_model("t = LeakyRelu<alpha = 0.15>(x) y = LeakyRelu(t)")
    edited = ortlab.replace(model, "LeakyRelu", Leaky)
    assert count_op_types(edited) == {"Constant": 1, "Leaky": 3, "If": 1, "Other": 1, "Neg": 1}
    assert_same_outputs(expected, edited, x=X3 * 100)


def test_an_unimplemented_op_and_a_custom_op_can_be_replaced():
    edited = ortlab.replace(
        make_unary_model("y = local.Mystery<alpha = 0.3>(x)"), "local::Mystery", Leaky
    )
    assert_same_outputs(make_unary_model("y = LeakyRelu<alpha = 0.3>(x)"), edited, x=X3)
    edited_twice = ortlab.replace(edited, "Leaky", Leaky, alpha=0.2)
    assert_same_outputs(make_unary_model("y = LeakyRelu<alpha = 0.2>(x)"), edited_twice, x=X3)


def test_the_result_runs_without_the_originals_weight_file(tmp_path):
    @op
    def Sum3(a: Float[...], b: Float[...], c: Float[...]) -> Float[...]:
        return a + b + c

    path = save_external_model(tmp_path)
    original, edited = ortlab.load(path), ortlab.replace(path, "Sum", Sum3)
    (tmp_path / "m.data").unlink()
    assert_same_outputs(original, edited, x=X)


@pytest.mark.parametrize(
    ("nodes", "target", "cause"),
    [
        ("y = Softmax(x)", "softmax", "no softmax node. The nearest is Softmax"),
        ("y = Neg(x)", "Conv", "It has Neg"),
        ("y = Add(x, x)", "Add", "2 inputs are too many"),
        ("i = Cast<to = 7>(x) j = Neg(i) y = Cast<to = 1>(j)", "Neg", "must be Float, not int64"),
        ("t = Relu(x) y = local.Relu(t)", "Relu", "'ai.onnx::Relu' or 'local::Relu'"),
        ("y = Neg(y)", "Neg", "cycle"),
        ("y = Neg(x)", ["Neg"], "an op type"),
    ],
)
def test_invalid_targets_raise(nodes, target, cause):
    with pytest.raises(OrtlabError, match=cause):
        ortlab.replace(make_unary_model(nodes), target, Leaky)


def test_a_lost_fusion_is_reported(capsys):
    model = parse_model(
        """g (float[3, 2] x) => (float[3, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
        t = Gemm(x, w)  y = LeakyRelu(t)
    }""",
        opset=13,
    )
    ortlab.replace(model, "LeakyRelu", Leaky)
    assert "no longer makes 1 FusedGemm" in capsys.readouterr().out


@pytest.mark.slow
def test_the_softmax_nodes_of_minilm(capsys):
    edited = ortlab.replace(download_minilm(), "Softmax", RowSoftmax)
    assert capsys.readouterr().out == "Replaced 6 Softmax nodes with RowSoftmax.\n"
    assert len(edited.graph.node) == len(onnx.load(download_minilm()).graph.node)
    ids = np.arange(1000, 1018).reshape(2, 9)
    assert_same_outputs(
        download_minilm(), edited, input_ids=ids, attention_mask=ids // ids, token_type_ids=0 * ids
    )


def test_a_lost_constant_fold_is_reported(capsys):
    @op
    def Plus(a: Float[...], b: Float[...]) -> Float[...]:
        return a + b

    model = parse_model("""g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y)
        <float[1, 1, 1, 1] w = {2}, float[1, 1, 1] b = {3}> { t = Conv(x, w)  y = Add(t, b) }""")
    ortlab.replace(model, "Add", Plus)
    assert "now runs 1 more" in capsys.readouterr().out


def test_the_domain_is_imported_at_the_ops_version():
    def define_scale(version):
        @ortlab.op(domain="test.versions", version=version)
        def Scale(x: Float[...]) -> Float[...]:
            return x * version

        return Scale

    first, second = define_scale(1), define_scale(2)
    edited = ortlab.replace(make_unary_model("t = Neg(x) y = Abs(t)"), "Neg", first)
    assert_same_outputs(
        make_unary_model("t = Add(x, x) y = Abs(t)"), ortlab.replace(edited, "Scale", second), x=X3
    )
    with pytest.raises(OrtlabError, match="imports version 1"):
        ortlab.replace(edited, "Abs", second)


def test_replace_accepts_an_rten_model(tmp_path):
    (tmp_path / "m.rten").write_bytes(convert_to_rten_bytes(CONVNET))
    edited = ortlab.replace(tmp_path / "m.rten", "Softmax", RowSoftmax)
    assert_same_outputs(CONVNET, edited, x=random_normal(3, 2, 8))


def test_a_function_may_import_another_opset_than_its_model():
    text = """g (float[3, 4] x) => (float[3, 4] y) {{ y = local.F(x) }}
        <domain: "local", opset_import: ["": 17]> F (a) => (b) {{ s = Softmax(a)  b = {}(s) }}"""
    model = parse_model(text.format("Sin"))
    assert_same_outputs(model, ortlab.replace(model, "Softmax", RowSoftmax), x=random_normal(3, 4))
    model = parse_model(
        text.format("ReduceMean<axes = [1]>").replace("float[3, 4] y", "float[3, 1] y")
    )
    edited = ortlab.replace(model, "Softmax", RowSoftmax)
    (actual,) = ortlab.Session(edited).run(None, {"x": random_normal(3, 4)})
    np.testing.assert_allclose(actual, np.full((3, 1), 0.25, np.float32), rtol=1e-6, strict=True)


def test_replace_accepts_a_session():
    model = parse_model("g (float[3, 4] x) => (float[3, 4] y) { y = Softmax(x) }")
    session = ortlab.Session(model)
    assert count_op_types(ortlab.replace(session, "Softmax", RowSoftmax)) == {"RowSoftmax": 1}
    assert count_op_types(session.source.proto) == {"Softmax": 1}
