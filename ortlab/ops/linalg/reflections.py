"""Householder reflections, on the rows of float64 matrices."""

import math

import numpy as np


def rescale_matrix(work):
    """Divide `work` so that sums of squares stay in range. Return the divisor, or NaN."""
    values, magnitude = work.ravel(), 0.0
    for value in values:
        magnitude = max(magnitude, abs(value))
    if magnitude == 0 or 1e-40 < magnitude < 1e40:
        return 1.0
    for j in range(len(values)):
        values[j] /= magnitude
    return magnitude if magnitude < np.inf else np.nan


def create_reflector(vector):
    """Overwrite `vector` with the reflector that maps it to its first axis, with LAPACK's signs.

    Return the reflector's coefficient, and the first element of the reflected vector.
    """
    head, tail = vector[0], 0.0
    for j in range(1, len(vector)):
        tail += vector[j] * vector[j]
    if tail == 0:
        vector[0] = 1
        return 0.0, head
    reflected = -math.copysign(np.sqrt(head * head + tail), head)
    scale = 1 / (head - reflected)
    for j in range(len(vector)):
        vector[j] *= scale
    vector[0] = 1
    return (reflected - head) / reflected, reflected


def reflect_rows(rows, first, reflector, coefficient):
    """Reflect the last `len(reflector)` columns of `rows[first:]`."""
    if coefficient == 0:
        return
    start = rows.shape[1] - len(reflector)
    for i in range(first, len(rows)):
        row, total = rows[i, start:], 0.0
        for j in range(len(reflector)):
            total += row[j] * reflector[j]
        total *= coefficient
        for j in range(len(reflector)):
            row[j] -= total * reflector[j]


def accumulate_reflectors(reflectors, coefficients, count, offset):
    """Return `count` columns of the product of the reflections, as rows.

    Reflector `i` starts at `reflectors[i, i + offset]`.
    """
    basis = np.zeros((count, reflectors.shape[1]))
    for i in range(count):
        basis[i, i] = 1
    for i in range(len(coefficients) - 1, -1, -1):
        reflect_rows(basis, i + offset, reflectors[i, i + offset :], coefficients[i])
    return basis


def factorize_rows(work, count):
    """Return `count` rows of `q.T` for the QR factorization of `work.T`.

    The lower triangle of `work` becomes `r.T`.
    """
    coefficients, diagonal = np.empty(min(work.shape)), np.empty(min(work.shape))
    for i in range(len(diagonal)):
        coefficients[i], diagonal[i] = create_reflector(work[i, i:])
        reflect_rows(work, i + 1, work[i, i:], coefficients[i])
    basis = accumulate_reflectors(work, coefficients, count, 0)
    for i in range(len(diagonal)):
        work[i, i] = diagonal[i]
    return basis
