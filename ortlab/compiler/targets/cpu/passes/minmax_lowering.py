"""Shorter x86 code for the maximum and minimum reductions of vectorized loops.

x86's max instruction computes `x > a ? x : a`. LLVM lowers the NaN-propagating `llvm.maximum` to
three instructions, which all compete with multiplications for execution ports.
"""

import re

from ortlab.compiler.targets.cpu import text_ir
from ortlab.compiler.targets.cpu.passes.reduction_reassociation import IDENTITIES, MINMAX_PREDICATES
from ortlab.compiler.targets.cpu.text_ir import LOCAL, Function, Instruction, InstructionList

_VECTOR = r"<(\d+) x (float|double)>"
_CALL = rf"call nsz {_VECTOR} @llvm\.(maximum|minimum)\S*\(<[^>]*> ({LOCAL}), <[^>]*> ({LOCAL})\)"
_HORIZONTAL = rf"call nsz \w+ @llvm\.vector\.reduce\.f(max|min)imum\S*\({_VECTOR} ({LOCAL})\)"


def lower_minmax(function: Function) -> None:
    for block, call, groups in text_ir.find_matches(function.blocks.values(), _HORIZONTAL):
        block.replace(call, _emit_horizontal_minmax(function, groups))
    for loop in function.find_loops(innermost=True):
        definitions = loop.definitions
        for block, call, groups in text_ir.find_matches(loop.blocks, _CALL):
            block.replace(call, _emit_minmax(function, definitions, groups))


def _emit_horizontal_minmax(function: Function, groups: tuple[str, ...]) -> list[Instruction]:
    """Test for NaN once, instead of in each step of the reduction."""
    operation, lanes, element, vector = groups
    operand, code = f"<{lanes} x {element}> {vector}", InstructionList(function)
    extreme = code.emit(f"call nnan nsz {element} @llvm.vector.reduce.f{operation}({operand})")
    is_nan = code.emit(f"fcmp uno {operand}, {vector}")
    has_nan = code.emit(f"call i1 @llvm.vector.reduce.or(<{lanes} x i1> {is_nan})")
    code.emit_select(has_nan, element, "0x7FF8000000000000", extreme)
    return code


def _emit_minmax(
    function: Function, definitions: dict[str, Instruction], groups: tuple[str, ...]
) -> list[Instruction]:
    lanes, element, operation, accumulator, term = groups
    llvm_type = f"<{lanes} x {element}>"
    mask_type, integer_type = f"<{lanes} x i1>", f"<{lanes} x i{32 if element == 'float' else 64}>"
    predicate, identity = MINMAX_PREDICATES[operation], f"splat ({element} {IDENTITIES[operation]})"
    code = InstructionList(function)
    # `reduction_reassociation` masks a skipped NaN with the identity; x86 skips it without that.
    select = definitions.get(term, Instruction("", ""))
    pattern = rf"select {mask_type} {{}}, {llvm_type} {{}}, {llvm_type} {re.escape(identity)}$"
    condition, unmasked = select.match_pattern(pattern) or ("", "")
    mask_text = f"fcmp {predicate} {llvm_type} {unmasked}, {identity}"
    skips_nan = condition in definitions and definitions[condition].text == mask_text
    x = unmasked if skips_nan else term
    mask = code.emit(f"fcmp {predicate} {llvm_type} {x}, {accumulator}")
    result = code.emit(f"select {mask_type} {mask}, {llvm_type} {x}, {llvm_type} {accumulator}")
    if not skips_nan:  # A float with all bits set is a NaN.
        is_nan = code.emit(f"fcmp uno {llvm_type} {x}, {x}")
        nan_mask = code.emit(f"sext {mask_type} {is_nan} to {integer_type}")
        bits = code.emit(f"bitcast {llvm_type} {result} to {integer_type}")
        bits = code.emit(f"or {integer_type} {bits}, {nan_mask}")
        code.emit(f"bitcast {integer_type} {bits} to {llvm_type}")
    return code
