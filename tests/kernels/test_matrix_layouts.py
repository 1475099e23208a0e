"""Transposed copies and `pack_matrix`, compared with NumPy."""

import functools
import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ortlab
from ortlab import Float32, Int64, Number
from tests.kernels.test_matmul import (
    as_strided,
    layouts,
    make_integers,
    make_view,
    seeded,
    sizes,
)

pytestmark = pytest.mark.slow
op = ortlab.op(domain="test.matrix_layouts")


@functools.cache
def define_copy_op():
    @op
    def Copy(source: Number["i"], target: Number["j"], views: Int64[3, 3]) -> Number["j"]: ...

    @Copy.kernel(boundscheck=False)
    def copy_view(source, target, views, out):
        shape = views[2, 0], views[2, 1]
        out[:] = target
        view = as_strided(out[views[1, 0] :], shape, (views[1, 1], views[1, 2]))
        view[:] = as_strided(source[views[0, 0] :], shape, (views[0, 1], views[0, 2]))

    return Copy


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@seeded
@given(sizes, sizes, st.permutations(["padded", "padded F"]) | st.tuples(layouts, layouts))
def test_copies_match_numpy(dtype, m, n, view_layouts):
    values = np.arange(m * n, dtype=dtype).reshape(m, n)
    buffers, views, descriptions = zip(
        *map(make_view, (values, -values), view_layouts), strict=True
    )
    actual = define_copy_op()(*buffers, np.array([*descriptions, (m, n, 0)]))
    views[1][:] = values
    np.testing.assert_array_equal(actual, buffers[1])


def test_transposed_copy_may_overlap_or_broadcast():
    @op
    def Transpose(x: Float32["n", "n"]) -> tuple[Float32["n", "n"], Float32["n", "n"]]: ...

    @Transpose.kernel
    def transpose(x, out0, out1):
        out0[:] = x.T
        out0[1:] = out0[:, :-1].T
        out1[:] = x[:, :1].T

    (x,) = make_integers(0, (37, 37))
    transpose(x, *(expected := np.empty((2, 37, 37), np.float32)))
    np.testing.assert_array_equal(Transpose(x), expected)
    assert "transpose_32" in transpose.assembly


def pack_with_numpy(weight, precision):
    """The panels that `targets.matmul` specifies."""
    k, n = weight.shape
    words = np.pad(weight.astype(np.float32), [(0, 0), (0, -n % 16)])
    if precision == "bfloat16":
        halves = np.pad(words, [(0, k % 2), (0, 0)]).astype(ml_dtypes.bfloat16).view(np.uint16)
        words = halves[::2] | halves[1::2].astype(np.uint32) << 16
    return words.reshape(len(words), -(-n // 16), 16).swapaxes(0, 1)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@seeded
@given(sizes, sizes, layouts, st.sampled_from([np.float32, np.float32, np.float16, np.int64]))
def test_panels_match_numpy(precision, k, n, layout, dtype):
    weight = (100 * np.random.default_rng(k).standard_normal((k, n))).astype(dtype)
    packed = ortlab.pack_matrix(make_view(weight, layout)[1], precision)
    np.testing.assert_array_equal(packed.panels, pack_with_numpy(weight, precision), strict=True)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_packing_allocates_only_its_result(precision):
    weight = np.ones((1000, 1000), np.float32)
    ortlab.pack_matrix(weight[:1], precision)
    tracemalloc.start()
    packed = ortlab.pack_matrix(weight.T, precision)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1.05 * packed.panels.nbytes


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_tasks_pack_their_operands(precision):
    @op
    def Heads(
        x: Float32["h", "m", "k"], *, precision: str = "float32"
    ) -> Float32["h", "m", "k"]: ...

    def multiply_head(index, x, out, precision):
        scores = x[index] @ ortlab.pack_matrix(x[index].T, precision)
        out[index] = scores @ ortlab.pack_matrix(x[index].astype(np.int8), precision)

    @Heads.kernel
    def multiply(x, out, *, ctx, precision):
        ctx.parallel_for(multiply_head, len(x), args=(x, out, precision))

    for m, k in itertools.product((1, 21, 130), (3, 64)):
        x = make_integers(m, (3, m, k))[0] % 2
        np.testing.assert_array_equal(Heads(x, precision=precision), x @ x.mT @ x)
