"""The symbols and location IDs by which compiled code, its loader and `export` agree."""

from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.subroutine import get_subroutine_id

ENTRY_SYMBOL = "ortlab_entry"
CAPTURED_ARRAY_PREFIX = "ortlab_captured_"  # Followed by an index into `Captures.arrays`.
APPEND_RESULT_SYMBOL = "ortlab_append_result"  # Only an exported library defines it.
_MAX_FUNCTION_LINES = 1 << 20
_MAX_LOCAL_ID = 1 << 32


def encode_location(function_index: int, code: CodeType, line: int, subroutine_id: int = 0) -> int:
    """The ID is relative to the function's first line, so moving it keeps a cached build valid."""
    local_id = function_index * _MAX_FUNCTION_LINES + line - code.co_firstlineno
    return subroutine_id * _MAX_LOCAL_ID + local_id


def decode_location(location_id: int, functions: Sequence[FunctionType]) -> tuple[CodeType, int]:
    subroutine_id, local_id = divmod(location_id, _MAX_LOCAL_ID)
    if subroutine_id:
        root = next(item for item in functions if get_subroutine_id(item) == subroutine_id)
        functions = Captures(root).functions
    function_index, line_offset = divmod(local_id, _MAX_FUNCTION_LINES)
    code = functions[function_index].__code__
    return code, code.co_firstlineno + line_offset


def describe_exception(exception_type: type | None, arguments: tuple[Any, ...] | None) -> str:
    # numba stores an LLVM value for an argument that is not a constant.
    message = ", ".join(
        "..." if type(argument).__module__.startswith("llvmlite.") else str(argument)
        for argument in arguments or ()
        if argument is not None
    )
    name = exception_type.__name__ if exception_type else "Exception"
    return f"{name}: {message}" if message else name
