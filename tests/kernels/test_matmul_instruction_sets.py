"""The matrix product routines for other CPUs, under qemu-user, compared with NumPy."""

import functools
import importlib.util
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import ortlab
from ortlab.compiler.targets.base import ROUTINE_PREFIX
from ortlab.compiler.targets.cpu import gemm
from ortlab.compiler.targets.cpu.machine import Machine, get_machine
from ortlab.kernels.cache import get_or_build
from tests.kernels.test_matmul import LAYOUTS, make_integers, make_view
from tests.kernels.test_matrix_layouts import pack_with_numpy
from tests.support import require_dependency

FLOATS = ["float32_float32", "float64_float64", "float32_packed_bfloat16"]
BYTES = ["uint8_int8", "int8_int8", "uint8_uint8", "int8_uint8"]
LAYOUT_ROUTINES = ["transpose_32", "transpose_64", "pack_float32", "pack_bfloat16"]
# The architecture, LLVM's CPU and features, qemu's CPU, and the routines.
CPUS = {
    "SSE2": ("x86_64", "x86-64", "", "qemu64", [*FLOATS, "float32_packed_float32", BYTES[0]]),
    "AVX2": ("x86_64", "x86-64-v3", "", "Haswell", [*FLOATS, "float32_packed_float32", BYTES[1]]),
    "NEON": ("aarch64", "generic", "", "cortex-a53", [*FLOATS, BYTES[2]]),
    "NEON dot product": ("aarch64", "generic", "+dotprod", "neoverse-n1", BYTES[::3]),
    "host": (platform.machine(), "native", "", None, [*BYTES, FLOATS[2]]),
}
SHAPES = [(1, 1, 1), (3, 5, 0), (2, 70, 300), (7, 200, 9), (13, 33, 1100), (9, 2, 4200)]
SHAPES += [(151, 150, 530)]  # Several strips and several tasks.


def make_layout_case(random, name, shape):
    """As `make_product_case`, for `LAYOUT_ROUTINES`."""
    operation, variant = name.split("_")
    values = random.standard_normal(shape[1:]).astype(np.float64 if variant == "64" else np.float32)
    layout = random.choice(LAYOUTS) if operation == "pack" else "padded"
    source, _, (offset, *strides) = make_view(values, layout)
    arguments = [*values.shape, offset * source.itemsize]
    if operation == "pack":
        expected = pack_with_numpy(values, variant).ravel()
        arguments += [*strides, source.nbytes]
        return arguments, [2, 5], source.tobytes() + bytes(expected.nbytes), expected
    target, view, (offset, stride, _) = make_view(-values.T, "padded")
    arguments += [strides[0], source.nbytes + offset * target.itemsize, stride]
    memory = source.tobytes() + target.tobytes()
    view[:] = values.T
    return arguments, [2, 4], memory, target


def make_product_case(random, name, shape):
    """Return the arguments, the indices of the pointers, the memory, and its expected end."""
    (m, n, k), (left_type, *is_packed, right_type) = shape, name.split("_")
    result_type, first_column = "int32" if "int" in left_type else left_type, 0
    a, b, c = make_integers(random, (m, k), (k, n), (m, n), dtype=result_type)
    if result_type == "int32":
        a, b = (random.choice([127, 128, 255, 3], x.shape).astype(np.uint8) for x in (a, b))
        a, b = a.view(left_type), b.view(right_type)
    elif k and m > 1:
        a[-1, -1] = np.nan
    if right_type == "bfloat16":
        a *= 1 + 2**-10  # Rounding to bfloat16 removes this factor.
    usual_layouts = "C", random.choice(["C", "F"]), "C"
    layouts = [random.choice(LAYOUTS if random.random() < 0.4 else [x]) for x in usual_layouts]
    operands = list(map(make_view, (a, b, c), layouts))
    product = None
    if is_packed:
        first_column = random.choice([0, 0, 3])
        packed = ortlab.pack_matrix(np.pad(b, [(0, 0), (first_column, 0)]), right_type)
        panels, product = packed.panels, a @ packed[:, first_column:]
        operands[1] = panels.ravel(), None, [0, 64, panels.strides[0]]
    arguments, size = [m, n, k], 0
    for buffer, _, (offset, *strides) in operands:
        arguments += [size + offset * buffer.itemsize, *strides]
        size += buffer.nbytes
    memory, accumulate = b"".join(buffer.tobytes() for buffer, *_ in operands), random.integers(2)
    product = np.matmul(a, b, dtype=result_type) if product is None else product
    operands[2][1][:] = product + accumulate * c
    return [*arguments, accumulate, first_column], [3, 6, 9], memory, operands[2][0]


@pytest.mark.parametrize("instruction_set", CPUS)
def test_routines_match_numpy(instruction_set, tmp_path):
    architecture, cpu, features, emulated_cpu, names = CPUS[instruction_set]
    emulator = [f"qemu-{architecture}", "-cpu", emulated_cpu] if emulated_cpu else []
    require_dependency(all(map(shutil.which, emulator[:1])), "needs qemu-user")
    require_dependency(importlib.util.find_spec("ziglang"), "needs ziglang")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = Machine(f"{architecture}-linux-gnu", cpu, features) if emulator else get_machine()
    symbols = [f"{ROUTINE_PREFIX}matmul_{name}" for name in names]
    symbols += [ROUTINE_PREFIX + name for name in LAYOUT_ROUTINES]
    for symbol in symbols:
        compile_routine = functools.partial(gemm.compile_routine, symbol, machine)
        (tmp_path / f"{symbol}.o").write_bytes(get_or_build((symbol, machine), compile_routine)[1])
    command = [sys.executable, "-m", "ziglang", "cc", "-target", f"{architecture}-linux-none"]
    command += ["-O1", "-nostdlib", "-static", "-fno-sanitize=all", "-fno-stack-protector", "-w"]
    command += [f"-DROUTINES={','.join(symbols)}", Path(__file__).with_name("matmul_driver.c")]
    subprocess.run([*command, *tmp_path.glob("*.o"), "-o", tmp_path / "driver"], check=True)

    random, requests, cases = np.random.default_rng(0), [], []
    for index, name in enumerate([*names, *LAYOUT_ROUTINES]):
        make_case = make_layout_case if name in LAYOUT_ROUTINES else make_product_case
        for shape in [*SHAPES, *random.integers(1, [15, 70, 40], (60, 3))]:
            arguments, pointer_indices, memory, expected = make_case(random, name, shape)
            trailer = index, len(memory), sum(1 << position for position in pointer_indices)
            requests += [np.int64([*(arguments + [0] * 14)[:14], *trailer]).tobytes(), memory]
            cases.append((f"{name}{arguments}", memory, expected))
    process = subprocess.run(
        [*emulator, tmp_path / "driver"], input=b"".join(requests), capture_output=True, check=True
    )
    end = 0
    for description, memory, expected in cases:
        start, end = end, end + len(memory)
        operands, result = np.split(
            np.frombuffer(process.stdout[start:end], np.uint8), [len(memory) - expected.nbytes]
        )
        assert memory.startswith(operands.tobytes()), description
        np.testing.assert_array_equal(result.view(expected.dtype), expected, description)
