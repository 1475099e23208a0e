"""Compiled Python kernels: their specializations, cache keys and loaded code."""

import importlib.metadata
import logging
import marshal
import pickle
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any, cast

from ortlab.binding import KernelFault, defer_interrupts
from ortlab.compiler import specialization as spec
from ortlab.compiler.block_options import ReduceOption, TileOption, parse_block_options
from ortlab.compiler.frontend.captures import Captures, get_python_function
from ortlab.compiler.frontend.python import linkage, parameters
from ortlab.compiler.specialization import CallSignature, Specialization, ValueType
from ortlab.compiler.subroutine import UntranslatedSubroutine
from ortlab.compiler.targets import CompiledObject, Target, get_host_target
from ortlab.errors import CompileError, SignatureError, format_location
from ortlab.kernels.base import get_source
from ortlab.kernels.cache import get_or_build
from ortlab.kernels.compiled import CompiledKernel
from ortlab.kernels.routines import resolve_imports
from ortlab.schema.signature import Signature, TensorParameter

logger = logging.getLogger(__name__)


class PythonKernel(CompiledKernel):
    """A compiled Python kernel, as `Op.kernel` and `Op.compile` return it.

    `source`, `llvm_ir` and `assembly` show the stages of compilation. The last two, and
    `vectorised`, describe the build that was used last.

    Example:
        >>> @ortlab.op
        ... def Double(x: Float[...]) -> Float[...]: ...
        >>> @Double.kernel
        ... def double(x):
        ...     return x + x
        >>> "fadd" in double.llvm_ir
        True
    """

    language = "python"

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        *,
        over: tuple[str, ...] = (),
        tile: TileOption = None,
        reduce: ReduceOption = None,
        mutates: str | Iterable[str] = (),
        has_shape_function: bool = False,
        exact: bool = False,
        boundscheck: bool = True,
        setup: Callable[..., Any] | None = None,
    ) -> None:
        py_func = get_python_function(function)
        if py_func is None:
            raise SignatureError(f"a kernel must be a Python function, not {function!r}")
        # Kernels can call each other because `get_python_function` reads `py_func`, as for numba.
        self.function = self.py_func = py_func
        self.exact, self.has_bounds_checks = exact, boundscheck
        self.target: Target = get_host_target()
        self.parameters = parameters.match_parameters(
            py_func,
            signature,
            over,
            parse_block_options(signature, over, tile, reduce, mutates),
            has_shape_function=has_shape_function,
            has_state=bool(setup),
        )
        super().__init__(py_func.__name__, self.parameters.convention, setup)
        self.source = get_source(py_func)
        self.accesses_full_tensors = "ctx" in self.parameters.names
        self._captures.insert(0, Captures(py_func))

    @property
    def llvm_ir(self) -> str:
        """The optimized LLVM IR of the build that was used last."""
        return cast(JitKernel, self._get_latest_loaded_kernel()).code.ir

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Run the function on one slice as plain Python, for example in a debugger.

        Args:
            *arguments: The slices of the inputs, and of the outputs that the kernel fills.
            **keywords: The attributes and sizes that the kernel declares.

        Returns:
            The function's return value.
        """
        return self.function(*arguments, **keywords)

    def precompile(self, call_signature: CallSignature | None) -> None:
        if "state" not in self.parameters.names:  # Its type is unknown until `setup` runs.
            super().precompile(call_signature)

    def _specialize(self, call_signature: CallSignature, state: Any) -> Specialization:
        convention, values = self.convention, call_signature.attributes
        calls_context_input = self.accesses_full_tensors and any(
            "input" in function.__code__.co_names for function in self._captures[0].functions
        )

        def needs_rank(port: TensorParameter) -> bool:
            if port in convention.signature.inputs:
                return convention.get_dims(port) is None or calls_context_input
            return convention.get_dims(port) is None and not convention.is_kernel_allocated(port)

        specialization = self._specialize_operands(call_signature, needs_rank)
        attributes = tuple(
            spec.get_attribute_type(attribute, values[attribute.name], specialization.float_type)
            if attribute.name in self.parameters.names
            else ValueType("none")
            for attribute in convention.signature.attributes
        )
        return replace(specialization, attributes=attributes, state=spec.get_value_type(state))

    @defer_interrupts()
    def _compile_specialization(self, specialization: Specialization) -> "JitKernel":
        captures = self._captures[0]
        if captures.is_rebound():  # The compiler reads the current values.
            captures = captures.recapture()

        def build_object() -> bytes:
            modules = self.generate_llvm_modules(specialization, captures)
            entry = linkage.ENTRY_SYMBOL
            compiled = self.target.compile_modules(modules, entry=entry, exact=self.exact)
            content = marshal.dumps((compiled.object_code, compiled.ir))
            if any("numba.dynamic.globals" in module for module in modules):
                logger.debug("Kernel %s embeds process addresses, and is not cached", self.name)
                raise _UncacheableBuild(content)
            return content

        try:
            _, content = get_or_build(self.get_cache_key(specialization, captures), build_object)
        except _UncacheableBuild as build:
            (content,) = build.args
        object_code, llvm_ir = marshal.loads(content)
        compiled = CompiledObject(object_code, llvm_ir, self.target)
        try:
            return JitKernel(compiled, captures)
        except UntranslatedSubroutine:
            self.generate_llvm_modules(specialization, captures)
            return JitKernel(compiled, captures)

    @defer_interrupts()
    def generate_llvm_modules(
        self, specialization: Specialization, captures: Captures
    ) -> list[str]:
        """Run the front end, and return the unoptimized LLVM modules of one build."""
        from ortlab.compiler.frontend.python.entry import translate_kernel

        logger.debug("Translating kernel %s for %s", self.name, specialization)
        arguments = self.parameters, specialization, captures, self.target
        try:
            return translate_kernel(*arguments, boundscheck=self.has_bounds_checks)
        except CompileError as error:
            message = f"kernel `{self.name}` does not compile for {specialization}:\n{error}"
            raise CompileError(message, error.diagnostics) from None

    def get_cache_key(self, specialization: Specialization, captures: Captures) -> object:
        """Return a value whose `repr` identifies the build in the cache."""
        signature = self.convention.signature
        ports = [(p.name, str(p.type), p.variadic) for p in signature.inputs + signature.outputs]
        interface = ports, [attribute.name for attribute in signature.attributes], signature.alias
        binding = self.convention.over, self.convention.has_shape_function, self.parameters.names
        options = self.exact, self.has_bounds_checks, self.target, self.convention.blocks
        return _get_library_versions(), captures.digest, interface, binding, specialization, options


class _UncacheableBuild(Exception):
    """Returns a build through `get_or_build` without storing it."""


@cache
def _get_library_versions() -> list[str]:
    return [importlib.metadata.version(name) for name in ("numba", "llvmlite", "numpy")]


class JitKernel:
    """One build of a Python kernel, loaded into this process."""

    keeps_heap = False

    def __init__(self, compiled: CompiledObject, captures: Captures) -> None:
        self.code, self._captures = compiled, captures
        target, object_code = compiled.target, compiled.object_code
        symbols = resolve_imports(target, object_code)
        for index, array in enumerate(captures.arrays):
            symbols[f"{linkage.CAPTURED_ARRAY_PREFIX}{index}"] = array.ctypes.data
        self._loaded = target.load_object(object_code, linkage.ENTRY_SYMBOL, symbols)
        self.address = self._loaded.address

    def explain_fault(self, fault: KernelFault) -> str:
        message = fault.text
        if fault.pickle:
            message = linkage.describe_exception(*pickle.loads(fault.pickle)[:2])
        if fault.location_id < 0:
            return message
        code, line = linkage.decode_location(fault.location_id, self._captures.functions)
        return f"{message}\n{format_location(code.co_filename, line, code.co_name)}"
