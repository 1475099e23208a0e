"""`mutates=`: the kernel changes part of an input's values."""

import mmap
import resource

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float, Float32, Int64, SignatureError
from ortlab.engine.single_op import OpInvocation
from tests.blocks.support import FLOAT_DTYPES, assert_kernels_match_reference, make_integral_array


@pytest.fixture(scope="module")
def append_op():
    @ortlab.op(domain="mutations", inplace="cache")
    def Append(
        cache: Float[..., "t", "d"], row: Float[..., "d"], index: Int64[()]
    ) -> Float[..., "t", "d"]:
        cache = cache.copy()
        cache[..., index : index + 1, :] = row[..., None, :]
        return cache

    @Append.kernel(mutates="cache")
    def append(cache, row, index, *, ctx):
        if index < len(cache):
            for j in range(len(row)):
                cache[index, j] = row[j]

    @Append.kernel(mutates="cache", tile={"t": 4, "d": 2})
    def blocks(cache, row, index, *, t_start):
        if 0 <= index - t_start < len(cache):
            for j in range(len(row)):
                cache[index - t_start, j] = row[j]

    Append.native(
        "KERNEL { if (index < t) cache[index] = row; }", over="d", mutates="cache", name="c"
    )
    return Append


@settings(max_examples=40)
@given(
    st.sampled_from([(), (0,), (3,)]),
    st.sampled_from([0, 1, 9]),
    st.sampled_from([0, 1, 5]),
    st.integers(0, 8),
    st.sampled_from(FLOAT_DTYPES),
)
def test_mutation_matches_numpy_and_preserves_feed(append_op, loop, t, d, index, dtype):
    cache = make_integral_array((*loop, t, d), dtype, has_nan=True)
    row, content = make_integral_array((d,), dtype, seed=1), cache.tobytes()
    assert_kernels_match_reference(append_op, [cache, row, np.array(index)])
    assert cache.tobytes() == content


def run_with_bound_output(operation, inputs, output):
    invocation = OpInvocation.from_arguments(operation.definition, inputs, {})
    session = invocation.load_session().inference
    binding = session.io_binding()
    for name, array in zip(invocation.feeds, inputs, strict=True):
        binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    name = session.get_outputs()[0].name
    binding.bind_output(name, "cpu", 0, output.dtype.type, output.shape, output.ctypes.data)
    session.run_with_iobinding(binding)


@pytest.mark.parametrize("name", ["append", "blocks", "c"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("output_row", [0, 1, 2, 11])
def test_any_overlap_of_bound_buffers(append_op, name, dtype, output_row):
    buffer = np.arange(60).reshape(20, 3).astype(dtype)
    inputs = [buffer[1:10], buffer[4], np.array(5)]
    expected = append_op.definition.reference.function(*inputs)
    output = buffer[output_row : output_row + 9]
    with append_op.use(name):
        run_with_bound_output(append_op, inputs, output)
    np.testing.assert_array_equal(output, expected)


def test_shared_buffer_is_not_copied(append_op):
    """Any copy would read every page of the cache, and so map it."""
    page_count, row_length = 16_384, mmap.PAGESIZE // 4
    memory = mmap.mmap(-1, page_count * mmap.PAGESIZE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    cache = np.frombuffer(memory, np.float32).reshape(page_count, row_length)
    arguments = [np.ones(row_length, np.float32), np.array(1)]
    with append_op.use("append"):
        run_with_bound_output(append_op, [cache[:2], *arguments], cache[:2])
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        run_with_bound_output(append_op, [cache, *arguments], cache)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < page_count // 8
    assert cache[:3, 0].tolist() == [0, 1, 0]


def test_reduction_starts_from_mutated_input():
    @ortlab.op(domain="mutations", inplace="counts")
    def Count(counts: Int64["k"], bins: Int64["n"]) -> Int64["k"]: ...

    @Count.kernel(over="n", reduce="sum", mutates="counts")
    def count(counts, bins):
        counts[bins] += 1

    for size in (0, 9001):
        bins = np.arange(size) % 3
        np.testing.assert_array_equal(
            Count([5, 6, 7], bins), np.bincount(bins, minlength=3) + np.array([5, 6, 7])
        )


def test_mutated_input_cannot_be_broadcast(append_op):
    with append_op.use("append"), pytest.raises(SignatureError, match="cannot be broadcast"):
        append_op(np.ones((4, 2), np.float32), np.ones((3, 2), np.float32), 0)


def test_mutated_input_needs_equal_shape_and_array_slice():
    @ortlab.op(domain="mutations", inplace="x")
    def Transpose(x: Float32["m", "n"]) -> Float32["n", "m"]: ...

    with pytest.raises(SignatureError, match="equal shape and type"):
        Transpose.kernel(mutates="x")(lambda x: None)

    @ortlab.op(domain="mutations", inplace="x")
    def Increment(x: Float32[...]) -> Float32[...]: ...

    with pytest.raises(SignatureError, match="gets one element"):
        Increment.kernel(mutates="x")(lambda x: None)
