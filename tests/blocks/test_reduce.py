"""`reduce=`, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Bool, CompileError, Float, Float32, Int64, KernelError, Number
from tests.blocks.support import (
    FLOAT_DTYPES,
    assert_kernels_match_reference,
    make_integral_array,
    run_kernel,
)
from tests.deployment.support import run_exported

op = ortlab.op(domain="reductions")
SIZES = st.sampled_from([0, 1, 7, 8, 9, 2051, 9001])  # The last two need several copies.
BATCH_COUNTS = st.sampled_from([0, 1, 3, 100])


@pytest.fixture(scope="module")
def statistics_op():
    @op
    def Statistics(
        x: Float[..., "n"],
    ) -> tuple[Float[...], Float[...], Float[...], Float[...], Float[..., "n"]]:
        signs = np.where(x < 0, -1, 1).astype(x.dtype)
        minimum, maximum = x.min(-1, initial=np.inf), x.max(-1, initial=-np.inf)
        return x.sum(-1), signs.prod(-1), minimum, maximum, -x

    reductions = {"out0": "sum", "out1": "prod", "out2": "min", "out3": "max"}

    @Statistics.kernel(tile={"n": 8}, reduce=reductions)
    def blocks(x, out4):
        sign = 1.0
        for i in range(len(x)):
            out4[i] = -x[i]
            sign = -sign if x[i] < 0 else sign
        return x.sum(), sign, x.min(), x.max()

    @Statistics.kernel(over="n", reduce=reductions)
    def elements(x):
        return x, -1.0 if x < 0 else 1.0, x, x, -x

    return Statistics


@settings(max_examples=50)
@given(
    st.sampled_from([(), (0,), (3,), (40,)]),
    SIZES,
    st.sampled_from(FLOAT_DTYPES),
    st.booleans(),
    BATCH_COUNTS,
)
def test_each_reduction_matches_numpy(statistics_op, loop, n, dtype, has_nan, batch_count):
    x = make_integral_array((*loop, n), dtype, has_nan=has_nan)
    assert_kernels_match_reference(statistics_op, [x], batch_count)


@pytest.fixture(scope="module")
def scatter_op():
    @op
    def Scatter(
        rows: Float["n", "d"], indices: Int64["n"], base: Float["k", "d"]
    ) -> Float["k", "d"]:
        out = np.zeros_like(base)
        np.add.at(out, indices, rows)
        return out

    @Scatter.kernel(over="n", reduce="sum")
    def add_row(rows, indices, base, out):
        for j in range(len(rows)):
            out[indices, j] += rows[j]

    Scatter.native(
        """KERNEL {
          for (int64_t i = 0; i < rows_shape[0]; i++)
            for (int64_t j = 0; j < rows_shape[1]; j++)
              out[indices[i] * out_strides[0] + j] += rows[i * rows_strides[0] + j];
        }""",
        tile={"n": 8, "d": 2},
        reduce="sum",
    )
    return Scatter


def make_scatter_inputs(rows, row_count):
    indices = np.random.default_rng(0).integers(row_count, size=len(rows))
    return [rows, indices, np.zeros((row_count, rows.shape[1]), rows.dtype)]


@settings(max_examples=40)
@given(SIZES, st.integers(0, 5), st.sampled_from([1, 5, 4001]), st.sampled_from(FLOAT_DTYPES))
def test_scatter_add_matches_numpy(scatter_op, n, d, row_count, dtype):
    rows = make_integral_array((n, d), dtype, has_nan=True)
    assert_kernels_match_reference(scatter_op, make_scatter_inputs(rows, row_count))


@pytest.mark.parametrize("name", ["add_row", "c"])
def test_bits_are_identical_at_any_thread_count(scatter_op, name):
    rows = np.random.default_rng(0).standard_normal((50_001, 3), np.float32)
    inputs, kernel = make_scatter_inputs(rows, 5), scatter_op.kernels[name]
    results = {
        run_kernel(scatter_op, kernel, inputs, batch_count, thread_count)[0].tobytes()
        for thread_count in (1, 2, 3, 8)
        for batch_count in (0, 1, 5, 1000)
    }
    assert len(results) == 1
    # A single copy would add in NumPy's order.
    assert results != {scatter_op.definition.reference.function(*inputs).tobytes()}


def test_large_output_is_not_copied_for_few_rows(scatter_op):
    """With one copy, the rows are added in NumPy's order."""
    rows = np.random.default_rng(0).standard_normal((5001, 3), np.float32)
    inputs = [rows, np.arange(5001) % 5, np.zeros((100_000, 3), np.float32)]
    (actual,) = run_kernel(scatter_op, scatter_op.kernels["add_row"], inputs)
    np.testing.assert_array_equal(actual, scatter_op.definition.reference.function(*inputs))


def test_error_in_one_copy_is_reported(scatter_op):
    inputs = make_scatter_inputs(np.ones((9001, 3), np.float32), 5)
    inputs[1][-1] = 5
    with pytest.raises(KernelError, match="out of bounds"):
        run_kernel(scatter_op, scatter_op.kernels["add_row"], inputs)


@pytest.mark.parametrize("dtype", [np.int8, np.uint64])
def test_integer_identities_and_wrapping(dtype):
    @op
    def Integers(x: Number["n"]) -> tuple[Number[()], Number[()], Number[()], Bool[()]]: ...

    reductions = {"out0": "sum", "out1": "min", "out2": "max", "out3": "prod"}
    Integers.kernel(over="n", reduce=reductions)(lambda x: (x, x, x, x != 0))
    limits = np.iinfo(dtype)
    assert Integers(np.zeros(0, dtype)) == (0, limits.max, limits.min, True)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 9001, dtype)
    assert Integers(x) == (x.sum(dtype=dtype), x.min(), x.max(), x.all())


def test_context_output_is_rejected():
    @op
    def Maximum(x: Float32["n"]) -> Float32[1]: ...

    with pytest.raises(CompileError, match=r"cannot call ctx\.output"):

        @Maximum.kernel(tile={"n": 8}, reduce="max")
        def maximum(x, out, *, ctx):
            ctx.output(0, 1)[0] = x[0]


def test_exported_reduction_has_identical_bits(tmp_path):
    @op
    def Histogram(bins: Int64["n"], weights: Float32["n"]) -> Float32[4]: ...

    Histogram.native("KERNEL { out[bins] += weights; }", over="n", reduce="sum")
    weights = np.random.default_rng(0).standard_normal(50_001, np.float32)
    inputs = np.arange(50_001) % 4, weights
    library = ortlab.export(Histogram, tmp_path / "histogram.so")
    np.testing.assert_array_equal(run_exported(library, Histogram, *inputs), Histogram(*inputs))
