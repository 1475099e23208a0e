"""Keeps integer selects in loops branchless.

If the condition depends on a load, LLVM's x86 back end converts a `cmov` to a branch. In a binary
search or a merge, the typical uses in kernels, half of those branches are mispredicted.
"""

from ortlab.compiler.targets.cpu.text_ir import Function, find_matches


def mark_selects_unpredictable(function: Function) -> None:
    for loop in function.find_loops(innermost=True):
        for _, select, _ in find_matches(loop.blocks, r"select i1 {}, i\d+ (?!.*!unpredictable)"):
            select.text += ", !unpredictable !{}"
