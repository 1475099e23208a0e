"""The vector math functions that C compilers call, as glibc's libmvec names them."""

import re
from dataclasses import replace

from ortlab.compiler.targets.cpu import vector_math
from ortlab.compiler.targets.cpu.target import CpuTarget

# The instruction set, lane count, a "v" for each parameter, and the libm name.
_SYMBOL = re.compile(r"_ZGV([bcden])N(\d+)(v+)_(\w+)")
_LLVM_CPUS = {"b": "x86-64", "c": "sandybridge", "d": "x86-64-v3", "e": "x86-64-v4", "n": "generic"}


def get_scalar_name(symbol: str) -> str | None:
    """Return the libm function that `symbol` is a vector variant of, if it is one."""
    match = _SYMBOL.fullmatch(symbol)
    return match[4] if match else None


def compile_vector_function(symbol: str, target: CpuTarget) -> bytes:
    """Return an object that defines `symbol`, for the instruction set that `symbol` names."""
    match = _SYMBOL.fullmatch(symbol)
    assert match
    instruction_set, lane_count, arity, libm_name = match[1], int(match[2]), len(match[3]), match[4]
    is_single = libm_name.endswith("f") and libm_name != "erf"
    name, scalar = (libm_name[:-1], "float") if is_single else (libm_name, "double")
    vector = f"<{lane_count} x {scalar}>"
    parameters = ", ".join(f"{vector} %x{index}" for index in range(arity))
    if name in vector_math.FUNCTIONS:
        vector_type = vector_math.VectorType(32 if is_single else 64, lane_count)
        callee = f"{vector} @{vector_math.get_symbol(name, vector_type)}({parameters})"
        declaration, body = callee, [f"%y{lane_count} = call {callee}"]
    else:
        declaration = f"{scalar} @{libm_name}({', '.join([scalar] * arity)})"
        body = [f"%y0 = freeze {vector} poison"]
        for lane in range(lane_count):
            arguments = ", ".join(f"{scalar} %x{index}.{lane}" for index in range(arity))
            body += [
                *(
                    f"%x{i}.{lane} = extractelement {vector} %x{i}, i32 {lane}"
                    for i in range(arity)
                ),
                f"%r{lane} = call {scalar} @{libm_name}({arguments})",
                f"%y{lane + 1} = insertelement {vector} %y{lane}, {scalar} %r{lane}, i32 {lane}",
            ]
    convention = "aarch64_vector_pcs" if instruction_set == "n" else ""
    lines = [
        f"declare {declaration}",
        f"define {convention} {vector} @{symbol}({parameters}) {{",
        *body,
        f"ret {vector} %y{lane_count}\n}}",
    ]
    target = replace(target, cpu=_LLVM_CPUS[instruction_set], features="")
    return target.compile_modules(["\n".join(lines)], entry=symbol, exact=True).object_code
