"""NumPy operations in plain Python, compiled with the kernel instead of numba's implementations.

numba's are already optimized, into a form that cannot be vectorized, and take seconds to compile.
`overload_resolution` selects the function for a call.
"""

from typing import Any

import numpy as np

_BLOCK_SIZE = 256


def compute_sum(array: Any) -> Any:
    return array.sum()


def compute_variance(array: Any) -> Any:
    # The mean of the deviations cancels the rounding error of `center`.
    center, total, squares = array.mean(), 0.0, 0.0
    for item in array.flat:
        deviation = item - center
        total += deviation
        squares += deviation * deviation
    return max(squares / array.size - (total / array.size) ** 2, 0.0)


def compute_standard_deviation(array: Any) -> Any:
    return np.sqrt(compute_variance(array))


def compute_max(array: Any) -> Any:
    return array.max()


def compute_min(array: Any) -> Any:
    return array.min()


def compute_dot(left: Any, right: Any) -> Any:
    _check_inner_dims(len(left), len(right))
    total = 0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


def clip_scalar(value: Any, low: Any, high: Any) -> Any:
    return min(max(value, low), high)


def clip_integers(array: Any, low: Any, high: Any) -> Any:
    """numba's implementation returns integers even if a bound is a float."""
    return np.minimum(np.maximum(array, low), high)


def select_scalar(condition: Any, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def compute_integer_fmod(left: Any, right: Any) -> Any:
    """numba's result has the sign of `right`, as `%` does."""
    modulus = np.abs(right)  # The minimum integer modulo -1 would trap.
    remainder = left % modulus
    return remainder - modulus * ((remainder != 0) & ((remainder < 0) != (left < 0)))


def multiply_vector_matrix(left: Any, right: Any) -> Any:
    result = np.zeros(right.shape[1], right.dtype)
    _accumulate_product(result, left, right)
    return result


def multiply_matrix_vector(left: Any, right: Any) -> Any:
    _check_inner_dims(left.shape[1], len(right))
    result = np.empty(len(left), left.dtype)
    for i in range(len(left)):
        result[i] = compute_dot(left[i], right)
    return result


def multiply_matrices(left: Any, right: Any) -> Any:
    _check_inner_dims(left.shape[1], len(right))
    result = np.zeros((len(left), right.shape[1]), left.dtype)
    for i in range(len(left)):
        _accumulate_product(result[i], left[i], right)
    return result


def _accumulate_product(result: Any, vector: Any, matrix: Any) -> None:
    """For integers. `matmul` has the products of floats."""
    _check_inner_dims(len(vector), len(matrix))
    for k in range(len(vector)):
        factor = vector[k]
        for j in range(len(result)):
            result[j] += factor * matrix[k, j]


def _check_inner_dims(left_size: int, right_size: int) -> None:
    if left_size != right_size:
        raise ValueError("the inner dimensions of a matrix product differ")


def compute_norm(vector: Any) -> Any:
    total = 0.0
    for i in range(len(vector)):
        total += 1.0 * vector[i] * vector[i]  # A product of integers could wrap.
    return np.sqrt(total)


def compute_argmax(vector: Any) -> Any:
    return _find_extremum_index(vector, compute_max, max)


def compute_argmin(vector: Any) -> Any:
    return _find_extremum_index(vector, compute_min, min)


def _find_extremum_index(vector: Any, reduce_block: Any, combine: Any) -> Any:
    """A loop that tracks an index does not vectorize, so it runs on only one block."""
    best, index = reduce_block(vector[:_BLOCK_SIZE]), 0
    for start in range(_BLOCK_SIZE, len(vector), _BLOCK_SIZE):
        block_best = reduce_block(vector[start : start + _BLOCK_SIZE])
        if best == best and combine(best, block_best) != best:
            best, index = block_best, start
    while vector[index] != best and vector[index] == vector[index]:  # Stops at the first NaN.
        index += 1
    return index


def compute_argsort(vector: Any) -> Any:
    """A merge sort: stable, and with NaN last."""
    count = len(vector)
    order, merged = np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(count):
        order[i] = i
    width = 1
    while width < count:
        for start in range(0, count, 2 * width):
            middle, end = min(start + width, count), min(start + 2 * width, count)
            left, right, index = start, middle, start
            while left < middle and right < end:
                a, b = vector[order[left]], vector[order[right]]
                takes_right = (b < a) | ((a != a) & (b == b))
                merged[index] = order[right if takes_right else left]
                left, right, index = left + 1 - takes_right, right + takes_right, index + 1
            tail = left if left < middle else right
            for i in range(end - index):
                merged[index + i] = order[tail + i]
        order, merged, width = merged, order, 2 * width
    return order


def sort_vector(vector: Any) -> Any:
    order, result = compute_argsort(vector), np.empty(len(vector), vector.dtype)
    for i in range(len(vector)):
        result[i] = vector[order[i]]
    return result


def convert_items(convert: Any, items: Any) -> Any:
    """`map(int, items)` and the like. numba's `map` would call its own unchecked conversion."""
    return [convert(item) for item in items]


def reverse_range(span: Any) -> Any:
    return range(span.start + (len(span) - 1) * span.step, span.start - span.step, -span.step)


def reverse_items(items: Any) -> Any:
    return items[::-1]
