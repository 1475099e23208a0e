"""A content-addressed build cache on disk. It can be deleted, and shared between processes."""

import contextlib
import hashlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

from ortlab.binding import KERNEL_HEADER
from ortlab.compiler.targets import get_host_target

MAX_BYTES = 512 << 20
_DIGEST_BYTES = 32

_logger = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    name = os.environ.get("ORTLAB_CACHE_DIR") or platformdirs.user_cache_dir("ortlab")
    return _open_directory(name)


@cache
def _open_directory(name: str) -> Path:
    path = Path(name).absolute()
    with contextlib.suppress(OSError):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    _evict_entries(path)
    return path


def _evict_entries(path: Path) -> None:
    """Delete the least recently used builds beyond `MAX_BYTES`. Other files are not touched."""
    with contextlib.suppress(OSError):  # Another process may be evicting concurrently.
        entries = [(entry.stat(), entry) for entry in path.glob("*.ortlab-build")]
        total = 0
        for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > MAX_BYTES:
                entry.unlink()


@cache
def _hash_toolchain() -> bytes:
    """Hash what every build depends on: Python, the compiler's source, and the CPU features."""
    digest = hashlib.sha256(sys.version.encode() + KERNEL_HEADER.read_bytes())
    package = Path(__file__).parents[1]
    patterns = "kernels/**/*.py", "compiler/**/*.py", "compiler/**/*.json"
    for path in sorted(path for pattern in patterns for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    digest.update(repr(get_host_target().cache_key).encode())
    return digest.digest()


def get_or_build(key: object, build: Callable[[], bytes]) -> tuple[Path | None, bytes]:
    """Return the path and content of the entry for `repr(key)`, calling `build` on a cache miss.

    The path is None if the entry could not be written, as on a full or read-only disk.
    """
    name = hashlib.sha256(_hash_toolchain() + repr(key).encode(errors="replace")).hexdigest()
    path = get_cache_directory() / f"{name}.ortlab-build"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:  # Loading a truncated library would crash.
            _logger.debug("cache hit: %s", path)
            with contextlib.suppress(OSError):
                os.utime(path)
            return path, content
    _logger.info("cache miss (%s entry): %s", "corrupt" if os.path.exists(path) else "no", path)
    content = build()
    try:
        _write_atomically(path, content + hashlib.sha256(content).digest())
    except OSError as error:
        _logger.info("cannot write the cache entry: %s", error)
        return None, content
    return path, content


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=path.suffix)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
