"""Edge cases of fused ONNX operators, compared with ONNX Runtime or the specification."""

import numpy as np
import pytest

import ortlab
from tests.fusion.support import (
    assert_close,
    fuse_all,
    get_fused_op_types,
    parse_model,
    random_normal,
    run_unmodified,
)

SPECIAL_VALUES = np.array(
    [np.nan, -np.inf, np.inf, -0.0, 0.0, -3e38, -90, -2.5, -0.5, 1e-40, 0.5, 1.5, 2.5, 30, 3e38],
    "f4",
)
PAIRS = dict(
    zip("ab", (grid.ravel() for grid in np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES)), strict=True)
)


def run_fused(model, feeds, count=1):
    fused = fuse_all(model)
    assert len(get_fused_op_types(fused)) == count
    return ortlab.Session(fused).run(None, feeds)


def assert_matches_runtime(text, feeds, opset=18, count=1, **tolerances):
    model = parse_model(text, opset)
    assert_close(run_fused(model, feeds, count), run_unmodified(model, feeds), **tolerances)


def test_nan_and_infinity_in_min_max_and_where():
    assert_matches_runtime(
        """g (float[n] a, float[n] b)
            => (float[n] low, float[n] high, float[n] chosen, float[n] rest) {
            low = Min(a, b)  high = Max(low, a, b)  less = Less(a, low)
            chosen = Where(less, high, b)  rest = Mod<fmod=1>(chosen, a) }""",
        PAIRS,
    )


@pytest.mark.parametrize(
    "op",
    [
        "Relu",
        "LeakyRelu",
        "Round",
        "Floor",
        "Sign",
        "Softplus",
        "Mish",
        "Elu",
        "HardSigmoid",
        "Clip",
    ],
)
def test_special_values(op):
    assert_matches_runtime(
        f"g (float[n] x) => (float[n] y) {{ y = {op}(x) }}", {"x": SPECIAL_VALUES}
    )


def test_mish_keeps_its_relative_accuracy():
    x = np.linspace(-80, 80, 4001)
    model = parse_model(
        "g (double[n] x) => (double[n] y) { a = Softplus(x) b = Tanh(a) y = Mul(x, b) }"
    )
    assert_close(run_fused(model, {"x": x}), [x * np.tanh(np.logaddexp(0, x))], rtol=1e-14, atol=0)


def test_clip_with_attribute_and_input_bounds():
    assert_matches_runtime(
        "g (float[n] x) => (float[n] y) { y = Clip<min=-1.0>(x) }", {"x": SPECIAL_VALUES}, opset=10
    )
    bounds = {"x": SPECIAL_VALUES, "low": np.array(2, "f4"), "high": np.array(1, "f4")}
    assert_matches_runtime(
        "g (float[n] x, float low, float high) => (float[n] y) { y = Clip(x, low, high) }", bounds
    )
    del bounds["low"]
    assert_matches_runtime(
        'g (float[n] x, float high) => (float[n] y) { y = Clip(x, "", high) }', bounds
    )


def test_integer_division_rounds_toward_zero_and_mod_follows_its_attribute():
    model = parse_model(
        """g (int64[n] a, int64[n] b) => (int64[n] q, int64[n] m, int64[n] f) {
            q = Div(a, b)  m = Mod(a, b)  f = Mod<fmod=1>(a, b) }"""
    )
    big = 2**62 + 1
    feeds = {"a": np.array([7, -7, 7, -7, big, -(2**63)]), "b": np.array([2, 2, -2, -2, -2, -1])}
    q, m, f = run_fused(model, feeds, count=3)
    assert q.tolist() == [3, -3, -3, 3, -(2**61), -(2**63)]
    assert m.tolist() == [1, 1, -1, -1, -1, 0]
    assert f.tolist() == [1, -1, 1, -1, 1, 0]
    with pytest.raises(ortlab.KernelError, match="integer division by zero"):
        run_fused(model, {"a": np.array([1]), "b": np.array([0])}, count=3)


def test_an_overflow_of_64_bits_wraps():
    text = "g (int64[n] x) => (bool[n] y) <int64 zero = {0}> { a = Mul(x, x) y = Less(a, zero) }"
    assert run_fused(parse_model(text), {"x": np.array([3, 3037000500])})[0].tolist() == [
        False,
        True,
    ]


def test_integer_powers_are_exact():
    model = parse_model("g (int64[n] a, int64[n] b) => (int64[n] y) { y = Pow(a, b) }")
    feeds = {"a": np.array([3, -3, 5, 2, -1, -1, 0]), "b": np.array([39, 3, 0, -1, -3, -2, 0])}
    assert run_fused(model, feeds)[0].tolist() == [3**39, -27, 1, 0, -1, 1, 1]


def test_float_powers():
    assert_matches_runtime("g (float[n] a, float[n] b) => (float[n] y) { y = Pow(a, b) }", PAIRS)
    half = "h = Constant<value_float=0.5>()  y = Pow(x, h)"
    model = parse_model(f"g (float[n] x) => (float[n] y) {{ {half} }}")
    assert run_fused(model, {"x": np.array([-np.inf, 4], "f4")})[0].tolist() == [np.inf, 2]


def test_casts_round_and_wrap_inside_a_chain():
    text = """g (float[n] x) => (float[n] y) {{
        a = Mul(x, x)  b = Sub(x, a)  c = Cast<to={}>(b)  d = Cast<to=1>(c)  y = Sub(d, b) }}"""
    x = random_normal(200) * 3
    for code, dtype, count in ((6, "i4", 1), (9, "?", 1), (11, "f8", 1), (10, "f2", 2)):
        (actual,) = run_fused(parse_model(text.format(code)), {"x": x}, count)
        np.testing.assert_array_equal(actual, (x - x * x).astype(dtype).astype("f4") - (x - x * x))


def test_sixteen_bit_floats():
    text = "g (float16[m,n] x) => (float16[m,n] y) { a = Tanh(x) b = Softmax(a) y = Mul(b, x) }"
    assert_matches_runtime(text, {"x": random_normal(3, 40, dtype="f2")}, atol=1e-4)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (3, 4)])
def test_empty_reductions(shape):
    body = " ".join(
        f"{op} = Reduce{op}<keepdims=0>(a, axes)" for op in ("Sum", "Prod", "Mean", "Max")
    )
    assert_matches_runtime(
        f"""g (float[m,n] x) => (float[m] Sum, float[m] Prod, float[m] Mean, float[m] Max) {{
            axes = Constant<value_ints=[1]>()  a = Neg(x)  {body} }}""",
        {"x": random_normal(*shape)},
    )


@pytest.mark.parametrize(("opset", "count"), [(11, 1), (13, 0)])
def test_softmax_reduces_all_trailing_axes_before_opset_13(opset, count):
    text = "g (float[a,b,c] x) => (float[a,b,c] y) { y = Softmax<axis=1>(x) }"
    assert_matches_runtime(text, {"x": random_normal(2, 3, 5)}, opset, count)


def test_reduction_with_attribute_or_omitted_axes():
    feeds = {"x": random_normal(2, 3, 5)}
    assert_matches_runtime(
        "g (float[a,b,c] x) => (float[a,b,c] y) { m = ReduceMean<axes=[2,1]>(x) y = Sub(x, m) }",
        feeds,
        9,
    )
    assert_matches_runtime(
        "g (float[a,b,c] x) => (float[a,b,c] y) { m = ReduceMean(x) y = Sub(x, m) }", feeds
    )
    assert_matches_runtime(
        "g (float[a,b,c] x) => (float[a,b,c] y) { y = ReduceSum<noop_with_empty_axes=1>(x) }", feeds
    )


def test_scalar_and_unknown_rank_inputs():
    feeds = {"a": np.array(2, "f4"), "b": np.array(3, "f4")}
    assert_matches_runtime("g (float a, float b) => (float y) { c = Mul(a, b) y = Exp(c) }", feeds)
    assert_matches_runtime(
        "g (float[] a, float b) => (float[] y) { c = Mul(a, b) y = Exp(c) }",
        feeds | {"a": random_normal(2, 3)},
    )


def test_large_unsigned_integers_compare_exactly():
    text = f"g (uint64[n] x) => (bool[n] y) <uint64 k = {{{2**62}}}> {{ y = Greater(x, k) }}"
    feeds = {"x": np.array([2**62, 2**62 + 1, 2**63 + 1], "u8")}
    assert run_fused(parse_model(text), feeds)[0].tolist() == [False, True, True]


@pytest.mark.filterwarnings("error")
def test_a_group_that_reads_only_a_constant():
    text = "g (float[n] x) => (float y) <int64 k = {3}> { a = CastLike(k, x) y = Neg(a) }"
    assert_matches_runtime(text, {"x": random_normal(4)})
