"""The determinant, as a sign and a logarithm."""

import numpy as np

import ortlab
from ortlab import Float
from ortlab.ops.linalg.arrays import copy_matrix, is_finite, replace_nonfinite
from ortlab.ops.linalg.cofactors import compute_determinant
from ortlab.ops.linalg.elimination import eliminate_columns


@ortlab.op(domain="ortlab.ops", outputs=["sign", "logabsdet"])
def Slogdet(a: Float[..., "n", "n"]) -> tuple[Float[...], Float[...]]:
    """As `torch.linalg.slogdet`. A singular matrix gives 0 and -inf."""
    finite, is_invalid = replace_nonfinite(a)
    sign, logabsdet = np.linalg.slogdet(finite)
    is_invalid = is_invalid[..., 0, 0]
    return np.where(is_invalid, 0, sign), np.where(is_invalid, np.nan, logabsdet)


@Slogdet.kernel
def gauss(a):
    determinant = compute_determinant(a)
    if determinant != 0:
        return np.sign(determinant), np.log(abs(determinant))
    if not is_finite(a):
        return 0.0, np.nan
    work = np.empty(a.shape)
    copy_matrix(work, a)
    sign, logabsdet = np.float64(eliminate_columns(work)), np.float64(0)
    if sign == 0:
        return 0.0, -np.inf
    for i in range(len(work)):
        sign *= np.sign(work[i, i])
        logabsdet += np.log(abs(work[i, i]))
    return sign, logabsdet
