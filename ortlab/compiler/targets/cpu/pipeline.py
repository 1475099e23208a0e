"""The pass pipeline, from unoptimized LLVM IR to an object file.

LLVM runs three times, with the text passes of `passes` in between:

1. Link, inline and simplify. Then `prepare_loops` makes the loops vectorizable.
2. Vectorize. Then `lower_vector_code` selects code for the vectorizer's output.
3. Inline the math functions, and emit.

No process-wide LLVM option is set, so other numba code in the process is unaffected.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import llvmlite.binding as llvm

from ortlab.compiler.targets.cpu.machine import Machine
from ortlab.compiler.targets.cpu.passes import (
    bounds_check_elimination,
    branchless_select,
    deferred_checks,
    dot_product_loops,
    math_calls,
    minmax_lowering,
    packed_dot_products,
    pow_simplification,
    reduction_reassociation,
    stack_promotion,
    summation,
    tail_folding,
)
from ortlab.compiler.targets.cpu.text_ir import Function, find_scalar_loop_ids, transform_functions
from ortlab.errors import CompileError

_GLOBAL = r'@"?([^"(\s]+)"?'
_DEFINED = re.compile(rf"^(?:define [^@\n]*|(?=@.* = (?!external ))){_GLOBAL}", re.MULTILINE)
_DECLARED = re.compile(rf"^(?:declare [^@\n]*|(?=@.* = external )){_GLOBAL}", re.MULTILINE)
_TAKES_NOALIAS = re.compile(rf"^define internal [^@\n]*{_GLOBAL}\(.*\bnoalias\b", re.MULTILINE)
_DEFINITION_ATTRIBUTES = re.compile(r"^(define .* #\d+)(?= .*\{$| \{$)", re.MULTILINE)


def run_pipeline(
    modules: Sequence[str], entry: str, exact: bool, machine: Machine
) -> tuple[bytes, str]:
    """Return the object code and optimized IR for `Target.compile_modules`."""

    def prepare_loops(function: Function) -> None:
        stack_promotion.promote_allocations(function)
        pow_simplification.expand_constant_powers(function)
        for loop in function.find_loops(innermost=True):
            bounds_check_elimination.hoist_bounds_checks(function, loop)
        blocked_headers: set[str] = set()
        for loop in function.find_loops(innermost=True):
            if not loop.has_metadata and loop.metadata_id not in scalar_loop_ids:
                deferred_checks.defer_checks(function, loop)
                if machine.triple.startswith("x86"):
                    packed_dot_products.combine_products(function, loop)
                    dot_product_loops.add_vector_loop(function, loop, machine)
                if not exact:
                    reduction_reassociation.reassociate_reductions(function, loop)
                math_calls.set_interleave_count(loop)
                if machine.has_avx512 and (clone := tail_folding.add_masked_clone(function, loop)):
                    blocked_headers |= summation.isolate_sums(function, clone)
                blocked_headers |= summation.block_sums(function, loop)
        summation.widen_sums(function, blocked_headers, exact=exact)

    def lower_vector_code(function: Function) -> None:
        math_calls.merge_interleaved_calls(function)
        packed_dot_products.expand_calls(function, machine)
        if machine.triple.startswith("x86"):
            minmax_lowering.lower_minmax(function)
            tail_folding.lower_lane_masks(function)
            branchless_select.mark_selects_unpredictable(function)

    with _LlvmStages(machine, entry) as stages:
        text = stages.simplify_modules(_find_reachable_modules(modules, entry))
        scalar_loop_ids = find_scalar_loop_ids(text)
        text = transform_functions(text, prepare_loops)
        text = deferred_checks.define_fail_if(stack_promotion.define_stack_allocator(text))
        text = packed_dot_products.declare_vector_variants(text)
        text = stages.vectorize_module(math_calls.declare_vector_variants(text))
        text = transform_functions(text, lower_vector_code)
        text = packed_dot_products.release_vector_variants(text)
        return stages.emit_object(math_calls.define_vector_variants(text, machine))


def _find_reachable_modules(modules: Sequence[str], entry: str) -> list[str]:
    """Return the module that defines `entry`, followed by its transitive dependencies."""
    defining_modules = {name: text for text in reversed(modules) for name in _DEFINED.findall(text)}
    if entry not in defining_modules:
        raise CompileError(f"No module defines the entry point {entry}.")
    reachable = [defining_modules[entry]]
    for text in reachable:
        dependencies = dict.fromkeys(map(defining_modules.get, _DECLARED.findall(text)))
        reachable += [other for other in dependencies if other and other not in reachable]
    return reachable


@contextmanager
def _translate_llvm_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CompileError(f"LLVM rejected the kernel: {error}") from None


class _LlvmStages(ExitStack):
    """The LLVM runs between the text passes. On exit, modules are freed before their context."""

    def __init__(self, machine: Machine, entry: str) -> None:
        super().__init__()
        self._machine, self._entry = machine, entry
        self._context = self.enter_context(llvm.create_context())
        self._target_machine = self.enter_context(machine.create_target_machine())

    def simplify_modules(self, modules: Sequence[str]) -> str:
        """Return inlined SSA code with canonical loops. `modules[0]` defines the entry point."""
        # Inlining loses `noalias` for pointers that are stored to memory and loaded again.
        noinline = _TAKES_NOALIAS.findall(modules[0])
        inputs = [math_calls.generate_prelude(), *map(pow_simplification.make_pow_opaque, modules)]
        with self._link_and_inline(inputs, noinline) as module:
            builder = self._create_pass_builder(2, unroll=True)
            # The first run canonicalizes numba's loops; the second finds their induction variables.
            for function in 2 * list(module.functions):
                if not function.is_declaration:
                    with builder.getFunctionPassManager() as passes:
                        passes.run(function, builder)
            self._run_passes(module, "loop_simplify", "lcssa", "instruction_namer")
            return str(module)

    def vectorize_module(self, text: str) -> str:
        with self._parse_module(text) as module:
            builder = self._create_pass_builder(3)
            with builder.getModulePassManager() as passes:
                passes.add_instruction_namer_pass()
                passes.run(module, builder)
            return str(module)

    def emit_object(self, modules: Sequence[str]) -> tuple[bytes, str]:
        # LLVM spills vectors unaligned, and one that straddles two pages can double a loop's time.
        aligned = _DEFINITION_ATTRIBUTES.sub(r"\1 alignstack(64)", modules[0])
        with self._link_and_inline([aligned, *modules[1:]], noinline=()) as module:
            text = str(module)  # Emitting changes the module.
            return self._target_machine.emit_object(module), text

    def _parse_module(self, text: str) -> llvm.ModuleRef:
        with _translate_llvm_errors():
            module = self.enter_context(llvm.parse_assembly(text, self._context))
            module.verify()  # LLVM's passes abort the process on invalid IR.
        module.triple = self._machine.triple
        module.data_layout = str(self._target_machine.target_data)
        return module

    def _link_and_inline(self, texts: Sequence[str], noinline: Sequence[str]) -> llvm.ModuleRef:
        module = self._parse_module(texts[0])
        for text in texts[1:]:
            with _translate_llvm_errors():
                module.link_in(self._parse_module(text))
        for value in (*module.functions, *module.global_variables):
            if value.is_declaration or value.name == self._entry or value.name.startswith("llvm."):
                continue
            value.linkage = "internal"
            if value.name in noinline:
                value.add_function_attribute("noinline")
            elif value.is_function and b"noinline" not in b" ".join(value.attributes).split():
                value.add_function_attribute("alwaysinline")
        self._run_passes(module, "global_dead_code_eliminate", "always_inliner")
        return module

    def _create_pass_builder(self, level: int, unroll: bool = False) -> llvm.PassBuilder:
        options = llvm.create_pipeline_tuning_options(level)
        options.loop_unrolling = unroll
        options.loop_vectorization = options.loop_interleaving = options.slp_vectorization = True
        return llvm.create_pass_builder(self._target_machine, options)

    def _run_passes(self, module: llvm.ModuleRef, *names: str) -> None:
        with llvm.create_new_module_pass_manager() as passes:
            for name in names:
                getattr(passes, f"add_{name}_pass")()
            passes.run(module, self._create_pass_builder(2))
