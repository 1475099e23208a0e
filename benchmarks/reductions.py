"""`reduce=` and `mutates=`: scatter-add, one long row, and appending to a KV cache."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
import torch
from onnx.helper import make_node

import ortlab
from benchmarks.common import (
    Feeds,
    create_session_factory,
    format_speedup,
    make_model,
    measure_medians,
    print_table,
)
from ortlab import Float, Int64
from ortlab.profiling.timing import BenchmarkFactory, format_duration

RNG = np.random.default_rng(0)
# The number of input rows, their length, and the number of output rows.
SCATTER_SHAPES = [(1_000_000, 16, 1_000), (1_000_000, 16, 100_000), (1_000_003, 5, 10_007)]
ROW_LENGTHS = [10_000, 1_000_003, 16_000_000]
HEAD_COUNT, HEAD_SIZE = 8, 64


@ortlab.op(inplace="base")
def ScatterAdd(
    base: Float["k", "d"], indices: Int64["n"], rows: Float["n", "d"]
) -> Float["k", "d"]: ...


@ScatterAdd.kernel(over="n", reduce="sum", mutates="base")
def add_row(base, indices, rows):
    for j in range(len(rows)):
        base[indices, j] += rows[j]


@ortlab.op
def RowSum(x: Float[..., "n"]) -> Float[...]: ...


@RowSum.kernel(tile={"n": 8192}, reduce="sum")
def sum_block(x):
    return x.sum()


@ortlab.op
def RowMax(x: Float[..., "n"]) -> Float[...]: ...


@RowMax.kernel(tile={"n": 8192}, reduce="max")
def maximize_block(x):
    return x.max()


@ortlab.op(inplace="cache")
def AppendRow(
    cache: Float[..., "t", "d"], row: Float[..., "d"], index: Int64[()]
) -> Float[..., "t", "d"]: ...


@AppendRow.kernel(mutates="cache")
def append_row(cache, row, index):
    cache[index] = row


def verify_result(factory: BenchmarkFactory, expected: np.ndarray, tolerance: float) -> None:
    np.testing.assert_allclose(np.asarray(factory()()[0]), expected, rtol=0, atol=tolerance)


def create_torch_call(feeds: Feeds, thread_count: int) -> Callable[[], object]:
    torch.set_num_threads(thread_count)
    base, indices, rows = map(torch.from_numpy, feeds.values())
    return lambda: [base.clone().index_add_(0, indices, rows)]


def measure_scatter(row_count: int, row_length: int, output_count: int) -> list[str]:
    indices = RNG.integers(output_count, size=row_count)
    rows = RNG.standard_normal((row_count, row_length), np.float32)
    base = np.zeros((output_count, row_length), np.float32)
    feeds = {"base": base, "indices": indices, "rows": rows}
    element_feeds = feeds | {"indices": np.repeat(indices[:, None], row_length, axis=1)}
    model = make_model([ScatterAdd.node(list(feeds), "y")], feeds)
    scatter = make_node("ScatterElements", list(feeds), ["y"], reduction="add")
    factories = {
        "one thread": create_session_factory(model, feeds, 1),
        "two threads": create_session_factory(model, feeds, 2),
        "built-in": create_session_factory(make_model([scatter], element_feeds), element_feeds, 2),
        "torch": partial(create_torch_call, feeds, 2),
    }
    expected = np.stack([np.bincount(indices, column, output_count) for column in rows.T], axis=1)
    for factory in factories.values():
        verify_result(factory, expected, 1e-3)
    serial, parallel, builtin, pytorch = measure_medians(factories).values()
    return [
        f"{row_count:,} x {row_length} into {output_count:,}",
        *map(format_duration, (parallel, builtin, pytorch)),
        f"{min(builtin, pytorch) / parallel:.2f}x",
        f"{serial / parallel:.2f}x",
        "2x; 1.6x",
    ]


def measure_row(op: ortlab.Op, builtin: str, reference: Callable, length: int) -> list[str]:
    feeds = {"x": RNG.standard_normal((1, length), np.float32)}
    builtin_node = make_node(builtin, ["x", "axes"], ["y"], keepdims=0)
    models = {
        "ortlab": make_model([op.node("x", "y")], feeds),
        builtin: make_model([builtin_node], feeds, {"axes": np.array([-1])}),
    }
    factories = {name: create_session_factory(model, feeds) for name, model in models.items()}
    for factory in factories.values():
        verify_result(factory, reference(feeds["x"].astype(np.float64), -1), 1e-4 * length**0.5)
    return [f"{builtin}, {length:,}", *format_speedup(*measure_medians(factories).values()), "1x"]


def create_append_call(capacity: int) -> Callable[[], object]:
    cache = np.zeros((HEAD_COUNT, capacity, HEAD_SIZE), np.float32)
    row = RNG.standard_normal((HEAD_COUNT, HEAD_SIZE), np.float32)
    feeds = {"cache": cache, "row": row, "index": np.array(capacity // 2)}
    options = onnxruntime.SessionOptions()
    ortlab.register(options)
    model = make_model([AppendRow.node(list(feeds), "y")], feeds)
    session = onnxruntime.InferenceSession(model, options)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output("y", values["cache"])

    def append() -> object:
        session.run_with_iobinding(binding)
        return values  # The binding does not keep the arrays alive.

    append()
    np.testing.assert_array_equal(cache[:, capacity // 2], row)
    assert np.count_nonzero(cache) == np.count_nonzero(row)
    return append


def main() -> None:
    heading = ["Scatter-add", "ortlab", "ScatterElements", "`index_add_`", "Over the faster"]
    rows = [measure_scatter(*shape) for shape in SCATTER_SHAPES]
    print_table([*heading, "Two threads over one", "Targets"], rows)
    reductions = (RowSum, "ReduceSum", np.sum), (RowMax, "ReduceMax", np.max)
    rows = [measure_row(*reduction, length) for reduction in reductions for length in ROW_LENGTHS]
    print_table(["One long row", "ortlab", "Built-in", "Speedup", "Target"], rows)
    factories = {capacity: partial(create_append_call, capacity) for capacity in (8192, 128)}
    large, small = measure_medians(factories).values()
    row = [*map(format_duration, (large, small)), f"{large / small:.2f}x", "1.5x or less"]
    print_table(["Append to a cache of 8,192", "Of 128", "Takes", "Target"], [row])


if __name__ == "__main__":
    main()
