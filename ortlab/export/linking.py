"""Compiles the runtime for a library, and links it with the kernels."""

import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ortlab.binding.c_initializers import RUNTIME_DIRECTORY, STANDALONE_DIRECTORY
from ortlab.compiler.targets.elf import ObjectFile
from ortlab.errors import ExportError
from ortlab.export.builds import ExportedOp
from ortlab.export.descriptor_codegen import DescriptorWriter
from ortlab.export.export_target import ExportTarget
from ortlab.kernels.cache import get_or_build
from ortlab.kernels.native.compiler import WRAPPED_SYMBOLS, Compiler

PYTHON_HOST_SOURCES = ("interrupts.c", "python_host.c", "signals.c")


run_process = partial(
    subprocess.run,
    stdin=subprocess.DEVNULL,
    capture_output=True,
    encoding="utf-8",
    errors="replace",
)


@dataclass(frozen=True)
class Linker:
    target: ExportTarget
    directory: Path  # For intermediate files.

    def link_library(self, ops: Sequence[ExportedOp], output: Path) -> None:
        builders = [k.builder for op in ops for kernels in op.kernels.values() for k in kernels]
        has_cpp = any(builder.kernel.language in ("c++", "cuda") for builder in builders)
        compiler = self.target.find_compiler("c")
        linker = self.target.find_compiler("c++" if has_cpp else "c")
        descriptors, *kernels = DescriptorWriter(ops, self.target, self.directory).inputs
        sources = [
            path for path in self._find_sources("*.c") if path.name not in PYTHON_HOST_SOURCES
        ]
        with ThreadPoolExecutor() as pool:
            runtime = list(pool.map(partial(self._build_runtime_object, compiler), sources))
        # Deduplicate by last occurrence: a library must follow every object that depends on it.
        link_flags = dict.fromkeys(
            reversed([f for builder in builders for f in builder.link_flags])
        )
        self._run_compiler(
            linker,
            *runtime,
            self._compile_source(compiler, descriptors),
            *kernels,
            *reversed(link_flags),
            *([] if self.target.is_windows else self._get_elf_flags(linker, "-lrt" in link_flags)),
            *("-shared", "-s", "-o", output),
        )

    def _get_elf_flags(self, linker: Compiler, needs_librt: bool) -> list[str]:
        exports = self.directory / "exports"
        exports.write_text("{ global: RegisterCustomOps; local: *; };\n")
        flags = [
            *["-static-libstdc++"] * (linker.language == "c++"),
            *(f"-Wl,--wrap={name}" for name in WRAPPED_SYMBOLS),
            f"-Wl,--version-script={exports}",
            "-Wl,-z,defs,-z,nodelete,-z,noexecstack",
            "-Wl,--no-gc-sections",  # lld would drop the deferred constructors.
            *("-pthread", "-lm", "-ldl"),
        ]
        if not linker.is_zig:  # Before glibc 2.34, these had functions that libc has now.
            names = ["libpthread.so.0", "libdl.so.2", *["librt.so.1"] * needs_librt]
            flags += ["-Wl,--push-state,--no-as-needed", *(f"-l:{name}" for name in names)]
            flags += ["-Wl,--pop-state"]
        return flags

    @property
    def _source_directories(self) -> list[Path]:
        return [RUNTIME_DIRECTORY, STANDALONE_DIRECTORY, STANDALONE_DIRECTORY / self.target.system]

    def _find_sources(self, pattern: str) -> list[Path]:
        return [
            path for parent in self._source_directories for path in sorted(parent.glob(pattern))
        ]

    def _get_object_path(self, source: Path) -> Path:
        return self.directory / f"{source.parent.name}-{source.stem}.o"

    def _compile_source(self, compiler: Compiler, source: Path) -> Path:
        flags = ["-D_GNU_SOURCE", "-DORTLAB_STANDALONE", "-g0"]
        flags += [f"-I{parent}" for parent in self._source_directories]
        self._run_compiler(compiler, *flags, "-c", source, "-o", self._get_object_path(source))
        return self._get_object_path(source)

    def _build_runtime_object(self, compiler: Compiler, source: Path) -> Path:
        inputs = source, *self._find_sources("*.h"), Path(__file__)
        key = compiler, [path.read_bytes() for path in inputs]
        _, code = get_or_build(key, lambda: self._compile_source(compiler, source).read_bytes())
        if not self.target.is_windows:
            # Kernels and libstdc++ call the `--wrap` wrappers, and the runtime the real functions.
            file = ObjectFile(code)
            file.rename_symbols(str, lambda x: f"__real_{x}" if x in WRAPPED_SYMBOLS else x)
            code = bytes(file)
        self._get_object_path(source).write_bytes(code)
        return self._get_object_path(source)

    def _run_compiler(self, compiler: Compiler, *arguments: str | Path) -> None:
        lowest_level = self.target.get_cpu_target().get_levels()[0]
        flags = compiler.get_cpu_flag(lowest_level.name), "-O3", "-fPIC", "-fvisibility=hidden"
        environment = os.environ | {"TMPDIR": str(self.directory)}
        result = run_process([*compiler.command, *flags, *arguments], env=environment)
        if result.returncode:
            raise ExportError(f"Cannot link the library:\n{result.stderr.strip()[-4000:]}")
