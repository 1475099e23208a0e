"""Pairwise distances."""

import math

import numpy as np

import ortlab
from ortlab import Float

MIN_PRODUCT_LENGTH = 16  # From this many coordinates, a matrix product is faster.
# A squared distance below this fraction of the squared norms has lost digits to cancellation.
CANCELLATION_LIMIT = 0.1


@ortlab.op(domain="ortlab.ops")
def Cdist(
    x: Float[..., "n", "d"], y: Float[..., "m", "d"], *, p: float = 2.0
) -> Float[..., "n", "m"]:
    """The p-norm distance between each row of `x` and each row of `y`, as `torch.cdist`."""
    if not p >= 0:
        raise ValueError("`p` must not be negative")
    differences = np.abs(x[..., :, None, :] - y[..., None, :, :])
    if p == math.inf:
        return differences.max(-1, initial=0)
    return np.sign(differences).sum(-1) if p == 0 else (differences**p).sum(-1) ** (1 / p)


def compute_squared_norms(points):
    squares = np.empty(len(points), points.dtype)
    for i in range(len(points)):
        total = 0.0
        for k in range(points.shape[1]):
            total += points[i, k] * points[i, k]
        squares[i] = total
    return squares


def compute_by_product(x, y, out):
    np.matmul(x, y.T, out=out)
    x_squares, y_squares = compute_squared_norms(x), compute_squared_norms(y)
    for i in range(len(x)):
        row, x_square, inexact_count = out[i], x_squares[i], 0
        for j in range(len(y)):
            square = x_square + y_squares[j] - 2 * row[j]
            is_accurate = square > CANCELLATION_LIMIT * (x_square + y_squares[j])
            row[j] = np.sqrt(square) if is_accurate else -1
            inexact_count += not is_accurate
        for j in range(len(y) if inexact_count else 0):
            if row[j] < 0:
                total = 0.0
                for k in range(x.shape[1]):
                    total += (x[i, k] - y[j, k]) ** 2
                row[j] = np.sqrt(total)


def accumulate_axis(row, coordinate, coordinates, p):
    if p == 2:
        for j in range(len(row)):
            row[j] += (coordinate - coordinates[j]) ** 2
    elif p == 1:
        for j in range(len(row)):
            row[j] += abs(coordinate - coordinates[j])
    elif p == math.inf:
        for j in range(len(row)):
            row[j] = max(row[j], abs(coordinate - coordinates[j]))
    else:
        for j in range(len(row)):
            difference = abs(coordinate - coordinates[j])
            row[j] += np.sign(difference) if p == 0 else difference**p


@Cdist.kernel(tile={"n": 96, "m": 1024})
def blocks(x, y, out, *, d, p):
    if not p >= 0:
        raise ValueError("`p` must not be negative")
    if p == 2 and d >= MIN_PRODUCT_LENGTH:
        compute_by_product(x, y, out)
        return
    axes, row = np.empty((d, len(y)), y.dtype), np.empty(len(y), y.dtype)
    for j in range(len(y)):
        for k in range(d):
            axes[k, j] = y[j, k]
    for i in range(len(x)):
        row.fill(0)
        for k in range(d):
            accumulate_axis(row, x[i, k], axes[k], p)
        if p != 0 and p != 1 and p != 2 and p != math.inf:
            for j in range(len(y)):
                row[j] **= 1 / p
        for j in range(len(y)):
            out[i, j] = np.sqrt(row[j]) if p == 2 else row[j]
