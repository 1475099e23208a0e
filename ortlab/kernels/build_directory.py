"""Temporary directories for builds. The next build deletes those that a killed process left."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ortlab.graph.temporary_directory import delete_if_unlocked

_PREFIX = ".ortlab-build-"


@contextmanager
def create_build_directory(parent: str | Path | None = None) -> Iterator[Path]:
    """Create a directory in `parent`, by default the system's. It is locked while it is in use."""
    parent = Path(parent or tempfile.gettempdir()).absolute()
    for abandoned in parent.glob(f"{_PREFIX}*"):
        delete_if_unlocked(abandoned)
    while True:  # Another build may delete the directory before this one has locked it.
        directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        try:
            descriptor = os.open(directory, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            with suppress(OSError):  # Without locks, as on NFS, no other build deletes it either.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if directory.exists():
                yield directory
                return
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            os.close(descriptor)
