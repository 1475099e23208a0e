"""Combines the products of a 32-bit word's bit fields with loop-invariant int8 values.

In `sum((word >> 4 * j & 15) * q[j] for j in range(8))`, the fields at one offset in each of the
word's bytes form one dot product. It is an opaque call with vector variants for the vectorizer,
and each call is then expanded for its lane count.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from ortlab.compiler.targets.cpu import text_ir
from ortlab.compiler.targets.cpu.machine import Machine
from ortlab.compiler.targets.cpu.passes import integer_sums
from ortlab.compiler.targets.cpu.passes.integer_sums import (
    BINARY,
    CAST,
    Definitions,
    match_definition,
)
from ortlab.compiler.targets.cpu.text_ir import Function, Instruction, InstructionList, Loop

# Each takes an i32 total, 4 unsigned bytes and 4 signed bytes. The number is the fields' maximum
# width: with 7 bits, a sum of two products fits in 16 bits.
_FUNCTIONS = "ortlab_dot7", "ortlab_dot8"
_LANE_COUNTS = 4, 8, 16
_PURE = "nounwind willreturn speculatable memory(none)"
_TYPE = r"(?:i32|<\d+ x i32>)"
_ARGUMENT = rf"{_TYPE} ({text_ir.LOCAL}|<[^>]*>|splat \([^)]*\)|[-\w]+)"
_CALL = rf"call {_TYPE} @ortlab_dot([78])_(\d+)\({_ARGUMENT}, {_ARGUMENT}, {_ARGUMENT}\)"


class _Field(NamedTuple):
    """`width` bits of the i32 `word`, from bit `offset`."""

    word: str
    offset: int
    width: int


def combine_products(function: Function, loop: Loop) -> None:
    if not text_ir.find_matches(loop.blocks, r"load (i32),"):
        return
    local = loop.definitions
    definitions = {i.result: i for block in function.blocks.values() for i in block.instructions}
    additions = text_ir.find_matches(loop.blocks, r"add (?:nuw |nsw )*(i32|i64) {}, {}")
    interior = {operand for _, _, groups in additions for operand in groups[1:]}
    for block, root, (llvm_type, _, _) in additions:
        if root.result in interior:
            continue
        # For each field of a word's first byte, the term and the int8 factor by byte index.
        groups: dict[_Field, dict[int, tuple[str, str]]] = defaultdict(dict)
        terms = integer_sums.find_terms(local, root.result)
        for term in terms:
            if product := _match_product(definitions, local, term):
                field, factor = product
                byte_index, offset = divmod(field.offset, 8)
                if offset + field.width <= 8:
                    groups[field._replace(offset=offset)][byte_index] = term, factor
        code, total = InstructionList(function), "0"
        for field, products in groups.items():
            if len(products) == 4:
                total = _emit_call(code, total, field, [products[i][1] for i in range(4)])
                for term, _ in products.values():
                    terms.remove(term)
        if code:
            if llvm_type == "i64":
                total = code.emit(f"sext i32 {total} to i64")
            for term in terms:
                total = code.emit(f"add {llvm_type} {total}, {term}")
            block.replace(root, code)


def _match_product(
    definitions: Definitions, local: Definitions, term: str
) -> tuple[_Field, str] | None:
    match = match_definition(local, term, BINARY)
    if not match or match[0] != "mul":
        return None
    for left, right in (match[2:], match[:1:-1]):
        factor = match_definition(definitions, right, "sext i8 {} to")
        if factor and _is_invariant(local, factor[0]) and (field := _match_field(local, left)):
            return field, factor[0]
    return None


def _is_invariant(local: Definitions, value: str, depth: int = 8) -> bool:
    """An estimate, which counts a load from an invariant address. It affects only speed."""
    if value not in local:
        return True
    if local[value].opcode == "phi" or not depth:
        return False
    return all(_is_invariant(local, operand, depth - 1) for operand in local[value].operands)


def _match_field(local: Definitions, value: str) -> _Field | None:
    if match_definition(local, value, r"load (i32),"):
        return _Field(value, 0, 32)
    if cast := match_definition(local, value, CAST):
        opcode, _, source, bits = cast
        field = _match_field(local, source) if opcode != "sext" else None
        return field and field._replace(width=min(field.width, int(bits)))
    match = match_definition(local, value, BINARY)
    if not match or not match[3].isdigit():
        return None
    opcode, constant = match[0], int(match[3])
    if opcode == "lshr" and (field := _match_field(local, match[2])) and constant < field.width:
        return _Field(field.word, field.offset + constant, field.width - constant)
    is_mask = opcode == "and" and constant and not constant & constant + 1
    if is_mask and (field := _match_field(local, match[2])):
        return field._replace(width=min(field.width, constant.bit_length()))
    return None


def _emit_call(code: InstructionList, total: str, field: _Field, factors: list[str]) -> str:
    shifted = code.emit(f"lshr i32 {field.word}, {field.offset}")
    unsigned = code.emit(f"and i32 {shifted}, {((1 << field.width) - 1) * 0x01010101}")
    signed = "0"
    for index, factor in enumerate(factors):
        byte = code.emit(f"shl i32 {code.emit(f'zext i8 {factor} to i32')}, {8 * index}")
        signed = code.emit(f"or i32 {signed}, {byte}")
    name = _FUNCTIONS[field.width == 8]
    variants = ",".join(f"_ZGV_LLVM_N{n}vvv_{name}_1({name}_{n})" for n in _LANE_COUNTS)
    call = f"call i32 @{name}_1(i32 {total}, i32 {unsigned}, i32 {signed})"
    return code.emit(f'{call} "vector-function-abi-variant"="{variants}"')


def declare_vector_variants(module: str) -> str:
    """Declare the functions that `combine_products` calls, and keep them for the vectorizer."""
    if not re.search(r"(?m)^  \S+ = call i32 @ortlab_dot", module):
        return module
    used = []
    for name in _FUNCTIONS:
        for lanes in (1, *_LANE_COUNTS):
            llvm_type = "i32" if lanes == 1 else f"<{lanes} x i32>"
            module += f"declare {llvm_type} @{name}_{lanes}({', '.join([llvm_type] * 3)}) {_PURE}\n"
            used.append(f"ptr @{name}_{lanes}")
    return f"{module}@llvm.used = appending global [{len(used)} x ptr] [{', '.join(used)}]\n"


def release_vector_variants(module: str) -> str:
    return re.sub(r"(?m)^@llvm\.used .*@ortlab_dot.*", "", module)


def expand_calls(function: Function, machine: Machine) -> None:
    for block, call, groups in text_ir.find_matches(function.blocks.values(), _CALL):
        block.replace(call, _emit_dot(function, machine, groups))


def _emit_dot(function: Function, machine: Machine, groups: tuple[str, ...]) -> list[Instruction]:
    width, lanes, code = int(groups[0]), int(groups[1]), InstructionList(function)
    words, data, halves = f"<{lanes} x i32>", f"<{4 * lanes} x i8>", f"<{2 * lanes} x i16>"
    if lanes == 1 or 32 * lanes > machine.integer_vector_bits:
        return _emit_portable_dot(function, lanes, *groups[2:])
    has_7_bit_dot = width == 7 and machine.integer_vector_bits >= 256
    operand_type = data if machine.has_vnni or has_7_bit_dot else halves
    total = groups[2]
    unsigned, signed = (code.emit(f"bitcast {words} {x} to {operand_type}") for x in groups[3:])
    if machine.has_vnni:
        integer_sums.emit_byte_dot(code, lanes, total, unsigned, signed)
    elif has_7_bit_dot:
        integer_sums.emit_7_bit_dot(code, lanes, total, unsigned, signed)
    else:
        for shift in (8, 0):  # The even bytes, and then the odd ones.
            left = code.emit(f"shl {halves} {unsigned}, splat (i16 {shift})")
            left = code.emit(f"lshr {halves} {left}, splat (i16 8)")
            right = code.emit(f"shl {halves} {signed}, splat (i16 {shift})")
            right = code.emit(f"ashr {halves} {right}, splat (i16 8)")
            total = integer_sums.emit_word_dot(code, lanes, total, left, right)
    return code


def _emit_portable_dot(
    function: Function, lanes: int, total: str, unsigned: str, signed: str
) -> InstructionList:
    code, llvm_type = InstructionList(function), "i32" if lanes == 1 else f"<{lanes} x i32>"

    def emit_shift(opcode: str, value: str, count: int) -> str:
        amount = count if lanes == 1 else f"splat (i32 {count})"
        return code.emit(f"{opcode} {llvm_type} {value}, {amount}")

    for shift in range(0, 32, 8):
        left = emit_shift("lshr", emit_shift("shl", unsigned, shift), 24)
        right = emit_shift("ashr", emit_shift("shl", signed, shift), 24)
        product = code.emit(f"mul {llvm_type} {left}, {right}")
        total = code.emit(f"add {llvm_type} {total}, {product}")
    return code
