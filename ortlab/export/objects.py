"""Compiles one specialization of a kernel to object code, for each CPU level."""

import ctypes
import linecache
import marshal
import os
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal

from ortlab.binding import defer_interrupts, get_symbol_address
from ortlab.binding.arrays import Array
from ortlab.binding.c_initializers import STANDALONE_DIRECTORY
from ortlab.binding.devices import CUDA
from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.frontend.python import linkage
from ortlab.compiler.specialization import Specialization
from ortlab.compiler.subroutine import SUBROUTINE_PREFIX, TRANSLATED_MODULES
from ortlab.compiler.targets.base import ROUTINE_PREFIX, CompiledObject
from ortlab.compiler.targets.cpu import CpuLevel
from ortlab.compiler.targets.object_formats import read_object_file
from ortlab.errors import CompileError, ExportError, format_location
from ortlab.export.export_target import ExportTarget
from ortlab.kernels.cache import get_or_build
from ortlab.kernels.compiled import CompiledKernel
from ortlab.kernels.cuda import CudaKernel
from ortlab.kernels.native import NativeKernel
from ortlab.kernels.native.compiler import Compiler, CompilerFailure
from ortlab.kernels.python_kernel import PythonKernel
from ortlab.schema.attributes import Attribute
from ortlab.schema.signature import Signature

# Which property of an attribute a build is specialized on. See `ortlab_dependence`.
Dependence = Literal["nothing", "presence", "value", "element", "element_and_rank"]

_MODULE_SOURCE = Path(__file__).read_bytes()
_PICKLE = re.compile(r'^@"?\.const\.pickledata\.\w+"? = [^"\n]*c"([^"]*)"', re.MULTILINE)
_TOOLCHAIN_PREFIXES = "__", "_GLOBAL_"
_CPU_FLAG = re.compile(r"-m(?!no-|tune|prefer|fpmath|recip)")
_LINK_FLAG = re.compile(r"-[lLI]|-Wl,|-pthread$|-fopenmp$")
_NUMBA_FEATURES = {
    "rnd|random": "random numbers, whose state is numba's. Take them as an input",
    "numba_(xx|ez_|raw_)": "scipy's linear algebra. Write the loops out",
    "numba_(dict|list|set)": "numba's typed containers. Use arrays",
}


@dataclass(frozen=True)
class ObjectCode:
    object_code: bytes
    keeps_heap: bool = False


class CodeBuilder(ABC):
    """Compiles one function, and collects what the library needs in addition to its code."""

    label: str  # The function's role and name, for messages.
    signature: Signature
    arrays: Sequence[Array] = ()  # Captured arrays, in symbol order.
    source_lines: Mapping[int, str] = {}  # By location ID.
    exceptions: Mapping[bytes, str] = {}  # Messages, by pickled exception.

    @abstractmethod
    def reads_attribute(self, attribute: Attribute) -> bool: ...

    @abstractmethod
    def get_dependence(self, attribute: Attribute) -> Dependence: ...

    def make_export_error(self, reason: str) -> ExportError:
        return ExportError(f"{self.label} {reason}")


class ObjectBuilder(CodeBuilder):
    """Compiles one kernel."""

    def __init__(self, kernel: CompiledKernel) -> None:
        self.kernel, self.signature = kernel, kernel.convention.signature
        self.label = f"kernel `{kernel.name}`"
        self.link_flags: list[str] = []

    @abstractmethod
    def compile_objects(
        self, specialization: Specialization, target: ExportTarget
    ) -> list[ObjectCode]:
        """Raise `CompileError` if `specialization` fails, or `ExportError` if every one would."""


def create_builder(kernel: CompiledKernel, target: ExportTarget) -> ObjectBuilder:
    if kernel.device is CUDA and not target.is_host:
        raise ExportError(
            f"kernel `{kernel.name}` is for CUDA, and cannot be cross-compiled for {target.name}. "
            "Export on such a machine, or remove that kernel."
        )
    builder: ObjectBuilder
    if isinstance(kernel, PythonKernel):
        builder = PythonBuilder(kernel)
    else:
        assert isinstance(kernel, NativeKernel)
        builder = CudaBuilder(kernel) if kernel.device is CUDA else NativeBuilder(kernel)
    check_string_lists(builder)
    return builder


def check_string_lists(builder: CodeBuilder) -> None:
    for attribute in builder.signature.attributes:
        if attribute.kind in ("list[str]", "list[bytes]") and builder.reads_attribute(attribute):
            raise builder.make_export_error(
                f"reads `{attribute.name}`, but ONNX Runtime's C API cannot give a node's list of "
                "strings. Make it one `str` or `bytes`, or a `list[int]`."
            )


class PythonCodeBuilder(CodeBuilder):
    exceptions: dict[bytes, str]

    def register_function(self, captures: Captures) -> None:
        """Set the function to compile: the first in `captures`."""
        self.captures, self.arrays, self.exceptions = captures, captures.arrays, {}
        self.source_lines = source_lines = {}
        for index, function in enumerate(captures.functions):
            code = function.__code__
            for line in {line for _, _, line in code.co_lines() if line}:
                source = linecache.getline(code.co_filename, line)
                location = format_location("", line, code.co_name, source)
                source_lines[linkage.encode_location(index, code, line)] = location

    def get_dependence(self, attribute: Attribute) -> Dependence:
        if not self.reads_attribute(attribute):
            return "nothing"
        if attribute.kind in ("str", "DType"):
            return "value"
        if attribute.kind == "np.ndarray":
            return "element_and_rank"
        return "presence" if attribute.default is None else "nothing"

    def compile_modules(
        self, modules: list[str], target: ExportTarget, *, exact: bool
    ) -> tuple[list[bytes], dict[bytes, str]]:
        """Return the object code for each level, and the message of each pickled exception."""
        if any("numba.dynamic.globals" in module for module in modules):
            raise self.make_export_error(
                "calls into this process by address, as with scipy or ctypes. Use `math`, or write "
                "it in C and link the library with `flags=`."
            )

        def compile_level(level: CpuLevel) -> CompiledObject:
            cpu = target.get_cpu_target(level)
            return cpu.compile_modules(modules, entry=linkage.ENTRY_SYMBOL, exact=exact)

        builds = target.compile_levels(compile_level, _has_dot_product_loop)
        undefined = read_object_file(builds[0].object_code).undefined_symbols
        if missing := [name for name in undefined if not _is_linkable(name)]:
            names = " ".join(missing)
            reasons = (text for key, text in _NUMBA_FEATURES.items() if re.search(key, names))
            default = f"`{missing[0]}`, which only Python or numba defines. Avoid it, or use C"
            raise self.make_export_error(f"needs {next(reasons, default)}.")
        exceptions = {}
        for escaped in _PICKLE.findall(builds[0].ir):
            pickled = re.sub(rb"\\(\\|..)", _decode_escape, escaped.encode())
            if isinstance(raised := pickle.loads(pickled), tuple):
                exceptions[pickled] = linkage.describe_exception(*raised[:2])
        return [build.object_code for build in builds], exceptions


class PythonBuilder(ObjectBuilder, PythonCodeBuilder):
    kernel: PythonKernel

    def __init__(self, kernel: PythonKernel) -> None:
        super().__init__(kernel)
        self.register_function(Captures(kernel.function))

    def reads_attribute(self, attribute: Attribute) -> bool:
        return attribute.name in self.kernel.parameters.names

    def compile_objects(
        self, specialization: Specialization, target: ExportTarget
    ) -> list[ObjectCode]:
        kernel_key = self.kernel.get_cache_key(specialization, self.captures)
        key = kernel_key, target, _MODULE_SOURCE
        _, content = get_or_build(key, partial(self._compile_levels, specialization, target))
        objects, exceptions = marshal.loads(content)
        imports = read_object_file(objects[0]).undefined_symbols
        if any(x.startswith(SUBROUTINE_PREFIX) and x not in TRANSLATED_MODULES for x in imports):
            self.kernel.generate_llvm_modules(specialization, self.captures)
        self.exceptions |= exceptions
        return list(map(ObjectCode, objects))

    @defer_interrupts()
    def _compile_levels(self, specialization: Specialization, target: ExportTarget) -> bytes:
        modules = self.kernel.generate_llvm_modules(specialization, self.captures)
        return marshal.dumps(self.compile_modules(modules, target, exact=self.kernel.exact))


def _has_dot_product_loop(element_type: str, build: CompiledObject) -> bool:
    """Whether `build` has x86's multiply-add instructions for integers, which VNNI replaces."""
    return element_type == "int8" and ".pmadd" in build.ir


def _decode_escape(match: re.Match[bytes]) -> bytes:
    return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())


@cache
def _is_linkable(name: str) -> bool:
    """Whether the symbol `name` is defined when a library is linked."""
    return bool(
        name.startswith((linkage.CAPTURED_ARRAY_PREFIX, ROUTINE_PREFIX, *_TOOLCHAIN_PREFIXES))
        or name == linkage.APPEND_RESULT_SYMBOL
        or get_symbol_address(name)
        or hasattr(ctypes.CDLL("libm.so.6"), name)  # This also searches libc, its dependency.
        or f" {name}(" in (STANDALONE_DIRECTORY / "numba_helpers.c").read_text()
    )


class NativeBuilder(ObjectBuilder):
    kernel: NativeKernel

    def __init__(self, kernel: NativeKernel) -> None:
        super().__init__(kernel)
        self._compile_flags: list[str] = []
        self._classify_flags()

    def _classify_flags(self) -> None:
        flags = iter(self.kernel.flags)
        for flag in flags:
            if flag in ("-l", "-L", "-I", "-D"):
                flag += next(flags, "")
            if flag in ("-include", "-isystem", "-iquote"):
                self._compile_flags += [flag, next(flags, "")]
                continue
            is_file = os.path.isfile(flag)
            if is_file or _LINK_FLAG.match(flag):
                self.link_flags.append(flag)
            if not (is_file or _CPU_FLAG.match(flag) or flag.startswith(("-l", "-L"))):
                self._compile_flags.append(flag)

    def reads_attribute(self, attribute: Attribute) -> bool:
        return bool(re.search(rf"\b{attribute.name}(_count|_sizes)?\b", self.kernel.source))

    def get_dependence(self, attribute: Attribute) -> Dependence:
        return "element" if attribute.kind == "np.ndarray" else "nothing"

    def compile_objects(
        self, specialization: Specialization, target: ExportTarget
    ) -> list[ObjectCode]:
        unit = self.kernel.generate_unit(specialization)
        try_compile = partial(self._try_compile, target.find_compiler(self.kernel.language), unit)
        with ThreadPoolExecutor() as pool:
            futures = target.compile_levels(lambda level: pool.submit(try_compile, level))
        results, levels = [future.result() for future in futures], target.levels
        for index, result in reversed(list(enumerate(results))):
            if not isinstance(result, CompilerFailure):
                continue
            if index == len(levels) - 1 and target.is_host:
                raise self.kernel.make_compile_error(specialization, result)
            diagnostics = self.kernel.listing.format_diagnostics(str(result))
            if index == len(levels) - 1:
                raise CompileError(
                    f"{self.label} does not compile for {target.name}:\n{diagnostics}\nGuard "
                    "platform-specific code with `#ifdef`."
                )
            raise self.make_export_error(
                f"does not compile for {levels[index].name} CPUs:\n{diagnostics}\nGuard newer "
                f'instructions with `#ifdef`, or export with baseline="{levels[index + 1].name}".'
            )
        return [result for result in results if isinstance(result, ObjectCode)]

    def _try_compile(
        self, compiler: Compiler, unit: str, level: CpuLevel
    ) -> ObjectCode | CompilerFailure:
        flags = [*self._compile_flags, compiler.get_cpu_flag(level.name), "-g0", "-fno-lto"]
        try:
            key = "object", compiler.get_cache_key(unit, flags)
            _, content = get_or_build(key, partial(compiler.compile_object, unit, flags))
        except CompilerFailure as failure:
            return failure
        # Code with static variables may retain heap allocations across calls.
        links_libraries = self.kernel.language != "c" or bool(self.link_flags)
        return ObjectCode(content, links_libraries or read_object_file(content).has_variables)


class CudaBuilder(NativeBuilder):
    """Builds one object for all CPU levels, with code for every major GPU architecture."""

    kernel: CudaKernel

    def _classify_flags(self) -> None:
        self.link_flags = self.kernel.get_compiler().get_link_flags(self.kernel.flags)

    def compile_objects(
        self, specialization: Specialization, target: ExportTarget
    ) -> list[ObjectCode]:
        nvcc, flags = self.kernel.get_compiler(), self.kernel.flags
        unit = self.kernel.generate_unit(specialization)
        try:
            key = "portable", nvcc.get_cache_key(unit, flags)
            _, content = get_or_build(key, partial(nvcc.compile_object, unit, flags, portable=True))
        except CompilerFailure as failure:
            raise self.kernel.make_compile_error(specialization, failure) from None
        return [ObjectCode(content, keeps_heap=True)]
