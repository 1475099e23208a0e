"""Square linear systems."""

import numpy as np

import ortlab
from ortlab import Float
from ortlab.ops.linalg.arrays import copy_matrix, is_finite, replace_nonfinite
from ortlab.ops.linalg.cofactors import compute_cofactors, compute_determinant
from ortlab.ops.linalg.elimination import eliminate_columns, substitute_rows


@ortlab.op(domain="ortlab.ops")
def Solve(a: Float[..., "n", "n"], b: Float[..., "n", "k"]) -> Float[..., "n", "k"]:
    """The solution of `a @ x = b`, as `torch.linalg.solve`. A singular matrix is an error."""
    finite, is_invalid = replace_nonfinite(a)
    is_invalid = is_invalid | ~np.isfinite(b).all(-2, keepdims=True)
    return np.where(is_invalid, np.nan, np.linalg.solve(finite, b))


@Solve.kernel
def gauss(a, b, out, *, n, k):
    determinant = compute_determinant(a)
    if determinant != 0 and is_finite(b):
        (u, v, w), reciprocal = compute_cofactors(a), 1 / determinant
        for i in range(3):
            for j in range(k):
                out[i, j] = (u[i] * b[0, j] + v[i] * b[1, j] + w[i] * b[2, j]) * reciprocal
        return
    if not is_finite(a):
        out.fill(np.nan)
        return
    work, x = np.empty((n, n + k)), np.empty((n, k))
    copy_matrix(work[:, :n], a)
    copy_matrix(work[:, n:], b)
    if eliminate_columns(work) == 0:
        raise ValueError("the matrix `a` is singular")
    copy_matrix(x, work[:, n:])
    substitute_rows(work, x, True, False)
    copy_matrix(out, x)
    if not is_finite(b):
        for i in range(n):
            for j in range(k):
                if not np.isfinite(b[i, j]):
                    out[:, j].fill(np.nan)
