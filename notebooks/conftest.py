"""Runs notebooks as tests. One that needs a download or an extra skips if that is unavailable."""

import pytest

from tests.support import download_minilm, download_model, require_module

DOWNLOADS = {
    "02_real_model": download_minilm,
    "06_fusion": lambda: download_model("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "09_attention": download_minilm,
}
REQUIRED_MODULES = {
    "07_shipping": ["torch", "ziglang"],
    "10_pytorch": ["torch"],
    "rotated_nms": ["shapely"],
    "searchsorted": ["torch"],
}


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects tests.
def pytest_collection_modifyitems(items):
    for item in items:
        is_listed = item.path.stem in (*DOWNLOADS, "07_shipping", "10_pytorch")
        if is_listed or item.path.parent.name == "gallery":
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if download := DOWNLOADS.get(item.path.stem):
        download()
    for module_name in REQUIRED_MODULES.get(item.path.stem, ()):
        require_module(module_name)
