"""Replaces calls to libm with the functions of `vector_math`, in three steps.

During simplification the calls keep their libm names, so that LLVM folds and hoists them. For the
vectorizer they become opaque functions with vector variants. The variants that it selects are then
generated and inlined, so that their special cases can stay behind branches.
"""

import itertools
import re

from ortlab.compiler.targets.cpu import text_ir, vector_math
from ortlab.compiler.targets.cpu.machine import Machine
from ortlab.compiler.targets.cpu.text_ir import Function, Instruction, InstructionList, Loop
from ortlab.compiler.targets.cpu.vector_math import VectorType, get_arity, get_symbol

_FLOAT_WIDTHS = {"float": 32, "double": 64}
_LANE_COUNTS = (2, 4, 8, 16)
_PURE = "nounwind willreturn speculatable memory(none)"
_NAMES = "|".join(vector_math.FUNCTIONS)
_ATTRIBUTE = r"\w+(?:\([\w ]*\))? "
_LIBRARY_CALL = (
    rf"call (?:{_ATTRIBUTE})*?(float|double) @(?:llvm\.|opaque\.)?({_NAMES})(?:f|\.f32|\.f64)?"
    rf"\(((?:(?:{_ATTRIBUTE})+{text_ir.VALUE}(?:, )?)+)\)"
)
_VECTOR_MATH_CALLEE = r"@ortlab\.(\w+)\.(?:v(\d+))?f(32|64)\("


def _format_declaration(symbol: str, llvm_type: str, name: str, attributes: str = "") -> str:
    parameters = ", ".join([llvm_type] * get_arity(name))
    return f"declare {llvm_type} @{symbol}({parameters}) {attributes}\n"


def _declare_variant(name: str, vector_type: VectorType, attributes: str = "") -> str:
    symbol = get_symbol(name, vector_type)
    return _format_declaration(symbol, str(vector_type.float_type), name, attributes)


def generate_prelude() -> str:
    """Return the module that the others are linked into, so that its declarations take effect.

    Unlike numba's, they are `memory(none)`, which lets LLVM hoist the calls.
    """
    text = ""
    for llvm_type, suffix in (("float", "f"), ("double", "")):
        for name in vector_math.FUNCTIONS:
            attributes = _PURE + " nobuiltin" * (name == "pow")
            text += _format_declaration(name + suffix, llvm_type, name, attributes)
        text += f"""define {llvm_type} @sqrt{suffix}({llvm_type} %x) {{
          %root = call {llvm_type} @llvm.sqrt({llvm_type} %x)
          ret {llvm_type} %root
        }}\n"""
        opaque_pow = f"opaque.pow.f{_FLOAT_WIDTHS[llvm_type]}"
        text += _format_declaration(opaque_pow, llvm_type, "pow", _PURE)
    return text


def find_math_calls(loop: Loop) -> list[str]:
    """Return the name of the function of each math call in `loop`."""
    return [groups[1] for _, _, groups in text_ir.find_matches(loop.blocks, _LIBRARY_CALL)]


def set_interleave_count(loop: Loop) -> None:
    """Interleave a loop that has math calls, to hide the latency of their polynomials."""
    names = find_math_calls(loop)
    # A long loop body has enough instruction-level parallelism, and interleaving compiles slowly.
    cost = len(names) + 2 * names.count("pow")
    if cost:
        loop.set_metadata({"interleave.count": f"i32 {4 if cost <= 2 else 2 if cost <= 6 else 1}"})


def declare_vector_variants(module: str) -> str:
    """Redirect libm calls to `vector_math`, and declare their variants for the vectorizer."""
    used_functions: dict[tuple[str, int], None] = {}

    def redirect_call(call: re.Match[str]) -> str:
        llvm_type, name, arguments = call.group(1, 2, 3)
        width = _FLOAT_WIDTHS[llvm_type]
        used_functions[name, width] = None
        scalar, arity = get_symbol(name, VectorType(width, 1)), get_arity(name)
        variants = ",".join(
            f"_ZGV_LLVM_N{n}{'v' * arity}_{scalar}({get_symbol(name, VectorType(width, n))})"
            for n in _LANE_COUNTS
        )
        return f'call {llvm_type} @{scalar}({arguments}) "vector-function-abi-variant"="{variants}"'

    pattern = _LIBRARY_CALL + r"(?: #\d+)?"
    module = text_ir.substitute_outside_strings(pattern, redirect_call, module)
    used = []
    for (name, width), lanes in itertools.product(used_functions, (1, *_LANE_COUNTS)):
        vector_type = VectorType(width, lanes)
        module += _declare_variant(name, vector_type, _PURE)
        used.append(f"ptr @{get_symbol(name, vector_type)}")
    array = f"[{len(used)} x ptr] [{', '.join(used)}]"
    return f"{module}@llvm.compiler.used = appending global {array}\n" if used else module


def merge_interleaved_calls(function: Function) -> None:
    """Merge adjacent calls into one wider call, with one special-case branch for all lanes."""
    for block in function.blocks.values():
        instructions: list[Instruction] = []
        for callee, group in itertools.groupby(block.instructions, _match_vector_call):
            calls = list(group)
            results = {call.result for call in calls}
            is_independent = all(results.isdisjoint(call.operands) for call in calls)
            if callee and len(calls) in (2, 4) and is_independent:
                name, lanes, width = callee
                calls = _merge_calls(function, calls, name, VectorType(int(width), int(lanes)))
            instructions += calls
        block.instructions = instructions


def _match_vector_call(instruction: Instruction) -> tuple[str, ...]:
    return instruction.match_pattern(rf"call <[^>]*> {_VECTOR_MATH_CALLEE}")


def _merge_calls(
    function: Function, calls: list[Instruction], name: str, vector_type: VectorType
) -> list[Instruction]:
    wide_type = VectorType(vector_type.width, vector_type.lanes * len(calls))
    narrow, wide = str(vector_type.float_type), str(wide_type.float_type)
    offsets = range(0, wide_type.lanes, vector_type.lanes)
    # An argument is a local, or a constant that runs up to the next argument or the call's end.
    argument = rf"{narrow} ({text_ir.LOCAL}|<[^>]*>|splat \([^)]*\)|\w+)"
    rows = [re.findall(argument, call.text.partition("(")[2]) for call in calls]
    code, arguments = InstructionList(function), []
    for column in zip(*rows, strict=True):
        value = "poison"
        for operand, offset in zip(column, offsets, strict=True):
            value = code.emit(
                f"call {wide} @llvm.vector.insert({wide} {value}, {narrow} {operand}, i64 {offset})"
            )
        arguments.append(f"{wide} {value}")
    result = code.emit(f"call {wide} @{get_symbol(name, wide_type)}({', '.join(arguments)})")
    for instruction, offset in zip(calls, offsets, strict=True):
        instruction.text = f"call {narrow} @llvm.vector.extract({wide} {result}, i64 {offset})"
    return [*code, *calls]


def define_vector_variants(module: str, machine: Machine) -> list[str]:
    """Return `module`, followed by the modules that define the variants that it calls."""
    module = re.sub(r"(?m)^(@llvm\.compiler\.used |declare .*@ortlab\.).*", "", module)
    module = re.sub(r'"vector-function-abi-variant"="[^"]*"', "nounwind", module)
    definitions = []
    for name, lanes, width in dict.fromkeys(re.findall(rf"\n  .*{_VECTOR_MATH_CALLEE}", module)):
        vector_type = VectorType(int(width), int(lanes or 1), machine.has_fma, machine.has_avx512)
        module += _declare_variant(name, vector_type)
        definitions.append(vector_math.generate_definition(name, vector_type))
    return [module, *definitions]
