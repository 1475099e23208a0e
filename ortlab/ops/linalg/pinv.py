"""The Moore-Penrose pseudo-inverse."""

import ortlab
from ortlab import Float
from ortlab.ops.linalg.arrays import copy_matrix
from ortlab.ops.linalg.pseudo_inversion import compute_pseudo_inverse, compute_reference


@ortlab.op(domain="ortlab.ops")
def Pinv(a: Float[..., "m", "n"], *, atol: float = 0.0, rtol: float = -1.0) -> Float[..., "n", "m"]:
    """As `torch.linalg.pinv`. A negative `rtol` selects PyTorch's default."""
    return compute_reference(a, atol, rtol)


@Pinv.kernel
def qr_or_jacobi(a, out, *, m, n, atol, rtol):
    wide = compute_pseudo_inverse(a, atol, rtol)
    if m < n:
        copy_matrix(out, wide.T)
    else:
        copy_matrix(out, wide)
