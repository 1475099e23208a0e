"""ONNX Runtime's built-in ops."""

from collections import defaultdict
from functools import cache
from typing import Any

from onnx import TensorProto
from onnxruntime.capi import onnxruntime_pybind11_state as state

STANDARD_DOMAINS = (
    "",
    "ai.onnx.ml",
    "ai.onnx.preview",
    "ai.onnx.preview.training",
    "ai.onnx.training",
    "com.microsoft",
)


@cache
def get_builtin_schemas() -> dict[tuple[str, str], list[Any]]:
    """Return the schemas by domain and name, in ascending version order."""
    schemas = defaultdict(list)
    for schema in sorted(state.get_all_operator_schema(), key=lambda schema: schema.since_version):
        schemas[schema.domain, schema.name].append(schema)
    return dict(schemas)


def find_builtin_schema(domain: str, name: str, opset: int | None) -> Any:
    """Return the newest schema that a model importing `opset` of `domain` may use, or None."""
    schemas = reversed(get_builtin_schemas().get((domain, name), []))
    return next((s for s in schemas if opset is None or s.since_version <= opset), None)


def format_tensor_type(code: int) -> str:
    """Return the type string of schemas and sessions, such as "tensor(float)"."""
    return f"tensor({TensorProto.DataType.Name(code).lower()})"


@cache
def get_builtin_kernels() -> dict[tuple[str, str], list[Any]] | None:
    """Return None if ONNX Runtime has device providers.

    To list kernels it initializes every provider, and crashes if one lacks a shared library,
    as TensorRT's usually does.
    """
    if set(state.get_available_providers()) - {"CPUExecutionProvider", "AzureExecutionProvider"}:
        return None
    kernels = defaultdict(list)
    for kernel in state.get_all_opkernel_def():
        kernels[kernel.domain, kernel.op_name].append(kernel)
    return dict(kernels)


@cache
def get_builtin_names() -> frozenset[str]:
    return frozenset(name for _, name in get_builtin_schemas())
