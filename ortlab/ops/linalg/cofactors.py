"""Closed forms for 3 by 3 float32 matrices. In float64, the product of two elements is exact."""

import numpy as np


def get_row(a, i):
    return np.float64(a[i, 0]), np.float64(a[i, 1]), np.float64(a[i, 2])


def compute_cross_product(u, v):
    return u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]


def compute_determinant(a):
    """Return 0 if the closed form does not apply, or loses digits to cancellation."""
    if len(a) != 3 or a.itemsize != 4:
        return 0.0
    row, cofactors = get_row(a, 0), compute_cross_product(get_row(a, 1), get_row(a, 2))
    x, y, z = row[0] * cofactors[0], row[1] * cofactors[1], row[2] * cofactors[2]
    return x + y + z if abs(x + y + z) > 1e-6 * (abs(x) + abs(y) + abs(z)) else 0.0


def compute_cofactors(a):
    """Return the columns of the adjugate."""
    u, v, w = get_row(a, 0), get_row(a, 1), get_row(a, 2)
    return compute_cross_product(v, w), compute_cross_product(w, u), compute_cross_product(u, v)
