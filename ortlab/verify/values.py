"""Reading tensors of any element type and size as numbers, in chunks."""

from collections.abc import Iterator
from typing import TypeGuard

import numpy as np

from ortlab.binding.arrays import Array as Array

# Small enough that several passes over one chunk stay in the CPU cache.
CHUNK_SIZE = 1 << 17


def is_text(array: Array) -> bool:
    return array.dtype.kind in "OSUT"


def is_integral(array: Array) -> bool:
    """Whether the elements are integers or booleans, ml_dtypes' narrow integers included."""
    return array.dtype.kind == "b" or "int" in array.dtype.name


def is_inexact_tensor(value: object) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and not is_text(value) and not is_integral(value)


def get_type_name(array: Array) -> str:
    return "string" if is_text(array) else array.dtype.name


def to_numeric(array: Array) -> Array:
    """Convert to a dtype with fast reductions: strings to lengths, complex to magnitudes."""
    if is_text(array):
        return np.vectorize(lambda item: len(format_element(item)), otypes=[np.int64])(array)
    if array.dtype.kind == "c":
        return np.abs(array)
    if array.dtype.kind in "iu" or array.dtype in (np.float32, np.float64):
        return array
    if is_integral(array):
        return array.astype(np.int8)
    return array.astype(np.float32 if array.itemsize < 4 else np.float64)


def format_element(item: object) -> str:
    """Return the shortest text that round-trips to the same value."""
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return str(item)


def iterate_chunks(array: Array) -> Iterator[tuple[int, Array]]:
    """Yield (offset, flat chunk) in row-major order, without copying the full array."""
    if array.flags.c_contiguous or array.size <= CHUNK_SIZE:
        flat = array.reshape(-1)
        for offset in range(0, flat.size, CHUNK_SIZE):
            yield offset, flat[offset : offset + CHUNK_SIZE]
        return
    row_size = array.size // len(array)
    if row_size > CHUNK_SIZE:
        for i, subarray in enumerate(array):
            for offset, chunk in iterate_chunks(subarray):
                yield i * row_size + offset, chunk
    else:
        for i in range(0, len(array), CHUNK_SIZE // row_size):
            yield i * row_size, array[i : i + CHUNK_SIZE // row_size].reshape(-1)


def unravel_offset(offset: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(offset, shape))
