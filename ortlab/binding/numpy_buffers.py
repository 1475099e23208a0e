"""The arrays of a NumPy kernel. ONNX Runtime cannot retain a tensor, so a kernel gets copies.

An array over ONNX Runtime's memory is never a local variable here or in a caller: a traceback keeps
its frames, and a debugger prints their variables after the memory is freed.
"""

from collections.abc import Callable
from sys import getrefcount
from typing import Any

import numpy as np
from onnx import TensorProto

from ortlab.binding.arrays import Array, create_flat_view, get_shape
from ortlab.binding.ffi import ffi
from ortlab.schema.element_types import BY_CODE, ElementType

HALF_FLOAT_TYPES = 1 << TensorProto.FLOAT16 | 1 << TensorProto.BFLOAT16

# From this size, malloc returns freed memory to the system, and each reuse costs page faults.
MIN_POOLED_BYTES = 1 << 16
MAX_POOL_BYTES = 1 << 28

_pool: dict[tuple[int, int], Array] = {}  # By input index and capacity.


def get_numpy_dtype(element: ElementType) -> np.dtype[Any]:
    return element.compute_type.dtype if HALF_FLOAT_TYPES >> element.code & 1 else element.dtype


def is_byte_addressable(element: ElementType) -> bool:
    return element.bits >= 8


def create_input_reader(tensor: Any, index: int) -> Callable[[], Array]:
    """A function that returns a read-only copy of the data at `tensor`'s present address."""
    shape, dtype = get_shape(tensor), get_numpy_dtype(BY_CODE[tensor.type])
    data, byte_count = tensor.data, tensor.size * dtype.itemsize
    if byte_count >= MIN_POOLED_BYTES:
        return lambda: np.frombuffer(_copy_to_pool(data, byte_count, index), dtype).reshape(shape)
    source = ffi.buffer(data, byte_count) if byte_count else b""
    return lambda: np.ndarray(shape, dtype, source[:])


def _copy_to_pool(data: Any, byte_count: int, index: int) -> memoryview:
    capacity = 1 << (byte_count - 1).bit_length()
    # Removed from the pool while it is examined, so that no other thread takes it too.
    entry = [_pool.pop((index, capacity), None)]
    # Any reference but the list's and the argument is from a view that is still alive.
    if entry[0] is not None and getrefcount(entry[0]) == 2:
        buffer = entry[0]
    elif capacity > MAX_POOL_BYTES:
        buffer = np.empty(byte_count, np.uint8)
    else:
        if capacity + sum(size for _, size in list(_pool)) > MAX_POOL_BYTES:
            _pool.clear()
        buffer = np.empty(capacity, np.uint8)
    ffi.memmove(buffer, data, byte_count)
    if capacity <= MAX_POOL_BYTES:
        _pool[index, capacity] = buffer
    return buffer.data[:byte_count].toreadonly()


def view_output(tensor: Any) -> Array:
    """Return a writable array over ONNX Runtime's memory. It must not reach user code."""
    shape, dtype = get_shape(tensor), get_numpy_dtype(BY_CODE[tensor.type])
    return create_flat_view(tensor.data, tensor.size, dtype, writable=True).reshape(shape)


class CachedOperands:
    """The inputs and the single output of every call with the same addresses and shapes."""

    def __init__(self, record: Any) -> None:
        inputs = record.inputs[0 : record.input_count]
        self.readers = [create_input_reader(tensor, index) for index, tensor in enumerate(inputs)]
        self.output = view_output(record.outputs[0])
        self.dtype, self.shape = self.output.dtype, self.output.shape
