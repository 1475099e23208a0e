"""Handwritten sums of byte products are exact, and use the CPU's dot-product instructions."""

import itertools
import platform
from pathlib import Path

import numpy as np
import pytest

import ortlab
from ortlab import Int8, Int32, Int64, UInt8, UInt32
from ortlab.compiler.targets.cpu import CpuTarget
from ortlab.compiler.targets.cpu.machine import get_machine
from ortlab.errors import KernelError
from ortlab.kernels import python_kernel

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 instructions")

CPUS = ["native", "x86-64"] + ["x86-64-v3"] * ("avx2" in Path("/proc/cpuinfo").read_text())
# The last are the limits for 4, 8 and 16 lanes of 32 bits, and a length that would overflow them.
LENGTHS = [0, 1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 131_056, 262_112, 524_224, 1_100_001]
_names = (f"Op{number}" for number in itertools.count())


@pytest.fixture
def define_op(monkeypatch):
    def define_op_for_cpu(signature, function, cpu):
        monkeypatch.setattr(python_kernel, "get_host_target", lambda: CpuTarget("x86_64", cpu))
        op = ortlab.op(domain="test.dot_products", name=next(_names))(signature)
        return op, op.kernel(function)

    return define_op_for_cpu


def generate_operands(length, *dtypes):
    """Yield random operands, and then each combination of their extreme values."""
    random, limits = np.random.default_rng(length), list(map(np.iinfo, dtypes))
    yield [random.integers(x.min, x.max, length, x.dtype, endpoint=True) for x in limits]
    for values in itertools.product(*((x.min, x.max) for x in limits)):
        yield [np.full(length, value, dtype) for value, dtype in zip(values, dtypes, strict=True)]


def signed_signature(a: Int8["n"], b: Int8["n"]) -> Int64[()]: ...
def mixed_signature(a: UInt8["n"], b: Int8["n"]) -> Int64[()]: ...
def unsigned_signature(a: UInt8["n"], b: UInt8["n"]) -> Int64[()]: ...
def wrapping_signature(a: UInt8["n"], b: Int8["n"]) -> Int32[()]: ...


def sum_products(a, b):
    total = 7
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


def sum_products_in_int32(a, b):
    total = 7
    for i in range(len(a)):
        total += a[i] * b[i]
    return np.int32(total)


def sum_nibble_products(a, b):
    low, high = 0, 0
    for i in range(len(a)):
        low += ((a[i] & 15) - 8) * b[i]
        high += (a[i] >> 4) * b[i]
    return low + 3 * high


def sum_with_zero_point(a, b):
    total, zero_point = 0, b[0] if len(b) else 0
    for i in range(1, len(a)):
        total += (a[i] - 128) * (b[i - 1] - np.uint8(zero_point))
    return total


def sum_large_products(a, b):
    total = 0
    for i in range(len(a)):
        total += (a[i] + 70_000) * b[i]
    return total


def sum_reversed_products(a, b):
    total = 0
    for i in range(len(a)):
        total += a[i] * b[len(b) - 1 - i]
    return total


CASES = {
    "signed": (signed_signature, sum_products, "i1 i1", lambda a, b: 7 + a @ b),
    "mixed": (mixed_signature, sum_products, "u1 i1", lambda a, b: 7 + a @ b),
    "unsigned": (unsigned_signature, sum_products, "u1 u1", lambda a, b: 7 + a @ b),
    "int32": (
        wrapping_signature,
        sum_products_in_int32,
        "u1 i1",
        lambda a, b: (7 + a @ b).astype(np.int32),
    ),
    "nibbles": (
        mixed_signature,
        sum_nibble_products,
        "u1 i1",
        lambda a, b: ((a & 15) - 8 + 3 * (a >> 4)) @ b,
    ),
    "zero point": (
        unsigned_signature,
        sum_with_zero_point,
        "u1 u1",
        lambda a, b: (a[1:] - 128) @ (b[:-1] - b[:1]),
    ),
    "large": (mixed_signature, sum_large_products, "u1 i1", lambda a, b: (a + 70_000) @ b),
    "reversed": (signed_signature, sum_reversed_products, "i1 i1", lambda a, b: a @ b[::-1]),
}


@pytest.mark.parametrize(
    ("case", "cpu"), [*((case, "native") for case in CASES), *(("signed", x) for x in CPUS[1:])]
)
def test_sums_of_products_are_exact(define_op, case, cpu):
    signature, function, dtypes, reference = CASES[case]
    op, kernel = define_op(signature, function, cpu)
    for length in LENGTHS:
        for a, b in generate_operands(length, *dtypes.split()):
            assert op(a, b) == reference(a.astype(np.int64), b.astype(np.int64)), length
    if case not in ("large", "reversed"):
        uses_bytes = get_machine(cpu).has_vnni and case not in ("unsigned", "zero point")
        expected = ["vpdpbusd"] if uses_bytes else ["pmaddwd", "vpdpwssd"]
        assert any(instruction in kernel.assembly for instruction in expected)


def test_out_of_range_index_raises(define_op):
    def signature(a: Int8["n"], b: Int8["m"]) -> Int64[()]: ...

    op, _ = define_op(signature, sum_products, "native")
    assert op(np.ones(200, np.int8), np.ones(200, np.int8)) == 207
    with pytest.raises(KernelError, match="IndexError"):
        op(np.ones(200, np.int8), np.ones(199, np.int8))


def packed_signature(words: UInt32["n"], factors: Int8[8]) -> Int64["n"]: ...


def multiply_nibbles(words, factors, out):
    for row in range(len(words)):
        word, total = words[row], row
        for j in range(8):
            total += (word >> 4 * j & 15) * factors[j]
        out[row] = total


def multiply_bytes(words, factors, out):
    for row in range(len(words)):
        word, total = words[row], row
        for j in range(4):
            total += (word >> 8 * j & 255) * factors[j]
        out[row] = total


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(("function", "width"), [(multiply_nibbles, 4), (multiply_bytes, 8)])
def test_packed_fields_are_exact(define_op, function, width, cpu):
    op, kernel = define_op(packed_signature, function, cpu)
    for length in (0, 1, 5, 16, 77, 300):
        all_words, all_factors = generate_operands(length, "u4"), generate_operands(8, "i1")
        for [words], [factors] in itertools.product(all_words, all_factors):
            fields = words[:, None] >> np.arange(0, 32, width) & (1 << width) - 1
            expected = np.arange(length) + fields @ factors[: 32 // width]
            np.testing.assert_array_equal(op(words, factors), expected)
    if get_machine(cpu).has_vnni:
        assert "vpdpbusd" in kernel.assembly
    elif cpu == "x86-64-v3":
        assert ("vpmaddubsw" if width == 4 else "vpmaddwd") in kernel.assembly
