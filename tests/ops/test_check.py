"""`Op.check` detects injected bugs, and passes the correct kernels."""

import math

import numpy as np
import pytest

import ortlab
from ortlab import Float, Int, Int64, OrtlabError
from tests.ops.support import random_floats


def define_center(op):
    @op()
    def Center(
        x: Float[..., "n"], gain: Float[..., "n"], bias: Float["n"] | None = None
    ) -> Float[..., "n"]:
        return np.maximum(x - x.sum(-1, keepdims=True) / max(x.shape[-1], 1), 0) * gain + (
            0 if bias is None else bias
        )

    return Center


def define_transpose(op):
    @op()
    def Transpose(x: Float["r", "c"]) -> Float["c", "r"]:
        return x.T

    return Transpose


def define_halve(op):
    @op()
    def Halve(x: Int[...]) -> Int[...]:
        return x // 2

    return Halve


CORRECT_SOURCES = {
    define_center: """KERNEL {
        T total = 0;
        for (int64_t i = 0; i < n; i++) total += x[i];
        for (int64_t i = 0; i < n; i++) {
            T d = x[i] - total / n;
            out[i] = (d < 0 ? 0 : d) * gain[i] + (bias ? bias[i] : 0);
        }
    }""",
    define_transpose: "KERNEL { for (int i = 0; i < r; i++) for (int j = 0; j < c; j++) out[j * r + i] = x[i * c + j]; }",
    define_halve: "KERNEL { *out = x >> 1; }",
}
SECOND_LOOP = "(int64_t i = 0; i < n; i++) {"

BUGS = {
    "wrong formula": (define_center, "total / n", "total / (n + 1)", "but numpy gives"),
    "last element unwritten": (
        define_center,
        SECOND_LOOP,
        "(int64_t i = 0; i < n - 1; i++) {",
        "unwritten",
    ),
    "remainder of a vector loop": (
        define_center,
        SECOND_LOOP,
        "(int64_t i = 0; i < (n > 16 ? n / 8 * 8 : n); i++) {",
        "unwritten",
    ),
    "reads uninitialized output": (
        define_center,
        "out[i] = (d",
        "out[i] += (d",
        "uninitialized output memory|unwritten",
    ),
    "writes past the end": (
        define_center,
        SECOND_LOOP,
        "(int64_t i = 0; i <= n; i++) {",
        "out of bounds",
    ),
    "reads before the start": (
        define_center,
        "T total = 0;",
        "T total = n && ((volatile T *)x)[-1] == 77;",
        "element -1 of `x`",
    ),
    "changes its input": (
        define_center,
        "T d = x[i] - total / n;",
        "T d = ((T *)x)[i] -= total / n;",
        "read-only",
    ),
    "loses NaN": (define_center, "d < 0 ? 0 : d", "d > 0 ? d : 0", "numpy gives nan"),
    "loses infinity": (
        define_center,
        "* gain[i]",
        "* (isinf(gain[i]) ? 1 : gain[i])",
        "numpy gives (-?inf|nan)",
    ),
    "float for double": (define_center, "T total", "float total", r"float64\["),
    "needs a row": (
        define_center,
        "T total = 0;",
        "T total = ((volatile T *)x)[0] == 77;",
        "as it has 0",
    ),
    "fails on size 1": (define_center, "total / n", "(n > 1 ? total / n : 0)", r"float32\[1\]"),
    "needs the optional input": (define_center, "(bias ? bias[i] : 0)", "bias[i]", "bias = None"),
    "ignores broadcasting": (
        define_center,
        "gain[i]",
        "((const T *)ctx->inputs[1].data)[x - (const T *)ctx->inputs[0].data + i]",
        "`gain`|numpy gives",
    ),
    "keeps state": (
        define_center,
        "T total = 0;",
        "static T calls; T total = calls++;",
        "repeated runs differ|but numpy gives",
    ),
    "races": (define_center, "T total = 0;", "static volatile T total; total = 0;", "a race"),
    "assumes a square": (define_transpose, "j * r + i", "j * c + i", "unwritten|out of bounds"),
    "rounds toward zero": (define_halve, "x >> 1", "x / 2", "but numpy gives"),
}


@pytest.mark.parametrize("name", BUGS)
def test_an_injected_bug_is_detected(op, name):
    define, original, replacement, message = BUGS[name]
    assert CORRECT_SOURCES[define].count(original) == 1
    defined_op = define(op)
    defined_op.native(CORRECT_SOURCES[define].replace(original, replacement), name="candidate")
    with pytest.raises(AssertionError, match=message) as caught:
        defined_op.check()
    assert isinstance(caught.value, OrtlabError)
    assert "kernel `candidate` fails" in str(caught.value)


@pytest.mark.parametrize("define", CORRECT_SOURCES)
def test_the_correct_kernel_passes_with_one_stable_line(op, define, capsys):
    defined_op = define(op)
    defined_op.native(CORRECT_SOURCES[define], name="candidate")
    defined_op.check(), defined_op.check()
    first, second = capsys.readouterr().out.splitlines()
    assert first == second and first.endswith(": candidate agrees with numpy")


def test_a_failure_shows_the_smallest_case_and_its_worst_element(op):
    @op()
    def Copy(x: Float[..., "n"]) -> Float[..., "n"]:
        return x

    @Copy.kernel
    def candidate(x, out):
        for i in range(len(x)):
            out[i] = x[i] + (i == 8) + 5 * (i == 9)

    with pytest.raises(
        ortlab.CheckError, match=r"(?s)out\[8\] is .*1 of 9 elements.*x = float32\[9\] \["
    ):
        Copy.check()


def test_an_unstable_softmax_is_detected_in_the_example_range(op):
    @op()
    def Softmax32(x: ortlab.Float32[..., "n"]) -> ortlab.Float32[..., "n"]:
        exponentials = np.exp(x - x.max(-1, keepdims=True))
        return exponentials / exponentials.sum(-1, keepdims=True)

    def define_kernel(is_stable):
        @Softmax32.kernel
        def candidate(x, out):
            out[:] = np.exp(x - (x.max() if is_stable else 0))
            out /= out.sum()

    define_kernel(False)
    with pytest.raises(ortlab.CheckError, match="nan"):
        Softmax32.check(random_floats(4, 9) * 100)
    define_kernel(True)
    Softmax32.check(random_floats(4, 9) * 100)


def test_example_inputs_keep_data_sorted_and_indices_valid(op, capsys):
    @op()
    def Search(haystack: Float["n"], needle: Float[...]) -> Int64[...]:
        return np.searchsorted(haystack, needle)

    @op()
    def Take(x: Float["n"], index: Int64[...]) -> Float[...]:
        return x[index]

    inputs = np.sort(random_floats(40)), random_floats(9)
    Search.native("KERNEL { for (*out = 0; *out < n && haystack[*out] < needle; ++*out); }")
    Search.check(*inputs)
    Search.native("KERNEL { for (*out = 0; *out < n && haystack[*out] <= needle; ++*out); }")
    with pytest.raises(ortlab.CheckError):
        Search.check(*inputs)
    Take.native("KERNEL { *out = x[index]; }")
    Take.check(random_floats(40), np.array([0, 39, 7]))
    assert "Take: c agrees" in capsys.readouterr().out


def test_a_reference_that_violates_its_signature_fails(op):
    @op()
    def Squeezed(x: Float[..., "n"]) -> Float[...]:
        return x.sum(-1, keepdims=True).squeeze()

    with pytest.raises(ortlab.CheckError, match="kernel `numpy` fails.*does not fit"):
        Squeezed.check()


def test_with_no_reference_kernels_are_compared_with_the_first(op):
    @op()
    def Sine(x: Float[...]) -> Float[...]: ...

    Sine.native("KERNEL { *out = sin(x); }")
    Sine.kernel(lambda x: math.sin(x))
    Sine.check()
    Sine.kernel(lambda x: math.cos(x))
    with pytest.raises(ortlab.CheckError, match="but c gives"):
        Sine.check()


def test_the_benchmarks_ops_pass():
    from benchmarks.ops import OPS

    for benchmark_op in OPS:
        benchmark_op.check()
