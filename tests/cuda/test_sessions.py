"""CUDA kernels in models: streams, hot-swapping, timings and exported libraries."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

import ortlab
from benchmarks.cuda import make_snake_nodes
from ortlab import Float32
from tests.cuda.support import (
    CPU,
    CUDA,
    GPU,
    RMS_NORM,
    SNAKE,
    define_rms_norm,
    define_snake,
    define_twice,
    make_matmul_op_matmul_model,
)
from tests.ops.support import make_model, make_options, make_single_node_model, random_floats

pytestmark = pytest.mark.gpu

SPIN = """__global__ void spin(const float *x, float *out, long ns) {
    long start, now;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now)); while (now - start < ns);
    out[threadIdx.x] = x[threadIdx.x];
}
KERNEL { spin<<<1, x_size, 0, stream>>>(x, out, ns); }"""


def make_scale_source(factor):
    return f"KERNEL {{ *out = {factor} * x; }}"


def create_gpu_session(model):
    return ortlab.Session(model, providers=GPU)


def create_gpu_inference_session(model):
    onnxruntime.preload_dlls()
    return onnxruntime.InferenceSession(model.SerializeToString(), ortlab.register(), GPU)


def random_small_integers(*shape, seed=0):
    """Products of these are exact, even in TF32."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(np.float32)


@pytest.mark.parametrize("create_session", [create_gpu_session, create_gpu_inference_session])
def test_repeated_runs_between_cuda_nodes_are_correct(op, create_session):
    Twice, w = define_twice(op), random_small_integers(1024, 1024)
    Twice.native(make_scale_source(2), lang="cuda")
    # Alternate two inputs, so that stale buffer contents give a wrong result.
    inputs = [random_small_integers(512, 1024, seed=seed) for seed in (1, 2)]
    expected = [2 * x @ w @ w for x in inputs]
    session = create_session(make_matmul_op_matmul_model(Twice, inputs[0], w))

    def is_run_correct(run_index):
        return np.array_equal(
            session.run(None, {"x": inputs[run_index % 2]})[0], expected[run_index % 2]
        )

    assert all(map(is_run_correct, range(1000)))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_run_correct, range(200)))


def test_fused_snake_is_one_gpu_node_and_matches_unfused_graph(op):
    Snake, feeds = (
        define_snake(op),
        {"x": random_floats(2, 64, 1000), "alpha": random_floats(64, 1) ** 2 + 0.1},
    )
    Snake.native(SNAKE, lang="cuda")
    unfused = create_gpu_session(make_model(make_snake_nodes(), feeds, ["y"]))
    fused = create_gpu_session(make_model([Snake.node(["x", "alpha"], "y")], feeds, ["y"]))
    np.testing.assert_allclose(fused.run(None, feeds)[0], unfused.run(None, feeds)[0], 1e-5, 1e-6)
    assert [(node.op_type, node.provider) for node in fused.profile(feeds).nodes] == [
        ("Snake", CUDA)
    ]


def test_hot_swaps_reach_live_sessions(op):
    Twice, x = define_twice(op), random_floats(5)
    model = make_single_node_model(Twice, x)
    gpu_session = create_gpu_session(model)

    def measure_factor(session):
        return round(float((session.run(None, {"x": x})[0] / x).mean()))

    Twice.native(make_scale_source(3), lang="cuda")
    inference_session, cpu_session = create_gpu_inference_session(model), ortlab.Session(model)
    assert (
        measure_factor(gpu_session),
        measure_factor(inference_session),
        measure_factor(cpu_session),
        Twice([1.0]),
    ) == (3, 3, 2, 3)
    loaded = gpu_session._session
    Twice.native(make_scale_source(4), lang="cuda")
    assert (measure_factor(gpu_session), measure_factor(inference_session)) == (
        4,
        4,
    ) and gpu_session._session is loaded
    Twice.native(make_scale_source(5))
    assert (
        measure_factor(gpu_session),
        measure_factor(inference_session),
        measure_factor(cpu_session),
        Twice([1.0]),
    ) == (4, 4, 5, 5)
    with Twice.use("numpy"):
        assert (
            measure_factor(gpu_session),
            measure_factor(inference_session),
            measure_factor(cpu_session),
        ) == (2, 4, 2)
    assert measure_factor(gpu_session) == 4


def test_the_profile_shows_the_copies_that_a_cuda_kernel_removes(op):
    Twice, x = define_twice(op), random_floats(64, 64)
    session = create_gpu_session(make_matmul_op_matmul_model(Twice, x, x))
    before = session.profile({"x": x})
    copies = [node for node in before.nodes if node.op_type.startswith("Memcpy")]
    assert sorted(node.op_type for node in copies) == ["MemcpyFromHost", "MemcpyToHost"]
    assert all(node.sources == () for node in copies) and before.node("it").provider == CPU
    Twice.native(make_scale_source(2), lang="cuda")
    after = session.profile({"x": x})
    assert {(node.sources, node.provider) for node in after.nodes} == {
        ((name,), CUDA) for name in ("before", "it", "after")
    }
    assert {span.thread for span in after.spans} == {-1}


def test_profile_reports_device_time_not_launch_time(op):
    @op()
    def Spin(x: Float32[...], *, ns: int) -> Float32[...]: ...

    Spin.native(SPIN, lang="cuda")
    nodes = [
        Spin.node("x", "a", ns=30_000_000, name="long"),
        make_node("Neg", ["a"], ["b"], "quick"),
        Spin.node("b", "y", ns=3_000_000, name="short"),
    ]
    profile = create_gpu_session(make_model(nodes, {"x": random_floats(4)}, ["y"])).profile(
        {"x": random_floats(4)}
    )
    assert [node.name for node in profile.nodes] == ["long", "short", "quick"]
    # A kernel that waits on the device's clock cannot take less, however busy the machine.
    assert profile.node("long").seconds > 0.029 and profile.node("short").seconds > 0.0029


def test_benchmark_and_tune(op):
    Snake, feeds = define_snake(op), {"x": random_floats(8, 100), "alpha": random_floats(100)}
    Snake.native(SNAKE, lang="cuda")
    rows = Snake.benchmark(
        *feeds.values(), against=make_model(make_snake_nodes(), feeds, ["y"])
    ).rows
    assert [row.kernel for row in rows] == ["stock model", "stock model, GPU", "numpy", "cuda"]
    assert all(row.seconds > 0 for row in rows)
    assert {pick.kernel for pick in Snake.tune(*feeds.values()).picks} == {"numpy"}
    assert "cuda (current)" in repr(Snake)


def test_an_exported_library_runs_on_both_providers_without_ortlab(op, tmp_path):
    Snake, RmsNorm = define_snake(op), define_rms_norm(op)
    Snake.native("#include <tgmath.h>\n" + SNAKE)
    Snake.native(SNAKE, lang="cuda")
    RmsNorm.native("KERNEL { for (int i = 0; i < n; i++) out[i] = 0; }")
    RmsNorm.native(RMS_NORM, lang="cuda")
    library = ortlab.export([Snake, RmsNorm], tmp_path / "libops.so")
    x, w = random_floats(300, 64, dtype=np.float16), random_floats(64, dtype=np.float16)
    nodes = [Snake.node(["x", "w"], "a"), RmsNorm.node(["a", "w"], "y")]
    model = make_model(nodes, {"x": x}, ["a", "y"], {"w": w})
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "x", x)
    script = f"""if True:
        import sys, numpy as np, onnxruntime
        onnxruntime.preload_dlls()
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library({library.path!r})
        for provider in {GPU}:
            session = onnxruntime.InferenceSession("model.onnx", options, [provider])
            np.save(provider, session.run(None, dict(x=np.load("x.npy"))))
        assert "ortlab" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = create_gpu_session(model).run(None, {"x": x})
    np.testing.assert_array_equal(np.load(tmp_path / f"{CUDA}.npy"), expected)
    cpu_outputs = np.load(tmp_path / f"{CPU}.npy")
    np.testing.assert_allclose(cpu_outputs[0], expected[0], rtol=2e-3)
    assert expected[1].any() and not cpu_outputs[1].any()


def test_gpu_only_library(op, tmp_path):
    @op()
    def Twice(x: Float32[...]) -> Float32[...]: ...

    Twice.native(make_scale_source(2), lang="cuda")
    library = ortlab.export(Twice, tmp_path / "libtwice.so")
    assert "kernel `cuda` on the GPU only" in repr(library)
    (options := make_options()).register_custom_ops_library(library.path)
    model = make_single_node_model(Twice, x := random_floats(5)).SerializeToString()
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(model, options, GPU)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], 2 * x)
    with pytest.raises(Exception, match=f"has it for {CUDA} only"):
        onnxruntime.InferenceSession(model, options, [CPU], enable_fallback=False)


def test_a_model_with_a_missing_op_is_explained():
    nodes = [make_node("Neg", ["x"], ["a"]), make_node("Absent", ["a"], ["y"], domain="nowhere")]
    with pytest.raises(ortlab.ModelError, match="Nothing implements 1 op"):
        create_gpu_session(make_model(nodes, {"x": random_floats(2)}, ["y"]))
