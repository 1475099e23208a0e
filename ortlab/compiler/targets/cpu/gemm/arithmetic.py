"""The operand formats and the multiply-add instruction, for each product type and CPU.

The microkernel multiplies words. A word has the size of a result element, and holds `group_size`
consecutive elements of the inner dimension.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from ortlab.compiler.targets.cpu.gemm.builder import (
    DOUBLE,
    FLOAT,
    INT8,
    INT16,
    INT32,
    Builder,
    Scalar,
    get_byte_size,
    get_suffix,
)
from ortlab.compiler.targets.matmul import ProductType

ELEMENT_TYPES = {"float32": FLOAT, "float64": DOUBLE, "int8": INT8, "uint8": INT8, "int32": INT32}
TILE_ROWS = 6
BLOCK_WORDS = 256  # Of the inner dimension. `TILE_ROWS` rows of `a` stay in the L1 cache.


@dataclass(frozen=True)
class InstructionSet:
    vector_bytes: int
    register_count: int
    is_x86: bool
    has_byte_dot: bool = False
    has_bfloat16_dot: bool = False


class Arithmetic:
    """float32 and float64. With `exact`, a product is rounded before it is added."""

    group_size = 1
    step_count = 1  # Multiply-adds for each word of `b`. Each takes its own word of `a`.
    converts_operands = False
    row_sum_factor = 0  # The sum of a row of `a`, times this, is added to that row of the result.

    def __init__(self, product: ProductType, instructions: InstructionSet, exact: bool) -> None:
        self.product, self.instructions, self.exact = product, instructions, exact
        self.input_type, self.word_type = ELEMENT_TYPES[product.left], ELEMENT_TYPES[product.result]
        self.input_bytes, self.word_bytes = map(get_byte_size, (self.input_type, self.word_type))
        self.vector_bytes = instructions.vector_bytes
        self.lane_count = self.vector_bytes // self.word_bytes
        self.vector_type = ir.VectorType(self.word_type, self.lane_count)
        self.tile_vectors = instructions.register_count // 8
        self.tile_columns = self.tile_vectors * self.lane_count

    def convert_left(self, builder: Builder, elements: Any) -> Any:
        """Convert a vector of elements of `a` to the format that words hold."""
        return elements

    def convert_right(self, builder: Builder, elements: Any) -> Any:
        return elements

    def load_right(self, builder: Builder, address: Scalar, step: int) -> Any:
        return builder.load_value(address, self.vector_type)

    def multiply_add(self, builder: Builder, total: Any, left: Any, right: Any) -> Any:
        if self.exact:
            return builder.fadd(total, builder.fmul(left, right))
        name = f"llvm.fmuladd.{get_suffix(total.type)}"
        return builder.call_external(name, total.type, left, right, total)


def _round_to_bfloat16(builder: Builder, elements: Any) -> Any:
    """The float32 bits after rounding to nearest even. A subnormal becomes zero, as on x86."""
    bits_type = ir.VectorType(INT32, elements.type.count)
    bits = builder.bitcast(elements, bits_type)
    is_odd = builder.and_(builder.lshr(bits, bits_type(16)), bits_type(1))
    rounded = builder.add(builder.add(bits, bits_type(0x7FFF)), is_odd)
    is_subnormal = builder.icmp_signed(
        "==", builder.and_(bits, bits_type(0x7F800000)), bits_type(0)
    )
    rounded = builder.select(is_subnormal, bits_type(0), rounded)
    is_nan = builder.fcmp_unordered("uno", elements, elements)
    return builder.and_(builder.select(is_nan, bits_type(0x7FC00000), rounded), bits_type(-65536))


class BFloat16(Arithmetic):
    group_size, converts_operands = 2, True

    def convert_right(self, builder: Builder, elements: Any) -> Any:
        bits = _round_to_bfloat16(builder, elements)
        halves = builder.lshr(bits, bits.type(16))
        return builder.trunc(halves, ir.VectorType(INT16, bits.type.count))


class EmulatedBFloat16(BFloat16):
    """Two float32 multiply-adds for each word of `b`, in the order of x86's `vdpbf16ps`."""

    step_count = 2

    def convert_left(self, builder: Builder, elements: Any) -> Any:
        bits = _round_to_bfloat16(builder, elements)
        return builder.shuffle_lanes(bits, bits, [lane ^ 1 for lane in range(bits.type.count)])

    def load_right(self, builder: Builder, address: Scalar, step: int) -> Any:
        bits_type = ir.VectorType(INT32, self.lane_count)
        bits = builder.load_value(address, bits_type)
        half = builder.shl(bits, bits_type(16)) if step else builder.and_(bits, bits_type(-65536))
        return builder.bitcast(half, self.vector_type)


class _BFloat16Type(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16_VECTOR = ir.VectorType(_BFloat16Type(), 32)


class NativeBFloat16(BFloat16):
    def convert_left(self, builder: Builder, elements: Any) -> Any:
        halves = [builder.shuffle_lanes(elements, elements, range(i, i + 16)) for i in (16, 0)]
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        rounded = builder.call_external(name, _BFLOAT16_VECTOR, *halves)
        return builder.bitcast(rounded, ir.VectorType(INT16, 32))

    def multiply_add(self, builder: Builder, total: Any, left: Any, right: Any) -> Any:
        operands = (builder.bitcast(words, _BFLOAT16_VECTOR) for words in (right, left))
        return builder.call_external(
            "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *operands
        )


class WidenedBytes(Arithmetic):
    """8-bit integers as pairs of int16. x86's `pmaddubsw`, which takes bytes, would saturate."""

    group_size, converts_operands = 2, True

    def convert_left(self, builder: Builder, elements: Any) -> Any:
        return extend_bytes(builder, elements, self.product.left, INT16)

    def convert_right(self, builder: Builder, elements: Any) -> Any:
        return extend_bytes(builder, elements, self.product.right, INT16)

    def multiply_add(self, builder: Builder, total: Any, left: Any, right: Any) -> Any:
        count = 2 * self.lane_count
        operands = [builder.bitcast(words, ir.VectorType(INT16, count)) for words in (left, right)]
        if self.instructions.is_x86:
            name = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
            sums = builder.call_external(
                f"llvm.x86.{name[self.vector_bytes]}", total.type, *operands
            )
            return builder.add(total, sums)
        products = builder.mul(*(builder.sext(x, ir.VectorType(INT32, count)) for x in operands))
        return builder.add(total, add_adjacent_lanes(builder, products))


class ByteDot(Arithmetic):
    """x86's `vpdpbusd` takes bytes of opposite signedness, and Arm's `sdot` and `udot` of equal.

    If `b` has the other signedness, its sign bits are flipped, which offsets each element by 128.
    """

    group_size, converts_operands = 4, True

    def __init__(self, product: ProductType, instructions: InstructionSet, exact: bool) -> None:
        super().__init__(product, instructions, exact)
        if (product.left == product.right) == instructions.is_x86:
            self.row_sum_factor = 128 if product.right == "uint8" else -128

    def convert_right(self, builder: Builder, elements: Any) -> Any:
        return builder.xor(elements, elements.type(-128)) if self.row_sum_factor else elements

    def multiply_add(self, builder: Builder, total: Any, left: Any, right: Any) -> Any:
        is_signed, bytes_type = self.product.left == "int8", ir.VectorType(INT8, self.vector_bytes)
        operands = [builder.bitcast(words, bytes_type) for words in (left, right)]
        if self.instructions.is_x86:
            name = f"llvm.x86.avx512.vpdpbusd.{8 * self.vector_bytes}"
            operands = operands[::-1] if is_signed else operands
        else:
            name = f"llvm.aarch64.neon.{'sdot' if is_signed else 'udot'}.v4i32.v16i8"
        return builder.call_external(name, total.type, total, *operands)


def extend_bytes(builder: Builder, elements: Any, type_name: str, element_type: Any) -> Any:
    extend = builder.sext if type_name == "int8" else builder.zext
    return extend(elements, ir.VectorType(element_type, elements.type.count))


def add_adjacent_lanes(builder: Builder, vector: Any) -> Any:
    lanes = range(vector.type.count)
    return builder.add_values(*(builder.shuffle_lanes(vector, vector, lanes[i::2]) for i in (0, 1)))


def select_arithmetic(
    product: ProductType, instructions: InstructionSet, exact: bool
) -> Arithmetic:
    arithmetic_class = Arithmetic
    if product.right == "bfloat16":
        is_native = instructions.has_bfloat16_dot and not exact
        arithmetic_class = NativeBFloat16 if is_native else EmulatedBFloat16
    elif product.result == "int32":
        arithmetic_class = ByteDot if instructions.has_byte_dot else WidenedBytes
    return arithmetic_class(product, instructions, exact)
