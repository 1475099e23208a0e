"""Propagates exceptions through ONNX Runtime, whose status carries only a message."""

import collections
import threading
import traceback
from typing import Any

from ortlab.binding.ffi import ffi, get_address, lib, read_string
from ortlab.binding.interrupts import defer_exception
from ortlab.binding.plans import ExecutionPlan, KernelFault
from ortlab.errors import KernelError, OrtlabError, SignatureError, format_location, get_user_frames

_pending_exceptions: dict[int, BaseException] = {}  # By the address of the `ortlab_fault`.
_recent_errors: collections.deque[tuple[str, BaseException]] = collections.deque(maxlen=32)
_recent_errors_lock = threading.Lock()


def record_exception(fault: Any, error: BaseException) -> int:
    """Record `error` unless the call already has a fault. Returns a hook's failure code."""
    if lib.ortlab_claim_fault(fault, lib.ORTLAB_HOST_ERROR):
        _pending_exceptions[get_address(fault)] = error
    return 1


def create_status(location: str, fault: Any, plan: ExecutionPlan | None) -> Any:
    """Create the OrtStatus for a fault. `location` names the op and the node."""
    failure = _create_exception(location, fault, plan)
    message = str(failure) or type(failure).__name__
    message = message.replace("\0", "").encode(errors="replace").decode()
    # A deferred interrupt also reaches the caller of a plain InferenceSession.
    if not (isinstance(failure, KeyboardInterrupt) and defer_exception(failure)):
        with _recent_errors_lock:
            _recent_errors.append((message, failure))
    return lib.ortlab_api.CreateStatus(lib.ORT_FAIL, message.encode())


def get_original_exception(error: Exception) -> BaseException | None:
    """Return the exception that caused ONNX Runtime's `error`, or None if ortlab raised none."""
    with _recent_errors_lock:
        for message, failure in reversed(_recent_errors):
            if message in str(error):
                _recent_errors.remove((message, failure))
                return failure
    return None


def _create_exception(location: str, fault: Any, plan: ExecutionPlan | None) -> BaseException:
    prefix = f"kernel `{plan.name}` of {location}" if plan else location
    cause = _pending_exceptions.pop(get_address(fault), None)
    if isinstance(cause, KeyboardInterrupt):
        return cause
    if cause is not None:
        return _wrap_exception(prefix, cause)
    if fault.kind == lib.ORTLAB_SIGNATURE_ERROR:
        return SignatureError(f"{prefix}: {read_string(fault.text)}")
    pickle = ffi.buffer(fault.pickle, fault.pickle_size)[:] if fault.pickle_size else b""
    frames = tuple(map(get_address, fault.frames[0 : fault.frame_count]))
    kernel_fault = KernelFault(read_string(fault.text), fault.location_id, pickle, frames)
    message = f"{prefix}: {plan.explain_fault(kernel_fault) if plan else kernel_fault.text}"
    if fault.kind == lib.ORTLAB_CRASHED:
        message += "\nIf the kernel wrote out of bounds, other data may be damaged."
    return KernelError(message)


def _wrap_exception(prefix: str, cause: BaseException) -> OrtlabError:
    frames = get_user_frames(cause)
    if isinstance(cause, OrtlabError) and not frames:
        prefixed = type(cause)(f"{prefix}: {cause}")
        vars(prefixed).update(vars(cause))  # For example, the diagnostics of a CompileError.
        return prefixed
    lines = [format_location(f.filename, f.lineno or 0, f.name) for f in frames[-20:]]
    summary = traceback.format_exception_only(cause)[-1].strip()
    failure = KernelError("\n".join([f"{prefix}: {summary}", *lines]))
    failure.__cause__ = cause
    return failure
