"""A float converts to an integer as in Python, or the kernel raises."""

import math

import numpy as np
import pytest

import ortlab
from ortlab import Float, Float64, Int64, KernelError

op = ortlab.op(domain="test.conversions")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("convert", [int, round, math.floor, math.ceil, math.trunc])
def test_conversion_matches_python_or_raises(convert, dtype):
    @op
    def Convert(x: Float[...]) -> Int64[...]: ...

    @Convert.kernel
    def convert_element(x):
        return convert(x)

    x = np.tile(np.array([-2.5, -0.5, 0.5, 1.5, 2.7, 2.0**62, -(2.0**63)], dtype), 20)
    assert Convert(x).tolist() == [convert(value) for value in x.tolist()]
    assert convert_element.vectorised
    for index, value in enumerate([np.nan, np.inf, -np.inf, 2.0**63, -1e20]):
        invalid = x.copy()
        invalid[-1 - 30 * index] = value
        error = "OverflowError" if index else "ValueError"
        with pytest.raises(KernelError, match=rf"(?s){error}.*return convert"):
            Convert(invalid)


def skip_nan(x, out):
    for i in range(len(x)):
        out[i] = int(x[i]) if x[i] == x[i] else -1


def catch_error(x, out):
    for i in range(len(x)):
        try:
            out[i] = int(x[i])
        except Exception:
            out[i] = -1


def store_float(x, out):
    for i in range(len(x)):
        out[i] = x[i]


def loop_until_converted(x, out):
    value = x[1]
    while int(value) < 10:
        value += 1
    out[:] = 0


def convert_index(x, out):
    for i in range(len(x)):
        out[i] = x[math.floor(x[i]) - 9] > 0


def map_conversion(x, out):
    for i, value in enumerate(map(round, x)):
        out[i] = value


def fill_float(x, out):
    out.fill(x[1])


def define_row_op(kernel):
    @op
    def Row(x: Float64["n"]) -> Int64["n"]: ...

    Row.kernel(kernel)
    return Row


@pytest.mark.parametrize("kernel", [skip_nan, catch_error])
def test_handled_nan_does_not_raise(kernel):
    assert define_row_op(kernel)(np.tile([9.5, np.nan], 40)).tolist() == [9, -1] * 40


@pytest.mark.parametrize(
    "kernel", [store_float, loop_until_converted, convert_index, map_conversion, fill_float]
)
def test_nan_raises_value_error(kernel):
    row_op, x, expected = define_row_op(kernel), np.array([9.5, 10.7]), np.zeros(2, np.int64)
    kernel(x, expected)
    np.testing.assert_array_equal(row_op(x), expected)
    with pytest.raises(KernelError, match="ValueError: cannot convert float NaN"):
        row_op(np.array([9.5, np.nan]))


def test_numpy_cast_wraps_and_its_index_is_checked():
    def cast_elements(x, out):
        for i in range(len(x)):
            out[i] = np.uint8(x[i]) + (x[np.int64(x[i] * 0)] > 1000)

    row_op = define_row_op(cast_elements)
    assert row_op(np.array([1.9, 300.0, -1.0])).tolist() == [1, 44, 255]
    with pytest.raises(KernelError, match="IndexError"):
        row_op(np.array([np.nan]))
