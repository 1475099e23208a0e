"""Builds a library from ops and models, and writes it to disk."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ortlab.binding.devices import CPU, CUDA
from ortlab.engine import Runner
from ortlab.errors import ExportError
from ortlab.export.builds import CompileReference, ExportedOp, build_op
from ortlab.export.export_requests import collect_export_requests
from ortlab.export.export_target import GLIBC_VERSION, ExportTarget
from ortlab.export.glibc_versions import lower_glibc_versions
from ortlab.export.linking import Linker
from ortlab.export.load_test import verify_library_loads
from ortlab.export.wheels import Package
from ortlab.kernels.build_directory import create_build_directory
from ortlab.registry import OpDefinition

MAX_KEYS_SHOWN = 4


@dataclass(frozen=True)
class Library:
    """An exported library, as `ortlab.export` returns it. It is usable as a path.

    Attributes:
        path: The absolute path of the shared library, or of the wheel.
        builds: For each op, the types and attributes that it is built for.
        kernels: For each op, a description of the exported kernels.
    """

    path: str
    builds: dict[str, list[str]]
    kernels: dict[str, str]

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        lines = [f"{Path(self.path).name}, with"]
        for op, keys in self.builds.items():
            lines.append(f"  {op}, {self.kernels[op]}, for")
            lines += [f"    ({key})" for key in keys[:MAX_KEYS_SHOWN]]
            lines += [f"    and {len(keys) - MAX_KEYS_SHOWN} more"] * (len(keys) > MAX_KEYS_SHOWN)
        return "\n".join(lines)


def write_library(
    sources: Sequence[OpDefinition | Runner],
    path: Path,
    target: ExportTarget,
    package: Package | None,
    compile_reference: CompileReference,
) -> Library:
    """Write the library to `path`; or with `package`, a wheel into the directory `path`."""
    (_check_wheel_directory if package else _check_library_path)(path, target)
    target.find_compiler("c")  # Fail before the kernels are compiled.
    ops = [build_op(r, target, compile_reference) for r in collect_export_requests(sources)]
    name = f"{package.name}_library{target.library_suffix}" if package else path.name
    try:
        if package:
            path.mkdir(parents=True, exist_ok=True)
        # Staged on the same file system and renamed, since a process may have `path` mapped.
        with (
            create_build_directory() as directory,
            create_build_directory(path if package else path.resolve().parent) as staging,
        ):
            output = staging / name
            Linker(target, directory).link_library(ops, output)
            new_symbols = {} if target.is_windows else lower_glibc_versions(output)
            if target.is_host:
                verify_library_loads(output, ops, directory)
            glibc_version = max(new_symbols.values(), default=GLIBC_VERSION)
            if package:
                output = package.write_wheel(output, target.get_wheel_tag(glibc_version), staging)
                path /= output.name
            os.replace(output, path.resolve())
    except OSError as error:
        raise ExportError(f"Cannot write {str(path)!r}: {error.strerror}.") from error
    if new_symbols:
        warnings.warn(
            f"{path.name} needs glibc {'.'.join(map(str, glibc_version))}, because its kernels use "
            f"{', '.join(sorted(new_symbols))}.",
            stacklevel=3,
        )
    return Library(
        str(path.absolute()),
        {str(op.definition): _get_build_keys(op) for op in ops},
        {str(op.definition): _describe_kernels(op) for op in ops},
    )


def _get_build_keys(op: ExportedOp) -> list[str]:
    return list({build.key: None for kernel in op.default_kernels for build in kernel.builds})


def _describe_kernels(op: ExportedOp) -> str:
    """Name the default kernels. Tuned ones are omitted, since the fastest varies between runs."""
    names = [f"kernel `{kernel.builder.kernel.name}`" for kernel in op.default_kernels]
    if len(op.kernels[CPU]) > 1:
        names[0] = "tuned"
    if op.kernels[CUDA]:
        names[-1] += " on the GPU" + " only" * (not op.kernels[CPU])
    return ", ".join(names)


def _check_library_path(path: Path, target: ExportTarget) -> None:
    if path.is_dir() or not path.parent.is_dir():
        reason = "it is a directory" if path.is_dir() else "its directory does not exist"
        raise ExportError(f"Cannot write {str(path)!r}: {reason}.")
    if target.library_suffix not in path.suffixes:  # For example, the model's path by mistake.
        raise ExportError(
            f"Cannot write {str(path)!r}: for {target.name}, the name of a library must have "
            f"`{target.library_suffix}`."
        )


def _check_wheel_directory(path: Path, target: ExportTarget) -> None:
    is_file_name = path.suffix in (".whl", ".onnx", target.library_suffix)
    if not path.is_dir() and (path.exists() or is_file_name):
        raise ExportError(
            f"Cannot write {str(path)!r}: with `package`, `path` is the directory for the wheel."
        )
