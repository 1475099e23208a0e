"""The compiled runtime, and helpers for calling ONNX Runtime's C API through it."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ortlab.binding import _runtime  # type: ignore[attr-defined]
from ortlab.errors import OrtlabError

ffi: Any = _runtime.ffi
lib: Any = _runtime.lib

LIBRARY_PATH = Path(_runtime.__file__)
KERNEL_HEADER = Path(__file__).parent / "runtime" / "kernel.h"

# ONNX Runtime holds some structs by address, even while the interpreter shuts down.
allocate_permanent = ffi.new_allocator(lambda size: lib.calloc(1, size + 1), None, False)


class ApiError(OrtlabError):
    """A function of ONNX Runtime's C API failed."""


def check_status(status: Any) -> None:
    if status:
        message = read_string(lib.ortlab_api.GetErrorMessage(status))
        lib.ortlab_api.ReleaseStatus(status)
        raise ApiError(message)


def get_result(ctype: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function whose last parameter receives its result."""
    result = ffi.new(f"{ctype} *")
    check_status(function(*arguments, result))
    return result[0]


def read_string(pointer: Any) -> str:
    return ffi.string(pointer).decode(errors="replace")


def get_constant(name: str) -> int:
    return getattr(lib, f"ORTLAB_{name.upper()}")


def get_address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def get_symbol_address(name: str) -> int | None:
    """The address of a function that the runtime offers to kernels."""
    if not name.startswith(("ortlab_", "NRT_")):
        return None
    function = getattr(ctypes.CDLL(str(LIBRARY_PATH)), name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def get_field_offset(record: str, field: str) -> int:
    return ffi.offsetof(f"ortlab_{record}", field)


def get_record_size(record: str) -> int:
    return ffi.sizeof(f"ortlab_{record}")


def recheck_signals() -> None:
    """Make the next call reinstall displaced signal handlers, as after a notebook cell starts."""
    lib.ortlab_recheck_signals()
