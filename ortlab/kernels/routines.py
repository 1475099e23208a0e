"""The routines that compiled Python kernels share, such as the matrix product's."""

from functools import cache

from ortlab.binding import get_symbol_address
from ortlab.compiler.subroutine import SUBROUTINE_PREFIX, get_translated_modules
from ortlab.compiler.targets.base import ROUTINE_PREFIX, LoadedObject, Target
from ortlab.kernels.cache import get_or_build

_loaded_routines: list[LoadedObject] = []  # Kernels refer to their code by address.


def resolve_imports(target: Target, object_code: bytes) -> dict[str, int]:
    """The addresses of the routines and runtime functions that `object_code` imports."""
    names = target.get_undefined_symbols(object_code)
    if any("numba" in name or "Py" in name for name in names):
        from ortlab.compiler.frontend.python.program import initialize_numba

        initialize_numba()  # Registers those symbols with LLVM.
    addresses = {
        name: load_routine(target, name)
        if name.startswith(ROUTINE_PREFIX)
        else get_symbol_address(name)
        for name in names
    }
    return {name: address for name, address in addresses.items() if address}


def build_routine(target: Target, symbol: str) -> bytes:
    """Return an object that defines `symbol`, from the build cache if that has it."""

    def compile_object() -> bytes:
        if not symbol.startswith(SUBROUTINE_PREFIX):
            return target.compile_routine(symbol)
        modules = get_translated_modules(symbol)
        return target.compile_modules(modules, entry=symbol, exact=False).object_code

    return get_or_build((symbol, target), compile_object)[1]


@cache
def load_routine(target: Target, symbol: str) -> int:
    """The address of a routine, which is compiled if the build cache lacks it."""
    code = build_routine(target, symbol)
    _loaded_routines.append(
        loaded := target.load_object(code, symbol, resolve_imports(target, code))
    )
    return loaded.address
