"""The ops that the kernel benchmark times, written as a user would write them."""

import math

import numpy as np

import ortlab
from ortlab import Float

DOMAIN = "ortlab.benchmarks"


@ortlab.op(domain=DOMAIN)
def Gelu(x: Float[...]) -> Float[...]:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@Gelu.kernel
def gelu(x):
    return 0.5 * x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@ortlab.op(domain=DOMAIN)
def SwiGlu(gate: Float[...], up: Float[...]) -> Float[...]:
    return gate / (1 + np.exp(-gate)) * up


@SwiGlu.kernel
def swiglu(gate, up):
    return gate / (1 + math.exp(-gate)) * up


@ortlab.op(domain=DOMAIN)
def Snake(x: Float[...], alpha: Float[...]) -> Float[...]:
    return x + np.sin(alpha * x) ** 2 / alpha


@Snake.kernel
def snake(x, alpha):
    return x + math.sin(alpha * x) ** 2 / alpha


@ortlab.op(domain=DOMAIN)
def RmsNorm(x: Float[..., "n"], weight: Float["n"], *, eps: float = 1e-6) -> Float[..., "n"]:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


@RmsNorm.kernel
def rms_norm(x, weight, out, *, eps):
    total = 0.0
    for i in range(len(x)):
        total += x[i] * x[i]
    scale = 1 / math.sqrt(total / len(x) + eps)
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@ortlab.op(domain=DOMAIN)
def AddLayerNorm(
    x: Float[..., "n"],
    skip: Float[..., "n"],
    weight: Float["n"],
    bias: Float["n"],
    *,
    eps: float = 1e-5,
) -> Float[..., "n"]:
    total = x + skip
    centered = total - total.mean(-1, keepdims=True)
    return centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + eps) * weight + bias


@AddLayerNorm.kernel
def add_layer_norm(x, skip, weight, bias, out, *, eps):
    n = len(x)
    total = 0.0
    for i in range(n):
        out[i] = x[i] + skip[i]
        total += out[i]
    mean = total / n
    squares = 0.0
    for i in range(n):
        squares += (out[i] - mean) ** 2
    scale = 1 / math.sqrt(squares / n + eps)
    for i in range(n):
        out[i] = (out[i] - mean) * scale * weight[i] + bias[i]


@ortlab.op(domain=DOMAIN)
def Softmax(x: Float[..., "n"]) -> Float[..., "n"]:
    powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return powers / powers.sum(-1, keepdims=True)


@Softmax.kernel
def softmax(x, out):
    largest = -math.inf
    for i in range(len(x)):
        largest = max(largest, x[i])
    total = 0.0
    for i in range(len(x)):
        out[i] = math.exp(x[i] - largest)
        total += out[i]
    for i in range(len(x)):
        out[i] /= total


@ortlab.op(domain=DOMAIN)
def Rotary(
    x: Float[..., "2 * h"], cos: Float[..., "h"], sin: Float[..., "h"]
) -> Float[..., "2 * h"]:
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@Rotary.kernel
def rotary(x, cos, sin, out):
    half = len(x) // 2
    for i in range(half):
        out[i] = x[i] * cos[i] - x[i + half] * sin[i]
        out[i + half] = x[i + half] * cos[i] + x[i] * sin[i]


OPS = [Gelu, SwiGlu, Snake, RmsNorm, AddLayerNorm, Softmax, Rotary]
