"""The pseudo-inverse of one matrix, which `Pinv` and `Lstsq` share."""

import numpy as np

from ortlab.ops.linalg.arrays import compute_dot_product, copy_matrix, copy_vector, sort_indices
from ortlab.ops.linalg.elimination import substitute_rows, subtract_rows
from ortlab.ops.linalg.jacobi import load_wide_matrix, orthogonalize_rows
from ortlab.ops.linalg.reflections import factorize_rows


def get_relative_tolerance(a, atol, rtol):
    """Return `rtol`, or PyTorch's default if it is negative."""
    if rtol >= 0 or atol > 0:
        return max(np.float64(rtol), 0.0)
    return (2.0**-52 if a.itemsize == 8 else 2.0**-23) * max(a.shape[-2], a.shape[-1])


def compute_reference(a, atol, rtol):
    u, s, vh = np.linalg.svd(np.asarray_chkfinite(a, np.float64), full_matrices=False)
    cutoff = np.maximum(atol, get_relative_tolerance(a, atol, rtol) * s[..., :1])
    return vh.mT @ (u.mT / np.where(s > cutoff, s, np.inf)[..., None])


def compute_pseudo_inverse(a, atol, rtol):
    """Return the pseudo-inverse of `a` or its transpose, whichever is wider."""
    wide, scale = load_wide_matrix(a)
    count, length = wide.shape
    atol, rtol = atol / scale, get_relative_tolerance(a, atol, rtol)
    triangle = np.empty(wide.shape)
    copy_matrix(triangle, wide)
    result = factorize_rows(triangle, count)
    substitute_rows(triangle.T, result, True, False)
    # Frobenius norms bound the extreme singular values. If none is cut off, QR is sufficient.
    largest = np.sqrt(compute_dot_product(wide.ravel(), wide.ravel()))
    inverse_smallest = np.sqrt(compute_dot_product(result.ravel(), result.ravel()))
    if not max(atol, max(rtol, 1e-13) * largest) * inverse_smallest < 1:
        rows, squares = orthogonalize_rows(wide, a.itemsize)
        cutoff, factors = (
            max(atol, rtol * np.sqrt(squares[sort_indices(squares)[-1]])),
            np.empty(count),
        )
        result.fill(0)
        for i in range(count):
            for k in range(count):
                factors[k] = -rows[k, length + i] / squares[k] if squares[k] > cutoff**2 else 0.0
            subtract_rows(result[i], factors, rows, 0, count)
    if scale != 1:
        copy_vector(result.ravel(), result.ravel(), 1 / scale)
    return result
