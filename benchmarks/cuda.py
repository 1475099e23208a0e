"""CUDA kernels against built-in ops on the CUDA provider, with the tensors on the GPU."""

import sys

import numpy as np
import onnx
from onnx.helper import make_node

import ortlab
from benchmarks.common import format_speedup, make_model, measure_medians, print_table
from ortlab import Float
from ortlab.binding import cuda
from ortlab.binding.devices import CUDA
from ortlab.profiling.timing import BenchmarkFactory

SHAPES = [(1, 64, 256), (1, 256, 4000), (8, 512, 4099), (16, 1024, 8192)]


def make_snake_nodes() -> list[onnx.NodeProto]:
    return [
        make_node("Mul", ["alpha", "x"], ["angle"]),
        make_node("Sin", ["angle"], ["sine"]),
        make_node("Mul", ["sine", "sine"], ["square"]),
        make_node("Div", ["square", "alpha"], ["offset"]),
        make_node("Add", ["x", "offset"], ["y"]),
    ]


def create_gpu_factory(
    nodes: list[onnx.NodeProto], x: np.ndarray, alpha: np.ndarray
) -> BenchmarkFactory:
    model = make_model(nodes, {"x": x}, {"alpha": alpha})
    session = ortlab.Session(model, providers=CUDA.providers)
    return lambda: session.load_session().make_timed_call({"x": x})


def main() -> None:
    if reason := cuda.get_unavailable_reason():
        print(f"Not run: {reason}.", file=sys.stderr)
        return

    @ortlab.op(domain="bench")
    def Snake(x: Float[...], alpha: Float[...]) -> Float[...]: ...

    Snake.native("KERNEL { T s = sin(alpha * x); *out = x + s * s / alpha; }", lang="cuda")
    graphs = {"kernel": [Snake.node(["x", "alpha"], "y")], "built-in": make_snake_nodes()}
    random, rows = np.random.default_rng(0), []
    for dtype in (np.float32, np.float16):
        for shape in SHAPES:
            x = random.standard_normal(shape, np.float32).astype(dtype)
            alpha = random.uniform(0.5, 2, (shape[1], 1)).astype(dtype)
            factories = {key: create_gpu_factory(nodes, x, alpha) for key, nodes in graphs.items()}
            cells = format_speedup(*measure_medians(factories).values())
            rows.append([f"{x.dtype} {shape}", *cells, "2x"])
    print_table(["Snake", "CUDA kernel", "Built-in ops", "Ratio", "Target"], rows)


if __name__ == "__main__":
    main()
