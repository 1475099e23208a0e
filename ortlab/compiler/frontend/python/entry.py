"""Generates a build's entry function, which calls the kernel on each slice of a batch."""

import warnings

from numba.core import cgutils, errors

from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.frontend.python import emit, linkage, outputs
from ortlab.compiler.frontend.python.arguments import ArgumentLoader
from ortlab.compiler.frontend.python.bounds_checks import propagate_boundscheck
from ortlab.compiler.frontend.python.diagnostics import translate_error
from ortlab.compiler.frontend.python.emit import INT64, POINTER
from ortlab.compiler.frontend.python.parameters import KernelParameters, check_outputs_written
from ortlab.compiler.frontend.python.program import Program
from ortlab.compiler.specialization import Specialization
from ortlab.compiler.targets.base import STACK_OWNER, Target
from ortlab.errors import CompileError


def translate_kernel(
    parameters: KernelParameters,
    specialization: Specialization,
    captures: Captures,
    target: Target,
    *,
    boundscheck: bool,
) -> list[str]:
    """The unoptimized LLVM modules, for `target`, of the first function in `captures`."""
    with propagate_boundscheck(boundscheck), warnings.catch_warnings():
        warnings.simplefilter("ignore", errors.NumbaWarning)
        program = Program(captures, boundscheck=boundscheck)
        try:
            with program.context.push_code_library(program):
                _define_entry(program, parameters, specialization)
        except CompileError:
            raise
        except Exception as error:  # numba's compile errors have no common base class.
            raise translate_error(error, captures, parameters.convention.keyword_names) from None
        check_outputs_written(captures.functions[0], parameters)
        runtime = target.generate_reference_counting(atomic=program.has_parallel_tasks)
        return [runtime, *program.serialize_modules()]


def _define_entry(
    program: Program, parameters: KernelParameters, specialization: Specialization
) -> None:
    module = program.create_ir_module(linkage.ENTRY_SYMBOL)
    operand_count = len(specialization.operands)
    # Without bounds checks, arrays stay on the heap, where an overrun is detected.
    name = STACK_OWNER if program.boundscheck else "loop"
    # The loop is a separate function because `noalias` applies only to parameters.
    builder = emit.define_function(module, name, [POINTER] * (1 + operand_count))
    loop_function = builder.function
    loop_function.linkage, builder.location_id = "internal", -1
    for pointer in [] if "ctx" in parameters.names else loop_function.args[1:]:
        pointer.add_attribute("noalias")
    loader = ArgumentLoader(program.context, builder, parameters, specialization)
    _emit_loop(program, loader, parameters)
    builder.ret_void()

    emit.define_entry(module, loop_function, operand_count)
    program.add_ir_module(module)


def _emit_loop(program: Program, loader: ArgumentLoader, parameters: KernelParameters) -> None:
    builder, function = loader.builder, program.captures.functions[0]
    preheader = builder.basic_block
    slice_count = emit.assume_size(builder, loader.load_field("count", INT64))
    with cgutils.for_range(builder, slice_count) as loop:
        loader.loop_index = loop.index
        arguments = loader.load_arguments()
        state = program.infer_types(function, [numba_type for numba_type, _ in arguments])
        zeroing_block, call_block = builder.basic_block, builder.append_basic_block()
        builder.position_at_end(call_block)
        result = state.return_type, program.emit_call(builder, function, arguments)
        # Only after lowering is it known whether the kernel, or a callee, uses `ctx.output`.
        uses_context_output = program.has_symbol("ortlab_output")
        if uses_context_output and parameters.convention.blocks:
            raise CompileError(
                "  with `tile=`, `reduce=` or `mutates=`, a kernel cannot call ctx.output; "
                "write through the output's parameter, or return its value"
            )
        if uses_context_output:
            with builder.goto_block(preheader):
                emit.call_runtime(builder, "ortlab_zero_outputs", None, loader.record)
        with builder.goto_block(zeroing_block):
            if not uses_context_output and not parameters.writes_all_outputs:
                outputs.zero_output_slices(loader, state)
            builder.branch(call_block)
        outputs.store_results(loader, result)
        program.context.nrt.decref(builder, *result)
        if "ctx" in parameters.names:
            with builder.if_then(cgutils.is_not_null(builder, loader.load_field("scratch"))):
                emit.call_runtime(builder, "ortlab_free_scratch", None, loader.record)
