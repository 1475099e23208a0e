"""Simplifies `pow` with a constant operand, instead of LLVM's inaccurate simplification."""

import re

from ortlab.compiler.targets.cpu import text_ir
from ortlab.compiler.targets.cpu.text_ir import Function, Instruction, InstructionList, find_matches

_INTRINSIC_PREFIX = r'(@"?)llvm(?=\.pow\.f\d)'
_CALL = r"call (float|double) @(?:opaque\.)?pow(?:f|\.f\d+)?\(\w+ {}, \w+ {}\)"


def make_pow_opaque(module: str) -> str:
    """Rename `llvm.pow`: LLVM turns pow(8, x) into exp2(3 x), with hundreds of ULP of error."""
    return text_ir.substitute_outside_strings(_INTRINSIC_PREFIX, lambda m: f"{m[1]}opaque", module)


def expand_constant_powers(function: Function) -> None:
    """Replace powers with small constant exponents by arithmetic that is within 4 ULP."""
    for block, call, groups in find_matches(function.blocks.values(), _CALL):
        if code := _emit_power(function, *groups):
            block.replace(call, code)


def _emit_power(function: Function, llvm_type: str, x: str, exponent: str) -> list[Instruction]:
    code = InstructionList(function)

    def emit_intrinsic(name: str, operand: str) -> str:
        return code.emit(f"call {llvm_type} @llvm.{name}({llvm_type} {operand})")

    def emit_product(left: str, right: str) -> str:
        return code.emit(f"fmul {llvm_type} {left}, {right}")

    def emit_reciprocal(operand: str) -> str:
        return code.emit(f"fdiv {llvm_type} 1.0, {operand}")

    def emit_root() -> str:  # Unlike sqrt, pow is positive at -0 and at -inf.
        is_minus_infinity = code.emit(f"fcmp oeq {llvm_type} {x}, 0xFFF0000000000000")
        root = emit_intrinsic("sqrt", x)
        return emit_intrinsic("fabs", code.emit_select(is_minus_infinity, llvm_type, x, root))

    match _parse_constant(exponent):
        case 1:
            emit_product(x, "1.0")
        case 2:
            emit_product(x, x)
        case 3:
            emit_product(emit_product(x, x), x)
        case 4:
            emit_product(square := emit_product(x, x), square)
        case -1:
            emit_reciprocal(x)
        case -2:
            emit_product(reciprocal := emit_reciprocal(x), reciprocal)
        case 0.5:
            emit_root()
        case -0.5:
            emit_reciprocal(emit_root())
        case 1.5:
            emit_product(emit_root(), emit_intrinsic("fabs", x))
        case _ if _parse_constant(x) == 2:
            emit_intrinsic("exp2", exponent)
    return code


def _parse_constant(value: str) -> float | None:
    """Parse a decimal constant. LLVM prints one in decimal if a few digits represent it exactly."""
    return float(value) if re.fullmatch(r"-?\d\.\d+e[-+]\d+", value) else None
