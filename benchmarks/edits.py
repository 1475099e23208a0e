"""Latency from an edit to its result, hot-swap latency, and import time."""

import compileall
import gc
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import ortlab
from benchmarks.common import (
    MODELS,
    build_lite_library,
    format_speedup,
    make_minilm_feeds,
    print_table,
)
from benchmarks.ops import Softmax
from ortlab.profiling.timing import format_duration, time_call

IMPORTS = "import math, numpy as np, ortlab; from ortlab import Float"
CALL = "Edited(x, x[0])"
NUMPY = """
@ortlab.op
def Edited(x: Float[..., "n"], weight: Float["n"]) -> Float[..., "n"]:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * weight
"""
PYTHON = """
@Edited.kernel
def normalize_row(x, weight, out):
    total = 0.0
    for i in range(len(x)):
        total += x[i] * x[i]
    scale = 1 / math.sqrt(total / len(x) + EPS)
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]
"""
C = """
Edited.native('''#include <tgmath.h>
KERNEL {
    T total = 0;
    for (int64_t i = 0; i < n; i++) total += x[i] * x[i];
    T scale = 1 / sqrt(total / n + EPS);
    for (int64_t i = 0; i < n; i++) out[i] = x[i] * scale * weight[i];
}''')
"""


def measure_median(call: Callable[[], object], count: int) -> float:
    """Return the median seconds of `count` calls, after one warm-up call."""
    return statistics.median([time_call(call) for _ in range(count + 1)][1:])


def create_cell_runner() -> Callable[[str], None]:
    """Return a function that runs a cell with a new constant, so that no build is cached."""
    namespace = {"x": np.ones((4, 64), np.float32)}
    exec(IMPORTS, namespace)
    serials = itertools.count(1)
    return lambda cell: exec(cell.replace("EPS", f"{next(serials)}e-6") + CALL, namespace)


def measure_edits(run_cell: Callable[[str], None]) -> Iterator[list[str]]:
    baseline = measure_median(build_lite_library, 3) if build_lite_library() else None
    for name, cell, target in (("NumPy", NUMPY, "100x"), ("Python", PYTHON, "5x"), ("C", C, "10x")):
        seconds = measure_median(partial(run_cell, cell), 9)
        unmeasured = [format_duration(seconds), "set ORT_HEADER", ""]
        cells = format_speedup(seconds, baseline) if baseline else unmeasured
        yield [f"Edit to result, {name}", "compiling a C++ lite op", *cells, target]


def get_resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def print_build_memory(run_cell: Callable[[str], None], build_count: int = 40) -> None:
    run_cell(NUMPY)
    for name, cell in (("Python", PYTHON), ("C", C)):
        before = get_resident_bytes()
        for _ in range(build_count):
            run_cell(cell)
        kilobytes = (get_resident_bytes() - before) / build_count / 1e3
        print(f"Each of {build_count} new {name} builds adds {kilobytes:.0f} kB to the process.")


def measure_hot_swap() -> list[str]:
    """The cost of a hot swap is the time of `use`, plus the time that it adds to the next run."""
    model = ortlab.replace(hf_hub_download(*MODELS["MiniLM"]), "Softmax", Softmax)
    content = model.SerializeToString()
    load = measure_median(lambda: onnxruntime.InferenceSession(content, ortlab.register()), 5)
    run = partial(ortlab.Session(model).run, None, make_minilm_feeds(np.ones((1, 4), np.int64)))
    costs = [time_call(lambda: (Softmax.use("softmax"), run())) - time_call(run) for _ in range(60)]
    cells = format_speedup(statistics.median(costs), load)
    return ["Hot swap in MiniLM", "creating the session", *cells, "50x"]


def time_import(names: str) -> float:
    source = f"from time import perf_counter as now; t = now(); import {names}; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", source]))


def measure_import() -> list[str]:
    compileall.compile_dir(Path(ortlab.__file__).parent, quiet=1)  # As an installation does.
    pairs = [(time_import("ortlab"), time_import("onnx, onnxruntime")) for _ in range(11)]
    cells = format_speedup(*map(statistics.median, zip(*pairs, strict=True)))
    return ["`import ortlab`", "`import onnx, onnxruntime`", *cells, "0.77x (1.3x the time)"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["ORTLAB_CACHE_DIR"]:
        cell_runner = create_cell_runner()
        rows = list(measure_edits(cell_runner))
        print_build_memory(cell_runner)
        rows += [measure_hot_swap(), measure_import()]
    print_table(["Case", "Baseline", "ortlab time", "Baseline time", "Speedup", "Target"], rows)
