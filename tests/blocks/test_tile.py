"""`tile=`, against NumPy."""

import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float, Float32, KernelError, SignatureError
from ortlab.engine.single_op import OpInvocation
from ortlab.registry import KernelChoice
from tests.blocks.support import FLOAT_DTYPES, assert_kernels_match_reference, make_integral_array
from tests.deployment.support import run_exported

op = ortlab.op(domain="tiles")
SIZES = st.sampled_from([0, 1, 3, 4, 5, 8, 13])
LOOP_SHAPES = st.sampled_from([(), (0,), (1,), (3,), (2, 2)])
BATCH_COUNTS = st.sampled_from([0, 1, 3, 100])


@pytest.fixture(scope="module")
def offset_op():
    @op
    def Offset(x: Float[..., "m", "n"], bias: Float[..., "n"]) -> Float[..., "m", "n"]:
        m, n = x.shape[-2:]
        return x + bias[..., None, :] + np.arange(m)[:, None] * 3 + np.arange(n) - m

    @Offset.kernel(tile={"m": 4, "n": 3})
    def both_axes(x, bias, out, *, m, m_start, n_start):
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                out[i, j] += x[i, j] + bias[j] + (m_start + i) * 3 + n_start + j - m

    @Offset.kernel(tile={"m": 4})
    def row_blocks(x, bias, out, *, m, n, m_start):
        for i in range(len(x)):
            for j in range(n):
                out[i, j] = x[i, j] + bias[j] + (m_start + i) * 3 + j - m

    Offset.native(
        """KERNEL {
          for (int64_t i = 0; i < x_shape[0]; i++)
            for (int64_t j = 0; j < out_shape[1]; j++)
              out[i * out_strides[0] + j] =
                  x[i * x_strides[0] + j] + bias[j] + (m_start + i) * 3 + n_start + j - m;
        }""",
        tile={"n": 4, "m": 3},
    )
    return Offset


@settings(max_examples=60)
@given(LOOP_SHAPES, SIZES, SIZES, st.sampled_from(FLOAT_DTYPES), st.booleans(), BATCH_COUNTS)
def test_blocks_match_numpy(offset_op, loop, m, n, dtype, is_broadcast, batch_count):
    x = make_integral_array((*loop, m, n), dtype, has_nan=True)
    bias = make_integral_array((n,) if is_broadcast else (*loop, n), dtype, seed=1)
    assert_kernels_match_reference(offset_op, [x, bias], batch_count)


@pytest.fixture(scope="module")
def heads_op():
    @op
    def Heads(
        x: Float["s", "h", "d"], y: Float["s", "h"], table: Float["d", "h"]
    ) -> tuple[Float["s", "h", "d"], Float["s", "h"]]:
        return x + table.T, y * 2

    @Heads.kernel(over="h", tile={"s": 4})
    def blocks(x, y, table, out0, out1):
        for i in range(len(x)):
            out1[i] += y[i] * 2
            for j in range(len(table)):
                out0[i, j] += x[i, j] + table[j]

    return Heads


@settings(max_examples=40)
@given(SIZES, SIZES, SIZES, st.sampled_from(FLOAT_DTYPES), BATCH_COUNTS)
def test_over_dimension_after_tiled_dimension(heads_op, s, h, d, dtype, batch_count):
    shapes = (s, h, d), (s, h), (d, h)
    inputs = [make_integral_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    assert_kernels_match_reference(heads_op, inputs, batch_count)


def test_variadic_and_optional_blocks():
    @op
    def Total(bias: Float32["m", "n"] | None, *terms: Float32["m", "n"]) -> Float32["m", "n"]:
        return sum(terms) + (0 if bias is None else bias)

    Total.native(
        """KERNEL {
          for (int64_t i = 0; i < m; i++)
            for (int64_t j = 0; j < out_shape[1]; j++) {
              float sum = bias ? bias[i * bias_strides[0] + j] : 0;
              for (int64_t k = 0; k < terms_count; k++)
                sum += terms[k][i * terms_strides[k][0] + j];
              out[i * out_strides[0] + j] = sum;
            }
        }""",
        tile={"n": 4},
    )
    x, y = (make_integral_array((3, 9), np.float32, seed) for seed in (0, 1))
    np.testing.assert_array_equal(Total(None, x, y), x + y)
    np.testing.assert_array_equal(Total(x, x, y), 2 * x + y)


def test_unwritten_elements_are_zero_and_overlap_is_safe():
    @ortlab.op(domain="tiles", inplace="x")
    def Shift(x: Float32["m", "n"]) -> Float32["m", "n"]: ...

    @Shift.kernel(tile={"n": 4})
    def shift(x, out):
        for i in range(x.shape[0]):
            for j in range(1, x.shape[1]):
                out[i, j] = x[i, j - 1]

    x = np.arange(1, 31, dtype=np.float32).reshape(3, 10)
    expected = np.where(np.arange(10) % 4, x - 1, 0)
    session = OpInvocation.from_arguments(Shift.definition, [x], {}).load_session().inference
    binding, value = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy(x)
    binding.bind_ortvalue_input(session.get_inputs()[0].name, value)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, value)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(x, expected)


def test_index_beyond_block_raises():
    @op
    def Copy(x: Float32["n"]) -> Float32["n"]: ...

    @Copy.kernel(tile={"n": 4})
    def copy(x, out, *, n):
        for i in range(n):
            out[i] = x[i]

    with pytest.raises(KernelError, match="out of bounds"):
        Copy(np.ones(9, np.float32))


def test_strided_block_vectorizes_without_gather():
    @op
    def Double(x: Float32["m", "n"]) -> Float32["m", "n"]: ...

    @Double.kernel(tile={"m": 8, "n": 256})
    def double(x, out):
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                out[i, j] = x[i, j] * 2

    assert double.vectorised
    assert "masked.gather" not in double.llvm_ir
    assert "memset" not in double.llvm_ir


def test_views_of_strided_block():
    @op
    def Views(x: Float32["m", "n"]) -> Float32["m", "n"]: ...

    @Views.kernel(tile={"n": 4})
    def add_views(x, out):
        out[0] = x[1].reshape(2, 2).T.ravel()  # `reshape` needs a contiguous type.
        out[1, 1:] = x[1:, :3][1].reshape(3)
        out[2, :2] = x[0, ::2] + x[:2, 3]
        row = x[0] if x[0, 0] else x[:, 1]
        out[3] = row
        out[2:, 2:] += x[::2, 1:3]

    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    expected = np.zeros_like(x)
    for start in (0, 4):
        add_views(x[:, start : start + 4], expected[:, start : start + 4])
    np.testing.assert_array_equal(Views(x), expected)


@pytest.fixture
def start_op():
    @op
    def Start(x: Float32["n"]) -> Float32["n"]: ...

    @Start.kernel(tile={"n": (4, 3)})
    def write_start(x, out, *, n_start):
        out[:] = n_start

    return Start


def test_selected_tile_survives_pickling_and_export(start_op, tmp_path):
    x, binding = np.zeros(7, np.float32), start_op.definition.binding
    assert start_op(x).tolist() == [0, 0, 0, 0, 4, 4, 4]
    kernel = start_op.kernels["write_start"]
    binding.set_current_kernels([kernel], [KernelChoice(range(8), kernel, tile=(("n", 3),))])
    library = ortlab.export(start_op, tmp_path / "start.so")
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)([0.0] * 7).tolist())"
    command = [sys.executable, "-c", script]
    output = subprocess.run(
        command, input=pickle.dumps(start_op), stdout=subprocess.PIPE, check=True
    )
    assert output.stdout.strip() == b"[0.0, 0.0, 0.0, 3.0, 3.0, 3.0, 6.0]"
    for size, tile_size in ((7, 3), (9, 4)):
        x, expected = np.zeros(size, np.float32), np.arange(size) // tile_size * tile_size
        np.testing.assert_array_equal(run_exported(library, start_op, x), expected)


def test_tune_selects_fastest_tile():
    @op
    def Negate(x: Float32["n"]) -> Float32["n"]: ...

    @Negate.kernel(tile={"n": (1, 4096)})
    def negate(x, out):
        for i in range(len(x)):
            out[i] = -x[i]

    tuning = Negate.tune(np.ones(50_000, np.float32))
    assert tuning.tiles == [{"n": 4096}]
    assert "negate (n=4096)" in repr(tuning)
    assert {choice.tile for choice in Negate.definition.binding.tuning} == {(("n", 4096),)}


def test_profile_counts_blocks(start_op):
    invocation = OpInvocation.from_arguments(start_op.definition, [np.zeros(9, np.float32)], {})
    profile = ortlab.Session(invocation.build_model()).profile(invocation.feeds, runs=1)
    assert sum(batch.end - batch.begin for batch in profile.batches) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": {"z": 4}}, 'it takes are: "m", "n", "k", "s"'),
        ({"tile": 4}, "takes a dict"),
        *(({"tile": {"m": size}}, "an int from 1") for size in (0, -1, 2.0, True, (), "4", 2**63)),
        ({"tile": {"m": 4}, "over": "m"}, "both `over=` and `tile=`"),
        ({"tile": {"k": 4}}, "twice or inside an expression; `y`"),
        ({"tile": {"s": 4}}, "twice or inside an expression; `z`"),
        ({"tile": {"n": 4}}, "give `reduce=`"),
        ({"tile": {"n": 4}, "reduce": "mean"}, "sum, prod, min, max, not 'mean'"),
        ({"tile": {"n": 4}, "reduce": {"x": "sum"}}, "it takes are: `out`"),
        ({"tile": {"m": 4}, "reduce": "sum"}, "needs an output that lacks"),
        ({"mutates": "x"}, 'needs inplace="x"'),
        ({"tile": {"m": 4}, "lang": "cuda"}, "a CUDA kernel takes no"),
    ],
)
def test_invalid_options(options, message):
    @op
    def Invalid(
        x: Float32["m", "n"], y: Float32["k", "k"], z: Float32["s", "s + 1"]
    ) -> Float32["m"]: ...

    with pytest.raises(SignatureError, match=message):
        Invalid.native("KERNEL {}", **options)
