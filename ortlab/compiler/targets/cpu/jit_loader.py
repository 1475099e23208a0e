"""Maps object code into this process."""

import weakref
from collections.abc import Mapping

import llvmlite.binding as llvm

from ortlab.compiler.targets.base import LoadedObject
from ortlab.compiler.targets.cpu.machine import get_machine
from ortlab.compiler.targets.elf import ObjectFile
from ortlab.errors import CompileError


def load_object(object_code: bytes, entry: str, symbols: Mapping[str, int]) -> LoadedObject:
    undefined = ObjectFile(object_code).undefined_symbols
    addresses = {name: symbols.get(name) or llvm.address_of_symbol(name) for name in undefined}
    target_machine = get_machine().create_target_machine()
    jit = llvm.create_lljit_compiler(target_machine, use_jit_link=True, suppress_errors=True)
    linker = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for name, address in addresses.items():
        if address:
            linker.import_symbol(name, address)
    try:
        library = linker.export_symbol(entry).link(jit, "kernel")
    except RuntimeError as error:
        missing = [name for name, address in addresses.items() if not address]
        cause = f"nothing defines {', '.join(missing)}" if missing else error
        raise CompileError(f"The kernel cannot be loaded: {cause}") from None
    loaded = LoadedObject(library[entry])
    # At interpreter exit, a worker thread may still be executing the code.
    weakref.finalize(loaded, _unload_library, jit, library).atexit = False
    return loaded


def _unload_library(jit: llvm.LLJIT, library: llvm.ResourceTracker) -> None:
    # The order matters, and the garbage collector does not guarantee one.
    library.close()
    jit.close()
