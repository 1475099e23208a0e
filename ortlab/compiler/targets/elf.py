"""Reads and edits 64-bit ELF objects, so that builds of one source can be linked together."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ortlab.errors import CompileError

_HEADER = struct.Struct("=40xQ12xHH")  # e_shoff, e_shnum, e_shstrndx.
_SECTION = struct.Struct("=IIQQQQIIQQ")
_SYMBOL = struct.Struct("=IBxH16x")  # st_name, st_info, st_shndx.
_PROGBITS, _SYMTAB, _INIT_ARRAY, _FINI_ARRAY, _GROUP = 1, 2, 14, 15, 17
_WRITABLE = 1


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class ObjectFile:
    def __init__(self, code: bytes, symbol_table_type: int = _SYMTAB) -> None:
        self._code = bytearray(code)
        self._string_tables: dict[int, bytearray] = {}
        try:
            self._section_offset, count, self._section_name_table = _HEADER.unpack_from(code)
            self._sections = [
                _Section(*_SECTION.unpack_from(code, self._section_offset + index * _SECTION.size))
                for index in range(count)
            ]
            [self._symbol_table] = [x for x in self._sections if x.type == symbol_table_type]
            self._symbols = list(self._read_symbols())
        except (struct.error, ValueError, IndexError, OverflowError):
            raise CompileError("The kernel's object code is damaged.") from None

    @property
    def undefined_symbols(self) -> list[str]:
        return sorted(name for name, _, is_defined in self._symbols if name and not is_defined)

    @property
    def symbol_names(self) -> list[str]:
        return [name for name, _, _ in self._symbols]

    @property
    def has_variables(self) -> bool:
        offsets = (s.name for s in self._sections if s.flags & _WRITABLE and s.size)
        names = (self._get_string(self._section_name_table, offset) for offset in offsets)
        return any(not name.startswith(".data.rel.ro") for name in names)

    def find_section_offset(self, section_type: int) -> int:
        return next(section.offset for section in self._sections if section.type == section_type)

    def get_symbol_string(self, offset: int) -> str:
        """Return the string at `offset` in the table of symbol names."""
        return self._get_string(self._symbol_table.link, offset)

    def rename_symbols(
        self, defined: Callable[[str], str], undefined: Callable[[str], str]
    ) -> None:
        """Apply `defined` or `undefined` to the original name of each global symbol."""
        # Also COMDAT groups: the linker keeps one copy of a C++ inline function, for any one CPU.
        groups = {section.info for section in self._sections if section.type == _GROUP}
        table = self._symbol_table
        for index, (name, is_global, is_defined) in enumerate(self._symbols):
            if name and (is_global or index in groups):
                offset = self._add_string(table.link, (defined if is_defined else undefined)(name))
                struct.pack_into("=I", self._code, table.offset + index * _SYMBOL.size, offset)

    def defer_constructors(self, section_name: str) -> None:
        """Move constructors to `section_name`, which the loader does not run; drop destructors."""
        for index, section in enumerate(self._sections):
            if section.type in (_INIT_ARRAY, _FINI_ARRAY):
                name = section_name if section.type == _INIT_ARRAY else ".ortlab_destructors"
                offset = self._add_string(self._section_name_table, name)
                self._sections[index] = section._replace(name=offset, type=_PROGBITS)

    def __bytes__(self) -> bytes:
        code, sections = bytearray(self._code), list(self._sections)
        for index, strings in self._string_tables.items():
            sections[index] = sections[index]._replace(offset=len(code), size=len(strings))
            code += strings
        for index, section in enumerate(sections):
            _SECTION.pack_into(code, self._section_offset + index * _SECTION.size, *section)
        return bytes(code)

    def _read_symbols(self) -> Iterator[tuple[str, bool, bool]]:
        """Yield the name of each symbol, whether it is global, and whether it is defined."""
        table = self._symbol_table
        for offset in range(table.offset, table.offset + table.size, _SYMBOL.size):
            name, info, section_index = _SYMBOL.unpack_from(self._code, offset)
            yield self._get_string(table.link, name), bool(info >> 4), bool(section_index)

    def _get_string_table(self, index: int) -> bytearray:
        if index not in self._string_tables:
            section = self._sections[index]
            self._string_tables[index] = self._code[section.offset : section.offset + section.size]
        return self._string_tables[index]

    def _get_string(self, table: int, offset: int) -> str:
        strings = self._get_string_table(table)
        return strings[offset : strings.index(0, offset)].decode()

    def _add_string(self, table: int, string: str) -> int:
        strings = self._get_string_table(table)
        offset = len(strings)
        strings += string.encode() + b"\0"
        return offset
