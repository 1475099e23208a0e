"""A Stockham FFT of mixed radix, and Bluestein's algorithm for lengths with a large prime factor.

Complex data has the axes (part, index, lane). Each lane is a transform of its own, so every inner
loop is contiguous.
"""

import math
from typing import Any

import numpy as np

import ortlab

_MAX_RADIX = 31
_MAX_LANES = 32
_MAX_BLOCK_SIZE = 1 << 15

# In elements: the stride of the outer index, of the inner index, and along the transform. Then the
# transform's stored length, and the number of parts, which is 1 for real numbers.
Strides = tuple[int, int, int, int, int]


def count_lanes(size: int) -> int:
    return max(min(_MAX_LANES, _MAX_BLOCK_SIZE // max(size, 1)), 1)


def find_radix(size: int) -> int:
    """Return a small factor of `size`, or 0 if it has none."""
    if size % 4 == 0:
        return 4
    for radix in range(2, _MAX_RADIX + 1):
        if size % radix == 0:
            return radix
    return 0


@ortlab.subroutine
def compute_tables(size: int) -> tuple[Any, Any]:
    """Return the twiddle factors, and Bluestein's chirp, which is empty unless it is needed."""
    remainder, padded_size = size, size
    while remainder > 1 and find_radix(remainder):
        remainder //= find_radix(remainder)
    if remainder > 1:
        padded_size = 1
        while padded_size < 2 * size - 1:
            padded_size *= 2
    twiddles = np.empty((2, padded_size), np.float32)
    for i in range(padded_size):
        angle = np.float64(-2 * i) * math.pi / padded_size
        twiddles[0, i], twiddles[1, i] = math.cos(angle), math.sin(angle)
    chirp = np.empty((2, size if remainder > 1 else 0), np.float32)
    for i in range(chirp.shape[1]):
        angle = np.float64(-(i * i % (2 * size))) * math.pi / size
        chirp[0, i], chirp[1, i] = math.cos(angle), math.sin(angle)
    return twiddles, chirp


@ortlab.subroutine
def transform_lanes(data: Any, twiddles: Any) -> None:
    """Replace `data` with its forward transform."""
    size, lane_count = data.shape[1], data.shape[2]
    buffers = np.empty((2, 2, size * lane_count), np.float32)
    buffers[0] = data.reshape(2, size * lane_count)
    length, stride, current = size, 1, 0
    while length > 1:
        radix, source, target = find_radix(length), buffers[current], buffers[1 - current]
        count, width = length // radix, stride * lane_count
        for p in range(count):
            for k in range(radix):
                start = (radix * p + k) * width
                real, imaginary = target[0, start : start + width], target[1, start : start + width]
                for q in range(len(real)):
                    real[q], imaginary[q] = 0, 0
                for j in range(p, length, count):
                    index = k * j % length * stride
                    a, b = twiddles[0, index], twiddles[1, index]
                    x, y = source[0, j * width :], source[1, j * width :]
                    for q in range(len(real)):
                        real[q] += a * x[q] - b * y[q]
                        imaginary[q] += a * y[q] + b * x[q]
        length, stride, current = count, stride * radix, 1 - current
    data.reshape(2, size * lane_count)[:] = buffers[current]


def multiply_lanes(data: Any, factors: Any, sign: float) -> None:
    """Multiply index `i` by `factors[:, i]`, and then the imaginary part by `sign`."""
    for i in range(factors.shape[1]):
        a, b, x, y = factors[0, i], factors[1, i], data[0, i], data[1, i]
        for q in range(len(x)):
            x[q], y[q] = a * x[q] - b * y[q], sign * (a * y[q] + b * x[q])


def convolve_with_chirp(data: Any, twiddles: Any, chirp: Any) -> None:
    """Replace the first indices of the zero-padded `data` with their transform."""
    size = data.shape[1]
    response = np.zeros((2, size, 1), np.float32)
    for i in range(chirp.shape[1]):
        for index in (i, (size - i) % size):
            response[0, index, 0], response[1, index, 0] = chirp[0, i] / size, -chirp[1, i] / size
    transform_lanes(response, twiddles)
    multiply_lanes(data, chirp, 1.0)
    transform_lanes(data, twiddles)
    multiply_lanes(data, response.reshape(2, size), -1.0)  # Conjugates invert the transform.
    transform_lanes(data, twiddles)
    data[1] *= -1
    multiply_lanes(data, chirp, 1.0)


@ortlab.subroutine
def transform_block(
    index: int,
    x: Any,
    x_strides: Strides,
    out: Any,
    out_strides: Strides,
    counts: tuple[int, int],
    window: Any,
    tables: tuple[Any, Any],
    is_inverse: bool,
) -> None:
    """Compute block `index` of a `counts` grid of transforms, of `len(window)` points each."""
    (twiddles, chirp), size = tables, len(window)
    first = index * count_lanes(size)
    lane_count = min(count_lanes(size), counts[0] * counts[1] - first)
    data = np.zeros((2, twiddles.shape[1], lane_count), np.float32)
    is_hermitian = out_strides[4] == 1  # Then `x` is half of a spectrum.
    for lane in range(lane_count):
        outer, inner = divmod(first + lane, counts[1])
        start = outer * x_strides[0] + inner * x_strides[1]
        for part in range(x_strides[4]):
            sign = -1.0 if part and is_inverse else 1.0
            for i in range(min(size // 2 + 1 if is_hermitian else size, x_strides[3])):
                value = sign * window[i] * x[start + i * x_strides[2] + part]
                if is_hermitian and i:
                    data[part, size - i, lane] = -value if part else value
                data[part, i, lane] = value
    if chirp.shape[1]:
        convolve_with_chirp(data, twiddles, chirp)
    else:
        transform_lanes(data, twiddles)
    for lane in range(lane_count):
        outer, inner = divmod(first + lane, counts[1])
        start = outer * out_strides[0] + inner * out_strides[1]
        for part in range(out_strides[4]):
            scale = (-1 if part else 1) / size if is_inverse else 1.0
            for i in range(out_strides[3]):
                out[start + i * out_strides[2] + part] = scale * data[part, i, lane]


def transform_signals(
    ctx: Any,
    x: Any,
    x_strides: Strides,
    out: Any,
    out_strides: Strides,
    counts: tuple[int, int],
    window: Any,
    is_inverse: bool,
) -> None:
    tables, lane_count = compute_tables(len(window)), count_lanes(len(window))
    block_count = (counts[0] * counts[1] + lane_count - 1) // lane_count
    arguments = x.reshape(x.size), x_strides, out.reshape(out.size), out_strides, counts, window
    ctx.parallel_for(
        transform_block, block_count, min(block_count, 64), (*arguments, tables, is_inverse)
    )
