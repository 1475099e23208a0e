"""The ops of notebooks/gallery, against their alternatives."""

import itertools
import json
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx

import ortlab
from benchmarks.common import (
    Feeds,
    create_session_factory,
    format_speedup,
    make_model,
    measure_medians,
    print_table,
)
from ortlab.profiling.timing import BenchmarkFactory

GALLERY = Path(__file__).parents[1] / "notebooks" / "gallery"


class Case(NamedTuple):
    op: str
    size: str
    candidate: BenchmarkFactory
    baselines: dict[str, tuple[BenchmarkFactory, int | None]]  # With the target speedup.


def load_notebook(name: str) -> SimpleNamespace:
    """Run the cells tagged `definitions`, and return their namespace."""
    namespace: dict[str, Any] = {"__name__": name}
    for cell in json.loads((GALLERY / f"{name}.ipynb").read_bytes())["cells"]:
        if "definitions" in cell["metadata"].get("tags", ()):
            exec("".join(cell["source"]), namespace)
    return SimpleNamespace(**namespace)


def bind_node(
    op: ortlab.Op, feeds: Feeds, weights: Feeds | None = None, **attributes: Any
) -> BenchmarkFactory:
    """Return a factory for `InferenceSession.run` on a model with one node of `op`."""
    single_node = op.node([*feeds, *(weights or {})], ["y"], **attributes)
    model = onnx.load_from_string(make_model([single_node], feeds, weights))
    model.graph.output[0].ClearField("type")
    return bind_model(model, feeds)


def bind_model(model: onnx.ModelProto, feeds: Feeds) -> BenchmarkFactory:
    return create_session_factory(model.SerializeToString(), feeds)


def bind_function(
    function: Callable[..., object], *arguments: Any, **keywords: Any
) -> BenchmarkFactory:
    """Return a factory for a direct call, which has none of ONNX Runtime's overhead."""
    return lambda: partial(function, *arguments, **keywords)


def bind_reference(op: ortlab.Op, feeds: Feeds, **attributes: Any) -> BenchmarkFactory:
    return bind_function(op.kernels["numpy"].function, **feeds, **attributes)


def cycle_last_argument(factory: BenchmarkFactory, last_arguments: list[Any]) -> BenchmarkFactory:
    """Return `factory` with the last argument of its call cycling through `last_arguments`."""

    def create_call() -> Callable[[], object]:
        first, arguments = factory(), itertools.cycle(last_arguments)
        function = partial(first.func, *first.args[:-1])
        return lambda: function(next(arguments))

    return create_call


def make_selective_scan_cases() -> Iterator[Case]:
    notebook = load_notebook("selective_scan")
    for length, channels in ((64, 256), (512, 1536)):
        feeds = notebook.example(length, channels)
        baselines = {"ONNX Loop": (bind_model(notebook.loop, feeds), 12 if length == 512 else None)}
        size = f"length {length}, {channels} channels"
        yield Case("Selective scan", size, bind_node(notebook.SelectiveScan, feeds), baselines)


def make_small_matrix_cases() -> Iterator[Case]:
    notebook = load_notebook("small_matrices")
    for count, n in ((256, 3), (50_000, 4), (10_000, 8)):
        a, b = notebook.example(count, n)
        size, feeds = f"{count:,} of {n} by {n}", {"a": a, "b": b}
        baselines = {"NumPy": (bind_reference(notebook.Solve, feeds), 2)}
        yield Case("Solve", size, bind_node(notebook.Solve, feeds), baselines)
        baselines = {
            "NumPy": (bind_function(np.linalg.inv, a), 2),
            "com.microsoft::Inverse": (bind_model(notebook.contrib, {"a": a}), 2),
        }
        yield Case("Inverse", size, bind_node(notebook.Inverse, {"a": a}), baselines)


def make_rotated_nms_cases() -> Iterator[Case]:
    notebook = load_notebook("rotated_nms")
    for count in (100, 5000):
        feeds = dict(zip(("boxes", "scores"), notebook.example(count), strict=True))
        baselines = {"NumPy body": (bind_reference(notebook.RotatedNms, feeds), 20)}
        candidate = bind_node(notebook.RotatedNms, feeds)
        yield Case("Rotated NMS", f"{count:,} boxes", candidate, baselines)


def make_searchsorted_cases() -> Iterator[Case]:
    notebook = load_notebook("searchsorted")
    for count, row_count, batches in ((255, 4, 32), (100_000, 1000, 1)):
        edges, values = notebook.example(count, row_count * batches)
        # Vary the values, or the branch predictor learns every comparison.
        parts = np.split(values, batches)
        feeds = [{"edges": edges, "values": part} for part in parts]
        candidate = cycle_last_argument(bind_node(notebook.SearchSorted, feeds[0]), feeds)
        baseline = cycle_last_argument(bind_function(np.searchsorted, edges, parts[0]), parts)
        size = f"{parts[0].size:,} values, {count:,} edges"
        yield Case("searchsorted", size, candidate, {"NumPy": (baseline, 2)})


def make_farthest_points_cases() -> Iterator[Case]:
    notebook = load_notebook("farthest_points")
    for clouds, points, k in ((1, 1024, 128), (4, 16_384, 512)):
        feeds = {"points": notebook.example(clouds, points)}
        baselines = {"NumPy body": (bind_reference(notebook.FarthestPoints, feeds, k=k), 5)}
        size = f"{k} of {points:,} points, batch {clouds}"
        yield Case(
            "Farthest points", size, bind_node(notebook.FarthestPoints, feeds, k=k), baselines
        )


def make_int4_matvec_cases() -> Iterator[Case]:
    notebook = load_notebook("int4_matvec")
    for n in (512, 1056, 4096):
        x, weights, scales = notebook.example(n, n)
        matrix = (notebook.unpack(weights) * scales[..., None]).reshape(n, n)
        models = {
            "Dequantize, then MatMul": (notebook.dequantising(weights, scales), 2),
            "MatMul on float32 weights": (notebook.graph("y = MatMul(x, w)", w=matrix.T), None),
            "MatMulNBits": (notebook.n_bits(weights, scales), None),
        }
        baselines = {
            name: (bind_model(model, {"x": x}), target) for name, (model, target) in models.items()
        }
        candidate = bind_node(notebook.Int4MatVec, {"x": x}, {"weights": weights, "scales": scales})
        yield Case("4-bit matrix times vector", f"{n} by {n}", candidate, baselines)
        constants = {"weights": weights, "scales": scales}
        candidate = bind_node(notebook.QuantizedMatVec, {"x": x}, constants)
        baseline = bind_model(notebook.n_bits(weights, scales, 4), {"x": x})
        np.testing.assert_allclose(candidate()()[0], baseline()()[0], atol=0.05)
        baselines = {"MatMulNBits, x rounded to 8 bits": (baseline, 1)}
        yield Case("4-bit matrix times 8-bit vector", f"{n} by {n}", candidate, baselines)


def make_hash_text_cases() -> Iterator[Case]:
    notebook = load_notebook("hash_text")

    def hash_rows(rows: list[bytes]) -> list[int]:
        return [zlib.crc32(row) % (1 << 20) for row in rows]

    for count in (100, 10_000):
        texts, size = notebook.example(count), f"{count:,} strings"
        baselines = {"Python": (bind_function(notebook.in_python, texts), None)}
        yield Case(
            "Normalize and hash", size, bind_node(notebook.HashText, {"text": texts}), baselines
        )
        baselines = {
            "Python": (bind_function(hash_rows, list(map(notebook.normalised, texts))), None)
        }
        yield Case(
            "Hash bytes",
            size,
            bind_node(notebook.HashBytes, {"utf8": notebook.padded(texts)}),
            baselines,
        )


CASE_GENERATORS = [function for name, function in globals().items() if name.endswith("_cases")]


def measure_case(case: Case) -> Iterator[list[str]]:
    factories = {name: factory for name, (factory, _) in case.baselines.items()}
    seconds = measure_medians({"": case.candidate} | factories, 0.45)
    for name, (_, target) in case.baselines.items():
        status = (
            f"{target}x" + ", missed" * (seconds[name] < target * seconds[""]) if target else ""
        )
        yield [case.op, case.size, name, *format_speedup(seconds[""], seconds[name]), status]


if __name__ == "__main__":
    cases = (case for make_cases in CASE_GENERATORS for case in make_cases())
    heading = ["Op", "Input", "Baseline", "ortlab time", "Baseline time", "Speedup", "Target"]
    print_table(heading, (row for case in cases for row in measure_case(case)))
