"""The logarithm of the gamma function."""

import math

import numpy as np

import ortlab
from ortlab import Float

# The coefficients of Stirling's series, in powers of 1 / z**2, highest first.
STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def compute_lgamma(x):
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # A pole, or a result beyond float64.
        return math.inf


@ortlab.op(domain="ortlab.ops")
def Lgamma(x: Float[...]) -> Float[...]:
    """The logarithm of the magnitude of the gamma function, as `torch.lgamma`."""
    return np.vectorize(compute_lgamma, [np.float64])(x)


@Lgamma.kernel
def stirling(x):
    if not isinstance(x, np.float32):  # The series below cancels too many digits for float64.
        return math.lgamma(x)
    value = np.float64(x)
    # Reflect a negative argument, and add 7 so that the series converges.
    y = 1 - value if x < 0 else value
    z, pair = y + 7, y * (y + 6)
    product = pair * (pair + 5) * (pair + 8) * (y + 3)  # y * (y + 1) * ... * (y + 6)
    inverse, series = 1 / z, np.float64(0)
    for coefficient in STIRLING:
        series = series * (inverse * inverse) + coefficient
    shifted = (z - 0.5) * np.log(z) - z + math.log(2 * math.pi) / 2 + series * inverse
    sine = np.sin(math.pi * abs(value - np.rint(value))) / math.pi
    result = shifted - np.log(product / sine if x < 0 else product)
    result = -result if x < 0 else result
    result = 0.0 if (x == 1) | (x == 2) else result
    return np.inf if abs(x) == np.inf else result
