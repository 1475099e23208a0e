"""Per-node overhead of each kind of kernel, against a built-in op, C++ and `onnx_op`."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import onnxruntime_extensions as extensions
from onnx.helper import make_node

import ortlab
from benchmarks.common import (
    build_lite_library,
    create_session_factory,
    format_speedup,
    make_model,
    measure_medians,
    print_table,
)
from ortlab import Float
from ortlab.profiling.timing import format_duration

CHAIN_LENGTH = 200
TINY = np.ones(4, np.float32)
LARGE = np.random.default_rng(0).standard_normal(1_000_000, np.float32)
ONE = {"one": np.ones((), np.float32)}

NodeFactory = Callable[[str, str], onnx.NodeProto]


def define_add_one(name: str) -> ortlab.Op:
    @ortlab.op(name=name)
    def add_one(x: Float[...]) -> Float[...]:
        return x + 1

    return add_one


@extensions.onnx_op(
    op_type="PyPlus", inputs=[extensions.PyOp.dt_float], outputs=[extensions.PyOp.dt_float]
)
def add_one_with_extensions(x):
    return x + 1


def get_node_factories() -> dict[str, tuple[NodeFactory, str | None]]:
    """Return, for each implementation of `x + 1`, its node factory and its custom-op library."""
    numpy_op, python_op, c_op = (
        define_add_one("Body"),
        define_add_one("Python"),
        define_add_one("C"),
    )
    python_op.kernel(lambda x: x + 1)
    c_op.native("KERNEL { *out = x + 1; }")
    factories: dict[str, tuple[NodeFactory, str | None]] = {
        "built-in Add": (lambda x, y: make_node("Add", [x, "one"], [y]), None),
        "onnx_op": (
            lambda x, y: make_node("PyPlus", [x], [y], domain="ai.onnx.contrib"),
            extensions.get_library_path(),
        ),
        "ortlab NumPy": (numpy_op.node, None),
        "ortlab Python": (python_op.node, None),
        "ortlab C": (c_op.node, None),
    }
    if library := build_lite_library():
        factories["C++ lite op"] = (
            lambda x, y: make_node("Lite", [x], [y], domain="lite"),
            str(library),
        )
    return factories


def print_node_costs() -> None:
    factories, node_factories = {}, get_node_factories()
    for name, (create_node, library) in node_factories.items():
        for length, x in ((1, TINY), (1 + CHAIN_LENGTH, TINY), (1, LARGE)):
            nodes = [create_node(f"t{index}", f"t{index + 1}") for index in range(length)]
            model = make_model(nodes, {"t0": x}, ONE)
            factory = create_session_factory(model, {"t0": x}, library=library)
            np.testing.assert_array_equal(factory()()[0], x + length)
            factories[name, length, x.size] = factory
    times, per_node, large = measure_medians(factories, 0.6, 6), {}, {}
    for name in node_factories:
        single, chained, large[name] = (time for key, time in times.items() if key[0] == name)
        per_node[name] = (chained - single) / CHAIN_LENGTH
    rows = [[name, format_duration(per_node[name]), format_duration(large[name])] for name in large]
    print_table(["`x + 1` as", "A node, on 4 floats", "1M floats"], rows)
    rows = []
    for case, costs, candidate, baseline, target in (
        ("A node", per_node, "ortlab Python", "C++ lite op", "1x"),
        ("A node", per_node, "ortlab C", "C++ lite op", "1x"),
        ("A node", per_node, "ortlab NumPy", "onnx_op", "1x"),
        ("1M floats", large, "ortlab NumPy", "onnx_op", "150x"),
    ):
        speedup = baseline in costs and f"{costs[baseline] / costs[candidate]:.2f}x"
        rows.append([case, candidate, baseline, speedup or "set ORT_HEADER", target])
    print_table(["Case", "Candidate", "Baseline", "Speedup", "Target"], rows)


def print_thread_scaling(silu: ortlab.Op) -> None:
    model = make_model([silu.node("x", "y")], {"x": LARGE})
    factories = {count: create_session_factory(model, {"x": LARGE}, count) for count in (2, 1)}
    cells = format_speedup(*measure_medians(factories, 1, 5).values())
    heading = ["Case", "Two threads", "One thread", "Speedup", "Target"]
    print_table(heading, [["Compiled SiLU, 1M floats", *cells, "1.6x"]])


def measure_interfaces(node: onnx.NodeProto, x: np.ndarray, op: ortlab.Op | None) -> list[str]:
    model, feeds = make_model([node], {"x": x}), {"x": x}
    factories = {
        "InferenceSession": create_session_factory(model, feeds),
        "Session": lambda: partial(ortlab.Session(model).run, None, feeds),
    }
    if op:
        factories["Op"] = lambda: partial(op, x)
    baseline, session, *direct = measure_medians(factories, 0.6, 6).values()
    cells = format_duration(baseline), format_duration(session), *map(format_duration, direct)
    ratio = f"{session / baseline:.2f}x"
    return [*cells, ratio, ""] if op else [*cells, "", ratio, "1.1x or less"]


def main() -> None:
    @ortlab.op
    def Silu(x: Float[...]) -> Float[...]: ...

    print_node_costs()
    Silu.kernel(lambda x: x / (1 + math.exp(-x)))
    print_thread_scaling(Silu)
    rows = [
        ["Built-in Neg, 4 floats", *measure_interfaces(make_node("Neg", ["x"], ["y"]), TINY, None)],
        ["Compiled SiLU, 4 floats", *measure_interfaces(Silu.node("x", "y"), TINY, Silu)],
        ["Compiled SiLU, 1M floats", *measure_interfaces(Silu.node("x", "y"), LARGE, Silu)],
    ]
    interfaces = "`InferenceSession.run`", "`Session.run`", "`Op(...)`"
    print_table(["Model", *interfaces, "`Session` takes", "Target"], rows)


if __name__ == "__main__":
    main()
