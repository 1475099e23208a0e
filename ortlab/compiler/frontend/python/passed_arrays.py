"""The arrays in a value that a task or a subroutine receives through memory."""

from collections.abc import Iterator
from typing import Any

from numba.core import cgutils, types
from numba.np.numpy_support import as_dtype

from ortlab.compiler.frontend.python.block_type import BlockType
from ortlab.compiler.frontend.python.emit import INT64

MEMINFO_FIELD, _STRIDES_FIELD = 0, 6  # In numba's struct of an array.


def find_arrays(numba_type: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[Any, list[int]]]:
    """Yield the type and the indices of each array in a value of nested tuples."""
    if isinstance(numba_type, types.Array):
        yield numba_type, list(path)
    elif isinstance(numba_type, types.BaseTuple):
        for index, item in enumerate(numba_type.types):
            yield from find_arrays(item, (*path, index))


def borrow_arrays(builder: Any, numba_type: Any, value: Any) -> Any:
    """Return `value` with arrays that have no reference count, and so must not outlive it."""
    for _, path in find_arrays(numba_type):
        null = cgutils.get_null_value(builder.extract_value(value, [*path, MEMINFO_FIELD]).type)
        value = builder.insert_value(value, null, [*path, MEMINFO_FIELD])
    return value


def restore_unit_strides(builder: Any, numba_type: Any, value: Any) -> Any:
    """Make each contiguous last axis have a constant stride, so that loops over views vectorize."""
    for array, path in find_arrays(numba_type):
        if array.ndim and (array.layout == "C" or isinstance(array, BlockType)):
            stride = INT64(as_dtype(array.dtype).itemsize)
            value = builder.insert_value(value, stride, [*path, _STRIDES_FIELD, array.ndim - 1])
    return value
