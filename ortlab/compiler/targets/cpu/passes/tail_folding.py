"""Runs a short loop as masked vector iterations, with no scalar remainder.

LLVM ends a vectorized loop with up to 7 scalar iterations, which dominate the time of a short row.
Masks would slow a long loop, so this pass adds a masked clone for low trip counts only.
"""

from collections.abc import Iterator

from ortlab.compiler.targets.cpu import text_ir
from ortlab.compiler.targets.cpu.passes.bounds_check_elimination import (
    TripCount,
    compute_trip_count,
)
from ortlab.compiler.targets.cpu.passes.math_calls import find_math_calls
from ortlab.compiler.targets.cpu.text_ir import Function, Instruction, InstructionList, Loop

_MIN_TRIP_COUNT, _MAX_TRIP_COUNT = 4, 63
_EPILOGUE_LANES = 8  # The unmasked loop runs a multiple of this with no scalar remainder.
_WIDE_TRIP_COUNT = 32  # From here, math calls gain from the clone's wider vectors.
_MAX_LOOP_INSTRUCTIONS = 100  # Cloning a larger loop costs too much compile time.
_ACCESS = r"(?:load (\w+),|store (\w+) \S+,) ptr {}"
_ADDRESS = r"getelementptr (?:inbounds |nusw |nuw )*(\w+), ptr {}, i64 {}$"
_LANE_MASK = r"icmp (?:samesign )?(ule|ugt) <(4|8|16|32) x i64> (%vec\.iv\d*), {}"


def add_masked_clone(function: Function, loop: Loop) -> Loop | None:
    """Return the clone, or None if `loop` is unchanged."""
    if len(loop.instructions) > _MAX_LOOP_INSTRUCTIONS:
        return None
    if not text_ir.find_matches(loop.blocks, r"load (float|double),"):
        return None
    if _repeats_stores(function, loop) or not (trip_count := compute_trip_count(function, loop)):
        return None
    if not _has_unit_strides(loop, trip_count):
        return None
    has_math = bool(find_math_calls(loop))  # Scalar calls cost more than a stalled load.
    if not has_math and _accesses_reloaded_array(function, loop):
        return None
    dispatch = function.insert_preheader(loop)
    clone = function.clone_loop(loop)
    clone.set_metadata({"vectorize.predicate.enable": "i1 true", "interleave.count": "i32 1"})
    code = trip_count.code
    excess = code.emit(f"sub i64 {trip_count.value}, {_MIN_TRIP_COUNT}")
    is_short = code.emit(f"icmp ule i64 {excess}, {_MAX_TRIP_COUNT - _MIN_TRIP_COUNT}")
    remainder = code.emit(f"and i64 {trip_count.value}, {_EPILOGUE_LANES - 1}")
    has_remainder = code.emit(f"icmp ne i64 {remainder}, 0")
    is_wide = (
        code.emit(f"icmp uge i64 {trip_count.value}, {_WIDE_TRIP_COUNT}") if has_math else "false"
    )
    is_worthwhile = code.emit(f"or i1 {has_remainder}, {is_wide}")
    is_faster = code.emit(f"and i1 {is_short}, {is_worthwhile}")
    is_masked = code.emit(f"freeze i1 {code.emit(f'and i1 {is_faster}, {trip_count.is_valid}')}")
    branch = f"br i1 {is_masked}, label {clone.header.label}, label {loop.header.label}"
    dispatch.instructions[-1:] = [*code, Instruction("", branch)]
    return clone


def _has_unit_strides(loop: Loop, trip_count: TripCount) -> bool:
    """Whether each access is consecutive or invariant. LLVM scalarizes others under a mask."""
    definitions = loop.definitions
    for _, _, (loaded_type, stored_type, address) in text_ir.find_matches(loop.blocks, _ACCESS):
        steps = []
        while address in definitions:
            if not (match := definitions[address].match_pattern(_ADDRESS)):
                return False
            element_type, address, index = match
            if index in definitions and index not in trip_count.affine_values:
                return False
            if index in definitions and (step := trip_count.affine_values[index].step):
                steps.append((element_type, step))
        if steps not in ([], [(loaded_type or stored_type, 1)]):
            return False
    return True


def _accesses_reloaded_array(function: Function, loop: Loop) -> bool:
    """Whether `loop` accesses an array that the function's loops both store to and load from.

    Such a load stalls if it or the store is masked, because the stored value is not forwarded.
    """
    accesses = {
        access for inner in function.find_loops(innermost=True) for access in _find_arrays(inner)
    }
    return any((base, not is_store) in accesses for base, is_store in _find_arrays(loop))


def _find_arrays(loop: Loop) -> Iterator[tuple[str, bool]]:
    """Yield the loop-invariant base address of each access, and whether it is a store."""
    definitions = loop.definitions
    for _, _, (_, stored_type, address) in text_ir.find_matches(loop.blocks, _ACCESS):
        while address in definitions and (match := definitions[address].match_pattern(_ADDRESS)):
            address = match[1]
        yield address, bool(stored_type)


def _repeats_stores(function: Function, loop: Loop) -> bool:
    """Whether `loop` stores to the same addresses in each iteration of its parent loop.

    Such an array is soon loaded again, and a masked store is not forwarded to a load.
    """
    stores = text_ir.find_matches(loop.blocks, r"store \w+ \S+, ptr {}")
    parents = [x for x in function.find_loops() if x.labels > loop.labels] if stores else []
    if not parents:
        return False
    inner, outer = loop.definitions, parents[-1].definitions
    for _, _, (address,) in stores:
        sources = [address]
        for name in sources:
            if name in inner and inner[name].opcode != "phi":
                sources += set(inner[name].operands).difference(sources)
        if not any(name in outer and name not in inner for name in sources):
            return True
    return False


def lower_lane_masks(function: Function) -> None:
    """Compute each mask of active lanes in a scalar register, not from 64-bit index vectors."""
    for block, comparison, groups in text_ir.find_matches(function.blocks.values(), _LANE_MASK):
        predicate, lanes, indices, last_indices = groups
        code = InstructionList(function)
        first, last = (
            code.emit(f"extractelement <{lanes} x i64> {vector}, i64 0")
            for vector in (indices, last_indices)
        )
        end = code.emit(f"add i64 {last}, 1")
        remaining = code.emit(f"call i64 @llvm.usub.sat(i64 {end}, i64 {first})")
        active_count = code.emit(f"call i64 @llvm.umin(i64 {remaining}, i64 {lanes})")
        bits = code.emit(f"shl i64 -1, {active_count}")
        if predicate == "ule":
            bits = code.emit(f"xor i64 {bits}, -1")
        code.emit(
            f"bitcast i{lanes} {code.emit(f'trunc i64 {bits} to i{lanes}')} to <{lanes} x i1>"
        )
        block.replace(comparison, code)
