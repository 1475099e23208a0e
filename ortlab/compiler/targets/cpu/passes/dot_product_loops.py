"""Vectorizes a loop that only sums products of bytes, with narrow lanes.

Integer arithmetic in a kernel has 64 bits, so LLVM would use 64-bit lanes. If each factor provably
has at most 9 bits, 32-bit lanes give the same sum. The original loop remains for trip counts below
one vector, and for those at which a lane could overflow.
"""

import re
from typing import NamedTuple

from ortlab.compiler.targets.cpu import text_ir
from ortlab.compiler.targets.cpu.machine import Machine
from ortlab.compiler.targets.cpu.passes import integer_sums
from ortlab.compiler.targets.cpu.passes.bounds_check_elimination import (
    Affine,
    TripCount,
    compute_trip_count,
)
from ortlab.compiler.targets.cpu.passes.integer_sums import (
    BINARY,
    CAST,
    Definitions,
    match_definition,
)
from ortlab.compiler.targets.cpu.text_ir import Function, Instruction, InstructionList, Loop

_MAX_LOOP_INSTRUCTIONS, _MAX_FACTOR_DEPTH = 200, 8
_MAX_FACTOR = 256
_ADDRESS = r"getelementptr (?:inbounds |nusw |nuw )*i8, ptr {}, i64 {}$"
_SIDE_EFFECT = r"(store|atomicrmw|cmpxchg|fence|call(?! void @llvm\.(?:assume|experimental\.noal)))"


class _UnsupportedLoopError(Exception):
    """The loop computes something other than sums of products of consecutive bytes."""


class _Factor(NamedTuple):
    value: str
    bits: int  # Of the value's type.
    low: int
    high: int


class _Sum(NamedTuple):
    phi: Instruction
    llvm_type: str
    products: list[tuple[_Factor, _Factor]]


def add_vector_loop(function: Function, loop: Loop, machine: Machine) -> None:
    if (
        len(loop.instructions) > _MAX_LOOP_INSTRUCTIONS
        or not text_ir.find_matches(loop.blocks, "load (i8),")
        or text_ir.find_matches(loop.blocks, _SIDE_EFFECT)
        or not (trip_count := compute_trip_count(function, loop))
    ):
        return
    try:
        _VectorLoop(function, loop, trip_count, machine).insert_blocks()
    except _UnsupportedLoopError:
        return


def _compute_range(definitions: Definitions, value: str, bits: int, depth: int) -> tuple[int, int]:
    """Return bounds of `value` as a signed integer of `bits` bits."""
    if re.fullmatch(r"-?\d+", value):
        return int(value), int(value)
    low, high = full_range = -1 << bits - 1, (1 << bits - 1) - 1
    if depth and (cast := match_definition(definitions, value, CAST)):
        low, high = _compute_range(definitions, cast[2], int(cast[1]), depth - 1)
        if cast[0] == "zext" and low < 0:
            low, high = 0, (1 << int(cast[1])) - 1
    elif depth and (match := match_definition(definitions, value, BINARY)):
        opcode = match[0]
        (a, b), (c, d) = (_compute_range(definitions, x, bits, depth - 1) for x in match[2:])
        if opcode == "add":
            low, high = a + c, b + d
        elif opcode == "sub":
            low, high = a - d, b - c
        elif opcode == "and" and c >= 0:
            low, high = 0, d
        elif opcode == "xor" and min(a, c) >= 0:
            low, high = 0, (1 << max(b, d).bit_length()) - 1
        elif opcode in ("ashr", "lshr") and 0 <= c == d:
            if opcode == "lshr" and a < 0:
                a, b = 0, (1 << bits) - 1
            low, high = a >> c, b >> c
    return (low, high) if full_range[0] <= low and high <= full_range[1] else full_range


class _VectorLoop:
    """Raises `_UnsupportedLoopError`, if at all, before it changes the function."""

    def __init__(
        self, function: Function, loop: Loop, trip_count: TripCount, machine: Machine
    ) -> None:
        self._function, self._loop, self._trip_count = function, loop, trip_count
        self._has_vnni, self._lanes = machine.has_vnni, machine.integer_vector_bits // 32
        self._step = 4 * self._lanes  # Scalar iterations per vector iteration.
        self._local = loop.definitions
        blocks = function.blocks.values()
        self._definitions = {i.result: i for block in blocks for i in block.instructions}
        [exit_label] = set(loop.latch.successors) - loop.labels
        self._exit_block = function.blocks[exit_label]
        live_values = [phi.incoming[loop.latch.label] for phi in self._exit_block.phis]
        self._sums = {name: self._match_sum(name) for name in live_values if name in self._local}
        if not self._sums:
            raise _UnsupportedLoopError

    def _match_sum(self, value: str) -> _Sum:
        terms = integer_sums.find_terms(self._local, value)
        for phi in self._loop.header.phis:
            is_carried = phi.incoming[self._loop.latch.label] == value and phi.result in terms
            if is_carried and (llvm_type := phi.match_pattern("phi (i32|i64) ")):
                terms.remove(phi.result)
                return _Sum(phi, llvm_type[0], list(map(self._match_product, terms)))
        raise _UnsupportedLoopError

    def _match_product(self, term: str) -> tuple[_Factor, _Factor]:
        match = match_definition(self._local, term, BINARY)
        if not match or match[0] != "mul":
            raise _UnsupportedLoopError
        bits = int(match[1])
        left, right = (
            _Factor(x, bits, *_compute_range(self._definitions, x, bits, _MAX_FACTOR_DEPTH))
            for x in match[2:]
        )
        if max(-left.low, -right.low, left.high, right.high) > _MAX_FACTOR:
            raise _UnsupportedLoopError
        return left, right

    def insert_blocks(self) -> None:
        function, loop, step = self._function, self._loop, self._step
        count, words = self._trip_count.value, f"<{self._lanes} x i32>"
        head_code, body_code, exit_code = (InstructionList(function) for _ in range(3))

        # The first vector takes the remainder, from 1 to `step` iterations.
        last_lane = head_code.emit(f"and i64 {head_code.emit(f'sub i64 {count}, 1')}, {step - 1}")
        start = head_code.emit(f"add i64 {last_lane}, 1")
        limit = self._emit_splat(head_code, head_code.emit(f"trunc i64 {start} to i8"), 8)
        indices = ", ".join(f"i8 {lane}" for lane in range(step))
        mask = head_code.emit(f"icmp sgt <{step} x i8> {limit}, <{indices}>")
        offset, totals = function.make_name(), {name: function.make_name() for name in self._sums}
        initial = {n: self._emit_sum(head_code, n, "zeroinitializer", "0", mask) for n in totals}
        updated = {
            n: self._emit_sum(body_code, n, totals[n], offset, "splat (i1 true)") for n in totals
        }
        next_offset = body_code.emit(f"add i64 {offset}, {step}")

        dispatch = function.insert_preheader(loop)
        head, test, body, done = (function.add_block() for _ in range(4))
        code = self._trip_count.code
        # A lane gains 4 products of each term per vector, and must stay below 2^31.
        term_count = max(len(total.products) for total in self._sums.values())
        max_count = ((1 << 31) // (4 * term_count * _MAX_FACTOR**2) - 1) * step
        excess = code.emit(f"sub i64 {count}, {step}")
        is_in_range = code.emit(f"icmp ule i64 {excess}, {max_count - step}")
        is_vector = code.emit(f"and i1 {is_in_range}, {self._trip_count.is_valid}")
        is_vector = code.emit(f"freeze i1 {is_vector}")
        branch = f"br i1 {is_vector}, label {head.label}, label {loop.header.label}"
        dispatch.instructions[-1:] = [*code, Instruction("", branch)]
        head.instructions += [*head_code, Instruction("", f"br label {test.label}")]
        body.instructions += [*body_code, Instruction("", f"br label {test.label}")]
        phis = [(totals[name], words, initial[name], updated[name]) for name in totals]
        for name, llvm_type, first, following in [(offset, "i64", start, next_offset), *phis]:
            pairs = f"[ {first}, {head.label} ], [ {following}, {body.label} ]"
            test.instructions.append(Instruction(name, f"phi {llvm_type} {pairs}"))
        is_done = function.make_name()
        test.instructions += [
            Instruction(is_done, f"icmp eq i64 {offset}, {count}"),
            Instruction("", f"br i1 {is_done}, label {done.label}, label {body.label}"),
        ]

        results = {}
        for name, (phi, llvm_type, _) in self._sums.items():
            vector, vector_type = totals[name], f"<{self._lanes} x {llvm_type}>"
            if llvm_type == "i64":
                vector = exit_code.emit(f"sext {words} {vector} to {vector_type}")
            total = exit_code.emit(
                f"call {llvm_type} @llvm.vector.reduce.add({vector_type} {vector})"
            )
            results[name] = exit_code.emit(
                f"add {llvm_type} {phi.incoming[dispatch.label]}, {total}"
            )
        done.instructions += [*exit_code, Instruction("", f"br label {self._exit_block.label}")]
        for phi in self._exit_block.phis:
            value = phi.incoming[loop.latch.label]
            phi.add_incoming(results.get(value, value), done.label)

    def _emit_sum(
        self, code: InstructionList, name: str, total: str, offset: str, mask: str
    ) -> str:
        """Add to `total` the products of the iterations from `offset` that `mask` selects."""
        for factors in self._sums[name].products:
            left, right = sorted(factors, key=lambda factor: factor.high, reverse=True)
            is_unsigned = left.low >= 0 and left.high < 256
            is_signed = left.low >= -128 and left.high < 128
            is_right_signed = right.low >= -128 and right.high < 128
            uses_bytes = self._has_vnni and is_right_signed and (is_unsigned or is_signed)
            narrow = f"<{self._step} x {'i8' if uses_bytes else 'i16'}>"
            operands = []
            for factor in (left, right):
                vector = self._emit_vector(code, factor.value, factor.bits, offset)
                wide = f"<{self._step} x i{factor.bits}>"
                operands.append(code.emit(f"trunc {wide} {vector} to {narrow}"))
            a, b = operands
            b = code.emit(
                f"select <{self._step} x i1> {mask}, {narrow} {b}, {narrow} zeroinitializer"
            )
            if not uses_bytes:
                for first in (0, self._step // 2):
                    lanes = range(first, first + self._step // 2)
                    x, y = (integer_sums.emit_shuffle(code, narrow, v, lanes) for v in (a, b))
                    total = integer_sums.emit_word_dot(code, self._lanes, total, x, y)
                continue
            words, zero = f"<{self._lanes} x i32>", "zeroinitializer"
            if not is_unsigned:  # a * b = (a + 128) * b - 128 * b
                a = code.emit(f"xor {narrow} {a}, splat (i8 -128)")
                bias = integer_sums.emit_byte_dot(code, self._lanes, zero, "splat (i8 -128)", b)
                total = code.emit(f"sub {words} {total}, {bias}")
            # Starting from zero keeps the instruction's latency out of the loop-carried chain.
            sums = integer_sums.emit_byte_dot(code, self._lanes, zero, a, b)
            total = code.emit(f"add {words} {total}, {sums}")
        return total

    def _emit_splat(self, code: InstructionList, value: str, bits: int) -> str:
        vector_type = f"<{self._step} x i{bits}>"
        vector = code.emit(f"insertelement {vector_type} poison, i{bits} {value}, i64 0")
        return integer_sums.emit_shuffle(code, vector_type, vector, [0] * self._step)

    def _emit_vector(
        self, code: InstructionList, value: str, bits: int, offset: str, depth: int = 0
    ) -> str:
        """Emit the values of `value` in the iterations from `offset`."""
        vector_type = f"<{self._step} x i{bits}>"
        if value not in self._local:
            return self._emit_splat(code, value, bits)
        if depth > _MAX_FACTOR_DEPTH:
            raise _UnsupportedLoopError
        if load := match_definition(self._local, value, "load i8, ptr {}"):
            start, stride = self._emit_address(code, load[0])
            if stride != 1:
                raise _UnsupportedLoopError
            address = code.emit(f"getelementptr i8, ptr {start}, i64 {offset}")
            return code.emit(f"load {vector_type}, ptr {address}, align 1")
        if cast := match_definition(self._local, value, CAST):
            source = self._emit_vector(code, cast[2], int(cast[1]), offset, depth + 1)
            return code.emit(f"{cast[0]} <{self._step} x i{cast[1]}> {source} to {vector_type}")
        if match := match_definition(self._local, value, BINARY):
            left, right = (self._emit_vector(code, x, bits, offset, depth + 1) for x in match[2:])
            return code.emit(f"{match[0]} {vector_type} {left}, {right}")
        raise _UnsupportedLoopError

    def _emit_address(self, code: InstructionList, pointer: str) -> Affine:
        if pointer not in self._local:
            return Affine(pointer, 0)
        if not (match := match_definition(self._local, pointer, _ADDRESS)):
            raise _UnsupportedLoopError
        base, index = self._emit_address(code, match[0]), Affine(match[1], 0)
        if match[1] in self._local:
            if match[1] not in self._trip_count.affine_values:
                raise _UnsupportedLoopError
            index = self._trip_count.affine_values[match[1]]
        start = code.emit(f"getelementptr i8, ptr {base.start}, i64 {index.start}")
        return Affine(start, base.step + index.step)
