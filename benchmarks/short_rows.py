"""Row kernels on short rows, and rotary embedding in float16, against the built-ins."""

import math
from collections.abc import Iterator

import numpy as np
from onnx import helper

import ortlab
from benchmarks import kernels, ops
from benchmarks.common import (
    Feeds,
    create_session_factory,
    format_speedup,
    make_model,
    measure_medians,
    print_table,
)
from ortlab import Float

ROW_LENGTHS = (8, 12, 16, 21, 31, 32)
ELEMENT_COUNTS = (1 << 14, 1 << 20)
ROTARY_SHAPES = ((128, 128), (8192, 128), (1024, 1024), (1021, 202))


@ortlab.op(domain=ops.DOMAIN)
def LogSoftmax(x: Float[..., "n"]) -> Float[..., "n"]:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@LogSoftmax.kernel
def log_softmax(x, out):
    largest = -math.inf
    for i in range(len(x)):
        largest = max(largest, x[i])
    total = 0.0
    for i in range(len(x)):
        total += math.exp(x[i] - largest)
    log_total = math.log(total)
    for i in range(len(x)):
        out[i] = x[i] - largest - log_total


def measure_op(
    op: ortlab.Op, builtin: str, feeds: Feeds, weights: Feeds, **attributes: int
) -> list[str]:
    inputs = [*feeds, *weights]
    nodes = op.node(inputs, "y"), helper.make_node(builtin, inputs, ["y"], **attributes)
    models = (make_model([node], feeds, weights) for node in nodes)
    factories = dict(enumerate(create_session_factory(model, feeds) for model in models))
    tolerance = 2e-2 if feeds["x"].dtype == np.float16 else 1e-5
    np.testing.assert_allclose(factories[0]()()[0], factories[1]()()[0], tolerance, tolerance)
    seconds = measure_medians(factories)
    label = f"{feeds['x'].shape}, {feeds['x'].dtype}"
    return [builtin, label, *format_speedup(seconds[0], seconds[1])]


def measure_cases() -> Iterator[list[str]]:
    random = np.random.default_rng(0)
    for op in (ops.Softmax, LogSoftmax):
        for element_count in ELEMENT_COUNTS:
            for length in ROW_LENGTHS:
                x = random.standard_normal((element_count // length, length), np.float32)
                yield measure_op(op, op.__name__, {"x": x}, {})
    for shape in ROTARY_SHAPES:
        feeds, weights = kernels.make_inputs(ops.Rotary, shape, "f2")
        yield measure_op(ops.Rotary, "RotaryEmbedding", feeds, weights, num_heads=1)


if __name__ == "__main__":
    print_table(["Op", "Input", "ortlab time", "Built-in time", "Speedup"], measure_cases())
    print("Target: none under 1x.")
