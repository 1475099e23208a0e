"""Which loops of real kernels the CPU back end transforms, and which it preserves."""

import itertools
import math
import re

import numba
import numpy as np
import pytest

import ortlab
from ortlab import Float, Int64
from ortlab.errors import KernelError

DOMAIN = "test.llvm"
_names = (f"Op{number}" for number in itertools.count())
random = np.random.default_rng(0)


def reduce_row(x: Float["n"]) -> Float[()]: ...
def map_element(x: Float[...]) -> Float[...]: ...
def map_row(x: Float["n"]) -> Float["n"]: ...
def index_rows(
    x: Float["n"], w: Float["m"], start: Int64[()], stop: Int64[()], k: Int64[()]
) -> Float["n"]: ...


def define_op(signature, kernel, **options):
    op = ortlab.op(domain=DOMAIN, name=next(_names))(signature)
    op.kernel(**options)(kernel)
    return op


def is_vectorized(op):
    [kernel] = op.kernels.values()
    return kernel.vectorised


def sum_squares(x):
    total = 1.0
    for i in range(len(x)):
        total += x[i] * x[i]
    return total


def sum_in_several_steps(x):
    total = 0.0
    for value in x:
        total -= value
        total = value * value + total + 1
    return total


def sum_conditionally(x):
    above, below = 0.0, 0.0
    for value in x:
        if value > 2:
            above += value
        elif value > 0:
            above -= 1
        else:
            below += value
    return above - 3 * below


def sum_nested(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(i):
            total += x[i] * x[j]
    return total


def multiply_terms(x):
    result = 3.0
    for value in x:
        result *= 2.0 if value > 0 else 0.5
    return result


def find_max(x):
    extremum = -math.inf
    for value in x:
        extremum = max(extremum, value)
    return extremum


def find_min(x):
    extremum = math.inf
    for value in x:
        extremum = min(value, extremum)
    return extremum


def find_max_with_if(x):
    extremum = x[0]
    for i in range(len(x)):
        if x[i] > extremum:
            extremum = x[i]
    return extremum


def find_min_with_if(x):
    extremum = x[0]
    for i in range(1, len(x)):
        if extremum >= x[i]:
            extremum = x[i]
    return extremum


LENGTHS = [1, 3, 8, 37, 100]


@pytest.mark.parametrize(
    "kernel", [sum_squares, sum_in_several_steps, sum_conditionally, sum_nested, multiply_terms]
)
def test_reductions_vectorize(kernel):
    op = define_op(reduce_row, kernel)
    for length in LENGTHS:
        x = random.integers(-5, 6, length).astype(np.float32)  # Exact in any order.
        assert op(x) == kernel(x)
    assert is_vectorized(op)
    for special in (np.nan, np.inf):
        x[40] = special
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(op(x), kernel(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (find_max, np.max),
        (find_min, np.min),
        (find_max_with_if, find_max_with_if),
        (find_min_with_if, find_min_with_if),
    ],
)
def test_minmax_vectorizes_and_preserves_nan_semantics(kernel, reference, dtype):
    op = define_op(reduce_row, kernel)
    for length, special in itertools.product(LENGTHS, [np.nan, -np.nan, np.inf, -np.inf]):
        for position in range(length):
            x = random.normal(size=length).astype(dtype)
            x[position] = special
            np.testing.assert_array_equal(op(x), reference(x))
    assert is_vectorized(op)


def sum_kahan(x):
    total, compensation = np.float32(0), np.float32(0)
    for value in x:
        term = value - compensation
        rounded = total + term
        compensation = (rounded - total) - term
        total = rounded
    return total


def round_total(x):
    total = np.float32(0)
    for value in x:
        total = total + value + 12582912.0 - 12582912.0
    return total


def round_terms(x):
    total = np.float32(0)
    for value in x:
        total += value + 12582912.0 - 12582912.0
    return total


def evaluate_horner(x):
    total = np.float32(0)
    for value in x:
        total = total * 0.9 + value
    return total


def sum_alternating(x):
    total = np.float32(0)
    for value in x:
        total = value - total
    return total


def sum_with_reset(x):
    total = np.float32(0)
    for value in x:
        total = np.float32(0) if value > 2.5 else total + value
    return total


def sum_until_limit(x):
    total = np.float32(0)
    for value in x:
        if total < 10:
            total += value
    return total


def get_previous_total(x):
    total, previous = np.float32(0), np.float32(0)
    for value in x:
        previous = total
        total += value
    return previous


def find_argmax(x):
    extremum, position = x[0], 0
    for i in range(len(x)):
        if x[i] > extremum:
            extremum, position = x[i], i
    return extremum + position


@pytest.mark.parametrize(
    ("kernel", "exact"),
    [
        *itertools.product(
            [sum_kahan, round_total, round_terms, evaluate_horner, sum_alternating], [False]
        ),
        *itertools.product(
            [sum_with_reset, sum_until_limit, get_previous_total, find_argmax], [False]
        ),
        *itertools.product([sum_squares, sum_conditionally], [True]),
    ],
)
def test_other_arithmetic_is_not_reassociated(kernel, exact):
    op = define_op(reduce_row, kernel, exact=exact)
    for x in random.normal(size=(5, 1000)).astype(np.float32):
        assert op(x) == np.float32(kernel(x))


def test_products_outside_reductions_are_not_contracted():
    x = random.normal(size=1000).astype(np.float32)
    np.testing.assert_array_equal(define_op(map_element, lambda x: x * x - 1)(x), x * x - 1)


def test_interleaving_respects_a_dependence():
    def run_recurrence(x, out):
        for i in range(8):
            out[i] = x[i]
        for i in range(8, len(x)):
            out[i] = math.cos(out[i - 8])

    x = random.normal(size=200).astype(np.float32)
    expected = np.empty_like(x)
    run_recurrence(x, expected)
    np.testing.assert_allclose(define_op(map_row, run_recurrence)(x), expected, rtol=1e-5)


def index_shifted(x, w, start, stop, k, out):
    out[:] = 0
    for i in range(start, stop):
        out[i] = x[i - 1] * w[i + k]


def index_reversed(x, w, start, stop, k, out):
    out[:] = 0
    for i in range(stop - 1, start - 1, -1):
        out[i] = x[i] * w[k - i]


def index_strided(x, w, start, stop, k, out):
    out[:] = 0
    for i in range(start, stop):
        out[i] = x[i] * w[2 * i + k]


def index_pairs(x, w, start, stop, k, out):
    out[:] = 0
    for i in range(start, stop, 2):
        out[i] = x[i] * w[i // 2 + k]
        out[i + 1] = x[i + 1] * w[i // 2 + k]


def index_conditionally(x, w, start, stop, k, out):
    out[:] = 0
    for i in range(start, stop):
        if x[i] > 0:
            out[i] = x[i] * w[i + k]


@pytest.mark.parametrize(
    "kernel", [index_shifted, index_reversed, index_strided, index_pairs, index_conditionally]
)
def test_bounds_checked_loops_vectorize_with_python_indexing(kernel):
    op = define_op(index_rows, kernel)
    x, w = (random.normal(size=size).astype(np.float32) for size in (50, 70))
    outcomes = set()
    for start, stop, k in itertools.product(
        [-51, -3, 0, 1, 49],
        [0, 1, 35, 50, 51],
        [-(2**62), -71, -70, -2, -1, 0, 1, 2, 20, 21, 33, 34, 48, 49, 69, 70, 2**62],
    ):
        numbers, expected = np.int64([start, stop, k]), np.empty_like(x)
        try:
            kernel(x, w, start, stop, k, expected)
        except IndexError:
            outcomes.add("fails")
            with pytest.raises(KernelError):
                op(x, w, *numbers)
        else:
            outcomes.add("runs")
            np.testing.assert_array_equal(op(x, w, *numbers), expected)
    assert outcomes == {"fails", "runs"}
    assert is_vectorized(op)
    assert re.search(r"mulps|fmul\s+v", next(iter(op.kernels.values())).assembly)


def test_array_expressions_vectorize_and_broadcast():
    def scale_row(x, w, start, stop, k, out):
        out[:] = np.exp(x) * w

    op, x = define_op(index_rows, scale_row), random.normal(size=50).astype(np.float32)
    for w in (x, x[:1]):
        np.testing.assert_allclose(op(x, w, *np.int64([0, 0, 0])), np.exp(x) * w, rtol=1e-6)
    assert re.search(r"mulps|fmul\s+v", op.kernels["scale_row"].assembly)


def call_math_functions(x):
    first = math.exp(x) + math.expm1(x) + math.log(x) + math.log1p(x) + math.tanh(x) + math.erf(x)
    return first + math.sin(x) + math.cos(x) + math.pow(x, x) + math.sqrt(x) + math.log2(x)


def call_numpy_functions(x):
    first = np.exp(x) + np.expm1(x) + np.log(x) + np.log1p(x) + np.tanh(x) + np.exp2(x)
    return first + np.sin(x) + np.cos(x) + np.power(x, x) + np.sqrt(x) + np.log2(x) + x**2.5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kernel", [call_math_functions, call_numpy_functions])
def test_math_functions_vectorize_without_libm(kernel, dtype):
    op, x = define_op(map_element, kernel), random.uniform(1, 3, 101).astype(dtype)
    expected = [kernel(value) for value in x.tolist()]
    np.testing.assert_allclose(op(x), expected, rtol=8 * np.finfo(dtype).eps)
    assert is_vectorized(op)
    [compiled] = op.kernels.values()
    assert not re.search(r"\b(exp|log|tanh|erf|sin|cos|pow|sqrt)\w*@", compiled.assembly)


def test_other_numba_code_is_unaffected():
    x = random.normal(size=1000)
    define_op(map_element, lambda x: math.tanh(x))(x)
    define_op(reduce_row, sum_squares)(x)
    jitted = numba.njit(lambda x: math.tanh(x))
    assert [jitted(value) for value in x] == [math.tanh(value) for value in x]
    assert numba.njit(sum_squares)(x) == sum_squares(x)
