"""Loops over small arrays. They compile faster than array expressions, which must broadcast."""

import numpy as np


def copy_matrix(target, source):
    """Copy the top left corner of `source` that has the shape of `target`."""
    for i in range(target.shape[0]):
        for j in range(target.shape[1]):
            target[i, j] = source[i, j]


def copy_vector(target, source, scale):
    for j in range(len(target)):
        target[j] = source[j] * scale


def compute_dot_product(first, second):
    total = 0.0
    for j in range(len(first)):
        total += first[j] * second[j]
    return total


def sort_indices(values):
    """Return `np.argsort(values)`, by insertion."""
    order = np.empty(len(values), np.int64)
    for index in range(len(values)):
        position = index
        while position and values[order[position - 1]] > values[index]:
            order[position] = order[position - 1]
            position -= 1
        order[position] = index
    return order


def is_finite(matrix):
    total = 0.0
    for value in matrix.ravel():
        total += value * 0  # NaN for an infinity too.
    return total == 0


def replace_nonfinite(a):
    """Return `a` with the identity for each matrix that is not finite, and a mask of those."""
    is_invalid = ~np.isfinite(a).all((-2, -1), keepdims=True)
    return np.where(is_invalid, np.eye(*a.shape[-2:]), a), is_invalid
