"""Reports whether the loops that hold a kernel's work were vectorized.

A work loop is an innermost loop that computes on the values that it loads. Trip counts are unknown,
so the most deeply nested work loops of each function are taken to dominate its time.
"""

import re
from collections import defaultdict

from ortlab.compiler.targets.base import ROUTINE_PREFIX
from ortlab.compiler.targets.cpu.text_ir import Block, Function, transform_functions

# A vector in a loop of LLVM's vectorizer, or a wide one in unrolled or handwritten code.
_VECTOR_CODE = re.compile(
    r"(?m)^vector\.body.*\n(?:.+\n)*?.*<\d+ x |<(?:[4-9]|\d\d) x (?:float|double|i\d\d)>"
)
_ARITHMETIC = re.compile(r"f?(?:add|sub|mul|div|rem) |[su](?:div|rem) |fcmp |call .*(float|double)")
# LLVM marks the scalar remainder of a vector loop, and ortlab its checked and masked clones.
_SECONDARY_HINT = (
    r'(?m)^(!\d+) = .*"llvm\.loop\.(?:isvectorized"|vectorize\.(?:enable", i1 false|predicate))'
)
_COLD_DEFINITION = re.compile(r"(?m)^; Function Attrs:.* cold .*\ndefine")  # Rare special cases.
_ROUTINE_CALL = re.compile(rf"call [^@\n]*@{ROUTINE_PREFIX}")  # The target's own vector code.
_UNROLL_REMAINDER = re.compile(r"\.(?:prol|epil)")


def is_vectorized(module: str) -> bool:
    """Whether the optimized `module` has vector code, and no dominant work loop is scalar."""
    hints = set(re.findall(_SECONDARY_HINT, module))
    nodes = re.findall(r"(?m)^(!\d+) = distinct !\{(.*)\}", module)
    secondary_ids = {name for name, items in nodes if hints & set(items.split(", "))}
    results = [bool(_VECTOR_CODE.search(module) or _ROUTINE_CALL.search(module))]

    def inspect_function(function: Function) -> None:
        loops, results_by_depth = _find_loop_bodies(function), defaultdict(list)
        source_loops = [loops[x] for x in loops if not _iterates_sum_blocks(function.blocks[x])]
        for header, labels in loops.items():
            blocks = [block for label, block in function.blocks.items() if label in labels]
            if len(labels & loops.keys()) > 1 or not _computes_on_loads(blocks):
                continue
            text = "".join(map(str, blocks))
            is_vector_loop = bool(_VECTOR_CODE.search(text) or _ROUTINE_CALL.search(text))
            is_secondary = not header.startswith("%vector.body") and (
                secondary_ids.intersection(re.findall(r"!llvm\.loop (!\d+)", text))
                or _UNROLL_REMAINDER.search(header)
            )
            if is_vector_loop or not is_secondary:
                depth = sum(header in other for other in source_loops)
                results_by_depth[depth].append(is_vector_loop)
        results.extend(results_by_depth[max(results_by_depth, default=0)])

    transform_functions(_COLD_DEFINITION.sub("declare", module), inspect_function)
    return all(results)


def _find_loop_bodies(function: Function) -> dict[str, set[str]]:
    """Return the labels of each loop, by header. Optimized loops need not be in canonical form."""
    order = {label: index for index, label in enumerate(function.compute_reverse_postorder())}
    predecessors = defaultdict(list)
    for label in order:
        for successor in function.blocks[label].successors:
            predecessors[successor].append(label)
    loops = {}
    for header in order:
        worklist = [label for label in predecessors[header] if order[label] >= order[header]]
        if worklist:
            loops[header] = {header}
        while worklist:
            if (label := worklist.pop()) not in loops[header]:
                loops[header].add(label)
                worklist += predecessors[label]
    return loops


def _iterates_sum_blocks(header: Block) -> bool:
    """Whether it heads the loop that `passes.summation` adds, which multiplies no trip count."""
    text = str(header)
    return "phi double" in text and "@llvm.umin" in text


def _computes_on_loads(blocks: list[Block]) -> bool:
    loaded: set[str] = set()  # Loaded values, and those derived from them.
    for instruction in (instruction for block in blocks for instruction in block.instructions):
        if instruction.opcode == "load":
            loaded.add(instruction.result)
        elif loaded.intersection(instruction.operands):
            if _ARITHMETIC.match(instruction.text):
                return True
            loaded.add(instruction.result)
    return False
