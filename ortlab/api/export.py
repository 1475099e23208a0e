"""`ortlab.export`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

# The function shadows this subpackage in `ortlab`; a later first import would rebind the name.
import ortlab.export  # noqa: F401
from ortlab.api.op import Op
from ortlab.engine import Runner
from ortlab.errors import ExportError
from ortlab.graph import ModelLike
from ortlab.registry import OpDefinition

if TYPE_CHECKING:
    from ortlab.export.library import Library


def export(
    ops_or_model: Op | ModelLike | Runner | Sequence[Any],
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    baseline: str | None = None,
    package: str | None = None,
    version: str | None = None,
) -> "Library":
    """Write the current kernels as one shared library, which needs neither Python nor ortlab.

    A library for this machine is loaded in a new process as a test before it is moved to `path`.

    Args:
        ops_or_model: An op, a model, a session, or a list of them. An op is built for its
            likely element types; a model or session for the types of its nodes.
        path: The file to write; or with `package`, the directory for the wheel.
        target: "linux-x86_64", "linux-aarch64" or "windows-x86_64". By default, this machine's.
            Another needs the `ziglang` package.
        baseline: The lowest CPU level to build for, such as "x86-64-v3". By default the
            library has code for every level.
        package: A module name. The library is then written in a wheel of that name, and the
            module's `get_library_path()` locates it.
        version: The wheel's version. The default is "0.1.0".

    Returns:
        A description of the library. `.path` is its location.

    Raises:
        ExportError: A kernel cannot be exported or failed its last check, or the library cannot
            be built.

    Example:
        >>> import tempfile
        >>> @ortlab.op(domain="com.acme")
        ... def Double(x: ortlab.Float32[...]) -> ortlab.Float32[...]:
        ...     return 2 * x
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     library = ortlab.export(Double, f"{directory}/libacme.so")
        ...     wheel = ortlab.export(Double, directory, package="acme_ops", version="1.2")
    """
    from ortlab.export.export_target import get_export_target
    from ortlab.export.library import write_library
    from ortlab.export.wheels import parse_package
    from ortlab.transforms.compile_reference import compile_reference

    if not isinstance(path, str | os.PathLike):
        raise ExportError(f"`path` is where to write the library, not a {type(path).__name__}.")
    export_target, wheel = get_export_target(target, baseline), parse_package(package, version)
    items = ops_or_model if isinstance(ops_or_model, list | tuple) else [ops_or_model]
    sources = list(map(_to_export_source, items))
    return write_library(sources, Path(path).expanduser(), export_target, wheel, compile_reference)


def _to_export_source(item: Any) -> OpDefinition | Runner:
    if isinstance(item, Op):
        return item.definition
    return item if isinstance(item, Runner | OpDefinition) else Runner(item)
