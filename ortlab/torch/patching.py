"""Temporary redirection of Python functions."""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch

Function = Callable[..., Any]

_ALL_KEYS = object()
_suspended_keys: ContextVar[frozenset[object]] = ContextVar("suspended_keys", default=frozenset())

# A function accepts only code with as many free variables as its closure has cells.
_TRAMPOLINE_SOURCE = """
def create_trampoline({cells}):
    def trampoline(*args, **kwargs):
        if False:
            [{cells}]
        return "target".__call__(*args, **kwargs)
    return trampoline
"""


def redirect(original: Function, replacement: Function) -> Function:
    """Return a function that calls `replacement`, or `original` on another thread.

    While `replacement` runs, the function calls `original`.
    """
    thread_id, key = threading.get_ident(), object()

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread_id or _suspended_keys.get() & {key, _ALL_KEYS}:
            return original(*args, **kwargs)
        with _suspend_key(key):
            return replacement(*args, **kwargs)

    return call


@contextlib.contextmanager
def _suspend_key(key: object) -> Iterator[None]:
    token = _suspended_keys.set(_suspended_keys.get() | {key})
    try:
        yield
    finally:
        _suspended_keys.reset(token)


@contextlib.contextmanager
def suspend_replacements() -> Iterator[None]:
    """Within this context, everything that `replacing` redirects runs its original code."""
    with _suspend_key(_ALL_KEYS), torch._C.DisableTorchFunction():
        yield


def find_global_aliases(method: Function) -> list[tuple[types.ModuleType, str]]:
    """Return each module and global name whose value equals the bound `method`."""
    modules = [module for module in list(sys.modules.values()) if type(module) is types.ModuleType]
    return [
        (module, name)
        for module in modules
        for name, value in list(vars(module).items())
        if type(value) is type(method) and value == method
    ]


def copy_function(function: types.FunctionType) -> Function:
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy)["__signature__"] = inspect.signature(function)
    return functools.update_wrapper(copy, function)


@contextlib.contextmanager
def patch_code(function: types.FunctionType, target: Function) -> Iterator[None]:
    """Make `function` call `target`. Swapping its code also reaches names that were imported."""
    original = function.__code__
    cells = [f"cell{index}" for index in range(len(original.co_freevars))]
    namespace: dict[str, Any] = {}
    exec(_TRAMPOLINE_SOURCE.format(cells=", ".join(cells)), namespace)
    code = namespace["create_trampoline"](*cells).__code__
    constants = tuple(target if value == "target" else value for value in code.co_consts)
    with mock.patch.object(function, "__signature__", inspect.signature(function), create=True):
        function.__code__ = code.replace(co_consts=constants)
        try:
            yield
        finally:
            function.__code__ = original
