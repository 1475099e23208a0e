"""Matrix products in compiled Python kernels, compared with NumPy."""

import functools
import itertools

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import CompileError, Float, Float32, Int32, Int64, KernelError, Number
from ortlab.engine.single_op import OpInvocation
from tests.ops.test_interrupts import run_with_sender

op = ortlab.op(domain="test.matmul")
as_strided = np.lib.stride_tricks.as_strided
seeded = settings(max_examples=150, derandomize=True, deadline=None, phases=[Phase.generate])
sizes = st.integers(0, 20) | st.sampled_from([31, 32, 33, 63, 64, 65, 100, 257, 530])
LAYOUTS = ["C", "F", "padded", "strided", "reversed", "padded F"]
layouts = st.sampled_from(LAYOUTS)


def make_view(values, layout):
    """Return a buffer, a view of it that equals `values`, and the view's offset and strides."""
    m, n = values.shape
    row, column = {
        "C": (n, 1),
        "F": (1, m),
        "padded": (n + 3, 1),
        "padded F": (1, m + 5),
        "strided": (2 * n + 1, 2),
        "reversed": (-n, -1),
    }[layout]
    buffer = np.full(2 * (m + 5) * (n + 3), 99, values.dtype)
    offset = m * n if layout == "reversed" else 1
    strides = row * values.itemsize, column * values.itemsize
    view = as_strided(buffer[offset:], (m, n), strides)
    view[:] = values
    return buffer, view, [offset, *strides]


def make_integers(seed, *shapes, dtype=np.float32):
    """Small integers, whose products and sums are exact in any order."""
    random = np.random.default_rng(seed)
    return [random.integers(-8, 9, shape).astype(dtype) for shape in shapes]


@functools.cache
def define_strided_op():
    @op
    def Strided(a: Float["i"], b: Float["j"], c: Float["l"], views: Int64[4, 3]) -> Float["l"]: ...

    @Strided.kernel(boundscheck=False)
    def multiply_views(a, b, c, views, out):
        m, n, k = views[3, 0], views[3, 1], views[3, 2]
        left = as_strided(a[views[0, 0] :], (m, k), (views[0, 1], views[0, 2]))
        right = as_strided(b[views[1, 0] :], (k, n), (views[1, 1], views[1, 2]))
        out[:] = c
        np.matmul(
            left, right, out=as_strided(out[views[2, 0] :], (m, n), (views[2, 1], views[2, 2]))
        )

    return Strided


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@seeded
@given(st.tuples(sizes, sizes, sizes), st.tuples(layouts, layouts, layouts), st.booleans())
def test_views_match_numpy(dtype, shape, view_layouts, has_nan):
    m, n, k = shape
    values = make_integers(sum(shape), (m, k), (k, n), (m, n), dtype=dtype)
    if has_nan and m and n and k:
        values[0][-1, -1], values[1][0, n // 2], values[2][:] = np.nan, np.inf, np.nan
    buffers, views, descriptions = zip(*map(make_view, values, view_layouts), strict=True)
    actual = define_strided_op()(*buffers, np.array([*descriptions, shape]))
    with np.errstate(invalid="ignore"):
        views[2][:] = values[0] @ values[1]
    np.testing.assert_array_equal(actual, buffers[2])


def test_output_may_overlap_an_operand_and_must_have_the_product_shape():
    @op
    def Overlap(a: Float32["m", "k"], b: Float32["k", "n"]) -> Float32["m", "k"]: ...

    @Overlap.kernel
    def multiply_in_place(a, b, out):
        out[:] = a
        np.matmul(out, b, out)
        np.matmul(a[0], b.T, out=out[1])
        np.matmul(a[:2, :2], out[:2], out=out[:2])

    a, b = make_integers(0, (70, 70), (70, 70))
    multiply_in_place(a, b, expected := np.empty_like(a))
    np.testing.assert_array_equal(Overlap(a, b), expected)
    with pytest.raises(KernelError, match=r"(?s)differs in shape.*np.matmul\(out, b, out\)"):
        Overlap(a, b[:, 1:])


def test_tiny_constant_shapes_are_inlined():
    @op
    def Compose(a: Float32[..., 3, 3], b: Float32[..., 3, 3]) -> Float32[..., 3, 3]: ...

    @Compose.kernel
    def compose(a, b, out):
        out[:] = a @ b.T

    a, b = make_integers(0, (5, 3, 3), (5, 3, 3))
    np.testing.assert_array_equal(Compose(a, b), a @ b.swapaxes(1, 2))
    assert "matmul_float32" not in compose.assembly


@pytest.mark.parametrize("exact", [False, True])
def test_long_float32_sums_are_accurate(exact):
    @op
    def Long(a: Float32["m", "k"], b: Float32["k", "n"]) -> Float32["m", "n"]: ...

    @Long.kernel(exact=exact)
    def multiply(a, b, out):
        out[:] = a @ b

    for m, n in (1, 1), (2, 16), (9, 3):
        a, b = np.full((m, 500_000), 0.1, np.float32), np.full((500_000, n), 0.3, np.float32)
        np.testing.assert_allclose(Long(a, b), 15_000, rtol=1e-5)
    if exact:
        a, b = np.random.default_rng(0).standard_normal((2, 40, 40), np.float32)
        in_order = functools.reduce(np.add, map(np.outer, a.T, b))
        np.testing.assert_array_equal(Long(a, b), in_order)
        np.testing.assert_array_equal(Long(a[:1], b), in_order[:1])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_packed_matrix_matches_numpy(precision):
    @op
    def Packed(a: Float32["m", "k"], *, weight: np.ndarray, start: int) -> Float32["m", "k"]: ...

    def pack_weight(*, weight):
        return ortlab.pack_matrix(weight, precision)

    @Packed.kernel(setup=pack_weight)
    def multiply(a, out, *, state, start):
        out[:, :start] = a @ state[:, :start]
        np.matmul(a, state[:, start:][:, :], out=out[:, start:])
        out[0, -1:] = a[0] @ state[:, -1:]

    def round_values(values):
        return values.astype(ml_dtypes.bfloat16 if precision == "bfloat16" else float).astype(float)

    random = np.random.default_rng(0)
    for m, k, start in (1, 1, 0), (7, 33, 16), (13, 70, 5), (2, 601, 64), (6, 17, 17):
        a, weight = (random.standard_normal((rows, k), np.float32) for rows in (m, k))
        a[-1, -1] = np.nan if m > 1 else 1
        expected = round_values(a) @ round_values(weight)
        np.testing.assert_allclose(Packed(a, weight=weight, start=start), expected, atol=2e-4)
        multiply(a, actual := np.empty_like(a), state=pack_weight(weight=weight), start=start)
        np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_captured_packed_matrix():
    a, weight = make_integers(0, (9, 20), (20, 40))
    packed = ortlab.pack_matrix(weight)

    @op
    def Captured(a: Float32["m", 20]) -> Float32["m", 40]: ...

    @Captured.kernel
    def multiply(a, out):
        np.matmul(a, packed, out=out)

    np.testing.assert_array_equal(Captured(a), a @ weight)
    assert multiply.vectorised


def test_pack_matrix_rejects_bad_arguments():
    with pytest.raises(ValueError, match=r"`weight` must be a matrix.*\(3,\)"):
        ortlab.pack_matrix(np.ones(3))
    with pytest.raises(ValueError, match=r"`precision`.*'int8'"):
        ortlab.pack_matrix(np.ones((3, 3)), "int8")
    with pytest.raises(IndexError, match="block of columns"):
        ortlab.pack_matrix(np.ones((3, 3)))[1:, :]
    assert (np.ones((2, 0)) @ ortlab.pack_matrix(np.ones((0, 3)), "bfloat16")).shape == (2, 3)


@pytest.mark.parametrize("dtypes", [(np.uint8, np.int8), (np.int8, np.int8)])
def test_byte_products_do_not_saturate(dtypes):
    @op
    def Bytes(a: ortlab.Tensor["m", "k"], b: ortlab.Int8["k", "n"]) -> Int32["m", "n"]: ...

    @Bytes.kernel
    def multiply(a, b, out):
        out[:] = np.matmul(a, b, dtype=np.int32)

    random = np.random.default_rng(0)
    for m, n, k in itertools.product((1, 13), (3, 80), (0, 5, 1030)):
        a, b = (
            random.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 3], shape).astype(dtype)
            for dtype, shape in zip(dtypes, [(m, k), (k, n)], strict=True)
        )
        np.testing.assert_array_equal(Bytes(a, b), np.matmul(a, b, dtype=np.int32))


def test_other_types_follow_numpy():
    @op
    def Widen(a: Number["n", "n"]) -> tuple[Number["n", "n"], Int64["n", "n"]]: ...

    @Widen.kernel
    def multiply(a, out0, out1):
        np.matmul(a, a, dtype=np.int32, out=out1)
        out0[:] = a @ a

    a = np.random.default_rng(0).integers(-3000, 3000, (5, 5), np.int16)
    wrapped, widened = Widen(a)
    np.testing.assert_array_equal(wrapped, a @ a)
    np.testing.assert_array_equal(widened, np.matmul(a, a, dtype=np.int32))
    with pytest.raises((CompileError, KernelError), match="cannot cast float32 to int32"):
        Widen(a.astype(np.float32))


def test_interrupt_stops_a_kernel_inside_the_microkernel(tmp_path):
    source = """
@op
def Endless(a: Float32["n", "n"]) -> Float32["n", "n"]: ...

@Endless.kernel
def multiply_forever(a, out):
    np.matmul(a, a, out=out)
    while out[0, 0] > 0:
        np.matmul(a, a, out=out)

a = np.ones((600, 600), np.float32)
Endless(0 * a)
print(count_outcomes(lambda: Endless(a), 3))
"""
    assert run_with_sender(source, tmp_path) == ["{'KeyboardInterrupt': 3}"]


def test_exported_library_contains_the_microkernel(tmp_path):
    @op
    def Gram(a: Float32["m", "k"]) -> Float32["m", "m"]: ...

    @Gram.kernel
    def multiply(a, out):
        np.matmul(a, a.T, out=out)

    (a,) = make_integers(0, (70, 33))
    model = OpInvocation.from_arguments(Gram.definition, [a], {}).build_model()
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(ortlab.export(model, tmp_path / "gram.so").path))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    np.testing.assert_array_equal(session.run(None, {session.get_inputs()[0].name: a})[0], a @ a.T)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_packed_matrix_can_be_cut_to_an_even_number_of_rows(precision):
    @ortlab.op
    def Prefix(
        a: ortlab.Float32["m", "j"], b: ortlab.Float32["k", "n"]
    ) -> ortlab.Float32["m", "n"]:
        return a @ ortlab.pack_matrix(b, precision)[: a.shape[1], :]

    b = np.arange(35, dtype="f4").reshape(7, 5)
    b[-1] = np.inf
    a = np.ones((3, 4), "f4")
    np.testing.assert_array_equal(Prefix(a, b), a @ b[:4])

    @Prefix.kernel
    def multiply_prefix(a, b, out, *, j):
        out[:] = a @ ortlab.pack_matrix(b, precision)[:j, :]

    np.testing.assert_array_equal(Prefix(a, b), a @ b[:4])
    with pytest.raises(ortlab.KernelError, match="even number of leading rows"):
        Prefix(a[:, :3], b)
