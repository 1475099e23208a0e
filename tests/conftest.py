import atexit
import os
import shutil
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "ORTLAB_CACHE_DIR" not in os.environ:  # Start with an empty cache, separate from the user's.
    os.environ["ORTLAB_CACHE_DIR"] = tempfile.mkdtemp(prefix="ortlab-tests-")
    atexit.register(shutil.rmtree, os.environ["ORTLAB_CACHE_DIR"], ignore_errors=True)

import pytest
import setuptools  # noqa: F401  PyTorch imports it, which fails once pip has been looked up.
from hypothesis import HealthCheck, settings

from tests.wheel import installed, wheel  # noqa: F401

# These drive a browser, nvcc, qemu or many processes, or compile hundreds of kernels.
SLOW_PATHS = (
    "tests/browser/",
    "tests/cuda/test_building.py",
    "tests/deployment/test_cli.py",
    "tests/deployment/test_notebooks_as_tests.py",
    "tests/fusion/test_compile_extremes.py",
    "tests/fusion/test_node_cases.py",
    "tests/kernels/test_matmul_instruction_sets.py",
    "tests/lab/test_kernel.py",
    "tests/ops/test_notebook.py",
    "tests/ops/test_process.py",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from ortlab.binding import cuda

        if reason := cuda.get_unavailable_reason():
            pytest.skip(reason)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects tests.
def pytest_collection_modifyitems(items):
    for item in items:
        if "wheel" in getattr(item, "fixturenames", ()) or item.nodeid.startswith(SLOW_PATHS):
            item.add_marker("slow")
