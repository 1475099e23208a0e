"""Runs a library in each target's real ONNX Runtime: with glibc 2.28, under qemu, or under Wine.

`ORT_TARGETS_PATH` is a directory that `.ci/install-targets` has filled.
"""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import onnxruntime

from ortlab.compiler.targets import get_host_target
from tests.support import require_dependency, require_module

HOST_SOURCE = Path(__file__).with_name("host.c")
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")
# ONNX Runtime crashes unless /proc/cpuinfo describes each of the machine's processors as Arm.
ARM_PROCESSOR = """processor\t: {index}
Features\t: fp asimd
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd03
CPU revision\t: 4

"""


def get_installed_directory(name):
    require_module("ziglang")
    require_dependency(get_host_target().architecture == "x86_64", "needs an x86-64 machine")
    directory = Path(os.environ.get("ORT_TARGETS_PATH", "/nonexistent"), name)
    require_dependency(directory.is_dir(), "set ORT_TARGETS_PATH: see .ci/install-targets")
    return directory


def find_linux_runtime(package_directory):
    return next(package_directory.glob("capi/libonnxruntime.so*"))


def build_host(zig_target, output, *flags):
    command = [sys.executable, "-m", "ziglang", "cc", "-target", zig_target, "-w", "-O3", "-s"]
    subprocess.run([*command, *flags, HOST_SOURCE, "-o", output], check=True)
    return output


def run_process(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


@contextmanager
def open_old_glibc_host(directory):
    prefix = get_installed_directory("linux-x86_64")
    require_dependency(shutil.which("qemu-x86_64"), "needs qemu-user")
    glibc = prefix / "x86_64-conda-linux-gnu/sysroot/lib64"
    host = build_host("x86_64-linux-gnu.2.28", directory / "host")
    loader = glibc / "ld-2.28.so", "--inhibit-cache", "--library-path", f"{glibc}:{prefix}/lib"
    runtime = find_linux_runtime(Path(onnxruntime.__file__).parent)

    def run_host(*arguments, cpu=None):
        emulator = ["qemu-x86_64", "-cpu", cpu] if cpu else []
        return run_process(*emulator, *loader, host, runtime, *arguments)

    yield run_host


@contextmanager
def open_arm_host(directory):
    runtime = find_linux_runtime(get_installed_directory("linux-aarch64") / "onnxruntime")
    require_dependency(shutil.which("qemu-aarch64"), "needs qemu-user")
    require_dependency(any(ARM_LIBRARIES.glob("libstdc++*")), "needs libstdc++6-arm64-cross")
    host = build_host("aarch64-linux-gnu.2.28", directory / "host")
    (directory / "lib").symlink_to(ARM_LIBRARIES)
    (directory / "proc").mkdir()
    processors = (ARM_PROCESSOR.format(index=index) for index in range(os.cpu_count()))
    (directory / "proc/cpuinfo").write_text("".join(processors))

    def run_host(*arguments, cpu):
        return run_process("qemu-aarch64", "-cpu", cpu, "-L", directory, host, runtime, *arguments)

    yield run_host


@contextmanager
def open_windows_host(directory):
    runtime = get_installed_directory("windows-x86_64") / "onnxruntime/capi/onnxruntime.dll"
    require_dependency(shutil.which("wine") and shutil.which("wineserver"), "needs wine")
    host = build_host("x86_64-windows-gnu", directory / "host.exe", "-municode")
    environment = os.environ | {
        "WINEPREFIX": str(directory / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
        "DISPLAY": "",
    }

    def run_host(*arguments, cpu=None):
        paths = (f"Z:{path}".replace("/", "\\") for path in (runtime, *arguments))
        return run_process("wine", host, *paths, env=environment)

    try:
        yield run_host
    finally:
        for option in "--kill", "--wait":  # They apply to the server of WINEPREFIX only.
            run_process("wineserver", option, env=environment)
        shutil.rmtree(directory / "wine", ignore_errors=True)


HOSTS = {
    "linux-x86_64": open_old_glibc_host,
    "linux-aarch64": open_arm_host,
    "windows-x86_64": open_windows_host,
}
