"""The one-sided Jacobi method, which the SVD and the pseudo-inverse share."""

import math

import numpy as np

from ortlab.ops.linalg.arrays import compute_dot_product, copy_matrix, copy_vector
from ortlab.ops.linalg.bases import EPSILON, rotate_rows
from ortlab.ops.linalg.reflections import rescale_matrix

MAX_SWEEPS = 60


def load_wide_matrix(a):
    """Return `a` or its transpose, whichever is wider, rescaled in float64, and the divisor."""
    wide = np.empty((min(a.shape), max(a.shape)))
    if a.shape[0] < a.shape[1]:
        copy_matrix(wide, a)
    else:
        copy_matrix(wide, a.T)
    scale = rescale_matrix(wide)
    if np.isnan(scale):
        raise ValueError("the matrix `a` contains NaN or an infinity")
    return wide, scale


def orthogonalize_rows(wide, itemsize):
    """Return the rows `[rotation @ wide, rotation]`, and the squared norms of their first parts.

    Those parts are orthogonal, to the precision of a float of `itemsize` bytes.
    """
    count, length = wide.shape
    rows, squares = np.zeros((count, length + count)), np.empty(count)
    for i in range(count):
        copy_vector(rows[i, :length], wide[i], 1.0)
        rows[i, length + i] = 1
    tolerance = 4 * EPSILON**2 * length if itemsize == 8 else 1e-20  # For a squared cosine.
    for _ in range(MAX_SWEEPS):
        noise, has_converged = 0.0, True
        for i in range(count):
            squares[i] = compute_dot_product(rows[i, :length], rows[i])
            noise += (EPSILON / 16) ** 2 * squares[i]
        # Along an antidiagonal the pairs are disjoint, so the CPU overlaps their rotations.
        for antidiagonal in range(1, 2 * count - 2):
            for i in range(max(0, antidiagonal - count + 1), (antidiagonal + 1) // 2):
                k = antidiagonal - i
                product = compute_dot_product(rows[i, :length], rows[k])
                x, y = squares[i], squares[k]
                if product * product <= tolerance * x * y or min(x, y) <= noise:
                    continue
                has_converged, half_gap = False, (x - y) / 2
                root = math.copysign(np.sqrt(half_gap * half_gap + product * product), half_gap)
                tan = product / (half_gap + root)
                cos = np.sqrt((half_gap + root) / (2 * root))
                squares[i], squares[k] = x + tan * product, y - tan * product
                rotate_rows(rows[i], rows[k], cos, tan * cos)
        if has_converged:
            return rows, squares
    raise ValueError("the singular values of `a` did not converge")
