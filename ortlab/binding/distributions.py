"""Detects that pip has installed one build of ONNX Runtime over another."""

import importlib.metadata
import shlex
import sys

import onnxruntime

_DISTRIBUTIONS = {
    "CUDAExecutionProvider": "onnxruntime-gpu",
    "TensorrtExecutionProvider": "onnxruntime-gpu",
    "OpenVINOExecutionProvider": "onnxruntime-openvino",
}


def describe_overwritten_distribution(provider: str) -> str | None:
    """If `provider` is unavailable although its distribution is installed, return the remedy."""
    name = _DISTRIBUTIONS.get(provider)
    if name is None or provider in onnxruntime.get_available_providers():
        return None
    installed = importlib.metadata.packages_distributions().get("onnxruntime", [])
    if name not in installed or not (others := sorted(set(installed) - {name})):
        return None
    pip = f"{shlex.quote(sys.executable)} -m pip"
    requirement = f"{name}=={importlib.metadata.version(name)}"
    return (
        f"{name} has been overwritten by {' or '.join(others)} (run `{pip} uninstall -y "
        f"{' '.join(others)} && {pip} install --force-reinstall --no-deps {requirement}`, "
        "and restart Python)"
    )
