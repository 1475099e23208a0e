"""Runs numba's type inference and lowering on a kernel and the functions that it calls.

numba's registries are only read, so the user's own numba code compiles as without ortlab.
"""

from collections.abc import Sequence
from functools import cache
from types import FunctionType
from typing import Any

from numba.core import cgutils, compiler, errors, funcdesc, typed_passes, typing
from numba.core.bytecode import FunctionIdentity
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.targetconfig import ConfigStack
from numba.core.untyped_passes import ExtractByteCode

from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.frontend.python import subroutines
from ortlab.compiler.frontend.python.bounds_checks import propagate_boundscheck
from ortlab.compiler.frontend.python.emit import CallSite, TypedValue
from ortlab.compiler.frontend.python.lowerer import Lowerer
from ortlab.compiler.frontend.python.target_context import KernelTargetContext
from ortlab.compiler.frontend.python.typing_context import KernelTypingContext
from ortlab.compiler.subroutine import TRANSLATED_MODULES, get_subroutine_id
from ortlab.compiler.targets import get_host_target

# numba's fusion of array expressions is omitted: it types them again with its own promotion rules.
_TYPED_PASSES = (
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.InlineOverloads,
    typed_passes.NoPythonSupportedFeatureValidation,
    typed_passes.IRLegalization,
)
_SUBROUTINES: dict[str, subroutines.Subroutine] = {}  # By symbol.


@cache
def initialize_numba() -> Any:
    """Load numba's registries and runtime symbols, and return its CPU target context."""
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    return cpu_target.target_context


class Program:
    """The functions of one build. It is a `FunctionCompiler`, and a code library to numba."""

    def __init__(
        self, captures: Captures, *, boundscheck: bool, caller: "Program | None" = None
    ) -> None:
        """With a `caller`, the first function in `captures` is a subroutine."""
        self.captures, self.boundscheck = captures, boundscheck
        self.has_parallel_tasks = False
        self.context = initialize_numba().subtarget(enable_nrt=True)
        self.context.__class__, self.context.captures = KernelTargetContext, captures
        self.context.subroutine_id = get_subroutine_id(captures.functions[0]) if caller else 0
        self._flags = compiler.Flags()
        self._flags.nrt, self._flags.boundscheck = True, boundscheck
        self._flags.error_model = "numpy"
        self._typed_states: dict[tuple[Any, ...], Any] = {}
        self._descriptors: dict[tuple[Any, ...], Any] = {}
        self._inference_stack: list[FunctionType] = caller._inference_stack[:-1] if caller else []
        self._modules: list[Any] = []
        self._libraries: dict[int, Any] = {}

    def create_ir_module(self, name: str) -> Any:
        return self.context.codegen()._create_empty_module(name)

    def add_ir_module(self, module: Any) -> None:
        self._modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:  # Its reference counting cannot be inlined.
            self._libraries[id(library)] = library

    def has_symbol(self, name: str) -> bool:
        """Whether the code lowered so far declares or defines `name`."""
        return any(name in module.globals for module in self._modules)

    def serialize_modules(self) -> list[str]:
        # The linker drops a linkonce function unless an earlier module refers to it.
        linked = (str(library._get_module_for_linking()) for library in self._libraries.values())
        modules = [cgutils.normalize_ir_text(str(module)) for module in self._modules]
        return modules + [text.replace(" linkonce_odr ", " weak_odr ") for text in linked]

    def infer_types(self, function: FunctionType, argument_types: Sequence[Any]) -> Any:
        key = function, *argument_types
        if function in self._inference_stack:
            raise errors.TypingError(f"`{function.__name__}` calls itself; a kernel cannot recurse")
        if key not in self._typed_states:
            self._inference_stack.append(function)
            try:
                is_separate = (
                    get_subroutine_id(function) and function is not self.captures.functions[0]
                )
                translate = self._translate_subroutine if is_separate else self._run_passes
                self._typed_states[key] = translate(function, tuple(argument_types))
            finally:
                self._inference_stack.pop()
        return self._typed_states[key]

    def _translate_subroutine(
        self, function: FunctionType, argument_types: tuple[Any, ...]
    ) -> subroutines.Subroutine:
        captures = Captures(function)
        symbol = subroutines.make_symbol(captures, argument_types)
        if symbol not in _SUBROUTINES:
            program = Program(captures, boundscheck=True, caller=self)
            with propagate_boundscheck(True), program.context.push_code_library(program):
                return_type = subroutines.define_entry(program, symbol, argument_types)
            modules = program.serialize_modules()
            if any("numba.dynamic.globals" in module for module in modules):
                raise errors.TypingError("a subroutine cannot call a function by its address")
            runtime = get_host_target().generate_reference_counting(atomic=False)
            TRANSLATED_MODULES[symbol] = [runtime, *modules]
            _SUBROUTINES[symbol] = subroutines.Subroutine(symbol, return_type)
        return _SUBROUTINES[symbol]

    def _run_passes(self, function: FunctionType, argument_types: tuple[Any, ...]) -> Any:
        contexts = KernelTypingContext(self), self.context
        state = compiler.Compiler(*contexts, self, argument_types, None, self._flags, {}).state
        state.func_id = FunctionIdentity.from_function(function)
        state.lifted, state.lifted_from = (), None
        ExtractByteCode().run_pass(state)
        manager = PassManager("ortlab")
        manager.passes += compiler.DefaultPassBuilder.define_untyped_pipeline(state).passes
        for typed_pass in _TYPED_PASSES:
            manager.add_pass(typed_pass)
        manager.finalize()
        with ConfigStack().enter(self._flags.copy()):
            manager.run(state)
        return state

    def emit_call(self, builder: Any, function: FunctionType, arguments: list[TypedValue]) -> Any:
        argument_types = [numba_type for numba_type, _ in arguments]
        # An overload reports errors at its caller's line, so it is lowered once for each such line.
        is_library = function not in self.captures.functions
        caller_location = builder.location_id if is_library else -1
        key = function, caller_location, *argument_types
        state = self.infer_types(function, argument_types)
        if isinstance(state, subroutines.Subroutine):
            return subroutines.emit_subroutine_call(
                CallSite(self.context, builder), state, arguments
            )
        if key not in self._descriptors:
            descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
                state.func_ir,
                state.typemap,
                state.return_type,
                state.calltypes,
                mangler=self.context.mangler,
                inline=True,
                noalias=False,
                abi_tags=[f"line{caller_location + 1}"],
            )
            self._descriptors[key] = descriptor
            metadata = {"caller_location": caller_location, "is_library": is_library}
            with ConfigStack().enter(self._flags.copy()), state.targetctx.push_code_library(self):
                Lowerer(state.targetctx, self, descriptor, state.func_ir, metadata).lower()
        signature = typing.signature(state.return_type, *argument_types)
        values = [value for _, value in arguments]
        return self.context.call_internal(builder, self._descriptors[key], signature, values)
