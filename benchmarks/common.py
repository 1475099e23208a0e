"""Helpers shared by the benchmarks."""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import ortlab
from ortlab.profiling.timing import BenchmarkFactory, Key, format_duration, time_calls

Feeds = dict[str, np.ndarray]

# Hugging Face repository and file.
MODELS = {
    "Kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "Piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "MiniLM": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
}

LITE_SOURCE = """
#define ORT_API_MANUAL_INIT
#include "onnxruntime_lite_custom_op.h"
using namespace Ort::Custom;

static void add_one(const Tensor<float> &x, Tensor<float> &y) {
  float *out = y.Allocate(x.Shape());
  const float *in = x.Data();
  for (int64_t i = 0, n = x.NumberOfElement(); i < n; i++) out[i] = in[i] + 1;
}

extern "C" OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  Ort::InitApi(base->GetApi(ORT_API_VERSION));
  static std::unique_ptr<OrtLiteCustomOp> op{
      CreateLiteCustomOp("Lite", "CPUExecutionProvider", add_one)};
  static Ort::CustomOpDomain domain = [] {
    Ort::CustomOpDomain result{"lite"};
    result.Add(op.get());
    return result;
  }();
  Ort::UnownedSessionOptions(options).Add(domain);
  return nullptr;
}
"""


def build_lite_library() -> Path | None:
    """Build `x + 1` with ONNX Runtime's C++ lite API. Return None if ORT_HEADER is not set."""
    header = Path(os.environ.get("ORT_HEADER", ""))
    if not header.is_file():
        return None
    library = Path(tempfile.mkdtemp(prefix="ortlab-lite-"), "liblite.so")
    command = f"c++ -std=c++17 -O3 -march=native -shared -fPIC -x c++ - -o {library}".split()
    subprocess.run([*command, f"-I{header.parent}"], input=LITE_SOURCE, text=True, check=True)
    return library


def make_model(nodes: list[onnx.NodeProto], feeds: Feeds, weights: Feeds | None = None) -> bytes:
    """Return a serialized model whose output is the first output of the last node."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    output = helper.make_tensor_value_info(
        nodes[-1].output[0], inputs[0].type.tensor_type.elem_type, None
    )
    initializers = [onnx.numpy_helper.from_array(x, name) for name, x in (weights or {}).items()]
    opsets = {"": 23} | {node.domain: 1 for node in nodes if node.domain}
    return helper.make_model(
        helper.make_graph(nodes, "benchmark", inputs, [output], initializers),
        ir_version=11,
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
    ).SerializeToString()


def create_session_factory(
    model: bytes, feeds: Feeds, threads: int = 0, library: str | Path | None = None
) -> BenchmarkFactory:
    """Time `model` in an `InferenceSession` with ortlab's ops, or with those of `library`."""

    def create_call() -> partial[object]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        if library:
            options.register_custom_ops_library(str(library))
        else:
            ortlab.register(options)
        return partial(onnxruntime.InferenceSession(model, options).run, None, feeds)

    return create_call


def make_minilm_feeds(ids: np.ndarray) -> Feeds:
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def measure_medians(
    factories: Mapping[Key, BenchmarkFactory], seconds: float = 0.12, rounds: int = 3
) -> dict[Key, float]:
    return {key: timing.median for key, timing in time_calls(factories, seconds, rounds).items()}


def format_speedup(candidate: float, baseline: float) -> list[str]:
    """Return table cells for both durations, and for the speedup of `candidate`."""
    return [format_duration(candidate), format_duration(baseline), f"{baseline / candidate:.2f}x"]


def print_table(heading: list[str], rows: Iterable[list[str]]) -> None:
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
