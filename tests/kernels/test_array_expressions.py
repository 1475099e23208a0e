"""Fused array expressions and axis reductions in compiled Python kernels, compared with NumPy."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import CompileError, Float32, Float64, Int64, KernelError

op = ortlab.op(domain="test.array_expressions")
random = np.random.default_rng(0)


def define_function(source):
    namespace = {"np": np, "__name__": __name__}
    exec(source, namespace)
    return namespace.popitem()[1]


@functools.cache
def define_statements(statements):
    """An op that runs `statements` on `a`, a view of `x` with any steps, and returns `result`."""

    @op
    def Statements(x: Float32["m", "n"], steps: Int64[3]) -> Float64["?k"]: ...

    source = f"""def run_statements(x, steps):
    a, axis = x.copy()[:: steps[0], :: steps[1]], steps[2]
    {statements}
    return result.astype(np.float64).ravel()
"""
    return Statements, Statements.kernel(define_function(source))


@st.composite
def draw_inputs(draw):
    shape = draw(st.tuples(*2 * [st.sampled_from([0, 1, 2, 5, 37, 70])]))
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    x = generator.integers(-4, 5, shape).astype(np.float32)
    x[generator.random(shape) < draw(st.sampled_from([0, 0, 0.05]))] = np.nan
    steps = draw(st.tuples(*2 * [st.sampled_from([1, 1, 2, -1])], st.integers(-3, 2)))
    return x, np.array(steps)


@pytest.mark.parametrize(
    "statements",
    [
        "e = np.exp(a - a.max(axis=1, keepdims=True)); result = e / e.sum(-1)[:, None]",
        "result = np.where(a > np.mean(a, 0), a * 0.5, -1) + np.min(a.T * 2, axis=0)[:, None]",
        "result = a.argmax(axis) * 100 + np.argmin(-a, axis=axis) + a.argmin()",
        "result = (a > 0).sum(axis, keepdims=True) + (a * a).mean(axis=(1, 0))",
        "a[:] = a[::-1] * 2 + a; a[1:] -= a[:-1] * a[:1]; np.abs(a.T, out=a.T); result = a",
        "doubled = a * 2; a += 1; result = doubled - a[:, :1] * a[::2]",
        "result = np.full((len(a), 1), 2.5, a.dtype) * np.arange(axis, a.shape[1]) + np.ones(axis)",
        "result = a.copy(); result += a[:1] @ (a.T @ a); a[:] = a @ (a.T @ a); result -= a",
        "result = np.einsum('ij,kj->ki', a, a[:, ::2]) + np.einsum('ij, ij -> i', a, a)",
        "result = np.einsum('ij,i->j', a, a.sum(1)) * np.einsum('ii,jk', a, a)",
        "np.add.at(a, np.arange(len(a)) // 2, a[::-1]); result = np.maximum.accumulate(a, axis)",
    ],
)
@settings(max_examples=120, deadline=None)
@given(draw_inputs())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_statements_match_numpy(statements, inputs):
    statements_op, kernel = define_statements(statements)
    try:
        expected = kernel(*inputs)
    except ValueError:
        with pytest.raises(KernelError, match=r"(?s)ValueError.*Line 3"):
            statements_op(*inputs)
    else:
        np.testing.assert_allclose(statements_op(*inputs), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("exact", [False, True])
def test_float32_sums_are_accurate_along_each_axis(exact):
    @op
    def Sums(x: Float32["m", 2], y: Float32[2, "m"]) -> Float32[2, 2]: ...

    @Sums.kernel(exact=exact)
    def sum_axes(x, y, out):
        out[0], out[1] = x.sum(axis=0), (y * y).sum(axis=1)

    x = np.full((3_000_000, 2), 0.1, np.float32)
    np.testing.assert_allclose(Sums(x, x.T.copy()), [[3e5, 3e5], [3e4, 3e4]], rtol=1e-5)


def test_integer_reductions_of_three_axes():
    @op
    def Reduce(x: ortlab.Int8["a", "b", "c"]) -> Int64["a", "b", "c"]: ...

    @Reduce.kernel
    def reduce_axes(x, out):
        out[:] = x.sum(axis=1, keepdims=True) + x.astype(np.uint8).max(axis=0) + x.min()

    x, expected = random.integers(-128, 128, (3, 4, 35), np.int8), np.empty((3, 4, 35), np.int64)
    reduce_axes(x, expected)
    np.testing.assert_array_equal(Reduce(x), expected)


def test_ufunc_methods_on_integers():
    @op
    def Count(rows: ortlab.Int8["n"], columns: Int64["k"]) -> tuple[Int64[3, 4], Int64["n"]]: ...

    @Count.kernel
    def count_pairs(rows, columns, out0, out1):
        np.add.at(out0, (rows, columns), 1)
        out1[:] = np.add.accumulate(rows)

    rows = random.integers(0, 3, 500, np.int8)
    for columns in random.integers(-4, 4, 500), np.array([2]):
        expected = np.zeros((3, 4), np.int64), np.zeros(500, np.int64)
        count_pairs(rows, columns, *expected)
        np.testing.assert_equal(tuple(Count(rows, columns)), expected)
    with pytest.raises(KernelError, match=r"(?s)IndexError.*np.add.at"):
        Count(rows, np.array([4]))
    with pytest.raises(KernelError, match="do not broadcast"):
        Count(rows, np.array([0, 1]))


def test_product_is_written_without_a_temporary():
    @op
    def Square(x: Float32[16, 16]) -> Float32[16, 16]: ...

    @Square.kernel(boundscheck=False)
    def add_products(x, out):
        out[:] = x @ x
        out += x @ x.T

    x = random.integers(-4, 5, (16, 16)).astype(np.float32)
    np.testing.assert_array_equal(Square(x), x @ x + x @ x.T)
    assert "NRT_MemInfo_alloc" not in add_products.llvm_ir


def test_fused_statement_is_vectorized():
    @op
    def Gate(x: Float32["m", "n"], scale: Float32["m"]) -> Float32["m", "n"]: ...

    @Gate.kernel(boundscheck=False)
    def gate(x, scale, out):
        scaled = x * scale[:, None]
        out[:] = np.where(x > 0, np.exp(scaled), 0.5) + 1
        out /= out.sum(axis=1, keepdims=True)

    x, scale = random.standard_normal((5, 37), np.float32), random.random(5, np.float32)
    expected = np.where(x > 0, np.exp(x * scale[:, None]), 0.5) + 1
    np.testing.assert_allclose(Gate(x, scale), expected / expected.sum(1)[:, None], rtol=1e-6)
    assert gate.vectorised
    assert "vector.memcheck" not in gate.llvm_ir


def test_fused_reduction_allocates_nothing():
    @op
    def Distance(x: Float32["m", "n"], y: Float32["n"]) -> Float32[()]: ...

    @Distance.kernel(boundscheck=False)
    def compute_distance(x, y):
        difference = x - y
        return np.abs(difference).sum()

    assert Distance(np.ones((3, 40), np.float32), np.full(40, 3, np.float32)) == 240
    assert "NRT_MemInfo_alloc" not in compute_distance.llvm_ir


def test_error_in_fused_operand_has_its_own_line():
    @op
    def Power(k: Int64["n"]) -> Int64["n"]: ...

    @Power.kernel
    def compute_power(k, out):
        powers = k**k
        out[:] = powers + 1

    with pytest.raises(KernelError, match=r"(?s)negative power.*powers = k\*\*k"):
        Power(np.array([1, -1]))


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("result = a.max(axis=1, keepdims=axis > 0)", "`keepdims` must be the constant"),
        ("result = a.argmax(axis=(0, 1))", "`axis` of `argmax` must be an integer"),
        ("result = a.max(initial=0)", r"`max` does not take .*initial=int64"),
        ("result = np.cumsum(a, out=a)", r"`np.cumsum` does not take"),
        ("result = np.einsum('...j,j', a, a)", "constant letters and two arrays"),
        ("np.add.at(a, a[0], 1); result = a", "vector of integer indices"),
    ],
)
def test_unsupported_argument_is_rejected(statements, message):
    with pytest.raises(CompileError, match=rf"(?s)Line 3.*{message}"):
        define_statements(statements)
