"""The build key of an exported kernel. `runtime/build_key.c` formats it for both hosts."""

from collections.abc import Sequence
from typing import NamedTuple

from ortlab.binding.ffi import ffi, get_constant, lib, read_string


class KeyField(NamedTuple):
    """An operand or an attribute. See `ortlab_key_field`."""

    name: str
    dependence: str
    type_code: int
    rank: int = 0
    text: str | None = None


def format_build_key(fields: Sequence[KeyField]) -> str:
    def encode_text(text: str | None) -> object:
        return ffi.NULL if text is None else ffi.new("char[]", text.encode(errors="replace"))

    records = [  # This list keeps the strings alive during the call.
        (encode_text(name), get_constant(dependence), code, rank, encode_text(text))
        for name, dependence, code, rank, text in fields
    ]
    return read_string(ffi.gc(lib.ortlab_format_build_key(records, len(records)), lib.free))
