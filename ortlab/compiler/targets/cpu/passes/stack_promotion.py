"""Reference counting and stack allocation for a kernel's temporary arrays.

A record has the layout of numba's MemInfo: the reference count at byte 0, the data pointer at 24
and the size at 32. The pointer at 40 is null on the heap, and non-null in a record on the stack.
"""

import re

from ortlab.compiler.targets.base import STACK_OWNER
from ortlab.compiler.targets.cpu.text_ir import Function, Instruction, InstructionList, find_matches

_MAX_STACK_BYTES = 1024  # The work on a larger array amortizes a heap allocation.
_MAX_STACK_SLOTS = 64

_HEAP_ALLOCATOR = "NRT_MemInfo_alloc_aligned"
_HEAP_ALLOCATION = rf"call .*@{_HEAP_ALLOCATOR}\(i64 (?:\w+ )*{{}},"
_STACK_ALLOCATOR = f"""
define internal ptr @allocate_in_slot(ptr %record, ptr %data, i64 %size) alwaysinline nounwind {{
  %count = load i64, ptr %record
  %is_free = icmp eq i64 %count, 0
  %fits = icmp ule i64 %size, {_MAX_STACK_BYTES}
  %is_usable = and i1 %is_free, %fits
  br i1 %is_usable, label %stack, label %heap
stack:
  store i64 1, ptr %record
  %data.field = getelementptr i8, ptr %record, i64 24
  store ptr %data, ptr %data.field
  %size.field = getelementptr i8, ptr %record, i64 32
  store i64 %size, ptr %size.field
  %mark = getelementptr i8, ptr %record, i64 40
  store ptr %data, ptr %mark
  ret ptr %record
heap:
  %other = call ptr @{_HEAP_ALLOCATOR}(i64 %size, i32 32)
  ret ptr %other
}}
"""
_REFERENCE_COUNTING = """
declare void @NRT_MemInfo_call_dtor(ptr)

define void @NRT_incref(ptr %record) nounwind {{
  %is_null = icmp eq ptr %record, null
  br i1 %is_null, label %done, label %count
count:
  {increment}
  br label %done
done:
  ret void
}}

define void @NRT_decref(ptr %record) nounwind {{
  %is_null = icmp eq ptr %record, null
  br i1 %is_null, label %done, label %count
count:
  {decrement}
  %last = icmp eq i64 %before, 1
  br i1 %last, label %unused, label %done
unused:
  %field = getelementptr i8, ptr %record, i64 40
  %mark = load ptr, ptr %field
  %on.heap = icmp eq ptr %mark, null
  br i1 %on.heap, label %free, label %done
free:
  call void @NRT_MemInfo_call_dtor(ptr %record)
  br label %done
done:
  ret void
}}

define ptr @NRT_MemInfo_data_fast(ptr %record) nounwind {{
  %field = getelementptr i8, ptr %record, i64 24
  %data = load ptr, ptr %field
  ret ptr %data
}}
"""


def generate_reference_counting(*, atomic: bool) -> str:
    """Return a replacement for numba's module, whose `noinline` functions prevent vectorization.

    `atomic` is needed if several threads can reference one array.
    """

    def format_update(amount: int) -> str:
        if atomic:
            return f"%before = atomicrmw add ptr %record, i64 {amount} acq_rel"
        return f"""%before = load i64, ptr %record
          %after = add i64 %before, {amount}
          store i64 %after, ptr %record"""

    return _REFERENCE_COUNTING.format(increment=format_update(1), decrement=format_update(-1))


def promote_allocations(function: Function) -> None:
    """Give each allocation site a stack slot, which it uses whenever the slot is free."""
    if f"@{STACK_OWNER}(" not in function.header:
        return
    calls = find_matches(function.blocks.values(), _HEAP_ALLOCATION)
    code = InstructionList(function)
    for _, call, (size,) in calls[:_MAX_STACK_SLOTS]:
        record = code.emit("alloca [6 x i64]")
        data = code.emit(f"alloca [{_MAX_STACK_BYTES} x i8], align 64")
        code.append(Instruction("", f"store i64 0, ptr {record}"))
        call.text = f"call ptr @allocate_in_slot(ptr {record}, ptr {data}, i64 {size})"
    function.entry_block.instructions[:0] = code


def define_stack_allocator(module: str) -> str:
    """Return `module`, with the function that `promote_allocations` inserts calls to."""
    allocates = re.search(rf"(?m)^declare .*@{_HEAP_ALLOCATOR}\(", module)
    return module + _STACK_ALLOCATOR if allocates else module
