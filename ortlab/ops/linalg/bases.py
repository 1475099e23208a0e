"""Canonical orthonormal bases, so that eigenvectors and singular vectors are unique.

The references call these functions too, on the results of LAPACK.
"""

import numpy as np

from ortlab.ops.linalg.arrays import compute_dot_product, copy_vector

EPSILON = float(np.finfo(np.float64).eps)
# Times 1 / sqrt(n), the least magnitude of the component that determines a vector's sign.
LEADING_THRESHOLD = 0.1


def rotate_rows(first, second, cos, sin):
    for j in range(len(first)):
        first[j], second[j] = cos * first[j] + sin * second[j], cos * second[j] - sin * first[j]


def get_noise_level(values, length):
    """Return the distance within which sorted `values` of vectors of `length` count as equal."""
    return 8 * EPSILON * length * max(abs(values[0]), abs(values[-1])) if len(values) else 0.0


def reduce_to_echelon(rows, length):
    """Rotate `rows` so that their first `length` columns are in echelon form, with leads > 0."""
    i, threshold = 0, LEADING_THRESHOLD**2 / length
    for column in range(length):
        total = 0.0
        for k in range(i, len(rows)):
            total += rows[k, column] * rows[k, column]
        if total <= threshold:
            continue
        for k in range(i + 1, len(rows)):
            x, y = rows[i, column], rows[k, column]
            norm = np.sqrt(x * x + y * y)
            if norm > EPSILON:
                rotate_rows(rows[i], rows[k], x / norm, y / norm)
        if rows[i, column] < 0:
            for j in range(rows.shape[1]):
                rows[i, j] = -rows[i, j]
        i += 1
        if i == len(rows):
            return


def canonicalize_rows(values, rows, length, noise):
    """Select the canonical basis for each run of equal `values`. For one vector, that is a sign."""
    start = 0
    for stop in range(1, len(values) + 1):
        if stop == len(values) or abs(values[stop] - values[start]) > noise:
            reduce_to_echelon(rows[start:stop], length)
            start = stop


def complete_basis(rows, rank):
    """Fill `rows[rank:]` by orthogonalizing the coordinate axes against the preceding rows."""
    length = rows.shape[1]
    for axis in range(length):
        if rank == len(rows):
            return
        row = rows[rank]
        row.fill(0)
        row[axis] = 1
        for _ in range(2):  # The second pass removes the rounding errors of the first.
            for k in range(rank):
                projection = compute_dot_product(row, rows[k])
                for j in range(length):
                    row[j] -= projection * rows[k, j]
        total = compute_dot_product(row, row)
        if total > LEADING_THRESHOLD**2 / length:
            copy_vector(row, row, 1 / np.sqrt(total))
            rank += 1
