"""The QR factorization."""

import numpy as np

import ortlab
from ortlab import Float
from ortlab.ops.linalg.arrays import copy_matrix, replace_nonfinite
from ortlab.ops.linalg.reflections import factorize_rows, rescale_matrix

INNER_SIZE = "min(m, max(n, complete * m))"


@ortlab.op(domain="ortlab.ops", outputs=["q", "r"])
def Qr(
    a: Float[..., "m", "n"], *, complete: int = 0
) -> tuple[Float[..., "m", INNER_SIZE], Float[..., INNER_SIZE, "n"]]:
    """As `torch.linalg.qr`, whose `mode="complete"` is `complete=1`."""
    finite, is_invalid = replace_nonfinite(a)
    q, r = np.linalg.qr(finite, "complete" if complete > 0 else "reduced")
    return np.where(is_invalid, np.nan, q), np.triu(np.where(is_invalid, np.nan, r))


@Qr.kernel
def householder(a, q, r, *, m, n):
    work = np.empty((n, m))
    copy_matrix(work, a.T)
    scale = rescale_matrix(work)
    copy_matrix(q, factorize_rows(work, len(r)).T)
    if np.isnan(scale):
        q.fill(np.nan)
    for i in range(len(r)):
        for j in range(i, n):
            r[i, j] = work[j, i] * scale
