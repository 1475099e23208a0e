"""High-precision constants and polynomial coefficients."""

import json
import math
from fractions import Fraction
from pathlib import Path

from ortlab.compiler.targets.cpu.vector_math.vector_builder import VectorType, VectorValue

_COEFFICIENTS = json.loads(Path(__file__).with_name("coefficients.json").read_text())
_PRECISION_BITS = 1400  # Enough to reduce the largest float64 by pi.


def _sum_arctangent_series(inverse: int, sign: int) -> Fraction:
    """The Taylor series of atan(1 / inverse) if `sign` is -1, and of atanh if it is 1."""
    total, power, denominator = 0, (1 << _PRECISION_BITS) // inverse, 1
    while abs(power) > 1:
        total += power // denominator
        power, denominator = sign * power // inverse**2, denominator + 2
    return Fraction(total, 1 << _PRECISION_BITS)


PI = 16 * _sum_arctangent_series(5, -1) - 4 * _sum_arctangent_series(239, -1)
LN2 = 2 * _sum_arctangent_series(3, 1)


def get_coefficients(name: str, vector_type: VectorType) -> list[float]:
    """Return the polynomial of `fit.PROBLEMS[name]`, in ascending order of degree."""
    return _COEFFICIENTS[f"{name}{vector_type.width}"]


def evaluate_fit(name: str, x: VectorValue) -> VectorValue:
    return x.evaluate_polynomial(get_coefficients(name, x.type))


def split_constant(number: Fraction, count: int, bits: int) -> list[float]:
    """Split `number` into `count` positive floats. All but the last have at most `bits` bits."""
    if count == 1:
        return [float(number)]
    unit = Fraction(2) ** (math.frexp(number)[1] - bits)
    head = number // unit * unit
    return [float(head), *split_constant(number - head, count - 1, bits)]


def split_ln2(vector_type: VectorType) -> list[float]:
    """Split ln(2), so that the product of the first part and any exponent is exact."""
    return split_constant(LN2, 2, vector_type.mantissa_bits - vector_type.bias.bit_length())
