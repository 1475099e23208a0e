"""Shapes, broadcasting and batches, compared with NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import ortlab
from ortlab import Float, Int64
from ortlab.engine import BatchRecorder, SessionOverrides
from ortlab.engine.single_op import OpInvocation
from ortlab.schema.dims import parse_dim
from tests.ops.support import random_floats

op = ortlab.op(domain="test.loops")
DIM_SIZES = st.sampled_from([0, 1, 2, 3, 5, 47, 48, 130])
DTYPES = st.sampled_from(["f4", "f8", "f2"])
BATCH_COUNTS = st.sampled_from([0, 1, 2, 3, 7, 1000])


@pytest.fixture(scope="module")
def elementwise_op():
    @op
    def Blend(a: Float[...], b: Float[...], c: Float[...]) -> tuple[Float[...], Float[...]]:
        return a + 2 * b + 4 * c, np.broadcast_arrays(a, b, c)[1]

    Blend.kernel(lambda a, b, c: (a + 2 * b + 4 * c, b))
    Blend.native("KERNEL { *out0 = a + 2 * b + 4 * c; *out1 = b; }")
    return Blend


@pytest.fixture(scope="module")
def matvec_op():
    @op
    def MatVec(m: Float[..., "r", "c"], v: Float[..., "c"], shift: Float[...]) -> Float[..., "r"]:
        return (m * v[..., None, :]).sum(-1) + shift[..., None]

    @MatVec.kernel
    def multiply_matrix(m, v, shift, out):
        for i in range(len(out)):
            out[i] = m[i] @ v + shift

    @MatVec.kernel(over="r")
    def multiply_row(m, v, shift):
        return np.dot(m, v) + shift

    MatVec.native(
        "KERNEL { *out = shift; for (int j = 0; j < c; j++) *out += m[j] * v[j]; }", over="r"
    )
    return MatVec


@pytest.fixture(scope="module")
def scan_op():
    @op
    def Running(x: Float["b", "l", "d", "e"], gain: Float["d"]) -> Float["d", "l", "b", "e"]:
        return (x.cumsum(1) * gain[:, None]).transpose(2, 1, 0, 3)

    @Running.kernel(over=("b", "d"))
    def compute_running_sum(x, gain, out):
        for j in range(x.shape[1]):
            total = 0.0
            for i in range(len(x)):
                total += x[i, j]
                out[i, j] = total * gain

    Running.native(
        "KERNEL { T total = 0; for (int i = 0; i < l; i++) out[i] = (total += x[i]) * gain; }",
        over=("e", "d", "b"),
    )
    return Running


def make_integral_array(shape, dtype, seed):
    """Return integer-valued floats, whose sums are exact in any order."""
    return np.asarray(np.round(random_floats(*shape, seed=seed) * 2), dtype)


def assert_kernels_match_reference(operation, shapes, dtype, batch_count):
    inputs = [make_integral_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    definition = operation.definition
    invocation = OpInvocation.from_arguments(definition, inputs, {})
    expected = definition.reference.function(*(array.astype("f8") for array in inputs))
    for kernel in operation.kernels.values():
        recorder = BatchRecorder(1000)
        session = invocation.load_session(
            SessionOverrides({definition: kernel}, batch_count, recorder), intra_op_num_threads=2
        )
        for actual, reference in zip(
            session.run(None, invocation.feeds),
            expected if isinstance(expected, tuple) else [expected],
            strict=True,
        ):
            np.testing.assert_array_equal(
                actual, np.asarray(reference, dtype), strict=True, err_msg=kernel.name
            )
        records = np.sort(recorder.drain_records(), order="begin")
        assert [0, *records["end"]] == [*records["begin"], *records["total"][:1]] or not len(
            records
        )


@st.composite
def draw_loop_shapes(draw, count):
    base = tuple(
        draw(st.lists(DIM_SIZES, max_size=4).filter(lambda sizes: np.prod(sizes) < 40_000))
    )
    shapes = [tuple(size if draw(st.booleans()) else 1 for size in base) for _ in range(count)]
    return [shape[draw(st.integers(0, len(shape))) * draw(st.booleans()) :] for shape in shapes]


@settings(max_examples=150)
@given(draw_loop_shapes(3), DTYPES, BATCH_COUNTS)
def test_elementwise_broadcasting(elementwise_op, shapes, dtype, batch_count):
    assert_kernels_match_reference(elementwise_op, shapes, dtype, batch_count)


@settings(max_examples=80)
@given(
    mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=5, max_dims=3),
    DIM_SIZES,
    DIM_SIZES,
    DTYPES,
    BATCH_COUNTS,
)
def test_slices_broadcast(matvec_op, loops, r, c, dtype, batch_count):
    m, v, shift = loops.input_shapes
    assert_kernels_match_reference(matvec_op, [(*m, r, c), (*v, c), shift], dtype, batch_count)


@settings(max_examples=80)
@given(
    st.lists(DIM_SIZES, min_size=4, max_size=4).filter(lambda sizes: np.prod(sizes) < 40_000),
    DTYPES,
    BATCH_COUNTS,
)
def test_over_any_dimensions(scan_op, shape, dtype, batch_count):
    assert_kernels_match_reference(scan_op, [shape, shape[2:3]], dtype, batch_count)


TERMS = st.recursive(
    st.sampled_from(["n", "k", "1", "2", "7"]),
    lambda terms: st.builds(
        str.format,
        st.sampled_from(
            [
                "({} + {})",
                "({} - {})",
                "({} * {})",
                "({} // {})",
                "({} % {})",
                "min({}, {})",
                "max({}, -{})",
            ]
        ),
        terms,
        terms,
    ),
    max_leaves=5,
)


@settings(max_examples=80)
@given(TERMS, st.integers(0, 9), st.integers(-4, 4))
def test_dimension_arithmetic_matches_python(text, n, k):
    @op
    def Sized(x: Float["n"], *, k: int, ctx) -> Int64[text]:
        return np.zeros(eval(text, {"n": len(x), "k": k}), int)

    try:
        size = eval(text, {"n": n, "k": k})
    except ZeroDivisionError:
        size = -1
    if size < 0:
        with pytest.raises(ortlab.SignatureError, match="negative or undefined"):
            Sized(random_floats(n), k=k)
    else:
        assert (
            Sized(random_floats(n), k=k).shape
            == (size,)
            == (parse_dim(text).evaluate({"n": n, "k": k}),)
        )


def test_batch_count_grows_with_input_size(elementwise_op):
    definition, recorder = elementwise_op.definition, BatchRecorder(10_000)
    session = OpInvocation.from_arguments(definition, [random_floats(1)] * 3, {}).load_session(
        SessionOverrides(recorder=recorder)
    )

    def measure_batch_counts(size):
        for _ in range(30):
            session.run(
                None, dict.fromkeys(("input0", "input1", "input2"), np.ones(size, np.float32))
            )
            yield len(recorder.drain_records())

    assert min(measure_batch_counts(8)) == 1
    assert min(list(measure_batch_counts(1 << 21))[1:]) > 1
