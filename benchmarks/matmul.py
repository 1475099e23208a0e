"""Matrix products in plain Python against ONNX Runtime's own: `python -m benchmarks.matmul`."""

import math
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import ortlab
from benchmarks.common import create_session_factory, make_model, measure_medians, print_table
from ortlab import Float32, Int8, Int32, UInt8
from ortlab.profiling.timing import format_duration

# m, n and k.
SHAPES = [(size,) * 3 for size in (64, 128, 512, 2048)]
SHAPES += [(197, 383, 771), (1, 2048, 2048), (3, 1000, 777), (8, 1024, 1024)]
LAYER_SHAPES = [(1, 3072, 768), (128, 1536, 384), (197, 1111, 333), (1024, 3072, 768)]

op = ortlab.op(domain="benchmarks.matmul")
random = np.random.default_rng(0)


@op
def Product(a: Float32["m", "k"], b: Float32["k", "n"]) -> Float32["m", "n"]: ...


@Product.kernel
def multiply(a, b, out):
    np.matmul(a, b, out=out)


@op
def TransposedProduct(a: Float32["m", "k"], b: Float32["n", "k"]) -> Float32["m", "n"]: ...


@TransposedProduct.kernel
def multiply_transposed(a, b, out):
    np.matmul(a, b.T, out=out)


@op
def IntegerProduct(a: UInt8["m", "k"], b: Int8["k", "n"]) -> Int32["m", "n"]: ...


@IntegerProduct.kernel
def multiply_integers(a, b, out):
    np.matmul(a, b, out=out, dtype=np.int32)


@op
def LinearGelu(
    a: Float32["m", "k"], b: Float32["k", "n"], bias: Float32["n"]
) -> Float32["m", "n"]: ...


def pack_weight(b):
    return ortlab.pack_matrix(b)


@LinearGelu.kernel(tile={"m": 192, "n": 256}, setup=pack_weight)
def apply_linear_gelu(a, b, bias, out, *, state, n_start):
    np.matmul(a, state[:, n_start : n_start + len(bias)], out=out)
    for i in range(len(out)):
        for j in range(len(bias)):
            x = out[i, j] + bias[j]
            out[i, j] = 0.5 * x * (1 + math.erf(x * math.sqrt(0.5)))


def make_case(custom_op, shape):
    """Return the built-in nodes that equal `custom_op`, the feeds and the initializers."""
    m, n, k = shape
    make_node = partial(helper.make_node, inputs=["a", "b"], outputs=["y"])
    if custom_op is IntegerProduct:
        a = random.integers(0, 256, (m, k), np.uint8)
        b = random.integers(-64, 64, (k, n), np.int8)  # The built-in saturates beyond this on AVX2.
        return [make_node("MatMulInteger")], {"a": a, "b": b}, {}
    a, b = random.standard_normal((m, k), np.float32), random.standard_normal((k, n), np.float32)
    b /= math.sqrt(k)
    if custom_op is Product:
        return [make_node("MatMul")], {"a": a, "b": b}, {}
    if custom_op is TransposedProduct:
        return [make_node("Gemm", transB=1)], {"a": a, "b": b.T.copy()}, {}
    nodes = [
        make_node("MatMul", outputs=["product"]),
        make_node("Add", inputs=["product", "bias"], outputs=["sum"]),
        make_node("Gelu", inputs=["sum"]),
    ]
    return nodes, {"a": a}, {"b": b, "bias": random.standard_normal(n, np.float32)}


def build_models(custom_op, shape):
    """Return the built-in model, the model with `custom_op`, the feeds and the initializers."""
    nodes, feeds, weights = make_case(custom_op, shape)
    custom_node = custom_op.node([*feeds, *weights], ["y"])
    models = [onnx.load_from_string(make_model(x, feeds, weights)) for x in (nodes, [custom_node])]
    for model in models if custom_op is IntegerProduct else ():
        model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    return *models, feeds, weights


def measure_speedups(custom_op, shape, library):
    """Return the built-in's duration, and the speedup through each entry point."""
    builtin, model, feeds, weights = build_models(custom_op, shape)
    factories = {
        "built-in": create_session_factory(builtin.SerializeToString(), feeds),
        "Session.run": lambda: partial(ortlab.Session(model).run, None, feeds),
        "Library": create_session_factory(model.SerializeToString(), feeds, library=library),
    }
    if not weights:  # A direct call has no constants, so it would pack on every call.
        factories["Op(...)"] = lambda: partial(custom_op, *feeds.values())
    expected, *results = (np.ravel(factory()()) for factory in factories.values())
    for result in results:
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)
    durations = measure_medians(factories, seconds=0.1)
    baseline = durations.pop("built-in")
    return baseline, {name: baseline / duration for name, duration in durations.items()}


def measure_rows(custom_op, shapes, target, library):
    entry_points = "Op(...)", "Session.run", "Library"

    def format_speedups(speedups):
        return [f"{speedups[name]:.2f}x" if name in speedups else "" for name in entry_points]

    results = [measure_speedups(custom_op, shape, library) for shape in shapes]
    for shape, (baseline, speedups) in zip(shapes, results, strict=True):
        cells = " x ".join(map(str, shape)), format_duration(baseline), *format_speedups(speedups)
        yield [custom_op.__name__, *cells, ""]
    means = {name: statistics.geometric_mean(r[name] for _, r in results) for name in speedups}
    yield [custom_op.__name__, "Geometric mean", "", *format_speedups(means), target]


CASES = [
    (Product, SHAPES, "1x; none under 0.85x"),
    (TransposedProduct, SHAPES, "1x; none under 0.85x"),
    (LinearGelu, LAYER_SHAPES, "1.2x"),
    (IntegerProduct, LAYER_SHAPES, "1x"),
]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        examples = [build_models(custom_op, (2, 2, 2))[1] for custom_op, *_ in CASES]
        library_path = ortlab.export(examples, Path(directory, "lib.so")).path
        rows = [row for case in CASES for row in measure_rows(*case, library_path)]
    heading = ["Op", "m x n x k", "Built-in", "Op(...)", "Session.run", "Library", "Target"]
    print_table(heading, rows)
