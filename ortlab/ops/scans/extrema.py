"""Cumulative maxima and minima."""

import numpy as np

import ortlab
from ortlab import Int64, Number

TASK_ELEMENTS = 1 << 15


def accumulate_extremum(x, dim, ufunc):
    x = np.moveaxis(x, dim, -1)
    values = ufunc.accumulate(x, axis=-1)
    is_selected = (x == values) | (x != x)
    indices = np.maximum.accumulate(is_selected * np.arange(x.shape[-1]), axis=-1)
    return np.moveaxis(values, -1, dim), np.moveaxis(indices, -1, dim)


def is_selected(value, extremum, is_maximum):
    return ((value >= extremum) if is_maximum else (value <= extremum)) | (value != value)


def scan_row(x, values, indices, is_maximum):
    extremum, index = x[0], 0
    for i in range(len(x)):
        # Most elements fail the first test, so a predicted branch beats a chain of selections.
        if not (x[i] < extremum if is_maximum else x[i] > extremum):
            extremum, index = update_extremum(x, i, extremum, index)
        values[i], indices[i] = extremum, index


def update_extremum(x, i, extremum, index):
    return (x[i], i) if extremum == extremum or x[i] != x[i] else (extremum, index)


def scan_planes(task, x, values, indices, step, is_maximum):
    """Scan the middle axis, in `step` planes."""
    count, n, width = x.shape
    for plane in range(task * step, min((task + 1) * step, count)):
        if width == 1:
            scan_row(x[plane].ravel(), values[plane].ravel(), indices[plane].ravel(), is_maximum)
            continue
        source, extrema, positions = x[plane], values[plane], indices[plane]
        for j in range(width):
            extrema[0, j], positions[0, j] = source[0, j], 0
        for i in range(1, n):
            for j in range(width):
                value, extremum, index = source[i, j], extrema[i - 1, j], positions[i - 1, j]
                if is_selected(value, extremum, is_maximum):
                    extremum, index = value, i
                extrema[i, j], positions[i, j] = extremum, index


def scan_axis(x, values, indices, dim, is_maximum, ctx):
    if not -x.ndim <= dim < x.ndim:
        raise ValueError("`dim` is not an axis of `x`")
    if x.size == 0:
        return
    count = 1
    for axis in range(dim % x.ndim):
        count *= x.shape[axis]
    shape = count, x.shape[dim], x.size // (count * x.shape[dim])
    step = max(1, TASK_ELEMENTS * count // x.size)
    arguments = x.reshape(shape), values.reshape(shape), indices.reshape(shape), step, is_maximum
    ctx.parallel_for(scan_planes, (count + step - 1) // step, args=arguments)


def get_output_shapes(x):
    return x, x


@ortlab.op(domain="ortlab.ops", outputs=["values", "indices"])
def CumMax(x: Number, *, dim: int = -1) -> tuple[Number, Int64]:
    """The running maximum and its index, as `torch.cummax`. The last tie or NaN is selected."""
    return accumulate_extremum(x, dim, np.maximum)


@ortlab.op(domain="ortlab.ops", outputs=["values", "indices"])
def CumMin(x: Number, *, dim: int = -1) -> tuple[Number, Int64]:
    """The running minimum and its index, as `torch.cummin`. The last tie or NaN is selected."""
    return accumulate_extremum(x, dim, np.minimum)


CumMax.shape(get_output_shapes)
CumMin.shape(get_output_shapes)


@CumMax.kernel
def scan_maximum(x, values, indices, *, dim, ctx):
    scan_axis(x, values, indices, dim, True, ctx)


@CumMin.kernel
def scan_minimum(x, values, indices, *, dim, ctx):
    scan_axis(x, values, indices, dim, False, ctx)
