"""Loading third-party custom-op libraries, and diagnosing load failures."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx import TensorProto, helper
from onnxruntime import InferenceSession, SessionOptions

from ortlab.binding.devices import CPU
from ortlab.engine.option_overrides import get_config_entry
from ortlab.engine.ort_values import build_single_node_model
from ortlab.errors import OrtlabError

PathLike = str | os.PathLike[str]
Libraries = PathLike | Sequence[PathLike]


def resolve_library_paths(libraries: Libraries) -> list[Path]:
    """Return absolute paths, since the loader does not search the working directory."""
    paths: Sequence[Any] = libraries if isinstance(libraries, list | tuple) else [libraries]
    if invalid := [path for path in paths if not isinstance(path, str | os.PathLike)]:
        raise OrtlabError(f"`libraries` takes paths, not {type(invalid[0]).__name__}")
    return [Path(path).expanduser().absolute() for path in paths]


def add_library(options: SessionOptions, path: Path) -> None:
    key = f"ortlab.loaded.{hash(path.resolve())}"
    if get_config_entry(options, key):  # Registering it again would duplicate its domains.
        return
    try:
        options.register_custom_ops_library(str(path))
    except Exception as error:
        cause = _diagnose_load_failure(path) or str(error).split(" : ", 3)[-1]
        raise OrtlabError(f"Cannot load the library {str(path)!r}: {cause}") from None
    options.add_session_config_entry(key, "1")


def has_custom_op(options: SessionOptions, domain: str, op_type: str, version: int) -> bool:
    """Whether `options` has the op. ONNX Runtime cannot list them, so this loads a node of it.

    The node has no inputs, so a registered op fails validation before any of its code runs.
    """
    node = helper.make_node(op_type, [], ["y"], domain=domain)
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    model = build_single_node_model(node, [output], version).SerializeToString()
    try:
        InferenceSession(model, options, CPU.providers, enable_fallback=False)
    except Exception as error:
        return "has input size 0" in str(error)
    return True


def _diagnose_load_failure(path: Path) -> str | None:
    if not path.is_file():
        return "it is a directory." if path.is_dir() else "there is no such file."
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return str(error).removeprefix(f"{path}: ")
    if hasattr(library, "RegisterCustomOps"):
        return None
    if hasattr(library, "_Z17RegisterCustomOpsP17OrtSessionOptionsPK10OrtApiBase"):
        return 'its `RegisterCustomOps` has a C++ name. Declare it `extern "C"`.'
    if hasattr(library, "CreateEpFactories") or hasattr(library, "GetProvider"):
        return "it is an execution provider, with no `RegisterCustomOps`."
    return (
        "it exports no `RegisterCustomOps`. Either it is not a custom-op library, or the function "
        'is hidden; if so, give it `__attribute__((visibility("default")))`.'
    )
