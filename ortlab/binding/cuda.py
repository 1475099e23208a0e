"""A minimal ctypes binding of the CUDA driver API. Each call uses the current context."""

import ctypes
import gc
from ctypes import byref, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

import onnxruntime

from ortlab.binding.distributions import describe_overwritten_distribution
from ortlab.errors import KernelError

PROVIDER = "CUDAExecutionProvider"

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_NO_CONTEXT = 201  # CUDA_ERROR_INVALID_CONTEXT

_context_loss_reason: str | None = None


@cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _get_error_string(code: int) -> str:
    text = ctypes.c_char_p()
    _load_driver().cuGetErrorString(code, byref(text))
    return (text.value or b"").decode() or str(code)


def _call_driver(name: str, *arguments: Any) -> None:
    if code := getattr(_load_driver(), name)(*arguments):
        raise KernelError(f"{name} failed: {_get_error_string(code)}")


def _query_driver(ctype: Any, name: str, *arguments: Any) -> Any:
    result = ctype()
    _call_driver(name, byref(result), *arguments)
    return result.value


@cache
def get_compute_capabilities() -> list[int]:
    """The compute capabilities of this machine's GPUs, as 90 for 9.0."""
    try:
        _call_driver("cuInit", 0)
        devices = range(_query_driver(ctypes.c_int, "cuDeviceGetCount"))
    except (OSError, KernelError):
        return []
    query = partial(_query_driver, ctypes.c_int, "cuDeviceGetAttribute")
    return sorted({10 * query(_MAJOR, device) + query(_MINOR, device) for device in devices})


def get_unavailable_reason() -> str | None:
    """Why CUDA kernels cannot run in this process, if they cannot."""
    return _context_loss_reason or _find_missing_requirements()


def detect_context_loss() -> str | None:
    """After a GPU fault, return the reason if the error is sticky and the context is unusable."""
    global _context_loss_reason
    code = 0 if _context_loss_reason else _load_driver().cuCtxSynchronize()
    if code not in (0, _NO_CONTEXT):
        _context_loss_reason = (
            f"after a fault on the GPU ({_get_error_string(code)}), CUDA needs a restart of Python"
        )
        # Freeing a session's pinned memory would now throw in a destructor, and abort.
        for instance in gc.get_objects():
            if issubclass(type(instance), onnxruntime.InferenceSession):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
    return _context_loss_reason


@cache
def _find_missing_requirements() -> str | None:
    reasons = [] if get_compute_capabilities() else ["no NVIDIA GPU, with its driver, was found"]
    if PROVIDER not in onnxruntime.get_available_providers():
        reasons.append(
            describe_overwritten_distribution(PROVIDER)
            or "onnxruntime-gpu is not installed (run `pip uninstall onnxruntime`, and then "
            '`pip install --force-reinstall "onnxruntime-gpu[cuda,cudnn]"`)'
        )
    return ", and ".join(reasons) or None


def copy_to_host(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    """Synchronize the context, and copy `size` bytes from the device."""
    content = ctypes.create_string_buffer(size)
    if size:
        _call_driver("cuCtxSynchronize")
        _call_driver("cuMemcpyDtoH_v2", content, c_void_p(address), c_size_t(size))
    return content


class _Resource:
    """A handle of a CUDA context. It can be released from a thread with no current context."""

    def __init__(self, handle: int, release_function: str) -> None:
        self.handle, self._release_function = handle, release_function
        self._context = _query_driver(c_void_p, "cuCtxGetCurrent")

    def close(self) -> None:
        # Unchecked: after a fault on the device every call fails, and nothing is left to free.
        driver = _load_driver()
        driver.cuCtxPushCurrent_v2(c_void_p(self._context))
        driver.cuCtxSynchronize()
        getattr(driver, self._release_function)(c_void_p(self.handle))
        driver.cuCtxPopCurrent_v2(byref(c_void_p()))


class DeviceBuffer(_Resource):
    """A copy of host memory on the device. `handle` is its address."""

    def __init__(self, address: int, size: int) -> None:
        handle = _query_driver(c_void_p, "cuMemAlloc_v2", c_size_t(max(size, 1)))
        super().__init__(handle, "cuMemFree_v2")
        if size:
            _call_driver("cuMemcpyHtoD_v2", c_void_p(handle), c_void_p(address), c_size_t(size))
            _call_driver("cuCtxSynchronize")  # The provider's stream does not wait for that copy.


class Event(_Resource):
    def __init__(self) -> None:
        super().__init__(_query_driver(c_void_p, "cuEventCreate", 0), "cuEventDestroy_v2")
        self.record_function = ctypes.cast(_load_driver().cuEventRecord, c_void_p).value

    def get_elapsed_ns(self, start: "Event") -> int:
        _call_driver("cuEventSynchronize", c_void_p(self.handle))
        handles = c_void_p(start.handle), c_void_p(self.handle)
        return round(1e6 * _query_driver(ctypes.c_float, "cuEventElapsedTime", *handles))
