"""The eigendecomposition of symmetric matrices."""

import math

import numpy as np

import ortlab
from ortlab import Float
from ortlab.ops.linalg.arrays import compute_dot_product, copy_matrix, copy_vector, sort_indices
from ortlab.ops.linalg.bases import EPSILON, canonicalize_rows, get_noise_level, rotate_rows
from ortlab.ops.linalg.reflections import accumulate_reflectors, create_reflector, rescale_matrix

MAX_STEPS_PER_VALUE = 30


@ortlab.op(domain="ortlab.ops", outputs=["values", "vectors"])
def Eigh(
    a: Float[..., "n", "n"], *, upper: bool = False
) -> tuple[Float[..., "n"], Float[..., "n", "n"]]:
    """Ascending eigenvalues, and eigenvectors as columns, as `torch.linalg.eigh`."""
    triangle = np.asarray_chkfinite(np.tril(a.mT if upper else a), np.float64)
    values, vectors = np.linalg.eigh(triangle)
    n = a.shape[-1]
    for index in np.ndindex(a.shape[:-2]):
        canonicalize_rows(values[index], vectors[index].T, n, get_noise_level(values[index], n))
    return values, vectors


def tridiagonalize(work, diagonal, subdiagonal):
    """Fill the two diagonals, and return the basis in which they represent `work`, as rows."""
    n = len(work)
    coefficients, products = np.empty(n - 1), np.empty(n)
    for k in range(n - 1):
        reflector, update = work[k, k + 1 :], products[k + 1 :]
        coefficients[k], subdiagonal[k] = create_reflector(reflector)
        for i in range(len(reflector)):
            update[i] = coefficients[k] * compute_dot_product(work[k + 1 + i, k + 1 :], reflector)
        correction = coefficients[k] / 2 * compute_dot_product(update, reflector)
        for j in range(len(reflector)):
            update[j] -= correction * reflector[j]
        for i in range(len(reflector)):
            row, x, y = work[k + 1 + i, k + 1 :], reflector[i], update[i]
            for j in range(len(reflector)):
                row[j] -= x * update[j] + y * reflector[j]
    for k in range(n):
        diagonal[k] = work[k, k]
    return accumulate_reflectors(work, coefficients, n, 1)


def apply_qr_step(diagonal, subdiagonal, basis, first, last):
    """Apply an implicit QR step with Wilkinson's shift to the block from `first` to `last`."""
    half_gap, square = (diagonal[last - 1] - diagonal[last]) / 2, subdiagonal[last - 1] ** 2
    root = math.copysign(np.sqrt(half_gap * half_gap + square), half_gap)
    x, bulge = diagonal[first] - diagonal[last] + square / (half_gap + root), subdiagonal[first]
    for k in range(first, last):
        norm = np.sqrt(x * x + bulge * bulge)
        cos, sin = (x / norm, bulge / norm) if norm > 0 else (1.0, 0.0)
        if k > first:
            subdiagonal[k - 1] = norm
        change = sin * (diagonal[k + 1] - diagonal[k]) + 2 * cos * subdiagonal[k]
        diagonal[k] += sin * change
        diagonal[k + 1] -= sin * change
        subdiagonal[k] = x = cos * change - subdiagonal[k]
        bulge = sin * subdiagonal[k + 1]
        subdiagonal[k + 1] *= cos
        rotate_rows(basis[k], basis[k + 1], cos, sin)


def diagonalize(diagonal, subdiagonal, basis):
    last, noise = len(diagonal) - 1, 0.0
    for k in range(len(diagonal)):
        noise = max(noise, EPSILON / 4 * (abs(diagonal[k]) + abs(subdiagonal[k])))
    for _ in range(MAX_STEPS_PER_VALUE * len(diagonal)):
        while last > 0 and abs(subdiagonal[last - 1]) <= noise:
            last -= 1
        if last == 0:
            return
        first = last - 1
        while first > 0 and abs(subdiagonal[first - 1]) > noise:
            first -= 1
        apply_qr_step(diagonal, subdiagonal, basis, first, last)
    raise ValueError("the eigenvalues of `a` did not converge")


@Eigh.kernel
def tridiagonal_qr(a, values, vectors, *, n, upper):
    if n == 0:
        return
    work, diagonal, subdiagonal = np.empty((n, n)), np.empty(n), np.zeros(n)
    for i in range(n):
        for j in range(i + 1):
            work[i, j] = work[j, i] = a[j, i] if upper else a[i, j]
    scale = rescale_matrix(work)
    if np.isnan(scale):
        raise ValueError("the matrix `a` contains NaN or an infinity")
    basis = tridiagonalize(work, diagonal, subdiagonal)
    diagonalize(diagonal, subdiagonal, basis)
    ascending = subdiagonal
    for i, index in enumerate(sort_indices(diagonal)):
        ascending[i] = diagonal[index]
        copy_vector(work[i], basis[index], 1.0)
    canonicalize_rows(ascending, work, n, get_noise_level(ascending, n))
    copy_vector(values, ascending, scale)
    copy_matrix(vectors, work.T)
