"""Whole models: `fuse` beside unmodified ONNX Runtime and OpenVINO, on the same threads.

Run as `python -m benchmarks.models [--library] [--second-size] [name ...]`. OpenVINO is timed if it
is installed: `pip install --no-deps openvino` leaves out its telemetry package.
"""

import argparse
import importlib.util
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import ortlab
from benchmarks.common import Feeds, print_table
from benchmarks.fusion import create_baseline_session, fuse_quietly
from benchmarks.model_zoo import MAIN_MODELS, load_model
from ortlab.compiler.targets import get_host_target
from ortlab.profiling.timing import format_duration, sample_interleaved, time_call

BASELINE = "ONNX Runtime"
PRECISIONS = ["float32", *["bfloat16"] * get_host_target().has_bfloat16_products]
CHAOTIC_MODELS = ("Kokoro",)  # Its phase amplifies rounding, so only its spectrum is compared.
Runs = dict[str, Callable[[], Any]]

OPEN_PROBE = """
import json, pickle, re, sys, time, onnxruntime
path, runtime, feeds = *sys.argv[1:], pickle.load(sys.stdin.buffer)
onnxruntime.set_default_logger_severity(3)
open_session = __import__("ortlab").Session if runtime == "ortlab" else onnxruntime.InferenceSession
start = time.perf_counter()
session = open_session(path)
session.run(None, feeds)
seconds = time.perf_counter() - start
session.run(None, feeds)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([seconds, int(peak)]))
"""


def create_openvino_runs(path: str, feeds: Feeds) -> Runs:
    if not importlib.util.find_spec("openvino"):
        return {}
    import openvino

    runs = {}
    for precision, hint in zip(PRECISIONS, ("f32", "bf16"), strict=False):
        config = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": os.cpu_count()}
        request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
        runs[f"OpenVINO {precision}"] = partial(request.infer, feeds, share_outputs=True)
    return runs


def create_library_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.register_custom_ops_library(str(ortlab.export(path, path.with_suffix(".so")).path))
    return onnxruntime.InferenceSession(path, options)


def sample_run(run: Callable[[], Any]) -> list[float]:
    time.sleep(0.05)  # Lets the other session's threads stop spinning.
    return [time_call(run)]


def measure_runs(runs: Runs) -> dict[str, float]:
    samplers = [partial(sample_run, run) for run in runs.values()]
    samples = sample_interleaved(samplers, 30, min_rounds=6, budget_seconds=7)
    return {name: statistics.median(times[1:]) for name, times in zip(runs, samples, strict=True)}


def compute_spectrum(wave: np.ndarray) -> np.ndarray:
    """Return the level in decibels of each of 32 bands, averaged over time."""
    frames = np.lib.stride_tricks.sliding_window_view(wave.ravel(), 1024)[::512]
    power = np.abs(np.fft.rfft(frames * np.hanning(1024))[:, :512]) ** 2
    return 10 * np.log10(power.reshape(-1, 32, 16).sum(-1) + 0.01).mean(0)


def compute_error(name: str, expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the relative root-mean-square error, or else the spectra's distance in decibels."""
    if name in CHAOTIC_MODELS or expected.shape != actual.shape:
        return float(abs(compute_spectrum(actual) - compute_spectrum(expected)).mean())
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def measure_opening(path: str | Path, runtime: str, feeds: Feeds) -> list[float]:
    """Return the seconds to open and first run the model in a new process, and the peak memory."""
    command = [sys.executable, "-c", OPEN_PROBE, str(path), runtime]
    return json.loads(subprocess.check_output(command, input=pickle.dumps(feeds)))


def measure_model(name: str, size_index: int, directory: Path, has_library: bool) -> dict[str, Any]:
    """Runs in a process of its own, whose build cache is empty."""
    path, feeds = load_model(name, size_index)
    # A model with dynamic shapes is fused for the first size, even if it runs at the second.
    tuning_feeds = feeds if path != load_model(name)[0] else load_model(name)[1]
    result: dict[str, Any] = {"fuse seconds": {}, "errors": {}}
    for precision in PRECISIONS:
        start = time.monotonic()
        fused = fuse_quietly(path, tuning_feeds, precision)
        result["fuse seconds"][precision] = time.monotonic() - start
        onnx.save(fused, directory / f"{precision}.onnx")
    sessions = {BASELINE: create_baseline_session(path)}
    sessions |= {key: ortlab.Session(directory / f"{key}.onnx") for key in PRECISIONS}
    if has_library:
        sessions["library"] = create_library_session(directory / "float32.onnx")
    runs: Runs = {key: partial(session.run, None, feeds) for key, session in sessions.items()}
    expected = runs[BASELINE]()[0]
    result["errors"] = {key: compute_error(name, expected, run()[0]) for key, run in runs.items()}
    if not result["errors"]["float32"] < (2 if name in CHAOTIC_MODELS else 1e-3):
        raise AssertionError(f"{name} has an error of {result['errors']['float32']}")
    result["seconds"] = measure_runs(runs | create_openvino_runs(path, feeds))
    fused_open = measure_opening(directory / "float32.onnx", "ortlab", feeds)
    result["opening"] = np.divide(fused_open, measure_opening(path, "plain", feeds)).tolist()
    return result


def run_child(name: str, options: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "benchmarks.models", "--child", directory, *options, name]
        environment = os.environ | {"ORTLAB_CACHE_DIR": str(Path(directory, "cache"))}
        output = subprocess.check_output(command, env=environment, text=True)
    print(name, line := output.splitlines()[-1], file=sys.stderr, flush=True)
    return json.loads(line)


def print_results(results: dict[str, dict[str, Any]]) -> None:
    times = {name: result["seconds"] for name, result in results.items()}
    columns = [key for key in next(iter(times.values())) if key != BASELINE]
    ratios = {name: [row[BASELINE] / row[key] for key in columns] for name, row in times.items()}
    rows = [
        [name, format_duration(times[name][BASELINE]), *(f"{ratio:.2f}x" for ratio in row)]
        for name, row in ratios.items()
    ]
    means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    rows.append(["Geometric mean", "", *(f"{mean:.2f}x" for mean in means)])
    headings = [f"`fuse` {key}" if key in PRECISIONS else key for key in columns]
    print_table(["Model", BASELINE, *headings], rows)
    headings = [*(f"Error in {key}" for key in PRECISIONS), "Cold `fuse`", "Opening", "Peak memory"]
    rows = [
        [
            name,
            *(f"{result['errors'][key]:.1g}" for key in PRECISIONS),
            f"{result['fuse seconds']['float32']:.0f} s",
            *(f"{ratio:.2f}x" for ratio in result["opening"]),
        ]
        for name, result in results.items()
    ]
    print_table(["Model", *headings], rows)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=MAIN_MODELS)
    parser.add_argument("--library", action="store_true", help="also time an exported library")
    parser.add_argument("--second-size", action="store_true", help="use the second input size")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        (name,), size_index = arguments.names, int(arguments.second_size)
        print(json.dumps(measure_model(name, size_index, arguments.child, arguments.library)))
        return
    options = ["--library"] * arguments.library + ["--second-size"] * arguments.second_size
    print_results({name: run_child(name, options) for name in arguments.names})


if __name__ == "__main__":
    main()
