"""Python functions that are compiled apart from the kernels that call them."""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from ortlab.compiler.targets.base import ROUTINE_PREFIX

_Function = TypeVar("_Function", bound=Callable[..., Any])

SUBROUTINE_PREFIX = f"{ROUTINE_PREFIX}python_"
# The unoptimized LLVM modules of each subroutine that this process has translated, by symbol.
TRANSLATED_MODULES: dict[str, list[str]] = {}


class UntranslatedSubroutine(Exception):
    """A cached kernel calls a subroutine that is not cached. Translate the kernel again."""


def subroutine(function: _Function) -> _Function:
    """Compile `function` once for all the kernels that call it, instead of inlining it in each.

    Its arguments and result are numbers, arrays, None, and tuples of these. It cannot capture an
    array, or return a view of an argument. Its indices are always checked, and it is never `exact`.

    Args:
        function: A function in the language of compiled Python kernels.

    Returns:
        `function`, which Python can still call.

    Example:
        >>> @ortlab.subroutine
        ... def compute_range(x):
        ...     return x.max() - x.min()
        >>> @ortlab.op
        ... def Range(x: Float[..., "n"]) -> Float[...]: ...
        >>> @Range.kernel
        ... def rows(x):
        ...     return compute_range(x)
        >>> float(Range(np.float32([1, 4, 2])))
        3.0
    """
    name = f"{function.__module__}.{function.__qualname__}"
    vars(function)["subroutine_id"] = 1 + (zlib.crc32(name.encode()) >> 2)
    return function


def get_subroutine_id(function: Any) -> int:
    """Return a number that identifies a subroutine in location IDs, or 0 for another function."""
    return int(getattr(function, "subroutine_id", 0))


def get_translated_modules(symbol: str) -> list[str]:
    if symbol not in TRANSLATED_MODULES:
        raise UntranslatedSubroutine(symbol)
    return TRANSLATED_MODULES[symbol]
