"""Results of CUDA kernels."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from onnx.helper import make_node

import ortlab
from ortlab import Bool, Float, Float32, Int, Int64, Tensor, UInt8
from tests.cuda.support import (
    CUDA,
    GPU,
    RMS_NORM,
    SNAKE,
    define_rms_norm,
    define_snake,
    make_launch_source,
)
from tests.ops.support import make_model, random_floats

pytestmark = pytest.mark.gpu


def test_per_element_under_any_broadcasting(op):
    @op()
    def Mix(a: Float[...], b: Float[...], c: Float[...]) -> Float[...]: ...

    Mix.native("KERNEL { *out = a + 10 * b + 100 * c; }", lang="cuda")

    @settings(max_examples=150)
    @given(mutually_broadcastable_shapes(num_shapes=3, max_dims=6, min_side=0, max_side=7))
    def check_shapes(shapes):
        a, b, c = (
            random_floats(*shape, seed=i).round() for i, shape in enumerate(shapes.input_shapes)
        )
        np.testing.assert_array_equal(Mix(a, b, c), a + 10 * b + 100 * c)

    check_shapes()


def test_element_count_above_32_bits(op):
    @op()
    def Sum(a: UInt8[...], b: UInt8[...]) -> UInt8[...]: ...

    Sum.native("KERNEL { *out = a + b; }", lang="cuda")
    a, b = np.arange(65_537).astype(np.uint8)[:, None], np.arange(65_539).astype(np.uint8)
    actual = Sum(a, b)
    for row in (0, 32_768, 65_535, 65_536):
        np.testing.assert_array_equal(actual[row], a[row] + b)


def test_check_passes_both_kinds_of_body_in_every_type(op, capsys):
    Snake, RmsNorm = define_snake(op), define_rms_norm(op)
    Snake.native(SNAKE, lang="cuda")
    RmsNorm.native(RMS_NORM, lang="cuda")
    Snake.check(random_floats(4, 9), random_floats(9) ** 2 + 0.5)
    RmsNorm.check()
    assert capsys.readouterr().out.count("cuda agrees with numpy") == 2
    assert (
        len(Snake.kernels["cuda"].specializations)
        == len(RmsNorm.kernels["cuda"].specializations)
        == 4
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("body", "width"), [("KERNEL", 4), ("KERNEL_AS_STORED", 2)])
def test_half_types_are_converted_unless_as_stored(op, dtype, body, width):
    @op()
    def Plus(x: Float[...]) -> Float[...]: ...

    source = make_launch_source("out[i] = (float)x[i] + sizeof(T);").replace("KERNEL", body)
    Plus.native(source, lang="cuda")
    x = np.arange(-100, 100).astype(dtype)
    for _ in range(2):  # The first run is guarded.
        np.testing.assert_array_equal(Plus(x).astype(int), np.arange(-100, 100) + width)


def test_per_element_body_accepts_every_parameter_type(op):
    @op()
    def Many(
        index: Int64[...],
        table: Float["k"],
        gain: Float[()],
        bias: Float[()].on_host(),
        mask: Bool[...] | None,
        *more: Float[...],
        steps: list[int],
        mode: str = "up",
        scale: float = 2.0,
    ) -> tuple[Float[...], Int64[...]]:
        value = table[index % len(table)] * gain + bias + sum(more) * scale
        value = value if mask is None else value * mask
        return value, np.broadcast_to(index + sum(steps) + (mode == "up"), value.shape)

    source = """KERNEL {
        table_t value = table[index % k] * gain + bias;
        for (int i = 0; i < more_count; i++) value += more[i] * scale;
        *out0 = mask ? value * *mask : value;
        *out1 = index + (mode[0] == 'u');
        for (int i = 0; i < steps_count; i++) *out1 += steps[i];
    }"""
    Many.native(source, lang="cuda")
    index, mask = np.arange(600).reshape(20, 30), random_floats(30) > 0
    for dtype, masked in ((np.float32, mask), (np.float16, None)):
        table, gain, bias, a, b = (
            random_floats(*s, dtype=dtype) for s in ((7,), (), (), (20, 1), (30,))
        )
        inputs = index, table, gain, bias, masked, a, b
        with Many.use("numpy"):
            expected_outputs = Many(*inputs, steps=[3, 4])
        for _ in range(2):
            for actual, expected in zip(Many(*inputs, steps=[3, 4]), expected_outputs, strict=True):
                np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-6)


def test_named_dimensions_can_be_looped_over(op):
    @op()
    def Scale(x: Float32["b", "c", "t"], gain: Float32["c"]) -> Float32["b", "c", "t"]:
        return x * gain[:, None]

    Scale.native("KERNEL { *out = x * gain; }", lang="cuda", over=("b", "c", "t"))
    Scale.check()


def test_host_input_scratch_and_dynamic_size(op):
    @op()
    def Above(x: Float["n"], limit: Float32[()].on_host()) -> Float["?k"]:
        return x[x > limit]

    source = """
    #include <cub/device/device_select.cuh>
    KERNEL {
        T *selected = (T *)ortlab_scratch(ctx, n * sizeof(T));
        int64_t *count = (int64_t *)ortlab_scratch(ctx, sizeof(int64_t)), k;
        auto is_above = [limit] __device__(T value) -> bool { return value > limit; };
        size_t bytes;
        cub::DeviceSelect::If(NULL, bytes, x, selected, count, n, is_above, stream);
        cub::DeviceSelect::If(ortlab_scratch(ctx, bytes), bytes, x, selected, count, n, is_above, stream);
        cudaMemcpyAsync(&k, count, sizeof k, cudaMemcpyDeviceToHost, stream);
        cudaStreamSynchronize(stream);
        cudaMemcpyAsync(ortlab_output(ctx, 0, 1, &k), selected, k * sizeof(T), cudaMemcpyDefault, stream);
    }"""
    Above.native(source, lang="cuda")
    for x in (
        random_floats(5000),
        random_floats(300),
        random_floats(300, dtype=np.float16),
        -(random_floats(9) ** 2),
    ):
        np.testing.assert_array_equal(Above(x, 0.5), x[x > 0.5])


def test_scratch_is_returned_to_the_provider(op):
    @op()
    def ScratchAddress(x: Float32[1]) -> Int64[1]: ...

    source = """__global__ void write_address(void *scratch, int64_t *out) { *out = (int64_t)scratch; }
    KERNEL { write_address<<<1, 1, 0, stream>>>(ortlab_scratch(ctx, 1 << 26), out); }"""
    ScratchAddress.native(source, lang="cuda")
    model = make_model([ScratchAddress.node("x", "y")], {"x": random_floats(1)}, ["y"])
    session = ortlab.Session(model, providers=[(CUDA, {"gpu_mem_limit": 1 << 28})])
    assert len({int(session.run(None, {"x": random_floats(1)})[0][0]) for _ in range(50)}) < 4
    ScratchAddress.native(source.replace("26", "29"), lang="cuda")
    with pytest.raises(ortlab.OrtlabError, match="Available memory .* is smaller than requested"):
        session.run(None, {"x": random_floats(1)})
    ScratchAddress.native(source, lang="cuda")
    assert session.run(None, {"x": random_floats(1)})[0]


def test_launching_body_must_handle_broadcasting(op):
    @op()
    def Add(a: Float32[..., "n"], b: Float32[..., "n"]) -> Float32[..., "n"]:
        return a + b

    source = """__global__ void add(const T *a, const T *b, T *out, int64_t size) {
        int64_t i = blockIdx.x * 256 + threadIdx.x;
        if (i < size) out[i] = a[i] + b[i];
    }
    KERNEL { add<<<(out_size + 255) / 256, 256, 0, stream>>>(%s, out, out_size); }"""
    Add.native(source % "a, b", lang="cuda")
    np.testing.assert_array_equal(
        Add(random_floats(4, 3), random_floats(4, 3)), 2 * random_floats(4, 3)
    )
    with pytest.raises(ortlab.KernelError, match="`b` is broadcast.*ortlab_broadcast"):
        Add(random_floats(4, 3), random_floats(1, 3))
    Add.native(source % "ortlab_broadcast(ctx, a), ortlab_broadcast(ctx, b)", lang="cuda")
    Add.check(random_floats(5, 1, 3), random_floats(4, 3))
    # Unsqueeze gives a view, so both inputs have one address.
    x, nodes = (
        random_floats(4, 3),
        [make_node("Unsqueeze", ["x", "axes"], ["a"]), Add.node(["a", "x"], "y")],
    )
    session = ortlab.Session(make_model(nodes, {"x": x}, ["y"], {"axes": np.int64([1])}), None, GPU)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x[:, None] + x)


@pytest.mark.parametrize(
    "source",
    [
        "KERNEL { *out = ((const float *)state[0].data)[i % state[0].shape[0]]; }",
        """__global__ void lookup(const int64_t *i, const float *table, int64_t size, float *out) {
            out[threadIdx.x] = table[i[threadIdx.x] % size];
        }
        KERNEL { lookup<<<1, i_size, 0, stream>>>(i, (float *)state[0].data, state[0].size, out); }""",
    ],
    ids=["per element", "launching"],
)
def test_setup_reads_device_constants_and_uploads_state(op, source):
    @op()
    def Lookup(i: Int64[...], table: Float32["k"]) -> Float32[...]: ...

    calls = []
    Lookup.native(source, lang="cuda", setup=lambda table: calls.append(1) or np.cumsum(table))
    i, table = np.arange(20), random_floats(7)
    model = make_model([Lookup.node(["i", "table"], "y")], {"i": i}, ["y"], {"table": table})
    session = ortlab.Session(model, providers=[CUDA])
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, {"i": i})[0], np.cumsum(table)[i % 7])
    assert len(calls) == 1


def test_alias_and_shape_function(op):
    @op(alias={"x": "out0"})
    def Both(x: Int["n"]) -> tuple[Int["n"], Int]:
        return x, np.repeat(x, 2)

    Both.shape(lambda x: (x, (2 * x[0],)))
    source = """__global__ void repeat(const T *x, T *out) { out[blockIdx.x] = x[blockIdx.x / 2]; }
    KERNEL { repeat<<<out1_size, 1, 0, stream>>>(x, out1); }"""
    Both.native(source, lang="cuda")
    for x in (np.arange(5), np.arange(7), np.arange(0)):
        aliased, repeated = Both(x)
        assert aliased.tolist() == x.tolist() and repeated.tolist() == np.repeat(x, 2).tolist()


def test_types_unsupported_on_cuda_run_on_cpu(op):
    @op()
    def Same(x: Tensor[...]) -> Tensor[...]:
        return x

    Same.native("KERNEL { *out = x + 1; }", lang="cuda")
    assert Same(np.int32([1])) == 2
    assert Same(np.array(["text"], object)) == "text"
    assert Same(np.ones(1, ml_dtypes.float8_e4m3fn)).astype(float) == 1
