"""The singular value decomposition."""

import numpy as np

import ortlab
from ortlab import Float
from ortlab.ops.linalg.arrays import copy_matrix, copy_vector, sort_indices
from ortlab.ops.linalg.bases import canonicalize_rows, complete_basis, get_noise_level
from ortlab.ops.linalg.jacobi import load_wide_matrix, orthogonalize_rows


def store_vectors(values, rows, u, vh):
    """Fill `u` and `vh` with canonical vectors. Each of `rows` is a long vector and a short one."""
    m, n = len(u), vh.shape[1]
    length = max(m, n)
    noise, rank = get_noise_level(values, length), len(values)
    while rank and values[rank - 1] <= noise:
        rank -= 1
    canonicalize_rows(values[:rank], rows, length, noise)
    left, right = np.empty((u.shape[1], m)), np.empty(vh.shape)
    left_start, right_start = (n, 0) if m < n else (0, m)
    for i in range(rank):
        copy_vector(left[i], rows[i, left_start:], 1.0)
        copy_vector(right[i], rows[i, right_start:], 1.0)
    complete_basis(left, rank)
    complete_basis(right, rank)
    copy_matrix(u, left.T)
    copy_matrix(vh, right)


@ortlab.op(domain="ortlab.ops", outputs=["u", "s", "vh"])
def Svd(
    a: Float[..., "m", "n"], *, full_matrices: int = 1
) -> tuple[
    Float[..., "m", "min(m, max(n, full_matrices * m))"],
    Float[..., "min(m, n)"],
    Float[..., "min(n, max(m, full_matrices * n))", "n"],
]:
    """The factors of `a = u @ diag(s) @ vh`, with `s` descending, as `torch.linalg.svd`."""
    u, s, vh = np.linalg.svd(np.asarray_chkfinite(a, np.float64), full_matrices > 0)
    for index in np.ndindex(a.shape[:-2]):
        left, right = u[index].T[: s.shape[-1]], vh[index][: s.shape[-1]]
        rows = np.hstack((right, left) if a.shape[-2] < a.shape[-1] else (left, right))
        store_vectors(s[index], rows, u[index], vh[index])
    return u, s, vh


@Svd.kernel
def jacobi(a, u, s, vh):
    wide, scale = load_wide_matrix(a)
    rows, squares = orthogonalize_rows(wide, a.itemsize)
    sorted_rows, values = np.empty_like(rows), np.empty_like(squares)
    for i, index in enumerate(sort_indices(squares)[::-1]):
        values[i] = np.sqrt(squares[index])
        s[i] = values[i] * scale
        copy_vector(sorted_rows[i], rows[index], 1.0)
        copy_vector(sorted_rows[i, : wide.shape[1]], rows[index], 1 / values[i])
    store_vectors(values, sorted_rows, u, vh)
