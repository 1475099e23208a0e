"""Loops give the same results on either side of the trip counts that run with masks."""

import math

import numpy as np
import pytest

import ortlab
from ortlab import Float
from ortlab.compiler.targets.cpu.machine import get_machine


@ortlab.op(domain="test.short_loops")
def LogSoftmax(x: Float[..., "n"]) -> Float[..., "n"]:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@LogSoftmax.kernel
def log_softmax(x, out):
    largest, total = -math.inf, 0.0
    for value in x:
        largest = max(largest, value)
    for value in x:
        total += math.exp(value - largest)
    for i in range(len(x)):
        out[i] = x[i] - largest - math.log(total)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_short_rows_ignore_adjacent_elements(dtype):
    random = np.random.default_rng(0)
    for length in range(1, 70):
        # Each odd row has a NaN at a different index, and the even rows must not load it.
        x = random.standard_normal((2 * length, length)).astype(dtype)
        np.fill_diagonal(x[1::2], np.nan)
        expected = LogSoftmax.kernels["numpy"].function(x)
        np.testing.assert_allclose(LogSoftmax(x), expected, rtol=1e-5, atol=1e-6)
    assert ("llvm.masked.load" in log_softmax.llvm_ir) == get_machine().has_avx512


def test_a_loop_with_math_calls_is_masked_although_its_output_is_loaded_again():
    @ortlab.op(domain="test.short_loops")
    def ExpShares(x: Float[..., "n"]) -> Float[..., "n"]: ...

    @ExpShares.kernel
    def compute_shares(x, out):
        total = 0.0
        for i in range(len(x)):
            out[i] = math.exp(x[i])
            total += out[i]
        for i in range(len(x)):
            out[i] /= total

    for length in range(1, 70):
        x = np.random.default_rng(length).standard_normal((3, length), np.float32)
        np.testing.assert_allclose(ExpShares(x), np.exp(x) / np.exp(x).sum(-1)[:, None], rtol=1e-5)
    assert ("llvm.masked.store" in compute_shares.llvm_ir) == get_machine().has_avx512


def test_repeated_stores_are_not_masked():
    @ortlab.op(domain="test.short_loops")
    def SumRows(x: Float["m", "n"]) -> Float["n"]: ...

    @SumRows.kernel
    def sum_rows(x, out):
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                out[j] += x[i, j]

    np.testing.assert_array_equal(SumRows(np.ones((3, 12), np.float32)), np.full(12, 3))
    assert "llvm.masked.store" not in sum_rows.llvm_ir


def test_an_array_that_is_loaded_again_is_not_masked():
    @ortlab.op(domain="test.short_loops")
    def SquareShares(x: Float[..., "n"]) -> Float[..., "n"]: ...

    @SquareShares.kernel
    def compute_shares(x, out):
        total = 0.0
        for i in range(len(x)):
            out[i] = x[i] * x[i]
            total += out[i]
        for i in range(len(x)):
            out[i] /= total

    np.testing.assert_array_equal(SquareShares(np.ones((3, 4), np.float32)), np.full((3, 4), 0.25))
    assert "llvm.masked.store" not in compute_shares.llvm_ir


def test_float16_conversion_is_exact_at_every_length():
    @ortlab.op(domain="test.short_loops")
    def Scale(x: Float[...]) -> Float[...]: ...

    @Scale.kernel
    def scale(x):
        return x * 0.75

    values = np.random.default_rng(0).permutation(1 << 16).astype(np.uint16).view(np.float16)
    for length in (*range(1, 70), len(values)):
        x = values[:length]
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(Scale(x), (x.astype(np.float32) * 0.75).astype(x.dtype))
