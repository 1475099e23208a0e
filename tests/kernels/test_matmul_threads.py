"""A large product in a kernel that runs as one slice is split over the thread pool."""

import functools
import os

import numpy as np
import pytest

import ortlab
from ortlab import Float32, Int64
from tests.ops.support import random_floats

pytestmark = pytest.mark.slow
op = ortlab.op(domain="test.matmul_threads")
MODES = ["plain", "transposed", "packed", "accumulated"]


@functools.cache
def define_product_op():
    @op
    def Product(
        a: Float32[..., "m", "k"], b: Float32["k", "n"], c: Float32["n", "k"], mode: Int64[()]
    ) -> Float32[..., "m", "n"]: ...

    @Product.kernel
    def multiply(a, b, c, mode, out):
        if mode == 0:
            np.matmul(a, b, out=out)
        elif mode == 1:
            np.matmul(a, c.T, out=out)
        elif mode == 2:
            np.matmul(a, ortlab.pack_matrix(b), out=out)
        else:
            out += a @ b

    return Product


@pytest.mark.parametrize("mode", MODES)
def test_split_product_has_the_bits_of_a_serial_one(mode):
    shapes = [(1, 1000, 777), (8, 49, 2000), (25, 5, 9000), (197, 383, 300), (700, 17, 260)]
    for m, n, k in [*shapes, *np.random.default_rng(0).integers(1, 300, (20, 3))]:
        a, b = random_floats(m, k), random_floats(k, n)
        operands = b, b.T.copy(), MODES.index(mode)
        split = define_product_op()(a, *operands)
        serial, _ = define_product_op()(np.stack([a, a]), *operands)  # Slices take the pool.
        np.testing.assert_array_equal(split, serial)
        np.testing.assert_allclose(split, a.astype(float) @ b, atol=1e-3)


def test_only_a_call_that_leaves_the_pool_idle_is_split():
    @op
    def Counts(x: Float32[...], *, tasks: int = 1) -> Int64[..., 3]: ...

    Counts.native("""
        int64_t ortlab_count_routine_tasks(int64_t ns);
        static void count_tasks(int64_t index, void *out) {
          if (!index) *(int64_t *)out = ortlab_count_routine_tasks(1000000);
        }
        KERNEL {
          ortlab_parallel_for(ctx, count_tasks, tasks, 0, out);
          count_tasks(0, out + 1);
          out[2] = ortlab_count_routine_tasks(1000);
        }""")
    has_cores = len(os.sched_getaffinity(0)) > 1
    assert (Counts(np.float32(0)) > 1).tolist() == [has_cores, has_cores, False]
    assert (Counts(np.float32(0), tasks=2) > 1).tolist() == [False, has_cores, False]
    assert (Counts(np.zeros(2, np.float32)) == 1).all()
