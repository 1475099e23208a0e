/** Cell templates for a new op. */
import type { CellSource } from "./notebooks";

export function generateNumpyOp(name: string): string {
  return `import numpy as np

import ortlab
from ortlab import Float


@ortlab.op(domain="com.example")
def ${name}(x: Float[..., "n"], weight: Float["n"], *, eps: float = 1e-6) -> Float[..., "n"]:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight`;
}

export const OP_NOTEBOOK: CellSource[] = [
  ["markdown", "## The op\n\nIts signature, and a NumPy body that is the reference."],
  ["code", generateNumpyOp("MyOp")],
  ["markdown", "## A compiled kernel\n\nIt gets one row a call. Run it again to swap it."],
  [
    "code",
    `@MyOp.kernel
def rows(x, weight, out, *, eps):
    total = 0.0
    for i in range(len(x)):
        total += x[i] * x[i]
    scale = 1 / np.sqrt(total / len(x) + eps)
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]`,
  ],
  ["markdown", "## Is it right, and is it fast?"],
  [
    "code",
    `x = np.random.default_rng(0).standard_normal((512, 768), np.float32)
weight = np.ones(768, np.float32)
MyOp.check(x, weight)
MyOp.benchmark(x, weight)`,
  ],
];
