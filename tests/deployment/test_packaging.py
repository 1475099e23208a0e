"""Wheels, glibc requirements, CPU level selection, and the conditions that stop an export."""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import venv
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortlab
from ortlab import CheckError, ExportError, Float32, Int8, Int32, UInt8, cli
from ortlab.binding.c_initializers import RUNTIME_DIRECTORY
from ortlab.compiler.targets.cpu import levels
from ortlab.kernels.build_directory import create_build_directory
from tests.deployment.support import assert_export_matches, parse_model, random_floats, run_exported
from tests.support import require_dependency, require_module
from tests.wheel import run_command

pytestmark = pytest.mark.slow

TRIPLE_SOURCE = """
import ortlab

@ortlab.op(domain="packaged")
def Triple(x: ortlab.Float32[...]) -> ortlab.Float32[...]:
    return 3 * x

Triple.native("KERNEL { *out = 3 * x; }")
"""
MODEL = parse_model("g (float[2] x) => (float[2] y) { y = packaged.Triple(x) }", "packaged")


@pytest.fixture
def Triple():
    exec(TRIPLE_SOURCE, namespace := {})
    return namespace["Triple"]


def get_glibc_minor_version(library):
    text = subprocess.check_output(["readelf", "-V", library], text=True)
    return max(map(int, re.findall(r"GLIBC_2\.(\d+)", text)))


def test_wheel_runs_in_clean_environment(Triple, tmp_path):
    wheel = ortlab.export(Triple, tmp_path / "a/dist", package="Acme_Ops", version="v1.2-rc1")
    name = f"acme_ops-1.2rc1-py3-none-manylinux_2_28_{platform.machine()}.whl"
    assert list((tmp_path / "a/dist").iterdir()) == [Path(wheel)] and Path(wheel).name == name
    venv.create(tmp_path / "environment", symlinks=True)
    python = tmp_path / "environment/bin/python"
    run_command(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel)
    site_packages = next(tmp_path.glob("environment/lib/*/site-packages"))
    for module in "numpy", "onnxruntime":
        package = Path(importlib.util.find_spec(module).origin).parent
        for path in package, package.with_suffix(".libs"):
            (site_packages / path.name).symlink_to(path)
    onnx.save(MODEL, tmp_path / "model.onnx")
    script = """
import importlib.util, Acme_Ops, numpy, onnxruntime
assert not importlib.util.find_spec("ortlab")
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(Acme_Ops.get_library_path())
print(onnxruntime.InferenceSession("model.onnx", options).run(None, {"x": numpy.float32([1, 2])}))
"""
    assert "[3., 6.]" in run_command(python, "-I", "-c", script, cwd=tmp_path)
    [distribution] = importlib.metadata.distributions(name="acme-ops", path=[str(site_packages)])
    assert (distribution.version, distribution.requires) == ("1.2rc1", None)


def test_build_command_passes_target_and_package(tmp_path):
    require_module("ziglang")
    (tmp_path / "ops.py").write_text(TRIPLE_SOURCE)
    arguments = ["build", str(tmp_path / "ops.py"), "-o", str(tmp_path), "--op", "Triple"]
    assert cli.main([*arguments, "--target=windows-x86_64", "--package=acme", "--version=2"]) == 0
    with zipfile.ZipFile(tmp_path / "acme-2-py3-none-win_amd64.whl") as archive:
        assert archive.read("acme/acme_library.dll").startswith(b"MZ")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lib.so", {"target": "macos-arm64"}, "`target` must be one of linux-x86_64, "),
        ("lib.so", {"target": "windows-x86_64"}, "must have `.dll`"),
        ("lib.dll", {"target": "linux-aarch64"}, "must have `.so`"),
        ("lib.so", {"target": "linux-aarch64", "baseline": "x86-64-v3"}, "one of armv8-a, not"),
        ("lib.so", {"version": "1"}, "needs `package`"),
        ("lib.so", {"package": "acme"}, "`path` is the directory"),
        ("dist", {"package": "acme-ops"}, "must be a module name"),
        ("dist", {"package": "../acme"}, "must be a module name"),
        ("dist", {"package": "import"}, "must be a module name"),
        ("dist", {"package": "json"}, "standard library"),
        ("dist", {"package": "acme", "version": "1\nName: other"}, "must be a version string"),
        ("dist", {"package": "acme", "version": 1.1}, "must be a version string"),
    ],
)
def test_invalid_options_are_rejected(Triple, tmp_path, name, options, message):
    with pytest.raises(ExportError, match=message):
        ortlab.export(Triple, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_without_zig_only_the_host_target_exports(Triple, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(ExportError, match="pip install ziglang"):
        ortlab.export(Triple, tmp_path / "lib.dll", target="windows-x86_64")
    Triple.native(
        """#include <random>
        #include <string>
        KERNEL { *out = std::stoi(std::to_string(3)) * x + 0 * std::random_device()(); }""",
        lang="c++",
    )
    library = ortlab.export(Triple, tmp_path / "lib.so")
    assert get_glibc_minor_version(library) <= 28
    assert_export_matches(library, Triple, random_floats(5))


def test_zig_alone_exports_for_the_host(Triple, tmp_path, monkeypatch):
    require_module("ziglang")
    x = random_floats(5)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        patch.delenv("CC", raising=False)
        library = ortlab.export(Triple, tmp_path / "lib.so")
    assert get_glibc_minor_version(library) <= 28
    assert_export_matches(library, Triple, x)


def test_newer_glibc_function_is_reported_and_tagged(Triple, tmp_path):
    require_dependency(hasattr(ctypes.CDLL(None), "gettid"), "needs glibc 2.30")
    Triple.native("int gettid(void);\nKERNEL { *out = gettid() ? 3 * x : 0; }")
    with pytest.warns(UserWarning, match=r"needs glibc 2\.30, because its kernels use gettid\."):
        wheel = ortlab.export(Triple, tmp_path, package="acme")
    assert "manylinux_2_30_" in wheel.path


def test_kernel_that_does_not_compile_for_target_is_diagnosed(Triple, tmp_path):
    require_module("ziglang")
    Triple.native("#include <sys/auxv.h>\nKERNEL { *out = 3 * x; }")
    with pytest.raises(ExportError, match=r"(?s)not compile for windows-x86_64.*sys/auxv\.h"):
        ortlab.export(Triple, tmp_path / "lib.dll", target="windows-x86_64")


def test_failed_check_stops_export_until_kernel_changes(Triple, tmp_path):
    Triple.native("KERNEL { *out = 4 * x; }")
    with pytest.raises(CheckError):
        Triple.check()
    for source in Triple, MODEL:
        with pytest.raises(ExportError, match=r"(?s)failed its last check.*Triple\.check"):
            ortlab.export(source, tmp_path / "lib.so")
    assert not list(tmp_path.iterdir())
    Triple.native("KERNEL { *out = 3 * x; }")
    assert_export_matches(ortlab.export(Triple, tmp_path / "lib.so"), Triple, random_floats(5))


def test_next_export_deletes_directories_of_killed_export(Triple, tmp_path, monkeypatch):
    temporary_root, output_directory = tmp_path / "tmp", tmp_path / "output"
    for directory in temporary_root, output_directory:
        directory.mkdir()
    script = f"""{TRIPLE_SOURCE}
import os, signal, sys
def kill_before_rename(event, arguments):
    if event == "os.rename" and os.fspath(arguments[1]).endswith("lib.so"):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_before_rename)
ortlab.export(Triple, sys.argv[1])
"""
    command = [sys.executable, "-c", script, output_directory / "lib.so"]
    result = subprocess.run(command, env=os.environ | {"TMPDIR": str(temporary_root)})
    assert result.returncode == -signal.SIGKILL
    assert all(any(path.glob(".ortlab-*")) for path in (temporary_root, output_directory))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_root))
    with create_build_directory(temporary_root) as directory_in_use:
        ortlab.export(Triple, output_directory / "lib.so")
        assert list(temporary_root.glob(".ortlab-*")) == [directory_in_use]
    assert os.listdir(output_directory) == ["lib.so"]


def test_cpu_features_match_operating_system(tmp_path):
    require_dependency(platform.machine() == "x86_64", "x86 only")
    conditions = sorted({x for level in levels.CPU_LEVELS["x86_64"] for x in level.conditions})
    statements = "".join(f'if ({x}) puts("{x.split(".")[1]}");' for x in conditions)
    (tmp_path / "main.c").write_text(f'#include "cpu_features.c"\nint main() {{ {statements} }}')
    run_command("cc", "-D_GNU_SOURCE", f"-I{RUNTIME_DIRECTORY}", "main.c", cwd=tmp_path)
    text = Path("/proc/cpuinfo").read_text().replace("_", "")
    flags = text.replace("bmi1", "bmi").replace(" abm ", " lzcnt ").split()
    expected = [name for x in conditions if (name := x.split(".")[1]) in flags]
    assert run_command(tmp_path / "a.out").split() == expected


def test_routine_of_last_supported_level_is_selected(tmp_path, monkeypatch):
    """Two levels differ visibly in whether a float32 product uses FMA."""
    require_dependency(" fma " in Path("/proc/cpuinfo").read_text(), "needs x86's FMA")

    @ortlab.op(domain="packaged")
    def Product(a: Float32["m", "k"], b: Float32["k", "n"]) -> Float32["m", "n"]: ...

    @Product.kernel
    def product(a, b, out):
        out[:] = a @ b

    base, avx2 = levels.CPU_LEVELS["x86_64"][:2]
    unsupported = replace(base, conditions=("false",))
    monkeypatch.setitem(levels.CPU_LEVELS, "x86_64", (base, unsupported, avx2, unsupported))
    a, b = np.zeros((12, 2), np.float32), np.zeros((2, 32), np.float32)
    a[:], b[:] = [-1, 1 + 2**-12], [[1], [1 + 2**-12]]
    assert Product(a, b)[0, 0] == 2**-11 + 2**-24  # Without FMA, the last term is rounded off.
    assert_export_matches(ortlab.export(Product, tmp_path / "lib.so"), Product, a, b)


def test_integer_products_without_avx512(tmp_path, monkeypatch):
    """This runs the AVX-VNNI code if the CPU has it. qemu does not emulate those instructions."""
    require_dependency(" avx2 " in Path("/proc/cpuinfo").read_text(), "needs AVX2")

    @ortlab.op(domain="packaged")
    def Bytes(a: UInt8["m", "k"], b: Int8["n", "k"]) -> Int32["m", "n"]: ...

    @Bytes.kernel
    def multiply_bytes(a, b, out):
        np.matmul(a, b.T, out=out, dtype=np.int32)
        for row in range(len(a)):
            total = np.int32(0)
            for i in range(a.shape[1]):
                total += np.int32(a[row, i]) * np.int32(b[0, i])
            out[row, 0] += total

    monkeypatch.setitem(levels.CPU_LEVELS, "x86_64", levels.CPU_LEVELS["x86_64"][1:3])
    random = np.random.default_rng(0)
    a = random.integers(0, 256, (13, 301), np.uint8)
    b = random.integers(-128, 128, (37, 301), np.int8)
    expected = np.int32(a) @ np.int32(b).T * ([2] + [1] * 36)
    library = ortlab.export(Bytes, tmp_path / "lib.so")
    np.testing.assert_array_equal(run_exported(library, Bytes, a, b), expected)
