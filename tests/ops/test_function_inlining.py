"""Model-local functions that contain a custom op."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float, OrtlabError

X = np.array([[-2, 2], [1, 3]], np.float32)
IMPORTS = '"": 21, "local": 1, "test.inlining": 1'


@ortlab.op(domain="test.inlining")
def Scale(x: Float[...], *, factor: float = 1.0, labels: list[bytes] = ()) -> Float[...]:
    return x * (factor + sum(map(len, labels)))


def parse_model(body, *functions, imports=IMPORTS, opset=21):
    header = f'<domain: "local", opset_import: [{imports.replace("21", str(opset))}]>\n'
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "local": 1]>\n'
        f"g (float[2, 2] x) => (float[m, n] y) {{ {body} }}\n"
        + "\n".join(header + function for function in functions)
    )


def assert_result(model, expected):
    """Check the result of a `Session`, and of an `InferenceSession` of the inlined model."""
    content = model.SerializeToString()
    inlined = ortlab.inline_functions(model)
    onnx.checker.check_model(inlined)
    inference_session = onnxruntime.InferenceSession(inlined.SerializeToString(), ortlab.register())
    for session in (ortlab.Session(model), inference_session):
        np.testing.assert_allclose(session.run(None, {"x": X})[0], expected, rtol=1e-6)
    assert model.SerializeToString() == content


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.booleans(), min_size=3, max_size=3), st.booleans())
def test_the_outermost_given_attribute_wins(is_given, is_in_subgraph):
    has_argument, has_outer_default, has_inner_default = is_given
    call = "local.Inner<k: float = @gain>(a)"
    if is_in_subgraph:
        branch = f"branch () => (float[2, 2] t) {{ t = {call} }}"
        call = f"If<then_branch = {branch}, else_branch = {branch}>(c)"
    model = parse_model(
        f"y = local.Outer{'<gain = 2.0>' * has_argument}(x)",
        f"Outer <gain{': float = 3.0' * has_outer_default}> (a) => (b) "
        f"{{ c = Constant<value = bool {{1}}>()  b = {call} }}",
        f"Inner <k{': float = 5.0' * has_inner_default}> (a) => (b) "
        "{ b = test.inlining.Scale<factor: float = @k>(a) }",
    )
    assert_result(model, X * [2, 3, 5, 1][[*is_given, True].index(True)])


def test_names_do_not_collide_and_outputs_may_be_omitted():
    model = parse_model(
        "t = local.F(x)  u, b = local.F(t)  y = Add(u, b)",
        "F (a) => (b, c) { t = test.inlining.Scale<factor = 2.0>(a)  c = Neg(t)  b = Sub(t, c) }",
    )
    assert_result(model, X * 8)


def test_an_omitted_input_is_absent():
    model = parse_model(
        "y = local.F(x)", "F (a, low) => (b) { t = test.inlining.Scale(a)  b = Clip(t, low) }"
    )
    assert_result(model, X)


def test_a_binary_default_is_kept():
    model = parse_model(
        "y = local.F(x)", "F (a) => (b) { b = test.inlining.Scale<labels: strings = @items>(a) }"
    )
    model.functions[0].attribute_proto.append(onnx.helper.make_attribute("items", [b"\xff\x80"]))
    assert_result(model, X * 3)


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (14, "Identity(t)", X),
        (13, "Cast<to = 1>(t)", X),
        (17, "ReduceMean<axes = [1]>(t)", X.mean(1, keepdims=True)),
        (11, "Softmax<axis = 0>(t)", np.exp(X) / np.exp(X).sum()),
        (23, "Transpose(t)", X.T),
    ],
)
def test_a_function_keeps_the_semantics_of_its_own_opset(opset, node, expected):
    function = f"F (a) => (b) {{ t = test.inlining.Scale(a)  b = {node} }}"
    assert_result(parse_model("y = local.F(x)", function, opset=opset), expected)


def test_an_operator_that_the_model_opset_lacks_is_rejected():
    function = "F (a) => (b) { t = test.inlining.Scale(a)  b = RMSNormalization(t, t) }"
    with pytest.raises(
        OrtlabError, match="RMSNormalization is another operator in the model's, 21"
    ):
        ortlab.Session(parse_model("y = local.F(x)", function, opset=23))


def test_uncalled_function_has_no_effect():
    model = parse_model("y = Neg(x)", "F (a) => (b) { b = test.inlining.Scale(a) }")
    assert_result(model, -X)


def test_recursion_is_rejected():
    model = parse_model("y = local.F(x)", "F (a) => (b) { b = local.F(a) }")
    with pytest.raises(OrtlabError, match="'F': it is recursive"):
        ortlab.inline_functions(model)
