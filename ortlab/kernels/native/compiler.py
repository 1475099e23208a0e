"""The C and C++ compiler driver."""

import contextlib
import importlib.util
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ortlab.binding import KERNEL_HEADER, LIBRARY_PATH
from ortlab.compiler.targets import get_host_target
from ortlab.errors import CompileError
from ortlab.kernels.build_directory import create_build_directory
from ortlab.kernels.compiled import Assembly

# The runtime wraps each of these; see its libc.c.
WRAPPED_SYMBOLS = (  # noqa: SIM905
    "malloc calloc realloc free aligned_alloc posix_memalign "
    "abort exit _exit _Exit quick_exit __assert_fail"
).split()

FLAGS = [
    "-O3",
    "-march=native",
    "-fPIC",
    "-fvisibility=hidden",
    "-gdwarf-4",  # addr2line can name the wrong file with version 5.
    "-g1",  # Line tables, to report the location of a crash.
    "-fno-math-errno",  # With errno, sqrt and exp have side effects, and do not vectorize.
    "-fno-trapping-math",  # Lets a branch on a float become a select.
    "-fopenmp-simd",  # For `#pragma omp simd reduction`; it needs no library.
    "-fstack-clash-protection",  # A large stack array must fault, not overlap other memory.
    "-fno-finite-loops",  # An infinite loop must not be optimized away.
    "-fno-builtin-free",  # Otherwise a double free or other heap misuse is optimized away.
    "-fno-optimize-sibling-calls",  # Keeps the caller of abort or free on the stack.
    "-UNDEBUG",
]
C_ERRORS = [
    "implicit-function-declaration",
    "incompatible-pointer-types",
    "int-conversion",
    "return-type",  # `return y;`, as in a Python kernel, would leave the output unwritten.
]
GCC_FLAGS = [
    "-pipe",
    # GCC would merge sin and cos into sincos, which has no vector variant.
    *(f"-fno-builtin-{name}" for name in ("sin", "sinf", "cos", "cosf")),
]
CLANG_FLAGS = ["-fveclib=libmvec", "-fno-sanitize=undefined"]
_FILENAMES = {"c": "kernel.c", "c++": "kernel.cpp", "cuda": "kernel.cu"}
_MIN_FREE_BYTES = 32 << 20

_logger = logging.getLogger(__name__)


def _find_temporary_root() -> str | None:
    """The temporary directory is often on the cache's disk. If that is full, use shared memory."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(tempfile.gettempdir()).free >= _MIN_FREE_BYTES:
            return None
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class CompilerFailure(Exception):
    """A failed compiler run. The message is the compiler's stderr."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    language: str
    version: str

    def _get_compile_flags(self, user_flags: Sequence[str]) -> list[str]:
        is_gcc = "clang" not in self.version
        flags = [*FLAGS, *(GCC_FLAGS if is_gcc else CLANG_FLAGS)]
        if self.language == "c":
            errors = [*C_ERRORS, *["discarded-qualifiers"] * is_gcc]
            flags += [f"-Werror={name}" for name in errors]
        return [*flags, "-iquote", ".", *user_flags]

    def _run_compiler(self, content: bytes, arguments: Sequence[str], filename: str) -> bytes:
        """Run the compiler on `content`, and return the content of its output file."""
        with create_build_directory(_find_temporary_root()) as directory:
            input_path, output = Path(directory, filename), Path(directory, "output")
            input_path.write_bytes(content)
            shutil.copy(KERNEL_HEADER, directory)  # nvcc would pass an include path to a shell.
            command = [*self.command, str(input_path), *arguments, "-o", str(output)]
            _logger.debug("running %s", shlex.join(command))
            env = os.environ | {"LC_ALL": "C", "TMPDIR": str(directory)}
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env)
            if result.returncode or not output.exists():
                stderr = result.stderr.decode(errors="replace")
                raise CompilerFailure(stderr.replace(f"{directory}{os.sep}", ""))
            return output.read_bytes()

    def _compile_source(self, source: str, flags: Sequence[str], *options: str) -> bytes:
        arguments = [*self._get_compile_flags(flags), *options]
        return self._run_compiler(source.encode(), arguments, _FILENAMES[self.language])

    def build_library(self, source: str, flags: Sequence[str]) -> bytes:
        return self._compile_source(source, flags, *self._get_library_flags())

    def link_library(self, object_code: bytes, flags: Sequence[str]) -> bytes:
        return self._run_compiler(object_code, [*flags, *self._get_library_flags()], "kernel.o")

    def _get_library_flags(self) -> list[str]:
        wrapped_symbols = list(WRAPPED_SYMBOLS)
        if self.language == "c":
            link_flags = ["-nostartfiles"]  # All static data is then the kernel's.
        else:
            wrapped_symbols.append("__cxa_throw")
            # Linked statically, so that `new` and `delete` use the kernel heap.
            link_flags = ["-static-libstdc++", "-Wl,--gc-sections"]
        link_flags += [f"-Wl,--wrap={name}" for name in wrapped_symbols]
        if "clang" in self.version:  # zig's list of glibc libraries lacks libmvec.
            link_flags += _find_libmvec()
        return ["-shared", *link_flags, "-Wl,-z,defs", "-Wl,-Bsymbolic", str(LIBRARY_PATH), "-lm"]

    def compile_object(self, source: str, flags: Sequence[str]) -> bytes:
        return self._compile_source(source, flags, "-c")

    @property
    def is_zig(self) -> bool:
        return "ziglang" in self.command

    def get_cpu_flag(self, name: str) -> str:
        zig_name = name.replace("-", "_").replace("armv8_a", "generic")
        return f"-march={zig_name if self.is_zig else name}"

    def compile_assembly(self, source: str, flags: Sequence[str]) -> Assembly:
        with tempfile.NamedTemporaryFile("r", dir=_find_temporary_root()) as report:
            report_flags = [f"-fopt-info-vec-optimized={report.name}"]
            if "clang" in self.version:  # These flags label vector loop blocks in the assembly.
                report_flags = ["-fno-discard-value-names", "-fverbose-asm"]
            output = self._compile_source(source, flags, *report_flags, "-g0", "-S")
            text = output.decode(errors="replace")
            return Assembly(text, "%vector.body" in text or "loop vectorized" in report.read())

    def _preprocess_source(self, source: str, flags: Sequence[str]) -> bytes:
        return self._compile_source(source, flags, "-E", "-P")

    def get_cache_key(self, source: str, flags: Sequence[str]) -> object:
        """Return everything a build depends on, including the user's headers and object files."""
        has_headers = re.search(r'#\s*include\s*"(?!kernel\.h)', source) or any(
            flag.startswith(("-I", "-i")) for flag in flags
        )
        preprocessed = self._preprocess_source(source, flags) if has_headers else None
        paths = map(os.path.abspath, filter(os.path.isfile, flags))
        files = [(path, os.stat(path).st_mtime_ns) for path in paths]
        return self, str(LIBRARY_PATH), source, list(flags), preprocessed, files


def _find_libmvec() -> list[str]:
    architecture = get_host_target().architecture
    directories = (f"/usr/lib/{architecture}-linux-gnu", "/usr/lib64", "/usr/lib")
    return list(filter(os.path.exists, (f"{path}/libmvec.so.1" for path in directories)))[:1]


def find_compiler(language: str) -> Compiler:
    variable, default_command = ("CC", "cc") if language == "c" else ("CXX", "c++")
    for command in (shlex.split(os.environ.get(variable, "")), [default_command]):
        if command and (path := shutil.which(command[0])):
            return _probe_compiler((path, *command[1:]), language)
    if zig := find_zig(language):
        return zig
    raise CompileError(
        f"no {language.upper()} compiler was found. Install one (on Debian, `apt install g++`), or "
        "run `pip install ziglang`. Python kernels need neither."
    )


def find_zig(language: str, *options: str) -> Compiler | None:
    """Return the compiler of the `ziglang` package, if it is installed."""
    if not importlib.util.find_spec("ziglang"):
        return None
    driver = "cc" if language == "c" else "c++"
    return _probe_compiler((sys.executable, "-m", "ziglang", driver, *options), language)


@cache
def _probe_compiler(command: tuple[str, ...], language: str) -> Compiler:
    version = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
    return Compiler(command, language, version)
