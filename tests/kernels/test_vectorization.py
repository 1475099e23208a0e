"""`kernel.vectorised` describes the loops that hold the work, and not any loop."""

import math

import numpy as np
import pytest

import ortlab
from ortlab import Float32


def multiply_by_columns(a, b, out):
    """Only the initialization vectorizes: each term depends on the previous one."""
    for i in range(len(a)):
        for j in range(len(a)):
            out[i, j] = a[i, j] + 1
        for j in range(len(a)):
            total = out[i, j]
            for k in range(len(a)):
                total = total * a[i, k] + b[k, j]
            out[i, j] = total


def multiply_by_rows(a, b, out):
    """Only the recurrence over the first column is scalar."""
    for i in range(len(a)):
        for k in range(len(a)):
            for j in range(len(a)):
                out[i, j] += a[i, k] * b[k, j]
    for i in range(1, len(a)):
        out[i, 0] += out[i - 1, 0] * a[i, 0]


def filter_after_exp(a, b, out):
    for i in range(len(a)):
        for j in range(len(a)):
            out[i, j] = math.exp(a[i, j])
        for j in range(1, len(a)):
            out[i, j] += out[i, j - 1] * b[i, j]


def filter_after_sum(a, b, out):
    """The compiler nests the sum in a loop over blocks, which must not outweigh the filter."""
    for i in range(len(a)):
        out[i, 0] = a[i].sum()
        for j in range(1, len(a)):
            out[i, j] += out[i, j - 1] * b[i, j]


def multiply_matrices(a, b, out):
    out[:] = a @ b.T


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (multiply_by_rows, True),
        (multiply_matrices, True),
        (multiply_by_columns, False),
        (filter_after_exp, False),
        (filter_after_sum, False),
    ],
)
def test_only_the_deepest_loops_count(function, expected):
    @ortlab.op(name=f"Vectorization_{function.__name__}")
    def op(a: Float32["n", "n"], b: Float32["n", "n"]) -> Float32["n", "n"]: ...

    kernel = op.kernel(function)
    op(np.ones((3, 3), np.float32), np.ones((3, 3), np.float32))
    assert expected or " x float>" in kernel.llvm_ir
    assert kernel.vectorised is expected
