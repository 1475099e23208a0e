"""Conversions between NumPy arrays and tensor memory."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ortlab.binding import cuda
from ortlab.binding.devices import CPU, CUDA, Device
from ortlab.binding.ffi import check_status, ffi, get_address, get_result, lib
from ortlab.schema.element_types import BY_CODE, STRING, ElementType, get_element_type

Array = np.ndarray[Any, Any]


def get_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(ffi.unpack(tensor.shape, tensor.rank)) if tensor.rank else ()


def create_flat_view(
    pointer: Any, count: int, dtype: np.dtype[Any], *, writable: bool = False
) -> Array:
    """An array over memory that it does not own. A read-only one cannot be made writable."""
    size = count * dtype.itemsize
    memory = memoryview(ffi.buffer(ffi.cast("char *", pointer), size) if size else bytearray())
    return np.frombuffer(memory if writable else memory.toreadonly(), dtype)


def pack_nibbles(array: Array) -> Array:
    """Pack a 4-bit array: NumPy stores one element per byte, and ONNX two."""
    nibbles = np.zeros(array.size + array.size % 2, np.uint8)
    nibbles[: array.size] = array.ravel().view(np.uint8) & 15
    return nibbles[0::2] | nibbles[1::2] << 4


def copy_tensor(pointer: Any, element: ElementType, shape: Sequence[int]) -> Array:
    count = math.prod(shape)
    if element.bits != 4:
        return create_flat_view(pointer, count, element.dtype).reshape(shape).copy()
    packed = create_flat_view(pointer, (count + 1) // 2, np.dtype(np.uint8))
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).ravel()[:count]
    return nibbles.view(element.dtype).reshape(shape)


def read_value(value: Any, device: Device = CPU) -> Array:
    """A read-only copy of an OrtValue."""
    api, value = lib.ortlab_api, ffi.cast("OrtValue *", value)
    code = ffi.new("ONNXTensorElementDataType *")
    dims, rank = ffi.new("int64_t **"), ffi.new("size_t *")
    check_status(api.GetTensorElementTypeAndShapeDataReference(value, code, dims, rank))
    shape = [dims[0][axis] for axis in range(rank[0])]
    element = BY_CODE[code[0]]
    if element is STRING:
        array = np.array(_read_strings(value, math.prod(shape)), object).reshape(shape)
    else:
        data = get_result("void *", api.GetTensorMutableData, value)
        if device is CUDA:
            size = math.prod(shape) * element.dtype.itemsize
            data = ffi.from_buffer(cuda.copy_to_host(get_address(data), size))
        array = copy_tensor(data, element, shape)
    array.flags.writeable = False
    return array


def _read_strings(value: Any, count: int) -> list[str]:
    api = lib.ortlab_api
    size = get_result("size_t", api.GetStringTensorDataLength, value)
    content, offsets = ffi.new("char[]", size), ffi.new("size_t[]", count)
    check_status(api.GetStringTensorContent(value, content, size, offsets, count))
    text = ffi.unpack(content, size)
    return [text[begin:end].decode() for begin, end in itertools.pairwise([*offsets, size])]


def write_strings(value: Any, strings: Iterable[str | bytes]) -> None:
    # Unlike FillStringTensorElement, this does not stop at a NUL.
    resize_element = lib.ortlab_api.GetResizedStringTensorElementBuffer
    value, destination = ffi.cast("OrtValue *", value), ffi.new("char **")
    for index, string in enumerate(strings):
        encoded = string.encode() if isinstance(string, str) else string
        check_status(resize_element(value, index, len(encoded), destination))
        ffi.memmove(destination[0], encoded, len(encoded))


class TensorRecords:
    """Arrays as a C array of `ortlab_tensor`.

    Strings become an array of pointers to C strings, followed by an array of their int64 sizes.
    """

    def __init__(self, arrays: Sequence[Array | None]) -> None:
        self.pointer = ffi.new("ortlab_tensor[]", len(arrays))
        self._retained: list[Any] = []
        for record, array in zip(self.pointer, arrays, strict=True):
            if array is not None:
                self._fill_record(record, np.asarray(array, order="C"))

    def _retain(self, memory: Any) -> Any:
        self._retained.append(memory)
        return memory

    def _fill_record(self, record: Any, array: Array) -> None:
        element = get_element_type(array.dtype)
        assert element
        record.type, record.rank, record.size = element.code, array.ndim, array.size
        record.shape = self._retain(ffi.new("int64_t[]", array.shape))
        if element is STRING:
            encoded = [item.encode() if isinstance(item, str) else item for item in array.flat]
            addresses = [get_address(self._retain(ffi.new("char[]", item))) for item in encoded]
            record.data = self._retain(ffi.new("int64_t[]", [*addresses, *map(len, encoded)]))
        else:
            record.data = ffi.cast("void *", self._retain(array).ctypes.data)
