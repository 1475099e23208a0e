"""The C runtime builds against glibc 2.28, the oldest that ONNX Runtime's wheels support."""

import os
import platform
import re
import shutil
import sys

import pytest

from tests.support import require_module
from tests.wheel import ROOT, run_command


@pytest.mark.slow
def test_runtime_builds_against_glibc_2_28(tmp_path):
    require_module("ziglang")
    shutil.copytree(ROOT / "ortlab/binding/runtime", tmp_path / "runtime")
    shutil.copy(ROOT / "ortlab/binding/build.py", tmp_path)
    compiler = f"{sys.executable} -m ziglang cc -target {platform.machine()}-linux-gnu.2.28"
    # Debian's pyconfig.h includes a header from /usr/include.
    flags = "-idirafter /usr/include"
    variables = {"CC": compiler, "LDSHARED": f"{compiler} -shared", "CFLAGS": flags}
    run_command(sys.executable, tmp_path / "build.py", env=os.environ | variables)

    (library,) = tmp_path.glob("*.so")
    imports = re.findall(r" U (?!_?Py)(\S+)", run_command("nm", "--dynamic", library))
    assert "pthread_create" in {symbol.partition("@")[0] for symbol in imports}
    # The linker leaves a symbol that this glibc lacks without a version.
    assert not [symbol for symbol in imports if "@GLIBC_" not in symbol]
