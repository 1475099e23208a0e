"""Flash attention in plain Python: its speed, its memory, and the latency of an edit."""

import inspect
import itertools
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import helper

import ortlab
from benchmarks.common import (
    Feeds,
    build_lite_library,
    create_session_factory,
    format_speedup,
    make_model,
    measure_medians,
    print_table,
)
from benchmarks.edits import measure_median
from ortlab import Float32
from ortlab.profiling.timing import format_duration

Queries, Keys = Float32[..., "s", "d"], Float32[..., "t", "d"]
KEY_BLOCK = 512
# Heads, tokens and head size.
SHAPES = ((12, 256, 32), (12, 512, 64), (6, 777, 80), (4, 1024, 128), (2, 4096, 64))


def attend(q: Queries, k: Keys, v: Keys, *, causal: bool = False) -> Queries:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        is_visible = np.arange(q.shape[-2])[:, None] >= np.arange(k.shape[-2])
        scores = np.where(is_visible, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def flash(q, k, v, out, *, causal, s_start, t, d):
    queries = q * np.float32(math.log2(math.e) / math.sqrt(d))
    offsets, totals = np.zeros(len(q), np.float32), np.zeros(len(q), np.float32)
    for start in range(0, min(t, s_start + len(q)) if causal else t, KEY_BLOCK):
        stop = min(start + KEY_BLOCK, min(t, s_start + len(q)) if causal else t)
        scores = queries @ k[start:stop].T
        for i in range(len(q)):
            count = max(s_start + i + 1 - start, 0) if causal else stop - start
            row, scores[i, count:] = scores[i, :count], 0
            for attempt in range(2):  # Any offset gives the same softmax, so keep one that is safe.
                offset, total = offsets[i], 0.0
                for j in range(len(row)):
                    row[j] = np.exp2(row[j] - offset)
                    total += row[j]
                if 1e-10 < totals[i] + total < 1e10 or attempt or not len(row):
                    break
                np.matmul(queries[i], k[start : start + len(row)].T, out=row)
                offsets[i] = max(row.max(), offset + np.log2(totals[i]))
                decay = np.exp2(offset - offsets[i]) if totals[i] else np.float32(0)
                out[i], totals[i] = out[i] * decay, totals[i] * decay
            totals[i] += total
        out += scores @ v[start:stop]
    for i in range(len(q)):
        out[i] /= totals[i]


Flash = ortlab.op(domain="benchmark", name="Flash")(attend)
Compiled = ortlab.op(domain="benchmark", name="Compiled")(attend)
define_flash_kernel = Flash.kernel(tile={"s": 192})
define_flash_kernel(flash)


def generate_feeds(heads: int, tokens: int, size: int) -> Feeds:
    arrays = np.random.default_rng(0).standard_normal((3, 1, heads, tokens, size), np.float32)
    return dict(zip("qkv", arrays, strict=True))


def merge_heads(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.swapaxes(1, 2)).reshape(1, x.shape[2], -1)


def make_op_model(op: ortlab.Op, feeds: Feeds, causal: bool) -> bytes:
    return make_model([op.node(list(feeds), ["y"], causal=causal)], feeds)


def make_baselines(feeds: Feeds, causal: bool) -> dict[str, tuple[bytes, Feeds]]:
    """Return each built-in form, with the feeds in the layout that it prefers."""
    _, heads, tokens, size = feeds["q"].shape
    weights = {"scale": np.array(size**-0.5, np.float32)}
    if causal:
        weights["mask"] = np.triu(np.full((tokens, tokens), -np.inf, np.float32), 1)
    decomposed = [
        helper.make_node("Transpose", ["k"], ["columns"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["q", "columns"], ["product"]),
        helper.make_node("Mul", ["product", "scale"], ["scores"]),
        *[helper.make_node("Add", ["scores", "mask"], ["masked"])] * causal,
        helper.make_node("Softmax", ["masked" if causal else "scores"], ["weights"]),
        helper.make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    attention = helper.make_node("Attention", list(feeds), ["y"], is_causal=int(causal))
    attributes = {"num_heads": heads, "unidirectional": int(causal), "domain": "com.microsoft"}
    multi_head = helper.make_node("MultiHeadAttention", list(feeds), ["y"], **attributes)
    merged_feeds = {name: merge_heads(x) for name, x in feeds.items()}
    return {
        "decomposed graph": (make_model(decomposed, feeds, weights), feeds),
        "Attention": (make_model([attention], feeds), feeds),
        "MultiHeadAttention": (make_model([multi_head], merged_feeds), merged_feeds),
    }


def measure_speed(library: Path) -> Iterator[list[str]]:
    for shape, causal in itertools.product(SHAPES, (False, True)):
        feeds = generate_feeds(*shape)
        baselines, flash_model = make_baselines(feeds, causal), make_op_model(Flash, feeds, causal)
        factories = {name: create_session_factory(*pair) for name, pair in baselines.items()} | {
            "session": create_session_factory(flash_model, feeds),
            "library": create_session_factory(flash_model, feeds, library=library),
            "compile": create_session_factory(make_op_model(Compiled, feeds, causal), feeds),
            "call": lambda feeds=feeds, causal=causal: lambda: [Flash(**feeds, causal=causal)],
        }
        expected = attend(**feeds, causal=causal)
        for name, factory in factories.items():
            (actual,) = factory()()
            reference = expected if actual.ndim == expected.ndim else merge_heads(expected)
            np.testing.assert_allclose(actual, reference, atol=1e-4, err_msg=name)
        seconds = measure_medians(factories)
        fastest = min(baselines, key=seconds.get)
        case = "{} heads, {} tokens, size {}".format(*shape) + ", causal" * causal
        others = [seconds[fastest] / seconds[name] for name in ("call", "library", "compile")]
        cells = format_speedup(seconds["session"], seconds[fastest])
        yield [case, fastest, *cells, "1.3x", *(f"{speedup:.2f}x" for speedup in others)]


MEMORY_PROBE = """
import re, sys, numpy as np, onnxruntime
def get_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(sys.argv[1])
session = onnxruntime.InferenceSession(sys.stdin.buffer.read(), options)
feeds = {x.name: np.ones(x.shape, np.float32) for x in session.get_inputs()}
before = get_peak_bytes()
session.run(None, feeds)
print(get_peak_bytes() - before)
"""


def measure_memory(library: Path) -> Iterator[list[str]]:
    """The growth of a new process's peak resident memory in one run, including the output."""
    for tokens in (1024, 2048, 4096, 8192):
        feeds = generate_feeds(2, tokens, 64)
        baseline, _ = make_baselines(feeds, causal=False)["decomposed graph"]
        command = [sys.executable, "-c", MEMORY_PROBE, str(library)]
        models = make_op_model(Flash, feeds, causal=False), baseline
        peaks = [int(subprocess.check_output(command, input=model)) for model in models]
        yield [str(tokens), *(f"{peak / 1e6:.1f} MB" for peak in peaks)]


def measure_edit() -> list[str]:
    """Each edit changes the block size, so that no build is cached."""
    feeds, block_sizes = generate_feeds(1, 64, 32), itertools.count(KEY_BLOCK + 1)

    def run_edit() -> None:
        namespace = {"math": math, "np": np, "KEY_BLOCK": next(block_sizes)}
        exec(inspect.getsource(flash), namespace)
        define_flash_kernel(namespace["flash"])
        Flash(**feeds)

    seconds = measure_median(run_edit, 3)
    if not build_lite_library():
        return [format_duration(seconds), "set ORT_HEADER", ""]
    return format_speedup(seconds, measure_median(build_lite_library, 2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.environ["ORTLAB_CACHE_DIR"] = directory
        Compiled.compile()
        library_path = ortlab.export(Flash, Path(directory, "libflash.so")).path
        heading = ["Case", "Fastest built-in", "ortlab time", "Baseline time", "Speedup", "Target"]
        heading += ["As `Op(...)`", "As a library", "From `Op.compile`"]
        print_table(heading, measure_speed(library_path))
        print_table(["Tokens", "Flash attention", "Decomposed graph"], measure_memory(library_path))
        edit_row = ["Edit to result, flash attention", "compiling a C++ lite op", *measure_edit()]
        print_table(["Case", "Baseline", *heading[2:6]], [[*edit_row, "1x"]])
