"""The vector math functions, against a reference of higher precision.

Set ORTLAB_SWEEP=n to also test every n-th float32; 1 tests them all.
"""

import ctypes
import functools
import itertools
import math
import os

import mpmath
import numpy as np
import pytest

from ortlab.compiler.targets.cpu import CpuTarget, get_host_target

UNARY = ["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos", "sqrt"]
FLOATS = [np.float32, np.float64]
TARGETS = [get_host_target()]
if get_host_target().architecture == "x86_64":
    TARGETS.append(CpuTarget("x86_64", "x86-64"))  # Neither AVX nor FMA.

every_float = pytest.mark.parametrize("dtype", FLOATS)
every_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)


@functools.cache
def compile_loop(name, dtype, target, arguments="x"):
    """Compile out[i] = name(x[i], ...) to a callable. Each argument is x, y or a constant."""
    llvm_type, suffix = ("float", "f") if dtype is np.float32 else ("double", "")
    callee = f"llvm.pow.f{np.finfo(dtype).bits}" if name == "pow" else name + suffix
    values = [f"%{argument}" if argument in "xy" else argument for argument in arguments.split()]
    text = f"""
    declare {llvm_type} @{callee}({", ".join(llvm_type for _ in values)})
    define void @map(ptr noalias %xs, ptr noalias %ys, ptr noalias %out, i64 %n) {{
    start:
      br label %loop
    loop:
      %i = phi i64 [0, %start], [%next, %loop]
      %px = getelementptr {llvm_type}, ptr %xs, i64 %i
      %py = getelementptr {llvm_type}, ptr %ys, i64 %i
      %po = getelementptr {llvm_type}, ptr %out, i64 %i
      %x = load {llvm_type}, ptr %px
      %y = load {llvm_type}, ptr %py
      %r = call {llvm_type} @{callee}({", ".join(f"{llvm_type} {value}" for value in values)})
      store {llvm_type} %r, ptr %po
      %next = add nuw nsw i64 %i, 1
      %more = icmp slt i64 %next, %n
      br i1 %more, label %loop, label %done
    done:
      ret void
    }}""".replace("\n    ", "\n")
    compiled_object = target.compile_modules([text], entry="map", exact=True)
    assert compiled_object.vectorised
    assert target.get_undefined_symbols(compiled_object.object_code) == []
    code = target.load_object(compiled_object.object_code, "map", {})
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)

    def run_loop(x, y=None):
        y, out = x if y is None else y, np.empty_like(x)
        prototype(code.address)(x.ctypes.data, y.ctypes.data, out.ctypes.data, len(x))
        return out

    run_loop.compiled_object = compiled_object
    return run_loop


def compute_reference(name, *inputs):
    wide = np.float64 if inputs[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        if name != "erf":
            return getattr(np, name.replace("pow", "power"))(*(x.astype(wide) for x in inputs))
        [x] = inputs
        if wide is np.float64:
            return np.frompyfunc(math.erf, 1, 1)(x.astype(wide)).astype(wide)
        with mpmath.workprec(80):
            return np.copysign(np.array([str(mpmath.erf(value)) for value in x.tolist()], wide), x)


def compute_ulp_errors(actual, expected):
    """Return the errors in ULP; infinite for a wrong sign, NaN or infinity."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        exponent = np.frexp(np.clip(abs(expected), info.tiny, info.max))[1]
        error = abs(actual - expected) / np.ldexp(np.ones_like(expected), exponent - 1 - info.nmant)
        error[actual == expected.astype(actual.dtype)] = 0
    error[np.isnan(error) | (np.signbit(actual) != np.signbit(expected))] = np.inf
    error[np.isnan(actual) & np.isnan(expected)] = 0
    return error


def assert_accurate(name, actual, *inputs):
    error = compute_ulp_errors(actual, compute_reference(name, *inputs))
    index = error.argmax()
    assert error[index] <= 4, f"{name}{[x[index] for x in inputs]} = {actual[index]!r}"
    return error[index]


def make_edge_cases(dtype):
    info = np.finfo(dtype)
    limits = np.array([info.smallest_subnormal, info.tiny, info.max], dtype)
    values = [0, 0.5, 1, 2, 3, 2.5, np.inf, np.nan, 1 / info.eps + 1, 2 / info.eps]
    values = np.concatenate([np.array(values, dtype), limits, np.log(limits), np.log2(limits)])
    with np.errstate(all="ignore"):
        values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, np.inf)])
    return np.concatenate([values, -values])


def make_samples(dtype, count, seed=0):
    """Return random bit patterns, typical values, and values near 1 and multiples of pi / 2."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    parts = [
        make_edge_cases(dtype),
        np.frombuffer(random.bytes(count * info.bits // 8), dtype),
        random.uniform(-6, 6, count),
        random.uniform(-1.1, 1.1, count) * np.log(info.max),
        random.normal(size=count) * 2 ** random.uniform(-30, 36, count),
        1 + random.normal(size=count) * 2 ** random.uniform(-20, 0, count),
        np.rint(2 ** random.uniform(0, 34, count)) * np.pi / 2,
        random.uniform(0, info.tiny, count // 10),
        [6381956970095103 * 2.0**797 if dtype is np.float64 else 16367173 * 2.0**72],
    ]
    return np.concatenate([np.asarray(part, dtype) for part in parts])


def make_power_samples(dtype, count, seed=0):
    """All pairs of edge cases, and exponents that take the result over its whole range."""
    random, x = np.random.default_rng(seed), make_samples(dtype, count, seed)
    with np.errstate(all="ignore"):
        y = random.uniform(-1.1, 1.1, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))
        y = np.where(random.random(len(x)) < 0.3, np.rint(y), y).astype(dtype)
    pairs = np.array(list(itertools.product(make_edge_cases(dtype), repeat=2)))
    return np.concatenate([x, x, pairs[:, 0]]), np.concatenate(
        [y, random.permutation(x), pairs[:, 1]]
    )


def make_inputs(name, dtype, count):
    return make_power_samples(dtype, count) if name == "pow" else (make_samples(dtype, count),)


def compile_function(name, dtype, target):
    return compile_loop(name, dtype, target, "x y" if name == "pow" else "x")


@every_target
@every_float
@pytest.mark.parametrize("name", [*UNARY, "pow"])
def test_within_four_ulp(name, dtype, target):
    inputs = make_inputs(name, dtype, 600 if name == "erf" else 10_000)
    assert_accurate(name, compile_function(name, dtype, target)(*inputs), *inputs)


@every_target
@every_float
@pytest.mark.parametrize("name", [*UNARY, "pow"])
def test_result_is_independent_of_other_lanes(name, dtype, target):
    run, inputs = compile_function(name, dtype, target), make_inputs(name, dtype, 200)
    inputs = [x[:2000] for x in inputs]
    unsplit = run(*inputs)
    for size in (1, 11):
        starts = range(0, len(unsplit), size)
        chunked = np.concatenate([run(*(x[i : i + size] for x in inputs)) for i in starts])
        np.testing.assert_array_equal(chunked, unsplit)
        assert (np.signbit(chunked) == np.signbit(unsplit))[~np.isnan(unsplit)].all()


@every_float
@pytest.mark.parametrize(
    "arguments",
    [
        "x 2.0",
        "x 3.0",
        "x 4.0",
        "x -1.0",
        "x -2.0",
        "x 0.5",
        "x -0.5",
        "x 1.5",
        "x 5.0",
        "2.0 x",
        "10.0 x",
        "8.0 x",
        "0.5 x",
        "10000.0 x",
    ],
)
def test_powers_with_a_constant(arguments, dtype):
    x, run = make_samples(dtype, 5000), compile_loop("pow", dtype, get_host_target(), arguments)
    inputs = [x if argument == "x" else np.full_like(x, argument) for argument in arguments.split()]
    assert_accurate("pow", run(x), *inputs)
    if arguments.startswith("x") and arguments != "x 5.0":
        assert "ortlab.pow" not in run.compiled_object.ir


@every_target
@every_float
def test_exact_values_and_bounds(dtype, target):
    def evaluate(name, *inputs):
        return compile_function(name, dtype, target)(*(np.array(x, dtype) for x in inputs))

    assert (
        evaluate("exp", [0])
        == evaluate("cos", [0])
        == evaluate("sin", [np.pi / 2])
        == -evaluate("cos", [np.pi])
        == 1
    )
    for name in ("tanh", "erf"):
        assert evaluate(name, [30, np.inf, -np.inf]).tolist() == [1, 1, -1]
        assert evaluate(name, np.linspace(2, 30, 100_000)).max() == 1
    near_peak = np.linspace(-1e4, 1e4, 100_000) * np.sqrt(np.finfo(dtype).eps) / 1e3
    assert evaluate("cos", near_peak).max() == evaluate("sin", near_peak + np.pi / 2).max() == 1
    base, exponent = np.array(list(itertools.product(range(1, 16), range(7)))).T
    np.testing.assert_array_equal(evaluate("pow", base, exponent), base**exponent)
    np.testing.assert_array_equal(
        evaluate("log2", 2.0 ** np.arange(-140, 120)), np.arange(-140, 120)
    )


if "ORTLAB_SWEEP" in os.environ:

    @every_target
    @pytest.mark.parametrize("name", UNARY)
    def test_sweep_of_float32(name, target):
        run, step, max_error = (
            compile_function(name, np.float32, target),
            int(os.environ["ORTLAB_SWEEP"]),
            0,
        )
        for start in range(0, 1 << 32, step << 16):
            x = np.arange(start, start + (step << 16), step).astype(np.uint32).view(np.float32)
            max_error = max(max_error, assert_accurate(name, run(x), x))
        print(f"{name} on {target.cpu}: {max_error:.2f} ULP")
