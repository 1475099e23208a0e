"""A tensor's statistics, in one pass and bounded memory."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlab.verify import values as tensors
from ortlab.verify.values import Array, is_integral, is_text, iterate_chunks, to_numeric

MAX_BINS = 64
# The histogram and color scale of a larger tensor come from a sample.
MAX_UNSAMPLED_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Summary:
    """A tensor's statistics. `str()` formats them as one line.

    `low`, `high`, `mean` and `std` are of the finite values, and None if there are none. They
    describe the lengths of strings and the magnitudes of complex numbers. `indices` has the index
    of the first "nan", the first "inf", the "low" and the "high", where there is one.
    """

    dtype: str
    shape: tuple[int, ...]
    low: float | None
    high: float | None
    mean: float | None
    std: float | None
    zeros: int
    nans: int
    infinities: int
    indices: dict[str, tuple[int, ...]]

    def __str__(self) -> str:
        return f"{self.title}: {', '.join(self.statistics)}"

    @property
    def title(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def statistics(self) -> list[str]:
        size = math.prod(self.shape)
        if size == 0:
            return ["empty"]
        if self.dtype == "string":
            return [f"{self.low} to {self.high} characters", f"{self.zeros:,} empty"]
        if self.dtype == "bool":
            return [f"{size - self.zeros:,} true", f"{self.zeros:,} false"]
        counts = [f"{self.zeros:,} zero", f"{self.nans:,} NaN", f"{self.infinities:,} infinite"]
        if self.low is None or self.high is None or self.mean is None or self.std is None:
            return counts
        prefix = "magnitude " if self.dtype.startswith("complex") else ""
        if self.low == self.high:
            return [f"{prefix}value {format_significant(self.low, abs(self.low) / 10)}", *counts]
        spread = self.high / 4 - self.low / 4
        low, high = format_significant(self.low, spread), format_significant(self.high, spread)
        mean = 0.0 if abs(self.mean) < self.std / 1000 else self.mean
        mean_text = format_significant(mean, self.std)
        std_text = format_significant(self.std, self.std)
        return [f"{prefix}{low} to {high}", f"mean {mean_text}", f"std {std_text}", *counts]


def summarize_tensor(array: Array) -> Summary:
    """The statistics of an array of any element type, shape and layout."""
    zeros = nans = infinities = count = 0
    mean = std = 0.0
    low = high = None
    offsets: dict[str, int] = {}
    for offset, chunk in iterate_chunks(array):
        values = finite = to_numeric(chunk)
        zeros += int(np.count_nonzero(values == 0))
        minimum, maximum = values.min().item(), values.max().item()
        if not (math.isfinite(minimum) and math.isfinite(maximum)):
            is_nan, is_inf = np.isnan(values), np.isinf(values)
            nans += int(np.count_nonzero(is_nan))
            infinities += int(np.count_nonzero(is_inf))
            for name, mask in (("nan", is_nan), ("inf", is_inf)):
                if mask.any():
                    offsets.setdefault(name, offset + int(mask.argmax()))
            finite = values[~(is_nan | is_inf)]
            if not finite.size:
                continue
            minimum, maximum = finite.min().item(), finite.max().item()
        if low is None or minimum < low:
            low, offsets["low"] = minimum, offset + int((values == minimum).argmax())
        if high is None or maximum > high:
            high, offsets["high"] = maximum, offset + int((values == maximum).argmax())
        chunk_mean, chunk_std = _compute_moments(finite, minimum, maximum)
        count += finite.size
        weight = finite.size / count
        old_root, new_root = math.sqrt(1 - weight), math.sqrt(weight)
        between = old_root * new_root * chunk_mean - old_root * new_root * mean
        std = math.hypot(old_root * std, new_root * chunk_std, between)
        mean = (1 - weight) * mean + weight * chunk_mean
    indices = {name: tensors.unravel_offset(i, array.shape) for name, i in offsets.items()}
    moments: tuple[float | None, float | None] = (mean, std) if count else (None, None)
    dtype, counts = tensors.get_type_name(array), (zeros, nans, infinities)
    return Summary(dtype, array.shape, low, high, *moments, *counts, indices)


def compute_histogram(array: Array, summary: Summary) -> dict[str, Any] | None:
    """The histogram of the finite values, and `bulk`: the magnitude that 99% of them are within.

    Distant outliers would put all other values in one bin, so they go in end bins marked `open`.
    """
    if summary.low is None or summary.high is None:
        return None
    is_sampled = array.size > MAX_UNSAMPLED_ELEMENTS
    if is_sampled:  # Random, since a fixed stride can alias with an axis and hit one column.
        rng = np.random.default_rng(0)
        offsets = np.sort(rng.integers(array.size, size=MAX_UNSAMPLED_ELEMENTS // 4))
        array = array[np.unravel_index(offsets, array.shape)]
    values = to_numeric(array).astype(np.float64).reshape(-1)
    values = values[np.isfinite(values)]
    limits = float(summary.low), float(summary.high)
    if is_sampled:
        values = np.append(values, limits)
    low, high = _trim_outliers(values, *limits)
    is_open = low > limits[0], high < limits[1]
    is_integer = is_integral(array) or is_text(array)
    bins = MAX_BINS
    if is_integer:  # The same number of integers in every bin, and `high` just past the last.
        span = int(high) - int(low) + 1
        width = -(-span // MAX_BINS)
        bins = -(-span // width)
        high = low + bins * width
    half_span = high / 2 - low / 2  # Halved, since the span itself can overflow.
    halves = np.clip(values + is_integer / 2, low, high) / 2 - low / 2
    positions = halves / half_span * bins if half_span else np.full_like(values, bins / 2)
    counts = np.bincount(np.minimum(positions.astype(np.intp), bins - 1), minlength=bins)
    magnitudes = np.abs(values[values != 0])
    return {
        "counts": counts.tolist(),
        "low": low,
        "high": high,
        "open": is_open,
        "isInteger": is_integer,
        "sampled": is_sampled,
        "bulk": float(np.quantile(magnitudes, 0.99, method="lower")) if magnitudes.size else 1.0,
    }


def _trim_outliers(values: Array, low: float, high: float) -> tuple[float, float]:
    """Narrow `low` and `high` where they lie far outside the central 99% of `values`."""
    lower, upper = np.quantile(values, [0.005, 0.995], method="nearest").tolist()
    spread = upper - lower
    if not spread:
        return low, high
    low = lower - spread if lower - low > 4 * spread else low
    return low, upper + spread if high - upper > 4 * spread else high


def _compute_moments(values: Array, minimum: float, maximum: float) -> tuple[float, float]:
    """Mean and standard deviation of finite values that lie between `minimum` and `maximum`."""
    if minimum == maximum:
        return float(minimum), 0.0
    scale = max(-minimum, maximum)
    # float32 arithmetic is twice as fast, and accurate enough where squares stay in its range.
    if values.dtype == np.float32 and 1e-10 < scale < 1e15:
        scale = 1.0
    else:
        values = values.astype(np.float64) / float(scale)
    mean_estimate = values[:: max(1, values.size // 256)].mean()
    centered = values - mean_estimate
    shift = float(np.einsum("i->", centered)) / values.size
    variance = float(np.einsum("i,i", centered, centered)) / values.size - shift * shift
    return (float(mean_estimate) + shift) * scale, math.sqrt(max(variance, 0.0)) * scale


def format_significant(value: float, spread: float) -> str:
    """Omit digits far below `spread`: they are rounding noise, which differs between CPUs."""
    if isinstance(value, int):
        return str(value)
    if not value or not spread:
        return f"{value + 0.0:.4g}"
    power = math.floor(math.log10(abs(value)))
    # Below 1e6, all integer digits are more readable than an exponent.
    integer_digits = len(f"{abs(value):.0f}") if 0 <= power < 6 else 0
    digits = max(3 + power - math.floor(math.log10(spread)), integer_digits, 2)
    return f"{value:.{min(digits, 17)}g}"
