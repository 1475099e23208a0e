"""Hoists bounds checks and negative-index wraparound out of loops, so that they vectorize.

LLVM does so only if it can prove that an index is non-negative and checked on every iteration.
This pass versions the loop: a guard in the preheader tests at run time that no affine index will be
negative or out of range. If the guard fails, an unmodified clone of the loop runs.
"""

import re
from typing import NamedTuple

from ortlab.compiler.targets.cpu import text_ir
from ortlab.compiler.targets.cpu.text_ir import Block, Function, Instruction, InstructionList, Loop

_MAX_LOOP_INSTRUCTIONS = 1000  # Cloning a larger loop costs too much compile time.
_MAX_TRIP_COUNT, _MAX_STEP = 1 << 50, 1 << 12  # So that their product cannot overflow.
_SELECT = "select i1 {}, i64 {}, i64 {}"
_FLAGS = r"(?:\w+ )*?"
_ICMP = r"icmp (?:samesign )?(\w+) i64 {}, {}"
_ARITHMETIC = rf"(add|sub|mul|shl|xor|and|or disjoint) {_FLAGS}i64 {{}}, {{}}"


class Affine(NamedTuple):
    """An i64 equal to start + step * t in iteration t. The preheader computes `start`."""

    start: str
    step: int


class _Comparison(NamedTuple):
    """A comparison of a non-decreasing affine value with a loop-invariant `bound`."""

    affine: Affine
    predicate: str
    bound: str


class TripCount(NamedTuple):
    """`code`, inserted before a loop, computes its trip count `value`, valid if `is_valid`."""

    code: InstructionList
    value: str
    is_valid: str
    affine_values: dict[str, Affine]  # By local name. `code` also computes their starts.


def compute_trip_count(function: Function, loop: Loop) -> TripCount | None:
    """Return None unless the only exit of `loop`, hoisted checks aside, tests a counter."""
    for block in loop.blocks:
        successors = block.successors
        if constant := block.instructions[-1].match_pattern("br i1 (true|false),"):
            successors = [successors[constant[0] == "false"]]
        if block is not loop.latch and not loop.labels.issuperset(successors):
            return None
    return _InductionAnalysis(function, loop).trip_count


def hoist_bounds_checks(function: Function, loop: Loop) -> None:
    if len(loop.instructions) > _MAX_LOOP_INSTRUCTIONS or len(loop.preheader.successors) != 1:
        return
    analysis = _InductionAnalysis(function, loop)
    if analysis.replacements:
        fallback = function.clone_loop(loop)
        fallback.set_metadata({"vectorize.enable": "i1 false"})
        branch = loop.preheader.instructions.pop()
        guard = analysis.code.emit(f"freeze i1 {analysis.guard}")
        branch.text = f"br i1 {guard}, label {loop.header.label}, label {fallback.header.label}"
        loop.preheader.instructions += [*analysis.code, branch]
        for instruction, text in analysis.replacements.items():
            instruction.text = text


def _format_initially_false(condition: _Comparison) -> str:
    affine, predicate, bound = condition
    return f"icmp {text_ir.INVERSE_PREDICATES[predicate]} i64 {affine.start}, {bound}"


class _InductionAnalysis:
    """`code` computes `guard`, under which the `replacements` preserve the loop's behavior."""

    def __init__(self, function: Function, loop: Loop) -> None:
        self.code = InstructionList(function)
        self.replacements: dict[Instruction, str] = {}
        self.guard = "true"
        self.trip_count: TripCount | None = None
        self._loop, self._emit = loop, self.code.emit
        self._definitions = loop.definitions
        self._affine_values: dict[str, Affine] = {}
        for phi in loop.header.phis:
            self._record_induction_variable(phi)
        # The first scan finds the exit condition. The second sees indices without wraparound.
        for instruction in loop.instructions:
            self._record_affine(instruction)
        exit_condition = self._get_exit_condition(loop.latch)
        if not exit_condition or not exit_condition.affine.step:
            return
        self._last_iteration = self._emit_last_iteration(exit_condition)
        # If the first iteration exits, `_last_iteration` has wrapped around.
        continues = self._emit(_format_initially_false(exit_condition))
        is_valid = self._emit(f"and i1 {continues}, {self.guard}")
        count = self._emit(f"add i64 {self._last_iteration}, 1")
        self.trip_count = TripCount(self.code, count, is_valid, dict(self._affine_values))
        self._add_guard(f"icmp ult i64 {self._last_iteration}, {_MAX_TRIP_COUNT}")
        for instruction in loop.instructions:
            value = self._eliminate_wraparound(instruction)
            if value := value or self._eliminate_broadcast(instruction):
                self.replacements[instruction] = f"add i64 {value}, 0"
            self._record_quotient(instruction)
            self._record_affine(instruction)
        for block in loop.blocks:
            can_fail = any(map(function.leads_to_unreachable, set(block.successors) - loop.labels))
            is_check = can_fail and block is not loop.latch
            if is_check and (condition := self._get_exit_condition(block)):
                self._guard_always_false(condition)
                # The edge stays, so that the successor's phis remain valid.
                constant = "true" if block.successors[0] in loop.labels else "false"
                branch = block.instructions[-1]
                self.replacements[branch] = f"br i1 {constant},{branch.text.partition(',')[2]}"

    def _add_guard(self, comparison: str) -> None:
        self.guard = self._emit(f"and i1 {self._emit(comparison)}, {self.guard}")

    def _get_affine(self, value: str) -> Affine | None:
        return self._affine_values.get(value) if value in self._definitions else Affine(value, 0)

    def _record_induction_variable(self, phi: Instruction) -> None:
        if increment := self._definitions.get(phi.incoming[self._loop.latch.label]):
            match = increment.match_pattern(rf"add {_FLAGS}i64 {{}}, (-?\d+)")
            if match and match[0] == phi.result:
                start = phi.incoming[self._loop.preheader.label]
                self._affine_values[phi.result] = Affine(start, int(match[1]))

    def _record_affine(self, instruction: Instruction) -> None:
        if instruction.result in self._affine_values:
            return
        text = self.replacements.get(instruction, instruction.text)
        match = Instruction("", text).match_pattern(_ARITHMETIC)
        a, b = map(self._get_affine, match[1:]) if match else (None, None)
        if not a or not b:
            return
        operation = match[0].replace("or disjoint", "add")
        constant = int(b.start) if re.fullmatch(r"-?\d+", b.start) and not b.step else None
        if operation in ("add", "sub"):
            step = a.step + b.step if operation == "add" else a.step - b.step
        elif not a.step and not b.step:
            step = 0
        elif operation == "mul" and constant is not None:
            step = a.step * constant
        elif operation == "shl" and constant is not None:
            step = a.step << (constant & 63)
        elif operation == "xor" and constant == -1:
            step = -a.step
        else:
            return
        start = self._emit(f"{operation} i64 {a.start}, {b.start}")
        self._affine_values[instruction.result] = Affine(start, step)

    def _make_comparison(self, predicate: str, left: str, right: str) -> _Comparison | None:
        affine, bound = self._get_affine(left), self._get_affine(right)
        if affine and bound and bound.step:
            affine, bound, predicate = bound, affine, text_ir.SWAPPED_PREDICATES[predicate]
        if not affine or not bound or bound.step or abs(affine.step) > _MAX_STEP:
            return None
        if affine.step >= 0:
            return _Comparison(affine, predicate, bound.start)
        # Inverting the bits of both sides reverses their order, signed or not.
        start, limit = (self._emit(f"xor i64 {side.start}, -1") for side in (affine, bound))
        swapped = text_ir.SWAPPED_PREDICATES[predicate]
        return _Comparison(Affine(start, -affine.step), swapped, limit)

    def _match_icmp(self, condition: str) -> tuple[str, ...]:
        instruction = self._definitions.get(condition)
        return instruction.match_pattern(_ICMP) if instruction else ()

    def _get_exit_condition(self, block: Block) -> _Comparison | None:
        """Return the comparison that is true when `block` exits the loop."""
        match = block.instructions[-1].match_pattern("br i1 {}")
        stays_in_loop = [label in self._loop.labels for label in block.successors]
        if not match or all(stays_in_loop) or not (comparison := self._match_icmp(match[0])):
            return None
        predicate, left, right = comparison
        exit_predicate = text_ir.INVERSE_PREDICATES[predicate] if stays_in_loop[0] else predicate
        return self._make_comparison(exit_predicate, left, right)

    def _emit_distance(self, condition: _Comparison) -> str:
        """Emit the increment, modulo 2^64, at which `condition` first becomes true."""
        if condition.predicate[1] == "l":
            first = str(-1 << 63) if condition.predicate[0] == "s" else "0"
        else:
            is_strict = condition.predicate in ("sgt", "ugt", "ne")
            first = self._emit(f"add i64 {condition.bound}, {int(is_strict)}")
        return self._emit(f"sub i64 {first}, {condition.affine.start}")

    def _emit_last_iteration(self, exit_condition: _Comparison) -> str:
        start, step = exit_condition.affine
        rounded_up = self._emit(f"add i64 {self._emit_distance(exit_condition)}, {step - 1}")
        last = self._emit(f"udiv i64 {rounded_up}, {step}")
        last_value = self._emit(f"add i64 {self._emit(f'mul i64 {last}, {step}')}, {start}")
        self._add_guard(f"icmp {exit_condition.predicate} i64 {last_value}, {exit_condition.bound}")
        return last

    def _guard_always_false(self, condition: _Comparison) -> None:
        self._add_guard(_format_initially_false(condition))
        if condition.affine.step:
            total_step = self._emit(f"mul i64 {self._last_iteration}, {condition.affine.step}")
            self._add_guard(f"icmp ugt i64 {self._emit_distance(condition)}, {total_step}")

    def _try_assume_false(self, predicate: str, left: str, right: str) -> bool:
        condition = self._make_comparison(predicate, left, right)
        if not condition or not condition.affine.step:
            return False
        self._guard_always_false(condition)
        return True

    def _record_quotient(self, instruction: Instruction) -> None:
        """Record a right shift of an affine value whose step is a multiple of the divisor."""
        match = instruction.match_pattern(r"[al]shr (?:exact )?i64 {}, (\d)\b")
        if match and (affine := self._get_affine(match[0])):
            step, remainder = divmod(affine.step, 1 << int(match[1]))
            if not remainder and self._try_assume_false("slt", match[0], "0"):
                start = self._emit(f"lshr i64 {affine.start}, {match[1]}")
                self._affine_values[instruction.result] = Affine(start, step)
                self.replacements[instruction] = instruction.text.replace("ashr", "lshr", 1)

    def _eliminate_wraparound(self, instruction: Instruction) -> str | None:
        """If `instruction` wraps a negative index, return its value for a non-negative one."""
        if match := instruction.match_pattern(r"ashr (?:exact )?i64 {}, 63\b"):
            return "0" if self._try_assume_false("slt", match[0], "0") else None
        match = instruction.match_pattern(_SELECT)
        if not match or not (comparison := self._match_icmp(match[0])):
            return None
        # The select is between the length and 0, or two indices. LLVM rewrites its condition in
        # many ways, such as i < k for i - k < 0.
        predicate, left, right = comparison
        wrapped, unwrapped = match[1:]
        if wrapped == "0" or (unwrapped != "0" and (predicate, right) == ("sgt", "-1")):
            predicate = text_ir.INVERSE_PREDICATES[predicate]
            wrapped, unwrapped = unwrapped, wrapped
        a, b = self._get_affine(wrapped), self._get_affine(unwrapped)
        # Any other select comes from the kernel's source, so its condition may be true.
        if not a or not b or a.step != b.step or predicate[0] != "s":
            return None
        if unwrapped != "0" and not b.step:
            return None
        return unwrapped if self._try_assume_false(predicate, left, right) else None

    def _eliminate_broadcast(self, instruction: Instruction) -> str | None:
        """If `instruction` clamps the index of a broadcast axis, return the unclamped index."""
        if match := instruction.match_pattern(r"call i64 @llvm\.umin\.i64\(i64 {}, i64 {}\)"):
            is_counter = self._get_affine(match[0]) == Affine("0", 1)
            return match[0] if is_counter and self._try_assume_false("ugt", *match) else None
        if (match := instruction.match_pattern(_SELECT)) and match[0] not in self._definitions:
            condition, counter, broadcast_index = match
            phi = self._definitions.get(broadcast_index)
            if phi in self._loop.header.phis and self._get_affine(counter) == Affine("0", 1):
                self.guard = self._emit(f"and i1 {condition}, {self.guard}")
                return counter
        return None
