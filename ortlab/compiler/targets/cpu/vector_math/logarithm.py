"""log, and pow, which is built on it."""

import functools
import math
from fractions import Fraction

from ortlab.compiler.targets.cpu.vector_math import constants
from ortlab.compiler.targets.cpu.vector_math.constants import LN2, evaluate_fit, split_ln2
from ortlab.compiler.targets.cpu.vector_math.exponential import emit_exp_of_sum
from ortlab.compiler.targets.cpu.vector_math.vector_builder import Branch, VectorValue

_EXPONENT_OFFSET = 64  # Keeps the exponents of subnormals positive.


def _has_special_lane(*values: VectorValue) -> Branch:
    """Test whether any lane is not positive and normal, by one biased signed comparison."""
    vector_type = values[0].type
    min_normal, sign = 1 << vector_type.mantissa_bits, 1 << vector_type.width - 1
    shifted = (value.bits + (sign - min_normal) for value in values)
    largest = functools.reduce(lambda a, b: a.call_intrinsic("smax", b), shifted)
    return largest.has_lane_above(vector_type.encode_float(math.inf) - 1 - min_normal - sign)


def _normalize_subnormals(x: VectorValue, special: Branch) -> VectorValue:
    """The bits of x, with subnormals given a leading one and a negative exponent field."""
    shift, min_normal = x.type.mantissa_bits, 2.0 ** (1 - x.type.bias)

    def normalize_lanes() -> VectorValue:
        return x.bits.replace_where(x < min_normal, (x * 2.0**shift).bits - (shift << shift))

    return special.merge_paths(x.bits, normalize_lanes)


def _split_exponent(bits: VectorValue) -> tuple[VectorValue, VectorValue]:
    """Return k and m such that the float `bits` is 2^k m, with m in [sqrt(1/2), sqrt(2))."""
    encode_float, shift = bits.type.encode_float, bits.type.mantissa_bits
    root = encode_float(math.sqrt(0.5))
    shifted = bits + (encode_float(2.0**_EXPONENT_OFFSET) - root)
    biased = ((shifted >> shift) | encode_float(2.0**shift)).as_float
    k = biased - (2.0**shift + bits.type.bias + _EXPONENT_OFFSET)
    return k, ((shifted & (1 << shift) - 1) + root).as_float


def _emit_log1p_series(f: VectorValue) -> VectorValue:
    """2 atanh(s) for s = f / (2 + f). Writing 2 s as f - s f keeps the first term exact."""
    s = f / (f + 2.0)
    z = s * s
    return s.multiply_add(z.multiply_add(evaluate_fit("log", z), -f), f)


def _fix_log_special_cases(x: VectorValue, result: VectorValue) -> VectorValue:
    result = result.replace_where(x.is_equal(math.inf), x).replace_where(x.is_equal(0.0), -math.inf)
    return result.replace_where(~(x >= 0.0), math.nan)


def log(x: VectorValue) -> VectorValue:
    special = _has_special_lane(x)
    k, m = _split_exponent(_normalize_subnormals(x, special))
    result = k.multiply_add(float(LN2), _emit_log1p_series(m - 1.0))
    return special.merge_paths(result, lambda: _fix_log_special_cases(x, result))


def log2(x: VectorValue) -> VectorValue:
    special = _has_special_lane(x)
    k, m = _split_exponent(_normalize_subnormals(x, special))
    result = _emit_log1p_series(m - 1.0).multiply_add(float(1 / LN2), k)
    return special.merge_paths(result, lambda: _fix_log_special_cases(x, result))


def log1p(x: VectorValue) -> VectorValue:
    rounded = x + 1.0
    k, m = _split_exponent(rounded.bits)
    # m - 1 has the rounding error of x + 1, so it is recomputed from x and 2^-k.
    scale = (m.bits - rounded.bits + x.type.encode_float(1.0)).as_float
    f = x.multiply_add(scale, scale - 1.0).replace_where(k > _EXPONENT_OFFSET, m - 1.0)
    result = k.multiply_add(float(LN2), _emit_log1p_series(f)).call_intrinsic("copysign", x)
    special = _has_special_lane(rounded)
    return special.merge_paths(result, lambda: _fix_log_special_cases(rounded, result))


def _multiply_with_error(a: VectorValue, b: VectorValue) -> tuple[VectorValue, VectorValue]:
    """Return a * b and its rounding error (TwoProduct)."""
    rounded = a * b
    if a.type.has_fma:
        return rounded, a.multiply_add(b, -rounded)
    upper = -1 << a.type.mantissa_bits // 2 + 1
    a1, b1 = (a.bits & upper).as_float, (b.bits & upper).as_float
    a2, b2 = a - a1, b - b1
    return rounded, a1 * b1 - rounded + a1 * b2 + a2 * b1 + a2 * b2


def _add_with_error(larger: VectorValue, smaller: VectorValue) -> tuple[VectorValue, VectorValue]:
    """Return larger + smaller and its rounding error (Fast2Sum)."""
    rounded = larger + smaller
    return rounded, larger - rounded + smaller


def _emit_extended_log(bits: VectorValue) -> tuple[VectorValue, VectorValue]:
    """Return the logarithm as a sum of two floats, since pow needs ten extra bits."""
    k, m = _split_exponent(bits)
    f = m - 1.0
    divisor, divisor_tail = _add_with_error(f.coerce_operand(2.0), f)
    inverse = f.coerce_operand(1.0) / divisor
    s = f * inverse
    product, product_tail = _multiply_with_error(s, divisor)
    s_tail = s.multiply_add(-divisor_tail, f - product - product_tail) * inverse

    # 2 atanh(s) = 2 s + s^3 (2/3 + z p(z)), and its slope is 2 / (1 - z).
    z, z_tail = _multiply_with_error(s, s)
    cube, cube_tail = _multiply_with_error(s, z)
    thirds, thirds_tail = constants.split_constant(Fraction(2, 3), 2, bits.type.mantissa_bits + 1)
    series = z.multiply_add(evaluate_fit("pow", z), thirds_tail)
    factor, factor_tail = _add_with_error(z.coerce_operand(thirds), series)
    term, tail = _multiply_with_error(cube, factor)
    tail = cube.multiply_add(factor_tail, tail)
    tail = s.multiply_add(z_tail, cube_tail).multiply_add(factor, tail)
    tail = s_tail.multiply_add(z.evaluate_polynomial([2.0, 2.0, 2.0]), tail)

    high, low = split_ln2(bits.type)
    head, first = _add_with_error(k * high, s + s)
    head, second = _add_with_error(head, term)
    return _add_with_error(head, k.multiply_add(low, tail + first + second))


def _is_integer(magnitude: VectorValue) -> VectorValue:
    limit = 2.0**magnitude.type.mantissa_bits
    return (magnitude >= limit) | (magnitude + limit - limit).is_equal(magnitude)


def pow_(x: VectorValue, y: VectorValue) -> VectorValue:
    base, magnitude = abs(x), abs(y)
    special = _has_special_lane(x, magnitude)
    head, tail = _emit_extended_log(_normalize_subnormals(base, special))
    exponent, exponent_tail = _multiply_with_error(y, head)
    result = emit_exp_of_sum(exponent, y.multiply_add(tail, exponent_tail))

    def fix_special_cases() -> VectorValue:
        is_singular = base.is_equal(0.0) | base.is_equal(math.inf)
        is_integer = _is_integer(magnitude)
        limit = x.coerce_operand(math.inf).replace_where((base > 1.0) ^ (y > 0.0), 0.0)
        value = result.replace_where(is_singular | magnitude.is_equal(math.inf), limit)
        value = value.replace_where(base.is_equal(1.0), 1.0)
        is_odd = is_integer & ~_is_integer(magnitude * 0.5)
        value = value.replace_where(is_odd, value.call_intrinsic("copysign", x))
        is_invalid = ~x.is_equal(x) | ~y.is_equal(y) | ((x < 0.0) & ~is_singular & ~is_integer)
        value = value.replace_where(is_invalid, math.nan)
        return value.replace_where(y.is_equal(0.0) | x.is_equal(1.0), 1.0)

    return special.merge_paths(result, fix_special_cases)
