"""One library of Python, C and C++ kernels, in host processes without ortlab."""

import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import ortlab
from ortlab import Float32
from ortlab.compiler.targets import get_host_target
from tests.deployment.support import create_inference_session, parse_model, run_python
from tests.support import require_dependency

X = ((np.arange(100) - 50) / 16).astype(np.float32).reshape(2, 50)
RUNTIME = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @ortlab.op(domain="hosts")
    def Softmax(x: Float32[..., "n"]) -> Float32[..., "n"]:
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    @ortlab.op(domain="hosts")
    def Wave(x: Float32[...], *, gain: float = 1.0) -> Float32[...]:
        return np.sin(x * gain)

    @ortlab.op(domain="hosts")
    def Sorted(x: Float32[..., "n"]) -> Float32[..., "n"]:
        return np.sort(x) + np.arange(50, dtype=np.float32)

    model = parse_model(
        """g (float[2, 50] x) => (float[2, 50] y) {
            a = hosts.Softmax(x)
            b = hosts.Wave<gain = 30.0>(a)
            y = hosts.Sorted(b)
        }""",
        "hosts",
    )
    [expected] = ortlab.Session(model).run(None, {"x": X})

    @Softmax.kernel
    def softmax_row(x, out):
        total = 0.0
        for i in range(len(x)):
            out[i] = math.exp(x[i])
            total += out[i]
        for i in range(len(x)):
            out[i] /= total

    Wave.native("KERNEL { *out = sinf(x * gain); }", flags="-march=native -mavx2")
    # The table's constructor and the sort's templates are vectorized for each CPU level.
    Sorted.native(
        """
        #include <algorithm>
        #include <vector>
        static const std::vector<float> ramp = [] {
            std::vector<float> values(50);
            for (int i = 0; i < 50; i++) values[i] = i;
            return values;
        }();
        KERNEL {
            std::vector<float> row(x, x + n);
            std::sort(row.begin(), row.end());
            for (int64_t i = 0; i < n; i++) out[i] = row[i] + ramp.at(i);
        }""",
        lang="c++",
    )
    directory = tmp_path_factory.mktemp("shipped")
    onnx.save(model, directory / "model.onnx")
    ortlab.export(model, directory / "libhosts.so")
    baseline = get_host_target().get_levels()[1].name
    ortlab.export(model, directory / "libnew.so", baseline=baseline)
    build_host(directory)
    return directory, expected


def build_host(directory):
    source = Path(__file__).with_name("host.c")
    subprocess.run(["cc", "-w", source, "-o", directory / "host", "-ldl"], check=True)


def run_host(directory, *emulator, library="libhosts.so"):
    command = [
        *emulator,
        directory / "host",
        RUNTIME,
        directory / library,
        directory / "model.onnx",
    ]
    return subprocess.run(command, capture_output=True, text=True)


def get_emulator_command(cpu):
    require_dependency(
        get_host_target().architecture == "x86_64" and shutil.which("qemu-x86_64"),
        "needs qemu-user",
    )
    return "qemu-x86_64", "-cpu", cpu


def assert_output_matches(result, expected):
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(np.float32(result.stdout.split()), expected.ravel(), atol=1e-5)


def test_python_without_ortlab(exported):
    directory, expected = exported
    script = """
import sys
sys.modules.update(dict.fromkeys(["ortlab", "numba", "llvmlite", "onnx", "cffi"]))
import numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("./libhosts.so")
session = onnxruntime.InferenceSession("model.onnx", options)
x = ((np.arange(100) - 50) / 16).astype(np.float32).reshape(2, 50)
print(*session.run(None, {"x": x})[0].ravel())
"""
    actual = np.float32(run_python(script, cwd=directory).split())
    np.testing.assert_allclose(actual, expected.ravel(), atol=1e-5)


def test_c_host_runs_library_with_signal_handlers_unchanged(exported):
    assert_output_matches(run_host(exported[0]), exported[1])


def test_a_cpu_without_avx(exported):
    assert_output_matches(run_host(exported[0], *get_emulator_command("Nehalem")), exported[1])


def test_a_cpu_below_the_baseline_gets_an_error(exported):
    result = run_host(exported[0], *get_emulator_command("Nehalem"), library="libnew.so")
    assert result.returncode == 1
    assert "built for x86-64-v3 CPUs" in result.stderr


def test_one_symbol_and_no_dependency_on_python_or_onnxruntime(exported):
    library = exported[0] / "libhosts.so"
    defined = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True)
    assert defined.split() == ["RegisterCustomOps"]
    dynamic = subprocess.check_output(["readelf", "-d", library], text=True).splitlines()
    needed = {line.split("[")[1].split(".so")[0] for line in dynamic if "NEEDED" in line}
    assert {name for name in needed if not name.startswith("ld-")} <= {
        *("libc", "libm", "libmvec", "libgcc_s", "libpthread", "libdl")
    }
    assert str(Path(__file__).parent).encode() not in library.read_bytes()


def test_highest_supported_cpu_level_is_selected(tmp_path):
    require_dependency(get_host_target().architecture == "x86_64", "x86 only")

    @ortlab.op(domain="hosts")
    def Level(x: Float32[...]) -> Float32[...]: ...

    Level.native("""KERNEL {
        *out = 1;
        #ifdef __AVX2__
        *out = 3;
        #endif
        #ifdef __AVX512VL__
        *out = 4;
        #endif
    }""")
    model = parse_model("g (float[2, 50] x) => (y) { y = hosts.Level(x) }", "hosts")
    library = ortlab.export(model, tmp_path / "liblevel.so")
    np.testing.assert_equal(
        create_inference_session(model, library).run(None, {"x": X})[0], Level(X)
    )
