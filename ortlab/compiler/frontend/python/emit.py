"""Helpers that emit LLVM IR: tuples, reads of the call record, errors and runtime calls."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from ortlab.binding.ffi import get_field_offset, get_record_size
from ortlab.compiler.frontend.python.linkage import ENTRY_SYMBOL
from ortlab.compiler.targets.base import FAIL_IF

INT64 = ir.IntType(64)
POINTER = ir.IntType(8).as_pointer()
_INACCESSIBLE_MEMORY = "memory(inaccessiblemem: readwrite)"

TypedValue = tuple[Any, Any]  # A numba type and an LLVM value.


class CallSite(NamedTuple):
    """A call or operator that is being lowered. `values` match the types in `signature.args`."""

    context: Any
    builder: Any
    signature: Any = None
    values: Sequence[Any] = ()

    @property
    def arguments(self) -> list[TypedValue]:
        return list(zip(self.signature.args, self.values, strict=True))

    def get_argument(self, index: int) -> TypedValue:
        return self.signature.args[index], self.values[index]

    def cast_value(self, source: TypedValue, numba_type: Any = types.int64) -> Any:
        return self.context.cast(self.builder, source[1], source[0], numba_type)

    def raise_unless(self, condition: Any, exception_type: type, message: str) -> None:
        with self.builder.if_then(self.builder.not_(condition), likely=False):
            self.context.call_conv.return_user_exc(self.builder, exception_type, (message,))

    def emit_deferrable_check(self, has_failed: Any, exception_type: type, message: str) -> None:
        """Raise if `has_failed`, possibly after the innermost loop: the code after it may run."""
        builder = self.builder
        if (location_id := get_location_id(builder)) is None:
            self.raise_unless(builder.not_(has_failed), exception_type, message)
            return
        description = insert_string(builder, f"{exception_type.__name__}: {message}")
        call = call_runtime(builder, FAIL_IF, None, has_failed, description, INT64(location_id))
        call.callee.attributes = _FunctionAttributes(["nounwind", _INACCESSIBLE_MEMORY])


class _FunctionAttributes(ir.FunctionAttributes):
    _known = ir.FunctionAttributes._known | {_INACCESSIBLE_MEMORY}


def get_item_types(numba_type: Any) -> Sequence[Any]:
    """The item types of a tuple. Any other type counts as a tuple of one item."""
    return numba_type.types if isinstance(numba_type, types.BaseTuple) else [numba_type]


def unpack_items(builder: Any, numba_type: Any, value: Any) -> list[TypedValue]:
    """The items of a tuple. Any other value counts as a tuple of one item."""
    if not isinstance(numba_type, types.BaseTuple):
        return [(numba_type, value)]
    return list(zip(numba_type, cgutils.unpack_tuple(builder, value, len(numba_type)), strict=True))


def pack_tuple(
    context: Any, builder: Any, items: Sequence[TypedValue], tuple_class: type | None = None
) -> TypedValue:
    tuple_type = types.BaseTuple.from_types([item_type for item_type, _ in items], tuple_class)
    return tuple_type, context.make_tuple(builder, tuple_type, [value for _, value in items])


def call_runtime(
    builder: Any, name: str, return_type: Any, *arguments: Any, fixed_count: int | None = None
) -> Any:
    """`fixed_count` is the number of parameters before the `...` of a variadic function."""
    parameter_types = [argument.type for argument in arguments[:fixed_count]]
    prototype = ir.FunctionType(return_type or ir.VoidType(), parameter_types, bool(fixed_count))
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def call_intrinsic(builder: Any, name: str, *arguments: Any) -> Any:
    """Call an LLVM intrinsic whose arguments and result have one type."""
    llvm_type = arguments[0].type
    prototype = ir.FunctionType(llvm_type, [llvm_type] * len(arguments))
    return builder.call(builder.module.declare_intrinsic(name, [llvm_type], prototype), arguments)


def define_function(module: Any, name: str, parameter_types: Sequence[Any]) -> Any:
    """Add a function that returns void, and return a builder for its first block."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameter_types), name)
    return ir.IRBuilder(function.append_basic_block())


def insert_string(builder: Any, string: str) -> Any:
    content = string.encode(errors="replace") + b"\0"
    name = f"text.{hashlib.sha256(content).hexdigest()[:16]}"
    if name not in builder.module.globals:
        cgutils.global_constant(builder.module, name, cgutils.make_bytearray(content))
    return builder.module.globals[name].bitcast(POINTER)


def is_kernel_code(builder: Any) -> bool:
    """False in numba's own subroutines, which the user's other numba code shares."""
    return hasattr(builder, "location_id")


def get_location_id(builder: Any) -> int | None:
    """The source location to report for an exception, or None if numba must propagate it."""
    return None if hasattr(builder, "_in_try_block") else getattr(builder, "location_id", None)


def raise_error(builder: Any, message: str) -> None:
    arguments = insert_string(builder, message), INT64(builder.location_id)
    callee = call_runtime(builder, "ortlab_fail", None, *arguments).callee
    callee.attributes = _FunctionAttributes(["cold", "noreturn", "nounwind", _INACCESSIBLE_MEMORY])
    builder.unreachable()


def _to_int64(value: Any) -> Any:
    return INT64(value) if isinstance(value, int) else value


def offset_pointer(builder: Any, base: Any, byte_offset: Any, pointee_type: Any) -> Any:
    address = builder.gep(builder.bitcast(base, POINTER), [_to_int64(byte_offset)], inbounds=True)
    return builder.bitcast(address, pointee_type.as_pointer())


def load_item(builder: Any, array: Any, index: Any, item_type: Any = INT64) -> Any:
    """Load from a C array of 64-bit integers or pointers."""
    byte_offset = builder.mul(_to_int64(index), INT64(8))
    return builder.load(offset_pointer(builder, array, byte_offset, item_type))


def load_context_field(builder: Any, record: Any, name: str, field_type: Any = POINTER) -> Any:
    byte_offset = get_field_offset("context", name)
    return builder.load(offset_pointer(builder, record, byte_offset, field_type))


def load_tensor_field(
    builder: Any, tensors: Any, index: Any, name: str, field_type: Any = POINTER
) -> Any:
    byte_offset = builder.mul(_to_int64(index), INT64(get_record_size("tensor")))
    tensor = offset_pointer(builder, tensors, byte_offset, ir.IntType(8))
    field_offset = get_field_offset("tensor", name)
    return builder.load(offset_pointer(builder, tensor, field_offset, field_type))


def assume_size(builder: Any, value: Any) -> Any:
    """Return `value` with a range assumption, which lets LLVM eliminate bounds checks."""
    builder.assume(builder.icmp_unsigned("<", value, INT64(1 << 56)))
    return value


def load_trailing_dims(builder: Any, tensors: Any, index: Any, dim_count: int) -> list[Any]:
    shape = load_tensor_field(builder, tensors, index, "shape")
    rank = load_tensor_field(builder, tensors, index, "rank", INT64)
    axes = (builder.sub(rank, INT64(dim_count - axis)) for axis in range(dim_count))
    return [assume_size(builder, load_item(builder, shape, axis)) for axis in axes]


def allocate_output(builder: Any, record: Any, index: Any, shape: list[Any]) -> Any:
    dims = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, shape, INT64))
    arguments = record, index, INT64(len(shape)), builder.bitcast(dims, POINTER)
    return call_runtime(builder, "ortlab_output", POINTER, *arguments)


def define_entry(module: Any, callee: Any, pointer_count: int) -> None:
    """Define the entry point, which passes the call record and its data pointers to `callee`."""
    builder = define_function(module, ENTRY_SYMBOL, [POINTER])
    (record,) = builder.function.args
    data = load_context_field(builder, record, "data")
    pointers = [load_item(builder, data, index, POINTER) for index in range(pointer_count)]
    builder.call(callee, [record, *pointers])
    builder.ret_void()
