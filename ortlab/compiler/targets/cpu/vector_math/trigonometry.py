"""sin and cos. Both reduce to the sine of an angle in [-pi/2, pi/2]."""

import math
from dataclasses import replace

from llvmlite import ir

from ortlab.compiler.targets.cpu.vector_math.constants import PI, get_coefficients, split_constant
from ortlab.compiler.targets.cpu.vector_math.exponential import evaluate_odd_series
from ortlab.compiler.targets.cpu.vector_math.vector_builder import VectorType, VectorValue

_WINDOW_BITS = 192  # Bits of 1/pi that one float64 is multiplied by.
_TABLE_BITS = 1216  # Bits of 1/pi after the point that the largest float64 reaches.
_WORD, _WIDE = ir.IntType(64), ir.IntType(_WINDOW_BITS)


def sin(x: VectorValue) -> VectorValue:
    return _emit_sine(x, 0.0)


def cos(x: VectorValue) -> VectorValue:
    return _emit_sine(x, 0.5)


def _emit_sine(x: VectorValue, phase: float) -> VectorValue:
    """sin(x + phase pi)."""
    # Up to 2^limit_exponent, Cody-Waite reduction by multiples of pi is exact.
    if x.type.has_fma:
        limit_exponent = 17 if x.type.width == 32 else 32
        parts = split_constant(PI, 3, x.type.mantissa_bits + 1)
    else:
        limit_exponent = 10 if x.type.width == 32 else 20
        parts = split_constant(PI, 4, x.type.mantissa_bits + 1 - limit_exponent)
    if phase:
        shifted = x.multiply_add(float(1 / PI), phase) + x.type.rounding_bias
        turns = shifted - x.type.rounding_bias - phase
    else:
        shifted = x.multiply_add(float(1 / PI), x.type.rounding_bias)
        turns = shifted - x.type.rounding_bias
    r = x
    for part in parts:
        r = turns.multiply_add(-part, r)
    r = (r.bits ^ (shifted.bits << x.type.width - 1)).as_float
    limit = 2.0**limit_exponent
    is_large = x.has_magnitude_above(limit)
    r = is_large.merge_paths(r, lambda: r.replace_where(abs(x) > limit, _reduce_lanes(x, phase)))
    return evaluate_odd_series(r, get_coefficients("sin", x.type)).clamp_range(-1.0, 1.0)


def _reduce_lanes(x: VectorValue, phase: float) -> VectorValue:
    builder, reducer = x.builder, _define_reducer(x.builder.module, replace(x.type, lanes=1))
    with builder.goto_entry_block():
        values = builder.alloca(x.value.type)
    builder.store(x.value, values)
    pointer = builder.bitcast(values, reducer.args[0].type)
    builder.call(reducer, [pointer, _WORD(x.type.lanes), _WIDE(int(phase * 2**_WINDOW_BITS) >> 1)])
    return x.wrap_value(builder.load(values))


def _define_reducer(module: ir.Module, vector_type: VectorType) -> ir.Function:
    """Define an in-place `_reduce_large_angle` over an array, shared by all vector widths."""
    llvm_type = ir.FunctionType(ir.VoidType(), [vector_type.float_type.as_pointer(), _WORD, _WIDE])
    function = ir.Function(module, llvm_type, f"reduce_angles.{vector_type.suffix}")
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    function.attributes.add("cold")
    values, count, phase = function.args
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    builder.branch(loop)

    builder.position_at_end(loop)
    index = builder.phi(_WORD)
    address = builder.gep(values, [index])
    angle = builder.fpext(builder.load(address), ir.DoubleType())
    x = VectorValue(builder, replace(vector_type, width=64), angle)
    reduced = _reduce_large_angle(x, x.wrap_value(phase))
    builder.store(builder.fptrunc(reduced.value, vector_type.float_type), address)
    next_index = builder.add(index, _WORD(1))
    index.add_incoming(_WORD(0), entry)
    index.add_incoming(next_index, loop)
    builder.cbranch(builder.icmp_unsigned("<", next_index, count), loop, done)
    ir.IRBuilder(done).ret_void()
    return function


def _reduce_large_angle(x: VectorValue, phase: VectorValue) -> VectorValue:
    """Payne-Hanek reduction: the small angle whose sine is that of x + phase pi, for |x| >= 1.

    Only a window of 1/pi matters: higher bits add multiples of 2 pi, and lower bits are negligible.
    """
    builder = x.builder
    magnitude = abs(x).replace_where(abs(x) < 1.0, 1.0).bits  # This runs on all lanes.
    exponent = (magnitude >> 52) - (1023 + 52)
    position = (_TABLE_BITS - _WINDOW_BITS + 1) - exponent + 7
    mantissa = ((magnitude & (1 << 52) - 1) | 1 << 52) << (7 - (position & 7))
    window = x.wrap_value(_load_inverse_pi_window(builder, (position >> 3).value))

    # Like `phase`, in units of pi, with the point after the first bit.
    turns = window * x.wrap_value(builder.zext(mantissa.value, _WIDE))
    turns = turns.replace_where(x < 0.0, 0 - turns) + phase
    offset = turns << 1
    distance = offset.replace_where(offset < 0, 0 - offset)
    radians = (distance >> 64) * int(PI * 2**62)
    high, low = (
        x.wrap_value(builder.uitofp(builder.trunc((radians >> shift).value, _WORD), x.value.type))
        for shift in (128, 64)
    )
    r = high * 2.0**-62 + low * 2.0**-126
    return r.replace_where(turns < 0, -r).replace_where(~(abs(x) < math.inf), math.nan)


def _load_inverse_pi_window(builder: ir.IRBuilder, byte: ir.Value) -> ir.Value:
    data = bytearray(int(2**_TABLE_BITS / PI).to_bytes((_TABLE_BITS + _WINDOW_BITS) // 8, "little"))
    llvm_type = ir.ArrayType(ir.IntType(8), len(data))
    table = ir.GlobalVariable(builder.module, llvm_type, "inverse_pi")
    table.linkage, table.global_constant, table.unnamed_addr = "internal", True, True
    table.initializer = llvm_type(data)
    start = builder.gep(table, [byte.type(0), byte])
    return builder.load(builder.bitcast(start, _WIDE.as_pointer()), align=1)
