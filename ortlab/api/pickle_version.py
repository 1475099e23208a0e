"""Rejecting pickles written by another version of ortlab.

Pickles refer to `check_pickle_version` by module and name, so neither may change.
"""

from functools import cache
from typing import Any, NoReturn

from ortlab.errors import OrtlabError


class VersionCheck:
    """Unpickles as a call of `check_pickle_version`, which runs before later items are loaded."""

    def __reduce__(self) -> tuple[Any, ...]:
        return check_pickle_version, (_get_version(),)


@cache
def _get_version() -> str:
    import importlib.metadata

    return importlib.metadata.version("ortlab")


def check_pickle_version(version: str) -> None:
    if version != _get_version():
        raise _make_version_error(version)


def reject_unversioned_pickle(module: str, name: str) -> NoReturn:
    """A module `__getattr__`. A pickle of 0.1.0 has no version, and first looks up `_unpickled`."""
    if name == "_unpickled":
        raise _make_version_error("0.1.0")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _make_version_error(version: str) -> OrtlabError:
    return OrtlabError(
        f"this pickle was written by ortlab {version}, but this is ortlab {_get_version()}. "
        "Install the same version in both processes, or run the op's definition again."
    )
