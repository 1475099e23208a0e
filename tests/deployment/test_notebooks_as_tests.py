"""Plain `pytest --nbval`, with no sanitize file, on a notebook as a user would write it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.deployment import notebooks
from tests.support import require_module

require_module("nbval")

CELLS = (
    """
import numpy as np, onnx, ortlab
from ortlab import Float32

@ortlab.op(domain="com.acme")
def Centre(x: Float32[..., "n"]) -> Float32[..., "n"]:
    return x - x.sum(-1, keepdims=True) / max(x.shape[-1], 1)

x = np.random.default_rng(0).standard_normal((64, 256), np.float32)
Centre
""",
    """
@Centre.kernel
def rows(x, out):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
    for i in range(len(x)):
        out[i] = x[i] - total / len(x)
""",
    """
%%kernel Centre --name in_c
KERNEL {
    T total = 0;
    for (int64_t i = 0; i < n; i++) total += x[i];
    for (int64_t i = 0; i < n; i++) out[i] = x[i] - total / n;
}
""",
    "Centre.check(x)",
    """
model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21, "com.acme": 1]>
g (float[N, 256] x) => (float[N, 256] y) { a = Relu(x)  y = com.acme.Centre(a) }''')
session = ortlab.Session(model)
session
""",
    "ortlab.show(model)",
    "ortlab.show(x)",
    "session.profile({'x': x})",
    "ortlab.show(session, {'x': x})",
    "ortlab.compare(model, model, {'x': x})",
    "Centre.benchmark(x)",
    "Centre.tune(x, sizes=[1000])",
)


def run_nbval(path, cache, *prefix, **environment):
    command = [*prefix, sys.executable, "-m", "pytest", "--nbval", "-rf", path.name]
    environment = os.environ | {"ORTLAB_CACHE_DIR": str(cache)} | environment
    return subprocess.run(command, cwd=path.parent, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def executed_notebook(tmp_path_factory):
    directory = tmp_path_factory.mktemp("author")
    path = notebooks.write_notebook(directory / "work.ipynb", *CELLS)
    notebooks.execute_notebook(
        path, env=os.environ | {"ORTLAB_CACHE_DIR": str(directory / "cache")}
    )
    assert path.read_text().count("application/vnd.jupyter.widget-view+json") >= 5
    return path


def test_moved_notebook_passes_with_cold_cache_and_one_core(executed_notebook, tmp_path):
    one_core = "taskset", "-c", str(min(os.sched_getaffinity(0)))
    moved_path = tmp_path / shutil.copy(executed_notebook, tmp_path / "moved.ipynb")
    result = run_nbval(moved_path, tmp_path / "cache", *one_core, PYTHONHASHSEED="7")
    assert f"{len(CELLS)} passed" in result.stdout, result.stdout
    assert result.returncode == 0


def test_incorrect_kernel_fails_in_the_check_cell(executed_notebook, tmp_path):
    incorrect_path = tmp_path / "wrong.ipynb"
    incorrect_path.write_text(
        executed_notebook.read_text().replace("x[i] - total / n", "x[i] + total / n")
    )
    result = run_nbval(incorrect_path, executed_notebook.parent / "cache", PYTEST_ADDOPTS="-x")
    assert result.returncode == 1
    assert "1 failed, 3 passed" in result.stdout
    assert "FAILED wrong.ipynb::Cell 3" in result.stdout
    assert "CheckError" in result.stdout
    assert "`in_c`" in result.stdout
