"""Array operations in compiled Python kernels, compared with NumPy."""

import itertools
import platform

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float32, Float64, Int64, KernelError, Number

op = ortlab.op(domain="test.arrays")
random = np.random.default_rng(0)


def test_argmax_and_argsort_with_ties_and_nan():
    @op
    def Order(x: Number["n"]) -> tuple[Int64[()], Int64[()], Int64["n"], Number["n"]]: ...

    @Order.kernel
    def sort_and_search(x, out2, out3):
        out2[:], out3[:] = np.argsort(x, kind="stable"), np.sort(x)
        return x.argmax(), np.argmin(x)

    for size, nan_count in itertools.product((1, 2, 7, 256, 257, 1500), (0, 1, 3)):
        for limit in (3, 1000):
            x = random.integers(-limit, limit, size).astype(np.float32)
            x[random.integers(size, size=nan_count)] = np.nan
            expected = x.argmax(), x.argmin(), np.argsort(x, kind="stable"), np.sort(x)
            for pair in zip(Order(x), expected, strict=True):
                np.testing.assert_array_equal(*pair)
    with pytest.raises(KernelError, match="empty array"):
        Order(np.zeros(0, np.float32))


def test_matrix_products():
    @op
    def Products(a: Float32["m", "k"], b: Float32["j", "n"]) -> Float32["m", "n"]: ...

    @Products.kernel
    def multiply(a, b, out):
        out[:] = a @ b
        out[0] = np.dot(a[1], b)
        out[:, 0] = a @ b[:, 1]
        out[1, 1] = np.linalg.norm(a[0])

    a, b = random.standard_normal((2, 19, 19), np.float32)
    expected = np.empty((5, 11), np.float32)
    multiply(a[:5], b[:, :11], expected)
    np.testing.assert_allclose(Products(a[:5], b[:, :11]), expected, atol=1e-5)
    with pytest.raises(KernelError, match=r"(?s)inner dimensions.*a @ b"):
        Products(a, b[1:])


@pytest.fixture(scope="module")
def move_op():
    @op
    def Move(
        x: Int64[5, 6], bounds: Int64[4, 3], is_row_source: ortlab.Bool[()]
    ) -> Int64[5, 6]: ...

    @Move.kernel
    def copy_slice(x, bounds, is_row_source, out):
        out[...] = x
        source = out[
            bounds[0, 0] : bounds[0, 1] : bounds[0, 2], bounds[1, 0] : bounds[1, 1] : bounds[1, 2]
        ]
        rows, columns = (
            slice(bounds[2, 0], bounds[2, 1], bounds[2, 2]),
            slice(bounds[3, 0], bounds[3, 1], bounds[3, 2]),
        )
        if is_row_source:
            out[rows, columns] = source[0]
        else:
            out[rows, columns] = source

    return Move


@st.composite
def draw_slice_pair(draw, size):
    """Two slices, usually of broadcastable lengths."""
    count = draw(st.integers(0, 3))

    def draw_slice(count):
        step = draw(st.sampled_from([1, 2, -1, -2]))
        start = draw(st.integers(0, size - 1 - abs(step) * max(count - 1, 0)))
        start = start if step > 0 else -1 - start
        return [start, start + count * step, step]

    return draw_slice(draw(st.sampled_from([count, count, count, 1, 2]))), draw_slice(count)


@settings(max_examples=300)
@given(draw_slice_pair(5), draw_slice_pair(6), st.booleans())
@example(([0, 4, 1], [1, 5, 1]), ([0, 6, 1], [0, 6, 1]), False)
@example(([0, 3, 1], [0, 3, 1]), ([0, 3, 1], [0, 3, 1]), False)
@example(([0, 3, 1], [0, 5, 2]), ([0, 3, 1], [0, 5, 2]), False)
def test_assignment_broadcasts_and_allows_overlap(move_op, rows, columns, is_row_source):
    x, expected = np.arange(30).reshape(5, 6), np.empty((5, 6), np.int64)
    inputs = x, np.array([rows[0], columns[0], rows[1], columns[1]]), is_row_source
    try:
        move_op.kernels["copy_slice"](*inputs, expected)
    except (ValueError, IndexError) as error:
        with pytest.raises(KernelError, match=type(error).__name__):
            move_op(*inputs)
    else:
        np.testing.assert_array_equal(move_op(*inputs), expected)


def test_reversed_range_and_array():
    @op
    def Countdown(start: Int64[()], stop: Int64[()], step: Int64[()]) -> Int64["?k"]: ...

    @Countdown.kernel
    def reverse_range(start, stop, step):
        values, count = np.empty(20, np.int64), 0
        for i in reversed(range(start, stop, step)):
            values[count], count = i, count + 1
        return reversed(values[:count])

    for steps in itertools.product((-4, 0, 7), (-4, 0, 6), (1, 3, -1, -4)):
        assert Countdown(*steps).tolist() == list(range(*steps))


def test_live_arrays_from_one_allocation_site_do_not_alias():
    @op
    def Keep(x: Float64[..., "n"]) -> Float64[..., "n"]: ...

    @Keep.kernel
    def keep_temporaries(x, out):
        older, old, retained = x * 1, x * 2, [x * 3]
        for i in range(5):
            older, old = old, older + old
            if i % 2:
                retained.append(old)
        out[:] = retained[1] + retained[2] * older

    for n in (0, 3, 128, 129):
        x, expected = random.standard_normal((9, n)), np.empty((9, n))
        for rows in zip(x, expected, strict=True):
            keep_temporaries(*rows)
        np.testing.assert_array_equal(Keep(x), expected)


@pytest.mark.parametrize("boundscheck", [True, False])
def test_small_arrays_are_on_the_stack_only_if_indices_are_checked(boundscheck):
    @op
    def Allocate(x: Float64["n"]) -> tuple[Int64[()], Int64[()]]: ...

    @Allocate.kernel(boundscheck=boundscheck)
    def get_addresses(x):
        return np.empty(len(x)).ctypes.data, np.empty(len(x) + 1).ctypes.data

    def is_on_stack(address):
        with open("/proc/self/maps") as lines:
            [stack] = [line.split()[0] for line in lines if "[stack]" in line]
        low, high = (int(bound, 16) for bound in stack.split("-"))
        return low <= address < high

    assert [is_on_stack(address) for address in Allocate(np.zeros(128))] == [boundscheck, False]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
def test_binary_search_is_branchless():
    @op
    def Search(edges: Float32["n"], x: Float32[...]) -> Int64[...]: ...

    @Search.kernel
    def search_sorted(edges, x):
        low, remaining = 0, len(edges)
        while remaining:
            half = (remaining + 1) // 2
            if edges[low + half - 1] < x:
                low += half
            remaining -= half
        return low

    assert "cmov" in search_sorted.assembly
    edges, x = np.sort(random.random(37, np.float32)), random.random(99, np.float32)
    np.testing.assert_array_equal(Search(edges, x), np.searchsorted(edges, x))
