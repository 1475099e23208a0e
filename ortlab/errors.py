"""The exception classes, and formatting of source locations."""

import contextlib
import linecache
import os
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

_INTERNAL_PATHS = os.path.dirname(__file__) + os.sep, contextlib.__file__


def format_location(filename: str, line: int, function: str = "", source: str | None = None) -> str:
    """Format one traceback entry. A cell's path is omitted, since it differs between runs."""
    prefix = f'File "{filename}", line' if os.path.exists(filename) else "Line"
    source = linecache.getline(filename, line) if source is None else source
    heading = f"  {prefix} {line}, in {function}" if function else f"  {prefix} {line}"
    return f"{heading}\n    {source.strip()}" if source.strip() else heading


def get_user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not frame.filename.startswith(_INTERNAL_PATHS)]


def _is_ipython_frame(frame: traceback.FrameSummary) -> bool:
    """Whether `frame` is IPython's own code, or the call that it generates for a magic."""
    return "/IPython/" in frame.filename or (frame.line or "").startswith("get_ipython().run_")


class OrtlabError(Exception):
    """The base class of every exception that ortlab raises.

    Example:
        >>> try:
        ...     ortlab.Session("absent.onnx")
        ... except ortlab.OrtlabError as error:
        ...     print(error)
    """

    def _render_traceback_(self) -> list[str]:
        """IPython's hook: show only the user's frames and the message."""
        locations = [
            format_location(frame.filename, frame.lineno or 0, frame.name.removeprefix("<module>"))
            for frame in get_user_frames(self)
            if not _is_ipython_frame(frame)
        ]
        return [*locations, f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


@dataclass(frozen=True)
class Diagnostic:
    """A compiler message. `line` and `column` count from 1, and `column` counts characters.

    Column 0 means the whole line.
    """

    source: str
    line: int
    column: int
    message: str

    @classmethod
    def from_byte_column(cls, source: str, line: int, column: int, message: str) -> "Diagnostic":
        """Convert a `column` that counts UTF-8 bytes, as compilers report it."""
        if column:
            text = "".join(source.split("\n")[line - 1 : line])
            prefix = text.encode(errors="replace")[: column - 1]
            column = len(prefix.decode(errors="ignore")) + 1
        return cls(source, line, column, message)


class SourceError(OrtlabError):
    """An error in the user's source code, at the locations of its `diagnostics`."""

    def __init__(self, message: str, diagnostics: Sequence[Diagnostic] = ()) -> None:
        super().__init__(message)
        self.diagnostics = diagnostics


class SignatureError(SourceError):
    """An op's signature is invalid, or a kernel, node or call does not match it.

    Example:
        >>> try:
        ...     @ortlab.op
        ...     def Resize(x: Float["n"]) -> Float["m"]: ...
        ... except ortlab.SignatureError as error:
        ...     print(error)
    """


class CompileError(SourceError):
    """A kernel could not be compiled.

    Args:
        message: The error message.
        diagnostics: The source locations of the errors, if known.

    Example:
        >>> @ortlab.op
        ... def Identity2(x: Float[...]) -> Float[...]: ...
        >>> try:
        ...     Identity2.native("KERNEL { *out = undefined; }")
        ... except ortlab.CompileError as error:
        ...     print(error)
    """


class UnsupportedOperationError(CompileError):
    """A frontend cannot lower an operation. The message is a noun phrase that names it."""


class KernelError(OrtlabError):
    """A kernel failed at run time.

    Example:
        >>> @ortlab.op
        ... def Failing(x: Float[...]) -> Float[...]:
        ...     raise ValueError("invalid input")
        >>> try:
        ...     Failing([1.0])
        ... except ortlab.KernelError as error:
        ...     print(error)
    """


class ModelError(OrtlabError):
    """A model cannot be read, edited or loaded, or its feeds are invalid.

    Example:
        >>> try:
        ...     ortlab.load("absent.onnx")
        ... except ortlab.ModelError as error:
        ...     print(error)
    """


class ExportError(OrtlabError):
    """An op cannot be exported, or the library cannot be built.

    Example:
        >>> @ortlab.op
        ... def Unimplemented(x: Float[...]) -> Float[...]: ...
        >>> try:
        ...     ortlab.export(Unimplemented, "libacme.so")
        ... except ortlab.ExportError as error:
        ...     print(error)
    """


class CheckError(OrtlabError, AssertionError):
    """`Op.check` found an incorrect kernel. It is also an `AssertionError`.

    Example:
        >>> @ortlab.op
        ... def Negate(x: Float[...]) -> Float[...]:
        ...     return -x
        >>> kernel = Negate.native("KERNEL { *out = x; }")
        >>> try:
        ...     Negate.check()
        ... except ortlab.CheckError as error:
        ...     print(error)
    """
