"""A wheel for each target, whose library runs in that platform's ONNX Runtime."""

import copy
import math
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import ortlab
from ortlab import Float, Float32, Int8, Int32, UInt8
from tests.deployment.platform_hosts import HOSTS
from tests.deployment.support import parse_model
from tests.fusion.support import fuse_templates

pytestmark = pytest.mark.slow

op = ortlab.op(domain="targets")
X = ((np.arange(100) - 50) / 16).astype(np.float32).reshape(2, 50)
TABLE = np.arange(200, 100, -1, dtype=np.float32)[40:10:-3]
WHEEL_TAGS = {
    "linux-x86_64": "manylinux_2_28_x86_64",
    "linux-aarch64": "manylinux_2_28_aarch64",
    "windows-x86_64": "win_amd64",
}
# qemu's CPU models, where None is this machine's CPU.
CPUS = {
    "linux-x86_64": [None, "Nehalem", "Haswell"],
    "linux-aarch64": ["cortex-a53", "neoverse-n1"],
    "windows-x86_64": [None],
}


def define_ops():
    @op
    def Waves(x: Float[...]) -> Float[...]: ...

    @Waves.kernel
    def waves(x):
        return math.sin(30 * x) + math.tanh(x) * math.exp(-x * x) + math.atan(x)

    @op
    def NativeWaves(x: Float32[..., "n"]) -> Float32[..., "n"]: ...

    NativeWaves.native("""
        #include <stdlib.h>
        static float offset;
        __attribute__((constructor)) static void add_offset(void) { offset += getenv("") ? 1 : 2; }
        KERNEL {
            float *row = aligned_alloc(64, 64 * n);
            for (int64_t i = 0; i < n; i++) row[i] = expf(x[i]) + tanhf(x[i]) + tanf(x[i] / 4);
            for (int64_t i = 0; i < n; i++) out[i] = row[n - 1 - i] + offset + pow(1.1, i % 7);
            free(row);
        }""")

    @op
    def VectorBits(x: Float32[...]) -> Float32[...]: ...

    VectorBits.native("""KERNEL {
        *out = 128;
        #ifdef __AVX2__
        *out = 256;
        #endif
        #ifdef __AVX512VL__
        *out = 512;
        #endif
    }""")

    @op
    def Asserting(x: Float32[...]) -> Float32[...]: ...

    Asserting.native("#include <assert.h>\nKERNEL { assert(x < 3); *out = x; }")

    @op
    def Lookup(x: Float32[...], *, scale: float) -> Float32[...]: ...

    @Lookup.kernel
    def lookup(x, *, scale):
        return TABLE[int(abs(x) * scale)]

    @op
    def Project(x: Float32["m", "k"], w: Float32["k", "n"]) -> Float32["m", "n"]: ...

    def pack(w):
        return ortlab.pack_matrix(w * 2), ortlab.pack_matrix(w, "bfloat16")

    @Project.kernel(tile={"m": 16}, setup=pack)
    def project(x, w, out, *, state):
        out[:] = x @ state[0] + x @ state[1]

    @op
    def ByteProduct(a: UInt8["m", "k"], b: Int8["k", "n"]) -> Int32["m", "n"]: ...

    @ByteProduct.kernel
    def byte_product(a, b, out):
        np.matmul(a, b, out=out, dtype=np.int32)

    @op
    def ByteDot(a: UInt8[..., "k"], b: Int8["k"]) -> Int32[...]: ...

    @ByteDot.kernel
    def byte_dot(a, b):
        total = np.int32(0)
        for i in range(len(a)):
            total += np.int32(a[i]) * np.int32(b[i])
        return total

    @op
    def ColumnSums(x: Float32["m", "n"]) -> Float32["n"]: ...

    @ColumnSums.kernel(tile={"m": 7}, reduce="sum")
    def column_sums(x, out):
        for i in range(len(x)):
            for j in range(len(out)):
                out[j] += x[i, j]

    @op
    def Repeat(x: Float32["m", "n"], *, count: int) -> Float32: ...

    @Repeat.shape
    def repeat_shape(x, count):
        return x[0] * count, x[1]

    @Repeat.kernel
    def repeat(x, out):
        for i in range(len(out)):
            for j in range(x.shape[1]):
                out[i, j] = x[i % len(x), j] + i


def build_model(body):
    model = parse_model(f"g (float[rows, 50] x) => (y) {{ {body} }}", "targets")
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    random = np.random.default_rng(0)
    constants = {
        "w": np.float32(random.integers(-8, 8, (50, 37))),
        "b": random.integers(-128, 128, (50, 37), np.int8),
        "v": random.integers(-128, 128, 50, np.int8),
        "step": np.float32(1 / 40),
        "zero": np.uint8(128),
    }
    for name, value in constants.items():
        if re.search(rf"\b{name}\b", body):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value), name))
    return model


def build_fused_models():
    chain = "a = Mul(x, step) s = Sin(a) c = Mul(s, s) d = Div(c, step) y = Add(x, d)"
    models = {
        "fused loop": ortlab.fuse(build_model(chain)),
        "fused product": fuse_templates(build_model("p = MatMul(x, w) y = Relu(p)")),
    }
    for model in models.values():
        assert model.graph.node[0].domain == "ortlab.fused"
    return models


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """For each case: the model, its file, and the notebook's result or error."""
    define_ops()
    quantize, to_float = "a = QuantizeLinear(x, step, zero)", "y = Cast<to = 1>(c)"
    bodies = {
        "index error": "y = targets.Lookup<scale = 4.0>(x)",
        "assertion": "y = targets.Asserting(x)",
        "vector bits": "y = targets.VectorBits(x)",
        "captured array": "y = targets.Lookup<scale = 3.0>(x)",
        "vector math": "y = targets.Waves(x)",
        "float16": f"h = Cast<to = 10>(x) c = targets.Waves(h) {to_float}",
        "bfloat16": f"h = Cast<to = 16>(x) c = targets.Waves(h) {to_float}",
        "C": "y = targets.NativeWaves(x)",
        "packed product": "r = targets.Repeat<count = 20>(x) y = targets.Project(r, w)",
        "int8 product": f"{quantize} c = targets.ByteProduct(a, b) {to_float}",
        "int8 loop": f"{quantize} c = targets.ByteDot(a, v) {to_float}",
        "reduction": "r = targets.Repeat<count = 200>(x) y = targets.ColumnSums(r)",
    }
    models = {name: build_model(body) for name, body in bodies.items()}
    directory, cases = tmp_path_factory.mktemp("models"), {}
    for name, model in (models | build_fused_models()).items():
        deployed_model = copy.deepcopy(model)
        del deployed_model.functions[:]  # Only the library can now run the fused node.
        onnx.save(deployed_model, path := directory / f"{name}.onnx")
        try:
            [expected] = ortlab.Session(model).run(None, {"x": X})
        except ortlab.KernelError as error:
            expected = error
        cases[name] = SimpleNamespace(model=model, path=path, expected=expected)
    return cases


@pytest.fixture(scope="module", params=HOSTS)
def deployed(request, cases, tmp_path_factory):
    """The target's wheel, installed as for that platform, and its results on each CPU."""
    target, directory = request.param, tmp_path_factory.mktemp("deployed")
    with HOSTS[target](directory) as run_host:
        models = [case.model for case in cases.values()]
        wheel = ortlab.export(models, directory / "dist", target=target, package="acme_ops")
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-index", wheel.path]
        command += ["--platform", WHEEL_TAGS[target], "--only-binary", ":all:"]
        subprocess.run([*command, "--target", directory / "site"], check=True)
        module = runpy.run_path(str(directory / "site/acme_ops/__init__.py"))
        library, paths = module["get_library_path"](), [case.path for case in cases.values()]
        results = {cpu: run_host(library, *paths, cpu=cpu) for cpu in CPUS[target]}
    for result in results.values():
        assert result.returncode == 0, result.stderr
    return SimpleNamespace(target=target, wheel=wheel, library=library, results=results)


def test_results_match_notebook(deployed, cases):
    tolerances = {"float16": 2**-10, "bfloat16": 2**-7}  # One unit in the last place.
    for cpu, result in deployed.results.items():
        for (name, case), line in zip(cases.items(), result.stdout.splitlines(), strict=True):
            if name in ("index error", "assertion"):
                assert not line
                continue
            actual, expected = np.float32(line.split()), case.expected.ravel()
            if name == "vector bits" and cpu:
                expected = 256 if cpu == "Haswell" else 128
            tolerance = 0 if "int8" in name else tolerances.get(name, 2e-6)
            np.testing.assert_allclose(actual, expected, tolerance, 2e-6, err_msg=f"{name}, {cpu}")


def test_kernel_errors_match_notebook(deployed, cases):
    index_error = re.search(r"IndexError.*", str(cases["index error"].expected))[0]
    for result in deployed.results.values():
        assert index_error in result.stderr
        assert "return TABLE[int(abs(x) * scale)]" in result.stderr
        assert "assertion failed: x < 3" in result.stderr


def test_wheel_tag_matches_library_requirements(deployed):
    assert deployed.wheel.path.endswith(f"-py3-none-{WHEEL_TAGS[deployed.target]}.whl")
    if deployed.target.startswith("linux"):
        text = subprocess.check_output(["readelf", "-V", deployed.library], text=True)
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", text))) <= 28
    else:
        text = subprocess.check_output(["objdump", "-p", deployed.library], text=True)
        imports = re.findall(r"DLL Name: (\S+)", text)
        assert {name for name in imports if "api-ms-win-crt" not in name} == {"KERNEL32.dll"}
        assert re.findall(r"^\t\[ *\d+\] (\w+)$", text, re.MULTILINE) == ["RegisterCustomOps"]


def test_library_has_dot_product_instructions(deployed):
    """The runs on old CPUs show that the instructions are optional. This shows that they exist."""
    if deployed.target == "linux-aarch64":
        words = np.fromfile(deployed.library, np.uint32)
        assert np.count_nonzero(words & 0xFFE0FC00 == 0x6E809400) > 10  # UDOT (vector).
    else:
        text = subprocess.check_output(["objdump", "-d", deployed.library], text=True)
        for pattern in r"\{vex\} vpdpbusd.*ymm", "vpdpbusd.*zmm", "vdpbf16ps":
            assert re.search(pattern, text), pattern
