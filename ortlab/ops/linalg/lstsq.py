"""Linear least squares."""

import numpy as np

import ortlab
from ortlab import Float
from ortlab.ops.linalg.arrays import copy_vector
from ortlab.ops.linalg.pseudo_inversion import compute_pseudo_inverse, compute_reference


@ortlab.op(domain="ortlab.ops")
def Lstsq(
    a: Float[..., "m", "n"], b: Float[..., "m", "k"], *, rcond: float = -1.0
) -> Float[..., "n", "k"]:
    """The minimum-norm `solution` of `torch.linalg.lstsq`. A negative `rcond` is its default."""
    return compute_reference(a, 0.0, rcond) @ b


@Lstsq.kernel
def qr_or_jacobi(a, b, out, *, m, n, k, rcond):
    wide, row = compute_pseudo_inverse(a, 0.0, rcond), np.empty(k)
    for i in range(n):
        row.fill(0)
        for index in range(m):
            factor = wide[index, i] if m < n else wide[i, index]
            for j in range(k):
                row[j] += factor * b[index, j]
        copy_vector(out[i], row, 1.0)
