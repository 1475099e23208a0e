"""The tensor comparator.

Every comparison divides an element's error by `absolute + relative * |expected|`. `find_mismatch`
derives both terms from the dtypes and rejects a ratio above 1. `compute_distance` takes the mean
magnitude and 1, and leaves the threshold to its caller.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ortlab.errors import OrtlabError
from ortlab.schema.element_types import get_element_type
from ortlab.verify.values import CHUNK_SIZE, Array, is_integral, is_text, to_numeric, unravel_offset

# Mask and padding values have at least this magnitude, and are unrelated to the data's scale.
_MIN_MASK_MAGNITUDE = 1e4
_RELATIVE_TOLERANCES = {np.float32: 2e-5, np.float64: 1e-8}
_ROUNDING_ERROR_COUNT = 16


class Distance(NamedTuple):
    """The largest errors between two tensors, and the index of the largest relative one.

    `relative` divides each error by the element's magnitude plus the tensor's mean magnitude, so
    it stays meaningful near zero. Both errors are infinite where only one side is finite.
    """

    absolute: float
    relative: float
    worst: tuple[int, ...] | None


class Mismatch(NamedTuple):
    """The index of the worst element outside the tolerance, and the number of such elements."""

    worst: tuple[int, ...]
    element_count: int


def compute_difference(a: Array, b: Array) -> Array:
    """Return `b - a`, with 0 for equal elements (NaN equals NaN) and 1 for unequal strings."""
    if a.shape != b.shape or is_text(a) != is_text(b):
        raise OrtlabError(
            f"cannot subtract {a.dtype}{list(a.shape)} from {b.dtype}{list(b.shape)}: "
            "the shapes must be equal, and both or neither must be text"
        )
    if is_text(a):
        return np.asarray(a != b, np.int8)
    if "c" not in (a.dtype.kind, b.dtype.kind):
        a, b = to_numeric(a), to_numeric(b)
    with np.errstate(all="ignore"):
        if is_integral(a) and is_integral(b):  # Wraparound is exact where float64 would round.
            wrapped = b.astype("u8") - a.astype("u8")
            return np.where(b >= a, 1.0 * wrapped, -1.0 * -wrapped)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, b - a)


def compute_distance(expected: Any, actual: Any) -> Distance:
    """Compare two ONNX values: tensors, sequences, maps or absent optionals."""
    match expected, actual:
        case np.ndarray(), np.ndarray() if expected.shape == actual.shape:
            if is_text(expected) == is_text(actual):
                return _compute_tensor_distance(expected, actual)
        case list(), list() if len(expected) == len(actual):
            distances = map(compute_distance, expected, actual)
            return max(distances, key=lambda item: item.relative, default=Distance(0, 0, None))
        case dict(), dict() if list(expected) == list(actual):
            return compute_distance(np.array([*expected.values()]), np.array([*actual.values()]))
        case None, None:
            return Distance(0, 0, None)
    return Distance(math.inf, math.inf, None)


def find_mismatch(
    expected: Array, actual: Array, inputs: Sequence[Array | None], *, loose_nan: bool = False
) -> Mismatch | None:
    """Compare two outputs of an op, within the rounding error that its `inputs` allow.

    With `loose_nan`, an infinity matches an expected NaN, since formulas differ on inf - inf.
    """
    if np.array_equal(expected, actual):
        return None
    tolerances = 0.0, 0.0
    if _is_float(expected):
        tolerances = _compute_tolerances(expected, inputs)
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        if loose_nan:
            actual[np.isnan(expected) & np.isinf(actual)] = np.nan
    _, ratios = _compute_errors(expected, actual, *tolerances)
    count = int((ratios > 1).sum())
    return Mismatch(unravel_offset(int(ratios.argmax()), ratios.shape), count) if count else None


def _compute_errors(
    expected: Array, actual: Array, absolute: float, relative: float
) -> tuple[Array, Array]:
    """Return each element's error, and its ratio to `absolute + relative * |expected|`."""
    errors = np.abs(compute_difference(expected, actual)).astype(np.float64)
    errors = np.where(np.isnan(errors), np.inf, errors)
    magnitudes = np.nan_to_num(np.abs(to_numeric(expected).astype(np.float64)), posinf=0)
    with np.errstate(all="ignore"):
        return errors, np.where(errors == 0, 0, errors / (absolute + relative * magnitudes))


def _compute_tensor_distance(expected: Array, actual: Array) -> Distance:
    absolute = relative = 0.0
    shape, worst, scale = expected.shape, None, None
    expected, actual = expected.reshape(-1), actual.reshape(-1)
    for offset in range(0, expected.size, CHUNK_SIZE):
        chunk = slice(offset, offset + CHUNK_SIZE)
        if np.array_equal(expected[chunk], actual[chunk]):
            continue
        if scale is None:
            scale = _compute_mean_magnitude(expected, actual)
        errors, ratios = _compute_errors(expected[chunk], actual[chunk], scale, 1.0)
        absolute = max(absolute, float(errors.max()))
        if ratios.max() > relative:
            relative = float(ratios.max())
            worst = unravel_offset(offset + int(ratios.argmax()), shape)
    return Distance(absolute, relative, worst)


def _compute_mean_magnitude(expected: Array, actual: Array) -> float:
    """Exclude masks, and padding: large positive values on which both flat tensors agree."""
    total, count = 0.0, 0
    for offset in range(0, expected.size, CHUNK_SIZE):
        chunk = slice(offset, offset + CHUNK_SIZE)
        values = to_numeric(expected[chunk]).astype(np.float64)
        is_padding = (values >= _MIN_MASK_MAGNITUDE) & (expected[chunk] == actual[chunk])
        values = values[(values > -_MIN_MASK_MAGNITUDE) & (values < np.inf) & ~is_padding]
        total += float(np.abs(values / expected.size).sum())
        count += values.size
    return total * (expected.size / count) if count else 0.0


def _compute_tolerances(expected: Array, inputs: Sequence[Array | None]) -> tuple[float, float]:
    """Return the absolute and relative tolerance of a floating-point output."""
    floats = [array for array in inputs if array is not None and _is_float(array)]
    # An output is no more accurate than the narrowest type in its computation.
    is_double = all(array.itemsize >= 8 for array in (expected, *floats))
    compute_type: Any = np.float64 if is_double else np.float32
    limits = ml_dtypes.finfo(expected.dtype)
    relative = max(_RELATIVE_TOLERANCES[compute_type], 2 * float(limits.eps))
    # Cancellation leaves an error proportional to the terms, not to their sum.
    term_count = max((max(array.shape, default=1) for array in floats), default=1)
    input_scale = min(1.0, max(map(_get_max_magnitude, floats), default=0))
    scale = max(_get_max_magnitude(expected), input_scale)
    epsilon = float(np.finfo(compute_type).eps)
    absolute = _ROUNDING_ERROR_COUNT * epsilon * math.sqrt(term_count) * scale
    return max(absolute, float(limits.smallest_subnormal)), relative


def _get_max_magnitude(array: Array) -> float:
    magnitudes = np.abs(array.astype(np.float64))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def _is_float(array: Array) -> bool:
    return getattr(get_element_type(array.dtype), "kind", None) == "float"
