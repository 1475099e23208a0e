"""The C and assembly declarations of a library that depend on the target."""

from pathlib import Path

from ortlab.binding.c_initializers import format_string
from ortlab.export.export_target import ExportTarget

# They jump to the address in a variable, and preserve every argument register.
_INDIRECT_JUMPS = {
    "x86_64": "jmp *{0}(%rip)",
    "aarch64": "adrp x16, {0}\nldr x16, [x16, :lo12:{0}]\nbr x16",
}


def format_includes(target: ExportTarget) -> list[str]:
    return ['#include "library.h"', *["#include <sys/auxv.h>"] * (target.architecture == "aarch64")]


def format_constructor_bounds(target: ExportTarget, section: str) -> list[str]:
    """Declare `__start_{section}` and `__stop_{section}`, the bounds of an array of functions."""
    # The no-op entry makes the section exist.
    lines = [f"static void {section}_noop(void) {{}}"]
    if target.is_windows:
        for bound, suffix in ("start", "a"), ("stop", "z"):
            lines.append(f'__attribute__((section("{section}${suffix}")))')
            lines.append(f"ortlab_constructor __{bound}_{section}[] = {{{section}_noop}};")
        return lines
    return [
        *lines,
        f'__attribute__((used, section("{section}")))',
        f"static ortlab_constructor {section}_first = {section}_noop;",
        '__attribute__((visibility("hidden")))',
        f"extern ortlab_constructor __start_{section}[], __stop_{section}[];",
    ]


def format_embedded_file(target: ExportTarget, symbol: str, path: Path, offset: int) -> str:
    """Define `symbol` at `offset` bytes into a read-only copy of the file `path`."""
    directives = f".set {symbol}, . + {offset}\n.incbin {format_string(bytes(path))}"
    section = '.rdata,"dr"' if target.is_windows else ".rodata"
    return _format_assembly(target, section, symbol, f".balign 64\n{directives}")


def format_jump_stub(target: ExportTarget, symbol: str, variable: str) -> str:
    """Define the function `symbol`, which continues at the address in `variable`."""
    jump = _INDIRECT_JUMPS[target.architecture].format(variable)
    return _format_assembly(target, ".text", symbol, f".balign 16\n{symbol}:\n{jump}")


def _format_assembly(target: ExportTarget, section: str, symbol: str, body: str) -> str:
    visibility = "" if target.is_windows else f".hidden {symbol}\n"
    assembly = f".pushsection {section}\n.globl {symbol}\n{visibility}{body}\n.popsection"
    return f"__asm__({format_string(assembly)});"
