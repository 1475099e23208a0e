"""Order statistics of the last axis. Equal values are ordered by index."""

import numpy as np

import ortlab
from ortlab import Int64, Number


def partition_values(values, pivot, includes_pivot):
    """Move the values below `pivot` to the front, without branches. Return their count."""
    count = 0
    for i in range(len(values)):
        value = values[i]
        values[i] = values[count]
        values[count] = value
        count += (value < pivot) | (includes_pivot & (value == pivot))
    return count


def select_value(values, rank):
    """Quickselect. `values` has no NaN, and is reordered."""
    while len(values) > 1:
        n = len(values)
        first, second, third = values[n // 4], values[n // 2], values[3 * n // 4]
        pivot = max(min(first, second), min(max(first, second), third))
        count = partition_values(values, pivot, False)
        if rank < count:
            values = values[:count]
            continue
        if count == 0:  # The pivot is the minimum, so remove all its copies.
            count = partition_values(values, pivot, True)
            if rank < count:
                return pivot
        values, rank = values[count:], rank - count
    return values[0]


def find_index(x, rank):
    """Return `np.argsort(x, kind="stable")[rank]`."""
    values, count = np.empty_like(x), 0
    for value in x:
        values[count] = value
        count += value == value
    is_nan = rank >= count
    selected = x[0] if is_nan else select_value(values[:count], rank)
    if not is_nan:
        count = 0
        for value in x:
            count += value < selected
    for i in range(len(x)):
        if (x[i] != x[i]) if is_nan else (x[i] == selected):
            if count == rank:
                return i
            count += 1
    return 0


def take_values(x, indices):
    return np.take_along_axis(x, indices[..., None], -1)[..., 0], indices


@ortlab.op(domain="ortlab.ops", outputs=["values", "indices"])
def KthValue(x: Number[..., "n"], k: Int64[()]) -> tuple[Number[...], Int64[...]]:
    """The k-th smallest value, from 1, and its index, as `torch.kthvalue`. NaN sorts last."""
    if not 1 <= k <= x.shape[-1]:
        raise ValueError("`k` must be from 1 to the size of the last axis of `x`")
    return take_values(x, np.argsort(x, kind="stable")[..., k - 1])


@KthValue.kernel
def select_kth(x, k):
    if not 1 <= k <= len(x):
        raise ValueError("`k` must be from 1 to the size of the last axis of `x`")
    index = find_index(x, k - 1)
    return x[index], index


@ortlab.op(domain="ortlab.ops", outputs=["values", "indices"])
def Median(x: Number[..., "n"]) -> tuple[Number[...], Int64[...]]:
    """The lower median and its index, as `torch.median`. A row with NaN gives its first NaN."""
    is_nan, middle = x != x, np.argsort(x, kind="stable")[..., (x.shape[-1] - 1) // 2]
    return take_values(x, np.where(is_nan.any(-1), is_nan.argmax(-1), middle))


@Median.kernel
def select_median(x):
    if len(x) == 0:
        raise ValueError("the last axis of `x` is empty")
    count = 0
    for value in x:
        count += value == value
    index = find_index(x, count if count < len(x) else (len(x) - 1) // 2)
    return x[index], index
