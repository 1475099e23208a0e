"""exp, and the saturating functions tanh and erf."""

from ortlab.compiler.targets.cpu.vector_math import avx512, constants
from ortlab.compiler.targets.cpu.vector_math.constants import LN2, evaluate_fit, split_ln2
from ortlab.compiler.targets.cpu.vector_math.vector_builder import Branch, VectorValue

_LOG2_E = float(1 / LN2)


def _round_product(x: VectorValue, factor: float, offset: int = 0) -> tuple[VectorValue, ...]:
    """Return round(x * factor) as a float, and that integer plus `offset` in the low bits."""
    shifted = x.multiply_add(factor, x.type.rounding_bias + offset)
    return shifted - (x.type.rounding_bias + offset), shifted.bits


def _clamp_argument(x: VectorValue, octave: float) -> tuple[VectorValue, Branch]:
    """Return x clamped for scaling, and a branch taken if 2^(x / octave) may not be normal.

    At the lower bound the scale is zero, so -inf in attention masks causes no slow underflow.
    """
    bias = x.type.bias
    out_of_range = x.has_magnitude_above((bias - 2) * octave)
    limit = 2 * bias * octave
    return out_of_range.merge_paths(x, lambda: x.clamp_range(-limit, limit)), out_of_range


def _scale_by_exp2(near_one: VectorValue, n: VectorValue, out_of_range: Branch) -> VectorValue:
    mantissa = n.type.mantissa_bits

    def scale_in_two_steps() -> VectorValue:
        biased_exponent = n + 2 * n.type.bias
        half = (biased_exponent >> 1) << mantissa
        return near_one * half.as_float * ((biased_exponent << mantissa) - half).as_float

    return out_of_range.merge_paths((near_one.bits + (n << mantissa)).as_float, scale_in_two_steps)


def _reduce_argument(x: VectorValue) -> tuple[VectorValue, VectorValue]:
    """Return r and n such that x = n ln(2) + r."""
    multiple, n = _round_product(x, _LOG2_E)
    high, low = split_ln2(x.type)
    return multiple.multiply_add(-low, multiple.multiply_add(-high, x)), n


def exp(x: VectorValue) -> VectorValue:
    coefficients = [1.0, *constants.get_coefficients("exp", x.type)]
    if avx512.is_supported(x.type):
        limit = 2 * x.type.bias * float(LN2)
        r, n = _reduce_argument(x.clamp_range(-limit, limit))
        exponent = n.as_float - x.type.rounding_bias
        return avx512.scale_by_exp2(r.evaluate_polynomial(coefficients), exponent)
    x, out_of_range = _clamp_argument(x, float(LN2))
    r, n = _reduce_argument(x)
    return _scale_by_exp2(r.evaluate_polynomial(coefficients), n, out_of_range)


def exp2(x: VectorValue) -> VectorValue:
    coefficients = [1.0, *constants.get_coefficients("exp2", x.type)]
    if avx512.is_supported(x.type):
        fraction = avx512.subtract_nearest_integer(x)
        return avx512.scale_by_exp2(fraction.evaluate_polynomial(coefficients), x - fraction)
    x, out_of_range = _clamp_argument(x, 1.0)
    shifted = x + x.type.rounding_bias
    fraction = x - (shifted - x.type.rounding_bias)
    return _scale_by_exp2(fraction.evaluate_polynomial(coefficients), shifted.bits, out_of_range)


def emit_exp_of_sum(large: VectorValue, small: VectorValue) -> VectorValue:
    """Emit exp(large + small), accurately enough that pow(3, 2) is exactly 9."""
    x, out_of_range = _clamp_argument(large, float(LN2))
    tail = out_of_range.merge_paths(small, lambda: small.replace_where(~x.is_equal(large), 0.0))
    multiple, n = _round_product(x, _LOG2_E)
    high, low = split_ln2(x.type)
    head, tail = multiple.multiply_add(-high, x), multiple.multiply_add(-low, tail)
    r = head + tail
    tail = (r * r).multiply_add(evaluate_fit("expm1", r), tail)
    leading = head + 1.0
    return _scale_by_exp2(leading + ((1.0 - leading) + head + tail), n, out_of_range)


def expm1(x: VectorValue) -> VectorValue:
    r, n = _reduce_argument(x.clamp_range(-x.type.mantissa_bits, (x.type.bias + 1.25) * float(LN2)))
    small = (r * r).multiply_add(evaluate_fit("expm1", r), r)
    half = ((n + (x.type.bias - 1)) << x.type.mantissa_bits).as_float  # 2^n itself may overflow.
    result = half.multiply_add(small, half - 0.5)
    return (result + result).replace_where(abs(x) < 2.0 ** -(x.type.mantissa_bits + 2), x)


def tanh(x: VectorValue) -> VectorValue:
    """The addition formula on x = n ln(2) / 2 + r, whose first part has tanh (2^n-1) / (2^n+1)."""
    x = x.clamp_range(-x.type.mantissa_bits / 2, x.type.mantissa_bits / 2)
    multiple, biased = _round_product(x, 2 * _LOG2_E, x.type.bias)
    # One float for ln(2) suffices: its error grows with n, where tanh saturates.
    r = multiple.multiply_add(-float(LN2) / 2, x)
    small = evaluate_odd_series(r, constants.get_coefficients("tanh", x.type))
    power = (biased << x.type.mantissa_bits).as_float
    plus_one, minus_one = 1.0 + power, -(1.0 - power)  # power - 1 would lose the sign of tanh(-0).
    return plus_one.multiply_add(small, minus_one) / minus_one.multiply_add(small, plus_one)


def erf(x: VectorValue) -> VectorValue:
    """Emit w / sqrt(1 + w^2), which damps the error of w where its polynomial fit is worst."""
    limit = 4.0 if x.type.width == 32 else 6.0
    x = x.clamp_range(-limit, limit)
    w = x.multiply_add(evaluate_fit("erf", x * x), x)
    return w / w.multiply_add(w, 1.0).call_intrinsic("sqrt")


def evaluate_odd_series(r: VectorValue, terms: list[float]) -> VectorValue:
    """r + r^3 p(r^2). With p(0) negative, adding +0 to the cube keeps the sign of a zero."""
    z = r * r
    return r.multiply_add(z, 0.0).multiply_add(z.evaluate_polynomial(terms), r)
