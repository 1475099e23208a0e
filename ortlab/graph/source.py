"""Reads any `ModelLike` into a private `ModelProto`."""

import difflib
import mmap
import os
import stat
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

import onnx

from ortlab.errors import ModelError
from ortlab.graph import limits, parse
from ortlab.graph.temporary_directory import LockedTemporaryDirectory
from ortlab.graph.traversal import Body, get_subgraphs

if TYPE_CHECKING:
    import onnx_ir


@dataclass(frozen=True)
class LoadedModel:
    """A model whose external data, if any, is still on disk under `directory`."""

    proto: onnx.ModelProto
    directory: Path | None = None
    temporary_directory: LockedTemporaryDirectory | None = None  # Keeps `directory` in existence.


ModelLike: TypeAlias = Union[
    str, os.PathLike[str], bytes, onnx.ModelProto, "onnx_ir.Model", LoadedModel
]


def read_model(model: ModelLike) -> LoadedModel:
    """Return a mutable copy of `model`, without reading its external data.

    The structure is not validated: see `validation`.
    """
    try:
        source = _load_source(model)
        if not source.proto.HasField("graph"):
            raise ModelError("it holds no graph, so it is truncated or is not an ONNX model")
        if len(source.proto.graph.node) > limits.MAX_NODES:
            raise ModelError(limits.TOO_MANY)
    except ModelError as error:
        name = repr(os.fspath(model)[:300]) if isinstance(model, str | os.PathLike) else "the model"
        raise ModelError(f"Cannot read {name}: {error}.") from error.__cause__
    return source


def _load_source(model: ModelLike) -> LoadedModel:
    if isinstance(model, str | os.PathLike):
        return _read_file(Path(os.path.expanduser(model)))
    if isinstance(model, bytes | bytearray | memoryview):
        return LoadedModel(parse.parse_model(bytes(model)))
    if isinstance(model, onnx.ModelProto):
        model = LoadedModel(model)
    if isinstance(source := getattr(model, "source", model), LoadedModel):  # A session has one.
        return replace(source, proto=_copy_with_depth_check(source.proto))
    # onnx_ir is slow to import, and a caller that passes its model type has imported it.
    if "onnx_ir" in sys.modules and isinstance(model, sys.modules["onnx_ir"].Model):
        from ortlab.graph.onnx_ir_import import convert_from_ir

        return LoadedModel(*convert_from_ir(model))
    raise ModelError(
        f"expected a path, bytes, an onnx.ModelProto or an onnx_ir.Model, "
        f"and got {type(model).__name__}"
    )


def _read_file(path: Path) -> LoadedModel:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise ModelError(_describe_directory(path))
        if not stat.S_ISREG(status.st_mode):
            raise ModelError("it is not a regular file")
        if not status.st_size:
            raise ModelError("it is empty")
        with path.open("rb") as file:
            # Memory-mapped, so that a large file in another format is rejected by its header.
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        siblings = (entry.name for entry in path.parent.glob("*") if entry.suffix == path.suffix)
        matches = difflib.get_close_matches(path.name, set(siblings) - {path.name}, n=1, cutoff=0.8)
        hint = f". The nearest is {matches[0]!r}" if matches else ""
        raise ModelError(f"no such file or directory{hint}") from None
    except (OSError, ValueError) as error:
        raise ModelError(str(getattr(error, "strerror", error)).lower()) from None
    if parse.is_rten(data):
        path = path.resolve()  # The weights are in the file itself.
    # Otherwise external data is relative to `path`, even if that is a symlink.
    return LoadedModel(parse.parse_model(data, path.name), path.parent.resolve())


def _describe_directory(directory: Path) -> str:
    patterns = ("*.onnx", "*.onnxtxt", "*.rten", "onnx/*.onnx")
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    listed = ", ".join(sorted(str(path.relative_to(directory)) for path in paths)[:5])
    return f"it is a directory. Name a file in it: {listed}" if listed else "it is a directory"


def _copy_with_depth_check(model: onnx.ModelProto) -> onnx.ModelProto:
    level: list[Body] = [model.graph, *model.functions]
    for _ in range(limits.MAX_NESTING + 1):
        level = [graph for body in level for node in body.node for graph in get_subgraphs(node)]
    if level:
        raise ModelError(limits.TOO_DEEP)
    return copy_model(model)


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def create_empty_model(template: onnx.ModelProto) -> onnx.ModelProto:
    """Create a model with the opsets and functions of `template`, and an empty graph."""
    model = onnx.ModelProto(opset_import=template.opset_import, functions=template.functions)
    model.ir_version = max(template.ir_version, 4)  # Before 4, initializers must also be inputs.
    return model
