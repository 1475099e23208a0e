"""Keeps the rounding error of a float32 sum independent of the number of terms.

A sum is carried in float64, except within a block of iterations of a counted innermost loop. There
it stays float32, so that the loop keeps its vector width.
"""

from ortlab.compiler.targets.base import LIBRARY_SUM_FLAG
from ortlab.compiler.targets.cpu.passes.bounds_check_elimination import (
    TripCount,
    compute_trip_count,
)
from ortlab.compiler.targets.cpu.text_ir import Block, Function, Instruction, InstructionList, Loop

_BLOCK_SIZE = 4096
# Beyond the L2 cache, memory latency hides the horizontal sum that ends each block.
_MAX_CACHED_TRIP_COUNT, _UNCACHED_BLOCK_SIZE = 1 << 18, 512
# Without branch weights, the register allocator favors the deeper, strip-mined loop nest and spills
# around the original loop, where a short trip count cannot amortize the reloads.
_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 100}'
_ADDITION = r"(fadd|fsub) ((?:\w+ )*?)float {}, {}"
_REASSOCIATED_ADDITION = "fadd reassoc contract float {}, "

# For each header phi that is a sum, the names of its accumulator values.
_Sums = dict[str, set[str]]
_Chain = list[Instruction]


def block_sums(function: Function, loop: Loop) -> set[str]:
    """Limit the terms of the reassociated float32 sums in `loop` to one block at a time.

    `loop` remains for trip counts of at most one block, and a strip-mined copy runs the others.
    Returns the header labels of both, or nothing if `loop` is unchanged.
    """
    if not _find_sums(loop) or not (trip_count := compute_trip_count(function, loop)):
        return set()
    dispatch = function.insert_preheader(loop)
    outer_header = _strip_mine(function, clone := function.clone_loop(loop), trip_count)

    code = trip_count.code
    is_long = code.emit(f"icmp ugt i64 {trip_count.value}, {_BLOCK_SIZE}")
    is_blocked = code.emit(f"freeze i1 {code.emit(f'and i1 {is_long}, {trip_count.is_valid}')}")
    branch = f"br i1 {is_blocked}, label {outer_header.label}, label {loop.header.label}"
    dispatch.instructions[-1:] = [*code, Instruction("", branch + _UNLIKELY)]
    return isolate_sums(function, loop) | {clone.header.label}


def isolate_sums(function: Function, loop: Loop) -> set[str]:
    """Keep the reassociated sums of a `loop` of at most one block in float32.

    Returns its header label, or nothing if it has no such sum.
    """
    # An enclosing loop may carry the sum, and `widen_sums` must find it apart from this loop.
    sums = _find_sums(loop)
    entry_values = {phi.result: phi.incoming[loop.preheader.label] for phi in loop.header.phis}
    if starts := {n: value for n, value in entry_values.items() if n in sums and value[0] == "%"}:
        _restart_sums(function, loop, sums, starts)
    return {loop.header.label} if sums else set()


def _find_sums(loop: Loop) -> _Sums:
    sums: _Sums = {}
    phi_names = {phi.result for phi in loop.header.phis}
    for instruction in loop.instructions:
        if (match := instruction.match_pattern(_REASSOCIATED_ADDITION)) and match[0] in phi_names:
            sums.setdefault(match[0], {match[0]}).add(instruction.result)
    return sums


def _rename_local(instructions: list[Instruction], old_name: str, new_name: str) -> None:
    for instruction in instructions:
        instruction.text = instruction.rename_locals({old_name: new_name}).text


def _set_incoming(phi: Instruction, old_label: str, value: str, label: str) -> None:
    old_pair = f"[ {phi.incoming[old_label]}, {old_label} ]"
    phi.text = phi.text.replace(old_pair, f"[ {value}, {label} ]")


def _restart_sums(function: Function, loop: Loop, sums: _Sums, starts: dict[str, str]) -> Block:
    """Start sums at zero, and add their `starts` in a new exit block, which is returned."""
    [exit_label] = set(loop.latch.successors) - loop.labels
    exit_block, code = function.add_block(), InstructionList(function)
    offsets = {name: value for phi, value in starts.items() for name in sums[phi]}
    for phi in loop.header.phis:
        if phi.result in starts:
            _set_incoming(phi, loop.preheader.label, "-0.0", loop.preheader.label)
    for phi in function.blocks[exit_label].phis:
        value = phi.incoming[loop.latch.label]
        if value in offsets:
            value = code.emit(f"fadd float {offsets[value]}, {value}")
        _set_incoming(phi, loop.latch.label, value, exit_block.label)
    _rename_local(loop.latch.instructions[-1:], exit_label, exit_block.label)
    exit_block.instructions += [*code, Instruction("", f"br label {exit_label}")]
    return exit_block


def _strip_mine(function: Function, loop: Loop, trip_count: TripCount) -> Block:
    """Nest `loop` in a loop over blocks, and return the header of that loop."""
    sums, preheader, latch = _find_sums(loop), loop.preheader, loop.latch
    outer_names = {phi.result: function.make_name() for phi in loop.header.phis}
    entry_values = {phi.result: phi.incoming[preheader.label] for phi in loop.header.phis}
    outer_header = function.add_block()
    outer_latch = _restart_sums(function, loop, sums, {phi: outer_names[phi] for phi in sums})
    [exit_label] = outer_latch.successors
    header_code, latch_code = InstructionList(function), InstructionList(function)

    def add_outer_phi(name: str, llvm_type: str, entry_value: str, latch_value: str) -> None:
        pairs = f"[ {entry_value}, {preheader.label} ], [ {latch_value}, {outer_latch.label} ]"
        outer_header.instructions.append(Instruction(name, f"phi {llvm_type} {pairs}"))

    for phi in loop.header.phis:
        name, latch_value = outer_names[phi.result], phi.incoming[latch.label]
        if phi.result in sums:
            latch_value = latch_code.emit(f"fadd float {name}, {latch_value}")
        llvm_type = phi.text.removeprefix("phi ").partition(" [ ")[0]
        add_outer_phi(name, llvm_type, entry_values[phi.result], latch_value)
        entry_value = "-0.0" if phi.result in sums else name
        _set_incoming(phi, preheader.label, entry_value, outer_header.label)

    remaining = function.make_name()
    is_cached = header_code.emit(f"icmp ule i64 {trip_count.value}, {_MAX_CACHED_TRIP_COUNT}")
    limit = header_code.emit_select(is_cached, "i64", f"{_BLOCK_SIZE}", f"{_UNCACHED_BLOCK_SIZE}")
    size = header_code.emit(f"call i64 @llvm.umin(i64 {remaining}, i64 {limit})")
    next_remaining = latch_code.emit(f"sub i64 {remaining}, {size}")
    is_done = latch_code.emit(f"icmp eq i64 {next_remaining}, 0")
    add_outer_phi(remaining, "i64", trip_count.value, next_remaining)
    outer_header.instructions += [*header_code, Instruction("", f"br label {loop.header.label}")]
    branch = f"br i1 {is_done}, label {exit_label}, label {outer_header.label}"
    outer_latch.instructions[-1:] = [*latch_code, Instruction("", branch)]

    counter, code = function.make_name(), InstructionList(function)
    next_counter = code.emit(f"add nuw nsw i64 {counter}, 1")
    pairs = f"[ 0, {outer_header.label} ], [ {next_counter}, {latch.label} ]"
    loop.header.instructions.insert(0, Instruction(counter, f"phi i64 {pairs}"))
    predicate = "ne" if latch.successors[0] == loop.header.label else "eq"
    condition = code.emit(f"icmp {predicate} i64 {next_counter}, {size}")
    code.emit(f"br i1 {condition},{latch.instructions[-1].text.partition(',')[2]}")
    latch.replace(latch.instructions[-1], code)
    return outer_header


def widen_sums(function: Function, blocked_headers: set[str], *, exact: bool) -> None:
    """Carry in float64 each float32 sum that a loop outside `blocked_headers` does not read.

    If `exact`, only sums that have `LIBRARY_SUM_FLAG` change.
    """
    for loop in function.find_loops():  # An outer loop precedes its inner loops.
        for phi in () if loop.header.label in blocked_headers else loop.header.phis:
            if phi.text.startswith("phi float ") and (chain := _find_chain(loop, phi)):
                flags = [match[1] for step in chain if (match := step.match_pattern(_ADDITION))]
                if flags and (not exact or all(LIBRARY_SUM_FLAG in flag for flag in flags)):
                    _widen_chain(function, loop, phi, chain)


def _find_chain(loop: Loop, phi: Instruction) -> _Chain:
    """Return `phi` and its transitive users in `loop`, or [] unless they only add terms to it."""
    instructions, accumulators = loop.instructions, {phi.result}
    chain = [phi]
    while users := [
        user
        for user in instructions
        if user.result not in accumulators and not accumulators.isdisjoint(user.operands)
    ]:
        if any(user.opcode not in ("fadd", "fsub", "phi", "select") for user in users):
            return []
        chain += users
        accumulators.update(user.result for user in users)
    definitions = loop.definitions
    invariant_steps = {}
    for step in chain[1:]:
        if match := step.match_pattern(_ADDITION):
            opcode, _, total, term = match
            if opcode == "fadd" and term in accumulators:
                total, term = term, total
            if term in accumulators:
                return []
            if term not in definitions:
                invariant_steps[step.result] = total
        elif not accumulators.issuperset(step.selected_values or [""]):
            return []
    # Adding two constants in sequence is the idiom for rounding, which must stay in float32.
    is_rounded = not invariant_steps.keys().isdisjoint(invariant_steps.values())
    return chain if phi.incoming[loop.latch.label] in accumulators and not is_rounded else []


def _widen_chain(function: Function, loop: Loop, phi: Instruction, chain: _Chain) -> None:
    wide_names = {step.result: function.make_name() for step in chain}
    code, preheader = InstructionList(function), loop.preheader
    initial_value = code.emit(f"fpext float {phi.incoming[preheader.label]} to double")
    preheader.instructions[-1:-1] = code
    _set_incoming(phi, preheader.label, initial_value, preheader.label)
    for block in loop.blocks:
        for step in [step for step in block.instructions if step in chain]:
            name, code = step.result, InstructionList(function)
            if match := step.match_pattern(_ADDITION):
                left, right = (
                    wide_names.get(operand) or code.emit(f"fpext float {operand} to double")
                    for operand in match[2:]
                )
                code.emit(f"{match[0]} {match[1]}double {left}, {right}")
            else:
                code.emit(step.rename_locals(wide_names).text.replace(" float ", " double "))
            block.replace(step, code)
            step.result = wide_names[name]
            block.insert_after(step, Instruction(name, f"fptrunc double {step.result} to float"))
