import numpy as np
from onnx.helper import make_node

from ortlab import Float
from tests.ops.support import make_model

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
GPU = [CUDA, CPU]

SNAKE = "KERNEL { T s = sin(alpha * x); *out = x + s * s / alpha; }"

RMS_NORM = """
#include <cub/block/block_reduce.cuh>
__global__ void rows(const T *x, const T *weight, T *out, int64_t n, float eps) {
    using Reduce = cub::BlockReduce<T, 256>;
    __shared__ Reduce::TempStorage storage;
    __shared__ T scale;
    x += blockIdx.x * n, out += blockIdx.x * n;
    T total = 0;
    for (int64_t i = threadIdx.x; i < n; i += 256) total += x[i] * x[i];
    total = Reduce(storage).Sum(total);
    if (threadIdx.x == 0) scale = rsqrt(total / n + eps);
    __syncthreads();
    for (int64_t i = threadIdx.x; i < n; i += 256) out[i] = x[i] * scale * weight[i];
}
KERNEL { rows<<<ctx->count, 256, 0, stream>>>(x, weight, out, n, eps); }
"""


def make_launch_source(statement, launch="(out_size + 255) / 256, 256, 0, stream", guard="i < n"):
    """Return a body that launches a kernel over one input, with `statement` on line 3."""
    return f"""__global__ void run(const T *x, T *out, int64_t n) {{
        int64_t i = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
        if ({guard}) {{ {statement} }}
    }}
    KERNEL {{ run<<<{launch}>>>(x, out, out_size); }}"""


def define_snake(op):
    @op()
    def Snake(x: Float[...], alpha: Float[...]) -> Float[...]:
        return x + np.sin(alpha * x) ** 2 / alpha

    return Snake


def define_rms_norm(op):
    @op()
    def RmsNorm(x: Float[..., "n"], weight: Float["n"], *, eps: float = 1e-6) -> Float[..., "n"]:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight

    return RmsNorm


def define_twice(op):
    @op()
    def Twice(x: Float[...]) -> Float[...]:
        return 2 * x

    return Twice


def make_matmul_op_matmul_model(op, x, weights):
    """MatMul, the op and MatMul, in nodes named "before", "it" and "after"."""
    nodes = [
        make_node("MatMul", ["x", "w"], ["a"], "before"),
        op.node(["a"], ["b"], name="it"),
        make_node("MatMul", ["b", "w"], ["y"], "after"),
    ]
    return make_model(nodes, {"x": x}, ["y"], {"w": weights})
