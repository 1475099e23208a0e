"""The CPU target. Methods import llvmlite on demand, since C kernels do not need it."""

import functools
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ortlab.compiler.targets.base import CompiledObject, LoadedObject, Target
from ortlab.compiler.targets.cpu.levels import CPU_LEVELS, CpuLevel
from ortlab.compiler.targets.object_formats import read_object_file
from ortlab.errors import ExportError

if TYPE_CHECKING:
    from ortlab.compiler.targets.cpu.machine import Machine


@dataclass(frozen=True)
class CpuTarget(Target):
    """A CPU, by architecture and LLVM CPU name."""

    architecture: str  # As `platform.machine()` names it.
    cpu: str = "native"  # "native" is the host CPU, with all its features.
    features: str = ""  # Overrides of the CPU's features, such as "+avx2,-fma".
    triple: str = ""  # LLVM's, for cross-compilation.

    @property
    def cache_key(self) -> object:
        if self.cpu != "native":
            return self
        with open("/proc/cpuinfo", "rb") as lines:
            return self, next((x for x in lines if x.startswith((b"flags", b"Features"))), b"")

    def get_levels(self, baseline: str | None = None) -> tuple[CpuLevel, ...]:
        """Return the levels and their extensions, from `baseline` if it is given."""
        levels = CPU_LEVELS.get(self.architecture)
        if levels is None:
            raise ExportError(f"libraries can be built on {' and '.join(CPU_LEVELS)} only")
        names = [level.name for level in levels]
        if baseline not in (None, *names):
            choices = ", ".join(dict.fromkeys(names))
            raise ExportError(f"the baseline must be one of {choices}, not {baseline!r}")
        return levels[names.index(baseline) if baseline else 0 :]

    def with_level(self, level: CpuLevel) -> "CpuTarget":
        return replace(self, cpu=level.llvm_cpu, features=",".join(level.llvm_features))

    def _get_machine(self) -> "Machine":
        from ortlab.compiler.targets.cpu.machine import get_machine

        return get_machine(self.cpu, self.features, self.triple)

    @property
    def has_bfloat16_products(self) -> bool:
        machine = self._get_machine()
        return machine.has_bfloat16_dot

    def generate_reference_counting(self, *, atomic: bool) -> str:
        from ortlab.compiler.targets.cpu.passes.stack_promotion import generate_reference_counting

        return generate_reference_counting(atomic=atomic)

    def compile_modules(self, modules: Sequence[str], *, entry: str, exact: bool) -> CompiledObject:
        from ortlab.compiler.targets.cpu import gemm, pipeline

        modules = [*modules, *gemm.generate_call_sites(exact)]
        code, ir = pipeline.run_pipeline(modules, entry, exact, self._get_machine())
        return CompiledObject(code, ir, self)

    def compile_routine(self, symbol: str) -> bytes:
        from ortlab.compiler.targets.cpu import gemm

        return gemm.compile_routine(symbol, self._get_machine())

    def emit_assembly(self, ir: str) -> str:
        return self._get_machine().emit_assembly(ir)

    def is_vectorized(self, ir: str) -> bool:
        from ortlab.compiler.targets.cpu.vectorization import is_vectorized

        return is_vectorized(ir)

    def get_undefined_symbols(self, object_code: bytes) -> list[str]:
        return read_object_file(object_code).undefined_symbols

    def load_object(self, code: bytes, entry: str, symbols: Mapping[str, int]) -> LoadedObject:
        from ortlab.compiler.targets.cpu.jit_loader import load_object

        return load_object(code, entry, symbols)


@functools.cache
def get_host_target() -> CpuTarget:
    """Return the CPU that this process runs on."""
    return CpuTarget(platform.machine())
