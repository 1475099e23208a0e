"""KernelContext, as `ctx` in each kernel language."""

import itertools

import numpy as np
import pytest

import ortlab
from ortlab import Float, Int64, OrtlabError
from ortlab.engine import BatchRecorder, SessionOverrides
from tests.ops.support import (
    KERNEL_LANGUAGES,
    create_inference_session,
    make_model,
    make_single_node_model,
    random_floats,
)
from tests.ops.test_custom_op import add_kernel

X = random_floats(4, 3)


@pytest.mark.parametrize("language", KERNEL_LANGUAGES)
def test_counts_inputs_and_stream(op, language):
    @op()
    def Report(
        x: Float[..., "n"], y: Float["n"] | None = None, *, ctx
    ) -> tuple[Int64[..., 4], Float[...] | None]:
        row = [ctx.input_count, ctx.output_count, ctx.input(0).size, ctx.gpu_stream]
        return np.broadcast_to(row, (*x.shape[:-1], 4)), x[..., 0]

    def python_kernel(x, y, out0, *, ctx):
        out0[0], out0[1], out0[2], out0[3] = (
            ctx.input_count,
            ctx.output_count,
            ctx.input(0).size,
            ctx.gpu_stream,
        )
        return x[0]

    c_source = """KERNEL {
        out0[0] = ctx->input_count, out0[1] = ctx->output_count, out0[2] = ctx->inputs[0].size;
        out0[3] = (int64_t)ortlab_gpu_stream(ctx);
        if (out1) *out1 = x[0];
    }"""
    add_kernel(Report, language, python_kernel, c_source)
    assert Report(X, X[0])[0].tolist() == [[2, 2, 12, 0]] * 4
    assert (
        create_inference_session(make_single_node_model(Report, X)).run(None, {"x": X})[0].tolist()
        == [[1, 1, 12, 0]] * 4
    )


@pytest.mark.parametrize("language", [*KERNEL_LANGUAGES, "returned"])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_outputs_whose_size_depends_on_the_data(op, language, dtype):
    @op(outputs=["values", "indices"])
    def Positive(x: Float["n"], *, ctx) -> tuple[Float["?k"], Int64["?k"]]:
        ctx.output(0, (x > 0).sum())[:] = x[x > 0]
        return None, np.flatnonzero(x > 0)

    def python_kernel(x, *, ctx):
        count = 0
        for value in x:
            count += value > 0
        values, indices, position = ctx.output(0, count), ctx.output(1, (count,)), 0
        for i in range(len(x)):
            if x[i] > 0:
                values[position], indices[position], position = x[i], i, position + 1

    c_source = """KERNEL {
        int64_t k = 0;
        for (int i = 0; i < n; i++) k += x[i] > 0;
        T *values = ortlab_output(ctx, 0, 1, &k);
        int64_t *indices = ortlab_output(ctx, 1, 1, &k);
        for (int i = 0; i < n; i++) if (x[i] > 0) *values++ = x[i], *indices++ = i;
    }"""
    add_kernel(Positive, language, python_kernel, c_source)
    if language == "returned":

        @Positive.kernel
        def return_outputs(x):
            return x[x > 0][::-1][::-1], np.flatnonzero(x > 0).astype(np.int32)

    for x in (
        random_floats(50, dtype=dtype),
        random_floats(9, dtype=dtype),
        -np.ones(3, dtype),
        np.ones(0, dtype),
    ):
        values, indices = Positive(x)
        np.testing.assert_array_equal(values, x[x > 0], strict=True)
        np.testing.assert_array_equal(indices, np.flatnonzero(x > 0), strict=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("", "did not allocate the output `out0`"),
        (
            "ortlab_output(ctx, 0, 1, (int64_t[]){2}); ortlab_output(ctx, 1, 1, (int64_t[]){3});",
            r"\?k = 2",
        ),
        ("ortlab_output(ctx, 0, 2, (int64_t[]){2, 2});", r"shape \(2, 2\), which does not fit"),
        ("ortlab_output(ctx, 0, 1, (int64_t[]){-2});", "negative"),
        ("ortlab_output(ctx, 0, 1, (int64_t[]){1ll << 58});", "(?i)alloc"),
        ("ortlab_output(ctx, 5, 0, 0);", "no output 5"),
        ("ortlab_scratch(ctx, -1);", "scratch"),
        ('ortlab_error("row %d is wrong", 3);', "row 3 is wrong"),
    ],
)
def test_misuse_of_the_context_is_an_error(op, body, message):
    @op()
    def Two(x: Float["n"]) -> tuple[Float["?k"], Float["?k"]]: ...

    Two.native(f"KERNEL {{ {body} }}")
    with pytest.raises(OrtlabError, match=message):
        Two(X[0])


@pytest.mark.parametrize("language", [*KERNEL_LANGUAGES, "c++"])
@pytest.mark.parametrize(
    ("num_batch", "boundaries"),
    [(0, list(range(8))), (1, [0, 7]), (3, [0, 2, 4, 7]), (20, list(range(8)))],
)
def test_parallel_for(op, language, num_batch, boundaries):
    def run_task(i, x, out):
        out[i] = x[i] + i

    @op()
    def Tasks(x: Float["n"], *, batches: int, ctx) -> Float["n"]:
        out = np.empty_like(x)
        ctx.parallel_for(run_task, len(x), batches, args=(x, out))
        return out

    def python_kernel(x, out, *, batches, ctx):
        ctx.parallel_for(run_task, len(x), num_batch=batches, args=(x, out))

    c_source = """
    typedef struct { const T *x; T *out; } job;
    static void task(int64_t i, void *arg) { ((job *)arg)->out[i] = ((job *)arg)->x[i] + i; }
    KERNEL { ortlab_parallel_for(ctx, task, n, batches, &(job){x, out}); }"""
    add_kernel(Tasks, language, python_kernel, c_source)
    if language == "c++":
        Tasks.native(
            "KERNEL { ortlab_parallel_for(ctx, [&](int64_t i) { out[i] = x[i] + i; }, n, batches); }",
            lang=language,
        )
    x, recorder = random_floats(7), BatchRecorder(16)
    session = ortlab.Session(make_single_node_model(Tasks, x, batches=num_batch)).load_session(
        overrides=SessionOverrides(recorder=recorder)
    )
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x + np.arange(7), rtol=1e-6)
    assert sorted(recorder.drain_records()[["begin", "end"]].tolist()) == list(
        itertools.pairwise(boundaries)
    )


@pytest.mark.parametrize("language", ["numpy", "python"])
def test_an_exception_in_a_task_fails_the_run(op, language):
    def run_task(i, x):
        if x[i + 1] > 100:
            raise ValueError("large")

    @op()
    def Tasks(x: Float["n"], *, ctx) -> Float[()]:
        ctx.parallel_for(run_task, len(x), args=(x,))
        return 0.0

    def python_kernel(x, *, ctx):
        ctx.parallel_for(run_task, len(x), args=(x,))
        return 0.0

    add_kernel(Tasks, language, python_kernel, None)
    with pytest.raises(OrtlabError, match=r"(?s)IndexError.*if x\[i \+ 1\] > 100"):
        Tasks(random_floats(50))


@pytest.mark.parametrize("language", KERNEL_LANGUAGES)
def test_scratch(op, language):
    @op()
    def Reverse(x: Float[..., "n"], *, ctx) -> Float[..., "n"]:
        buffer = ctx.scratch(x.shape, x.dtype)
        buffer[:] = x[..., ::-1]
        return buffer

    def python_kernel(x, out, *, ctx):
        buffer = ctx.scratch((2, len(x)), x.dtype)
        temporary = ctx.scratch(1)
        for i in range(len(x)):
            buffer[1, i] = temporary[0] = x[-1 - i]
        for i in range(len(x)):
            out[i] = buffer[1, i]

    c_source = """KERNEL {
        T *buffer = ortlab_scratch(ctx, n * sizeof(T));
        for (int i = 0; i < n; i++) buffer[i] = x[n - 1 - i];
        for (int i = 0; i < n; i++) out[i] = buffer[i];
    }"""
    add_kernel(Reverse, language, python_kernel, c_source)
    x = random_floats(300, 50)
    np.testing.assert_array_equal(Reverse(x), x[:, ::-1])


@pytest.mark.parametrize("language", KERNEL_LANGUAGES)
def test_log(op, language, capfd):
    @op()
    def Report(x: Float["n"], *, ctx) -> Float[()]:
        ctx.log("100% of", len(x), "at", x[0])
        return x[0]

    def python_kernel(x, *, ctx):
        ctx.log("100% of", len(x), "at", x[0])
        return x[0]

    add_kernel(
        Report,
        language,
        python_kernel,
        'KERNEL { ortlab_log(ctx, "100%% of %ld at %g", n, *out = x[0]); }',
    )
    x = np.float32([0.5, 1])
    create_inference_session(make_single_node_model(Report, x), log_severity_level=1).run(
        None, {"x": x}
    )
    stdout, stderr = capfd.readouterr()
    assert stdout == "[it] 100% of 2 at 0.5\n"
    assert "100% of 2 at 0.5" in stderr


def test_an_overridable_initializer_is_not_constant(op):
    @op()
    def Plus(x: Float[...], weight: Float[()]) -> Float[...]: ...

    @Plus.kernel(setup=lambda weight: weight * 2)
    def add_state(x, weight, *, state):
        return x + state

    one = np.ones((), np.float32)
    session = ortlab.Session(
        make_model([Plus.node(["x", "w"], "y")], {"x": one, "w": one}, ["y"], {"w": one})
    )
    assert session.run(None, {"x": one})[0] == 3
    assert session.run(None, {"x": one, "w": np.array(5, np.float32)})[0] == 11


def test_context_is_invalid_after_its_call(op):
    retained = []

    @op()
    def Keep(x: Float[...], *, ctx) -> Float[...]:
        retained.append(ctx)
        return x

    Keep(X)
    with pytest.raises(OrtlabError, match="after its call"):
        retained[0].output(0, (4, 3))
