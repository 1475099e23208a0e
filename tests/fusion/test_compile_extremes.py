"""On extreme values, a kernel from `Op.compile` matches its NumPy reference, or both raise."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ortlab

# (input type, output type, expression of the rows `x` and `y`, the int `k` and the float `p`)
CASES = [
    ("Float32", "Int8", "np.round(x * 10).astype(np.int64)"),
    ("Float64", "Int32", "x.astype(np.int32)"),
    ("Float32", "Int64", "x.astype(np.int8) + y.astype(np.int64)"),
    ("Int64", "UInt8", "np.concatenate([x[..., 1:], y[..., :1]], -1) if k > 1 else x & 1"),
    ("UInt64", "Int64", "x"),
    ("Int64", "UInt64", "x - y.sum(-1, keepdims=True) if k > 1 else x & 1"),
    ("Float32", "Float32", "x**0.5"),
    ("Float64", "Float64", "x**p"),
    ("Float32", "Float32", "np.power(x, 0.5) * y**3"),
    ("Float64", "Float64", "np.vectorize(lambda a, b: max(a, b), otypes='d')(x, y)"),
    ("Float64", "Float64", "np.vectorize(math.log, otypes='d')(x) if k > 1 else x"),
    ("UInt8", "Int64", "np.where(x > y, x, 300) + np.where(x > y, k, y)"),
    ("UInt8", "Int64", "x + k"),
    ("UInt64", "UInt64", "np.maximum(x, k) // y"),
    ("Int8", "Int64", "x * 300 if k > 1 else x // y"),
    ("Int8", "Int64", "x * np.minimum(k, 1000)"),
    ("UInt8", "Bool", "(x < k) ^ (y == 300)"),
    ("UInt8", "UInt8", "np.clip(x, k, 300)"),
    ("Int8", "Int8", "np.clip(x, -300, k)"),
    ("Int8", "Int8", "np.full_like(x, k)"),
    ("Int8", "Int8", "x + x.max(-1, keepdims=True, initial=k)"),
    ("Int32", "Int32", "np.where(y >= 0, x**y, 0) if k > 1 else x"),
    ("Int32", "Int32", "x ** min(k, 5)"),
    ("Int64", "Int64", "x // y + x % y + np.fmod(x, y)"),
    ("Float32", "Float32", "x - x.max(-1, keepdims=True)"),
    ("Int32", "Int32", "x - y[..., 1:].min(-1, keepdims=True)"),
    ("Float64", "Float64", "np.ones_like(x) * max(p, 1.0) + min(2.0, p)"),
    ("Float64", "Float64", "x * (1 / k + 1 / p)"),
    ("Float64", "Float64", "x * (1 / np.abs(p))"),
    ("Float64", "Float64", "x * math.sqrt(p) * math.log(k)"),
    ("Float64", "Float64", "x * math.exp(p)"),
    ("Float64", "Float64", "x * abs(p) ** -1.5"),
    ("Int32", "Int32", "x / 2 if k > 1 else x"),
]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, 20.0, -30.0, 3e9, 1e30, math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, 2, -1, -2] + [
    sign * 2**bits + offset for bits in (7, 8, 31, 63, 64) for sign in (1, -1) for offset in (-1, 0)
]
op_numbers = itertools.count()


def compile_expression(input_type, output_type, expression):
    namespace = {"__name__": "script", "np": np, "math": math, "ortlab": ortlab}
    row = f"ortlab.{input_type}[..., 'n']"
    exec(
        f"def body(x: {row}, y: {row}, *, k: int = 1, p: float = 1.0)"
        f" -> ortlab.{output_type}[..., 'n']:\n    return {expression}",
        namespace,
    )
    op = ortlab.op(name=f"Extreme{next(op_numbers)}")(namespace["body"])
    op.compile()
    return op


def get_extremes(dtype):
    if dtype.kind == "f":
        return FLOATS
    return [value for value in INTEGERS if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max]


def run_or_none(op, kernel_name, *inputs, **attributes):
    with op.use(kernel_name):
        try:
            return op(*inputs, **attributes)
        except (ortlab.KernelError, ortlab.SignatureError):
            return None


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(("input_type", "output_type", "expression"), CASES)
def test_kernel_matches_reference(input_type, output_type, expression):
    op = compile_expression(input_type, output_type, expression)
    dtype = np.dtype(input_type.lower())
    elements = st.sampled_from(get_extremes(dtype))

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(
        pairs=st.lists(st.tuples(elements, elements), max_size=3),
        k=st.sampled_from(get_extremes(np.dtype("int64"))),
        p=st.sampled_from(FLOATS),
    )
    @example(pairs=[], k=1, p=1.0)
    @example(pairs=[(value, 1) for value in get_extremes(dtype)], k=1, p=0.5)
    @example(pairs=[(1, 1)], k=300, p=math.nan)
    def compare_kernels(pairs, k, p):
        x, y = np.array(pairs, dtype).reshape(-1, 2).T.copy()
        expected = run_or_none(op, "numpy", x, y, k=k, p=p)
        actual = run_or_none(op, "compiled", x, y, k=k, p=p)
        assert (actual is None) == (expected is None), (actual, expected)
        if expected is not None and expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5)
        else:
            np.testing.assert_array_equal(actual, expected)

    compare_kernels()


def test_output_out_of_range_names_the_output():
    op = compile_expression("Float32", "Int8", "np.round(x * 10).astype(np.int64)")
    assert op([1, 12.7], [0, 0]).tolist() == [10, 127]
    with pytest.raises(ortlab.KernelError, match="`out` has values outside the range of int8"):
        op([1, 20], [0, 0])


def test_dtype_for_which_the_reference_always_raises_still_builds():
    @ortlab.op(name=f"Extreme{next(op_numbers)}")
    def op(x: ortlab.Number[...]) -> ortlab.Number[...]:
        return (x + 300) / 2

    op.compile()
    assert op(np.float32(2)) == 151
    for dtype, message in (("int8", "out of bounds for int8"), ("int32", "returns float64")):
        with pytest.raises(ortlab.KernelError, match=message):
            op(np.ones(2, dtype))


@pytest.mark.parametrize("expression", ["np.clip(x + y, 0, 255)", "x & 255", "x % 256", "x > y"])
def test_output_that_provably_fits_is_not_checked(expression):
    source = compile_expression("Int32", "UInt8", expression).kernels["compiled"].source
    assert "raise" not in source
