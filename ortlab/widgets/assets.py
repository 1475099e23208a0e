"""The files that are built from `extension/`."""

import functools
from pathlib import Path

from ortlab.errors import OrtlabError

STATIC_DIRECTORY = Path(__file__).with_name("static")


@functools.cache
def read_asset(name: str) -> bytes:
    try:
        return (STATIC_DIRECTORY / name).read_bytes()
    except FileNotFoundError:
        advice = "reinstall ortlab, or run `npm run build` in extension/"
        raise OrtlabError(f"{STATIC_DIRECTORY / name} is missing: {advice}") from None
