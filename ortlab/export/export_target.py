"""The operating system, architecture and CPU levels that a library is built for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from ortlab.compiler.targets.cpu import CpuLevel, CpuTarget, get_host_target
from ortlab.errors import CompileError, ExportError
from ortlab.kernels.native.compiler import Compiler, find_compiler, find_zig

GLIBC_VERSION = (2, 28)  # The oldest that ONNX Runtime's wheels support.
TARGET_NAMES = ("linux-x86_64", "linux-aarch64", "windows-x86_64")

_Code = TypeVar("_Code")


@dataclass(frozen=True)
class ExportTarget:
    system: str
    architecture: str
    levels: tuple[CpuLevel, ...]

    @property
    def name(self) -> str:
        return f"{self.system}-{self.architecture}"

    @property
    def is_host(self) -> bool:
        return self.name == _get_host_name()

    @property
    def is_windows(self) -> bool:
        return self.system == "windows"

    @property
    def library_suffix(self) -> str:
        return ".dll" if self.is_windows else ".so"

    def get_wheel_tag(self, glibc_version: tuple[int, ...]) -> str:
        if self.is_windows:
            return "win_amd64"
        return f"manylinux_{glibc_version[0]}_{glibc_version[1]}_{self.architecture}"

    def with_lowest_level(self) -> "ExportTarget":
        return replace(self, levels=self.levels[:1])

    def get_cpu_target(self, level: CpuLevel | None = None) -> CpuTarget:
        """Return the code generator for `level`, or else for the lowest level."""
        triple = f"{self.architecture}-unknown-{self.system}-gnu"
        return CpuTarget(self.architecture, triple=triple).with_level(level or self.levels[0])

    def compile_levels(
        self,
        compile_level: Callable[[CpuLevel], _Code],
        uses_type: Callable[[str, _Code], bool] = lambda element_type, code: False,
    ) -> list[_Code]:
        """Return the code for each level.

        An extension shares the previous level's code, unless `uses_type` is true for that code and
        the element type that the extension accelerates.
        """
        results: list[_Code] = []
        for level in self.levels:
            element_type = level.accelerated_type
            is_shared = element_type and not uses_type(element_type, results[-1])
            results.append(results[-1] if is_shared else compile_level(level))
        return results

    def find_compiler(self, language: str) -> Compiler:
        """For this machine, return the compiler of the notebook's kernels; for another, zig."""
        if self.is_host:
            try:
                compiler = find_compiler(language)
            except CompileError:
                raise ExportError(
                    "Linking a library needs a C compiler. Install one (on Debian, "
                    "`apt install g++`), or run `pip install ziglang`."
                ) from None
            if not compiler.is_zig:
                return compiler
        abi = "gnu" if self.is_windows else "gnu.{}.{}".format(*GLIBC_VERSION)
        if zig := find_zig(language, "-target", f"{self.architecture}-{self.system}-{abi}"):
            return zig
        raise ExportError(f"target={self.name!r} needs zig. Run `pip install ziglang`.")


def _get_host_name() -> str:
    return f"linux-{get_host_target().architecture}"


def get_export_target(name: str | None = None, baseline: str | None = None) -> ExportTarget:
    """By default, the target is this machine, with all the levels of its architecture."""
    if name not in (None, *TARGET_NAMES):
        raise ExportError(f"`target` must be one of {', '.join(TARGET_NAMES)}, not {name!r}.")
    system, architecture = (name or _get_host_name()).split("-")
    return ExportTarget(system, architecture, CpuTarget(architecture).get_levels(baseline))
