"""Arithmetic on LLVM values with Python's operators, for any float width and lane count."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

_REGISTER_BITS = 256
_Operator = Callable[["VectorValue", "VectorValue | float"], "VectorValue"]


@dataclass(frozen=True)
class VectorType:
    """The float width and lane count of a generated function. With one lane, values are scalars."""

    width: int
    lanes: int
    has_fma: bool = False
    has_avx512: bool = False

    @property
    def mantissa_bits(self) -> int:
        return 23 if self.width == 32 else 52

    @property
    def bias(self) -> int:
        return 127 if self.width == 32 else 1023

    @property
    def rounding_bias(self) -> float:
        """Adding this constant rounds a float to an integer, which is then in the low bits."""
        return 1.5 * 2.0**self.mantissa_bits

    @property
    def suffix(self) -> str:
        """The type suffix of LLVM intrinsic names."""
        return f"f{self.width}" if self.lanes == 1 else f"v{self.lanes}f{self.width}"

    @property
    def float_type(self) -> ir.Type:
        return self._vectorize_type(ir.FloatType() if self.width == 32 else ir.DoubleType())

    @property
    def integer_type(self) -> ir.Type:
        return self._vectorize_type(ir.IntType(self.width))

    def _vectorize_type(self, element: ir.Type) -> ir.Type:
        return element if self.lanes == 1 else ir.VectorType(element, self.lanes)

    def encode_float(self, number: float) -> int:
        """Return the bit pattern of the float nearest to `number`."""
        return int.from_bytes(struct.pack(">f" if self.width == 32 else ">d", number))


class _Splat(ir.Value):
    """A constant with one value in every lane. llvmlite prints each lane, which is slow."""

    def __init__(self, llvm_type: ir.VectorType, number: float) -> None:
        self.type, self._element = llvm_type, llvm_type.element(number)

    def get_reference(self) -> str:
        return f"splat ({self._element})"


def _make_operator(float_opcode: str, integer_opcode: str, reflected: bool = False) -> _Operator:
    def apply_operator(self: VectorValue, other: VectorValue | float) -> VectorValue:
        operands = [self.value, self.coerce_operand(other).value]
        emit = getattr(self.builder, float_opcode if self.is_float else integer_opcode)
        return self.wrap_value(emit(*(operands[::-1] if reflected else operands)))

    return apply_operator


def _make_comparison(symbol: str) -> _Operator:
    def apply_operator(self: VectorValue, other: VectorValue | float) -> VectorValue:
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.wrap_value(emit(symbol, self.value, self.coerce_operand(other).value))

    return apply_operator


@dataclass(frozen=True, eq=False)
class VectorValue:
    """Floats, integers of the same width, or booleans. A comparison with NaN is false."""

    builder: ir.IRBuilder
    type: VectorType
    value: ir.Value

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__ = _make_operator("fsub", "sub")
    __rsub__ = _make_operator("fsub", "sub", reflected=True)
    __truediv__ = _make_operator("fdiv", "")
    __and__ = _make_operator("", "and_")
    __or__ = _make_operator("", "or_")
    __xor__ = _make_operator("", "xor")
    __lshift__ = _make_operator("", "shl")
    __rshift__ = _make_operator("", "lshr")
    __lt__ = _make_comparison("<")
    __gt__ = _make_comparison(">")
    __ge__ = _make_comparison(">=")
    is_equal = _make_comparison("==")

    def __invert__(self) -> VectorValue:
        return self ^ -1

    def __neg__(self) -> VectorValue:
        return self.wrap_value(self.builder.fneg(self.value))

    def __abs__(self) -> VectorValue:
        return self.call_intrinsic("fabs")

    @property
    def is_float(self) -> bool:
        return self.value.type == self.type.float_type

    @property
    def bits(self) -> VectorValue:
        return self.wrap_value(self.builder.bitcast(self.value, self.type.integer_type))

    @property
    def as_float(self) -> VectorValue:
        """The integer lanes, reinterpreted as floats."""
        return self.wrap_value(self.builder.bitcast(self.value, self.type.float_type))

    def wrap_value(self, value: ir.Value) -> VectorValue:
        return VectorValue(self.builder, self.type, value)

    def coerce_operand(self, other: VectorValue | float) -> VectorValue:
        """Return `other`, converting a Python number to a constant of this value's type."""
        if isinstance(other, VectorValue):
            return other
        llvm_type = self.value.type
        constant = llvm_type(other) if self.type.lanes == 1 else _Splat(llvm_type, other)
        return self.wrap_value(constant)

    def call_intrinsic(self, name: str, *others: VectorValue | float) -> VectorValue:
        operands = [self.value, *(self.coerce_operand(other).value for other in others)]
        suffix = self.type.suffix if self.is_float else self.type.suffix.replace("f", "i")
        signature = ir.FunctionType(self.value.type, [self.value.type] * len(operands))
        callee = self.builder.module.declare_intrinsic(f"llvm.{name}.{suffix}", fnty=signature)
        return self.wrap_value(self.builder.call(callee, operands))

    def multiply_add(self, factor: VectorValue | float, term: VectorValue | float) -> VectorValue:
        """Emit `self * factor + term`, as an FMA if the CPU has one."""
        has_fma = self.type.has_fma
        return self.call_intrinsic("fma", factor, term) if has_fma else self * factor + term

    def evaluate_polynomial(self, coefficients: Sequence[float]) -> VectorValue:
        """Emit Horner's rule for `coefficients`, which are in ascending order of degree."""
        *rest, last = coefficients
        return functools.reduce(self.multiply_add, reversed(rest), self.coerce_operand(last))

    def replace_where(self, condition: VectorValue, other: VectorValue | float) -> VectorValue:
        """Select `other` in the lanes where `condition` is true, and `self` elsewhere."""
        other = self.coerce_operand(other)
        return self.wrap_value(self.builder.select(condition.value, other.value, self.value))

    def clamp_range(self, low: float, high: float) -> VectorValue:
        """Clamp to [low, high], propagating NaN."""
        capped = self.replace_where(self > high, high)
        return capped.replace_where(capped < low, low)

    def has_magnitude_above(self, limit: float) -> Branch:
        """Test for NaN or a magnitude above `limit`, as integers to keep the FMA ports free."""
        magnitude = self.bits & (1 << self.type.width - 1) - 1
        return magnitude.has_lane_above(self.type.encode_float(limit))

    def has_lane_above(self, limit: int) -> Branch:
        builder, vector_type = self.builder, self.type
        if vector_type.lanes * vector_type.width > _REGISTER_BITS:
            # Otherwise LLVM concatenates the masks of all the registers, which is slower.
            half = replace(vector_type, lanes=vector_type.lanes // 2)
            index_type = ir.VectorType(ir.IntType(32), half.lanes)
            indices = range(half.lanes), range(half.lanes, vector_type.lanes)
            masks = [index_type(list(lanes)) for lanes in indices]
            parts = (builder.shuffle_vector(self.value, self.value, mask) for mask in masks)
            low, high = (VectorValue(builder, half, part) for part in parts)
            return low.call_intrinsic("smax", high).has_lane_above(limit)
        mask = builder.bitcast((self > limit).value, ir.IntType(vector_type.lanes))
        return Branch(builder, builder.icmp_unsigned("!=", mask, mask.type(0)))


@dataclass(frozen=True)
class Branch:
    """An unlikely branch, taken if any lane has a special case."""

    builder: ir.IRBuilder
    condition: ir.Value

    def merge_paths(self, fast: VectorValue, emit_slow: Callable[[], VectorValue]) -> VectorValue:
        """Run the slow path if `condition`. It must equal `fast` in ordinary lanes."""
        builder, fast_block = self.builder, self.builder.block
        with builder.if_then(self.condition, likely=False):
            result, slow_block = emit_slow(), builder.block
        merged = builder.phi(fast.value.type)
        merged.add_incoming(fast.value, fast_block)
        merged.add_incoming(result.value, slow_block)
        return fast.wrap_value(merged)
