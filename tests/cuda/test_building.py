"""Tests that need nvcc but no GPU."""

import pickle
import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest

import ortlab
from ortlab import CompileError, Float, Float32, Int4, Int64, SignatureError, String, Tensor
from ortlab.binding import cuda, devices
from ortlab.binding.ffi import ffi
from ortlab.kernels.cache import get_cache_directory
from tests.cuda.support import (
    CPU,
    CUDA,
    GPU,
    SNAKE,
    define_rms_norm,
    define_snake,
    define_twice,
    make_launch_source,
)
from tests.ops.support import (
    SESSION_FACTORIES,
    make_options,
    make_single_node_model,
    random_floats,
    run_script,
)

requires_no_gpu = pytest.mark.skipif(
    not cuda.get_unavailable_reason(), reason="CUDA kernels can run here"
)
DOUBLE = "KERNEL { *out = 2 * x; }"


def get_providers(overloads):
    return {
        ffi.string(overload.GetExecutionProviderType(overload)).decode() for overload in overloads
    }


def test_kernel_is_built_once_and_has_device_code(op):
    Snake = define_snake(op)
    kernel = Snake.native(SNAKE, lang="cuda")
    assert repr(kernel) == "<cuda kernel cuda>" and ".entry" in kernel.assembly
    builds = set(get_cache_directory().iterdir())
    Snake.native(SNAKE, lang="cuda")
    assert set(get_cache_directory().iterdir()) == builds


def test_copies_go_through_the_stream_check(op, tmp_path):
    source = """KERNEL {
        cudaMemset(out, 0, 4), cudaMemcpy(out, x, 4, cudaMemcpyDefault);
        cudaMemsetAsync(out, 0, 4), cudaMemcpyAsync(out, x, 4, cudaMemcpyDefault, stream);
    }"""
    kernel = define_twice(op).native(source, lang="cuda")
    path = tmp_path / "kernel.o"
    path.write_bytes(
        kernel.get_compiler().compile_object(kernel.generate_unit(kernel.specializations[0]), [])
    )
    undefined_symbols = subprocess.check_output(["nm", "--undefined-only", path], text=True).split()
    copies = {name for name in undefined_symbols if name.startswith("cudaMem")}
    assert copies == {"cudaMemcpyAsync_ptsz", "cudaMemsetAsync_ptsz"}


def test_an_error_names_the_line_of_the_cell_and_changes_nothing(op):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell(user_ns={"Twice": (Twice := define_twice(op))})
    ortlab.load_ipython_extension(shell)
    with pytest.raises(CompileError, match=r"Line 4\n.*y\[i\].*\n.*\"y\" is undefined") as caught:
        shell.run_cell_magic("kernel", "Twice --lang cuda", make_launch_source("y[i] = x[i];"))
    assert [diagnostic.line for diagnostic in caught.value.diagnostics] == [3]
    assert list(Twice.kernels) == ["numpy"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("float f(float);\nKERNEL { *out = f(x); }", r"Line 2\n.*\n.*calling a __host__ function"),
        ("void f(void *);\nKERNEL { f(stream); }", r"undefined reference to `f\(void\*\)'"),
        ("KERNEL { *out = x;", "is a `}` missing"),
    ],
)
def test_source_errors_are_reported(op, source, message):
    with pytest.raises(CompileError, match=message):
        define_twice(op).native(source, lang="cuda")


def test_unsupported_cuda_kernels_are_rejected(op):
    with pytest.raises(CompileError, match="launches nothing.*not elementwise"):
        define_rms_norm(op).native("KERNEL { out[0] = x[0]; }", lang="cuda")
    with pytest.raises(SignatureError, match="already used by a CPU kernel"):
        (Twice := define_twice(op)).native(DOUBLE, name="fast")
        Twice.native(DOUBLE, name="fast", lang="cuda")
    for tensor_type in (String, Int4):

        @op()
        def Unsupported(x: tensor_type[...]) -> Int64[...]: ...

        with pytest.raises(SignatureError, match="which CUDA lacks"):
            Unsupported.native("KERNEL { *out = 0; }", lang="cuda")

    @op()
    def Rows(x: Float["b", "n"]) -> Float["b", "n"]: ...

    with pytest.raises(SignatureError, match="takes no `over=`"):
        Rows.native(make_launch_source(""), lang="cuda", over="b")


def test_overloads_have_cuda_provider_and_types(op):
    @op()
    def Same(x: Tensor[...], limit: Float32[()].on_host()) -> Tensor[...]:
        return x

    descriptor = Same.definition.binding.descriptor
    overloads = descriptor.get_overloads(device=devices.CUDA)
    assert get_providers(descriptor.get_overloads()) == {CPU} and get_providers(overloads) == {CUDA}
    types = {overload.GetInputType(overload, 0) for overload in overloads}
    assert types == {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16}
    assert [overloads[0].GetInputMemoryType(overloads[0], i) for i in (0, 1)] == [0, -2]


@pytest.mark.parametrize("create_session", SESSION_FACTORIES)
def test_sessions_on_the_cpu_keep_their_kernel(op, create_session):
    Twice, x = define_twice(op), random_floats(5)
    Twice.native("KERNEL { *out = 3 * x; }")
    existing_session = create_session(make_single_node_model(Twice, x))
    Twice.native(DOUBLE, lang="cuda")
    for session in (existing_session, create_session(make_single_node_model(Twice, x))):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], 3 * x)


def test_each_provider_has_a_current_kernel(op):
    def get_current_names():
        return [
            entry.split()[0] for entry in repr(Twice).split(": ")[-1].split(", ") if "(" in entry
        ]

    Twice = define_twice(op)
    Twice.native(DOUBLE, lang="cuda")
    assert get_current_names() == ["numpy", "cuda"]
    Twice.native(DOUBLE)
    assert get_current_names() == ["cuda", "c"]
    with Twice.use("numpy"):
        assert get_current_names() == ["numpy"]
    assert get_current_names() == ["cuda", "c"]
    Twice = define_twice(op)
    assert get_current_names() == ["numpy"]
    Twice.use("cuda")
    assert get_current_names() == ["numpy", "cuda"]


def test_cuda_kernel_can_be_pickled(op, tmp_path):
    Twice = define_twice(op)
    Twice.native(DOUBLE, lang="cuda")
    (tmp_path / "op").write_bytes(pickle.dumps(Twice))
    script = f"import pickle; op = pickle.load(open({str(tmp_path / 'op')!r}, 'rb')); print(op, op([1.5]))"
    assert "numpy (current), cuda (current) [3.]" in run_script(script, tmp_path).stdout


def test_without_nvcc(op, monkeypatch, tmp_path):
    Twice = define_twice(op)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(CompileError, match="nvcc was not found.*CUDA_HOME"):
        Twice.native(DOUBLE, lang="cuda")
    assert Twice([1.5]) == 3


def test_each_missing_requirement_is_reported(tmp_path):
    script = "from ortlab.binding import cuda; print(cuda.get_unavailable_reason())"
    output = run_script(script, tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "no NVIDIA GPU" in output
    assert ("onnxruntime-gpu" in output) == (CUDA not in onnxruntime.get_available_providers())


@requires_no_gpu
def test_without_gpu_warns_and_falls_back_to_cpu(op, capsys):
    Twice, x = define_twice(op), random_floats(5)
    Twice.native(DOUBLE)
    Twice.native(DOUBLE, lang="cuda")
    assert (
        f"is compiled, but cannot run here: {cuda.get_unavailable_reason()}"
        in capsys.readouterr().err
    )
    np.testing.assert_array_equal(Twice(x), 2 * x)
    Twice.check()
    assert "; cuda cannot run here: " in capsys.readouterr().out
    assert [row.kernel for row in Twice.benchmark(x).rows] == ["numpy", "c"]
    assert "cuda cannot run here" in capsys.readouterr().err
    with pytest.warns(UserWarning, match=f"Going on without {CUDA}: "):
        assert ortlab.Session(make_single_node_model(Twice, x), providers=GPU).get_providers() == [
            CPU
        ]
    with pytest.raises(ortlab.ModelError, match=f"Cannot use {CUDA}: "):
        ortlab.Session(make_single_node_model(Twice, x), providers=[(CUDA, {"device_id": 0})])


@requires_no_gpu
def test_op_without_cpu_kernel_raises(op):
    @op()
    def Twice(x: Float[...]) -> Float[...]: ...

    Twice.native(DOUBLE, lang="cuda")
    with pytest.raises(ortlab.KernelError, match="has only CUDA kernels, and "):
        Twice([1.0])
    with pytest.raises(ortlab.CheckError, match="cuda cannot run here"):
        Twice.check()


def test_an_exported_library_loads_and_runs_without_cuda(op, tmp_path):
    Twice, x = define_twice(op), random_floats(5)
    Twice.native(DOUBLE)
    Twice.native(DOUBLE, lang="cuda", flags="-arch=sm_80")
    model = make_single_node_model(Twice, x)
    library = ortlab.export(model, tmp_path / "libtwice.so")
    assert "kernel `c`, kernel `cuda` on the GPU" in repr(library)
    assert b"-arch sm_80" in (tmp_path / "libtwice.so").read_bytes()
    assert "cuda" not in subprocess.check_output([shutil.which("ldd"), library.path], text=True)
    (options := make_options()).register_custom_ops_library(library.path)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU])
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], 2 * x)
