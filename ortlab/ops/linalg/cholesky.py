"""The Cholesky factorization."""

import numpy as np

import ortlab
from ortlab import Float
from ortlab.ops.linalg.arrays import copy_matrix
from ortlab.ops.linalg.elimination import subtract_rows


@ortlab.op(domain="ortlab.ops")
def Cholesky(a: Float[..., "n", "n"], *, upper: bool = False) -> Float[..., "n", "n"]:
    """As `torch.linalg.cholesky`. It reads one triangle, and `a` must be positive definite."""
    factor = np.linalg.cholesky(a, upper=upper)
    if np.isnan(factor).any():
        raise ValueError("the matrix `a` is not positive definite")
    return factor


@Cholesky.kernel
def rows(a, out, *, n, upper):
    factor, row = np.empty((n, n)), np.empty(n)  # `factor` is upper triangular.
    for i in range(n):
        for j in range(n):
            row[j] = a[i, j] if upper else a[j, i]
        subtract_rows(row, factor[:, i], factor, 0, i)
        if not row[i] > 0:
            raise ValueError("the matrix `a` is not positive definite")
        root = np.sqrt(row[i])
        scale = 1 / root
        for j in range(n):
            factor[i, j] = row[j] * scale if j > i else 0.0
        factor[i, i] = root
    if upper:
        copy_matrix(out, factor)
    else:
        copy_matrix(out, factor.T)
