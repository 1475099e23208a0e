"""A temporary directory that lives as long as its object, in any process that inherits it."""

import fcntl
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

_PREFIX = "ortlab-weights-"


class LockedTemporaryDirectory:
    """Holds a lock, which forked processes share and which the kernel releases if they are killed.

    Unlocked directories are deleted whenever one is created or released.
    """

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, _release_directory, descriptor, self.path.parent)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        (self.path / "locked").touch()  # Until now, another process could have taken the lock.
        _delete_unlocked_directories(self.path.parent)


def _release_directory(descriptor: int, parent: Path) -> None:
    os.close(descriptor)
    _delete_unlocked_directories(parent)


def _delete_unlocked_directories(parent: Path) -> None:
    for marker in parent.glob(f"{_PREFIX}*/locked"):
        delete_if_unlocked(marker.parent)


def delete_if_unlocked(directory: Path) -> None:
    with suppress(OSError):  # It is locked, deleted, or another user's.
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory)
        finally:
            os.close(descriptor)
