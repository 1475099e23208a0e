"""`replace` with a region forwards each attribute that the op declares, or raises."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float, Region, SignatureError
from tests.replace.support import assert_same_outputs, count_op_types, parse_model, random_normal

op = ortlab.op(domain="test.region_attributes")
X = random_normal(3, 4)
REGION = Region(["x"], ["a"])


@op
def NegLeaky(x: Float[...], *, alpha: float = 0.5) -> Float[...]:
    return -np.where(x > 0, x, x * np.float32(alpha))


@op
def AnySoftmax(x: Float, *, axis: int = 0) -> Float:
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@op
def RowSoftmax(x: Float[..., "n"]) -> Float[..., "n"]:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@op
def Center(x: Float, *, axes: list[int] = [0]) -> Float:  # noqa: B006
    return x - x.mean(tuple(axes), keepdims=True)


@op
def Clamp(x: Float[...], *, min: float = 0.0, max: float = 6.0) -> Float[...]:
    return np.clip(x, min, max)


def make_model(nodes, opset=18):
    constants = "<int64[1] last = {-1}, float low = {-0.25}, float high = {0.5}>"
    return parse_model(f"g (float[3, 4] x) => (float[A, B] y) {constants} {{ {nodes} }}", opset)


def format_alpha(alpha):
    return "" if alpha is None else f"<alpha = {alpha / 8}>"


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.none() | st.integers(1, 16), min_size=2, max_size=2))
def test_each_match_forwards_its_value_or_the_schema_default(alphas):
    first, second = map(format_alpha, alphas)
    model = make_model(f"p = LeakyRelu{first}(x)  a = Neg(p)  q = LeakyRelu{second}(a)  y = Neg(q)")
    edited = ortlab.replace(model, REGION, NegLeaky)
    assert count_op_types(edited) == {"NegLeaky": 2}
    assert_same_outputs(model, edited, x=X)


@pytest.mark.parametrize(
    ("nodes", "replacement", "expected_count"),
    [
        ("a = Softmax(x)  y = Softmax<axis = 0>(a)", AnySoftmax, 2),
        ("m = ReduceMean(x, last)  a = Sub(x, m)  y = Neg(a)", Center, 1),
        ("a = Clip(x, low, high)  y = Neg(a)", Clamp, 1),
    ],
)
def test_axes_and_constant_inputs_are_forwarded(nodes, replacement, expected_count):
    model = make_model(nodes)
    edited = ortlab.replace(model, REGION, replacement)
    assert count_op_types(edited)[replacement.__name__] == expected_count
    assert_same_outputs(model, edited, x=X)


@pytest.mark.parametrize(("alpha", "expected"), [(2.0, [2.0]), (None, [])])
def test_an_override_takes_precedence(alpha, expected):
    model = make_model("p = LeakyRelu<alpha = 0.1>(x)  a = Neg(p)  y = Abs(a)")
    edited = ortlab.replace(model, REGION, NegLeaky, alpha=alpha)
    assert [attribute.f for attribute in edited.graph.node[0].attribute] == expected


@pytest.mark.parametrize(
    ("nodes", "opset", "replacement", "message"),
    [
        ("p = LeakyRelu<alpha = 0.1>(x)  a = Elu(p)", 18, NegLeaky, "alpha=1.0, but .* alpha=0.1"),
        ("m = ReduceMean(x)  a = Sub(x, m)", 17, Center, "leaves `axes` out"),
        ("a = Softmax<axis = 0>(x)", 12, AnySoftmax, "before opset 13"),
        ("t = Transpose(x)  s = Softmax(t)  a = Transpose(s)", 18, AnySoftmax, "axes of 't'"),
        ("m = ReduceMean(x, last)  a = Sub(x, m)", 18, AnySoftmax, "the op has `axis`"),
    ],
)
def test_an_ambiguous_value_raises(nodes, opset, replacement, message):
    with pytest.raises(SignatureError, match=message):
        ortlab.replace(make_model(f"{nodes}  y = Neg(a)", opset), REGION, replacement)


def test_an_axis_counted_from_the_front_does_not_match_an_unknown_rank(capsys):
    model = parse_model("""g (float[3, 4] x, float[] z) => (float[3, 4] a, float[] y) {
        a = Softmax<axis = 1>(x)  y = Softmax<axis = 1>(z) }""")
    edited = ortlab.replace(model, REGION, RowSoftmax)
    assert "not known to have the example's rank" in capsys.readouterr().out
    assert_same_outputs(model, edited, x=X, z=random_normal(2, 3, 4))
