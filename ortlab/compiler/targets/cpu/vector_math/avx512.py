"""AVX-512's range reduction and scaling instructions, which need no special-case branch."""

from llvmlite import ir

from ortlab.compiler.targets.cpu.vector_math.vector_builder import VectorType, VectorValue

_INT32 = ir.IntType(32)
_ROUND_TO_NEAREST, _CURRENT_ROUNDING_MODE = _INT32(8), _INT32(4)


def is_supported(vector_type: VectorType) -> bool:
    return vector_type.has_avx512 and vector_type.lanes * vector_type.width >= 256


def subtract_nearest_integer(x: VectorValue) -> VectorValue:
    """Emit `x - rint(x)`, which is 0 for an infinity."""
    return _call_per_register("reduce", [x], [_ROUND_TO_NEAREST])


def scale_by_exp2(x: VectorValue, exponent: VectorValue) -> VectorValue:
    """Emit `x * 2 ** floor(exponent)`, rounded once."""
    return _call_per_register("scalef", [x, exponent], [])


def _call_per_register(
    name: str, operands: list[VectorValue], immediates: list[ir.Value]
) -> VectorValue:
    builder, vector_type = operands[0].builder, operands[0].type
    bits = min(512, vector_type.lanes * vector_type.width)
    lanes = bits // vector_type.width
    symbol = f"llvm.x86.avx512.mask.{name}.{'ps' if vector_type.width == 32 else 'pd'}.{bits}"

    def extract_lanes(first: ir.Value, second: ir.Value, start: int, count: int) -> ir.Value:
        indices = ir.VectorType(_INT32, count)(list(range(start, start + count)))
        return builder.shuffle_vector(first, second, indices)

    results = []
    for start in range(0, vector_type.lanes, lanes):
        parts = [extract_lanes(x.value, x.value, start, lanes) for x in operands]
        arguments = [*parts, *immediates, parts[0], ir.IntType(max(lanes, 8))(-1)]
        arguments += [_CURRENT_ROUNDING_MODE] * (bits == 512)
        signature = ir.FunctionType(parts[0].type, [argument.type for argument in arguments])
        callee = builder.module.declare_intrinsic(symbol, fnty=signature)
        results.append(builder.call(callee, arguments))
    while len(results) > 1:
        pairs = zip(results[::2], results[1::2], strict=True)
        results = [extract_lanes(low, high, 0, 2 * low.type.count) for low, high in pairs]
    return operands[0].wrap_value(results[0])
