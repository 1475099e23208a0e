"""Bounds checks in numba's implementations of NumPy functions, which it compiles unchecked."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numba.core import compiler, config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

# numba's own cache of subroutines has no `boundscheck` in its key.
_SUBROUTINE_CACHES: dict[bool, dict[Any, Any]] = {False: {}, True: {}}


@contextmanager
def propagate_boundscheck(boundscheck: bool) -> Iterator[None]:
    """Apply `boundscheck` to all that numba compiles in this block, which holds its compiler lock.

    The flags are in the key of numba's cache of overloads, so the user's numba code shares none
    of the checked functions.
    """
    make_subtarget = compiler._make_subtarget

    def make_checked_subtarget(context: Any, flags: Any) -> Any:
        flags.boundscheck = True
        return make_subtarget(context, flags)

    patches = (
        (compiler, "_make_subtarget", make_checked_subtarget if boundscheck else make_subtarget),
        (cpu_target.target_context, "cached_internal_func", _SUBROUTINE_CACHES[boundscheck]),
        (config, "BOUNDSCHECK", None),  # $NUMBA_BOUNDSCHECK would override the flags.
    )
    with global_compiler_lock, ExitStack() as stack:
        for owner, name, value in patches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
