"""Helpers shared by all tests."""

import importlib.util
import os
import platform
import shutil

import pytest

IS_X86 = platform.machine() == "x86_64"

# The hub's HTTP client overflows on a timeout above 24 days, which some set to mean none.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > (DAY := 86_400):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(DAY)


def require_dependency(is_present, reason):
    """Skip if an optional dependency is absent, but fail in CI, which must install all of them."""
    if is_present:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"a dependency is missing in CI: {reason}")
    pytest.skip(reason, allow_module_level=True)


def require_module(name):
    require_dependency(importlib.util.find_spec(name), f"{name} is not installed")
    return importlib.import_module(name)


def require_nvcc():
    require_dependency(
        shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"), "there is no nvcc"
    )


def download_model(repository, file):
    hub = require_module("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, file)
    except Exception as error:
        require_dependency(False, f"cannot download {file} of {repository}: {error}")


def download_minilm():
    return download_model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
