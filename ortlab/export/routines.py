"""Compiles the code that kernels share: matrix products, subroutines and vector math."""

from functools import partial

from ortlab.binding import defer_interrupts
from ortlab.compiler.targets.cpu import CpuLevel
from ortlab.export.export_target import ExportTarget
from ortlab.kernels.cache import get_or_build
from ortlab.kernels.routines import build_routine

VECTOR_FUNCTION_PREFIX = "_ZGV"
# The functions that libmvec has in glibc 2.28. zig cannot link with libmvec.
_LIBMVEC_FUNCTIONS = ("exp", "log", "pow", "sin", "cos")


@defer_interrupts()
def compile_routine(symbol: str, target: ExportTarget) -> list[bytes]:
    """Return an object that defines `symbol` for each level. `symbol` names its element types."""

    def compile_level(level: CpuLevel) -> bytes:
        return build_routine(target.get_cpu_target(level), symbol)

    return target.compile_levels(compile_level, lambda element_type, _: element_type in symbol)


@defer_interrupts()
def compile_vector_function(symbol: str, target: ExportTarget) -> bytes | None:
    """Return an object that defines `symbol`, which a C kernel calls, unless libmvec does."""
    from ortlab.compiler.targets.cpu import vector_abi

    name, cpu = vector_abi.get_scalar_name(symbol), target.get_cpu_target()
    has_libmvec = target.architecture == "x86_64" and not target.find_compiler("c").is_zig
    if not name or (has_libmvec and name.removesuffix("f") in _LIBMVEC_FUNCTIONS):
        return None
    return get_or_build((symbol, cpu), partial(vector_abi.compile_vector_function, symbol, cpu))[1]
