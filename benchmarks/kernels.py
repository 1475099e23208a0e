"""Python kernels against ONNX Runtime's fastest built-in equivalent, and against C kernels."""

import contextlib
import statistics
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

import ortlab
from benchmarks import ops
from benchmarks.common import (
    Feeds,
    create_session_factory,
    make_model,
    measure_medians,
    print_table,
)
from ortlab.profiling.timing import BenchmarkFactory, format_duration

Shape = tuple[int, int]

ROW_LENGTH = 1024
SIZES = {"16K": 1 << 14, "1M": 1 << 20, "16M": 1 << 24}
# Shapes and types that the kernels and the runtime were not tuned for.
UNTUNED_CASES = {
    "odd rows": ((1021, 1027), "f4"),
    "one long row": ((1, 1 << 20), "f4"),
    "short rows": ((87381, 12), "f4"),
    "float16": ((1024, ROW_LENGTH), "f2"),
    "float64": ((1024, ROW_LENGTH), "f8"),
}

# The known equivalents of each op in built-in and contrib ops, with the op's input names.
BUILTIN_GRAPHS = {
    "Gelu": ['y = Gelu<approximate="tanh">(x)', "y = com.microsoft.FastGelu(x)"],
    "SwiGlu": [
        "s = Sigmoid(gate) t = Mul(gate, s) y = Mul(t, up)",
        "t = com.microsoft.QuickGelu<alpha=1.0>(gate) y = Mul(t, up)",
    ],
    "Snake": [
        "a = Mul(alpha, x) s = Sin(a) q = Mul(s, s) d = Div(q, alpha) y = Add(x, d)",
        "a = Mul(alpha, x) s = Sin(a) q = Mul(s, s) r = Reciprocal(alpha) "
        "d = Mul(q, r) y = Add(x, d)",
    ],
    "RmsNorm": [
        "y = RMSNormalization<epsilon=1e-6>(x, weight)",
        "y = SimplifiedLayerNormalization<epsilon=1e-6>(x, weight)",
    ],
    "AddLayerNorm": [
        "t = Add(x, skip) y = LayerNormalization<epsilon=1e-5>(t, weight, bias)",
        "y = com.microsoft.SkipLayerNormalization<epsilon=1e-5>(x, skip, weight, bias)",
    ],
    "Softmax": ["y = Softmax(x)"],
    "Rotary": [
        "y = RotaryEmbedding<num_heads=1>(x, cos, sin)",
        "y = com.microsoft.RotaryEmbedding(x, start, cos_rows, sin_rows)",
        "a, b = Split<axis=-1, num_outputs=2>(x) ac = Mul(a, cos) bs = Mul(b, sin) "
        "bc = Mul(b, cos) "
        "as = Mul(a, sin) p = Sub(ac, bs) q = Add(bc, as) y = Concat<axis=-1>(p, q)",
    ],
}

SIMD_SUM = '_Pragma("omp simd reduction(+:total)")'
LOOP = "for (int64_t i = 0; i < n; i++)"
C_KERNELS = {
    "Gelu": """T inner = (T)0.7978845608028654 * (x + (T)0.044715 * x * x * x);
        *out = (T)0.5 * x * (1 + tanh(inner));""",
    "SwiGlu": "*out = gate / (1 + exp(-gate)) * up;",
    "Snake": "T s = sin(alpha * x); *out = x + s * s / alpha;",
    "RmsNorm": f"""T total = 0; {SIMD_SUM} {LOOP} total += x[i] * x[i];
        T scale = 1 / sqrt(total / n + eps); {LOOP} out[i] = x[i] * scale * weight[i];""",
    "AddLayerNorm": f"""T total = 0; {SIMD_SUM} {LOOP} total += out[i] = x[i] + skip[i];
        T mean = total / n; total = 0; {SIMD_SUM} {LOOP} total += (out[i] - mean) * (out[i] - mean);
        T scale = 1 / sqrt(total / n + eps);
        {LOOP} out[i] = (out[i] - mean) * scale * weight[i] + bias[i];""",
    "Softmax": f"""T largest = -INFINITY, total = 0;
        _Pragma("omp simd reduction(max:largest)") {LOOP} largest = x[i] > largest ? x[i] : largest;
        {SIMD_SUM} {LOOP} total += out[i] = exp(x[i] - largest);
        T scale = 1 / total; {LOOP} out[i] *= scale;""",
    "Rotary": """for (int64_t i = 0; i < h; i++) {
        out[i] = x[i] * cos[i] - x[i + h] * sin[i];
        out[i + h] = x[i + h] * cos[i] + x[i] * sin[i]; }""",
}


def make_inputs(op: ortlab.Op, shape: Shape, dtype: str) -> tuple[Feeds, Feeds]:
    """Return the feeds and the weights."""
    rows, n = shape[0], shape[1] - shape[1] % 2 * (op is ops.Rotary)
    random = np.random.default_rng(0)
    shapes = {"weight": (n,), "bias": (n,), "alpha": (1, rows, 1)}
    shapes |= dict.fromkeys(("cos", "sin"), (1, rows, n // 2))
    feeds, weights = {}, {}
    for name in (port.name for port in op.definition.signature.inputs):
        if name in shapes:
            weights[name] = random.uniform(0.5, 1.5, shapes[name]).astype(dtype)
        else:
            feeds[name] = random.standard_normal((1, rows, n), np.float32).astype(dtype)
    return feeds, weights


def select_kernel(op: ortlab.Op, name: str, factory: BenchmarkFactory) -> Callable[[], object]:
    op.use(name)
    return factory()


def measure_op(op: ortlab.Op, shape: Shape, dtype: str) -> tuple[float, float | None, float]:
    """Return the seconds of the Python kernel, the fastest built-in graph, and the C kernel."""
    feeds, weights = make_inputs(op, shape, dtype)
    node = op.node([port.name for port in op.definition.signature.inputs], "y")
    op_factory = create_session_factory(make_model([node], feeds, weights), feeds)
    python = next(key for key, kernel in op.kernels.items() if kernel.language == "python")
    factories = {key: partial(select_kernel, op, key, op_factory) for key in (python, "c")}
    expected, tolerance = factories[python]()()[0], 2e-2 if dtype == "f2" else 2e-3
    if op is ops.Rotary:
        weights["start"] = np.zeros(1, np.int64)
        weights |= {f"{name}_rows": weights[name][0] for name in ("cos", "sin")}
    for text in BUILTIN_GRAPHS[op.__name__]:
        nodes = list(onnx.parser.parse_graph(f"g () => () {{ {text} }}").node)
        used = {name: weights[name] for node in nodes for name in node.input if name in weights}
        factory = create_session_factory(make_model(nodes, feeds, used), feeds)
        with contextlib.suppress(Exception):  # ONNX Runtime lacks some ops for some types.
            factory()()
            factories[text] = factory
    for key, factory in factories.items():
        np.testing.assert_allclose(factory()()[0], expected, tolerance, tolerance, err_msg=key)
    times = measure_medians(factories, 0.15)
    python_seconds, c_seconds = times.pop(python), times.pop("c")
    return python_seconds, min(times.values(), default=None), c_seconds


def print_comparison(cases: dict[str, tuple[Shape, str]], selected_ops: list[ortlab.Op]) -> None:
    rows, builtin_speedups, c_speedups = [], [], []
    for op in selected_ops:
        rows.append([op.__name__])
        for shape, dtype in cases.values():
            python, builtin, c = measure_op(op, shape, dtype)
            builtin_speedups += [builtin / python] if builtin else []
            c_speedups.append(c / python)
            speedup = f"{builtin / python:.2f}x" if builtin else "none"
            rows[-1].append(f"{format_duration(python)}, {speedup}, {c / python:.2f}x")
    print_table(["Time, over built-in, over C", *cases], rows)
    for baseline, speedups in (("built-in", builtin_speedups), ("C", c_speedups)):
        mean = statistics.geometric_mean(speedups)
        print(f"Over {baseline}: geometric mean {mean:.2f}x, minimum {min(speedups):.2f}x.")
    print()


def create_copy_call(size: int) -> Callable[[], None]:
    return partial(np.copyto, np.ones(size, np.float32), np.ones(size, np.float32))


def print_copy_times() -> None:
    times = measure_medians({name: partial(create_copy_call, size) for name, size in SIZES.items()})
    print_table(["Floats", *SIZES], [["Copy on one thread", *map(format_duration, times.values())]])


if __name__ == "__main__":
    selected_ops = [op for op in ops.OPS if op.__name__ in sys.argv[1:]] or ops.OPS
    for op in selected_ops:
        op.native(f"#include <tgmath.h>\nKERNEL {{ {C_KERNELS[op.__name__]} }}")
    cases = {name: ((size // ROW_LENGTH, ROW_LENGTH), "f4") for name, size in SIZES.items()}
    print_comparison(cases, selected_ops)
    print("Targets: over built-in, a mean of 2x and none under 0.9x; over C, 0.9x.\n")
    print_comparison(UNTUNED_CASES, selected_ops)
    print_copy_times()
