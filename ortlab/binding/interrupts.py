"""Delivering Ctrl-C as `KeyboardInterrupt` where Python would discard it. See `interrupts.c`."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import _GeneratorContextManager, contextmanager
from functools import partial
from typing import Any

from ortlab.binding.ffi import ffi, lib


def defer_interrupts() -> "_GeneratorContextManager[None]":
    """Raise a Ctrl-C when the block or decorated function ends, or a second one immediately.

    For code with ctypes callbacks or global state, such as numba and llvmlite.
    """
    return _apply_policy(lib.ORTLAB_DEFER)


def deliver_interrupts() -> "_GeneratorContextManager[None]":
    """Inside a hook that catches it, raise a Ctrl-C immediately."""
    return _apply_policy(lib.ORTLAB_DELIVER)


@contextmanager
def _apply_policy(policy: int) -> Iterator[None]:
    install_unraisable_hook()
    lib.ortlab_recheck_signals()
    outer_policy = lib.ortlab_set_interrupt_policy(policy)
    try:
        yield
    finally:
        lib.ortlab_set_interrupt_policy(outer_policy)


def defer_exception(error: BaseException) -> bool:
    """Raise `error` after the current hook returns. Returns False outside the main thread."""
    return bool(lib.ortlab_defer_exception(id(error)))


def handle_hook_error(_type: object, error: BaseException, _traceback: object) -> None:
    if isinstance(error, Exception):
        traceback.print_exception(error)
    else:
        defer_exception(error)


def _handle_unraisable(previous_hook: Any, unraisable: Any) -> Any:
    error = unraisable.exc_value
    if isinstance(error, KeyboardInterrupt) and defer_exception(error):
        # Scheduled here, it would be raised in this frame and discarded again. The destructor runs
        # when the interpreter drops the return value.
        return ffi.gc(ffi.NULL, lib.ortlab_schedule_interrupt)
    return previous_hook(unraisable)


def install_unraisable_hook() -> None:
    """Recover a Ctrl-C from a finalizer. Other errors go on to the program's own hook."""
    if getattr(sys.unraisablehook, "func", None) is not _handle_unraisable:
        sys.unraisablehook = partial(_handle_unraisable, sys.unraisablehook)
