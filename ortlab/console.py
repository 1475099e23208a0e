"""Console output that cannot fail a call, whatever the state of stdout and stderr."""

import errno
import io
import sys
import threading
import warnings
from contextlib import redirect_stderr, suppress
from typing import Any, TextIO

# A broken pipe, a reset connection, a closed descriptor or a disconnected terminal.
_DISCONNECTED_ERRNOS = (errno.EPIPE, errno.ECONNRESET, errno.EBADF, errno.EIO)
_DISCARD_LOCK = threading.RLock()


class SafeStream:
    """Wraps `stream`: escapes what it cannot encode, and drops what it cannot write."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream: Any = io.StringIO() if stream is None else stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        try:
            return self._stream.isatty()
        except (OSError, ValueError, AttributeError):
            return False

    def fileno(self) -> int:
        """argparse asks for it to select colors, and expects only `UnsupportedOperation`."""
        try:
            return self._stream.fileno()
        except ValueError as error:
            raise io.UnsupportedOperation(str(error)) from None

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):  # A closed stream raises ValueError.
            if isinstance(self._stream, io.TextIOWrapper):
                # If the caller's own buffered output fails here, it stays for Python to report.
                self._stream.flush()
                self._write_unbuffered(text)
            else:
                self._write_escaped(text)
        return len(text)

    def _write_escaped(self, text: str) -> None:
        try:
            self._stream.write(text)
        except UnicodeEncodeError:
            ascii_text = text.replace("\N{MICRO SIGN}", "u").encode("ascii", "backslashreplace")
            self._stream.write(ascii_text.decode())

    def _write_unbuffered(self, text: str) -> None:
        try:
            self._write_escaped(text)
            self._stream.flush()
        except OSError as error:
            if error.errno in _DISCONNECTED_ERRNOS:
                self._discard_buffer()

    def _discard_buffer(self) -> None:
        """Python would flush the buffer again at shutdown, and exit with status 120.

        `io` has no call for this. Redirecting the descriptor would hide the caller's own errors.
        """
        if (raw := getattr(self._stream.buffer, "raw", None)) is not None:
            with _DISCARD_LOCK:
                raw.write = len
                try:
                    self._stream.flush()
                finally:
                    del raw.write


def print_output(message: object) -> None:
    """Write a line to stdout in one call, so that lines from different threads do not mix."""
    SafeStream(sys.stdout).write(f"{message}\n")


def print_error(message: object) -> None:
    SafeStream(sys.stderr).write(f"{message}\n")


def emit_warning(message: str, stacklevel: int) -> None:
    """`warnings.warn`, which itself raises if stderr is closed."""
    with redirect_stderr(SafeStream(sys.stderr)):
        warnings.warn(message, stacklevel=stacklevel + 1)
