"""The cumulative product."""

import numpy as np

import ortlab
from ortlab import Float


@ortlab.op(domain="ortlab.ops")
def CumProd(x: Float[..., "n"]) -> Float[..., "n"]:
    """The running product along the last axis, as `torch.cumprod`. It accumulates in float64."""
    return np.cumprod(x, axis=-1, dtype=np.float64)


@CumProd.kernel
def scan(x, out):
    product = np.float64(1)
    for i in range(len(x)):
        product *= x[i]
        out[i] = product
