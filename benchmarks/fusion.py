"""Fused chains against fully optimized ONNX Runtime, with equal thread counts."""

import contextlib
import io
import statistics
from functools import partial

import numpy as np
import onnx
import onnxruntime

import ortlab
from benchmarks.common import (
    format_speedup,
    measure_medians,
    print_table,
)

SIGNAL, CHANNEL = "float[1,128,8192]", "float[1,128,1]"
TOKENS, WIDTH = "float[1,1024,1024]", "float[1024]"
CONSTANTS = """
    one = Constant<value_float=1.0>()  two = Constant<value_float=2.0>()
    three = Constant<value_float=3.0>()  half = Constant<value_float=0.5>()
    eps = Constant<value_float=1e-5>()
"""
NORMALIZED = """
    mean = ReduceMean<axes=[-1]>(x)  centered = Sub(x, mean)  squares = {square}
    variance = ReduceMean<axes=[-1]>(squares)  padded = Add(variance, eps)  stddev = Sqrt(padded)
    normal = Div(centered, stddev)  scaled = Mul({scale})  {result} = Add(scaled, beta)
"""
ADAIN = NORMALIZED.format(
    square="Mul(centered, centered)", scale="gamma, normal", result="{result}"
)
SNAKE = "a = Mul(alpha, {x})  b = Sin(a)  c = Pow(b, two)  d = Mul(inverse, c)  y = Add({x}, d)"
PER_CHANNEL = f"{SIGNAL} x, {CHANNEL} {{}}, {CHANNEL} {{}}"

# Each chain as an exporter writes it, with the tensor layout of the named model.
CHAINS = {
    "Snake (Kokoro, BigVGAN)": (PER_CHANNEL.format("alpha", "inverse"), SNAKE.format(x="x")),
    "AdaIN (Kokoro)": (PER_CHANNEL.format("gamma", "beta"), ADAIN.format(result="y")),
    "AdaIN, then Snake (Kokoro)": (
        PER_CHANNEL.format("gamma", "beta") + f", {CHANNEL} alpha, {CHANNEL} inverse",
        ADAIN.format(result="h") + SNAKE.format(x="h"),
    ),
    "Gated tanh-sigmoid (Piper, WaveNet)": (
        f"{SIGNAL} x, {SIGNAL} gate",
        "a = Tanh(x)  b = Sigmoid(gate)  y = Mul(a, b)",
    ),
    "Mean of branches, LeakyRelu (HiFi-GAN)": (
        f"{SIGNAL} x, {SIGNAL} u, {SIGNAL} v",
        "a = Add(x, u)  b = Add(a, v)  c = Div(b, three)  y = LeakyRelu<alpha=0.1>(c)",
    ),
    "Decomposed LayerNorm (BERT)": (
        f"{TOKENS} x, {WIDTH} gamma, {WIDTH} beta",
        NORMALIZED.format(square="Pow(centered, two)", scale="normal, gamma", result="y"),
    ),
    "Decomposed RMSNorm (Llama)": (
        f"{TOKENS} x, {WIDTH} gamma",
        """squares = Pow(x, two)  mean = ReduceMean<axes=[-1]>(squares)  padded = Add(mean, eps)
        root = Sqrt(padded)  scale = Div(one, root)  normal = Mul(x, scale)
        y = Mul(gamma, normal)""",
    ),
    "Mish (YOLOv4)": (f"{SIGNAL} x", "a = Softplus(x)  b = Tanh(a)  y = Mul(x, b)"),
    "SwiGLU (Llama)": (f"{TOKENS} x, {TOKENS} up", "a = Sigmoid(x)  b = Mul(x, a)  y = Mul(b, up)"),
    "Tanh GELU (GPT-2)": (
        f"{TOKENS} x",
        """k = Constant<value_float=0.044715>()  r = Constant<value_float=0.7978845608>()
        a = Mul(x, half)  b = Pow(x, three)  c = Mul(b, k)  d = Add(x, c)  e = Mul(d, r)
        f = Tanh(e)  g = Add(f, one)  y = Mul(a, g)""",
    ),
}


def make_chain(inputs, body):
    """Return the model and its feeds. Inputs of under 2^20 elements become weights."""
    text = f"chain ({inputs}) => (float[?,?,?] y) {{ {CONSTANTS} {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    random, feeds, graph = np.random.default_rng(0), {}, model.graph
    for value in list(graph.input):
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        array = random.standard_normal(shape, "f4")
        if array.size == 2**20:
            feeds[value.name] = array
        else:
            graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            graph.input.remove(value)
    return model, feeds


def create_baseline_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options)


def fuse_quietly(model, feeds, precision="float32"):
    with contextlib.redirect_stdout(io.StringIO()):
        return ortlab.fuse(model, feeds, precision)


def measure_chain(inputs, body):
    """Return the median seconds of the fused and of the original model."""
    model, feeds = make_chain(inputs, body)
    fused, original = fuse_quietly(model, feeds), model.SerializeToString()
    factories = {
        "fused": lambda: partial(ortlab.Session(fused).run, None, feeds),
        "original": lambda: partial(create_baseline_session(original).run, None, feeds),
    }
    np.testing.assert_allclose(*(factory()() for factory in factories.values()), 1e-3, 1e-4)
    return tuple(measure_medians(factories, 0.3).values())


def measure_chains():
    times = {name: measure_chain(*chain) for name, chain in CHAINS.items()}
    yield from ([name, *format_speedup(*pair), "not slower"] for name, pair in times.items())
    mean = statistics.geometric_mean(original / fused for fused, original in times.values())
    yield ["Geometric mean of the chains", "", "", f"{mean:.2f}x", "4x"]


if __name__ == "__main__":
    print_table(["Case", "Fused", "Original", "Speedup", "Target"], measure_chains())
