"""The `ctx` parameter of a NumPy kernel."""

import ctypes
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortlab.binding.arrays import Array, get_shape
from ortlab.binding.failures import record_exception
from ortlab.binding.ffi import ffi, get_address, lib
from ortlab.binding.numpy_buffers import get_numpy_dtype, is_byte_addressable
from ortlab.errors import KernelError, SignatureError
from ortlab.schema.element_types import BY_CODE

_threads_in_tasks: set[int] = set()


class _KernelAborted(KernelError):
    """Unwinds a kernel after a fault that the runtime has already recorded."""


class Context:
    """The `ctx` of a NumPy kernel. It is valid only during the call."""

    def __init__(self, record: Any, inputs: Sequence[Array | None]) -> None:
        self._live_record: Any = record
        self._inputs = inputs
        self.allocated_outputs: dict[int, Array] = {}  # Copied to ONNX Runtime on return.
        self.input_count: int = record.input_count
        self.output_count: int = record.output_count

    @property
    def _record(self) -> Any:
        if self._live_record is None:
            raise KernelError("`ctx` was used after its call had ended")
        return self._live_record

    def close(self) -> None:
        self._live_record, self._inputs = None, ()

    def input(self, index: int) -> Array | None:
        """Return the whole input, or None if the node omits it.

        Args:
            index: The input's position in the node.

        Returns:
            A read-only array, or None.
        """
        return self._inputs[index] if 0 <= index < self._record.input_count else None

    def output(self, index: int, shape: int | Sequence[int]) -> Array:
        """Allocate an output to fill in place. The kernel may then return None for it.

        Args:
            index: The output's position in the node.
            shape: Its shape, which must match the signature.

        Returns:
            A writable array, initially zero.

        Raises:
            SignatureError: The output is an alias, or has a string or 4-bit type.
        """
        tensor = allocate_output(self._record, index, np.atleast_1d(shape).tolist())
        node = self._record.call.node
        is_alias = node.ports[node.input_count + index].alias >= 0
        if is_alias or not is_byte_addressable(BY_CODE[tensor.type]):
            raise SignatureError("return this output; it cannot be filled in place")
        if index not in self.allocated_outputs:
            dtype = get_numpy_dtype(BY_CODE[tensor.type])
            self.allocated_outputs[index] = np.zeros(get_shape(tensor), dtype)
        return self.allocated_outputs[index].view()

    def parallel_for(
        self, fn: Callable[..., object], total: int, num_batch: int = 0, args: Sequence[Any] = ()
    ) -> None:
        """Call `fn(i, *args)` for each i below `total`, on ONNX Runtime's threads.

        Args:
            fn: The task.
            total: The number of calls.
            num_batch: The number of batches; 0 makes each call its own batch.
            args: Further arguments of `fn`.
        """
        completed: list[int] = []
        handle = ffi.new_handle((self._record.call, fn, args, completed))
        lib.ortlab_parallel_for(self._record, lib.on_task, total, num_batch, handle)
        if self._record.call.fault.kind:
            raise _KernelAborted
        if len(completed) < total:  # Raised at the entry of `run_task`, outside its `try`.
            raise KeyboardInterrupt

    def scratch(self, shape: int | Sequence[int], dtype: Any = np.float32) -> Array:
        """Return a zeroed array. NumPy owns it, so it may outlive the call.

        Args:
            shape: The array's shape.
            dtype: Its element type.

        Returns:
            A writable array.
        """
        return np.zeros(shape, dtype)

    def log(self, *values: object) -> None:
        """Show a message in the cell, and in ONNX Runtime's log.

        Args:
            *values: Joined with spaces, as by `print`.
        """
        text = " ".join(map(str, values)).encode(errors="replace")
        lib.ortlab_log(self._record, b"%s", ffi.new("char[]", text))

    @property
    def gpu_stream(self) -> int:
        """The provider's stream, as an address; 0 on the CPU."""
        return get_address(lib.ortlab_gpu_stream(self._record))


def run_task(index: int, handle: Any) -> None:
    call, function, arguments, completed = ffi.from_handle(handle)
    try:
        _threads_in_tasks.add(threading.get_ident())
        function(index, *arguments)
        completed.append(index)
    except BaseException as error:
        record_exception(ffi.addressof(call, "fault"), error)
    finally:
        _threads_in_tasks.discard(threading.get_ident())


def interrupt_tasks() -> None:
    """Raise KeyboardInterrupt in the pool's threads; Python raises it only in the main thread."""
    set_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc
    for thread in _threads_in_tasks - {threading.main_thread().ident or 0}:
        set_exception(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))


def allocate_output(record: Any, index: int, shape: Sequence[int]) -> Any:
    dims = list(map(operator.index, shape))
    if not lib.ortlab_allocate_output(record.call, index, len(dims), dims):
        raise _KernelAborted
    return record.outputs[index]
