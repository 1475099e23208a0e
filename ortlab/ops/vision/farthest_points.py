"""Farthest-point sampling."""

import numpy as np

import ortlab
from ortlab import Float, Int64


@ortlab.op(domain="ortlab.ops")
def FarthestPoints(points: Float[..., "n", 3], *, k: int) -> Int64[..., "k"]:
    """From point 0, `k` indices, each of the point that is farthest from those before it."""
    axes = np.moveaxis(points, -1, 0).copy()  # NumPy is slow on rows of three.
    nearest, indices = np.full_like(axes[0], np.inf), np.zeros((*points.shape[:-2], k), np.int64)
    for j in range(k):
        latest = np.take_along_axis(axes, indices[None, ..., j, None], -1)
        nearest = np.minimum(nearest, ((axes - latest) ** 2).sum(0))
        indices[..., j + 1 : j + 2] = nearest.argmax(-1, keepdims=True)
    return indices


@FarthestPoints.kernel
def sweep(points, out, *, n, k):
    axes, nearest = points.T.copy(), np.full(n, np.inf, points.dtype)
    latest = 0
    for j in range(k):
        out[j] = latest
        x, y, z = points[latest]
        for i in range(n):
            distance = (axes[0, i] - x) ** 2 + (axes[1, i] - y) ** 2 + (axes[2, i] - z) ** 2
            nearest[i] = min(nearest[i], distance)
        latest = nearest.argmax()
