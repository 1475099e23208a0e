"""The nvcc driver. It produces object code, which the host C++ compiler links."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ortlab.binding import cuda
from ortlab.errors import CompileError
from ortlab.kernels.compiled import Assembly
from ortlab.kernels.native.compiler import Compiler, CompilerFailure, find_compiler

FLAGS = [
    "-O3",
    "-lineinfo",  # For compute-sanitizer and Nsight.
    "--extended-lambda",
    "--expt-relaxed-constexpr",  # Lets device code call constexpr functions such as std::max.
    "--Werror=cross-execution-space-call",  # Otherwise the call is silently dropped.
    "-UNDEBUG",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-gdwarf-4,-g1,-fno-optimize-sibling-calls",
    "-I.",
]

_ARCHITECTURE_FLAG = re.compile(r"-arch|-code|-gencode|--gpu-|--generate-code")
_GENCODE = "-gencode=arch=compute_{0},code=[sm_{0},compute_{0}]"
_LINK_FLAG = re.compile(r"-L|-l(?!ineinfo$)|[^-].*\.(a|o|so[.\d]*)$")
_DIAGNOSTIC = re.compile(r"^([\w-]+)\((\d+)\): (?:catastrophic )?error(?: #[\w-]+)?:", re.MULTILINE)


@dataclass(frozen=True)
class Nvcc(Compiler):
    library_directories: tuple[str, ...]
    targets: tuple[int, ...]  # Compute capabilities to build for, unless flags select them.

    def _get_compile_flags(self, user_flags: Sequence[str]) -> list[str]:
        return [*FLAGS, *(flag for flag in user_flags if not _LINK_FLAG.match(flag))]

    def _run_compiler(self, content: bytes, arguments: Sequence[str], filename: str) -> bytes:
        try:
            return super()._run_compiler(content, arguments, filename)
        except CompilerFailure as failure:  # Convert diagnostics to GCC's format.
            raise CompilerFailure(_DIAGNOSTIC.sub(r"\1:\2: error:", str(failure))) from None

    def _preprocess_source(self, source: str, flags: Sequence[str]) -> bytes:
        return self._compile_source(source, flags, "-E", "-Xcompiler=-P")

    def compile_object(self, source: str, flags: Sequence[str], *, portable: bool = False) -> bytes:
        """Compile for this machine's GPUs or, if `portable`, for every major architecture."""
        local_targets = map(_GENCODE.format, self.targets)
        targets = ["-arch=all-major", "--threads=0"] if portable else local_targets
        if any(map(_ARCHITECTURE_FLAG.match, flags)):
            targets = []
        return self._compile_source(source, flags, *targets, "-c")

    def get_link_flags(self, flags: Sequence[str]) -> list[str]:
        """The CUDA runtime is linked statically, so that a library loads without CUDA."""
        search_flags = [f"-L{directory}" for directory in self.library_directories]
        return [*filter(_LINK_FLAG.match, flags), *search_flags, "-lcudart_static", "-ldl", "-lrt"]

    def build_library(self, source: str, flags: Sequence[str]) -> bytes:
        link_flags = self.get_link_flags(flags)
        for directory in self.library_directories:
            link_flags += ["-Xlinker", f"-rpath={directory}"]
        # The driver keeps pointers into it, so it must never be unloaded.
        link_flags += ["-pthread", "-Wl,-z,nodelete"]
        return find_compiler("c++").link_library(self.compile_object(source, flags), link_flags)

    def compile_assembly(self, source: str, flags: Sequence[str]) -> Assembly:
        targets = [] if any(map(_ARCHITECTURE_FLAG.match, flags)) else self.targets[-1:]
        options = [f"-arch=compute_{arch}" for arch in targets]
        return Assembly(self._compile_source(source, flags, *options, "-ptx").decode(), False)


def find_nvcc() -> Nvcc:
    home = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    if path := shutil.which("nvcc") or shutil.which(os.path.join(home, "bin", "nvcc")):
        return _probe_nvcc(path)
    raise CompileError(
        f"nvcc was not found on the PATH, nor under {home}. Install the CUDA toolkit, or set "
        "CUDA_HOME to where it is. Kernels for the CPU do not need it."
    )


@cache
def _probe_nvcc(path: str) -> Nvcc:
    def run_nvcc(*arguments: str) -> str:
        result = subprocess.run([path, *arguments], capture_output=True, text=True)
        return result.stdout + result.stderr

    libraries = re.findall(r"(?m)^#\$ LIBRARIES=(.*)", run_nvcc("--dryrun", "-x", "cu", "-"))
    search_flags = [flag for flag in shlex.split(" ".join(libraries)) if flag.startswith("-L")]
    directories = tuple(flag[2:] for flag in search_flags if not flag.endswith("stubs"))
    supported = [int(arch) for arch in re.findall(r"compute_(\d+)", run_nvcc("--list-gpu-arch"))]
    # A GPU that is newer than the toolkit gets the newest PTX, which its driver compiles.
    targets = {
        max((arch for arch in supported if arch <= capability), default=capability)
        for capability in cuda.get_compute_capabilities()
    }
    return Nvcc((path,), "cuda", run_nvcc("--version"), directories, tuple(sorted(targets)))
