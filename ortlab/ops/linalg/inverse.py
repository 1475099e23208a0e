"""The matrix inverse."""

import numpy as np

import ortlab
from ortlab import Float
from ortlab.ops.linalg.arrays import copy_matrix, is_finite, replace_nonfinite
from ortlab.ops.linalg.cofactors import compute_cofactors, compute_determinant
from ortlab.ops.linalg.elimination import find_pivot


@ortlab.op(domain="ortlab.ops")
def Inverse(a: Float[..., "n", "n"]) -> Float[..., "n", "n"]:
    """The inverse, as `torch.linalg.inv`. A singular matrix is an error."""
    finite, is_invalid = replace_nonfinite(a)
    return np.where(is_invalid, np.nan, np.linalg.inv(finite))


@Inverse.kernel
def gauss_jordan(a, out, *, n):
    determinant = compute_determinant(a)
    if determinant != 0:
        (u, v, w), reciprocal = compute_cofactors(a), 1 / determinant
        for i in range(3):
            out[i, 0], out[i, 1], out[i, 2] = (
                u[i] * reciprocal,
                v[i] * reciprocal,
                w[i] * reciprocal,
            )
        return
    if not is_finite(a):
        out.fill(np.nan)
        return
    work, row, order = np.empty((n, n)), np.empty(n), np.arange(n)
    copy_matrix(work, a)
    for column in range(n):  # This column of the inverse overwrites the one that is eliminated.
        pivot = find_pivot(work, column)
        divisor = work[pivot, column]
        if divisor == 0:
            raise ValueError("the matrix `a` is singular")
        order[column], order[pivot] = order[pivot], order[column]
        for j in range(n):
            row[j], work[pivot, j] = work[pivot, j], work[column, j]
        for i in range(n):
            factor = work[i, column] / divisor
            for j in range(n):
                work[i, j] -= factor * row[j]
            work[i, column] = -factor
        scale = 1 / divisor
        for j in range(n):
            work[column, j] = row[j] * scale
        work[column, column] = scale
    for i in range(n):
        for j in range(n):
            out[i, order[j]] = work[i, j]
