"""Triangular linear systems."""

import numpy as np

import ortlab
from ortlab import Float
from ortlab.ops.linalg.arrays import copy_matrix
from ortlab.ops.linalg.elimination import substitute_rows


@ortlab.op(domain="ortlab.ops")
def TriangularSolve(
    a: Float[..., "n", "n"], b: Float[..., "n", "k"], *, upper: bool, unitriangular: bool = False
) -> Float[..., "n", "k"]:
    """The solution of `a @ x = b`, as `torch.linalg.solve_triangular`. It reads one triangle."""
    n = a.shape[-1]
    x = b + np.zeros((*a.shape[:-1], 1))
    for i in reversed(range(n)) if upper else range(n):
        solved = slice(i + 1, n) if upper else slice(i)
        x[..., i, :] -= (a[..., i, solved, None] * x[..., solved, :]).sum(-2)
        if not unitriangular:
            x[..., i, :] /= a[..., i, i, None]
    return x


@TriangularSolve.kernel
def substitution(a, b, out, *, upper, unitriangular):
    x = np.empty(b.shape)
    copy_matrix(x, b)
    substitute_rows(a, x, upper, unitriangular)
    copy_matrix(out, x)
