"""The calling convention of a subroutine: `void symbol(ptr arguments, ptr result)`."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba.core import cgutils, errors, types

from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.frontend.python import emit, passed_arrays
from ortlab.compiler.frontend.python.emit import POINTER, CallSite, TypedValue
from ortlab.compiler.subroutine import SUBROUTINE_PREFIX


class Subroutine(NamedTuple):
    symbol: str
    return_type: Any


def make_symbol(captures: Captures, argument_types: Sequence[Any]) -> str:
    """Return the symbol of the first function in `captures`, for these types."""
    name = captures.functions[0].__name__
    if captures.arrays:
        raise errors.TypingError(f"the subroutine `{name}` captures an array; pass it an argument")
    key = captures.digest, [describe_type(name, item) for item in argument_types]
    return SUBROUTINE_PREFIX + hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def describe_type(name: str, numba_type: Any) -> object:
    """Raises `TypingError` unless the subroutine `name` can take or return `numba_type`."""
    if isinstance(numba_type, types.BaseTuple):
        items = [describe_type(name, item) for item in numba_type.types]
        return str(numba_type), getattr(numba_type, "fields", ()), items
    if not isinstance(numba_type, types.Array | types.Number | types.Boolean | types.NoneType):
        raise errors.TypingError(
            f"the subroutine `{name}` can take and return only numbers, arrays, None and tuples, "
            f"not {numba_type}"
        )
    return str(numba_type)


def emit_subroutine_call(site: CallSite, callee: Subroutine, arguments: list[TypedValue]) -> Any:
    builder = site.builder
    _, packed = emit.pack_tuple(site.context, builder, arguments)
    result = cgutils.alloca_once(builder, site.context.get_value_type(callee.return_type))
    slots = cgutils.alloca_once_value(builder, packed), result
    emit.call_runtime(builder, callee.symbol, None, *(builder.bitcast(x, POINTER) for x in slots))
    value = builder.load(result)
    for _, array_path in passed_arrays.find_arrays(callee.return_type):
        path = [*array_path, passed_arrays.MEMINFO_FIELD]
        is_owned = cgutils.is_not_null(builder, builder.extract_value(value, path))
        site.raise_unless(is_owned, ValueError, "a subroutine returned a view of an argument")
    return value


def define_entry(program: Any, symbol: str, argument_types: Sequence[Any]) -> Any:
    """Define `symbol` for the first function of `program`, and return that function's type."""
    module, function = program.create_ir_module(symbol), program.captures.functions[0]
    builder = emit.define_function(module, symbol, [POINTER, POINTER])
    builder.location_id = -1
    tuple_type = types.BaseTuple.from_types(argument_types)
    source, target = builder.function.args
    pointer = emit.offset_pointer(builder, source, 0, program.context.get_value_type(tuple_type))
    # Borrowed arrays need no reference counting, which would be atomic and prevent vectorization.
    packed = passed_arrays.borrow_arrays(builder, tuple_type, builder.load(pointer))
    packed = passed_arrays.restore_unit_strides(builder, tuple_type, packed)
    arguments = emit.unpack_items(builder, tuple_type, packed)
    return_type = program.infer_types(function, argument_types).return_type
    describe_type(function.__name__, return_type)
    result = program.emit_call(builder, function, arguments)
    builder.store(result, emit.offset_pointer(builder, target, 0, result.type))
    builder.ret_void()
    program.add_ir_module(module)
    return return_type
