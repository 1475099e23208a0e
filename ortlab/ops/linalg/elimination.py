"""Gaussian elimination and substitution, on the rows of float64 matrices."""

import numpy as np


def find_pivot(work, column):
    pivot, largest = column, 0.0
    for row in range(column, len(work)):
        if abs(work[row, column]) > largest:
            pivot, largest = row, abs(work[row, column])
    return pivot


def eliminate_columns(work):
    """Make the leading square upper triangular. Return the permutation's sign, or 0 if singular."""
    n, width = work.shape
    sign = 1
    for column in range(n):
        pivot = find_pivot(work, column)
        if work[pivot, column] == 0:
            return 0
        if pivot != column:
            sign = -sign
            for j in range(width):
                work[pivot, j], work[column, j] = work[column, j], work[pivot, j]
        # A division leaves exact zeros for a repeated row. An aligned start needs no scalar loop.
        source, start = work[column], column & -8
        for row in range(column + 1, n):
            target = work[row]
            factor = target[column] / source[column]
            for j in range(start, width):
                target[j] -= factor * source[j]
    return sign


def subtract_rows(target, factors, rows, start, stop):
    """Subtract `factors[k] * rows[k]` from `target`, for each k from `start` to `stop`."""
    remainder = start + (stop - start) % 4
    for k in range(start, remainder):
        factor = factors[k]
        for j in range(len(target)):
            target[j] -= factor * rows[k, j]
    for k in range(remainder, stop, 4):  # Four rows share each load and store of `target`.
        f0, f1, f2, f3 = factors[k], factors[k + 1], factors[k + 2], factors[k + 3]
        r0, r1, r2, r3 = rows[k], rows[k + 1], rows[k + 2], rows[k + 3]
        for j in range(len(target)):
            target[j] -= (f0 * r0[j] + f1 * r1[j]) + (f2 * r2[j] + f3 * r3[j])


def substitute_rows(triangle, x, upper, unitriangular):
    """Overwrite `x` with the solution of `triangle @ solution = x`."""
    n, width = x.shape
    for step in range(n):
        i = n - 1 - step if upper else step
        start, stop = (i + 1, n) if upper else (0, i)
        scale = 1.0 if unitriangular else 1 / np.float64(triangle[i, i])
        if width < 12:  # Too narrow for vectors, so the sums stay in registers.
            for j in range(0, width - 3, 4):
                t0, t1, t2, t3 = x[i, j], x[i, j + 1], x[i, j + 2], x[i, j + 3]
                for k in range(start, stop):
                    factor = triangle[i, k]
                    t0, t1 = t0 - factor * x[k, j], t1 - factor * x[k, j + 1]
                    t2, t3 = t2 - factor * x[k, j + 2], t3 - factor * x[k, j + 3]
                x[i, j], x[i, j + 1] = t0 * scale, t1 * scale
                x[i, j + 2], x[i, j + 3] = t2 * scale, t3 * scale
            for j in range(width & -4, width):
                total = x[i, j]
                for k in range(start, stop):
                    total -= triangle[i, k] * x[k, j]
                x[i, j] = total * scale
        else:
            subtract_rows(x[i], triangle[i], x, start, stop)
            for j in range(width):
                x[i, j] *= scale
