"""The recurrence of Mamba."""

import numpy as np

import ortlab
from ortlab import Float

Signal = Float["batch", "length", "channels"]
Selector = Float["batch", "length", "n"]
BLOCK = 128


@ortlab.op(domain="ortlab.ops")
def SelectiveScan(
    x: Signal, dt: Signal, A: Float["channels", "n"], B: Selector, C: Selector, D: Float["channels"]
) -> Signal:
    """From `h = 0`, at each step: `h = exp(dt * A) * h + dt * x * B`, and `y = h @ C + D * x`."""
    h, y = np.zeros((len(x), *A.shape), x.dtype), D * x
    for t in range(x.shape[1]):
        step = dt[:, t, :, None]
        h = np.exp(step * A) * h + step * x[:, t, :, None] * B[:, t, None]
        y[:, t] += (h @ C[:, t, :, None])[..., 0]
    return y


def scan_block(task, x, dt, A, B, C, D, out):
    block, b = divmod(task, len(x))
    part = slice(block * BLOCK, (block + 1) * BLOCK)
    skip, shape = D[part], (A.shape[1], BLOCK)  # Padded, so the inner loop has a constant length.
    rate, h = np.zeros(shape, x.dtype), np.zeros(shape, x.dtype)
    rate[:, : len(skip)] = A[part].T
    rate *= np.log2(np.e)  # exp2 is cheaper than exp.
    step, impulse, y = np.zeros(BLOCK, x.dtype), np.zeros(BLOCK, x.dtype), np.zeros(BLOCK, x.dtype)
    for t in range(x.shape[1]):
        signal, delta = x[b, t, part], dt[b, t, part]
        for c in range(len(skip)):
            step[c], impulse[c], y[c] = delta[c], delta[c] * signal[c], skip[c] * signal[c]
        for i in range(len(h)):
            input_gain, output_gain = B[b, t, i], C[b, t, i]
            for c in range(BLOCK):
                h[i, c] = np.exp2(step[c] * rate[i, c]) * h[i, c] + impulse[c] * input_gain
                y[c] += h[i, c] * output_gain
        row = out[b, t, part]
        for c in range(len(row)):
            row[c] = y[c]


@SelectiveScan.kernel
def blocks(x, dt, A, B, C, D, out, *, batch, channels, ctx):
    tasks = batch * ((channels + BLOCK - 1) // BLOCK)
    ctx.parallel_for(scan_block, tasks, args=(x, dt, A, B, C, D, out))
