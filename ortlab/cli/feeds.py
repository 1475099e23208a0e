"""Reads a model's feeds from a file, or generates them."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ortlab.api.session import Session
from ortlab.engine.ort_values import parse_ort_type
from ortlab.errors import OrtlabError

MAX_ELEMENTS = 1 << 30
# Default values of symbolic dimensions, by a substring of the name. Otherwise axis 0 has size 1.
_DEFAULT_SIZES = {"batch": 1, "channel": 3, "height": 224, "width": 224}
_FALLBACK_SIZE = 64
# The exceptions from reading a corrupt .npy or .npz file.
NUMPY_LOAD_ERRORS = (
    *(OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error),
    *(tokenize.TokenError, SyntaxError, TypeError),  # NumPy reads a header as Python.
)


def read_feeds(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            return dict(np.lib.npyio.NpzFile(file))
        except NUMPY_LOAD_ERRORS as error:
            hint = "Write it with numpy.savez(path, **feeds)."
            raise OrtlabError(f"Cannot read {path}: {error}. {hint}") from None


def generate_feeds(session: Session, sizes: Mapping[str, int]) -> dict[str, Any]:
    inputs = session.get_inputs()
    symbols: dict[str, int] = {}
    for spec in inputs:
        for axis, size in enumerate(spec.shape):
            if isinstance(size, str):
                symbols.setdefault(size, sizes.get(size, guess_size(size, axis)))
    if unknown := sorted(sizes.keys() - symbols.keys()):
        available = ", ".join(symbols) or "none"
        raise OrtlabError(f"No input has a size {unknown[0]!r}; there are: {available}.")
    rng = np.random.default_rng(0)
    feeds = {}
    for spec in inputs:
        shape = [
            size if isinstance(size, int) and size >= 0 else symbols.get(size, guess_size("", axis))
            for axis, size in enumerate(spec.shape)
        ]
        element = parse_ort_type(spec.type)
        if element is None or math.prod(shape) > MAX_ELEMENTS:
            raise OrtlabError(f"Cannot generate {spec.name!r}: {spec.type}{shape}; give --inputs.")
        if element.kind == "float":
            values = rng.standard_normal(shape, np.float32)
        else:  # Ones are valid as a mask and as a length, and nearly always as an index.
            values = np.full(shape, "text" if element.kind == "string" else 1)
        feeds[spec.name] = np.asarray(values, element.dtype)
    return feeds


def guess_size(name: str, axis: int) -> int:
    hints = (size for substring, size in _DEFAULT_SIZES.items() if substring in name.lower())
    return next(hints, _FALLBACK_SIZE if axis else 1)
