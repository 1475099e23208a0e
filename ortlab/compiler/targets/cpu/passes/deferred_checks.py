"""Moves value checks to the exit of a counted loop, so that the loop vectorizes.

The front end calls `FAIL_IF(condition, message, location_id)`, and continues with a safe value.
If that value cannot affect the trip count, the loop only accumulates `condition`.
"""

import re

from ortlab.compiler.targets.base import FAIL_IF
from ortlab.compiler.targets.cpu import text_ir
from ortlab.compiler.targets.cpu.passes.bounds_check_elimination import compute_trip_count
from ortlab.compiler.targets.cpu.text_ir import Function, Instruction, InstructionList, Loop

_CALL = rf"call void @{FAIL_IF}\(i1 (?:\w+ )*({text_ir.LOCAL}), ([^%]*)\)(?: #\d+)?$"
_DEFINITION = f"""define internal void @{FAIL_IF}(i1 %failed, ptr %text, i64 %site) alwaysinline {{
  br i1 %failed, label %fail, label %pass
fail:
  call void @ortlab_fail(ptr %text, i64 %site) cold noreturn memory(inaccessiblemem: readwrite)
  unreachable
pass:
  ret void
}}"""


def defer_checks(function: Function, loop: Loop) -> None:
    checks = text_ir.find_matches(loop.blocks, _CALL)
    if not checks or not compute_trip_count(function, loop):
        return
    [exit_label] = set(loop.latch.successors) - loop.labels
    exit_block, exit_code = function.blocks[exit_label], InstructionList(function)
    for block, call, (condition, arguments) in checks:
        flag, code = function.make_name(), InstructionList(function)
        function.entry_block.instructions[:0] = [
            Instruction(flag, "alloca i1"),
            Instruction("", f"store i1 false, ptr {flag}"),
        ]
        failed = code.emit(f"or i1 {code.emit(f'load i1, ptr {flag}')}, {condition}")
        block.replace(call, [*code, Instruction("", f"store i1 {failed}, ptr {flag}")])
        failed = exit_code.emit(f"load i1, ptr {flag}")
        exit_code.append(Instruction("", f"call void @{FAIL_IF}(i1 {failed}, {arguments})"))
    index = len(exit_block.phis)
    exit_block.instructions[index:index] = exit_code


def define_fail_if(module: str) -> str:
    """Return `module`, with the definition of `FAIL_IF` if it declares that function."""
    module, count = re.subn(rf"(?m)^declare void @{FAIL_IF}\(.*", _DEFINITION, module)
    if count and "\ndeclare void @ortlab_fail(" not in module:
        module += "declare void @ortlab_fail(ptr, i64) nounwind\n"
    return module
