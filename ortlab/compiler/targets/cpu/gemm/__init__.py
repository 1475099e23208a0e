"""Matrix products as LLVM IR, for any vector width.

A kernel inlines only `call_site`. That calls a routine, which does not depend on the kernel and so
is compiled once: `routine` buffers the result if necessary, `partitioning` splits it over threads,
`blocking` loops over cache blocks, `packing` copies them, `tiling` loops over their register tiles,
and `microkernel` multiplies those with the instructions of `arithmetic`. `pack_matrix` and a
transposed copy are routines too.
"""

import functools
from typing import Any

import llvmlite.binding as llvm

from ortlab.compiler.targets.base import ROUTINE_PREFIX
from ortlab.compiler.targets.cpu.gemm import call_site, packing, routine
from ortlab.compiler.targets.cpu.gemm.arithmetic import InstructionSet, select_arithmetic
from ortlab.compiler.targets.cpu.gemm.transposition import generate_transposition
from ortlab.compiler.targets.cpu.machine import Machine
from ortlab.compiler.targets.matmul import (
    PACK_SYMBOLS,
    PRODUCT_TYPES,
    TRANSPOSE_SYMBOLS,
    ProductType,
)

__all__ = [
    "ROUTINES",
    "compile_routine",
    "generate_call_sites",
    "generate_routine",
]


def _get_routine_symbol(product: ProductType, exact: bool) -> str:
    return (
        f"{ROUTINE_PREFIX}matmul_{product.name}{'_exact' * (exact and product.result != 'int32')}"
    )


def _generate_product(
    symbol: str, product: ProductType, exact: bool, instructions: InstructionSet
) -> str:
    return routine.generate_routine(symbol, select_arithmetic(product, instructions, exact))


def _generate_packer(symbol: str, precision: str, instructions: InstructionSet) -> str:
    product = ProductType("float32", precision, "float32", is_packed=True)
    return packing.generate_matrix_packer(symbol, select_arithmetic(product, instructions, False))


# By symbol, the generator and the arguments that it takes between the symbol and the instructions.
ROUTINES: dict[str, tuple[Any, ...]] = {
    **{
        _get_routine_symbol(product, exact): (_generate_product, product, exact)
        for exact in (True, False)
        for product in PRODUCT_TYPES
    },
    **{symbol: (_generate_packer, precision) for precision, symbol in PACK_SYMBOLS.items()},
    **{symbol: (generate_transposition, size) for size, symbol in TRANSPOSE_SYMBOLS.items()},
}


@functools.cache
def generate_call_sites(exact: bool) -> list[str]:
    """Return a module for each function that `targets.matmul` specifies."""
    return [call_site.generate_call_site(p, _get_routine_symbol(p, exact)) for p in PRODUCT_TYPES]


@functools.cache
def generate_routine(symbol: str, machine: Machine) -> str:
    """Return an optimized module that defines `symbol`, a key of `ROUTINES`."""
    generate_module, *arguments = ROUTINES[symbol]
    text = generate_module(symbol, *arguments, _get_instruction_set(machine))
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
        machine.create_target_machine() as target_machine,
        llvm.create_new_module_pass_manager() as passes,
    ):
        module.triple, module.data_layout = machine.triple, str(target_machine.target_data)
        module.verify()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        options = llvm.create_pipeline_tuning_options(2)
        passes.run(module, llvm.create_pass_builder(target_machine, options))
        return str(module)


def compile_routine(symbol: str, machine: Machine) -> bytes:
    """Return an object file that defines `symbol`, a key of `ROUTINES`."""
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(generate_routine(symbol, machine), context) as module,
    ):
        return machine.create_target_machine().emit_object(module)


def _get_instruction_set(machine: Machine) -> InstructionSet:
    features = machine.features.split(",")
    if not machine.triple.startswith("x86"):
        return InstructionSet(16, 32, is_x86=False, has_byte_dot="+dotprod" in features)
    return InstructionSet(
        vector_bytes=machine.integer_vector_bits // 8,
        register_count=32 if machine.has_avx512 else 16,
        is_x86=True,
        has_byte_dot=machine.has_vnni,
        has_bfloat16_dot=machine.has_bfloat16_dot,
    )
