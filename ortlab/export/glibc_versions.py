"""Makes a library that was linked with a recent glibc load with `GLIBC_VERSION`.

The linker binds each import to its newest version, such as `pthread_once@GLIBC_2.34`. An import
without a version gets the original definition, from whichever library has it.
"""

import ctypes
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ortlab.compiler.targets.elf import ObjectFile
from ortlab.export.export_target import GLIBC_VERSION

Version = tuple[int, ...]

_DYNAMIC_SYMBOLS, _VERSION_NEEDS, _SYMBOL_VERSIONS = 11, 0x6FFFFFFE, 0x6FFFFFFF  # Section types.
_UNVERSIONED = 1
_VERNEED = struct.Struct("=2xH4xII")  # vn_cnt, vn_aux, vn_next.
_VERNAUX = struct.Struct("=IHHII")  # vna_hash, vna_flags, vna_other, vna_name, vna_next.
_VERSION_NAMES = (
    *("GLIBC_2.2.5", "GLIBC_2.2.6", "GLIBC_2.3.2", "GLIBC_2.3.3", "GLIBC_2.3.4"),
    *(f"GLIBC_2.{minor}" for minor in range(3, GLIBC_VERSION[1] + 1)),
)


def lower_glibc_versions(path: Path) -> dict[str, Version]:
    """Edit the library at `path`. Returns the imports that still need a newer glibc."""
    code = bytearray(path.read_bytes())
    file = ObjectFile(bytes(code), symbol_table_type=_DYNAMIC_SYMBOLS)
    offsets: dict[int, int] = {}  # Of each Vernaux record, by version index.
    versions: dict[int, Version] = {}
    for offset in _find_version_records(code, file.find_section_offset(_VERSION_NEEDS)):
        _, _, index, name_offset, _ = _VERNAUX.unpack_from(code, offset)
        if (name := file.get_symbol_string(name_offset)).startswith("GLIBC_2."):
            offsets[index] = offset
            versions[index] = tuple(map(int, name.removeprefix("GLIBC_").split(".")))
    remaining: dict[str, int] = {}
    for symbol_index, name in enumerate(file.symbol_names):
        offset = file.find_section_offset(_SYMBOL_VERSIONS) + 2 * symbol_index
        (index,) = struct.unpack_from("=H", code, offset)
        if versions.get(index, ()) > GLIBC_VERSION:
            if _has_one_old_version(name):
                struct.pack_into("=H", code, offset, _UNVERSIONED)
            else:
                remaining[name] = index
    # The loader requires every listed version, so an unused record becomes a copy of the oldest.
    oldest = offsets[min(versions, key=versions.__getitem__)]
    name_hash, _, _, name_offset, _ = _VERNAUX.unpack_from(code, oldest)
    for index, offset in offsets.items():
        if versions[index] > GLIBC_VERSION and index not in remaining.values():
            _, flags, _, _, step = _VERNAUX.unpack_from(code, offset)
            _VERNAUX.pack_into(code, offset, name_hash, flags, index, name_offset, step)
    path.write_bytes(code)
    return {name: versions[index] for name, index in remaining.items()}


def _find_version_records(code: bytearray, library_offset: int) -> Iterator[int]:
    while True:
        record_count, first_record, next_library = _VERNEED.unpack_from(code, library_offset)
        offset = library_offset + first_record
        for _ in range(record_count):
            yield offset
            offset += _VERNAUX.unpack_from(code, offset)[-1]
        if not next_library:
            return
        library_offset += next_library


@cache
def _has_one_old_version(name: str) -> bool:
    """With several, the loader would select the first, which may have another interface."""
    dlvsym = ctypes.CDLL("libdl.so.2").dlvsym
    dlvsym.argtypes, dlvsym.restype = [ctypes.c_void_p, *[ctypes.c_char_p] * 2], ctypes.c_void_p
    libm = ctypes.CDLL("libm.so.6")._handle  # This also searches libc, its dependency.
    return sum(bool(dlvsym(libm, name.encode(), v.encode())) for v in _VERSION_NAMES) == 1
