"""Integer sums of products: their terms, and x86 vector code for them. Every result is exact."""

from collections.abc import Iterable, Mapping

from ortlab.compiler.targets.cpu.text_ir import Instruction, InstructionList

Definitions = Mapping[str, Instruction]

BINARY = r"(add|sub|mul|and|xor|lshr|ashr|shl) (?:nuw |nsw |exact )*i(\d+) {}, {}"
CAST = r"(zext|sext|trunc) (?:nneg |nuw |nsw )*i(\d+) {} to i(\d+)"
# Intrinsic names, by the number of i32 lanes.
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def match_definition(definitions: Definitions, value: str, pattern: str) -> tuple[str, ...]:
    return definitions[value].match_pattern(pattern) if value in definitions else ()


def find_terms(definitions: Definitions, value: str, limit: int = 256) -> list[str]:
    """Return the leaves of the tree of additions that computes `value`, expanding `limit` nodes."""
    terms, worklist = [], [value]
    while worklist:
        match = match_definition(definitions, value := worklist.pop(), BINARY)
        if match and match[0] == "add" and (limit := limit - 1) >= 0:
            worklist += match[2:]
        else:
            terms.append(value)
    return terms


def emit_shuffle(code: InstructionList, llvm_type: str, vector: str, indices: Iterable[int]) -> str:
    items = [f"i32 {index}" for index in indices]
    mask = f"<{len(items)} x i32> <{', '.join(items)}>"
    return code.emit(f"shufflevector {llvm_type} {vector}, {llvm_type} poison, {mask}")


def emit_word_dot(code: InstructionList, lanes: int, total: str, left: str, right: str) -> str:
    """Add 2 adjacent products of i16 vectors to each i32 lane of `total`."""
    words, halves = f"<{lanes} x i32>", f"<{2 * lanes} x i16>"
    sums = code.emit(f"call {words} @llvm.x86.{_PMADDWD[lanes]}({halves} {left}, {halves} {right})")
    return code.emit(f"add {words} {total}, {sums}")


def emit_byte_dot(code: InstructionList, lanes: int, total: str, unsigned: str, signed: str) -> str:
    """Add 4 adjacent products of i8 vectors to each i32 lane of `total`. Requires VNNI."""
    words, data = f"<{lanes} x i32>", f"<{4 * lanes} x i8>"
    arguments = f"{words} {total}, {data} {unsigned}, {data} {signed}"
    return code.emit(f"call {words} @llvm.x86.avx512.vpdpbusd.{32 * lanes}({arguments})")


def emit_7_bit_dot(
    code: InstructionList, lanes: int, total: str, unsigned: str, signed: str
) -> str:
    """Like `emit_byte_dot`, but requires SSSE3, and `unsigned` below 128 to avoid saturation."""
    halves, data = f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    arguments = f"{data} {unsigned}, {data} {signed}"
    sums = code.emit(f"call {halves} @llvm.x86.{_PMADDUBSW[lanes]}({arguments})")
    return emit_word_dot(code, lanes, total, sums, "splat (i16 1)")
