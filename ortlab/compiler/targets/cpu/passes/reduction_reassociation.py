"""Allows reassociation of loop-carried sums, products, maxima and minima, and of nothing else.

The vectorizer recognizes only `total = total + term`. So the steps and conditions of a reduction
start from its identity in each iteration, and their result is that one term.
"""

from typing import NamedTuple

from ortlab.compiler.targets.base import LIBRARY_SUM_FLAG
from ortlab.compiler.targets.cpu.text_ir import Function, Instruction, InstructionList, Loop

IDENTITIES = {
    "fadd": "-0.0",
    "fmul": "1.0",
    "maximum": "0xFFF0000000000000",
    "minimum": "0x7FF0000000000000",
}
MINMAX_PREDICATES = {"maximum": "ogt", "minimum": "olt"}
_FLOAT = "(?:float|double)"
_ARITHMETIC = rf"(fadd|fsub|fmul) (?:{LIBRARY_SUM_FLAG} )?{_FLOAT} {{}}, {{}}"
_MINMAX_CALL = rf"call {_FLOAT} @llvm\.(maximum|minimum)\.f\d+\({_FLOAT} {{}}, {_FLOAT} {{}}\)"
# With `a` the accumulator, select(x ? a, x, a) is one of these, and skips a NaN x.
_MINMAX_OPERATIONS = {"ogt": "maximum", "oge": "maximum", "olt": "minimum", "ole": "minimum"}
_INVERSE_PREDICATES = {"ule": "ogt", "ult": "oge", "uge": "olt", "ugt": "ole"}
_SWAP_OPERANDS = str.maketrans("gl", "lg")


class _Step(NamedTuple):
    """An instruction that applies `operation` to an accumulator and a term."""

    operation: str
    accumulator: str
    term: str
    comparison: str = ""  # The fcmp of a minimum or maximum that is a select.


_Chain = dict[Instruction, _Step | None]


def reassociate_reductions(function: Function, loop: Loop) -> None:
    for phi in loop.header.phis:
        if phi.match_pattern(r"phi (float|double) ") and (chain := _find_chain(loop, phi)):
            _rewrite_chain(function, loop, phi, chain)


def _find_chain(loop: Loop, phi: Instruction) -> _Chain:
    """Map each step of the reduction `phi` to its `_Step`, and each phi or select to None.

    The result is empty unless it covers every instruction in `loop` that depends on `phi`.
    """
    definitions = loop.definitions
    accumulators = {phi.result}
    comparisons: set[str] = set()
    chain: _Chain = {}
    latch_value = phi.incoming[loop.latch.label]
    for instruction in loop.instructions:
        if instruction is phi or (accumulators | comparisons).isdisjoint(instruction.operands):
            continue
        if instruction.opcode == "fcmp" and comparisons.isdisjoint(instruction.operands):
            comparisons.add(instruction.result)
            continue
        step = _match_step(instruction, accumulators, definitions)
        if not comparisons.intersection(instruction.operands) <= {step and step.comparison}:
            return {}
        if not step and not accumulators.issuperset(instruction.selected_values or [""]):
            return {}
        chain[instruction] = step
        accumulators.add(instruction.result)
    steps = {instruction.result: step for instruction, step in chain.items() if step}
    carried = {other.incoming[loop.latch.label] for other in loop.header.phis if other is not phi}
    # Adding two constants in sequence is the idiom for rounding, which must not be reassociated.
    invariant = {name: step for name, step in steps.items() if step.term not in definitions}
    if (
        latch_value not in accumulators
        or carried & (accumulators | comparisons)
        or len({step.operation for step in steps.values()}) != 1
        or any(step.accumulator in invariant for step in invariant.values())
    ):
        return {}
    return chain


def _match_step(
    instruction: Instruction, accumulators: set[str], definitions: dict[str, Instruction]
) -> _Step | None:
    match = instruction.match_pattern(_ARITHMETIC) or instruction.match_pattern(_MINMAX_CALL)
    if match:
        operation, accumulator, term = match
        if term in accumulators and operation != "fsub":
            accumulator, term = term, accumulator
        step: _Step | None = _Step(operation.replace("fsub", "fadd"), accumulator, term)
    else:
        step = _match_minmax_select(instruction, accumulators, definitions)
    is_valid = step and step.accumulator in accumulators and step.term not in accumulators
    return step if is_valid else None


def _match_minmax_select(
    select: Instruction, accumulators: set[str], definitions: dict[str, Instruction]
) -> _Step | None:
    match = select.match_pattern(rf"select i1 {{}}, {_FLOAT} {{}}, {_FLOAT} {{}}")
    fcmp = definitions.get(match[0]) if match else None
    if not fcmp or not (comparison := fcmp.match_pattern(rf"fcmp (\w+) {_FLOAT} {{}}, {{}}")):
        return None
    (_, term, accumulator), (predicate, left, right) = match, comparison
    if term in accumulators:
        term, accumulator, predicate = accumulator, term, _INVERSE_PREDICATES.get(predicate, "")
    if left == accumulator:
        left, right, predicate = right, left, predicate.translate(_SWAP_OPERANDS)
    if (left, right) != (term, accumulator) or predicate not in _MINMAX_OPERATIONS:
        return None
    return _Step(_MINMAX_OPERATIONS[predicate], accumulator, term, fcmp.result)


def _rewrite_chain(function: Function, loop: Loop, phi: Instruction, chain: _Chain) -> None:
    llvm_type = phi.text.split()[1]
    operation = next(step.operation for step in chain.values() if step)
    identity = IDENTITIES[operation]
    partials = {phi.result: identity} | {link.result: function.make_name() for link in chain}
    terms = {step.term for step in chain.values() if step and operation == "fadd"}

    def format_operation(left: str, right: str, flags: str) -> str:
        if operation in ("fadd", "fmul"):
            return f"{operation} {flags} {llvm_type} {left}, {right}"
        return f"call nsz {llvm_type} @llvm.{operation}({llvm_type} {left}, {llvm_type} {right})"

    uses = [operand for instruction in loop.instructions for operand in instruction.operands]
    for block in loop.blocks:
        for instruction in list(block.instructions):
            result = instruction.result
            if result in terms and instruction.opcode == "fmul" and uses.count(result) == 1:
                instruction.text = instruction.text.replace("fmul", "fmul contract", 1)
            if instruction not in chain:
                continue
            instruction.text = instruction.rename_locals(partials).text
            instruction.result = partials[result]
            if (step := chain[instruction]) and step.comparison:
                # A NaN term becomes the identity.
                code, predicate = InstructionList(function), MINMAX_PREDICATES[operation]
                condition = code.emit(f"fcmp {predicate} {llvm_type} {step.term}, {identity}")
                masked_term = code.emit_select(condition, llvm_type, step.term, identity)
                code.emit(format_operation(partials[step.accumulator], masked_term, ""))
                block.replace(instruction, code)
            elif instruction.opcode in ("fadd", "fsub"):
                instruction.text = instruction.text.replace(" ", " contract ", 1)
            # Without nsz, reassoc lets LLVM vectorize, but not reassociate within the term.
            accumulation = format_operation(phi.result, instruction.result, "reassoc contract")
            block.insert_after(instruction, Instruction(result, accumulation))
