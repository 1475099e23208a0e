"""Notifying sessions and views that an op or its current kernel has changed."""

import weakref
from collections.abc import Callable

revision = 0  # Incremented on every change. `Session.run` reads it on every call.
_listeners: list[weakref.WeakMethod[Callable[[], object]]] = []


def add_listener(method: Callable[[], object]) -> None:
    """Call a bound method after each change, for the lifetime of its object."""
    _listeners[:] = [listener for listener in _listeners if listener()]
    _listeners.append(weakref.WeakMethod(method))


def notify_listeners() -> None:
    global revision
    revision += 1
    for reference in list(_listeners):
        if method := reference():
            method()
