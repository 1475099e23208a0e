"""The semantics and compile errors of compiled Python kernels."""

import math
import platform
import re
from collections import namedtuple

import numba
import numpy as np
import pytest

from ortlab import CompileError, Float, Float32, Float64, Int64, KernelError, Number, UInt8, UInt64
from tests.ops.support import random_floats

THIRD = 1 / 3
COEFFICIENTS = (0.1, 0.7)
LIST, MIXED, PAIRS, TOO_LONG = [0.1, 0.7], (1, 0.3, 2), [[1, 0.1], [0.3, 2]], [0] * 1001
X = random_floats(4, 37)


def apply_affine(x, scale=0.3, *, shift=0.1):
    return x * scale + shift


@numba.njit
def scale_by_tenth(x):
    return x * 0.1


def evaluate_polynomial(x):
    total = x * 0
    for coefficient in reversed(LIST):
        total = total * x + coefficient
    for i, coefficient in enumerate(MIXED):
        total += x * coefficient * i
    for scale, (first, second) in zip(COEFFICIENTS, PAIRS):  # noqa: B905 (numba has no `strict`)
        total += x * scale + first * second
    return total


WEAK_FORMULAS = {
    "literal": lambda x, n, a: 0.1 * x + 0.7,
    "size": lambda x, n, a: x / n + n,
    "attribute": lambda x, n, a: x * a - a / 3,
    "captured": lambda x, n, a: x * THIRD + COEFFICIENTS[1] * math.pi,
    "extremes": lambda x, n, a: max(x, 0) * 0.1 + min(0.3, x, n) + np.maximum(x, 0.1),
    "branch": lambda x, n, a: (0 if x < 0.1 else x) * 0.3 + (x if x > 0 else 0.5),
    "constant call": lambda x, n, a: x * math.sqrt(2 / np.pi) + abs(x) * float(n) + (x > 0) * 0.1,
    "clip and where": lambda x, n, a: np.clip(x, -0.1, 1) + np.where(x > 0, x, 0.3),
    "ufunc of constants": lambda x, n, a: x * float(np.log2(a) + np.divmod(n / 2, 4.0)[1]),
    "list": lambda x, n, a: x * LIST[n % 2] + LIST[0] + (n - 36 in [1, 2]) + len(LIST),
    "mixed tuple": lambda x, n, a: x * MIXED[n % 3] + LIST[MIXED[0]],
    "loops over constants": lambda x, n, a: evaluate_polynomial(x),
    "power": lambda x, n, a: x**2 * 0.1,
    "helpers": lambda x, n, a: (
        apply_affine(x) + apply_affine(x, shift=a) + scale_by_tenth.py_func(x)
    ),
}


@pytest.mark.parametrize("name", WEAK_FORMULAS)
def test_float32_arithmetic_stays_float32(op, name):
    formula = (
        WEAK_FORMULAS[name]
        if name != "helpers"
        else lambda x, n, a: apply_affine(x) + apply_affine(x, shift=a) + scale_by_tenth(x)
    )

    @op()
    def Wide(x: Float32[..., "n"], *, a: float = 0.37) -> Float64[..., "n"]: ...

    @Wide.kernel
    def apply_formula(x, out, *, a):
        for i in range(len(x)):
            out[i] = formula(x[i], len(x), a)

    expected = np.float32([[WEAK_FORMULAS[name](x, 37, 0.37) for x in row] for row in X])
    actual = Wide(X)
    np.testing.assert_array_equal(actual, actual.astype(np.float32))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("start", [0, 0.0, np.float64(0)], ids=repr)
def test_sum_has_type_of_terms_unless_accumulator_is_typed(op, start):
    @op()
    def Total(x: Float32["n"]) -> Float64[()]: ...

    @Total.kernel(exact=True)
    def compute_sum(x):
        result = start
        for value in x:
            result += value
        return result

    x = X.ravel()
    assert Total(x) == sum(x, start)


def test_array_expressions_and_reductions(op):
    @op()
    def Norm(x: Float[..., "n"]) -> tuple[Float[..., "n"], Float64[...]]:
        centered = x - x.mean(-1, keepdims=True)
        return np.exp(centered * 0.5)[..., ::-1], (x.max(-1) - x.min(-1)) * 0.1 + (x * x).sum(-1)

    expected = Norm(X)

    @Norm.kernel
    def normalize_row(x, out0):
        out0[:] = np.exp((x - x.mean()) * 0.5)
        out0[:] = out0[::-1]
        return (np.max(x) - min(x)) * 0.1 + np.sum(x * x)

    actual = Norm(X)
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5)
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-5)
    np.testing.assert_array_equal(actual[1], actual[1].astype(np.float32))
    with pytest.raises(KernelError, match=r"(?s)empty array has no maximum.*np\.max\(x\)"):
        Norm(X[:, :0])


@pytest.mark.parametrize("reduction", [lambda x: x.sum(), lambda x: x.max(), lambda x: x @ x])
def test_array_reductions_are_vectorized(op, reduction):
    @op()
    def Reduce(x: Float[..., "n"]) -> Float[...]: ...

    assert Reduce.kernel(lambda x: reduction(x)).vectorised
    np.testing.assert_allclose(Reduce(X), [reduction(row) for row in X], rtol=1e-4)


def test_max_and_min_propagate_nan_and_division_matches_numpy(op):
    @op()
    def Edges(
        a: Number[...], b: Number[...]
    ) -> tuple[Number[...], Number[...], Number[...], Float64[...]]: ...

    Edges.kernel(lambda a, b: (max(a, b), min(a, b), a // b, a / b))
    for a, b in (
        (np.float32([np.nan, 1, 1, 0, -7]), np.float32([1, np.nan, 0, 0, 2])),
        (np.int32([1, -7, 0]), np.int32([0, 2, 0])),
    ):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(
                Edges(a, b), (np.maximum(a, b), np.minimum(a, b), a // b, a / b)
            )


def test_integers_have_64_bits_and_stay_integers(op):
    @op()
    def Hash(x: UInt8["n"]) -> tuple[UInt64[()], Int64[()]]: ...

    @Hash.kernel
    def compute_fnv_hash(x):
        state = np.uint64(14695981039346656037)
        for byte in x:
            state = (state ^ byte) * 1099511628211
        return state, x[0] - x[1]

    expected = 14695981039346656037
    for byte in b"ortlab":
        expected = (expected ^ byte) * 1099511628211 % 2**64
    assert Hash(np.frombuffer(b"ortlab", np.uint8)) == (expected, ord("o") - ord("r"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
def test_spilled_vectors_are_aligned(op):
    @op()
    def Silu(x: Float[...]) -> Float[...]: ...

    assert "andq\t$-64, %rsp" in Silu.kernel(lambda x: x / (1 + math.exp(-x))).assembly


def test_an_output_may_be_updated_or_rebound_to_a_view(op):
    @op()
    def Ramp(x: Float[2, 3]) -> Float[2, 3]: ...

    @Ramp.kernel
    def fill_ramp(x, out):
        out = out.reshape(6)
        for i in range(6):
            out[0] = i
            out *= np.sqrt(4.0)
            out = out[1:]

    assert Ramp(X[:2, :3]).tolist() == [[0, 2, 4], [6, 8, 10]]


def test_kernel_is_callable_from_python_and_other_kernels(op):
    @op()
    def Twice(x: Float[...]) -> Float[...]: ...

    twice = Twice.kernel(lambda x: x * 2)
    Twice.kernel(lambda x: twice(twice(x)))
    assert (twice(1), Twice(1.0)) == (2, 4)


def test_int64_overflow_wraps(op):
    @op()
    def Negative(x: Int64[...]) -> Int64[...]: ...

    Negative.kernel(lambda x: (x * x < 0) + 2 * (x + 1 < x))
    assert Negative([3, 3_500_000_000, 2**63 - 1]).tolist() == [0, 1, 2]


def test_integer_edge_cases_match_numpy(op):
    @op()
    def Compare(u: UInt64[...], i: Int64[...]) -> Int64[...]: ...

    @op()
    def Divide(a: Int64["n"], b: Int64["n"]) -> Int64[3, "n"]: ...

    @Compare.kernel
    def compare_elements(u, i):
        return (u > i) + 2 * (u == i) + 4 * (i >= u) + 8 * (u > 5)

    @Divide.kernel
    def divide_elements(a, b, out):
        out[0] = np.fmod(a, b)
        for k in range(len(a)):
            out[1, k], out[2, k] = np.fmod(a[k], b[k]), a[k] // b[k]

    i = np.int64([-(2**63), -7, -1, 0, 2, 7, 2**63 - 1])
    u = np.uint64([0, 7, 2**63 - 2, 2**63 + 1, 2**64 - 1])[:, None]
    np.testing.assert_array_equal(Compare(u, i), compare_elements(u, i))
    a, b = i.repeat(len(i)), np.tile(i, len(i))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(Divide(a, b), [np.fmod(a, b), np.fmod(a, b), a // b])


def test_indices_are_checked(op):
    @op()
    def Take(x: Float["n"], index: Int64[...]) -> Float[...]: ...

    @Take.kernel
    def take_checked(x, index):
        return x[index]

    assert Take(X[0], [-1]) == X[0, -1]
    for index in (37, -38, 2**40):
        with pytest.raises(KernelError, match=r"(?s)IndexError.*return x\[index\]"):
            Take(X[0], [0, index])

    @Take.kernel(boundscheck=False)
    def take_unchecked(x, index):
        return x[index]

    with pytest.raises(KernelError, match="element 37 of `x` is out of bounds"):
        Take(X[0], [37])


def test_exceptions_become_kernel_errors(op):
    @op()
    def Fail(x: Int64[...]) -> Int64[...]: ...

    namespace = {}  # pytest would rewrite an assertion in this file.
    exec("def assert_not_one(x): assert x != 1, 'x must not be 1'", namespace)
    assert_not_one = namespace["assert_not_one"]

    @Fail.kernel
    def raise_errors(x):
        assert_not_one(x)
        if x == 2:
            raise RuntimeError("two", x)
        if x == 4:
            try:
                raise ValueError
            except Exception:
                return -4
        return len(np.zeros(-1 if x == 3 else x))

    for x, message in (
        (1, "AssertionError: x must not be 1"),
        (2, "RuntimeError: two"),
        (3, r"(?s)negative dim.*np\.zeros"),
    ):
        with pytest.raises(KernelError, match=message):
            Fail(x)
    assert Fail([4, 5]).tolist() == [-4, 5]
    with pytest.raises(KernelError, match="(?i)alloc|too big"):
        Fail(2**55)


def test_lists_dicts_named_state_and_inner_functions(op):
    State = namedtuple("State", "scale table")

    @op()
    def Distinct(x: Int64["n"]) -> Float32["?k"]: ...

    @Distinct.kernel(setup=lambda: State(0.5, np.arange(9.0)))
    def select_distinct(x, *, state):
        def get_scaled_entry(i):
            return state.table[i] * state.scale

        seen, values = {}, []
        for value in x:
            if value not in seen:
                seen[value] = True
                values.append(get_scaled_entry(value))
        return np.array(values)

    assert Distinct([4, 2, 4, 8] * 50).tolist() == [2, 1, 4]


def test_unknown_rank_is_specialized_for_each_rank(op):
    @op()
    def Rank(x: Float) -> Int64[()]: ...

    Rank.kernel(lambda x: x.ndim * 100 + x.size)
    assert [Rank(x) for x in (X, X[0], X[0, 0], X)] == [348, 137, 1, 348]


def test_llvm_ir_is_the_optimized_module_of_the_last_build(op):
    @op()
    def Scale(x: Float[...]) -> Float[...]: ...

    kernel = Scale.kernel(lambda x: x * 0.3)
    for dtype, llvm_type in ((np.float32, "float"), (np.float64, "double")):
        Scale(X.astype(dtype))
        assert "@ortlab_entry(" in kernel.llvm_ir
        assert re.search(rf"fmul <\d+ x {llvm_type}>", kernel.llvm_ir)


def count_down(x):
    return x if x < 1 else count_down(x - 1)


def write_input(x, out):
    x[0] = 1


def print_input(x, out):
    print(x)


def call_with_string(x, out):
    out[0] = apply_affine("text")


def open_file(x, out):
    with open("file") as file:
        out[0] = len(file)


def import_module(x, out):
    import os

    out[0] = os.getpid()


def return_filled_output(x, out):
    return x * 2


def rebind_output(x, out):
    out = x * 2  # noqa: F841


def fill_rebound_output(x, out):
    out = np.empty(len(x))
    out[:] = x


def rebind_output_last(x, out):
    out[:] = x
    out = out * 2


def misspell_function(x, out):
    for i in range(len(x)):
        out[i] = math.sqr(x[i])


def index_two_axes(x, out):
    out[0, 1] = 1


def format_float(x, out):
    out[0] = len(f"{x[0]:.2f}")


def modify_captured_list(x, out):
    out[0] = LIST[0] = 1


@pytest.mark.parametrize(
    ("kernel", "fragments"),
    [
        (rebind_output, ["out = x * 2", "out[:] = ..."]),
        (fill_rebound_output, ["out = np.empty", "out[:] = ..."]),
        (rebind_output_last, ["out = out * 2", "out[:] = ..."]),
        (lambda x, out: None, ["never writes `out`"]),
        (misspell_function, ["math.sqr(x[i])", "did you mean `sqrt`"]),
        (index_two_axes, ["out[0, 1]", "1-d array has 2 indices"]),
        (lambda x, out: x[0, 0], ["1-d array has 2 indices"]),
        (lambda x, out: x[0][0], ["is a number"]),
        (lambda x, out: x[len(x) / 2], ["must be an integer"]),
        (lambda x, out: x[...], ["x[...]", "getitem"]),
        (lambda x, out: x[n - 1], ["'n' is not defined", "as `*, n`"]),
        (lambda x, out: math.sqrt(x), ["`np.sqrt` an array"]),
        (lambda x, out: x.var(-1, keepdims=True), ["no `keepdims`", "`.var()`"]),
        (lambda x, out: np.prod(x, -1, keepdims=True), ["no `keepdims`", "`.prod()`"]),
        (format_float, ['out[0] = len(f"', "format spec"]),
        (modify_captured_list, ["captured list, is read-only"]),
        (lambda x, out: TOO_LONG[0], ["1001", "np.array"]),
        (write_input, ["x[0] = 1", "read-only"]),
        (print_input, ["print(x)", "ctx.log"]),
        (call_with_string, ['out[0] = apply_affine("text")', "return x * scale + shift"]),
        (open_file, ["with open"]),
        (import_module, ["import os"]),
        (return_filled_output, ["must fill `out` and return nothing"]),
        (lambda x, out: count_down(x[0]), ["cannot recurse"]),
    ],
)
def test_compile_error_shows_source_line(op, kernel, fragments):
    @op()
    def Row(x: Float["n"]) -> Float["n"]: ...

    with pytest.raises(CompileError) as raised:
        Row.kernel(kernel)
    message = str(raised.value)
    assert all(fragment in message for fragment in fragments), message
    assert len(message) < 900 and not re.search("site-packages|0x[0-9a-f]{6}|\x1b", message), (
        message
    )


def test_missing_return_is_reported(op):
    @op()
    def Elementwise(x: Float[...]) -> Float[...]: ...

    with pytest.raises(CompileError, match="returns nothing; `return` the value of `out`"):
        Elementwise.kernel(lambda x: None)


def test_user_numba_code_is_unaffected(op):
    @op()
    def Tenth(x: Float32[...]) -> Float64[...]: ...

    Tenth.kernel(lambda x: scale_by_tenth(x) + np.zeros(1).sum())
    assert Tenth(np.float32(3)) == np.float32(3) * np.float32(0.1)
    assert scale_by_tenth(np.float32(3)) == 3 * 0.1
    with pytest.raises(ValueError, match="negative"):
        numba.njit(lambda n: np.zeros(n))(-1)
