"""`over=` on the factors of a product, as for grouped attention heads."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float, Float32, SignatureError

op = ortlab.op(domain="factors")


def define_grouped_op():
    @op
    def Grouped(
        q: Float["b", "kv * g", "d"], k: Float["b", "kv", "d"], *, g: int
    ) -> Float["b", "kv * g", "d"]:
        return q + 100 * np.repeat(k, g, axis=1)

    return Grouped


def add_head(q, k, out):
    for i in range(len(q)):
        out[i] = q[i] + 100 * k[i]


def add_group(q, k, out, *, g):
    for head in range(g):
        for i in range(len(k)):
            out[head, i] = q[head, i] + 100 * k[i]


def add_batched_group(q, k, out):
    for batch in range(q.shape[0]):
        for head in range(q.shape[1]):
            for i in range(q.shape[2]):
                out[batch, head, i] = q[batch, head, i] + 100 * k[batch, i]


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (add_head, {"over": ("b", "kv", "g")}),
        (add_group, {"over": ("kv", "b")}),
        (add_batched_group, {"over": "kv"}),
        (add_batched_group, {"over": "kv", "tile": {"d": 2}}),
        (add_batched_group, {"over": "kv", "tile": {"b": 2}}),
    ],
)
def test_factors_match_numpy(function, options):
    grouped = define_grouped_op()
    grouped.kernel(function, **options)

    @settings(max_examples=30, derandomize=True, deadline=None)
    @given(st.tuples(*[st.integers(0, 3)] * 4), st.sampled_from([np.float32, np.float16]))
    def compare_sizes(sizes, dtype):
        b, kv, g, d = sizes
        random = np.random.default_rng(sizes)
        q = random.integers(0, 99, (b, kv * g, d)).astype(dtype)
        k = random.integers(0, 9, (b, kv, d)).astype(dtype)
        np.testing.assert_array_equal(grouped(q, k, g=g), q + 100 * np.repeat(k, g, axis=1))

    compare_sizes()


def test_reduction_over_a_factor():
    @op
    def SumGroups(x: Float32["kv * g * 2"], *, kv: int, g: int) -> Float32["kv * 2"]: ...

    @SumGroups.kernel(over=("kv", "g"), reduce="sum")
    def accumulate(x, out):
        out[0] += x[0]
        out[1] += x[1]

    x = np.arange(24, dtype=np.float32)
    np.testing.assert_array_equal(SumGroups(x, kv=3, g=4), x.reshape(3, 4, 2).sum(1).ravel())
    with pytest.raises(ortlab.OrtlabError, match="negative"):
        SumGroups(x, kv=-3, g=-4)


def test_inner_factor_alone_is_rejected():
    with pytest.raises(SignatureError, match='"g".*leading factor'):
        define_grouped_op().kernel(add_group, over="g")
