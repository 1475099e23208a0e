"""The inverse of the error function."""

import math
import statistics

import numpy as np

import ortlab
from ortlab import Float

# erfinv(x) / x is smooth in w = -log(1 - x * x) below this value, and in sqrt(w) above it.
SPLIT = 6.25


def compute_erfinv(x, complement):
    """`complement` is `1 - abs(x)`, which may be more precise than `x`."""
    if not complement > 0:
        return x * math.inf if complement == 0 else math.nan
    y = -statistics.NormalDist().inv_cdf(complement / 2) / math.sqrt(2)
    if complement > 0.5:  # A Newton step restores the relative precision of a small result.
        y -= (math.erf(y) - abs(x)) * math.exp(y * y) * math.sqrt(math.pi) / 2
    return math.copysign(y, x)


def compute_ratio(w):
    x = math.sqrt(-math.expm1(-w))
    return compute_erfinv(x, math.exp(-w) / (1 + x)) / x


def fit_polynomials(degree, tail_width, dtype):
    """Return the pairs of central and tail coefficients, highest first, on the interval [-1, 1]."""
    arguments = (
        lambda t: (t + 1) * SPLIT / 2,
        lambda t: (math.sqrt(SPLIT) + (t + 1) * tail_width / 2) ** 2,
    )
    nodes, chebyshev = np.polynomial.chebyshev.chebpts1(degree + 1), np.polynomial.chebyshev
    ratios = [[compute_ratio(argument(t)) for t in nodes] for argument in arguments]
    fits = [chebyshev.cheb2poly(chebyshev.chebfit(nodes, row, degree))[::-1] for row in ratios]
    return tuple(fit.astype(dtype) for fit in fits)


# The tails reach the largest number below 1 in each type.
FLOAT32_WIDTH, FLOAT64_WIDTH = 1.5, 3.51
FLOAT32_CENTER, FLOAT32_TAIL = fit_polynomials(10, FLOAT32_WIDTH, np.float32)
FLOAT64_CENTER, FLOAT64_TAIL = fit_polynomials(28, FLOAT64_WIDTH, np.float64)


@ortlab.op(domain="ortlab.ops")
def Erfinv(x: Float[...]) -> Float[...]:
    """The inverse of the error function, as `torch.erfinv`. It is NaN outside [-1, 1]."""
    with np.errstate(invalid="ignore"):
        return np.vectorize(compute_erfinv, [np.float64])(x, 1 - np.abs(x, dtype=np.float64))


def evaluate_polynomials(x, center, tail, tail_width):
    w = -np.log((1 - x) * (1 + x))
    is_central = w < SPLIT
    t = np.where(is_central, w * (2 / SPLIT), (np.sqrt(w) - SPLIT**0.5) * (2 / tail_width)) - 1
    ratio = 0 * x
    for i in range(len(center)):
        ratio = ratio * t + np.where(is_central, center[i], tail[i])
    return x * (np.inf if abs(x) == 1 else ratio)


@Erfinv.kernel
def polynomials(x):
    if isinstance(x, np.float32):
        return evaluate_polynomials(x, FLOAT32_CENTER, FLOAT32_TAIL, FLOAT32_WIDTH)
    return evaluate_polynomials(x, FLOAT64_CENTER, FLOAT64_TAIL, FLOAT64_WIDTH)
