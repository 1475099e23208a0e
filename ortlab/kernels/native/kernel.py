"""Building and loading a C or C++ kernel, and mapping errors to its source lines."""

import _ctypes
import ctypes
import os
import re
import shlex
import shutil
import subprocess
import unicodedata
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from ortlab.binding import KernelFault
from ortlab.compiler.calling_convention import CallingConvention
from ortlab.compiler.specialization import CallSignature, Specialization, ValueType, get_value_type
from ortlab.errors import CompileError, Diagnostic, format_location
from ortlab.kernels.cache import get_or_build
from ortlab.kernels.compiled import Assembly, CompiledKernel
from ortlab.kernels.native import source as codegen
from ortlab.kernels.native.compiler import Compiler, CompilerFailure, find_compiler
from ortlab.kernels.native.source import USER_FILE, TranslationUnit

MAX_ERRORS = 5

_DIAGNOSTIC = re.compile(
    rf"{USER_FILE}:(\d+):(?:(\d+):)? *((?:fatal )?error: .*|undefined reference .*)"
)
_STRING_LITERALS = re.compile(r'"(?:\\.|[^"\\\n])*"')
_CUDA_SYNTAX = re.compile(r"<<<|\b(__global__|__device__|threadIdx)\b")
_CPP_SYNTAX = re.compile(r"\bstd::|\btemplate\s*<|\bnamespace\s|#\s*include\s*<\w+>")
_RETURN_VALUE_ERROR = re.compile(
    r"return.* with a value|void function.* should not return|return value type"
)


class NativeKernel(CompiledKernel):
    def __init__(
        self,
        source: str,
        convention: CallingConvention,
        name: str,
        language: str,
        flags: str | Sequence[str],
        setup: Callable[..., Any] | None,
        first_line: int,
    ) -> None:
        super().__init__(name, convention, setup)
        self.code = codegen.strip_comments(source)
        if not codegen.has_identifier(source, "KERNEL|KERNEL_AS_STORED"):
            raise CompileError("the source needs a body, written `KERNEL { ... }`")
        self.source, self.language = source, language
        self.listing = SourceListing(source, first_line)
        self.flags = shlex.split(flags) if isinstance(flags, str) else list(flags)
        self.accesses_full_tensors = codegen.accesses_full_tensors(source)

    def get_compiler(self) -> Compiler:
        return find_compiler(self.language)

    def _specialize(self, call_signature: CallSignature, state: Any) -> Specialization:
        get_value_type(state)
        types = (
            replace(get_value_type(call_signature.attributes[attribute.name]), kind="array", rank=0)
            if attribute.kind == "np.ndarray"
            else ValueType("none")
            for attribute in self.convention.signature.attributes
        )
        specialization = self._specialize_operands(call_signature, lambda port: False)
        return replace(specialization, attributes=tuple(types))

    def generate_unit(self, specialization: Specialization) -> str:
        unit = TranslationUnit(self.source, self.convention, specialization, bool(self.setup))
        return unit.generate_source()

    def _compile_specialization(self, specialization: Specialization) -> "LoadedLibrary":
        try:
            return LoadedLibrary(self, self.generate_unit(specialization))
        except CompilerFailure as failure:
            raise self.make_compile_error(specialization, failure) from None

    def make_compile_error(
        self, specialization: Specialization, failure: CompilerFailure
    ) -> CompileError:
        heading = f"kernel `{self.name}` does not compile for {specialization}"
        message = self.listing.format_diagnostics(str(failure))
        diagnostics = self.listing.parse_diagnostics(str(failure))
        return CompileError(f"{heading}:\n{message}{self._get_hint(message)}", diagnostics)

    def _get_hint(self, message: str) -> str:
        if self.language != "cuda" and _CUDA_SYNTAX.search(self.code):
            return '\nThis looks like CUDA: pass `--lang cuda`, or lang="cuda".'
        if self.language == "c" and _CPP_SYNTAX.search(self.code):
            return '\nThis looks like C++: pass `--lang c++`, or lang="c++".'
        non_ascii = re.search(r"[^\0-\x7f]", _STRING_LITERALS.sub("", self.code))
        if "error: stray" in message and non_ascii:
            name = unicodedata.name(non_ascii[0], "unnamed")
            return f"\nThe source has a non-ASCII character: {name} (U+{ord(non_ascii[0]):04X})."
        if _RETURN_VALUE_ERROR.search(message) and (outputs := self.convention.written_outputs):
            return f"\nKERNEL returns nothing. Write the result, as in `*{outputs[0].name} = ...;`."
        return ""


@dataclass(frozen=True)
class SourceListing:
    """The user's source, with the line numbers of its notebook cell."""

    source: str
    first_line: int

    def format_line(self, line: int, column: int = 0) -> str:
        lines = self.source.rstrip().split("\n")
        line = min(line, len(lines))
        quoted = format_location("", line + self.first_line - 1, source=lines[line - 1])
        indent = len(lines[line - 1]) - len(lines[line - 1].lstrip())
        return f"{quoted}\n    {' ' * (column - 1 - indent)}^" if column else quoted

    def parse_diagnostics(self, output: str) -> list[Diagnostic]:
        matches = list(dict.fromkeys(_DIAGNOSTIC.findall(output)))[:MAX_ERRORS]
        if not matches and "ortlab-loop:" in output:
            matches = [(len(self.source), 0, "error: the source ends early; is a `}` missing?")]
        last_line = self.source.rstrip().count("\n") + 1
        return [
            Diagnostic.from_byte_column(
                self.source, min(int(line), last_line), int(column or 0), text
            )
            for line, column, text in matches
        ]

    def format_diagnostics(self, output: str) -> str:
        """Format the compiler's errors, omitting those in the generated wrapper code."""
        errors = self.parse_diagnostics(output)
        lines = [f"{self.format_line(e.line, e.column)}\n  {e.message}" for e in errors]
        return "\n".join(lines) or output.replace(USER_FILE, "line").strip()[-4000:]


@cache
def _create_memory_file(content: bytes) -> int:
    """Never closed: `dlopen` would take a reused descriptor's path for the earlier library."""
    # conda-forge's Python has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None).memfd_create(b"ortlab-build", 1)  # MFD_CLOEXEC
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return descriptor


class LoadedLibrary:
    """One build, loaded with `dlopen`."""

    def __init__(self, kernel: NativeKernel, unit: str) -> None:
        self._listing, self._unit, self._flags = kernel.listing, unit, kernel.flags
        self._compiler = compiler = kernel.get_compiler()
        key = compiler.get_cache_key(unit, self._flags)
        path, content = get_or_build(key, lambda: compiler.build_library(unit, self._flags))
        self._path = path or f"/proc/{os.getpid()}/fd/{_create_memory_file(content)}"
        try:
            library = ctypes.CDLL(str(self._path))
        except OSError as error:
            raise CompilerFailure(str(error)) from None
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        self.address = ctypes.cast(library[codegen.ENTRY_SYMBOL], ctypes.c_void_p).value or 0
        # A handle points to a link map, whose first field is the load address.
        self._base_address = ctypes.c_size_t.from_address(library._handle).value
        self._size = len(content)
        # Code with static variables may keep what it allocates from one call to the next.
        self.keeps_heap = bool(re.search(rb"\.t?(bss|data)\0", content))

    @cached_property
    def code(self) -> Assembly:
        return self._compiler.compile_assembly(self._unit, self._flags)

    def explain_fault(self, fault: KernelFault) -> str:
        # A frame is a return address; the byte before it is in the call.
        offsets = [frame - 1 - self._base_address for frame in fault.frames]
        addresses = [hex(offset) for offset in offsets if 0 <= offset < self._size + (1 << 16)]
        if not addresses or not shutil.which("addr2line"):
            return fault.text
        command = ["addr2line", "--inlines", "--exe", str(self._path), *addresses]
        locations = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
        lines = list(dict.fromkeys(map(int, re.findall(rf"{USER_FILE}:([1-9]\d*)", locations))))
        return "\n".join([fault.text, *map(self._listing.format_line, reversed(lines))])
