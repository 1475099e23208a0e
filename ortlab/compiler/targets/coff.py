"""Reads and edits Windows' x86-64 COFF objects, with the same interface as `elf`."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

MAGIC = b"\x64\x86"  # IMAGE_FILE_MACHINE_AMD64.

_HEADER = struct.Struct("<2xH4xII4x")  # The section count; the symbols' offset and count.
_SECTION = struct.Struct("<8s8xI16xI")  # The name, size and flags.
_SYMBOL = struct.Struct("<8sIH2xBB")  # The name, value, section, class and auxiliary count.
_EXTERNAL, _WEAK_EXTERNAL = 2, 105
_WRITABLE = 0x80000000


class _Section(NamedTuple):
    header_offset: int
    name: str
    has_variables: bool


class _GlobalSymbol(NamedTuple):
    offset: int
    name: str
    is_defined: bool


class ObjectFile:
    def __init__(self, code: bytes) -> None:
        section_count, symbol_offset, symbol_count = _HEADER.unpack_from(code)
        string_offset = symbol_offset + symbol_count * _SYMBOL.size
        # The string table ends the file, and starts with its own size.
        self._code, self._strings = bytearray(code[:string_offset]), bytearray(code[string_offset:])
        self._sections = list(map(self._read_section, range(section_count)))
        self._symbols = list(self._read_global_symbols(symbol_offset))

    @property
    def undefined_symbols(self) -> list[str]:
        return sorted(symbol.name for symbol in self._symbols if not symbol.is_defined)

    @property
    def has_variables(self) -> bool:
        return any(section.has_variables for section in self._sections)

    def rename_symbols(
        self, defined: Callable[[str], str], undefined: Callable[[str], str]
    ) -> None:
        """Apply `defined` or `undefined` to the original name of each global symbol."""
        for offset, name, is_defined in self._symbols:
            name_offset = self._add_string((defined if is_defined else undefined)(name))
            struct.pack_into("<II", self._code, offset, 0, name_offset)

    def defer_constructors(self, section_name: str) -> None:
        """Move constructors to `section_name$m`, which the loader does not run; drop destructors.

        The linker sorts the parts of a section by the text after the "$".
        """
        for header_offset, name, _ in self._sections:
            if name.startswith((".ctors", ".dtors")):
                new_name = f"{section_name}$m" if name.startswith(".c") else "ortlab_destructors"
                reference = f"/{self._add_string(new_name)}".encode()
                struct.pack_into("8s", self._code, header_offset, reference)

    def __bytes__(self) -> bytes:
        return bytes(self._code + struct.pack("<I", len(self._strings)) + self._strings[4:])

    def _read_section(self, index: int) -> _Section:
        offset = _HEADER.size + index * _SECTION.size
        field, size, flags = _SECTION.unpack_from(self._code, offset)
        name = field.rstrip(b"\0").decode()
        name = self._get_string(int(name[1:])) if name.startswith("/") else name
        return _Section(offset, name, bool(size and flags & _WRITABLE))

    def _read_global_symbols(self, offset: int) -> Iterator[_GlobalSymbol]:
        while offset < len(self._code):
            field, value, section, kind, auxiliary_count = _SYMBOL.unpack_from(self._code, offset)
            if kind in (_EXTERNAL, _WEAK_EXTERNAL):
                prefix, name_offset = struct.unpack("<II", field)
                name = field.rstrip(b"\0").decode() if prefix else self._get_string(name_offset)
                # A common symbol has a size and no section. A weak one has a default definition.
                yield _GlobalSymbol(offset, name, bool(section or value or kind == _WEAK_EXTERNAL))
            offset += (1 + auxiliary_count) * _SYMBOL.size

    def _get_string(self, offset: int) -> str:
        return self._strings[offset : self._strings.index(0, offset)].decode()

    def _add_string(self, string: str) -> int:
        offset = len(self._strings)
        self._strings += string.encode() + b"\0"
        return offset
